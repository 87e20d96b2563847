"""`ReplayBuffer` under the names of its options."""

from typing import Any

from gymnasium import spaces

from canter.data.replay.buffer import ReplayBuffer


class DictReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` for Dict observations alone."""

    def _check_observation_space(self, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Dict):
            raise AssertionError(f"{type(self).__name__} must be used with Dict obs space only: {space}")


class NStepReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` with three-step returns by default. Its batches have `discounts` even for one step."""

    _always_discounts = True

    def __init__(self, *args: Any, n_steps: int = 3, gamma: float = 0.99, **kwargs: Any) -> None:
        super().__init__(*args, n_steps=n_steps, gamma=gamma, **kwargs)


class PrioritizedReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` with `prioritized=True`."""

    def __init__(self, *args: Any, prioritized: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, prioritized=prioritized, **kwargs)
