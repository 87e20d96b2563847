"""Whatever a user changes or customises takes effect, as it does in Stable-Baselines3.

Each change is made after the model has trained for a while, and one at a time, so that
noticing one change cannot hide missing another. Tests assert outcomes, never a random
trajectory: they hold for any seed (set CANTER_TEST_SEED to try another).
"""

import copy
import itertools
import os

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from canter import DQN, PPO, SAC, TQC
from canter.common.callbacks import BaseCallback
from canter.common.env_util import make_vec_env
from canter.common.torch_layers import BaseFeaturesExtractor

SEED = int(os.environ.get("CANTER_TEST_SEED", "0"))
N_ENVS, N_STEPS = 2, 32
ROLLOUT = N_ENVS * N_STEPS
UPDATES = 8  # optimizer steps per rollout in `small_ppo`: 4 epochs of 2 minibatches
PROBE = np.random.default_rng(0).uniform(-1, 1, (256, 4)).astype(np.float32)


class SignEnv(gym.Env):
    """Pays 1 for naming the sign of the first feature. Episodes last 8 steps."""

    def __init__(self, continuous=False):
        self.observation_space = spaces.Box(-1, 1, (4,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)

    def _observe(self):
        self.obs = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == (self.obs[0] > 0))
        self.t += 1
        return self._observe(), reward, self.t == 8, False, {"t": self.t}


class EndlessEnv(SignEnv):
    """Pays 1 for ever, so every action is worth 1 / (1 - gamma)."""

    def step(self, action):
        return self._observe(), 1.0, False, False, {}


class On(BaseCallback):
    """Runs the given functions, each of which receives this callback."""

    def __init__(self, step=None, rollout_start=None, rollout_end=None):
        super().__init__()
        self.handlers = {"step": step, "start": rollout_start, "end": rollout_end}

    def _fire(self, event):
        if self.handlers[event]:
            self.handlers[event](self)
        return True

    def _on_step(self):
        return self._fire("step")

    def _on_rollout_start(self):
        self._fire("start")

    def _on_rollout_end(self):
        self._fire("end")


def small_ppo(extractor=None, **kwargs):
    options = dict(n_steps=N_STEPS, batch_size=32, n_epochs=4, learning_rate=3e-3, seed=SEED) | kwargs
    if extractor:
        options["policy_kwargs"] = dict(features_extractor_class=extractor)
    return PPO("MlpPolicy", make_vec_env(SignEnv, N_ENVS), device="cpu", **options)


def small_off_policy(algo, env=None, **kwargs):
    options = dict(learning_starts=16, batch_size=32, train_freq=1, buffer_size=2000, seed=SEED) | kwargs
    env = env or SignEnv(continuous=algo is not DQN)
    return algo("MlpPolicy", env, policy_kwargs=dict(net_arch=[32, 32]), device="cpu", **options)


def go_on(model, steps=ROLLOUT, callback=None):
    return model.learn(steps, callback=callback, reset_num_timesteps=False)


def weights(module):
    return {name: p.detach().clone() for name, p in module.named_parameters()}


def changed(before, after):
    return {name for name in before if not th.equal(before[name], after[name])}


def accuracy(model):
    return np.mean(model.predict(PROBE, deterministic=True)[0] == (PROBE[:, 0] > 0))


def plain_forward(w, features):
    """The default actor-critic in plain PyTorch: (action distribution, values)."""

    def tower(trunk, head):
        x = features
        for layer in (f"mlp_extractor.{trunk}.0", f"mlp_extractor.{trunk}.2"):
            x = th.tanh(F.linear(x, w[f"{layer}.weight"], w[f"{layer}.bias"]))
        return F.linear(x, w[f"{head}.weight"], w[f"{head}.bias"])

    logits = tower("policy_net", "action_net")
    return th.distributions.Categorical(logits=logits), tower("value_net", "value_net").flatten()


class Audit(BaseCallback):
    """Checks each rollout and each update of a full-batch PPO against plain PyTorch.

    With one minibatch per epoch the update does not depend on shuffling. `edits` maps a
    rollout's number to a function of the model, called between that rollout and its update.
    """

    def __init__(self, edits=None, features=lambda obs: obs):
        super().__init__()
        self.edits, self.features = edits or {}, features
        self.rollouts, self.checked, self.expected = 0, 0, None

    def _on_step(self):
        return True

    def _column(self, name):
        return th.tensor(np.array(getattr(self.model.rollout_buffer, name))).flatten(0, 1)

    def _on_rollout_end(self):
        model, column = self.model, self._column
        obs, actions = column("observations"), column("actions").flatten().long()
        old_log_prob, old_values, returns = column("log_probs"), column("values"), column("returns")
        steps = zip(obs.split(N_ENVS), actions.split(N_ENVS), old_log_prob.split(N_ENVS), old_values.split(N_ENVS))
        w = weights(model.policy)
        for step_obs, step_actions, step_log_prob, step_values in steps:
            dist, values = plain_forward(w, self.features(step_obs))
            message = f"rollout {self.rollouts} was not collected with the current policy"
            assert th.allclose(values, step_values, atol=1e-3), message
            assert th.allclose(dist.log_prob(step_actions), step_log_prob, atol=1e-3), message

        if self.rollouts in self.edits:
            self.edits[self.rollouts](model)
        self.rollouts += 1

        self.before = weights(model.policy)
        w = {name: p.clone().requires_grad_() for name, p in self.before.items()}
        adam = th.optim.Adam(w.values())
        adam.load_state_dict(copy.deepcopy(model.policy.optimizer.state_dict()))
        adam.param_groups[0]["lr"] = model.lr_schedule(1.0)
        clip, advantages = model.clip_range(1.0), column("advantages")
        if model.normalize_advantage:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(model.n_epochs):
            dist, values = plain_forward(w, self.features(obs))
            ratio = (dist.log_prob(actions) - old_log_prob).exp()
            loss = -th.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip)).mean()
            loss = loss - model.ent_coef * dist.entropy().mean() + model.vf_coef * F.mse_loss(values, returns)
            adam.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(w.values(), model.max_grad_norm)
            adam.step()
        self.expected = {name: p.detach() for name, p in w.items()}

    def _compare(self):
        if self.expected is None:
            return
        actual = weights(self.model.policy)
        for critic in (False, True):
            names = [name for name in actual if ("value_net" in name) == critic]
            error = th.cat([(actual[n] - self.expected[n]).flatten() for n in names]).norm()
            step = th.cat([(self.before[n] - self.expected[n]).flatten() for n in names]).norm()
            assert error <= 0.05 * step + 1e-6, f"update {self.rollouts - 1} is off by {error / step:.0%}"
        self.expected, self.checked = None, self.checked + 1

    _on_rollout_start = _on_training_end = _compare


def audited_run(model, rollouts, **kwargs):
    audit = Audit(**kwargs)
    go_on(model, rollouts * ROLLOUT, audit)
    assert audit.checked == rollouts


def full_batch_ppo(extractor=None, **kwargs):
    return small_ppo(extractor, **dict(batch_size=ROLLOUT, n_epochs=6, learning_rate=1e-3, gamma=0.5) | kwargs)


def test_ppo_hyperparameters_changed_from_a_callback_shape_the_next_update():
    """Loss weights, clipping, the schedule and optimizer settings are read afresh for each update."""
    edits = [
        lambda m: setattr(m, "ent_coef", 2.0),  # was 0, so the term was absent until now
        lambda m: setattr(m, "ent_coef", 0.01),
        lambda m: setattr(m, "clip_range", lambda _: 0.002),
        lambda m: setattr(m, "clip_range", lambda _: 0.3),
        lambda m: setattr(m, "lr_schedule", lambda _: 3e-4),
        lambda m: setattr(m, "vf_coef", 5.0),
        lambda m: setattr(m, "max_grad_norm", 10.0),
        lambda m: setattr(m, "normalize_advantage", False),
        lambda m: m.policy.optimizer.param_groups[0].update(betas=(0.3, 0.99)),
        lambda m: m.policy.optimizer.param_groups[0].update(weight_decay=0.5),
    ]
    audited_run(full_batch_ppo(), 8 + 3 * len(edits), edits={8 + 3 * i: edit for i, edit in enumerate(edits)})


def test_learning_rate_changed_between_learn_calls(tmp_path):
    """A rate of zero stops learning and a positive one restarts it, also through `load`."""
    for model in (small_ppo(), small_off_policy(DQN), small_off_policy(TQC)):
        algo = type(model)

        def online_weights(m):
            return {name: p for name, p in weights(m.policy).items() if "target" not in name}

        model.learn(2 * ROLLOUT)
        before = online_weights(model)
        model.learning_rate = 0.0
        model._setup_lr_schedule()
        assert not changed(before, online_weights(go_on(model))), algo

        model.lr_schedule = lambda _: 1e-3
        assert changed(before, online_weights(go_on(model))) == set(before), algo

        model.learning_rate = 1e-3
        model.save(tmp_path / "model.zip")
        loaded = algo.load(tmp_path / "model.zip", model.get_env(), "cpu", custom_objects={"learning_rate": 0.0})
        assert not changed(online_weights(model), online_weights(go_on(loaded))), algo


def test_batch_size_epochs_and_target_kl_set_the_number_of_optimizer_steps():
    """The optimizer's own step count follows each change, with a short last minibatch too."""
    model = small_ppo().learn(5 * ROLLOUT)

    def steps_in_next_update():
        def count():
            return int(model.policy.optimizer.state[model.policy.action_net.weight]["step"])

        before = count()
        go_on(model)
        return count() - before

    assert steps_in_next_update() == UPDATES
    model.batch_size = 16
    assert steps_in_next_update() == 4 * 4
    model.batch_size = 24  # minibatches of 24, 24 and 16
    assert steps_in_next_update() == 4 * 3
    model.n_epochs = 7
    assert steps_in_next_update() == 7 * 3
    model.target_kl = 1e-9
    assert steps_in_next_update() <= 3
    model.target_kl = None
    assert steps_in_next_update() == 7 * 3


def test_gamma_changed_mid_run_changes_values_and_returns():
    """DQN's values move to the new 1 / (1 - gamma); PPO's returns use the new discount."""
    dqn = small_off_policy(DQN, EndlessEnv(), gamma=0.5, learning_rate=3e-3, target_update_interval=20)

    def mean_value():
        with th.no_grad():
            return dqn.q_net(th.tensor(PROBE)).max(dim=1).values.mean().item()

    dqn.learn(500)
    assert mean_value() == pytest.approx(2, abs=0.5)
    dqn.gamma = 0.8
    go_on(dqn, 700)
    assert mean_value() == pytest.approx(5, abs=1)

    def returns_equal_rewards(cb):
        buffer = cb.model.rollout_buffer
        seen.append(np.allclose(buffer.returns, buffer.rewards, atol=1e-4))
        if len(seen) == 4:
            cb.model.gamma = buffer.gamma = 0.0

    seen = []
    small_ppo().learn(6 * ROLLOUT, On(rollout_end=returns_equal_rewards))
    assert seen == [False] * 4 + [True] * 2


def test_tau_changed_mid_run_sets_how_far_the_target_network_moves():
    """After one more gradient step the target is exactly the new blend of old target and critic."""
    model = small_off_policy(SAC, learning_rate=3e-3).learn(100)
    for tau in (0.0, 0.3, 0.0, 1.0):
        model.tau = tau
        old_target = weights(model.critic_target)
        go_on(model, 1)
        critic = weights(model.critic)
        for name, target in weights(model.critic_target).items():
            assert th.allclose(target, th.lerp(old_target[name], critic[name], tau), atol=1e-5), (tau, name)
        go_on(model, 20)


def test_layers_frozen_and_unfrozen_from_a_callback():
    """A frozen layer stops at once, despite Adam's momentum, while the others go on learning."""
    model, snapshots = small_ppo(), []
    layer = model.policy.mlp_extractor.policy_net[0]

    def freeze_for_three_updates(cb):
        layer.requires_grad_(len(snapshots) not in (5, 6, 7))
        snapshots.append(weights(model.policy))

    model.learn(10 * ROLLOUT, On(rollout_end=freeze_for_three_updates))
    frozen = {"mlp_extractor.policy_net.0.weight", "mlp_extractor.policy_net.0.bias"}
    for update, (before, after) in enumerate(itertools.pairwise(snapshots)):
        assert set(before) - changed(before, after) == (frozen if update in (5, 6, 7) else set()), update


def test_replaced_optimizer_and_replaced_layer_are_the_ones_used():
    """Only the new optimizer's parameters move; a new head acts and learns and the old one is left alone."""
    model = small_ppo().learn(5 * ROLLOUT)
    policy = model.policy
    before = weights(policy)
    policy.optimizer = th.optim.SGD(policy.value_net.parameters(), lr=3e-3)
    assert changed(before, weights(go_on(model, 3 * ROLLOUT).policy)) == {"value_net.weight", "value_net.bias"}

    old_head, old_weights = policy.action_net, weights(policy.action_net)
    policy.action_net = nn.Sequential(nn.Linear(64, 8), nn.ELU(), nn.Linear(8, 2))
    with th.no_grad():
        policy.action_net[2].bias.copy_(th.tensor([50.0, -50.0]))
    go_on(model)
    assert not model.rollout_buffer.actions.any()

    nn.init.zeros_(policy.action_net[2].bias)
    new_weights = weights(policy.action_net)
    policy.optimizer = th.optim.AdamW(policy.parameters(), lr=3e-3)
    go_on(model, 30 * ROLLOUT)
    assert changed(new_weights, weights(policy.action_net)) == set(new_weights)
    assert not changed(old_weights, weights(old_head))
    assert accuracy(model) > 0.75


def test_weights_loaded_or_edited_mid_run_are_used_for_acting_and_training():
    """`load_state_dict`, `set_parameters` (with its optimizer state) and in-place edits all take hold."""
    donor = full_batch_ppo(seed=SEED + 1).learn(3 * ROLLOUT)
    model = full_batch_ppo()

    def shrink_and_perturb(m):
        with th.no_grad():
            for p in m.policy.parameters():
                p.mul_(0.5).add_(0.02 * th.randn_like(p))

    edits = {
        6: lambda m: m.policy.load_state_dict(donor.policy.state_dict()),
        9: shrink_and_perturb,
        12: lambda m: m.set_parameters(copy.deepcopy(donor.get_parameters())),
        15: lambda m: m.policy.optimizer.state.clear(),
    }
    audited_run(model, 18, edits=edits)

    for action in (0, 1, 0):
        model.policy.action_net.bias.data[:] = 100.0 * F.one_hot(th.tensor(action), 2)
        assert (model.predict(PROBE, deterministic=True)[0] == action).all()


@pytest.mark.falls_back
def test_forward_and_gradient_hooks_added_mid_run():
    """Hooks run once per pass, what they return is used, and they stop when removed."""
    model, batch_sizes, gradients = small_ppo().learn(5 * ROLLOUT), [], []
    layer = model.policy.mlp_extractor.policy_net[0]

    with layer.register_forward_hook(lambda module, args, out: batch_sizes.append(len(out))):
        go_on(model, 3 * ROLLOUT)
    go_on(model, 3 * ROLLOUT)
    assert batch_sizes == ([N_ENVS] * N_STEPS + [32] * UPDATES) * 3

    def block(grad):
        gradients.append(grad.norm().item())
        return th.zeros_like(grad)

    momentum = model.policy.optimizer.state[layer.weight]["exp_avg"].clone()
    with layer.weight.register_hook(block):
        go_on(model)
    assert len(gradients) == UPDATES and len(set(gradients)) > 1
    assert th.allclose(model.policy.optimizer.state[layer.weight]["exp_avg"], momentum * 0.9**UPDATES, atol=1e-8)

    with model.policy.value_net.register_forward_hook(lambda module, args, out: out * 0 + 7):
        go_on(model)
    assert (model.rollout_buffer.values == 7).all() and len(gradients) == UPDATES


@pytest.mark.falls_back
def test_python_state_in_a_custom_module():
    """An annealed float is read on every pass, and a counter counts every pass."""

    class Annealed(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.gain = 1.0

        def forward(self, obs):
            return obs * self.gain

    class Counting(Annealed):
        training_passes = 0

        def forward(self, obs):
            self.training_passes += self.training
            return obs

    model = full_batch_ppo(Annealed)
    extractor = model.policy.features_extractor
    edits = {i: lambda m: setattr(extractor, "gain", extractor.gain * 0.4) for i in (6, 9, 10)}
    audited_run(model, 14, edits=edits, features=lambda obs: obs * extractor.gain)

    assert small_ppo(Counting).learn(8 * ROLLOUT).policy.features_extractor.training_passes == 8 * UPDATES


@pytest.mark.falls_back
def test_forward_that_branches_on_data_and_calls_item_and_numpy():
    """Branches and numbers taken out of tensors are worked out anew for every batch."""

    def features(obs):
        if obs[:, 1].mean() > 0:
            obs = obs.flip(1)
        return obs / obs.abs().max().item() + th.as_tensor(np.median(obs.cpu().numpy(), axis=0))

    class Dynamic(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)

        def forward(self, obs):
            return features(obs)

    audited_run(full_batch_ppo(Dynamic), 16, features=features)


def test_dropout_and_batch_norm_follow_train_and_eval_modes():
    """Training draws new masks and updates running statistics; acting does neither."""

    class Noisy(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 16)
            self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5))

        def forward(self, obs):
            return self.net(obs)

    model = small_ppo(Noisy)
    norm = model.policy.features_extractor.net[1]

    def values_are_those_of_eval_mode(cb):
        buffer = cb.model.rollout_buffer
        with th.no_grad():
            values = model.policy.predict_values(th.tensor(buffer.observations).flatten(0, 1))
        np.testing.assert_allclose(values.flatten(), buffer.values.flatten(), atol=1e-3)

    model.learn(6 * ROLLOUT, On(rollout_end=values_are_those_of_eval_mode))
    mean = norm.running_mean.clone()
    predictions = [model.predict(PROBE, deterministic=True)[0] for _ in range(5)]
    assert all(np.array_equal(p, predictions[0]) for p in predictions)
    assert norm.num_batches_tracked == 6 * UPDATES and th.equal(norm.running_mean, mean)
    go_on(model)
    assert not th.equal(norm.running_mean, mean)

    # Dropout on a single number: its gradient is zero exactly when the mask drops it.
    class Gated(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.shift, self.dropout = nn.Parameter(th.ones(1)), nn.Dropout(0.5)

        def forward(self, obs):
            return obs + self.dropout(self.shift)

    model = small_ppo(Gated, n_steps=4, batch_size=8, n_epochs=2).learn(160)
    gated = model.policy.features_extractor

    def was_dropped():
        go_on(model, 8)
        return not gated.shift.grad.any()

    assert 10 <= sum(was_dropped() for _ in range(60)) <= 50
    gated.dropout.p = 0.0
    assert not any(was_dropped() for _ in range(20))


def test_grad_holds_the_last_clipped_gradient_after_training():
    """Gradient-norm logging works: `.grad` is what the optimizer last consumed."""
    model = small_ppo(batch_size=ROLLOUT, n_epochs=1, max_grad_norm=0.01).learn(20 * ROLLOUT)
    parameters = list(model.policy.parameters())
    for _ in range(3):
        momenta = [model.policy.optimizer.state[p]["exp_avg"].clone() for p in parameters]
        go_on(model)
        assert th.cat([p.grad.flatten() for p in parameters]).norm().item() == pytest.approx(0.01, rel=0.01)
        for p, old in zip(parameters, momenta):
            assert th.allclose(model.policy.optimizer.state[p]["exp_avg"], 0.9 * old + 0.1 * p.grad, atol=1e-7)


def test_callbacks_read_and_edit_locals_and_the_rollout_buffer():
    """Edits to rewards, infos, dones and advantages reach the buffer, the statistics and the policy."""
    rewards = []

    def invert_rewards(cb):
        infos, dones = cb.locals["infos"], cb.locals["dones"]
        assert [info["t"] for info in infos] == [(cb.n_calls - 1) % 8 + 1] * N_ENVS
        assert list(dones) == ["terminal_observation" in info for info in infos] == [cb.n_calls % 8 == 0] * N_ENVS
        for info in infos:
            if "episode" in info:
                info["episode"]["r"] = -123.0
        cb.locals["rewards"] *= -1
        dones[:] = True
        rewards.append(cb.locals["rewards"].copy())

    def check_buffer(cb):
        np.testing.assert_array_equal(cb.model.rollout_buffer.rewards, rewards[-N_STEPS:])
        assert cb.model.rollout_buffer.episode_starts.all()

    model = small_ppo().learn(20 * ROLLOUT, On(step=invert_rewards, rollout_end=check_buffer))
    assert accuracy(model) < 0.25
    assert {episode["r"] for episode in model.ep_info_buffer} == {-123.0}

    def favour_action_one(cb):
        buffer = cb.model.rollout_buffer
        buffer.advantages = buffer.actions[..., 0].astype(np.float32)  # a new array, not an in-place edit

    model = small_ppo().learn(2 * ROLLOUT)
    go_on(model, 20 * ROLLOUT, On(rollout_end=favour_action_one))
    assert model.predict(PROBE, deterministic=True)[0].mean() > 0.9


def test_kept_arrays_and_policy_copies_are_never_overwritten():
    """What a callback, `predict` or `deepcopy` handed over stays as it was, at any batch size."""
    kept = []

    def keep(cb):
        for name in ("new_obs", "actions", "rewards", "dones", "values", "log_probs"):
            kept.append((name, cb.locals[name], np.array(cb.locals[name].tolist())))

    model = PPO("MlpPolicy", make_vec_env(lambda: SignEnv(True), N_ENVS), n_steps=N_STEPS, seed=SEED, device="cpu")
    model.learn(4 * ROLLOUT, On(step=keep))

    reference = model.predict(PROBE, deterministic=True)[0].copy()
    for start, size in enumerate([1, 1, 7, 7, 2, 64, 1, 200, 7] * 4):
        actions = model.predict(PROBE[start : start + size], deterministic=True)[0]
        np.testing.assert_allclose(actions, reference[start : start + size], atol=1e-5)
        kept.append(("predict", actions, actions.copy()))
    assert model.predict(PROBE[0])[0].shape == (1,)

    snapshot = copy.deepcopy(model.policy)
    go_on(model, 4 * ROLLOUT)
    assert not np.allclose(model.predict(PROBE, deterministic=True)[0], reference, atol=1e-3)
    np.testing.assert_allclose(snapshot.predict(PROBE, deterministic=True)[0], reference, atol=1e-5)
    for name, array, original in kept:
        assert np.array_equal(array.tolist(), original), name
