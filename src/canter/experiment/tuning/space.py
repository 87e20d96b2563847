"""The space of one search: the built-in ranges or the user's, less what is held fixed, over the base settings."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from canter.experiment.algorithms import algorithm_class
from canter.experiment.config.entries import merged, with_dicts_unpacked
from canter.experiment.errors import RunError, folded, keeps_case, shown, with_option
from canter.experiment.options import model_arguments
from canter.experiment.settings import Settings
from canter.experiment.training import revised
from canter.experiment.tuning.built_in import Task, built_in_ranges, fitted, overlap, setting
from canter.experiment.tuning.ranges import Range, as_plain, as_range
from canter.experiment.wrapping import scope_of
from canter.experiment.yaml_files import read_yaml

Function = Callable[[Any], Mapping[str, Any]]
GivenSpace = Mapping[str, Any] | str | os.PathLike[str] | Function | None
_NOT_SEARCHED = ("seed", "n_timesteps", "steps")
_PART_OF = {"noise_type": "action_noise", "noise_std": "action_noise"}


@dataclasses.dataclass(frozen=True)
class Space:
    base: Settings
    fixed: dict[str, Any]
    """The options that the user has set. They are in `base`, and no trial changes them."""
    trust: bool
    ranges: dict[str, Range] = dataclasses.field(default_factory=dict)
    built_in: frozenset[str] = frozenset()
    """The keys whose draws may be moved to suit the rest. The user's own are taken as they come."""
    function: Function | None = None

    def describe(self) -> dict[str, str]:
        if self.function is None:
            return {key: str(one) for key, one in self.ranges.items()}
        return {"the options": f"the function {getattr(self.function, '__name__', type(self.function).__name__)}"}

    def is_free(self, key: str) -> bool:
        return not any(overlap(key, other) for other in _held_by(self.fixed))

    def draw(self, trial: Any) -> dict[str, Any]:
        """An Optuna trial's options, by dotted keys."""
        if self.function is None:
            return fitted(self.base, {key: one.draw(trial, key) for key, one in self.ranges.items()}, self.built_in)
        if not isinstance(options := self.function(trial), Mapping):
            raise RunError(f"The space's function must return a dict of options, and returned {shown(options)}.")
        drawn = {_searchable(path): value for path, value in _leaves(options, _holds_options)}
        return {key: as_plain(key, value) for key, value in drawn.items() if self.is_free(key)}

    def base_parameters(self) -> dict[str, Any]:
        """Where the base settings lie in the space, as far as they do, so that the sampler learns from their trial."""
        places = (one.place(key, setting(self.base, key)) for key, one in self.ranges.items())
        return {name: value for place in places for name, value in place.items()}

    def place_base(self, trial: Any) -> dict[str, Any]:
        """As `draw`, for the trial that was enqueued with `base_parameters`. It has no options."""
        for key, one in self.ranges.items():
            if one.place(key, setting(self.base, key)):
                one.draw(trial, key)
        return {}

    def settings_with(self, options: Mapping[str, Any]) -> Settings:
        if not options:
            return self.base
        # What is fixed is laid on again, or switching gSDE off would take a fixed log_std_init with it.
        overrides = merged(nested(options), self.fixed) | {"seed": self.base.seed}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Left out of")
            return revised(self.base, overrides, trust=self.trust)


def fixed_options(options: Mapping[str, Any], env_kwargs: Mapping[str, Any] | None, seed: int | None) -> dict[str, Any]:
    """All that the user has set, as `resolve_settings` takes it."""
    fixed = with_option(with_dicts_unpacked(nested(options)), "seed", seed)
    return merged(fixed, {"env_kwargs": dict(env_kwargs)} if env_kwargs else {})


def make_space(base: Settings, fixed: dict[str, Any], given: GivenSpace, extend: bool, trust: bool) -> Space:
    space = Space(base, fixed, trust)
    if extend and (given is None or callable(given)):
        raise RunError("--extend adds the built-in space to ranges of your own. Give those with --search or --space.")
    if callable(given):
        return dataclasses.replace(space, function=given)
    own = {} if given is None else _own_ranges(space, given)
    ranges: dict[str, Range] = {}
    if given is None or extend:
        held = [*_held_by(space.fixed), *(_PART_OF.get(key, key) for key in own)]
        ranges = built_in_ranges(Task.of(base, held))
    if not (ranges or own):
        raise RunError("There is nothing to search: --set holds every setting of the space fixed.")
    return dataclasses.replace(space, ranges=ranges | own, built_in=frozenset(ranges))


def _own_ranges(space: Space, given: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Range]:
    document = None if isinstance(given, Mapping) else read_yaml(Path(given).expanduser())
    data = given if document is None else document.data
    if not isinstance(data, Mapping) or not (written := [*_leaves(data, lambda _: True)]):
        name = "The space" if document is None else document.name
        raise RunError(f"{name} has no ranges. Give it lines such as `learning_rate: log(1e-5, 1e-2)`.")
    ranges: dict[str, Range] = {}
    for path, value in written:
        try:
            key = _searchable(path)
            if twice := [other for other in ranges if overlap(key, other)]:
                raise RunError(f"{key} is in the space twice" + ("." if twice == [key] else f", also as {twice[0]}."))
            ranges[key] = as_range(key, value)
            for example in ranges[key].examples():
                _check_value(space, key, example)
        except RunError as error:
            raise RunError(f"{'In the space' if document is None else document.place(path)}: {error}") from error
    return {key: one for key, one in ranges.items() if space.is_free(key)}


def _check_value(space: Space, key: str, value: Any) -> None:
    """That the key can have this value at all. Whether it goes with the others is left to the trial."""
    base, options = space.base, nested({key: value})
    try:
        if key.partition(".")[0] in base.options.keys() - {"policy"}:  # which takes no environment and no model
            scope = scope_of(base, trust=space.trust)
            model_arguments(algorithm_class(base.algorithm), merged(base.options, options), scope)
        else:
            space.settings_with({key: value})
    except RunError as error:
        if error.path and not key.startswith("noise_"):  # each of those two needs the other
            raise


def _searchable(path: tuple[Any, ...]) -> str:
    if (key := _dotted(path)) in _NOT_SEARCHED:
        raise RunError(f"{key} cannot be searched: trials are compared on the same seeds and steps.")
    return key


def _dotted(path: tuple[Any, ...]) -> str:
    """The arguments of the user's own classes keep their letter case."""
    names: list[str] = []
    for name in ".".join(map(str, path)).split("."):
        names.append(name if any(map(keeps_case, names)) else folded(name))
    return ".".join(names)


def _held_by(fixed: Mapping[str, Any]) -> list[str]:
    return [_PART_OF.get(key := _dotted(path), key) for path, _ in _leaves(fixed, _holds_options)]


def _holds_options(key: Any) -> bool:
    """As against a dict that is one value, such as that of `net_arch`."""
    return folded(key).endswith("_kwargs") or folded(key) == "normalize"


def _leaves(values: Mapping[Any, Any], is_opened: Callable[[Any], bool]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and is_opened(key):
            yield from (((key, *path), leaf) for path, leaf in _leaves(value, is_opened))
        else:
            yield (key,), value


def nested(options: Mapping[str, Any]) -> dict[str, Any]:
    """With dicts in place of dotted keys."""
    result: dict[str, Any] = {}
    for key, value in options.items():
        for name in reversed(str(key).split(".")):
            value = {name: value}
        result = merged(result, value)
    return result
