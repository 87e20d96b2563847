"""Wrappers and callbacks, from the ways in which a config file lists them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym

from canter.envs import zoo
from canter.envs.atari import wrappers as atari
from canter.envs.base import VecEnvWrapper
from canter.envs.check_nan import VecCheckNan
from canter.envs.frame_stack import VecFrameStack
from canter.envs.monitor import Monitor
from canter.envs.reshape import VecExtractDictObs, VecTransposeImage
from canter.envs.vec_monitor import VecMonitor
from canter.envs.video import VecVideoRecorder
from canter.envs.wrappers import ActionMasker, TimeFeatureWrapper
from canter.experiment.config.callbacks import RawStatisticsCallback, SaveVecNormalizeCallback
from canter.experiment.config.keywords import checked_keywords, signature_of, slips_explained
from canter.experiment.config.names import Named, Scope, built
from canter.experiment.errors import RunError, at, described, shown
from canter.experiment.values import is_none, unpacked
from canter.training import callbacks
from canter.training.callbacks.base import coerce_callback

_GYMNASIUMS = [cls for cls in vars(gym.wrappers).values() if isinstance(cls, type) and issubclass(cls, gym.Wrapper)]
_STOCK: dict[str, tuple[type, list[Any]]] = {
    "env_wrapper": (
        gym.Wrapper,
        [*zoo.WRAPPERS, *atari.WRAPPERS, Monitor, ActionMasker, TimeFeatureWrapper, *_GYMNASIUMS],
    ),
    "vec_env_wrapper": (
        VecEnvWrapper,
        [VecCheckNan, VecExtractDictObs, VecFrameStack, VecMonitor, VecTransposeImage, VecVideoRecorder],
    ),
    "callback": (
        callbacks.BaseCallback,
        [
            *(callbacks.CheckpointCallback, callbacks.LogEveryNTimesteps, callbacks.StopTrainingOnMaxEpisodes),
            *(callbacks.EvalCallback, callbacks.ProgressBarCallback, RawStatisticsCallback, SaveVecNormalizeCallback),
        ],
    ),
}
_INSTEAD = {
    "vecnormalize": "Use the key normalize, whose statistics are saved with the run.",
    "paralleltraincallback": "Its thread would make a run unrepeatable. Set train_freq and gradient_steps instead.",
    "trialevalcallback": "`canter tune` evaluates its trials itself.",
}


class Part(NamedTuple):
    name: str
    maker: Any
    """A class or, from a Python config file, a function or a callback that is made already."""
    arguments: dict[str, Any]

    def make(self, *inner: Any) -> Any:
        """The callback, or the wrapper around `inner`."""
        name = getattr(self.maker, "__name__", self.name)
        with slips_explained(name, self.maker, len(inner)):
            try:
                if inner or isinstance(self.maker, type):
                    return self.maker(*inner, **built(self.arguments))
                return coerce_callback(self.maker)
            except Exception as error:
                raise RunError(f"Cannot make {name}: {described(error)}.") from error


def parts_of(key: str, value: Any, scope: Scope) -> list[Part]:
    """`value` is a name, {name: arguments}, or a list of either. `key` is one of `settings.PART_KEYS`."""
    base, classes = _STOCK[key]
    stock = {cls.__name__: cls for cls in sorted(classes, key=lambda cls: cls.__name__)}
    parts = []
    for path, name, arguments in _listed(key, unpacked(key, value)):
        with at(*path):
            try:
                found = scope.find(key, name, base, stock)
            except RunError:
                if advice := _INSTEAD.get(name.rpartition(".")[2].lower()):
                    raise RunError(f"{key} cannot be {shown(name)}. {advice}") from None
                raise
            usual, maker = (found.data, found.value) if isinstance(found, Named) else (found.__name__, found)
            signature = signature_of(maker, given=key != "callback")
            with at(name):
                parts.append(Part(usual, maker, checked_keywords(usual, arguments, signature, scope)))
    return parts


def _listed(key: str, value: Any) -> Iterator[tuple[tuple[Any, ...], str, Any]]:
    if is_none(value):
        return
    is_list = isinstance(value, list | tuple)
    for index, item in enumerate(value if is_list else [value]):
        path = (key, index) if is_list else (key,)
        name, arguments = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, None)
        if not isinstance(name, str):
            with at(*path):
                raise RunError(
                    f"each {key} must be a name, or one name with its arguments, not {shown(item)}. "
                    "Start each with a dash, and indent its arguments further than its name."
                )
        yield path, name, arguments
