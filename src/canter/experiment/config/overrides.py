"""Laying options over an entry, so that what is left of the entry still makes sense, or the user is told."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from canter.experiment.config.entries import Entry, merged
from canter.experiment.errors import folded
from canter.experiment.settings import Settings
from canter.experiment.values import as_number

_Path = tuple[str, ...]
_BELONG_TO: dict[_Path, list[_Path]] = {
    ("use_sde",): [
        ("sde_sample_freq",),
        ("use_sde_at_warmup",),
        ("policy_kwargs", "log_std_init"),  # the scale of a matrix under gSDE, and of the actions without
        ("policy_kwargs", "use_expln"),
        ("policy_kwargs", "squash_output"),
    ],
    ("policy_kwargs", "optimizer_class"): [("policy_kwargs", "optimizer_kwargs")],
    ("policy_kwargs", "features_extractor_class"): [("policy_kwargs", "features_extractor_kwargs")],
    ("replay_buffer_class",): [("replay_buffer_kwargs",)],
    ("rollout_buffer_class",): [("rollout_buffer_kwargs",)],
}
"""The settings that were chosen for one value of another."""
_SAME = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}
_ABSENT = object()


def overridden(entry: Entry, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Dicts are merged key by key. A setting that was chosen for a value that has been replaced is left out."""
    base = copy.deepcopy(entry.options)
    belong_to = dict(_BELONG_TO)
    if "linear" in folded(overrides.get("policy")):
        belong_to["policy",] = [("policy_kwargs", "net_arch"), ("policy_kwargs", "activation_fn")]
    for owner, followers in belong_to.items():
        old, new = _take(copy.deepcopy(base), owner), _take(copy.deepcopy(dict(overrides)), owner)
        if _ABSENT in (old, new) or _word(old) == _word(new) or _word(old) == "false":
            continue
        if dropped := [".".join(path) for path in followers if _take(base, path) is not _ABSENT]:
            chosen = f"{', '.join(dropped)}, chosen for {'.'.join(owner)}={old}"
            warnings.warn(f"Left out of {entry.source}: {chosen}.", stacklevel=2)
    if "action_noise" in overrides:
        base = {key: value for key, value in base.items() if key not in ("noise_type", "noise_std")}
    return merged(base, overrides)


def _word(value: Any) -> str:
    word = folded(value).rpartition(".")[2]
    return _SAME.get(word, word)


def _take(values: Any, path: _Path) -> Any:
    """Removes the value under these keys, in whatever spelling, and returns it."""
    typed = next((key for key in values if folded(key) == path[0]), None) if isinstance(values, dict) else None
    if typed is None:
        return _ABSENT
    return _take(values[typed], path[1:]) if path[1:] else values.pop(typed)


def warn_of_misfits(entry: Entry, overrides: Mapping[str, Any], settings: Settings) -> None:
    """Of the entry's figures that suited another number of steps or of environments."""
    if entry.source is None:
        return
    options, n_envs, steps = settings.options, settings.n_envs, settings.steps
    envs_then, is_on_policy = int(as_number(entry.options.get("n_envs")) or 1), "gae_lambda" in options
    envs_then = n_envs if settings.variant and "n_envs" not in entry.options else envs_then
    inherited = entry.options.keys() - overrides.keys()
    misfits = []
    if is_on_policy and n_envs != envs_then and "n_steps" not in overrides:
        then, now = options["n_steps"] * envs_then, options["n_steps"] * n_envs
        advice = f"For the same, add --set n_steps={max(then // n_envs, 1)}"
        misfits.append(f"a rollout has {then:,} steps, and with n_envs={n_envs} it has {now:,}. {advice}")
    is_per_call = options.get("gradient_steps", -1) > 0 and not overrides.keys() & {"gradient_steps", "train_freq"}
    if is_per_call and n_envs != envs_then:
        ratio = f"n_envs={n_envs} makes {envs_then / n_envs:.3g} times as many for each step"
        misfits.append(f"updates are counted for n_envs={envs_then}, and {ratio}. Set gradient_steps or train_freq")
    if is_on_policy and inherited & {"n_steps", "n_envs"} and (rollout := options["n_steps"] * n_envs) > steps:
        misfits.append(f"one rollout has {rollout:,} steps, so the run goes past {steps:,}. Set n_steps or n_envs")
    if "learning_starts" in inherited and options["learning_starts"] >= steps:
        misfits.append(f"learning_starts is {options['learning_starts']:,}, so {steps:,} steps learn nothing. Lower it")
    for misfit in misfits:
        warnings.warn(f"In {entry.source}, {misfit}.", stacklevel=2)
