"""How one model runs: its back end, its own generator and its device. None of this is saved with the model."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from canter import replay
from canter.nets.device import get_device
from canter.training.safeguards import Safeguards

STEPS_PER_SEAL = 2048
"""A seal is renewed this often, which is when a change made by another thread or a signal handler is noticed."""
SHORTEST_SEAL = 16
"""Steps of each environment. Where user code is going to run sooner, checking guards costs less than a new seal."""
LARGEST_CPU_NETWORK = 500_000
"""Parameters. Up to about here a compiled CPU update takes less time than launching the same operators on a GPU."""


@dataclass
class Meter:
    """What a trainer wants to know of the iterations since it last looked."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    update_seconds: float = 0.0
    minibatches: int = 0
    """Of a rollout, that were learned from."""
    wakes_at_episodes: bool = False
    """Whether the `Interlude`s get a turn after each iteration in which an episode has ended."""


class Engine(replay.Runtime):
    def __init__(self, backend: str | None = None, device: torch.device | str = "auto") -> None:
        super().__init__(backend)
        self.noise = replay.Noise()
        self.safeguards = Safeguards()
        self.chooses_device = device == "auto"
        self.device_reason = ""
        self.skips_next_log = False
        """Whether another update will run before the logger is next written out."""
        self.update_plan: replay.OncePerSeal[Any] = replay.OncePerSeal()
        self.rollout_plan: replay.OncePerSeal[Any] = replay.OncePerSeal()
        self._modes: tuple[replay.OncePerSeal[Any], ...] = replay.OncePerSeal(), replay.OncePerSeal()
        self.rollout: Any = None
        """What collected the latest rollout, if the update needs more of it than its buffer holds."""
        self.has_signalled = False
        """Whether the latest rollout, or off-policy any update, has had its reward signals."""
        self.last_statistics: dict[str, list[float]] = {}
        """Of the latest update from a rollout: by name, a value for each minibatch."""
        self.seal_expires: float = 0
        self.seal_limit = math.inf
        """The step at which a checkpoint is due, and so by which the training loop has to get its turn."""
        self.interlude_step = math.inf
        """The same for the next `Interlude`."""
        self.pause_step = math.inf
        """The same for a trainer."""
        self.meter: Meter | None = None
        self.on_new_env: Callable[[], None] | None = None
        """How a trainer hears of `set_env`."""
        self.team: Any = None
        """The ranks that are training the model together, for the length of a `learn` under `torchrun`."""
        self.keeps_episodes = False
        """Whether those in progress go on although the step count starts again."""
        self._recordings_at_seal = 0
        self.run_folders: dict[Any, Any] = {}
        """What `training.resume` remembers from one call of `learn` to the next."""
        self.awaits_buffer = False
        """Whether the model is as a past call of `learn` left it, but for its replay buffer."""

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: getattr(self, name) for name in ("noise", "chooses_device", "device_reason")}
        return *super().__reduce__(), kept

    def renew_seal(self, is_safe: Callable[[Any, Any], bool], model: Any, callback: Any) -> None:
        """Asks `is_safe` again when the seal has expired, or when a recording has ended it."""
        if model.num_timesteps >= self.seal_expires or self.recordings != self._recordings_at_seal:
            longest = model.num_timesteps + STEPS_PER_SEAL * model.n_envs
            handed_over = min(self.interlude_step, self.pause_step)
            self.seal_expires, self._recordings_at_seal = min(longest, self.seal_limit, handed_over), self.recordings
            pays = handed_over - model.num_timesteps >= SHORTEST_SEAL * model.n_envs
            replay.seal() if pays and is_safe(model, callback) else replay.unseal()

    def count_episode(self, episode: Any) -> None:
        """Takes a monitor's record of an episode that has just ended."""
        if (meter := self.meter) is not None and episode:
            meter.returns.append(float(episode["r"]))
            meter.lengths.append(int(episode["l"]))
            if meter.wakes_at_episodes:
                self.seal_expires = self.interlude_step = 0

    def timed(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """`update` itself, unless there is a meter to add its duration to."""
        if (meter := self.meter) is None:
            return update

        def timing(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = update(*args, **kwargs)
            meter.update_seconds += time.perf_counter() - start
            return result

        return timing

    def set_training_mode(self, policy: Any, mode: bool) -> None:
        """The policy's own method. While sealed, it does the same each time, and the flags are set directly."""
        if not replay.is_sealed():
            policy.set_training_mode(mode)
            return
        for state, flag in self._modes[mode](_flags_that_switch, policy, mode):
            state["training"] = flag

    def place(self, network: nn.Module, asked_for: torch.device) -> torch.device:
        """The device for `network`: the one asked for or, with "auto", wherever it should be faster.

        The state of its optimizers goes there now. Adagrad makes that at once, and `Module.to` leaves it behind.
        """
        device = self._choose_device(network) if self.chooses_device else asked_for
        owned = [value for module in network.modules() for value in vars(module).values()]
        for optimizer in (value for value in owned if isinstance(value, torch.optim.Optimizer)):
            for state in optimizer.state.values():
                tensors = {name: value for name, value in state.items() if torch.is_tensor(value) and name != "step"}
                state.update({name: tensor.to(device) for name, tensor in tensors.items()})
        return device

    def _choose_device(self, network: nn.Module) -> torch.device:
        if not torch.cuda.is_available():
            self.device_reason = "there is no CUDA device"
        elif is_small(network):
            self.device_reason = 'a network this small is faster there than on a GPU; device="cuda" overrides that'
        else:
            self.device_reason = "the network is large or convolutional"
            return get_device("cuda")
        return get_device("cpu")


def _flags_that_switch(policy: Any, mode: bool) -> list[tuple[dict[str, Any], bool]]:
    """Switches to `mode`. Returns the attributes and the flag of each module that the other mode changes."""
    states = [vars(module) for module in policy.modules()]
    policy.set_training_mode(not mode)
    before = [state["training"] for state in states]
    policy.set_training_mode(mode)
    return [(state, state["training"]) for state, old in zip(states, before) if state["training"] != old]


def is_small(network: nn.Module) -> bool:
    has_convolutions = any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in network.modules())
    sizes = [parameter.numel() for parameter in network.parameters() if not nn.parameter.is_lazy(parameter)]
    return not has_convolutions and sum(sizes) <= LARGEST_CPU_NETWORK


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch. `using_cuda` makes cuDNN deterministic too."""
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(int(seed))
    if using_cuda:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
