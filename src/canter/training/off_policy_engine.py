"""What an off-policy model keeps while it runs, beside what every model does. None of it is saved."""

from typing import Any

import torch

from canter import replay
from canter.replay.step import CPU
from canter.training.device_feed import DeviceFeed
from canter.training.engine import Engine
from canter.training.parameter_noise import Perturbation


class OffPolicyEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.act_plan: replay.OncePerSeal[Any] = replay.OncePerSeal()
        self.steady_rate: replay.OncePerSeal[float | None] = replay.OncePerSeal()
        self.ends_episodes = False
        """Whether the next step collected does not follow the last one in the replay buffer."""
        self.sampler: Any = None
        """What the last update sampled with."""
        self.signal_sampler: Any = None
        """The same for the last update of the reward signals."""
        self.updates_per_step = 1.0
        """With `gradient_steps=-1`. Only a trainer asks for another number."""
        self.whole_buffer: Any = None
        """What updates sample from in place of the replay buffer, while a trainer wants each batch to be all of it."""
        self.perturbation = Perturbation()

    def sampler_for(self, device: torch.device, sampler: Any, buffer: Any) -> Any:
        """What the buffer has offered or, off the CPU, the `DeviceFeed` that samples with it."""
        if device == CPU or type(sampler) is str:
            return sampler
        feed = self.sampler
        is_current = type(feed) is DeviceFeed and feed.sampler is sampler and feed.device == device
        return feed if is_current else DeviceFeed(self, sampler, buffer, device)
