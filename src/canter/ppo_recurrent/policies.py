"""The policies that RecurrentPPO knows by name."""

from canter.nets.recurrent import (
    CnnGruPolicy,
    CnnLnLstmPolicy,
    MlpGruPolicy,
    MlpLnLstmPolicy,
    MultiInputGruPolicy,
    MultiInputLnLstmPolicy,
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)

MlpLstmPolicy = RecurrentActorCriticPolicy
CnnLstmPolicy = RecurrentActorCriticCnnPolicy
MultiInputLstmPolicy = RecurrentMultiInputActorCriticPolicy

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
    "RecurrentActorCriticCnnPolicy",
    "RecurrentActorCriticPolicy",
    "RecurrentMultiInputActorCriticPolicy",
]
