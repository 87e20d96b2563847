"""Action masks in the on-policy algorithms."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import A2C, PPO, MaskablePPO
from canter.common.buffers import RolloutBuffer
from canter.common.callbacks import BaseCallback
from canter.common.evaluation import evaluate_policy
from canter.common.maskable import evaluation
from canter.common.maskable.callbacks import MaskableEvalCallback
from canter.common.maskable.distributions import MaskableCategorical
from canter.common.maskable.utils import get_action_masks, is_masking_supported
from canter.common.type_aliases import RolloutBufferSamples
from canter.envs.masks import checked_masks
from tests.ppo.informed import Fenced, contrib_twins, envs, learn_like_contrib
from tests.training.twins import BACKENDS, PUSH, VECTOR, Drift, assert_alike, reloaded, small, weights

SPACES = {
    "discrete": spaces.Discrete(3),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(3),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("space", SPACES)
def test_training_equals_contribs(space, backend):
    ours, peer = contrib_twins(MaskablePPO, Fenced, "MlpPolicy", action_space=SPACES[space], backend=backend)
    np.testing.assert_array_equal(weights(ours), weights(peer))
    before = weights(ours)
    learn_like_contrib(ours, peer)
    assert_alike(ours, peer)
    np.testing.assert_array_equal(ours.rollout_buffer.action_masks, peer.rollout_buffer.action_masks)
    assert np.abs(weights(ours) - before).max() > 5e-4


@pytest.mark.parametrize(
    ("algorithm", "policy", "space"),
    [
        (PPO, "MlpPolicy", spaces.Discrete(3, start=-1)),
        (PPO, "MlpPolicy", spaces.MultiBinary(3)),
        (PPO, "MlpPolicy", spaces.Dict(pick=spaces.MultiDiscrete([2, 3]), push=PUSH)),
        (A2C, "MlpPolicy", spaces.Discrete(3)),
        (A2C, "MlpGruPolicy", spaces.Discrete(3)),
    ],
)
def test_the_option_masks_acting_learning_and_evaluation(algorithm, policy, space):
    sizes = {"lstm_hidden_size": 4} if "Gru" in policy else {}
    model = small(algorithm, envs(action_space=space), policy, use_masking=True, learning_rate=0, policy_kwargs=sizes)
    model.learn(32)
    batch = next(model.rollout_buffer.get())
    memory = (batch.lstm_states, batch.episode_starts) if sizes else ()
    judged = model.policy.evaluate_actions(batch.observations, batch.actions, *memory, action_masks=batch.action_masks)
    torch.testing.assert_close(judged[1], batch.old_log_prob)
    if algorithm is PPO:
        assert model.logger.name_to_value["train/approx_kl"] < 1e-8
    evaluate_policy(reloaded(model), envs(action_space=space), deterministic=False)
    with pytest.raises(AssertionError):
        evaluation.evaluate_policy(model, envs(action_space=space), deterministic=False, use_masking=False)


def test_masks_may_come_in_infos():
    class Telling(Fenced):
        def has_wrapper_attr(self, name):
            return False

        def observe(self, result):
            return *super().observe(result)[:-1], {"action_mask": Fenced.action_masks(self).astype(np.int8)}

    model = small(PPO, envs(Telling), use_masking=True).learn(48)
    for _ in range(6):
        model = reloaded(model, env=model.env, force_reset=False, backend="eager").learn(16, reset_num_timesteps=False)
    assert (model.rollout_buffer.action_masks.sum(axis=1) == 2).all()


def test_the_option_can_be_switched_on_later():
    class Lenient(Drift):
        def action_masks(self):
            return [True, False, False]

    model = small(PPO, envs(Lenient)).learn(16)
    assert model.rollout_buffer.actions.any()
    model.use_masking = True
    assert not model.learn(16).rollout_buffer.actions.any()
    assert model.logger.name_to_value["train/entropy_loss"] == 0


def test_learn_can_turn_the_masks_off_under_an_overriding_collector():
    class Mine(MaskablePPO):
        def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps, use_masking=True):
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, use_masking)

    model = small(Mine, envs(Drift))
    with pytest.raises(ValueError, match=r"action_masks\(\) method"):
        model.learn(16)
    model.learn(16, MaskableEvalCallback(envs(Drift), eval_freq=8, use_masking=False, verbose=0), use_masking=False)
    assert model.rollout_buffer.action_masks.all()


def test_a_callback_sees_the_masks_and_the_masked_distribution():
    class Look(BaseCallback):
        def _on_step(self):
            probabilities = self.model.policy.action_dist.distribution.probs.numpy()
            np.testing.assert_array_equal(probabilities > 0, self.locals["action_masks"])
            return True

    look = Look()
    small(MaskablePPO, envs()).learn(16, look)
    assert look.n_calls == 8


def test_masks_replace_each_other():
    choices = MaskableCategorical(probs=torch.tensor([[0.1, 0.3, 0.6]]), masks=[True, True, False])
    torch.testing.assert_close(choices.probs, torch.tensor([[0.25, 0.75, 0]]))
    choices.apply_masking(np.array([0, 1, 1]))
    torch.testing.assert_close(choices.probs, torch.tensor([[0, 1 / 3, 2 / 3]]))
    assert choices.entropy().item() == pytest.approx(np.log(3) - 2 / 3 * np.log(2))
    choices.apply_masking(None)
    torch.testing.assert_close(choices.probs, torch.tensor([[0.1, 0.3, 0.6]]))


def test_masks_are_checked_for_each_choice():
    space = spaces.MultiDiscrete([2, 3])
    with pytest.raises(ValueError, match="env 1 allows no action"):
        checked_masks([1, 0, 1, 0, 0, 0, 0, 0, 0, 0], space, 2)
    with pytest.warns(UserWarning, match="no option for one of the choices"):
        checked_masks([[1, 0, 1, 0, 0], [0, 0, 1, 1, 1]], space, 2)
    with pytest.raises(ValueError, match="5 entries"):
        checked_masks([1, 1, 1], space, 1)
    board = np.eye(3)
    assert checked_masks(board, spaces.Discrete(9), 1).tolist() == [board.ravel().astype(bool).tolist()]
    assert checked_masks([board, board], spaces.Discrete(9), 2).shape == (2, 9)


def test_continuous_actions_cannot_be_masked():
    with pytest.raises(AssertionError, match="only supports masks"):
        small(PPO, Drift(VECTOR, PUSH), use_masking=True)
    with pytest.raises(ValueError, match="Action masks are for"):
        small(PPO, Drift(VECTOR, PUSH)).predict(VECTOR.sample(), action_masks=[True, False])


def test_the_helpers_take_plain_and_vector_environments():
    vector = envs()
    vector.reset()
    single = vector.unwrapped.envs[1]
    assert is_masking_supported(vector) and is_masking_supported(single)
    assert not is_masking_supported(envs(Drift)) and not is_masking_supported(Drift())
    np.testing.assert_array_equal(get_action_masks(vector)[1], get_action_masks(single))


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_a_huge_masked_logit_changes_nothing(algorithm):
    model, obs = small(algorithm, envs()), VECTOR.sample()
    before = model.action_probability(obs, action_masks=[1, 0, 1])
    model.policy.action_net.bias.data[1] = 1e9
    np.testing.assert_array_equal(model.action_probability(obs, action_masks=[1, 0, 1]), before)


def test_a_buffer_that_drops_the_masks_is_refused():
    class Plain(RolloutBuffer):
        def _get_samples(self, batch_inds, env=None):
            return RolloutBufferSamples(*super()._get_samples(batch_inds)[:6])

    with pytest.raises(TypeError, match="Plain's minibatches leave out"):
        small(MaskablePPO, envs(), rollout_buffer_class=Plain).learn(16)


def test_a_fault_in_the_environments_method_is_not_hidden():
    class Faulty(Drift):
        def action_masks(self):
            return self._action_masks

    with pytest.raises(AttributeError, match="_action_masks"):
        small(MaskablePPO, envs(Faulty)).learn(16)


def test_plain_ppo_opens_a_maskable_model_with_its_masks_on(tmp_path):
    small(MaskablePPO, envs()).save(tmp_path / "masked")
    assert PPO.load(tmp_path / "masked", envs()).learn(16).rollout_buffer.action_masks.mean() == pytest.approx(2 / 3)
