"""Finding out from an environment which of its images are stacks of frames.

The answer is only a hint: a buffer compares frames before it shares them, so a wrong one costs memory and no more.
"""

from typing import Any

from gymnasium import spaces

from canter.data.replay.frames import FrameStack
from canter.envs.frame_stack import VecFrameStack
from canter.envs.keyed import flat_key
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.structure import leaves

Shape = tuple[int, ...]


def find_frame_stacks(env: Any, space: spaces.Space) -> dict[Any, FrameStack]:
    """The `frame_stack` option of a buffer for `space`, which is that of the VecEnv `env`."""
    images = {flat_key(path): leaf.shape for path, leaf in leaves(space) if leaf.shape and len(leaf.shape) >= 3}
    if env is None or not images:
        return {}
    known: dict[Shape, FrameStack] = {}
    for layer in reversed(layers := vec_layers(env)):
        if is_kind(layer, VecFrameStack):
            known |= _stacked_by(layer.stacked_obs)
    if not known:
        known = _stacked_within(layers[-1])
    for shape, stack in list(known.items()):
        if len(shape) == 3:  # as VecTransposeImage would show it
            known.setdefault((shape[2], *shape[:2]), FrameStack(stack.frames, (stack.axis + 1) % 3))
    return {key: known[shape] for key, shape in images.items() if shape in known and known[shape].frames > 1}


def _stacked_by(stacker: Any) -> dict[Shape, FrameStack]:
    if parts := getattr(stacker, "sub_stacked_observations", None):
        return {shape: stack for part in parts.values() for shape, stack in _stacked_by(part).items()}
    return {tuple(stacker.stacked_shape): FrameStack(stacker.n_stack, 0 if stacker.channels_first else -1)}


def _stacked_within(env: Any) -> dict[Shape, FrameStack]:
    """Gymnasium's `FrameStackObservation` and ale-py's vector environment put the frames on a new first axis."""
    shapes = [leaf.shape for _, leaf in leaves(env.observation_space) if leaf.shape]
    core = getattr(vars(env).get("env"), "unwrapped", None)
    if any(base.__module__.startswith("ale_py.") for base in type(core).__mro__):
        return {shape: FrameStack(shape[0]) for shape in shapes}
    try:
        frames = env.get_attr("stack_size")[0] if env.has_attr("stack_size") else None
    except (AttributeError, NotImplementedError):
        return {}
    return {shape: FrameStack(shape[0]) for shape in shapes if isinstance(frames, int) and shape[0] == frames}
