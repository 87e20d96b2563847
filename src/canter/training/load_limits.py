"""What a model's options may make `load` allocate, if they come from a file (docs/files.md)."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from canter.data.replay import HerReplayBuffer, PrioritizedReplayBuffer
from canter.data.replay.file_checks import bytes_when_empty
from canter.data.rollout import MaskableRolloutBuffer
from canter.envs.masks import mask_size
from canter.store.archive import Archive
from canter.store.limits import FREE_ROOM, MAX_ENVS, MAX_STEPS, check_count, networks_limited


@contextlib.contextmanager
def within_limits(archive: Archive, model: Any, given: Collection[str]) -> Iterator[None]:
    """Goes around the `_setup_model` of a model that has a file's attributes.

    :param given: the options that the caller chose, which may be as large as they like.
    """
    options, env = vars(model), vars(model).get("env")
    if not archive.trust:
        _check_buffers(archive, options, {*given, *["n_envs"] * (env is not None)})
    with networks_limited(archive.allowance, 0 if env is None else env.num_envs):
        yield


def _way_on(name: str) -> str:
    return f"Pass a smaller one, as in load(path, {name}=...), or trust=True if you trust the file"


def _check_buffers(archive: Archive, options: Mapping[str, Any], given: Collection[str]) -> None:
    n_envs = int(options.get("n_envs") or 1)
    if "n_envs" not in given:
        check_count("n_envs", n_envs, MAX_ENVS, _way_on("n_envs"))
    if "rollout_buffer_class" in options and "n_steps" not in given:
        check_count("n_steps times n_envs", int(options["n_steps"]) * n_envs, MAX_STEPS, _way_on("n_steps"))
        is_masked = options.get("use_masking")
        if MaskableRolloutBuffer in getattr(options["rollout_buffer_class"], "__mro__", ()) or is_masked:
            steps = int(options["n_steps"]) * (1 if "n_envs" in given else n_envs)  # their masks start as ones
            archive.allowance(FREE_ROOM).spend(steps * mask_size(options["action_space"]), "masks", _way_on("n_steps"))
    if "replay_buffer_class" not in options:
        return
    extra = options["replay_buffer_kwargs"]  # which overrule the model's own
    if "replay_buffer_kwargs" not in given:
        check_count("replay buffer's n_envs", int(extra.get("n_envs", 1)), MAX_ENVS)
    if "n_steps" not in given:
        check_count("n_steps", int(options.get("n_steps", 1)), MAX_STEPS, _way_on("n_steps"))
    if "buffer_size" not in given:
        check_count("buffer_size", steps := int(options["buffer_size"]), MAX_STEPS, _way_on("buffer_size"))
        bases = getattr(options["replay_buffer_class"], "__mro__", ())
        prioritized = options.get("prioritized_replay") or extra.get("prioritized") or PrioritizedReplayBuffer in bases
        needed = bytes_when_empty(max(steps, 1), bool(prioritized), HerReplayBuffer in bases)
        archive.allowance(FREE_ROOM).spend(needed, f"a buffer_size of {steps:,}", _way_on("buffer_size"))
