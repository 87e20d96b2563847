"""Noise that a program draws before a scan is what the scan would have drawn."""

import numpy as np
import pytest

from canter import replay


@pytest.mark.parametrize(("second_kind", "pauses"), [("uniform", 0), ("normal", 2)])
def test_the_numbers_are_those_of_the_loop(second_kind, pauses):
    def run(backend):
        own, other = replay.Noise(0), replay.Noise(1)

        def body(total, x):
            first = replay.draw("uniform", (3,), like=x)
            with replay.supplying(other):
                apart = replay.draw("exponential", (), like=x)
            return total + apart, (first, replay.draw(second_kind, (2, 1), like=x))

        def function(xs):
            return replay.scan(body, replay.draw("normal", (), like=xs), xs, draws_ahead=True)

        step = replay.Runtime(backend).step("noisy", function, noise=own)
        results = [step(np.zeros(5, np.float32)) for _ in range(2)]
        return step, [part for total, ys in results for part in (total, *ys)]

    step, replayed = run("replay")
    for ours, expected in zip(replayed, run("eager")[1], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-6)
    assert len(step.outcome.program._pauses) == pauses
