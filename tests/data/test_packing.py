"""Steps that are packed end up as `RolloutBuffer.add` would have stored them."""

import numpy as np
import pytest
from gymnasium import spaces

from canter.data.packing import Packer
from canter.data.rollout import RolloutBuffer

COLUMNS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs")
ODDITIES = {
    "none": lambda part: part,
    "wider": lambda part: part.astype(np.float64),
    "another kind of the same width": lambda part: part.astype(np.int32),
    "another byte order": lambda part: part.astype(part.dtype.newbyteorder()),
    "objects": lambda part: part.astype(object),
    "by columns": np.asfortranarray,
    "backwards": lambda part: part[::-1],
}


def buffer_and_steps():
    random = np.random.default_rng(0)
    shapes = (2, 3), (2,), (2,), (2,), (2, 1), (2,)
    dtypes = np.float32, np.int64, np.float32, bool, np.float32, np.float32
    steps = [[random.uniform(0, 9, shape).astype(dtype) for shape, dtype in zip(shapes, dtypes)] for _ in range(4)]
    return RolloutBuffer(4, spaces.Box(0, 9, (3,)), spaces.Discrete(9), "cpu", n_envs=2), steps


@pytest.mark.parametrize("oddity", ODDITIES)
def test_one_odd_array_among_the_steps_is_stored_as_by_add(oddity):
    for place in (0, 1, 2, 3):
        (packed, steps), (plain, _) = buffer_and_steps(), buffer_and_steps()
        steps[place][place] = ODDITIES[oddity](steps[place][place])
        packer = Packer(packed)
        for step in steps:
            packer.add(*step)
            plain.add(*step)
            assert packed.pos == plain.pos
        packer.flush()
        assert packed.full
        for name in COLUMNS:
            np.testing.assert_array_equal(getattr(packed, name), getattr(plain, name), strict=True)


def test_a_step_of_the_wrong_size_or_one_too_many_raises_as_in_add():
    buffer, steps = buffer_and_steps()
    packer = Packer(buffer)
    with pytest.raises(ValueError, match="broadcast"):
        packer.add(steps[0][0][:, :2].copy(), *steps[0][1:])
    for step in steps:
        packer.add(*step)
    with pytest.raises(IndexError):
        packer.add(*steps[0])
