"""The search space of each algorithm, cut to the environment and to the step budget.

The ranges are those in which published settings lie, over classic control, MuJoCo and Atari. What is not searched stays
as the base settings have it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gymnasium import spaces

from canter.envs.spaces import is_image_space
from canter.envs.structure import leaves
from canter.experiment.env_options import flat_options
from canter.experiment.settings import Settings
from canter.experiment.training import make_test_envs
from canter.experiment.tuning.ranges import Choice, Range, Span
from canter.experiment.wrapping import time_limit_of

Ranges = dict[str, Range]
_FEWEST_UPDATES = 10
"""A run ends with a whole rollout, so this also keeps a trial from overrunning its budget by more than a tenth."""
_USUAL_EPISODE = 1000
"""Steps, where there is no time limit."""
_SWITCH = Choice([False, True])
_SCHEDULED = ("constant", "lin")
_BOUND_BY_BUDGET = ("n_steps", "n_delta", "n_top", "learning_starts", "target_update_interval")
"""These ranges are not widened to take in the base settings, which may be meant for a far longer run."""
_NOT_OF_MLAGENTS = ("net_arch", "activation_fn", "lstm_hidden_size", "enable_critic_lstm", "use_sde", "sde_sample_freq")
"""To give one of these would be to choose other networks."""


@dataclasses.dataclass(frozen=True)
class Task:
    """What a space has to suit."""

    base: Settings
    held: Collection[str]
    """The dotted keys that the built-in space must leave alone."""
    sees_images: bool
    sees_a_vector: bool
    has_box_actions: bool

    @classmethod
    def of(cls, base: Settings, held: Collection[str]) -> "Task":
        with contextlib.closing(make_test_envs(base, 1, base.seed)) as envs:
            seen, actions = envs.observation_space, envs.action_space
        images = any(is_image_space(leaf) or len(leaf.shape or ()) == 3 for _, leaf in leaves(seen))
        return cls(base, held, images, isinstance(seen, spaces.Box) and not images, isinstance(actions, spaces.Box))

    def __getitem__(self, key: str) -> Any:
        return setting(self.base, key)

    def is_free(self, key: str) -> bool:
        return not any(overlap(key, other) for other in self.held)

    def may_have(self, switch: str) -> bool:
        return self.is_free(switch) or bool(self[switch])


def setting(settings: Settings, key: str) -> Any:
    """The value of a dotted key, or None if the settings leave it to a default."""
    value: Any = vars(settings) | flat_options(settings) | settings.options
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return bool(value) if key == "normalize" else value


def overlap(key: str, other: str) -> bool:
    """Whether the keys are the same, or one is part of the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def built_in_ranges(task: Task) -> Ranges:
    ranges = _SPACES[task.base.algorithm](task)
    if task["networks"] == "mlagents":
        ranges = {key: one for key, one in ranges.items() if key.rpartition(".")[2] not in _NOT_OF_MLAGENTS}
        ranges["policy_kwargs.hidden_units"] = Span("pow2", 32, 256)
    ranges = {key: one for key, one in ranges.items() if task.is_free(key)}
    return {key: one if key in _BOUND_BY_BUDGET else one.including(task[key]) for key, one in ranges.items()}


def fitted(base: Settings, drawn: Mapping[str, Any], free: Collection[str]) -> dict[str, Any]:
    """`drawn`, with those of its values that are `free` moved to where they go with the rest."""
    values = dict(drawn)

    def now(key: str) -> Any:
        return values[key] if key in values else setting(base, key)

    def move(key: str, to: Callable[[Any], Any]) -> None:
        if key in free:
            values[key] = to(values[key])

    if "gae_lambda" in base.options and "batch_size" in base.options:
        if "batch_size" not in free:
            stride = now("batch_size") // math.gcd(now("batch_size"), now("n_envs"))
            move("n_steps", lambda steps: max(steps // stride, 1) * stride)
        move("batch_size", lambda size: _nearest_divisor(now("n_steps") * now("n_envs"), size))
    if isinstance(now("train_freq"), int):  # at most one update for each new transition
        move("gradient_steps", lambda updates: min(updates, now("train_freq") * now("n_envs")))
    move("n_top", lambda top: min(top, now("n_delta")))
    move("n_delta", lambda directions: max(directions, now("n_top") or 1))
    move("top_quantiles_to_drop_per_net", lambda drop: min(drop, (now("policy_kwargs.n_quantiles") or math.inf) - 1))
    move("sde_sample_freq", lambda steps: steps if now("use_sde") else -1)
    return values


def _nearest_divisor(rows: int, size: int) -> int:
    divisors = {one for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for one in (low, rows // low)}
    return min(sorted(divisors - {1}) or [size], key=lambda divisor: abs(math.log(divisor / size)))


# Parts that algorithms share


def _common(task: Task, fastest: float = 1e-2) -> Ranges:
    return {
        "learning_rate": Span("log", 2e-5, 1e-3 if task.sees_images else fastest, _SCHEDULED),
        "gamma": Span("near1", 0.9, 0.999),
    }


def _network(task: Task, *widths: Any) -> Ranges:
    """After a convolutional extractor, the layers are left as they are."""
    if task.sees_images:
        return {}
    return {"policy_kwargs.net_arch": Choice(list(widths)), "policy_kwargs.activation_fn": Choice(["Tanh", "ReLU"])}


def _normalization(task: Task) -> Ranges:
    return {"normalize": _SWITCH} if task.sees_a_vector and not task["normalize"] else {}


def _state_dependent_noise(task: Task) -> Ranges:
    if not (task.has_box_actions and task.may_have("use_sde")):
        return {}
    switch: Ranges = {} if task["policy_kwargs.squash_output"] else {"use_sde": _SWITCH}  # squashing needs gSDE
    return switch | {"sde_sample_freq": Span("pow2", 4, 64)}


# On-policy


def _on_policy(task: Task, shortest: int, longest: int) -> Ranges:
    most = max(task.base.steps // (_FEWEST_UPDATES * task.base.n_envs), 2)
    ranges = _common(task) | {
        "n_steps": Span("pow2", shortest, min(longest, 512) if task.sees_images else longest).up_to(most),
        "gae_lambda": Span("uniform", 0.8, 1.0),
    }
    ranges |= _network(task, [32, 32], [64, 64], [128, 128], [256, 256]) | _normalization(task)
    if task.has_box_actions:
        ranges["policy_kwargs.log_std_init"] = Span("uniform", -3.0, 0.5)
    return ranges | _state_dependent_noise(task)


def _loss_weights() -> Ranges:
    return {
        "ent_coef": Span("log", 1e-6, 0.05),
        "vf_coef": Span("uniform", 0.2, 1.0),
        "max_grad_norm": Span("log", 0.3, 5.0),
    }


def _a2c(task: Task) -> Ranges:
    return _on_policy(task, 4, 256) | _loss_weights() | {"normalize_advantage": _SWITCH}


def _ppo(task: Task) -> Ranges:
    ranges = _on_policy(task, 32, 4096) | _loss_weights()
    return ranges | {
        "batch_size": Span("pow2", 32, 512),
        "n_epochs": Span("logint", 2, 10 if task.sees_images else 20),
        "clip_range": Span("uniform", 0.1, 0.4),
    }


def _maskable_ppo(task: Task) -> Ranges:
    return _ppo(dataclasses.replace(task, has_box_actions=False))


def _recurrent_ppo(task: Task) -> Ranges:
    ranges = _ppo(task) | {"policy_kwargs.lstm_hidden_size": Span("pow2", 32, 256)}
    return ranges if task["policy_kwargs.shared_lstm"] else ranges | {"policy_kwargs.enable_critic_lstm": _SWITCH}


def _trpo(task: Task) -> Ranges:
    return _on_policy(task, 128, 4096) | {
        "batch_size": Span("pow2", 32, 512),
        "target_kl": Span("log", 1e-3, 0.1),
        "n_critic_updates": Span("logint", 5, 30),
        "cg_max_steps": Span("int", 5, 25),
        "cg_damping": Span("log", 0.01, 0.5),
    }


def _ars(task: Task) -> Ranges:
    steps_a_direction = 2 * task["n_eval_episodes"] * (time_limit_of(task.base) or _USUAL_EPISODE)
    directions = Span("pow2", 2, 64).up_to(max(task.base.steps // (_FEWEST_UPDATES * steps_a_direction), 2))
    ranges: Ranges = {
        "learning_rate": Span("log", 1e-3, 0.3),
        "delta_std": Span("log", 5e-3, 0.5),
        "n_delta": directions,
        "n_top": Span("pow2", 1, 64).up_to(directions.high if task.is_free("n_delta") else task["n_delta"]),
    }
    if task["policy"] != "LinearPolicy":
        ranges |= _network(task, [16], [64], [64, 64]) | {"zero_policy": _SWITCH}
    return ranges | _normalization(task)


# Off-policy


def _off_policy(task: Task) -> Ranges:
    ranges = _common(task, 5e-3) | {
        "batch_size": Span("pow2", 32, 128 if task.sees_images else 512),
        "learning_starts": Span("logint", 100, 100_000).up_to(task.base.steps // _FEWEST_UPDATES),
    }
    if task["replay_buffer_class"] == "HerReplayBuffer":
        ranges["replay_buffer_kwargs.n_sampled_goal"] = Span("int", 1, 8)
        ranges["replay_buffer_kwargs.goal_selection_strategy"] = Choice(["future", "final", "episode"])
    elif task["replay_buffer_class"] is None and not task["optimize_memory_usage"]:
        ranges["n_steps"] = Span("int", 1, 5)
    return ranges


def _value_based(task: Task) -> Ranges:
    n_envs = task.base.n_envs  # the target cannot be updated more often than the environments step
    interval = Span("logint", max(10, n_envs), max(20_000, n_envs)).up_to(max(task.base.steps // 10, n_envs))
    ranges = _off_policy(task) | _network(task, [64, 64], [128, 128], [256, 256])
    ranges["target_update_interval"] = interval
    if isinstance(task["train_freq"], int):
        ranges["train_freq"] = Span("pow2", 1, 16)
        if task["gradient_steps"] > 0 and not task.sees_images:
            ranges["gradient_steps"] = Span("pow2", 1, 8)
    if task["exploration_initial_eps"] > 0:
        ranges["exploration_fraction"] = Span("uniform", 0.01, 0.5)
        ranges["exploration_final_eps"] = Span("uniform", 0.0, min(0.15, task["exploration_initial_eps"]))
    return ranges


def _dqn(task: Task) -> Ranges:
    return _value_based(task) | {"double_q": _SWITCH, "policy_kwargs.dueling": _SWITCH}


def _qrdqn(task: Task) -> Ranges:
    return _dqn(task) | {"policy_kwargs.n_quantiles": Span("logint", 8, 200)}


def _rainbow(task: Task) -> Ranges:
    """Returns have to lie between the ends of the distribution, whose defaults suit Atari's clipped rewards."""
    ends: Ranges = {
        "policy_kwargs.v_min": Choice([-1000.0, -100.0, -10.0, -1.0, 0.0]),
        "policy_kwargs.v_max": Span("log", 1.0, 1000.0),
    }
    spans_zero = (task["policy_kwargs.v_min"] or 0) <= 0 < (task["policy_kwargs.v_max"] or 1)
    return _value_based(task) | (ends if spans_zero and not task.base.atari else {})


def _with_targets(task: Task) -> Ranges:
    networks = _network(task, [64, 64], [128, 128], [256, 256], [400, 300])
    return _off_policy(task) | networks | {"tau": Span("log", 1e-3, 0.05)}


def _ddpg(task: Task) -> Ranges:
    noise: Ranges = {"action_noise": Span("uniform", 0.02, 0.5, ("normal", "ou"))}
    return _with_targets(task) | (noise if task.has_box_actions else {})


def _td3(task: Task) -> Ranges:
    return _ddpg(task) | {"target_policy_noise": Span("uniform", 0.05, 0.4), "policy_delay": Span("int", 1, 4)}


def _sac(task: Task) -> Ranges:
    return _with_targets(task) | {"ent_coef": Choice(["auto", "auto_0.1", "auto_0.01"])} | _state_dependent_noise(task)


def _tqc(task: Task) -> Ranges:
    return _sac(task) | {"top_quantiles_to_drop_per_net": Span("int", 0, 5)}


def _crossq(task: Task) -> Ranges:
    networks = _network(task, *({"pi": [256, 256], "qf": [width, width]} for width in (256, 512, 1024)))
    return _off_policy(task) | networks | {"policy_delay": Span("int", 1, 4)} | _state_dependent_noise(task)


_SPACES: dict[str, Callable[[Task], Ranges]] = {
    **{"a2c": _a2c, "ppo": _ppo, "maskableppo": _maskable_ppo, "recurrentppo": _recurrent_ppo},
    **{"trpo": _trpo, "ars": _ars, "dqn": _dqn, "qrdqn": _qrdqn, "rainbow": _rainbow},
    **{"ddpg": _ddpg, "td3": _td3, "sac": _sac, "tqc": _tqc, "crossq": _crossq},
}
