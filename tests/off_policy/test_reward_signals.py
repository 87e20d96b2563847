"""Reward signals with a replay buffer."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import DDPG, DQN, QRDQN, SAC, TD3, TD3BC, TQC, CrossQ, HerReplayBuffer, Rainbow
from canter.common.envs import BitFlippingEnv
from canter.common.vec_env import VecNormalize
from canter.demonstrations import record
from canter.experiment import OfflineTrainer
from canter.sac.policies import SACPolicy
from canter.signals import GAIL, RND, Curiosity, Extrinsic, SignalBatch
from tests.off_policy.small import action_space_for, small
from tests.resume.runs import At, Crash
from tests.training.twins import CHOICE, PUSH, VECTOR, Drift, drifts, reloaded, weights

TINY = {"hidden_units": 8, "num_layers": 1, "normalize": True}
HYBRID = spaces.Tuple([spaces.Box(0, 4, (1,), np.float32), spaces.MultiDiscrete([3, 2])])
TWO = [Extrinsic(strength=2.0, gamma=0.9), RND(strength=0.5, gamma=0.6, network_settings=TINY)]


def shown(acted):
    env = Drift(VECTOR, acted)
    env.action_space.seed(0)
    return record(lambda _: env.action_space.sample(), env, 3, seed=0)


def every_signal(acted):
    gail = GAIL(shown(acted), strength=0.3, use_actions=True, network_settings=TINY)
    return [*TWO, Curiosity(strength=0.1, network_settings=TINY), gail]


def model_of(algorithm, signals, acted=None, **options):
    env = options.pop("env", None) or drifts(VECTOR, acted or action_space_for(algorithm), n_envs=1)
    return small(algorithm, env, reward_signals=signals, **{"backend": "eager"} | options)


def state(model):
    return {name: part for name, part in model.get_parameters().items() if "optimizer" not in name}


def watched(algorithm):
    class Watched(algorithm):
        def compute_target(self, batch, hyper):
            self.batch, self.rewarder = batch, copy.deepcopy(self.signals)
            self.target, self.slow = super().compute_target(batch, hyper), copy.deepcopy(self.policy)
            return self.target

    return Watched


def test_each_signal_has_its_own_strength_discount_and_ends():
    model = model_of(watched(TD3), TWO, target_policy_noise=0.0, batch_size=64).learn(20)
    batch, slow, buffer = model.batch, model.slow, model.replay_buffer
    rows = (batch.observations[:, None] == torch.tensor(buffer.observations[:, 0])).all(2).int().argmax(1)
    rewards, over = (torch.tensor(each)[rows] for each in (buffer.rewards, buffer.dones * (1 - buffer.timeouts)))
    rnd = model.rewarder.networks["rnd"]
    novelty = (rnd.predictor(batch.observations)[0] - rnd.target(batch.observations)[0]).square().sum(1, keepdim=True)
    ahead = torch.minimum(*slow.critic_target(batch.next_observations, slow.actor_target(batch.next_observations)))
    expected = [2 * rewards + 0.9 * (1 - over) * ahead[0], 0.5 * novelty + 0.6 * ahead[1]]
    torch.testing.assert_close(model.target, torch.stack(expected))
    assert 0 < over.mean() < 1 and not ahead[0].equal(ahead[1])


def test_dqns_signals_all_value_the_action_that_is_best_for_their_mean():
    model = model_of(watched(DQN), TWO, batch_size=64).learn(20)
    batch = model.batch
    table = model.slow.q_net_target.q_net(batch.next_observations).view(64, 2, 3)
    ahead = table[torch.arange(64), :, table.sum(1).argmax(1)].t()[..., None]
    torch.testing.assert_close(model.target, batch.rewards + (1 - batch.dones) * batch.discounts * ahead)
    torch.testing.assert_close(model.slow.q_net_target(batch.next_observations), table.mean(1))


@pytest.mark.parametrize(
    ("algorithm", "acted"), [(SAC, PUSH), (SAC, CHOICE), (SAC, HYBRID), (DDPG, PUSH), (DQN, CHOICE)]
)
def test_two_equal_values_learn_as_one_does(algorithm, acted):
    """With no reward, both heads have the same targets, and Adam takes the same step for half the gradient."""
    silent = [Extrinsic(strength=0.0), GAIL(shown(acted), strength=0.0, network_settings=TINY)]
    options = dict(learning_rate=1e-2, learning_starts=19)
    one = model_of(algorithm, silent[:1], acted, **options).learn(19)
    two = model_of(algorithm, silent, acted, reward_signal_steps_per_update=1000, **options).learn(19)
    shapes = {name: value.shape for name, value in two.policy.state_dict().items()}

    def doubled():
        return {k: v if v.shape == shapes[k] else torch.cat([v, v]) for k, v in one.policy.state_dict().items()}

    two.policy.load_state_dict(doubled())
    for model in (one, two):
        model.train(3, 8)
    torch.testing.assert_close(dict(two.policy.state_dict()), doubled(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("algorithm", [SAC, TD3BC, DQN, QRDQN, TQC, CrossQ])
def test_the_extrinsic_signal_alone_changes_no_bit(algorithm):
    plain, signalled = (model_of(algorithm, each, gamma=0.8).learn(12) for each in (None, [Extrinsic()]))
    np.testing.assert_array_equal(weights(plain), weights(signalled))


@pytest.mark.parametrize("algorithm", [QRDQN, Rainbow, TQC, CrossQ])
def test_with_one_value_signals_that_agree_are_averaged(algorithm):
    options = dict(n_steps=1, prioritized_replay=False)
    gail = GAIL(shown(action_space_for(algorithm)), strength=0.0, gamma=0.7, network_settings=TINY)
    both = model_of(algorithm, [Extrinsic(strength=2.0, gamma=0.7), gail], **options).learn(9)
    np.testing.assert_array_equal(weights(both), weights(model_of(algorithm, None, gamma=0.7, **options).learn(9)))
    with pytest.raises(ValueError, match="has one value for all its reward signals"):
        model_of(algorithm, TWO, **options)


def test_replay_agrees_with_eager_and_follows_new_settings():
    models = [model_of(DQN, TWO, backend=backend).learn(14) for backend in ("replay", "eager")]
    assert {name: models[0].backend_report().pieces[name].backend for name in ("update", "signal update")} == {
        "update": "replay",
        "signal update": "replay",
    }
    recordings = models[0]._runtime.recordings
    for model in models:
        model.learn(30, reset_num_timesteps=False)
    assert models[0]._runtime.recordings == recordings
    for model in models:
        model.reward_signals = [Extrinsic(strength=-5.0, gamma=0.1), TWO[1]]
        model.learn(8, reset_num_timesteps=False)
    torch.testing.assert_close(*map(state, models), atol=1e-4, rtol=1e-3)


def test_signals_read_raw_observations_and_unit_actions(monkeypatch):
    wide, seen = spaces.Box(50, 60, (3,), np.float32), []
    model = model_of(watched(SAC), TWO, env=VecNormalize(drifts(wide, HYBRID)))
    for name in ("rewards", "update"):
        method = getattr(type(model.signals), name)
        monkeypatch.setattr(type(model.signals), name, lambda *given, m=method: seen.append(given[1]) or m(*given))
    model.learn(12)
    stored = model.replay_buffer.actions[:6].reshape(-1, 3)
    for batch in seen:
        assert isinstance(batch, SignalBatch) and min(batch.observations.min(), batch.next_observations.min()) >= 50
        assert np.isclose(batch.actions.numpy()[:, None] * [2, 1, 1] + [2, 0, 0], stored, atol=1e-5).all(2).any(1).all()
    assert len(seen) == 4 and model.batch.observations.abs().max() <= 10
    normalizer = next(each for each in model.signals.modules() if hasattr(each, "count"))
    assert int(normalizer.count) == 12 + 1


@pytest.mark.parametrize(("pace", "count"), [(None, 8), (5, 3), (0.5, 32)])
def test_the_signals_updates_keep_their_own_pace(pace, count):
    model = model_of(DQN, TWO, train_freq=2, reward_signal_steps_per_update=pace).learn(24)
    assert {int(each["step"]) for each in model.signals.optimizer.state.values()} == {count}
    assert {"train/rnd_loss", "train/rnd_reward", "train/extrinsic_reward"} <= model.logger.name_to_value.keys()


@pytest.mark.parametrize("algorithm", [SAC, DQN])
def test_a_run_resumes_exactly_and_a_file_has_everything(algorithm, tmp_path):
    def run(**options):
        signals = every_signal(action_space_for(algorithm))
        return model_of(algorithm, signals, reward_signal_steps_per_update=2.5).learn(20, **options)

    saving = dict(checkpoint_dir=tmp_path, checkpoint_every=6)
    with pytest.raises(Crash):
        run(callback=At(15), **saving)
    whole = run()
    for model in (run(**saving), reloaded(whole)):
        torch.testing.assert_close(state(model), state(whole), atol=0, rtol=0)
        torch.testing.assert_close(*[each.signals.optimizer.state_dict()["state"] for each in (model, whole)])
    whole.policy.save(tmp_path / "policy.zip")
    assert type(whole.policy).load(tmp_path / "policy.zip").parameters_to_vector().tolist() == weights(whole).tolist()


def test_what_cannot_work_is_refused():
    class Old(SACPolicy):
        def __init__(self, observation_space, action_space, lr_schedule, net_arch, use_sde):
            super().__init__(observation_space, action_space, lr_schedule, net_arch)

    hindsight = dict(env=BitFlippingEnv(3), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    for options, problem in [
        (dict(n_steps=3), "n_steps=1"),
        (dict(prioritized_replay=True), "prioritized_replay=False"),
        (hindsight, "HerReplayBuffer"),
        (dict(reward_signal_steps_per_update=0), "greater than 0"),
        (dict(policy=Old), "must take the keyword n_signals"),
    ]:
        with pytest.raises((ValueError, TypeError), match=problem):
            model_of(SAC, TWO, **options)
    with pytest.raises(ValueError, match="needs reward_signals with"):
        model_of(SAC, None, reward_signal_steps_per_update=2)
    model = model_of(SAC, TWO)
    with pytest.raises(ValueError, match="values for 2 reward signals, not 1"):
        model.reward_signals = None
    model.n_steps = 2
    with pytest.raises(ValueError, match="n_steps=1"):
        model.learn(10)


def test_a_train_that_passes_over_the_signals_is_warned_of_once():
    class Own(DQN):
        def train(self, gradient_steps, batch_size):
            pass

    online, offline = (model_of(Own, TWO, CHOICE, learning_starts=2, train_freq=1) for _ in range(2))
    trainer = OfflineTrainer(offline, buffer=shown(CHOICE), max_epoch=1, step_per_epoch=3, verbose=False)
    for run in (lambda: online.learn(8), trainer.run):
        with pytest.warns(UserWarning, match="Own.train has not called the inherited one") as caught:
            run()
        assert len(caught) == 1
