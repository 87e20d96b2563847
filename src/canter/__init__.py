"""Reinforcement learning with the Stable-Baselines3 API, replayed as machine code."""

from typing import TYPE_CHECKING

from canter.legacy import HER as HER
from canter.legacy import guide_module, lazy_names
from canter.version import __version__

__all__ = ["A2C", "DDPG", "DQN", "PPO", "QRDQN", "SAC", "TD3", "TQC", "CrossQ", "Rainbow"]
__all__ += ["ARS", "TD3BC", "TRPO", "MaskablePPO", "RecurrentPPO"]
__all__ += ["BadLossError", "BadStepError", "HerReplayBuffer", "ReplayError", "__version__", "get_system_info"]

if TYPE_CHECKING:
    from canter.a2c import A2C
    from canter.ars import ARS
    from canter.crossq import CrossQ
    from canter.ddpg import DDPG
    from canter.dqn import DQN
    from canter.envs.faults import BadStepError
    from canter.her import HerReplayBuffer
    from canter.ops.gradients import BadLossError
    from canter.ppo import PPO
    from canter.ppo_mask import MaskablePPO
    from canter.ppo_recurrent import RecurrentPPO
    from canter.qrdqn import QRDQN
    from canter.rainbow import Rainbow
    from canter.replay import ReplayError
    from canter.sac import SAC
    from canter.store.system import get_system_info
    from canter.td3 import TD3
    from canter.td3_bc import TD3BC
    from canter.tqc import TQC
    from canter.trpo import TRPO
else:
    # Imported on first use: PyTorch takes seconds to load, and `canter --help` has no need of it.
    _HOMES = {name: name.lower() for name in __all__ if name != "__version__"} | {"HerReplayBuffer": "her"}
    _HOMES |= {"MaskablePPO": "ppo_mask", "RecurrentPPO": "ppo_recurrent", "TD3BC": "td3_bc"}
    _HOMES |= {"ReplayError": "replay", "get_system_info": "store.system"}
    _HOMES |= {"BadLossError": "ops.gradients", "BadStepError": "envs.faults"}
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)


guide_module(__name__)
