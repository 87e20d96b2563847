"""Options that are attributes only, and that the builders of experiments assign."""

import pytest
import torch

from canter import A2C, DQN, SAC
from canter.foreign.models import _options_they_lack
from canter.ops.schedules import LinearSchedule

SMALL = dict(policy_kwargs=dict(net_arch=[4]), seed=0)


def is_in_step(model):
    return all(map(torch.equal, model.q_net.parameters(), model.q_net_target.parameters()))


@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_the_target_network_follows_gradient_steps(backend):
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=0, train_freq=1, backend=backend, **SMALL)
    model.target_update_interval, model.target_update_freq, model.huber_loss = 1, 3, False
    seen = [is_in_step(model.learn(1, reset_num_timesteps=False)) for _ in range(6)]
    assert seen == [False, False, True] * 2
    assert is_in_step(model.learn(30, reset_num_timesteps=False))
    assert not is_in_step(model.learn(32, reset_num_timesteps=False))


def test_the_squared_error_is_saved_and_is_not_for_the_peer(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", **SMALL)
    assert model.critic_loss(None, torch.tensor([4.0]), torch.tensor([1.0]), None) == 2.5
    model.huber_loss = False
    model.save(tmp_path / "model")
    assert DQN.load(tmp_path / "model").critic_loss(None, torch.tensor([4.0]), torch.tensor([1.0]), None) == 9
    assert list(_options_they_lack(model, "DQN")) == ["huber_loss=False"]


def test_a_set_epsilon_outlasts_the_schedule():
    model = DQN("MlpPolicy", "CartPole-v1", backend="eager", **SMALL)
    model.set_eps(0.3)
    assert model.learn(8).exploration_rate == 0.3


def test_critics_and_entropy_have_rates_of_their_own():
    model = SAC("MlpPolicy", "Pendulum-v1", 0.5, learning_starts=3, batch_size=4, backend="eager", **SMALL)
    model.critic_learning_rate, model.ent_coef_learning_rate = LinearSchedule(0.1, 0.0, 1), 0.01
    critic = [weights.clone() for weights in model.critic.parameters()]
    model.learn(4)  # one update, at the schedule's end. Adam's first step is as long as its rate.
    assert all(map(torch.equal, critic, model.critic.parameters()))
    assert model.log_ent_coef.abs().item() == pytest.approx(0.01, rel=1e-3)
    assert model.actor.optimizer.param_groups[0]["lr"] == 0.5


def test_a2c_takes_minibatches_and_epochs():
    model = A2C("MlpPolicy", "CartPole-v1", n_steps=8, backend="eager", **SMALL)
    model.batch_size, model.n_epochs = 4, 3
    assert {int(state["step"]) for state in model.learn(8).policy.optimizer.state.values()} == {6}
