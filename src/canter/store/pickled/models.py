"""What has changed in Stable-Baselines3's models since its release 1.0, and how an old one is brought up to date."""

import base64
import contextlib
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer

Release = tuple[int, ...]

PICKLED = ":serialized:"
STATISTICS_APART = ":statistics apart"
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std_schedule")
RENAMED = {"_last_dones": "_last_episode_starts"}
_REMADE = ("lr_schedule", "exploration_schedule", "_last_lstm_states", "start_time", "rollout_buffer")
_REMADE_BY = {"processes": "ARS", "n_quantiles": "QRDQN"}
_REMOVED = ("eval_env", "policy_base", "remove_time_limit_termination", "_custom_logger", "_logger", "_episode_storage")
_OF_OLD_HER = ("model_class", "online_sampling", "max_episode_length", "n_sampled_goal", "goal_selection_strategy")
_SHARED = re.compile(r"mlp_extractor\.(shared|policy|value)_net\.(\d+)(\..+)")


def is_dropped(attribute: str, data: Mapping[str, Any], algorithms: Callable[[], list[str]]) -> bool:
    """Whether `_setup_model` makes it again, or nothing reads it any more. A subclass may have its own of a name."""
    if attribute in _REMADE_BY:
        return _REMADE_BY[attribute] in algorithms()
    if attribute in _OF_OLD_HER:
        return {"model_class", "online_sampling"} <= data.keys()
    return attribute in _REMADE + _REMOVED or "batch_norm_stats" in attribute


def is_maskable(data: Mapping[str, Any]) -> bool:
    """Whether it is MaskablePPO's, which has no attribute of its own, but classes from a package of its own."""
    for name in ("policy_class", "rollout_buffer_class") if "clip_range" in data else ():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if b".common.maskable." in base64.b64decode(data[name][PICKLED]):
                return True
    return False


def seems_scaled(space: spaces.Space, original: Any, last: Any) -> bool:
    """Whether an off-policy model's last observation has left its space, in which the original one lies.

    That they differ says nothing: without a VecNormalize, `_last_original_obs` is the observation before the last.
    """
    if isinstance(space, spaces.Dict):
        return any(seems_scaled(part, original[key], last[key]) for key, part in space.items())
    if not (isinstance(space, spaces.Box) and original.shape[1:] == last.shape[1:] == space.shape):
        return False
    within, still_within = (np.all((space.low <= values) & (values <= space.high)) for values in (original, last))
    return bool(original.dtype != last.dtype or (within and not still_within))


def difference_in(name: str, space: Any) -> str | None:
    """How canter treats the observation or action space otherwise than Stable-Baselines3 did, if it does."""
    if isinstance(space, spaces.Dict):
        return next(filter(None, (difference_in(name, part) for part in space.values())), None)
    if np.any(getattr(space, "start", 0)):
        return "Stable-Baselines3 numbered them from 0 all the same, and canter numbers them from `start`"
    if name == "action_space" and isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f":
        return "Stable-Baselines3 gave floats all the same, and canter rounds them"
    return None


def lineage(data: Mapping[str, Any], weights: Collection[str]) -> list[str]:
    """The file does not name its algorithm, but each has attributes of its own. Empty if it is none of those."""
    if "n_delta" in data:
        return ["ARS"]
    if "cg_max_steps" in data:
        return ["TRPO"]
    if "clip_range" in data:
        is_recurrent = any(key.startswith("lstm_actor.") for key in weights)
        return ["RecurrentPPO"] * is_recurrent + ["MaskablePPO"] * is_maskable(data) + ["PPO"]
    if "gae_lambda" in data:
        return ["A2C"]
    if "exploration_rate" in data:
        return ["QRDQN" if any(key.startswith("quantile_net.") for key in weights) else "DQN"]
    if "target_entropy" in data:
        is_crossq = "policy_delay" in data and not any(key.startswith("critic_target.") for key in weights)
        return ["TQC" if "top_quantiles_to_drop_per_net" in data else "CrossQ" if is_crossq else "SAC"]
    if "policy_delay" in data:
        return ["DDPG"] * (data["policy_delay"] == 1 and data.get("target_noise_clip") == 0) + ["TD3"]
    return []


def stored_per_env(algorithms: list[str], release: Release) -> bool:
    """Whether the file's `target_update_interval` has been divided by its number of environments."""
    return (algorithms == ["DQN"] and (1, 4) <= release < (2, 0)) or (
        algorithms == ["QRDQN"] and (2, 0) <= release < (2, 4)
    )


def current_policy_kwargs(
    saved: Mapping[str, Any], weights: Mapping[str, Tensor], release: Release, is_stock: bool
) -> dict[str, Any]:
    """The arguments that give today's policy these weights' shapes.

    :param is_stock: the policy's class is one of the library's, and so takes the arguments whose defaults have changed.
    """
    options = {name: value for name, value in saved.items() if name not in ("device", "sde_net_arch")}
    layout = options.get("net_arch")
    if isinstance(layout, list) and layout and isinstance(layout[-1], dict):
        options["net_arch"] = {tower: [*layout[:-1], *layout[-1].get(tower, [])] for tower in ("pi", "vf")}
    if is_stock and release < (2,) and layout is None and (found := _layout_of(weights)) is not None:
        options["net_arch"] = found
    if is_stock and release < (1, 6) and any(key.startswith("critic.") for key in weights):
        options.setdefault("share_features_extractor", True)
    return options


def _layout_of(weights: Mapping[str, Tensor]) -> Any:
    def widths(prefix: str) -> list[int]:
        return [
            len(w) for key, w in weights.items() if key.startswith(prefix) and key.endswith("weight") and w.ndim == 2
        ]

    if "value_net.weight" in weights:
        shared = widths("mlp_extractor.shared_net.")
        return {"pi": shared + widths("mlp_extractor.policy_net."), "vf": shared + widths("mlp_extractor.value_net.")}
    if critic := widths("critic.qf0."):
        return {"pi": widths("actor.latent_pi.") or widths("actor.mu.")[:-1], "qf": critic[:-1]}
    values = widths("q_net.q_net.") or widths("quantile_net.quantile_net.")
    return values[:-1] if values else None


def current_weights(saved: Mapping[str, Tensor], network: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A state dict for `network`, and for each of its keys the saved key that it comes from."""
    present = network.state_dict()
    sources = _sources(saved, present)
    state = OrderedDict((key, saved[source]) for key, source in sources.items())
    if hasattr(saved, "_metadata"):
        vars(state)["_metadata"] = saved._metadata

    if removed := [key for key in state if "sde_features_extractor." in key and key not in present]:
        warnings.warn(
            "The model was trained with sde_net_arch, which Stable-Baselines3 has removed. Its deterministic actions "
            "are the same, but its exploration noise and its optimizer start afresh.",
            stacklevel=2,
        )
        for key in removed:
            del state[key]
        state.update({key: tensor for key, tensor in present.items() if key.endswith("log_std")})
        return state, {}
    return state, sources


def current_actor_critic(saved: Mapping[str, Tensor], policy: nn.Module) -> dict[str, Tensor]:
    """A state dict for an actor-critic policy, from one that was saved alone."""
    state = {key: saved[source] for key, source in _sources(saved, policy.state_dict()).items()}
    extractor = {key: tensor for key, tensor in state.items() if key.startswith("features_extractor.")}
    return {f"{part}_{key}": tensor for part in ("pi", "vf") for key, tensor in extractor.items()} | state


def _sources(saved: Collection[str], present: Collection[str]) -> dict[str, str]:
    is_stock = not any(key.startswith("mlp_extractor.shared_net.") for key in present)  # a user's class may have them
    return _with_own_copies(saved) if is_stock else {key: key for key in saved}


def _with_own_copies(keys: Collection[str]) -> dict[str, str]:
    """Before release 1.8, actor and critic could share their first layers. Each now gets a copy."""
    shared = [int(match[2]) for key in keys if (match := _SHARED.fullmatch(key)) and match[1] == "shared"]
    shift, sources = 2 * (max(shared, default=-1) // 2 + 1), {}  # each layer is followed by its activation
    for key in keys:
        if not (match := _SHARED.fullmatch(key)):
            sources[key] = key
        elif match[1] == "shared":
            sources |= {f"mlp_extractor.{tower}_net.{match[2]}{match[3]}": key for tower in ("policy", "value")}
        else:
            sources[f"mlp_extractor.{match[1]}_net.{int(match[2]) + shift}{match[3]}"] = key
    return sources


def current_moments(saved: Mapping[str, Any], optimizer: Optimizer, places: Mapping[int, int]) -> dict[str, Any] | None:
    """A state dict for `optimizer`, or None if the saved one is for other parameters.

    :param places: by a parameter's id, the position in the saved state dict of the tensor that it was loaded from.
    """
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        return None
    moments, groups = {}, []
    for old, new, numbered in zip(
        saved["param_groups"], optimizer.param_groups, optimizer.state_dict()["param_groups"]
    ):
        keys = [places.get(id(parameter), position) for position, parameter in enumerate(new["params"])]
        order = sorted(set(keys))
        if len(old["params"]) not in (len(order), 2 * len(order)):  # before 2.4, DQN's also held the target network
            return None
        if any((setting in old) != (setting in new) for setting in ("betas", "alpha", "momentum")):  # another class
            return None
        indices = dict(zip(order, old["params"]))
        for parameter, key, index in zip(new["params"], keys, numbered["params"]):
            if state := saved["state"].get(indices[key]):
                if any(isinstance(v, Tensor) and v.ndim and v.shape != parameter.shape for v in state.values()):
                    return None
                moments[index] = {name: v.clone() if isinstance(v, Tensor) else v for name, v in state.items()}
        groups.append({**numbered, **old, "params": numbered["params"], "lr": float(old["lr"])})
    return {"state": moments, "param_groups": groups}
