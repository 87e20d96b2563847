"""The PPO of five libraries, each as keyword arguments of the one `PPO`. docs/variants.md explains the options."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gymnasium import spaces

from canter.envs.spaces import is_image_space
from canter.envs.structure import leaves
from canter.ppo.networks import why_not_mlagents

VARIANTS = ("sb3", "cleanrl", "baselines", "tianshou", "mlagents")
FAMILIES = ("atari", "mujoco")


class _Either(NamedTuple):
    atari: Any
    mujoco: Any


_ROOT_TWO = 2**0.5
_FALLING_RATE = _Either("lin_2.5e-4", "lin_3e-4")
_STEPS, _BATCH, _CLIP = _Either(128, 2048), _Either(256, 64), _Either(0.1, 0.2)
_MLAGENTS_ROLLOUT = 10240
"""Steps of all environments together."""

# A value for each of VARIANTS, in that order. A library that lacks an option has the default, which then does nothing.
_TABLE: dict[str, tuple[Any, ...]] = {
    "value_loss_scale": (1.0, 0.5, 0.5, 1.0, 1.0),
    # ML-Agents' loss has "max", but its buffer overwrites the old values with the targets, so the plain error wins.
    "value_clip": ("none", "max", "max", "max", "none"),
    "truncation": ("bootstrap", "terminal", "terminal", "bootstrap", "bootstrap"),
    "bootstrap_obs": ("next", "next", "next", _Either("current", "next"), "next"),
    "normalize_advantage": (True, True, True, _Either(True, False), True),
    "advantage_std_ddof": (1, 1, 0, 1, 0),
    "recompute_advantage": (False, False, False, _Either(False, True), False),
    "return_scaling": (False, False, False, _Either(False, True), False),
    "dual_clip": (None,) * 5,
    "adam_eps": (1e-5, 1e-5, 1e-5, _Either(1e-5, 1e-8), 1e-8),
    "adam_eps_mode": ("torch", "torch", "tf1", "torch", "torch"),
    "grad_clip_mode": ("torch", "torch", "tf1", "torch", "torch"),
    "schedule_timing": ("after_rollout", "before_rollout", "before_rollout", "before_rollout", "after_rollout"),
    "update_count": ("ceil", "floor", "floor", "ceil", "ceil"),
    "clamp_progress": (False, True, True, True, True),
    "kl_stop": ("minibatch", "epoch", "none", "none", "none"),
    "kl_stop_factor": (1.5, 1.0, 1.5, 1.5, 1.5),
    "kl_estimator": ("k3", "k3", "k2", "k3", "k3"),
    "minibatch_remainder": ("keep", "keep", "error", "merge", "drop"),
    "policy_head_gain": (0.01, 0.01, 0.01, _Either("default", 0.01 * _ROOT_TWO), None),
    "value_head_gain": (1.0, 1.0, 1.0, _Either("default", _ROOT_TWO), None),
    "log_std_init": (0.0, 0.0, 0.0, -0.5, 0.0),
    "action_bounds": ("clip", "clip", "clip", "clip_rescale", "clip3_rescale"),
    "pixel_divisor": (255.0,) * 5,
    "ratio": (*["joint"] * 4, "per_entry"),
    "entropy_reduction": (*["sum"] * 4, "mean_continuous"),
    "advantage_scope": (*["minibatch"] * 4, "rollout"),
    "time_horizon": (*[None] * 4, 64),
    "networks": (*["default"] * 4, "mlagents"),
    "n_steps": (_STEPS, _STEPS, _STEPS, _Either(100, 256), _MLAGENTS_ROLLOUT),
    "batch_size": (*[_BATCH] * 4, 1024),
    "n_epochs": (*[_Either(4, 10)] * 4, 3),
    "learning_rate": (_Either("lin_2.5e-4", 3e-4), _FALLING_RATE, _FALLING_RATE, _FALLING_RATE, "lin_3e-4_to_1e-10"),
    "clip_range": (_Either("lin_0.1", 0.2), _CLIP, _CLIP, _CLIP, "lin_0.2_to_0.1"),
    "ent_coef": (*[_Either(0.01, 0.0)] * 4, "lin_5e-3_to_1e-5"),
    "vf_coef": (0.5, 0.5, 0.5, 0.25, 0.5),
    "gamma": (0.99,) * 5,
    "gae_lambda": (0.95,) * 5,
    "max_grad_norm": (*[0.5] * 4, None),
}
_MINIBATCHES = {"cleanrl": _Either(4, 32), "baselines": _Either(4, 32)}
"""These two fix the number of minibatches in an epoch, and not their size."""


def preset(name: str, family: str) -> dict[str, Any]:
    """A variant's keywords for `PPO`, as plain data: "lin_3e-4" is 3e-4 times the progress remaining.

    They suit the library's own rollout size and no `clip_range_vf`. `preset_under` follows other choices of those.
    """
    if not isinstance(name, str) or name not in VARIANTS:
        raise ValueError(f"variant must be one of {', '.join(map(repr, VARIANTS))}, not {name!r}.")
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(map(repr, FAMILIES))}, not {family!r}.")
    column = {option: row[VARIANTS.index(name)] for option, row in _TABLE.items()}
    return {option: getattr(value, family) if type(value) is _Either else value for option, value in column.items()}


def preset_under(name: str, family: str, given: dict[str, Any], n_envs: int) -> dict[str, Any]:
    """What the variant adds to the keywords `given`, with the entries that depend on those worked out."""
    options = preset(name, family)
    if name == "mlagents":
        options["n_steps"] = -(-_MLAGENTS_ROLLOUT // n_envs)
        if why_not_mlagents(
            given.get("policy") or "MlpPolicy", given.get("policy_kwargs") or {}, given.get("use_sde", False)
        ):
            options["networks"] = "default"
    steps = given.get("n_steps", options["n_steps"])
    if name in _MINIBATCHES and hasattr(steps, "__index__"):
        options["batch_size"] = max(int(steps) * n_envs // getattr(_MINIBATCHES[name], family), 2)
    if options["value_clip"] == "none" and given.get("clip_range_vf") is not None:
        options["value_clip"] = "clipped_only"
    settled = {*given, *_settled_by(given.get("policy_kwargs") or {})}
    return {option: value for option, value in options.items() if option not in settled}


def _settled_by(policy_kwargs: dict[str, Any]) -> Iterator[str]:
    """The options on which these arguments of the policy have the last word. A class may be given by its name."""
    yield from said_by_policy_kwargs(policy_kwargs)
    if not policy_kwargs.get("ortho_init", True):
        yield from ("policy_head_gain", "value_head_gain")
    optimizer = policy_kwargs.get("optimizer_class", "Adam")
    if getattr(optimizer, "__name__", optimizer) != "Adam":
        yield from ("adam_eps", "adam_eps_mode")


def said_by_policy_kwargs(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The values of those options that can be spelled as arguments of the policy too, and have been."""
    said = {"log_std_init": policy_kwargs.get("log_std_init")}
    said["adam_eps"] = (policy_kwargs.get("optimizer_kwargs") or {}).get("eps")
    if "scale_actions" in policy_kwargs:
        said["action_bounds"] = "clip_rescale" if policy_kwargs["scale_actions"] else "clip"
    return {option: value for option, value in said.items() if value is not None}


def family_of(observation_space: spaces.Space) -> str:
    """Which half of a preset applies: "atari" if the observations are or include images, and otherwise "mujoco"."""
    parts = [leaf for _, leaf in leaves(observation_space) if isinstance(leaf, spaces.Box)]
    return "atari" if any(is_image_space(part, normalized_image=len(parts) == 1) for part in parts) else "mujoco"
