"""Agents, brains and curricula, in Python and with Unity (docs/academy.md)."""

from typing import TYPE_CHECKING

from canter.legacy import lazy_names

if TYPE_CHECKING:
    from canter.academy.academy import Academy as Academy
    from canter.academy.actions import random_actions as random_actions
    from canter.academy.adapters.gymnasium import GymnasiumWorld as GymnasiumWorld
    from canter.academy.adapters.pettingzoo import PettingZooWorld as PettingZooWorld
    from canter.academy.agent import Agent as Agent
    from canter.academy.agent import MixedAction as MixedAction
    from canter.academy.brains import Brain as Brain
    from canter.academy.brains import HeuristicBrain as HeuristicBrain
    from canter.academy.brains import LearningBrain as LearningBrain
    from canter.academy.curriculum import Curriculum as Curriculum
    from canter.academy.curriculum_callback import CurriculumCallback as CurriculumCallback
    from canter.academy.groups import AgentGroup as AgentGroup
    from canter.academy.hub import BroadcastHub as BroadcastHub
    from canter.academy.keyboard import Keyboard as Keyboard
    from canter.academy.player import PlayerBrain as PlayerBrain
    from canter.academy.recording import record as record
    from canter.academy.records import Actions as Actions
    from canter.academy.self_play.callback import SelfPlayCallback as SelfPlayCallback
    from canter.academy.self_play.vec_env import SelfPlayVecEnv as SelfPlayVecEnv
    from canter.academy.settings import load_settings as load_settings
    from canter.academy.training import learn as learn
    from canter.academy.world import World as World
else:
    # Imported on first use, so that reading a config file loads neither Gymnasium nor PyTorch.
    _HOMES = {
        "Academy": "academy",
        "Actions": "records",
        "Agent": "agent",
        "AgentGroup": "groups",
        "Brain": "brains",
        "BroadcastHub": "hub",
        "Curriculum": "curriculum",
        "CurriculumCallback": "curriculum_callback",
        "GymnasiumWorld": "adapters.gymnasium",
        "HeuristicBrain": "brains",
        "Keyboard": "keyboard",
        "LearningBrain": "brains",
        "MixedAction": "agent",
        "PettingZooWorld": "adapters.pettingzoo",
        "PlayerBrain": "player",
        "SelfPlayCallback": "self_play.callback",
        "SelfPlayVecEnv": "self_play.vec_env",
        "World": "world",
        "learn": "training",
        "load_settings": "settings",
        "random_actions": "actions",
        "record": "recording",
    }
    __all__ = list(_HOMES)
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)
