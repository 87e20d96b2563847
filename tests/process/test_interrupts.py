import random

import pytest

from benchmarks.endurance import KINDS, survive_interrupts
from tests.envs.troubles import POSIX

pytestmark = POSIX


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_after_ctrl_c_at_any_moment_a_model_saves_and_trains_on(kind, in_workers):
    rng = random.Random(f"{kind} {in_workers}")
    in_a_recording = rng.uniform(0.01, 0.15)
    survive_interrupts(kind, in_workers, [in_a_recording, *(rng.uniform(0, 0.01) for _ in range(3))])
