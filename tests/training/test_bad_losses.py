"""A loss or a gradient that is not finite leaves the model as it was before that gradient step."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from canter import A2C, ARS, DQN, PPO, SAC, TD3, TRPO, BadLossError, CrossQ, MaskablePPO, Rainbow, RecurrentPPO
from canter.common.torch_layers import BaseFeaturesExtractor
from tests.off_policy import small as off_policy
from tests.training import twins
from tests.training.test_bad_steps import three
from tests.training.twins import PUSH, weights


class Brittle(BaseFeaturesExtractor):
    """Has running statistics. With its `floor` at zero its output is finite, and its gradient is not."""

    def __init__(self, space):
        super().__init__(space, 3)
        self.norm, self.gain, self.floor = nn.BatchNorm1d(3), nn.Parameter(torch.ones(3)), torch.ones(())

    def forward(self, observations):
        return self.norm(observations) + (self.gain * 0 + self.floor).sqrt()


def set_floor(network, value):
    for module in network.modules():
        if isinstance(module, Brittle):
            module.floor.fill_(value)


def everything(model):
    state = model.get_parameters() | {"updates": model._n_updates, "ent_coef": getattr(model, "log_ent_coef", None)}
    if getattr(model, "prioritized_replay", False):
        state["priorities"] = model.replay_buffer.get_priorities()
    return copy.deepcopy(numbers(state))


def numbers(value):
    if isinstance(value, dict):
        return {key: numbers(part) for key, part in value.items()}
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def assert_refused(model, message, *arguments):
    before = everything(model)
    with pytest.raises(BadLossError, match=message):
        model.train(*arguments)
    np.testing.assert_equal(everything(model), before)


def brittle():
    return {"features_extractor_class": Brittle}


@pytest.mark.parametrize(
    ("algorithm", "backend"),
    [*((each, "eager") for each in (*off_policy.ALGORITHMS, Rainbow)), (DQN, "replay"), (SAC, "replay")],
)
def test_off_policy(algorithm, backend):
    model = off_policy.small(algorithm, backend=backend, prioritized_replay=True, policy_kwargs=brittle()).learn(12)
    name = "loss" if algorithm in off_policy.VALUE_BASED else "critic_loss"
    model.replay_buffer.rewards[:12] = np.nan
    assert_refused(model, rf"^The {name} is not finite in the update at step 12\..*rewards\[0, 0\] is nan", 1, 8)
    model.replay_buffer.rewards[:12] = 0
    set_floor(model.policy, 0)
    assert_refused(model, f"^The {name}'s gradient is not finite.*learning rate", 1, 8)
    set_floor(model.policy, 1)
    before = weights(model)
    model.train(2, 8)
    assert np.isfinite(weights(model)).all() and not np.array_equal(weights(model), before)
    if backend == "replay":
        assert model.backend_report().pieces["update"].recordings == 1


@pytest.mark.parametrize(
    ("algorithm", "backend"), [*((each, "eager") for each in (PPO, A2C, MaskablePPO, RecurrentPPO)), (PPO, "replay")]
)
def test_on_policy(algorithm, backend):
    policy, memory = ("MlpLstmPolicy", {"lstm_hidden_size": 4}) if algorithm is RecurrentPPO else ("MlpPolicy", {})
    model = twins.small(algorithm, three(at=None), policy, backend=backend, policy_kwargs=brittle() | memory).learn(24)
    buffer = model.rollout_buffer
    set_floor(model.policy, 0)
    assert_refused(model, "^The loss's gradient is not finite in the update at step 24")
    set_floor(model.policy, 1)
    buffer.returns[:] = 1e30
    assert_refused(model, "^The value_loss is not finite")
    buffer.advantages[:] = np.nan
    assert_refused(model, r"^The policy(_gradient)?_loss is not finite.*advantages\[0, 0\] is nan")
    buffer.observations[:] = np.nan
    assert_refused(model, r"^The policy's action distribution is not finite.*observations\[0, 0\] is nan")
    assert np.isfinite(weights(model.learn(24))).all()


@pytest.mark.parametrize(
    ("backend", "optimizer"),
    [("eager", torch.optim.Adam), ("replay", torch.optim.Adam), ("replay", torch.optim.Adagrad)],
)
def test_the_minibatches_before_the_bad_one_count(backend, optimizer):
    class Pulled(PPO):
        def extra_loss(self, batch, evaluation, hyper):
            return self.fuse.sub_(1).log()

    def pulled(fuse, epochs):
        options = brittle() | {"optimizer_class": optimizer}
        model = twins.small(Pulled, backend=backend, n_epochs=epochs, policy_kwargs=options)
        model.fuse = torch.tensor(fuse)
        return model

    model, sound = pulled(3.0, 2), pulled(3.0, 1).learn(16)
    with pytest.raises(BadLossError, match=r"^The extra_loss is not finite"):
        model.learn(16)
    torch.testing.assert_close(model.get_parameters()["policy"], sound.get_parameters()["policy"], rtol=0, atol=1e-6)


def test_a_fault_in_the_very_step_that_is_being_recorded():
    model = off_policy.small(DQN, prioritized_replay=True, policy_kwargs=brittle()).learn(8)
    set_floor(model.policy, 0)
    model._update_learning_rate(model.policy.optimizer)
    assert_refused(model, "gradient is not finite", 1, 8)
    set_floor(model.policy, 1)
    model.train(1, 8)
    assert model.backend_report().pieces["update"].backend == "replay"


@pytest.mark.parametrize("algorithm", [TD3, SAC, CrossQ])
def test_a_bad_actor_loss_leaves_the_critics_step_and_nothing_else(algorithm):
    options = {} if algorithm is SAC else {"policy_delay": 1}
    model = off_policy.small(algorithm, backend="eager", policy_kwargs=brittle(), **options).learn(12)
    set_floor(model.actor, 0)
    before = copy.deepcopy(model.policy.state_dict())
    with pytest.raises(BadLossError, match=r"^The actor_loss's gradient"):
        model.train(1, 8)
    changed = {name for name, value in model.policy.state_dict().items() if not value.equal(before[name])}
    assert changed and changed <= {name for name, _ in model.critic.named_parameters("critic")}


def test_trpo_names_its_two_objectives():
    model = twins.small(TRPO, batch_size=8, backend="eager", policy_kwargs=brittle()).learn(16)
    set_floor(model.policy, 0)
    assert_refused(model, "^The policy_objective's gradient is not finite")
    set_floor(model.policy, 1)
    model.rollout_buffer.returns[:] = np.inf
    critic = copy.deepcopy(model.policy.value_net.state_dict())
    with pytest.raises(BadLossError, match=r"^The value_loss is not finite"):
        model.train()
    torch.testing.assert_close(model.policy.value_net.state_dict(), critic, rtol=0, atol=0)


def test_ars_refuses_a_step_that_is_not_finite():
    model = ARS("LinearPolicy", three(actions=PUSH, at=None), n_delta=2, learning_rate=1e300, backend="eager")
    with pytest.raises(BadLossError, match="search step is not finite"):
        model.learn(1)
    assert not model.weights.any()


def test_with_the_checks_off_a_nan_reaches_the_weights():
    model = off_policy.small(DQN, backend="eager").learn(12)
    model.replay_buffer.rewards[:], model.check_finite = np.nan, False
    model.train(1, 8)
    assert np.isnan(weights(model)).any()
