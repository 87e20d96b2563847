"""What an off-policy model keeps while it runs, beside what every model does. None of it is saved."""

from typing import Any

from canter import replay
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
