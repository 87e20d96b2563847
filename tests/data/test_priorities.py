import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter import replay
from canter.common.buffers import PrioritizedReplayBuffer
from canter.data.replay.priorities import Priorities
from tests.data.naive import ACTIONS, VECTOR, Naive, fill, seeded, steps


def make(rows=6, n_envs=2, count=6, cls=PrioritizedReplayBuffer, **options):
    buffer, stream = seeded(cls(rows * n_envs, VECTOR, ACTIONS, "cpu", n_envs, **options)), steps(VECTOR, n_envs, 0)
    fill(buffer, stream, count)
    return buffer, stream


def test_frequencies_and_weights_are_those_of_the_paper():
    buffer, _ = make(rows=7, count=5, alpha=0.7, eps=0.01)
    errors = np.array([0, 0.5, -2, 1, 3, 0.1, 8, 1, 1, 0.3])
    buffer.update_priorities(np.arange(10), torch.tensor(errors, requires_grad=True))
    chance = (np.abs(errors) + 0.01) ** 0.7 / ((np.abs(errors) + 0.01) ** 0.7).sum()  # equation 1
    for buffer.progress_remaining, beta in [(1.0, 0.4), (0.5, 0.7), (0.0, 1.0), (-0.1, 1.0)]:
        batch, weights = buffer.sample(5000), (10 * chance) ** -beta
        np.testing.assert_allclose(np.bincount(batch.indices) / 5000, chance, atol=2 / 5000)
        np.testing.assert_allclose(batch.weights[:, 0], (weights / weights.max())[batch.indices], rtol=1e-6)
        np.testing.assert_array_equal(batch.actions, np.transpose(np.divmod(batch.indices.numpy(), 2)))


@given(
    st.integers(2, 40), st.integers(1, 3), st.booleans(), st.lists(st.integers(0, 45), max_size=8), st.integers(0, 99)
)
def test_priorities_are_those_of_a_plain_array(rows, n_envs, once, adds, seed):
    buffer, stream = make(rows, n_envs, 0, alpha=1, eps=0.5, optimize_memory_usage=once)
    rng, expected, highest = np.random.default_rng(seed), np.zeros((rows, n_envs)), 1
    for count in adds:
        for _ in range(count):
            expected[buffer.pos] = highest
            fill(buffer, stream, 1)
            expected[buffer.pos] *= not once
        indices, errors = rng.integers(expected.size, size=9), rng.exponential(3, 9)
        buffer.update_priorities(indices, errors)
        for index, error in zip(indices, errors):
            expected.flat[index] = error + 0.5 if expected.flat[index] else 0
        highest = max(highest, expected.max())
        np.testing.assert_allclose(buffer.get_priorities(), expected, rtol=1e-12)

        trees, fresh = buffer._priority_trees, Priorities(expected.size)
        fresh.leaves[:] = trees.leaves
        fresh.refresh(0, fresh.count)
        assert (trees.sums[1:] == fresh.sums[1:]).all() and (trees.minima == fresh.minima).all()
        np.testing.assert_allclose(trees.sums[1], expected.sum())
        np.testing.assert_allclose(trees.minima[1], expected[expected > 0].min(initial=np.inf))


def _learn(sampler, state, scale):
    batch = sampler.sample(state, 37)
    sampler.update_priorities(state, batch.indices, batch.rewards[:, 0] * scale + torch.arange(37))
    return batch.indices, batch.weights


def test_a_program_draws_and_updates_as_eager_code_does_and_refuses_nan():
    results = []
    for backend in ("eager", "replay"):
        (buffer, stream), step = make(rows=11), replay.Runtime(backend).step("", _learn, noise=replay.Noise(1))
        drawn = []
        for _ in range(20):
            fill(buffer, stream, 1)
            drawn.append(step(buffer.sampler(), buffer.sampler_state(), np.array(2.0)))
        before = buffer._priority_trees.sums.copy()
        for bad in (np.nan, np.inf):
            with pytest.raises(ValueError, match="NaN or infinite"):
                step(buffer.sampler(), buffer.sampler_state(), np.array(bad))
        np.testing.assert_array_equal(buffer._priority_trees.sums, before)
        results.append((drawn, before))
    torch.testing.assert_close(*results)
    assert step.recordings == 1 and not step.outcome.program.aten_calls


def test_rounding_never_draws_an_empty_place():
    buffer, _ = make(rows=100, n_envs=1, count=3, alpha=1)
    buffer.update_priorities([0, 1, 2], [0.1, 0.2, 1e-30])
    leaves, _ = buffer.sampler().trees.draw(torch.full((3,), 1 - 2.0**-53, dtype=torch.float64), torch.tensor(1.0))
    assert leaves.max() <= 2


def test_of_many_errors_for_one_step_the_last_counts():
    buffer, _ = make(alpha=1, eps=1)
    buffer.update_priorities(np.arange(100_000) % 2, np.arange(100_000))
    np.testing.assert_allclose(buffer.get_priorities()[0], [99_999, 100_000])


@pytest.mark.parametrize(
    ("indices", "errors", "error"),
    [
        ([0, 1], [1, np.nan], ValueError),
        ([0], [1, 2], ValueError),
        ([0.5], [1], ValueError),
        ([0, 12], [5, 5], IndexError),
    ],
)
def test_a_bad_update_changes_nothing(indices, errors, error):
    buffer, _ = make()
    with pytest.raises(error):
        buffer.update_priorities(indices, errors)
    assert (buffer.get_priorities() == 1).all()


def test_rows_that_the_user_fills_get_priorities():
    buffer, _ = make(count=0)
    buffer.pos = 2
    assert buffer.get_priorities().sum() == 4
    buffer.full = True
    assert buffer.get_priorities().sum() == 12


def test_an_overridden_get_samples_follows_the_priorities_or_says_that_it_cannot():
    class Doubled(PrioritizedReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            batch = super()._get_samples(batch_inds, env)
            return batch._replace(rewards=2 * batch.rewards)

    buffer, stream = make(cls=Doubled, count=0)
    fill(buffer, stream, 6, naive := Naive(6))
    batch = buffer.sample(50)
    places = naive.check(batch._replace(rewards=batch.rewards / 2))
    assert [2 * time + env for time, env in places] == batch.indices.tolist()
    buffer._get_samples = lambda rows, env: batch
    with pytest.raises(TypeError, match="cannot follow priorities"):
        buffer.sample(50)
