"""`ReplayBuffer` under the names of its options."""

from typing import Any

import torch
from gymnasium import spaces

from canter.data.replay.buffer import ReplayBuffer


class DictReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` for Dict observations alone."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict):
            raise AssertionError(f"{type(self).__name__} must be used with Dict obs space only: {observation_space}")
        flags = optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, device, n_envs, *flags, **options)


class NStepReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` with three-step returns by default. Its batches have `discounts` even for one step."""

    _always_discounts = True

    def __init__(self, *args: Any, n_steps: int = 3, gamma: float = 0.99, **kwargs: Any) -> None:
        super().__init__(*args, n_steps=n_steps, gamma=gamma, **kwargs)


class PrioritizedReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` with `prioritized=True`."""

    def __init__(self, *args: Any, prioritized: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, prioritized=prioritized, **kwargs)
