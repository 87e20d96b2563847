"""One behavior's settings in today's format, which the old flat format is first put into."""

import dataclasses
from typing import Any

from canter.academy.settings.fields import build, choice, convert, field_types, refuse_unknown
from canter.academy.settings.items import Block, Item, item_of, merged
from canter.academy.settings.schema import (
    BehaviorSettings,
    CloningSettings,
    CuriositySettings,
    GAILSettings,
    NetworkSettings,
    PPOSettings,
    RNDSettings,
    SACSettings,
    SelfPlaySettings,
    SignalSettings,
)
from canter.academy.settings.writing import behavior_as_data

TRAINERS: dict[str, type] = {
    "ppo": PPOSettings,
    "sac": SACSettings,
    "poca": PPOSettings,
    "online_bc": CloningSettings,
    "offline_bc": CloningSettings,
}
NEEDED = {"online_bc": "brain_to_imitate", "offline_bc": "demo_path"}
_NOT_FOR = {"poca": "shared_critic", "online_bc": "demo_path", "offline_bc": "brain_to_imitate"}
_RETIRED = {"framework": "canter always trains with PyTorch", "output_path": "results go under --results-dir"}
_SIGNALS: dict[str, type[SignalSettings]] = {
    "extrinsic": SignalSettings,
    "curiosity": CuriositySettings,
    "gail": GAILSettings,
    "rnd": RNDSettings,
}


def hyperparameter_names(trainer: str) -> list[str]:
    return [name for name in field_types(TRAINERS[trainer]) if name != _NOT_FOR.get(trainer)]


def over_defaults(section: Item, written: Item, defaults: BehaviorSettings) -> Item:
    """`section` on top of `default_settings`, whose gaps are filled first, as in ML-Agents.

    So a `beta_schedule` that followed the defaults' `learning_rate_schedule` does not follow the behavior's.
    """
    data = behavior_as_data(defaults)
    trainer = section.block().get("trainer_type")
    kind = defaults.trainer_type if trainer is None else choice(trainer, TRAINERS)
    if kind != defaults.trainer_type:  # which ML-Agents refuses. One trainer's built-in values are not another's
        chosen = written.block().get("hyperparameters", written.holding(None)).block()
        shared = [name for name in hyperparameter_names(kind) if name in chosen]
        data["hyperparameters"] = {name: data["hyperparameters"][name] for name in shared}
    inherited = item_of(data, written.name, written.source, written.path, is_inherited=True)
    return merged(inherited, section.holding(section.named()))


def resolve_behavior(section: Item) -> BehaviorSettings:
    entries = section.block()
    for key in (key for key in _RETIRED if key in entries):
        entries.pop(key).unused(_RETIRED[key])
    refuse_unknown(entries, field_types(BehaviorSettings), f"the behavior {section.name}")
    if "hyperparameters" in entries and "trainer_type" not in entries:
        raise entries["hyperparameters"].error("hyperparameters needs a trainer_type beside it: ppo, sac or poca.")
    trainer = choice(entries["trainer_type"], TRAINERS) if "trainer_type" in entries else "ppo"
    empty = section.holding(None)
    ready: dict[str, Any] = {
        "trainer_type": trainer,
        "hyperparameters": _hyperparameters(entries.get("hyperparameters", empty), trainer),
        "network_settings": _network(entries.get("network_settings", empty)),
    }
    if entries.get("reward_signals", empty).value is not None:
        ready["reward_signals"] = _signals(entries["reward_signals"])
    else:
        entries.pop("reward_signals", None)
    if entries.get("self_play", empty).value is not None:
        ready["self_play"] = _self_play(entries["self_play"])
    behavior = _with_even_checkpoints(build(BehaviorSettings, section, entries, **ready), entries)
    _check_together(behavior, section, entries)
    return behavior


def _hyperparameters(block: Item, trainer: str) -> Any:
    entries = block.block()
    refuse_unknown(entries, hyperparameter_names(trainer), f"{trainer}'s hyperparameters")
    if trainer in NEEDED and entries.get(NEEDED[trainer], block.holding(None)).value is None:
        raise block.error(f"the trainer {trainer} needs {NEEDED[trainer]}.")
    followers = {
        "beta_schedule": "learning_rate_schedule",
        "epsilon_schedule": "learning_rate_schedule",
        "reward_signal_steps_per_update": "steps_per_update",
    }
    for follower, leader in followers.items():
        if leader in entries and follower in hyperparameter_names(trainer):
            entries.setdefault(follower, entries[leader])
    return build(TRAINERS[trainer], block, entries)


def _network(block: Item) -> NetworkSettings:
    network = build(NetworkSettings, block, lenient=True)
    if network.memory is not None and network.memory.memory_size % 2:
        size = block.block()["memory"].block()["memory_size"]
        raise size.error(f"memory_size must be even, since half is the LSTM's output and half its cell, not {size}.")
    if network.num_layers == 0:
        block.block()["num_layers"].warn("num_layers: 0 builds one layer, as it does in ML-Agents today.")
    return network


def _signals(block: Item) -> dict[str, SignalSettings]:
    entries = block.block()
    refuse_unknown(entries, _SIGNALS, "reward_signals")
    entries = {name: item for name, item in entries.items() if item.value is not False}  # one of default_settings's
    if not entries:
        raise block.error("reward_signals is empty, so there would be nothing to learn from.")
    if "extrinsic" not in entries:
        block.warn("reward_signals does not list extrinsic, so the environment's own rewards are not learned from.")
    return {name: _signal(name, item) for name, item in entries.items()}


def _signal(name: str, block: Item) -> SignalSettings:
    entries = block.block()
    width = None if name == "extrinsic" else entries.pop("encoding_size", None)
    written = entries.get("network_settings", block.holding(None))
    network = _network(written)
    if width is not None and width.value is not None:
        units = convert(width, int)
        if written.value is None:
            network = NetworkSettings(hidden_units=units)
        elif units != network.hidden_units:
            owner = "default_settings gives this signal network_settings, and " * written.is_inherited
            width.unused(f"{owner}network_settings.hidden_units counts, which is {network.hidden_units}")
    if name == "extrinsic" and network != NetworkSettings():
        written.unused("the extrinsic signal has no network. The behavior's own network_settings shape the critic")
    elif network.memory is not None:
        written.block()["memory"].unused(f"the networks of {name} have no memory")
    return build(_SIGNALS[name], block, entries, network_settings=network)


def _self_play(block: Item) -> SelfPlaySettings:
    settings = build(SelfPlaySettings, block, lenient=True)
    return (
        settings
        if "team_change" in block.block()
        else dataclasses.replace(settings, team_change=5 * settings.save_steps)
    )


def _with_even_checkpoints(behavior: BehaviorSettings, entries: Block) -> BehaviorSettings:
    if not behavior.even_checkpoints:
        return behavior
    if behavior.keep_checkpoints < 1:
        raise entries["even_checkpoints"].error("even_checkpoints needs a keep_checkpoints of at least 1.")
    interval = max(behavior.max_steps // behavior.keep_checkpoints, 1)
    if "checkpoint_interval" in entries and behavior.checkpoint_interval != interval:
        entries["checkpoint_interval"].unused(f"even_checkpoints makes it max_steps / keep_checkpoints, {interval}")
    return dataclasses.replace(behavior, checkpoint_interval=interval)


def _check_together(behavior: BehaviorSettings, section: Item, entries: Block) -> None:
    hyper, memory = behavior.hyperparameters, behavior.network_settings.memory
    written = entries.get("hyperparameters", section.holding(None)).block()
    if memory is not None and memory.sequence_length > hyper.batch_size:
        block = entries["network_settings"].block()["memory"]
        raise _own(block.block().get("sequence_length"), written.get("batch_size"), block).error(
            f"{section.name}'s sequence_length, {memory.sequence_length}, must not be above its batch_size, "
            f"{hyper.batch_size}: a minibatch holds whole sequences."
        )
    if behavior.target_reward is None and behavior.target_episodes != BehaviorSettings.target_episodes:
        entries["target_episodes"].unused("there is no target_reward")
    if isinstance(hyper, CloningSettings):
        return
    if hyper.batch_size > hyper.buffer_size:
        raise _own(written.get("batch_size"), written.get("buffer_size"), section).error(
            f"{section.name}'s batch_size, {hyper.batch_size}, must not be above its buffer_size, {hyper.buffer_size}: "
            "no minibatch could be filled."
        )
    first = "buffer_size" if isinstance(hyper, PPOSettings) else "buffer_init_steps"
    if behavior.step_unit == "agent_steps" and behavior.max_steps < getattr(hyper, first):
        _own(entries.get("max_steps"), written.get(first), section).warn(
            f"{section.name} stops at max_steps, {behavior.max_steps}, before its first update, which waits for "
            f"{first}, {getattr(hyper, first)}."
        )
    is_apart = isinstance(hyper, SACSettings) and hyper.reward_signal_steps_per_update != hyper.steps_per_update
    if is_apart and list(behavior.reward_signals) == ["extrinsic"]:
        written["reward_signal_steps_per_update"].unused("the extrinsic signal, the only one, has nothing to update")


def _own(*items: Item | None) -> Item:
    """The first that the behavior itself has written."""
    return next(item for item in sorted(filter(None, items), key=lambda item: item.is_inherited))
