"""PPO with a memory."""

from canter.ppo_recurrent.policies import (
    CnnGruPolicy,
    CnnLnLstmPolicy,
    CnnLstmPolicy,
    MlpGruPolicy,
    MlpLnLstmPolicy,
    MlpLstmPolicy,
    MultiInputGruPolicy,
    MultiInputLnLstmPolicy,
    MultiInputLstmPolicy,
)
from canter.ppo_recurrent.ppo_recurrent import RecurrentPPO

__all__ = [
    "CnnGruPolicy",
    "CnnLnLstmPolicy",
    "CnnLstmPolicy",
    "MlpGruPolicy",
    "MlpLnLstmPolicy",
    "MlpLstmPolicy",
    "MultiInputGruPolicy",
    "MultiInputLnLstmPolicy",
    "MultiInputLstmPolicy",
    "RecurrentPPO",
]
