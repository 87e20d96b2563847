"""The training environments of a run that has `tensor_env`."""

from pathlib import Path

from canter.envs.base import VecEnv
from canter.envs.classic import BY_ID
from canter.envs.monitor import Monitor
from canter.envs.vec_monitor import VecMonitor
from canter.experiment.errors import RunError, at
from canter.experiment.settings import Settings
from canter.experiment.wrapping import time_limit_of
from canter.nets.device import get_device


def tensor_envs(settings: Settings, monitor_dir: Path | None) -> VecEnv:
    """They share one monitor file."""
    unfit = [f"env_kwargs.{key}" for key in settings.env_kwargs if key != "max_episode_steps"]
    unfit += [key for key in ("env_wrapper", "monitor_kwargs") if getattr(settings, key)]
    with at("tensor_env"):
        if settings.env not in BY_ID:
            raise RunError(f"{settings.env} has no version in tensors. Those that have are {', '.join(BY_ID)}.")
        if unfit:
            raise RunError(f"tensor_env=true and {unfit[0]} do not go together. Keep one.")
    device, backend = settings.options.get("device", "auto"), settings.options.get("backend")
    envs = BY_ID[settings.env](
        settings.n_envs,
        max_episode_steps=time_limit_of(settings),
        seed=settings.seed,
        device="cpu" if device == "auto" else get_device(device),
        backend=backend,
    )
    return envs if monitor_dir is None else VecMonitor(envs, monitor_dir / f"0.{Monitor.EXT}", keep_existing=True)
