"""The ranks that train one model in one call of `learn`, and the points at which they meet."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from canter.distributed.group import Group, PeerFailed, together
from canter.distributed.launch import RankError, refuse_ranks, world_size
from canter.envs.lookup import vec_layers
from canter.log.logger import Logger
from canter.ops.gradients import BadLossError
from canter.store.state import global_generators_kept
from canter.training.callbacks import BaseCallback, CallbackList
from canter.training.engine import set_random_seed
from canter.training.ranks import weights
from canter.training.ranks.statistics import Statistics, Window
from canter.training.resume.settings import settings_of
from canter.training.sealing import only_draws

SEED_SPACING = 1_000_000
"""Between the environments of one rank and the next."""
_MAY_DIFFER = ("seed", "log_interval", "the environment", "env_kwargs", "max_episode_steps", "wrapper ", "the checksum")
_WINDOWS = ("ep_info_buffer", "ep_success_buffer")
_TEAMED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The engines of the models that have had a team."""


@contextlib.contextmanager
def teamed(model: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Gives the model's engine its `team`, if there are several ranks. `arguments` are those of `learn`."""
    if world_size() == 1 or model.env is None:  # for which `_setup_learn` has an error
        yield
        return
    _check_supported(model)
    try:
        with together() as group:
            model._runtime.team = Team(model, group, arguments)
            yield
    except PeerFailed as failure:
        if failure.kind == BadLossError.__name__:  # so that a script which handles it does the same everywhere
            raise BadLossError(f"On rank {failure.rank}: {failure.told}") from None
        raise
    finally:
        model._runtime.team = None


def _check_supported(model: Any) -> None:
    if not model._shares_training:
        refuse_ranks(type(model).__name__)
    if model.signals is not None:
        refuse_ranks("Learning from reward_signals")


class StepCountOfRanks(BaseCallback):
    """Adds the other ranks' share of each step, before any callback looks at the count."""

    _reads_locals = False

    def __init__(self, model: Any, others: int) -> None:
        super().__init__()
        self.model, self._others, self.added = model, others, 0

    def _on_step(self) -> bool:
        steps = self._others * self.model.n_envs
        self.added += steps
        vars(self.model)["num_timesteps"] += steps
        return True


class Team:
    """Making one checks that the ranks have the same settings, and gives them all rank 0's weights."""

    def __init__(self, model: Any, group: Group, arguments: Mapping[str, Any]) -> None:
        self.model, self.group, self.statistics = model, group, Statistics(model)
        self._averages_before_update: int | None = None
        if any(map(torch.nn.parameter.is_lazy, weights.weights_of(model))):
            raise RankError("Each rank would give a lazy layer other weights. Call `predict` once before `learn`.")
        with global_generators_kept():
            settings = settings_of(model, arguments, is_first_call=False)
        settings = {name: text for name, text in settings.items() if not name.startswith(_MAY_DIFFER)}
        settings["the shapes of the buffers"] = str([tuple(each.shape) for each in weights.buffers_of(model)])
        group.agree("the start of `learn`", settings | {"the device": model.device.type})
        if model.device.type == "cuda":
            group.use_gpus()
        weights.copy_from_first(group, model)
        self.statistics.mark()
        if group.rank and model._runtime not in _TEAMED:  # episodes from before may be the very ones of rank 0
            model._last_obs = None
        _TEAMED.add(model._runtime)
        if group.rank and getattr(vars(model).get("_logger"), "output_formats", None):
            model.set_logger(Logger(None, []))

    # Seeds

    def draw_apart(self) -> None:
        """Gives this rank noise and global generators of its own. Rank 0 keeps those of a process on its own."""
        if self.group.rank:
            noise = self.model._runtime.noise
            noise.seed([int(noise.generator.integers(1 << 62)), self.group.rank])
            set_random_seed(int(noise.generator.integers(1 << 32)))

    def before_reset(self) -> int | None:
        """Returns the seed for this rank's environments, or None to leave them as they are."""
        self.statistics.mark(only_new=True)  # the environment may be a new one
        if not self.group.rank:
            return None
        waiting = next(iter(getattr(vec_layers(self.model.env)[-1], "_seeds", None) or ()), None)
        first = int(self.model._runtime.noise.generator.integers(1 << 31)) if waiting is None else waiting
        return (first + SEED_SPACING * self.group.rank) % (1 << 31)

    # One iteration

    def collect(self, callback: Any) -> bool:
        """Collects this rank's rollout, and pools what all have seen. False if a callback has stopped any of them."""
        model, first_step = self.model, self.model.num_timesteps
        windows = {name: Window(getattr(model, name)) for name in _WINDOWS}
        counting = StepCountOfRanks(model, self.group.size - 1)
        goes_on = model._collect(callback if only_draws(callback) else _with_first(counting, callback))
        _check_supported(model)  # again, after the callbacks
        own = (
            bool(goes_on),
            model.num_timesteps - first_step - counting.added,
            self.statistics.growths(),
            {name: window.news(getattr(model, name)) for name, window in windows.items()},
        )
        answers, steps, growths, episodes = zip(*self.group.gather("the end of a rollout", own))
        vars(model)["num_timesteps"] = first_step + sum(steps)
        self.statistics.pool(growths)
        for name, window in windows.items():
            window.pool(getattr(model, name), [each[name] for each in episodes])
        self._averages_before_update = self.group.averages
        return all(answers)

    def pool_statistics(self) -> None:
        self.statistics.pool(self.group.gather("the pooling of statistics", self.statistics.growths()))

    def agree_on_update(self, optimizer: Optimizer, buffer: Any, **options: Any) -> None:
        """A callback may have changed on one rank what decides the steps, or the number and size of the exchanges."""
        options["the rollout's shape"] = buffer.buffer_size, buffer.n_envs
        for number, settings in enumerate(optimizer.param_groups):
            name = f"the optimizer's group {number}"
            options[f"the number of weights that {name} trains"] = sum(
                each.numel() for each in settings["params"] if each.requires_grad
            )
            options[f"the learning rate of {name}"] = float(settings["lr"])
        texts = {name: f"{value:.6g}" if type(value) is float else str(value) for name, value in options.items()}
        self.group.agree(f"the update at step {self.model.num_timesteps:,}", texts)

    def mean_of(self, table: np.ndarray) -> np.ndarray:
        return np.mean(self.group.gather("the end of an update", table), axis=0)

    def after_update(self, is_interlude_due: bool) -> bool:
        """Checks that the ranks still have one model. Returns whether an interlude is due on any of them."""
        model, group, before, self._averages_before_update = self.model, self.group, self._averages_before_update, None
        if before is None:
            refuse_ranks(f"{type(model).__name__}, with an `_iterate` of its own,")
        own = weights.checksum(weights.weights_of(model)), weights.checksum(weights.buffers_of(model)), is_interlude_due
        of_weights, of_buffers, are_due = zip(*group.gather("the end of an iteration", own))
        if len(set(of_buffers)) > 1:
            weights.average_buffers(group, model)
        if len(set(of_weights)) > 1:
            weights.mend_rounding(group, model, group.averages != before)
        return any(are_due)

    def all_go_on(self, goes_on: bool) -> bool:
        return all(self.group.gather("the end of an interlude", goes_on))


def _with_first(first: BaseCallback, callback: Any) -> CallbackList:
    """Both have been started already."""
    both = CallbackList([first, callback])
    both.model, both.locals, both.globals = first.model, callback.locals, callback.globals
    return both
