"""The flat `trainer_config.yaml` of ML-Agents 0.3 to 0.16, put into today's shape. Values keep their lines."""

import dataclasses
import math
from typing import Any

from canter.academy.settings.behaviors import NEEDED, TRAINERS, hyperparameter_names
from canter.academy.settings.fields import choice, convert, field_types, refuse_unknown
from canter.academy.settings.items import Block, Item, item_of
from canter.academy.settings.schema import NetworkSettings, StepUnit
from canter.experiment.errors import folded, suggestion
from canter.experiment.values import as_number

DEFAULT = "default"

_SHIPPED = {"max_steps": 50_000, "summary_freq": 1000, "checkpoint_interval": 50_000}
_MEMORY = {"sequence_length": 64, "memory_size": 256}
_CURIOSITY = {"curiosity_strength": 0.01, "curiosity_enc_size": 128}
_NETWORK = [name for name in field_types(NetworkSettings) if name != "memory"]
_HYPERPARAMETERS = list(dict.fromkeys(name for trainer in TRAINERS for name in hyperparameter_names(trainer)))
_SAME = [*_SHIPPED, "time_horizon", "keep_checkpoints", "threaded", "init_path", "step_unit"]
_SAME += ["target_reward", "target_episodes"]
_EARLY = ["gamma", "use_curiosity", *_CURIOSITY, "pretraining", "batches_per_epoch", "brain_to_imitate", "demo_path"]
"""These were gone by 0.14, when the unit of steps changed."""
_LATE = ["self_play", "steps_per_update", "threaded", "init_path"]
KEYS = ["trainer", *_HYPERPARAMETERS, *_NETWORK, "use_recurrent", *_MEMORY, *_SAME, "reward_signals"]
KEYS = list(dict.fromkeys([*KEYS, *_EARLY, *_LATE, "behavioral_cloning", "num_update", "train_interval"]))
_TODAYS = ("trainer_type", "hyperparameters", "network_settings")


def is_flat(root: Item) -> bool:
    """For a file with none of the keys that today's format has at its top."""
    sections = [item for item in root.named().values() if isinstance(item.value, dict)]
    return DEFAULT in root.block() or any(folded(key) in KEYS for section in sections for key in section.value)


def flat_sections(root: Item, step_unit: Item | None) -> tuple[Item | None, Block]:
    """What an unlisted brain gets, if anything, and each brain's settings.

    :param step_unit: the flag.
    """
    written = {DEFAULT if folded(name) == DEFAULT else name: item for name, item in root.named().items()}
    if len(written) < len(root.named()):
        root.block()  # which names the two spellings
    own = {name: _followed(name, written).block() for name in written}
    for name, entries in own.items():
        for item in (entries[key] for key in _TODAYS if key in entries):
            raise item.error(
                f"{item.name} is a key of today's format, and this file is in the old flat one: it has no `behaviors:` "
                "at its top. Put the sections under that, or use the old keys."
            )
        refuse_unknown(entries, KEYS, "the flat format", lenient=True)
        own[name] = {key: item for key, item in entries.items() if key in KEYS}
    unit = step_unit or _step_unit(root, own)
    sections = {name: _Section(written[name], own.get(DEFAULT, {}) | entries) for name, entries in own.items()}
    shaped = {name: section.in_todays_shape(unit) for name, section in sections.items()}
    _warn_of_unused(own, sections)
    default = shaped.pop(DEFAULT, None)
    if default is not None and shaped and not sections[DEFAULT].is_complete:
        default = None  # each brain's section has its own teacher or recording
    return default, shaped


def _followed(name: str, written: Block) -> Item:
    """A section that is text is an alias of another."""
    chain, item = {name: None}, written[name]
    while isinstance(item.value, str):
        if item.value not in written:
            advice = suggestion(item.value, [each for each in written if each != name] or [DEFAULT])
            raise item.error(f"{item.name} is an alias of {item}, and there is no such section. {advice}")
        if item.value in chain:
            raise item.error(f"the aliases go round in a circle: {' -> '.join([*chain, item.value])}.")
        if len(chain) > 32:
            raise item.error(f"{name} leads through over 32 aliases.")
        chain[item.value] = None
        item = written[item.value]
    return item


def _step_unit(root: Item, own: dict[str, Block]) -> Item:
    """Up to 0.13 steps are exchanges, and from 0.14 agent steps. Most files have a key that dates them."""
    keys = {key for entries in own.values() for key in entries}
    is_late = not keys.isdisjoint(_LATE)
    is_early = not keys.isdisjoint(_EARLY) or not (is_late or "reward_signals" in keys)
    unit: StepUnit = "exchanges" if is_early else "agent_steps"
    is_chosen = "step_unit" in own.get(DEFAULT, {}) or all("step_unit" in entries for entries in own.values())
    if is_early == is_late and not is_chosen:
        period = own.get(DEFAULT, {}).get("summary_freq")
        # With the change of unit, the shipped file's summary_freq went from 1,000 to 10,000.
        unit = "agent_steps" if period and (as_number(period.value) or 0) >= 10_000 else "exchanges"
        root.warn(
            "max_steps and summary_freq count exchanges with the environment up to ML-Agents 0.13, and agent steps "
            f"from 0.14. This file could be from either, and is taken to count {unit.replace('_', ' ')}. Choose with "
            "--step-unit exchanges or --step-unit agent_steps, or with step_unit under default."
        )
    return item_of(unit, "step_unit", root.source)


def _warn_of_unused(own: dict[str, Block], sections: dict[str, "_Section"]) -> None:
    """A key of `default` is of use if any brain uses it, and some had to be there even when switched off."""
    for name, entries in own.items():
        for key, item in entries.items():
            heirs = [each for each in sections.values() if each.entries.get(key) is item]
            is_filler = name == DEFAULT and as_number(item.value) == (_MEMORY | _CURIOSITY).get(key, math.nan)
            if not is_filler and all(key in each.unused for each in heirs):
                item.unused(sections[name].unused[key])


class _Section:
    """:ivar unused: why, by key."""

    def __init__(self, item: Item, entries: Block) -> None:
        self.item, self.entries = item, entries
        self.unused: dict[str, str] = {}
        word = choice(entries["trainer"], [*TRAINERS, "imitation"]) if "trainer" in entries else "ppo"
        self.trainer = "online_bc" if word == "imitation" else word
        self.is_complete = self.trainer not in NEEDED or NEEDED[self.trainer] in entries

    def in_todays_shape(self, step_unit: Item) -> Item:
        hyperparameters, network = self._hyperparameters(), self._some(_NETWORK)
        if memory := self._switched("use_recurrent", _MEMORY):
            if self.trainer in NEEDED and "sequence_length" not in self.entries:
                memory["sequence_length"] = self._implied("sequence_length", 32)
            network["memory"] = self.entries["use_recurrent"].holding(memory)
            self._fit_a_sequence(hyperparameters, memory["sequence_length"])
        shaped = {key: self._implied(key, value) for key, value in _SHIPPED.items()}
        shaped |= {"step_unit": step_unit, **self._some(_SAME), "trainer_type": self._implied("trainer", self.trainer)}
        shaped["hyperparameters"] = self.item.holding(hyperparameters)
        shaped["network_settings"] = self.item.holding(network)
        if self.trainer in NEEDED:
            others = ["gamma", "use_curiosity", *_CURIOSITY, "reward_signals", "behavioral_cloning", "pretraining"]
            self._leave([*others, "self_play"], f"the trainer is {self.trainer}")
        else:
            shaped |= self._extras(hyperparameters)
        return self.item.holding(shaped)

    def _hyperparameters(self) -> Block:
        names = hyperparameter_names(self.trainer)
        entries = self._some(names)
        self._leave([key for key in _HYPERPARAMETERS if key not in names], f"the trainer is {self.trainer}")
        pace = self._some(["train_interval", "num_update"])
        if self.trainer != "sac" or "steps_per_update" in entries:
            self._leave(list(pace), "steps_per_update replaces it" if self.trainer == "sac" else "it is for sac")
        elif pace:
            interval, updates = (
                convert(pace[key], int) if key in pace else 1 for key in ("train_interval", "num_update")
            )
            first = next(iter(pace.values()))
            entries["steps_per_update"] = first.holding(interval / updates)
            first.warn(
                f"train_interval / num_update is read as steps_per_update: {interval / updates:g}. That counts agent "
                "steps, where these counted exchanges: for the same pace, set it to that times the number of agents."
            )
        if "beta_schedule" in names:  # these two always decayed, whatever the learning rate did
            entries = {key: self._implied(key, "linear") for key in ("beta_schedule", "epsilon_schedule")} | entries
        return entries

    def _fit_a_sequence(self, hyperparameters: Block, length: Item) -> None:
        """These releases took at least one whole sequence for a minibatch, where today's refuse."""
        size = hyperparameters.get("batch_size")
        if size is not None and convert(size, int) < convert(length, int):
            size.warn(f"{self.item.name}'s batch_size is raised to {length}, so that it holds a whole sequence.")
            hyperparameters["batch_size"] = length

    def _extras(self, hyperparameters: Block) -> Block:
        extras = self._some(["behavioral_cloning", "self_play"])
        if "behavioral_cloning" in extras:
            self._leave(["pretraining"], "behavioral_cloning replaces it")
        elif "pretraining" in self.entries:
            extras["behavioral_cloning"] = self.entries["pretraining"]
        if "self_play" in extras and extras["self_play"].value is not None:
            games = extras["self_play"].block()
            if "play_against_current_self_ratio" in games and "play_against_latest_model_ratio" not in games:
                games["play_against_latest_model_ratio"] = games.pop("play_against_current_self_ratio")
            extras["self_play"] = extras["self_play"].holding(games)
        is_nested = "reward_signals" in self.entries and self.entries["reward_signals"].value is not None
        return extras | {"reward_signals": self._nested_signals(hyperparameters) if is_nested else self._signals()}

    def _signals(self) -> Item:
        """Curiosity was added to the one reward, and so shares its discount."""
        discount = self._some(["gamma"])
        signals = {"extrinsic": self.item.holding(discount)}
        if given := self._switched("use_curiosity", _CURIOSITY):
            curiosity = {"strength": given["curiosity_strength"], "encoding_size": given["curiosity_enc_size"]}
            signals["curiosity"] = self.item.holding(discount | curiosity)
        return self.item.holding(signals)

    def _nested_signals(self, hyperparameters: Block) -> Item:
        self._leave(["gamma", "use_curiosity", *_CURIOSITY], "reward_signals replaces it")
        signals = self.entries["reward_signals"].block()
        if pace := signals.pop("reward_signal_steps_per_update", None):
            if self.trainer == "sac":
                hyperparameters["reward_signal_steps_per_update"] = pace
            else:
                pace.unused("it is for sac")
        if count := signals.pop("reward_signal_num_update", None):
            count.unused("write reward_signal_steps_per_update, in agent steps, in its place")
        if "gail" in signals and not {"encoding_size", "network_settings"} & set(gail := signals["gail"].block()):
            signals["gail"] = signals["gail"].holding(gail | {"encoding_size": self._implied("encoding_size", 64)})
        return self.entries["reward_signals"].holding(signals)

    def _switched(self, switch: str, defaults: dict[str, Any]) -> Block:
        """The keys that go with `switch`, or none if it is off."""
        if switch in self.entries and convert(self.entries[switch], bool):
            return {key: self._implied(key, value) for key, value in defaults.items()} | self._some(list(defaults))
        self._leave(list(defaults), f"{switch} is off")
        return {}

    def _some(self, keys: list[str]) -> Block:
        return {key: self.entries[key] for key in keys if key in self.entries}

    def _leave(self, keys: list[str], cause: str) -> None:
        self.unused |= dict.fromkeys(keys, cause)

    def _implied(self, key: str, value: Any) -> Item:
        return dataclasses.replace(self.item, value=value, name=key, is_inherited=True)
