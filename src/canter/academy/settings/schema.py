"""The settings of a run, resolved, under ML-Agents' present names and with its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from canter.academy.samplers import Sampler

ScheduleName = Literal["linear", "constant"]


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
class SignalSettings:
    gamma: float = 0.99
    strength: float = 1.0
    network_settings: NetworkSettings = NetworkSettings()


@dataclass(frozen=True)
class BehaviorSettings:
    """:param step_unit: what `max_steps` and `summary_freq` count. It is "exchanges" in the old flat format."""

    trainer_type: str = "ppo"
    hyperparameters: PPOSettings | SACSettings = PPOSettings()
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
    step_unit: Literal["agent_steps", "exchanges"] = "agent_steps"


@dataclass(frozen=True)
class CompletionCriteria:
    behavior: str
    measure: Literal["reward", "progress"] = "reward"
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
