"""What an experiment calls as it trains and tests. A function with the method's arguments will do for any of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from canter.experiment.builders.environments import Environments
from canter.experiment.builders.parts import Part
from canter.experiment.errors import RunError
from canter.ops.schedules import LinearSchedule


@dataclass
class TrainingContext:
    policy: Any
    """The model."""
    envs: Environments
    logger: Any


class EpochTrainCallback(Part, ABC):
    @abstractmethod
    def callback(self, epoch: int, env_step: int, context: TrainingContext) -> None:
        """Runs before each collection."""


class EpochTestCallback(Part, ABC):
    @abstractmethod
    def callback(self, epoch: int, env_step: int | None, context: TrainingContext) -> None:
        """Runs before each test."""


class EpochStopCallback(Part, ABC):
    @abstractmethod
    def should_stop(self, mean_rewards: float, context: TrainingContext) -> bool:
        """Whether a test with this mean return ends training."""


@dataclass
class TrainerCallbacks(Part):
    epoch_train_callback: Any = None
    epoch_test_callback: Any = None
    epoch_stop_callback: Any = None


class EpochTrainCallbackDQNSetEps(EpochTrainCallback):
    """Explores with a constant chance of a random action. The argument's name is Tianshou's."""

    def __init__(self, eps_test: float) -> None:
        self.eps_test = eps_test

    def callback(self, epoch: int, env_step: int, context: TrainingContext) -> None:
        context.policy.set_eps(self.eps_test)


class EpochTrainCallbackDQNEpsLinearDecay(EpochTrainCallback):
    """The chance of a random action falls from `eps_train` to `eps_train_final` over the first `decay_steps`."""

    def __init__(self, eps_train: float, eps_train_final: float, decay_steps: int = 1000000) -> None:
        self.eps_train, self.eps_train_final, self.decay_steps = eps_train, eps_train_final, decay_steps

    def callback(self, epoch: int, env_step: int, context: TrainingContext) -> None:
        remaining = 1 - env_step / self.decay_steps if self.decay_steps else 0
        context.policy.set_eps(LinearSchedule(self.eps_train, self.eps_train_final, 1)(remaining))


class EpochTestCallbackDQNSetEps(EpochTestCallback):
    """Tests with this chance of a random action. Without it, tests take the best action."""

    def __init__(self, eps_test: float) -> None:
        self.eps_test = eps_test

    def callback(self, epoch: int, env_step: int | None, context: TrainingContext) -> None:
        context.policy.exploration_rate = self.eps_test  # for this test alone, unlike `set_eps`


class EpochStopCallbackRewardThreshold(EpochStopCallback):
    """Stops once a test's mean return reaches `threshold`, which by default is the one in Gymnasium's registry."""

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = threshold

    def threshold_in(self, envs: Environments) -> float:
        threshold = getattr(envs.spec, "reward_threshold", None) if self.threshold is None else self.threshold
        if threshold is None:
            raise RunError("The environment has no reward_threshold, so EpochStopCallbackRewardThreshold needs one.")
        return threshold

    def should_stop(self, mean_rewards: float, context: TrainingContext) -> bool:
        return bool(mean_rewards >= self.threshold_in(context.envs))
