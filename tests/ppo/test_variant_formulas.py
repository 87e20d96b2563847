"""Each option against numbers that the library it comes from has produced, or that are worked out by hand."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor

from canter import PPO, replay
from canter.data.samples import RolloutBufferSamples
from canter.ops import optimizers
from canter.ops.returns import standardize
from canter.training.hyper import Hyper
from canter.training.on_policy import Evaluation
from tests.training.twins import BACKENDS, drifts, logged, small

REWARDS, VALUES = [1, 0, 2, -1, 0.5, 1], [0.5, 0.4, 1, 0.2, -0.3, 0.6, 0.7]


class Script(gym.Env):
    """Each observation is its own value. Step 1 is cut short, where 2 was still to come, and step 3 ends for good."""

    observation_space, action_space, time = spaces.Box(-9, 9, (1,)), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return np.float32([VALUES[self.time]]), {}

    def step(self, action):
        step, self.time = self.time, self.time + 1
        return np.float32([{1: 2, 3: 5}.get(step, VALUES[self.time])]), REWARDS[step], step == 3, step in (1, 3), {}


def scripted(**options):
    sizes = dict(n_steps=6, batch_size=6, n_epochs=1, policy_kwargs=dict(net_arch=[]), backend="eager")
    model = PPO("MlpPolicy", Script(), 0.0, gamma=0.9, gae_lambda=0.8, **sizes | options)
    model.policy.value_net.weight.data.fill_(1)
    return model


def eager(**options):
    return small(PPO, backend="eager", **options)


BOOTSTRAPPED = [1.868, 1.4, 0.316, -1.2, 2.0816, 1.03]


@pytest.mark.parametrize("again", [{}, dict(recompute_advantage=True, n_epochs=3)], ids=["once", "recomputed"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, BOOTSTRAPPED),
        (dict(truncation="terminal"), [0.572, -0.4, 0.316, -1.2, 2.0816, 1.03]),
        (dict(bootstrap_obs="current"), [0.8312, -0.04, 0.316, -1.2, 2.0168, 0.94]),
    ],
)
def test_advantages(options, expected, again):
    buffer = scripted(**options, **again).learn(6).rollout_buffer
    assert buffer.advantages.ravel() == pytest.approx(expected, abs=1e-6)
    assert buffer.returns.ravel() == pytest.approx(np.add(expected, VALUES[:6]), abs=1e-6)


def test_scaled_returns_use_the_deviation_from_before_the_rollout():
    model = scripted(return_scaling=True)
    model._return_moments = (0.0, 4.0, 6.0)
    model.policy.value_net.weight.data.fill_(0.5)
    buffer, returns = model.learn(6).rollout_buffer, np.add(BOOTSTRAPPED, VALUES[:6])
    assert buffer.advantages.ravel() == pytest.approx(BOOTSTRAPPED, abs=1e-6)
    assert buffer.returns.ravel() == pytest.approx(returns / 2, abs=1e-6)
    assert buffer.values.ravel() == pytest.approx(np.divide(VALUES[:6], 2), abs=1e-6)
    assert model.return_scale == pytest.approx(np.std([*returns, *[2, -2] * 3]), abs=1e-6)


def losses(options, values=(0.0,) * 4, ratio=(1.0,) * 4):
    """The policy loss, value loss, clip fraction and divergence, and the gradient in the values."""
    model, values = eager(normalize_advantage=False, vf_coef=1, **options), tensor(values, requires_grad=True)
    old_values, advantages, returns = tensor([[0, 1, 0.5, -1], [1, -1, 2, -1], [1, 1.5, 0, -0.6]])
    batch = RolloutBufferSamples(None, None, old_values, torch.zeros(4), advantages, returns)
    evaluation = Evaluation(values, tensor(ratio).log(), None)
    loss = model._policy_and_value_losses(batch, evaluation, Hyper(**model._hyperparameters()))
    return loss.statistics.tolist(), torch.autograd.grad(loss.total, values)[0].tolist()


@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize(
    ("options", "loss", "gradient"),
    [
        ({}, 0.4575, [-0.25, -0.55, 0.3, 0.05]),
        (dict(clip_range_vf=0.2, clip_range=0.9), 0.3825, [0, 0, 0.3, 0]),
        (dict(value_clip="clipped_only"), 0.3825, [0, 0, 0.3, 0]),
        (dict(value_clip="max"), 0.5625, [0, -0.55, 0.3, 0]),
        (dict(value_clip="max", clip_range_vf=0.2, clip_range=0.9), 0.5625, [0, -0.55, 0.3, 0]),
    ],
)
def test_value_loss(options, loss, gradient, scale):
    statistics, slopes = losses(options | dict(value_loss_scale=scale), values=[0.5, 0.4, 0.6, -0.5])
    assert [statistics[1], *slopes] == pytest.approx(np.multiply([loss, *gradient], scale), abs=1e-6)


@pytest.mark.parametrize(("dual_clip", "loss"), [(None, 0.525), (3, 0.275)])
def test_policy_loss(dual_clip, loss):
    assert losses(dict(dual_clip=dual_clip), ratio=[0.5, 1, 1.5, 4])[0][0] == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(("estimator", "divergence"), [("k3", 0.0730930), ("k2", 0.0817424)])
def test_divergence(estimator, divergence):
    assert losses(dict(kl_estimator=estimator), ratio=[0.5, 1, 1.5, 1.1])[0][3] == pytest.approx(divergence, abs=1e-6)


@pytest.mark.parametrize(
    ("ddof", "expected", "alone"),
    [(1, [-0.9258201, -0.4629101, 0, 1.3887301], 7), (0, [-1.0690450, -0.5345225, 0, 1.6035674], 0)],
)
def test_standardised_advantages(ddof, expected, alone):
    assert standardize(tensor([1.0, 2, 3, 6]), ddof).tolist() == pytest.approx(expected, abs=1e-6)
    assert standardize(tensor([7.0]), ddof).tolist() == [alone]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (torch.optim.Adam, [[-9.090909e-4, -9.999800e-4], [-4.360518e-4, -1.932136e-3]]),
        (optimizers.AdamTFLike, [[-2.402531e-4, -9.993679e-4], [6.835666e-6, -1.931020e-3]]),
    ],
)
def test_adam(cls, expected, backend):
    parameter = torch.nn.Parameter(torch.zeros(2))
    optimizer = cls([parameter], lr=1e-3, eps=1e-5)

    def descend(gradient, settings, switches):
        replay.backward((parameter * gradient).sum(), [parameter])
        optimizers.step(optimizer, settings, switches)

    step = replay.Runtime(backend).step("update", descend, grad=True)
    for gradient, after in zip(np.float32([[1e-4, 0.5], [-3e-4, 0.25]]), expected):
        step(gradient, optimizers.read_settings(optimizer), optimizers.read_switches(optimizer))
        assert parameter.tolist() == pytest.approx(after, abs=1e-8)


def test_tensorflow_clips_a_gradient_to_the_limit_itself():
    def norm(**options):  # the gradient is so small that PyTorch's 1e-6 counts
        model = scripted(normalize_advantage=False, vf_coef=1e-6, **options)
        model.policy.action_net.requires_grad_(False)
        model.learn(6)
        return float(torch.cat([each.grad.flatten() for each in model.policy.value_net.parameters()]).norm())

    whole = norm(max_grad_norm=float("inf"), grad_clip_mode="tf1")
    assert norm(max_grad_norm=1e-7, grad_clip_mode="tf1") == pytest.approx(1e-7, rel=1e-5)
    assert norm(max_grad_norm=1e-7) == pytest.approx(1e-7 * whole / (whole + 1e-6), rel=1e-5)


def fractions(model, *totals):
    seen, train = [], model.train
    model.train = lambda: seen.append(train() or logged(model)["train/learning_rate"] / 1e-3)
    for total in totals:
        model.learn(total, reset_num_timesteps=False)
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(clamp_progress=False), np.divide([7, 5, 3, 1, -1], 9)),
        ({}, np.divide([7, 5, 3, 1, 0], 9)),
        (dict(update_count="floor"), np.divide([7, 5, 3, 1], 9)),
        (dict(schedule_timing="before_rollout", update_count="floor"), [1, 0.75, 0.5, 0.25]),
        (dict(schedule_timing="before_rollout"), [1, 0.8, 0.6, 0.4, 0.2]),
    ],
)
def test_schedules(options, expected):
    model = eager(learning_rate="lin_1e-3", n_steps=2, batch_size=4, n_epochs=1, **options)
    assert fractions(model, 18) == pytest.approx(expected, abs=1e-9)


def test_a_second_call_of_learn_measures_progress_over_both():
    model = eager(variant="cleanrl", learning_rate="lin_1e-3", n_steps=2, batch_size=4, n_epochs=1)
    assert fractions(model, 9, 11) == pytest.approx([1, 0.5, 0.5, 0.25])


@pytest.mark.parametrize(
    ("variant", "updates", "last_rate"), [("sb3", 9766, -9.6e-9), ("cleanrl", 9765, 2.5e-4 / 9765)]
)
def test_the_end_of_ten_million_steps(variant, updates, last_rate):
    model = PPO("MlpPolicy", drifts(n_envs=8), "lin_2.5e-4", 128, variant=variant)
    last_step, _ = model._setup_learn(10_000_000)
    model._update_current_progress_remaining(updates * 1024, last_step)
    assert -(-last_step // 1024) == updates
    assert model.lr_schedule(model._current_progress_remaining) == pytest.approx(last_rate, rel=1e-6)


class Counting(PPO):
    def extra_loss(self, batch, evaluation, hyper):
        self.sizes.append(len(batch.returns))


@pytest.mark.filterwarnings("ignore:A rollout has")
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad], ids=["at once", "from Python"])
@pytest.mark.parametrize(
    ("rows", "size", "remainder", "expected"),
    [
        (10, 4, "keep", [4, 4, 2]),
        (10, 4, "merge", [4, 6]),
        (10, 4, "drop", [4, 4]),
        (10, 8, "merge", [10]),
        (10, 16, "drop", [10]),
        (1000, 256, "merge", [256, 256, 488]),
    ],
)
def test_minibatches(rows, size, remainder, expected, optimizer):
    sizes = dict(n_steps=rows // 10, batch_size=size, policy_kwargs=dict(optimizer_class=optimizer))
    model = small(Counting, drifts(n_envs=10), backend="eager", minibatch_remainder=remainder, **sizes)
    model.sizes = []
    assert model.learn(rows).sizes == expected * 2


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 1), (dict(kl_stop="epoch"), 2), (dict(kl_stop="none"), 4), (dict(kl_stop_factor=1e9), 4)],
)
def test_where_a_divergence_stops_the_update(options, steps):
    model = eager(learning_rate=0.03, target_kl=1e-7, **options).learn(16)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {steps}
