"""`reward_signals` under `model.learn`."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import A2C, PPO, TRPO, BadLossError, MaskablePPO, RecurrentPPO
from canter.common import vec_env
from canter.common.callbacks import BaseCallback
from canter.demonstrations import DemonstrationError, record
from canter.signals import GAIL, RND, Curiosity, Extrinsic, SignalBatch, as_signals
from tests.experiment.trainers.small import trainer
from tests.resume.runs import At, crashing
from tests.training.twins import CHOICE, PUSH, VECTOR, Drift, drifts, reloaded, small, weights

TINY = {"hidden_units": 4, "num_layers": 1}


def shown(seen=VECTOR, acted=CHOICE):
    env = Drift(seen, acted)
    env.action_space.seed(0)
    return record(lambda _: env.action_space.sample(), env, 3, seed=0)


def all_four(seen=VECTOR, acted=CHOICE, **network):
    own = {"network_settings": TINY | network}
    gail = GAIL(shown(seen, acted), strength=0.5, gamma=0.7, use_actions=True, use_vail=True, **own)
    return [Extrinsic(strength=2.0, gamma=0.8), gail, Curiosity(strength=0.1, **own), RND(gamma=0.6, **own)]


def eager(signals, env=None, algorithm=PPO, policy="MlpPolicy", **options):
    return small(algorithm, env, policy, reward_signals=signals, **{"backend": "eager"} | options)


def everything(model):
    parts = [part for part in (model.policy, model.signals, model.signal_critic) if part is not None]
    return torch.cat([tensor.flatten().float() for part in parts for tensor in part.state_dict().values()])


class Taped(gym.Wrapper):
    def reset(self, **arguments):
        self.steps = getattr(self, "steps", [])
        self.last, info = self.env.reset(**arguments)
        return self.last, info

    def step(self, action):
        result = self.env.step(action)
        self.steps.append((self.last, action, *result[:4]))
        self.last = result[0]
        return result


class ByHand(BaseCallback):
    """Works out a rollout's advantages from what the environments saw, one signal and one step at a time."""

    checked = 0

    def __init__(self, envs, gammas, truncation="bootstrap", horizon=None):
        super().__init__()
        self.envs, self.gammas, self.truncation, self.horizon = envs, gammas, truncation, horizon

    def _on_step(self):
        return True

    @torch.no_grad()
    def _on_rollout_end(self):
        model, buffer = self.model, self.model.rollout_buffer
        critics = [model.policy.predict_values, *[model.signal_critic] * (len(self.gammas) > 1)]
        for number, env in enumerate(self.envs):
            columns = [torch.tensor(np.array(column)) for column in zip(*env.steps[-8:])]
            before, actions, after, rewards, over, cut = columns
            rewards = model.signals.rewards(SignalBatch(before, actions / 3, after, over, rewards.float()))
            values, following = (torch.cat([critic(seen) for critic in critics], 1) for seen in (before, after))
            stops, age = [], 0
            for ended in (over | cut).tolist():
                stops.append(ended or age + 1 == self.horizon)
                age = 0 if stops[-1] else age + 1
            advantages = torch.zeros(9, len(self.gammas))
            for place, (name, gamma) in enumerate(self.gammas.items()):
                for row in reversed(range(8)):
                    is_over = over[row] or (cut[row] and self.truncation == "terminal")
                    worth = 0 if is_over and name in ("extrinsic", "gail") else following[row, place]
                    later = 0 if stops[row] else 0.95 * advantages[row + 1, place]
                    advantages[row, place] = rewards[row, place] + gamma * (worth + later) - values[row, place]
            np.testing.assert_allclose(buffer.advantages[:, number], advantages[:8].mean(1), atol=1e-5)
            np.testing.assert_allclose(buffer.returns[:, number], advantages[:8, 0] + values[:, 0], atol=1e-5)
        self.checked += 1


@pytest.mark.parametrize("names", ["extrinsic gail curiosity rnd", "gail", "curiosity rnd"])
@pytest.mark.parametrize("options", [{}, {"truncation": "terminal", "time_horizon": 2, "recompute_advantage": True}])
def test_each_signal_has_its_own_discount_value_and_ending(names, options):
    wide = spaces.Box(-3, 3, (2,))
    envs = [Taped(Drift(VECTOR, wide)) for _ in range(2)]
    signals = [signal for signal in all_four(VECTOR, wide) if signal.name in names]
    model = eager(signals, vec_env.DummyVecEnv([lambda env=env: env for env in envs]), gamma=0.99, **options)
    gammas = {signal.name: signal.gamma or 0.99 for signal in signals}
    check = ByHand(envs, gammas, options.get("truncation"), options.get("time_horizon"))
    model.learn(32, check)
    assert check.checked == 2


def test_recomputed_advantages_still_include_every_signal():
    frozen = {"learning_rate": 0.0, "normalize_advantage": False}
    once, again = (eager(all_four(), recompute_advantage=flag, **frozen).learn(16) for flag in (False, True))
    np.testing.assert_allclose(again.rollout_buffer.advantages, once.rollout_buffer.advantages, atol=1e-5)


def test_the_extrinsic_signal_alone_changes_no_bit():
    assert np.array_equal(*[weights(eager(signals).learn(32)) for signals in (None, {"extrinsic": {}})])


def test_without_extrinsic_the_environments_reward_is_not_used():
    def trained(factor, signals):
        env = vec_env.DummyVecEnv([lambda: gym.wrappers.TransformReward(Drift(), lambda reward: factor * reward)])
        return everything(eager(signals, env).learn(16))

    assert trained(1, all_four()[1:]).equal(trained(-50, all_four()[1:]))
    assert not trained(1, all_four()).equal(trained(-50, all_four()))


def test_replay_agrees_with_eager_and_records_once():
    models = [eager(all_four(normalize=True), algorithm=A2C, backend=each).learn(48) for each in ("replay", "eager")]
    torch.testing.assert_close(*map(everything, models), atol=1e-4, rtol=1e-3)
    pieces = models[0].backend_report().pieces
    assert {pieces[f"signal {name}"][::2] for name in ("rewards", "update", "values", "value update")} == {
        ("replay", 1)
    }


NESTED = spaces.Dict(
    picture=spaces.Box(0, 255, (1, 36, 36), np.uint8),
    grid=spaces.Box(0, 1, (2, 3, 3)),
    rest=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
)
MIXED = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 8, (2, 1)), spaces.MultiBinary(2)])


@pytest.mark.parametrize(
    ("algorithm", "policy", "seen", "acted"),
    [
        (PPO, "MultiInputPolicy", NESTED, MIXED),
        (RecurrentPPO, "MlpLstmPolicy", spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
        (TRPO, "MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64), PUSH),
        (A2C, "CnnPolicy", spaces.Box(0, 255, (36, 36, 3), np.uint8), CHOICE),
    ],
)
def test_every_network_learns_in_any_space(algorithm, policy, seen, acted):
    model = eager(
        all_four(seen, acted), drifts(seen, acted), algorithm, policy, **{"batch_size": 8} if algorithm is TRPO else {}
    )
    before = copy.deepcopy(model.signals).state_dict() | copy.deepcopy(model.signal_critic).state_dict()
    model.learn(16)
    after = model.signals.state_dict() | model.signal_critic.state_dict()
    assert {key for key in before if "weight" in key and before[key].equal(after[key])} == {
        key for key in before if "weight" in key and ".target." in key
    }


def test_a_trainer_learns_as_learn_does():
    model = eager(all_four())
    trainer(model, max_epoch=2, step_per_epoch=16).run()
    assert everything(model).equal(everything(eager(all_four()).learn(32)))


def test_masks_go_with_signals():
    def masked():
        env = Drift()
        env.action_masks = lambda: np.array([True, False, True])
        return env

    model = eager(all_four(), vec_env.DummyVecEnv([masked]), MaskablePPO).learn(16)
    assert set(model.env.envs[0].actions) == {0, 2} and model.signals.networks["curiosity"].has_learned


def test_signals_see_behind_vec_normalize(monkeypatch):
    env = Taped(Drift(spaces.Box(50, 60, (3,))))
    model = eager([RND(network_settings=TINY)], vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: env]), clip_obs=0.1))
    trails = []
    monkeypatch.setattr(model.signals, "fit", lambda _, trail, *rest: trails.append(trail))
    model.learn(16)
    batch = trails[1].at(np.arange(8))
    before, _, after, _, over, cut = zip(*env.steps[8:])
    assert any(over) or any(cut)
    assert np.array_equal(batch.observations, before) and np.array_equal(batch.next_observations, after)

    stacked = vec_env.VecFrameStack(vec_env.VecNormalize(drifts()), 2)
    with pytest.raises(ValueError, match="Make VecNormalize the outer one"):
        eager([GAIL(shown(stacked.observation_space), network_settings=TINY)], stacked).learn(16)


def test_a_saved_model_predicts_without_demonstrations_and_asks_for_them_to_learn():
    model = eager(all_four()).learn(16)
    loaded = reloaded(model, env=drifts(), backend="eager")
    assert everything(loaded).equal(everything(model)) and loaded.predict(VECTOR.sample())[0] in CHOICE
    with pytest.raises(DemonstrationError, match="load_demonstrations"):
        loaded.learn(16)
    loaded.signals.load_demonstrations(shown())
    again = reloaded(model, env=drifts(), backend="eager", reward_signals=all_four())
    assert everything(loaded.learn(16)).equal(everything(again.learn(16)))


def test_a_saved_model_finds_demonstrations_by_their_path(tmp_path):
    shown().save(path := tmp_path / "expert.demo")
    model = eager({"gail": {"demo_path": path, "encoding_size": 4}}).learn(16)
    assert not everything(reloaded(model, env=drifts(), backend="eager").learn(16)).equal(everything(model))
    path.unlink()
    with pytest.raises(DemonstrationError, match=r"expert\.demo"):
        reloaded(model, env=drifts()).learn(16)


class Weaken(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 20:
            signals = self.model.reward_signals
            self.model.reward_signals = {**signals, "rnd": dataclasses.replace(signals["rnd"], strength=0.1, gamma=0.2)}
        return True


def test_a_run_resumes_exactly(tmp_path):
    expected = everything(eager(all_four(normalize=True)).learn(64, Weaken()))
    crashing(eager(all_four(normalize=True)), 64, tmp_path, 40, [Weaken()])
    resumed = eager(all_four(normalize=True))
    resumed.learn(64, [Weaken(), At(20)], checkpoint_dir=tmp_path)  # which would crash a run that started afresh
    assert everything(resumed).equal(expected)


def test_assigning_signals_keeps_what_stays_and_a_bad_one_changes_nothing():
    model = eager(all_four()).learn(16)
    learned = model.signals.networks["rnd"].state_dict()
    with pytest.raises(DemonstrationError):
        model.reward_signals = [GAIL("absent.demo")]
    assert list(model.reward_signals) == list(model.signals.names) == ["extrinsic", "gail", "curiosity", "rnd"]
    model.reward_signals = [RND(strength=3.0, network_settings=TINY)]
    torch.testing.assert_close(model.signals.networks["rnd"].state_dict(), learned)
    assert model.signal_critic is None and model.learn(16).signals.strengths.tolist() == [3]
    model.reward_signals = None
    assert list(model.learn(16).get_parameters()) == ["policy", "policy.optimizer"]


@pytest.mark.parametrize("n_envs", [2, 3])
def test_a_callback_may_change_the_environment(n_envs):
    def move(variables, _):
        if variables["self"].num_timesteps == 6:
            variables["self"].set_env(drifts(n_envs=n_envs))
        return True

    assert everything(eager(all_four()).learn(16, move)).isfinite().all()


def test_a_loss_that_is_not_finite_does_not_reach_the_signals():
    model = eager([Extrinsic(), RND(network_settings=TINY)])
    next(model.signals.networks["rnd"].target.parameters()).fill_(1e30)
    before = copy.deepcopy(model.signals.networks.state_dict())
    with pytest.raises(BadLossError, match="reward signals' loss"), np.errstate(invalid="ignore"):
        model.learn(16)
    torch.testing.assert_close(model.signals.networks.state_dict(), before)


def test_what_would_have_no_effect_is_pointed_out():
    class Own(PPO):
        def collect_rollouts(self, *arguments, **keywords):
            return True

    with pytest.raises(TypeError, match="cannot have reward_signals"):
        eager([Extrinsic()], algorithm=Own).learn(16)
    with pytest.warns(UserWarning, match=r"gamma=0\.5 has no effect"):
        eager([Extrinsic(gamma=0.9)], gamma=0.5).learn(16)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"curiousity": {}}, "Did you mean curiosity"),
        ({"rnd": {"strenght": 1}}, "Did you mean strength"),
        ({"rnd": {"gamma": 1.5}}, "gamma of the reward signal rnd must be a number from 0 to 1"),
        ({"rnd": {"network_settings": {"memory": {}}}}, "cannot have 'memory'"),
        ({"gail": {}}, "needs a demo_path"),
        ({"gail": {"demo_path": "a", "use_vail": "no"}}, "True or False"),
        ({"extrinsic": 1.0}, "must be a dict"),
        ([RND(), RND()], "rnd more than once"),
        ([], "empty"),
        ("curiosity", "must be a dict such as"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_signals(given)
