"""The observations that an export takes: those from before a model's images were transposed and its values scaled."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.keyed import flat_key
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.normalize import scaling_layers
from canter.envs.reshape import VecTransposeImage
from canter.envs.spaces import ARRAY_SPACES, is_image_space, is_image_space_channels_first
from canter.envs.structure import Path, describe, is_nested, leaves, with_leaves
from canter.export.errors import ExportError

_DO_IT_YOURSELF = "Export with normalize=False, and apply both yourself."


def statistics_of(normalization: Any, space: spaces.Space) -> dict[Path, Any]:
    """The running statistics of each part of a policy's observation `space` that `normalization` scales."""
    if normalization is None or not normalization.norm_obs:
        return {}
    held, parts = normalization.obs_rms, dict(leaves(space))
    by_key = held if isinstance(held, dict) else {None: held}
    found = {path: by_key[flat_key(path)] for path in parts if flat_key(path) in by_key}
    if len(found) != len(by_key) or any(np.shape(found[path].mean) != parts[path].shape for path in found):
        raise ExportError(
            f"The statistics of VecNormalize do not fit the policy's observations, {space}: a wrapper between the "
            f"two, such as VecFrameStack, changes them. {_DO_IT_YOURSELF}"
        )
    return found


def raw_space(model: Any, normalization: Any, given: spaces.Space | None) -> spaces.Space:
    """`given`, if there is one, or else what the model's environment shows, or else what is usual."""
    space = model.observation_space
    known = None if model.env is None else _space_inside(model.env, normalization)
    if given is None:
        given = _usual_space(space, normalization) if known is None else known
    ours, theirs = dict(leaves(space)), dict(leaves(given))
    if ours.keys() != theirs.keys() or is_nested(space) != is_nested(given):
        raise ExportError(f"The observations of {given} are not nested as the policy's are, {space}.")
    for path, leaf in theirs.items():
        if not isinstance(leaf, ARRAY_SPACES):
            raise ExportError(f"An export takes only arrays, and {describe(path)} is {leaf}.")
        fits = leaf.shape == ours[path].shape or moves_channels(leaf, ours[path])
        if not (isinstance(ours[path], spaces.Box) and fits if isinstance(leaf, spaces.Box) else leaf == ours[path]):
            raise ExportError(f"The policy takes {ours[path]} as {describe(path)}, and not {leaf}.")
    return with_leaves(space, theirs)


def moves_channels(raw: Any, seen: Any) -> bool:
    """Whether the policy sees this image with its channels moved from the back to the front."""
    return raw.shape != seen.shape and is_image_space(raw) and (raw.shape[-1], *raw.shape[:-1]) == seen.shape


def _space_inside(env: Any, normalization: Any) -> spaces.Space:
    """Goes in through the wrappers for as long as they change nothing, or only what the export will do itself."""
    layers = vec_layers(env)
    scaling = scaling_layers(env)
    if normalization is not None and scaling not in ([], [normalization]):
        raise ExportError(f"The model's environment has more than one VecNormalize. {_DO_IT_YOURSELF}")
    for place, (layer, inner) in enumerate(pairwise(layers)):
        if layer in scaling and normalization is None:
            return layer.observation_space
        if layer in scaling or is_kind(layer, VecTransposeImage):
            continue
        name, is_after_scaling = type(layer).__name__, normalization in layers[place:] and bool(scaling)
        if layer.observation_space != inner.observation_space:
            if is_after_scaling:
                raise ExportError(f"{name} changes observations after VecNormalize has scaled them. {_DO_IT_YOURSELF}")
            return layer.observation_space
        if is_after_scaling and type(layer).__module__.partition(".")[0] not in ("canter", "stable_baselines3"):
            warnings.warn(f"The export leaves out whatever {name} does to the scaled observations.", stacklevel=5)
    return layers[-1].observation_space


def _usual_space(space: spaces.Space, normalization: Any) -> spaces.Space:
    """Images are uint8, with their channels last. VecNormalize marks those that it scales by their bounds."""
    images, scaled = {}, statistics_of(normalization, space)
    for path, leaf in leaves(space):
        if not isinstance(leaf, spaces.Box):
            continue
        shape = leaf.shape
        if is_image_space(leaf) and is_image_space_channels_first(leaf):
            images[path] = spaces.Box(0, 255, (*shape[1:], shape[0]), np.uint8)
        elif (
            path in scaled
            and len(shape) == 3
            and leaf == spaces.Box(-normalization.clip_obs, normalization.clip_obs, shape)
        ):
            images[path] = spaces.Box(0, 255, shape, np.uint8)
    return with_leaves(space, images)
