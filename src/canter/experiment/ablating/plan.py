"""The arms of an ablation on one task: one variant, that variant with each differing option changed, and the other."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from canter.experiment.env_options import ENV_KEYS, NORM_KEYS, flat_options
from canter.experiment.errors import RunError, folded
from canter.experiment.resolving import resolve_settings
from canter.experiment.settings import Settings, differences
from canter.experiment.values import spelled
from canter.experiment.variants import Task, resolved_variant, task_of_env

_GAINS = ("policy_head_gain", "value_head_gain")


class Change(NamedTuple):
    option: str
    old: Any
    new: Any


class Arm(NamedTuple):
    change: Change
    settings: Settings | None
    """None if it is not to be trained."""
    remark: str = ""
    """Why not."""


@dataclasses.dataclass(frozen=True)
class Plan:
    start: Settings
    end: Settings
    arms: list[Arm]
    is_whole: bool
    """Whether the arms have every difference between the two."""

    @property
    def env(self) -> str:
        return self.start.env

    def trained(self) -> dict[str, Settings]:
        """By the name of each one's folder."""
        changed = {self.name_of(arm.change): arm.settings for arm in self.arms if arm.settings is not None}
        return {str(self.start.variant): self.start, **changed, str(self.end.variant): self.end}

    def name_of(self, change: Change) -> str:
        return f"{self.start.variant}+{change.option}={file_name(spelled(change.new))}"


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-")


@dataclasses.dataclass(frozen=True)
class Common:
    """What all the runs of an ablation share. `held` has the seed."""

    algorithm: str
    steps: int | None
    held: Mapping[str, Any]
    env_kwargs: Mapping[str, Any] | None
    imports: Sequence[str]
    trust: bool
    eval_episodes: int

    def settings(self, env: str, variant: str, options: Mapping[str, Any]) -> Settings:
        source: dict[str, Any] = {"env_kwargs": self.env_kwargs, "imports": self.imports, "trust": self.trust}
        made = resolve_settings(self.algorithm, env, self.steps, {**self.held, **options, "variant": variant}, **source)
        return dataclasses.replace(made, checkpoints=True, eval_every=made.steps, eval_episodes=self.eval_episodes)


def make_plan(common: Common, env: str, start_name: str, end_name: str, only: Collection[str]) -> Plan:
    """`only` names the options to change. If it is empty, that is all of them."""
    start, end = (common.settings(env, name, {}) for name in (start_name, end_name))
    source: dict[str, Any] = {"options": common.held, "imports": common.imports, "trust": common.trust}
    task = task_of_env(start.env, common.env_kwargs, **source)
    old, new = (_values(common, settings, task) for settings in (start, end))
    changes = [Change(key, value, new[key]) for key, value in old.items() if new.get(key, value) != value]
    # These mean nothing without the option that they come with.
    along = {
        "normalize": {key: new[key] for key in NORM_KEYS if key in new},
        "networks": {key: None for key in _GAINS if new.get(key, 0) is None},
    }
    # A variant may derive one option from another, as CleanRL does its batch size, so each arm spells them all out.
    pinned = {change.option: change.old for change in changes if change.option not in ENV_KEYS}
    pinned |= {"batch_size": old["batch_size"]} if "batch_size" in old else {}
    chosen = [change for change in changes if not only or change.option in only]
    found = [_arm(common, start, pinned | along.get(change.option, {}), change, task) for change in chosen]
    arms = [arm for arm in found if arm is not None]
    return Plan(start, end, arms, len(chosen) == len(changes))


def _values(common: Common, settings: Settings, task: Task) -> dict[str, Any]:
    """Those of the variant's options that the user does not hold, as they are in this run."""
    values = resolved_variant(str(settings.variant), task)
    left_out = {*map(folded, common.held), *ENV_KEYS}
    learner = {key: settings.options.get(key, value) for key, value in values.items() if key not in left_out}
    return learner | flat_options(settings)  # those can be held under several names, and are then equal in both


def _arm(common: Common, start: Settings, pinned: Mapping[str, Any], change: Change, task: Task) -> Arm | None:
    """None if the user holds the option under another name."""
    if reason := why_idle(change.option, start) or _why_idle_here(change, task):
        return Arm(change, None, f"no effect alone: {reason}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about settings that the user has not chosen
            settings = common.settings(start.env, str(start.variant), {**pinned, change.option: change.new})
    except RunError as error:
        return Arm(change, None, f"cannot be changed alone: {error}")
    return Arm(change, settings) if differences(start, settings) else None


def _why_idle_here(change: Change, task: Task) -> str | None:
    if change.option in _GAINS and change.new is None:
        return "it goes with networks"
    if change.option == "ratio" and task.action_entries == 1:
        return "an action has one entry"
    if change.option == "entropy_reduction" and task.continuous_entries < 2:
        return "an action has no two continuous entries"
    return None


def why_idle(option: str, settings: Settings) -> str | None:
    """The reason why no value of `option` would change what a run with these settings learns, if there is one."""
    options = settings.options
    rollout = options["n_steps"] * settings.n_envs
    has_schedule = any(isinstance(value, str) and value.startswith("lin_") for value in options.values())
    if option in ("kl_stop", "kl_stop_factor", "kl_estimator") and options["target_kl"] is None:
        return "target_kl is not set"
    if option in ("schedule_timing", "clamp_progress") and not has_schedule:
        return "no setting is a schedule"
    if option == "update_count" and not settings.steps % rollout:
        return "the steps are a whole number of rollouts"
    if option == "minibatch_remainder" and not rollout % options["batch_size"]:
        return "batch_size divides the rollout"
    if option == "grad_clip_mode" and options["max_grad_norm"] is None:
        return "max_grad_norm is not set"
    if option == "norm_scope" and settings.n_envs == 1:
        return "there is one environment"
    return None
