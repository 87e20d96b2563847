"""Storing the commonest kind of step by copying its bytes, which spares NumPy's work of matching shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.reader import ARRAYS


def ordinary_adder(buffer: ReplayBuffer, env: Any) -> Callable[..., None]:
    """`buffer.add` for steps of a bare `DummyVecEnv` in which no episode ends, for as long as no user code runs."""
    arrays = [getattr(buffer, name) for name in ARRAYS]
    seen, chosen = env.observation_space, env.action_space  # a user's buffer may hold other dtypes
    dtypes = *[seen.dtype] * 2, chosen.dtype, *[np.float32] * 3
    is_plain = all(type(a) is np.ndarray and a.flags.carray and a.dtype == d for a, d in zip(arrays, dtypes))
    if not is_plain or type(buffer).add is not ReplayBuffer.add or buffer._keeps_masks:
        return buffer.add
    rows, next_rows, actions, rewards, dones, timeouts = (array.data.cast("B") for array in arrays)
    obs_width, _, action_width, width = (array[0].nbytes for array in arrays[:4])
    zeros, advance = bytes(width), buffer._advance

    def add(obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: Any, infos: Any) -> None:
        row = buffer.pos
        at, action_at, number_at = row * obs_width, row * action_width, row * width
        rows[at : at + obs_width] = obs.tobytes()
        next_rows[at : at + obs_width] = next_obs.tobytes()
        actions[action_at : action_at + action_width] = action.tobytes()
        rewards[number_at : number_at + width] = reward.tobytes()
        dones[number_at : number_at + width] = timeouts[number_at : number_at + width] = zeros
        advance()

    return add
