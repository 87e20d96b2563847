"""One environment's entry, and the keys in it that the RL Zoo has and the algorithms lack."""

import contextlib
import copy
import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from canter.experiment.algorithms import algorithm_name
from canter.experiment.errors import RunError, at, folded, keeps_case, shown
from canter.experiment.settings import by_usual_keys
from canter.experiment.values import as_number, as_switch, is_none, number_advice, unpacked
from canter.experiment.yaml_files import Document

_DICTS = ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs", "normalize", "monitor_kwargs", "env_kwargs")
_HINDSIGHT = ("n_sampled_goal", "goal_selection_strategy")
_NOISE_KINDS = {"normal": "normal", "ornstein_uhlenbeck": "ou", "ou": "ou"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """Settings to start from: a config file's, tuned ones, or none."""

    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    source: str | None = None
    is_complete: bool = False
    """Whether it would list the Atari wrappers if it wanted them, as a config file does."""
    document: Document | None = None
    keys: tuple[Any, ...] = ()
    """Where it is in the document."""
    script: dict[str, str] | None = None

    @contextlib.contextmanager
    def blamed(self, overrides: Mapping[str, Any]) -> Iterator[None]:
        """Adds to an error the file and line of the value at fault, unless that is one of `overrides`."""
        try:
            yield
        except RunError as error:
            path = error.path or _mentioned(str(error), {**self.options, **overrides})
            if self.source is None or (error.path and _is_among(path, overrides)):
                raise
            if self.document is None:
                advice = "" if self.is_complete else " To do without them, add --no-tuned."
                raise RunError(f"{error} The run starts from {self.source}.{advice}") from error
            if _is_among(path, overrides):
                raise
            raise RunError(f"{self.document.place((*self.keys, *path))}: {error}") from error


def _is_among(path: tuple[Any, ...], values: Any) -> bool:
    for key in path:
        if not isinstance(values, Mapping):
            break
        if (typed := next((one for one in values if folded(one) == folded(key)), None)) is None:
            return False
        values = values[typed]
    return bool(path)


def _mentioned(message: str, values: Any) -> tuple[Any, ...]:
    """The keys of the value that a constructor's message speaks of, if it is plain which."""
    for key, value in values.items() if isinstance(values, Mapping) else ():
        if inner := _mentioned(message, value):
            return (key, *inner)
        name = re.escape(str(key))
        if re.search(rf"\b{name}\b" if "_" in name else rf"['`]{name}['`]", message):
            return (key,)
    return ()


def merged(base: Any, overrides: Any, *, is_exact: bool = False) -> Any:
    """Dicts are merged key by key: in whatever spelling, but for the user's own names. Anything else is replaced."""
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return copy.deepcopy(overrides)
    result, by_fold = dict(base), {folded(key): key for key in base if key not in overrides}
    for key, value in overrides.items():
        replaced = key if is_exact or key in base else by_fold.get(folded(key), key)
        old = result.pop(replaced, None) if replaced != key else result.get(key)
        result[key] = merged(old, value, is_exact=is_exact or keeps_case(key))
    return result


def with_dicts_unpacked(values: Mapping[Any, Any]) -> dict[str, Any]:
    """`values`, with keys in their usual spelling, and real dicts for `dict(...)` texts."""
    options = by_usual_keys(dict(values))
    for key in options.keys() & _DICTS:
        with at(key):
            options[key] = unpacked(key, options[key])
    return options


def from_zoo(values: Mapping[Any, Any], algorithm: str) -> dict[str, Any]:
    """A config file's entry, with what only the Zoo's files have put as `--set` would."""
    options = with_dicts_unpacked(values)
    if "model_class" in options:
        _from_hindsight_file(options, algorithm)
    policy, normalize = options.get("policy"), options.get("normalize")
    if algorithm == "recurrentppo" and re.fullmatch("(mlp|cnn|multiinput)policy", folded(policy)):
        options["policy"] = f"{folded(policy).removesuffix('policy')}LstmPolicy"  # as in the Zoo's own `default`
    if isinstance(normalize, dict) and "gamma" in options:
        for key in [key for key in normalize if folded(key) == "gamma"]:
            if as_number(normalize.pop(key)) != as_number(options["gamma"]):
                warnings.warn("As in the RL Zoo, the entry's gamma takes the place of normalize.gamma.", stacklevel=2)
    for dotted in [key for key in options if "." in key]:  # one entry of a dict, as with `--set`
        value = options.pop(dotted)
        for key in reversed(dotted.split(".")):
            value = {key: value}
        options = merged(options, value)
    return options


def _from_hindsight_file(options: dict[str, Any], algorithm: str) -> None:
    """her.yml is from when HER was an algorithm around another, with observations that it flattened itself."""
    with at("model_class"):
        if (wanted := algorithm_name(str(options.pop("model_class")))) != algorithm:
            raise RunError(f"model_class is {wanted}, so this entry is for `canter train {wanted}`, not {algorithm}.")
    with at("online_sampling"):
        if not as_switch("online_sampling", options.pop("online_sampling", True)):
            warnings.warn("online_sampling is false, but new goals are always drawn with each batch.", stacklevel=2)
    options.pop("max_episode_length", None)  # the buffer has room for episodes of any length
    if folded(options.get("policy")) == "mlppolicy":
        options["policy"] = "MultiInputPolicy"
    options.setdefault("replay_buffer_class", "HerReplayBuffer")
    if isinstance(arguments := options.setdefault("replay_buffer_kwargs", {}), dict):
        arguments.update({key: options.pop(key) for key in _HINDSIGHT if key in options})


def with_action_noise(options: Mapping[str, Any], is_taken: bool) -> dict[str, Any]:
    """`options`, with `noise_type` and `noise_std` as `action_noise`, whose kind or size each of them replaces."""
    options = dict(options)
    if not (given := [key for key in ("noise_type", "noise_std") if key in options]):
        return options
    kind, _, size = str(options.pop("action_noise", None) or "").rpartition("_")
    kind, size = options.pop("noise_type", kind or ("normal" if size else "")), options.pop("noise_std", size)
    if is_none(kind):
        return options
    with at(given[0]):
        if not is_taken:
            raise RunError(f"{given[0]} is for algorithms with action noise, such as td3, and this one has none.")
        if "" in (kind, size):
            raise RunError("noise_type and noise_std go together. Give both.")
        if folded(kind) not in _NOISE_KINDS:
            raise RunError(f"noise_type cannot be {shown(kind)}. Choose from normal, ornstein-uhlenbeck.")
    if (deviation := as_number(size)) is None or not 0 <= deviation < float("inf"):
        with at("noise_std"):
            raise RunError(f"noise_std must be a number of at least 0, not {shown(size)}.{number_advice(size)}")
    return options | {"action_noise": f"{_NOISE_KINDS[folded(kind)]}_{deviation}"}
