"""The settings of a run, resolved, under ML-Agents' present names and with its defaults."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from canter.academy.samplers import Sampler
from canter.experiment.errors import RunError, nearest, shown

ScheduleName = Literal["linear", "constant"]
StepUnit = Literal["agent_steps", "exchanges"]
Measure = Literal["reward", "progress"]


class SettingsWarning(UserWarning):
    """A setting has no effect, or may not mean what was meant."""


@dataclass(frozen=True)
class MemorySettings:
    sequence_length: int = 64
    memory_size: int = 128


@dataclass(frozen=True)
class NetworkSettings:
    normalize: bool = False
    hidden_units: int = 128
    num_layers: int = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = "simple"
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    memory: MemorySettings | None = None


@dataclass(frozen=True)
class PPOSettings:
    batch_size: int = 1024
    buffer_size: int = 10240
    learning_rate: float = 3e-4
    beta: float = 5e-3
    epsilon: float = 0.2
    lambd: float = 0.95
    num_epoch: int = 3
    shared_critic: bool = False
    learning_rate_schedule: ScheduleName = "linear"
    beta_schedule: ScheduleName = "linear"
    epsilon_schedule: ScheduleName = "linear"


@dataclass(frozen=True)
class SACSettings:
    batch_size: int = 128
    buffer_size: int = 50000
    learning_rate: float = 3e-4
    learning_rate_schedule: ScheduleName = "constant"
    buffer_init_steps: int = 0
    tau: float = 0.005
    steps_per_update: float = 1.0
    init_entcoef: float = 1.0
    save_replay_buffer: bool = False
    reward_signal_steps_per_update: float = 1.0


@dataclass(frozen=True)
class CloningSettings:
    """Of the trainers `online_bc`, which needs `brain_to_imitate`, and `offline_bc`, which needs `demo_path`."""

    batch_size: int = 64
    batches_per_epoch: int = 10
    learning_rate: float = 3e-4
    brain_to_imitate: str | None = None
    demo_path: str | None = None


@dataclass(frozen=True)
class SignalSettings:
    gamma: float = 0.99
    strength: float = 1.0
    network_settings: NetworkSettings = NetworkSettings()


@dataclass(frozen=True)
class CuriositySettings(SignalSettings):
    learning_rate: float = 3e-4


@dataclass(frozen=True)
class RNDSettings(SignalSettings):
    learning_rate: float = 1e-4


@dataclass(frozen=True, kw_only=True)
class GAILSettings(SignalSettings):
    demo_path: str
    learning_rate: float = 3e-4
    use_actions: bool = False
    use_vail: bool = False


@dataclass(frozen=True)
class BehavioralCloningSettings:
    """An extra loss. Where they are None, `batch_size` is the trainer's and `num_epoch` is 3."""

    demo_path: str
    strength: float = 1.0
    steps: int = 0
    samples_per_update: int = 0
    batch_size: int | None = None
    num_epoch: int | None = None


@dataclass(frozen=True)
class SelfPlaySettings:
    save_steps: int = 20_000
    team_change: int = 100_000
    swap_steps: int = 2000
    window: int = 10
    play_against_latest_model_ratio: float = 0.5
    initial_elo: float = 1200.0


@dataclass(frozen=True)
class BehaviorSettings:
    """:param step_unit: what `max_steps`, `summary_freq` and `checkpoint_interval` count."""

    trainer_type: str = "ppo"
    hyperparameters: PPOSettings | SACSettings | CloningSettings = PPOSettings()
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: Mapping[str, SignalSettings] = field(default_factory=lambda: {"extrinsic": SignalSettings()})
    max_steps: int = 500_000
    time_horizon: int = 64
    summary_freq: int = 50_000
    checkpoint_interval: int = 500_000
    keep_checkpoints: int = 5
    even_checkpoints: bool = False
    threaded: bool = False
    init_path: str | None = None
    step_unit: StepUnit = "agent_steps"
    behavioral_cloning: BehavioralCloningSettings | None = None
    self_play: SelfPlaySettings | None = None
    target_reward: float | None = None
    """Training ends once the mean return of the last `target_episodes` episodes reaches it."""
    target_episodes: int = 100


@dataclass(frozen=True)
class CompletionCriteria:
    behavior: str
    measure: Measure = "reward"
    threshold: float = 0.0
    min_lesson_length: int = 0
    signal_smoothing: bool = True
    require_reset: bool = False


@dataclass(frozen=True)
class Lesson:
    name: str
    value: Sampler
    completion_criteria: CompletionCriteria | None = None


@dataclass(frozen=True)
class BrainCurriculum:
    """One file of the old curriculum folder. Each parameter has one more value than there are thresholds."""

    measure: Measure
    thresholds: tuple[float, ...]
    min_lesson_length: int
    signal_smoothing: bool
    parameters: Mapping[str, tuple[float, ...]]


@dataclass(frozen=True)
class EnvSettings:
    env_path: str | None = None
    env_args: tuple[str, ...] = ()
    base_port: int = 5005
    num_envs: int = 1
    num_areas: int = 1
    seed: int = -1
    timeout_wait: float = 60
    max_lifetime_restarts: int = 10
    restarts_rate_limit_n: int = 1
    restarts_rate_limit_period_s: float = 60
    worker_id: int = 0
    host: str | None = None
    """The address to listen on. None is loopback."""


@dataclass(frozen=True)
class EngineSettings:
    width: int = 84
    height: int = 84
    quality_level: int = 5
    time_scale: float = 20
    target_frame_rate: int = -1
    capture_frame_rate: int = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False


@dataclass(frozen=True)
class CheckpointSettings:
    run_id: str = "ppo"
    results_dir: str = "results"
    resume: bool = False
    force: bool = False
    initialize_from: str | None = None
    inference: bool = False
    num_runs: int = 1
    lesson: int | None = None
    """The lesson that curricula start in. None is the first, or on resuming the one that was reached."""


@dataclass(frozen=True)
class TorchSettings:
    device: str | None = None


@dataclass(frozen=True)
class RunSettings:
    behaviors: Mapping[str, BehaviorSettings] = field(default_factory=dict)
    default_settings: BehaviorSettings | None = None
    """For a brain that `behaviors` does not list."""
    environment_parameters: Mapping[str, tuple[Lesson, ...]] = field(default_factory=dict)
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    debug: bool = False
    curriculum: Mapping[str, BrainCurriculum] = field(default_factory=dict)
    """By brain."""

    def behavior(self, name: str) -> BehaviorSettings:
        """The settings of a brain, whose name may end in Unity's `?team=0`."""
        name = without_team(name)
        if name in self.behaviors:
            return self.behaviors[name]
        if self.default_settings is not None:
            return self.default_settings
        match, listed = nearest(name, self.behaviors), ", ".join(self.behaviors) or "none"
        raise RunError(
            f"The config has no settings for the behavior {shown(name)}: it lists {listed}. "
            + (f"Rename {match}, or add" if match else "Add")
            + " a section of that name, or default_settings."
        )

    def check_brains(self, seen: Collection[str]) -> None:
        """Warns of the sections that no brain has the name of."""
        names = {without_team(name) for name in seen}
        unused = [name for name in self.behaviors if name not in names]
        if not unused:
            return
        listed = ", ".join(unused[:5]) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
        message = f"The config's settings for {listed} are unused: no brain of that name has been seen."
        for name in sorted(names - set(self.behaviors)):
            match = nearest(name, unused)
            message += f" {name} has the default settings" + (f": is {match} meant for it?" if match else ".")
        warnings.warn(message, SettingsWarning, stacklevel=2)


def without_team(name: str) -> str:
    return name.partition("?team=")[0]
