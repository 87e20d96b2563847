"""An environment that returns something unusable stops training, is named, and leaves nothing behind."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from stable_baselines3.common import vec_env as peer

import canter
from canter import A2C, ARS, DQN, PPO, SAC, TD3, TRPO, BadStepError, HerReplayBuffer, MaskablePPO, RecurrentPPO
from canter.ars.async_eval import AsyncEval
from canter.common.callbacks import BaseCallback
from canter.common.envs import BitFlippingEnv
from canter.common.monitor import Monitor
from canter.common.noise import NormalActionNoise
from canter.common.torch_layers import FlattenExtractor
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from canter.envs.faults import is_finite
from canter.training.sealed_run import SealedRun
from tests.off_policy import small as off_policy
from tests.training import twins
from tests.training.twins import CHOICE, PUSH, VECTOR, Drift, reloaded, weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the same numbers

ON_POLICY = (PPO, A2C, MaskablePPO, RecurrentPPO, TRPO)
ALGORITHMS = (*ON_POLICY, ARS, *off_policy.ALGORITHMS, canter.Rainbow)
NESTED = spaces.Dict(arm=spaces.Tuple((spaces.Discrete(4), VECTOR)), speed=VECTOR)
NAN, INF = np.float32([0, np.nan, 0]), np.float32([0, 0, -np.inf])


class Faulty(Drift):
    """On its step number `at`, returns the `values` given. With `first`, the episode ends and that one follows."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE, at=None, **values):
        super().__init__(observation_space, action_space)
        self.at, self.values = at, values

    def reset(self, **options):
        obs, info = super().reset(**options)
        return self.values.get("first", obs) if len(self.actions) == self.at else obs, info

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if len(self.actions) != self.at:
            return obs, reward, *rest
        self.left, ends = 3, "last" in self.values or "first" in self.values
        return self.values.get("obs", self.values.get("last", obs)), self.values.get("reward", reward), False, ends, {}

    def action_masks(self):
        return [True, False, True]


def three(space=VECTOR, actions=CHOICE, vectorize=DummyVecEnv, wrap=lambda env: env, at=7, **values):
    """Environments of which the middle one goes wrong, by default at step 21."""
    return vectorize([lambda at=each: wrap(Faulty(space, actions, at, **values)) for each in (None, at, None)])


def actions_of(algorithm):
    return CHOICE if algorithm in ON_POLICY else off_policy.action_space_for(algorithm)


def make(algorithm, env, backend="eager", **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    if algorithm is ARS:
        return ARS(policy, env, n_delta=4, n_eval_episodes=3, zero_policy=False, seed=0, backend=backend)
    if algorithm is RecurrentPPO:
        policy, options = "MlpLstmPolicy", options | {"policy_kwargs": {"lstm_hidden_size": 4}}
    if algorithm in ON_POLICY:
        options |= {"batch_size": 8} if algorithm is TRPO else {}
        return twins.small(algorithm, env, policy, backend=backend, **options)
    return off_policy.small(algorithm, env, policy, backend=backend, **{"learning_starts": 15} | options)


def failure(model, callback=None):
    with pytest.raises(BadStepError) as caught:
        model.learn(60, callback)
    return caught.value


def assert_trains_on(model):
    before = weights(model)
    model.learn(12, reset_num_timesteps=False)
    assert np.isfinite(weights(model)).all() and not np.array_equal(weights(model), before)


@pytest.mark.parametrize(
    ("algorithm", "backend"), [*((each, "eager") for each in ALGORITHMS), (PPO, "replay"), (DQN, "replay")]
)
def test_every_algorithm_stops_at_a_nan_reward_and_then_trains_on(algorithm, backend):
    model, sound = (make(algorithm, three(VECTOR, actions_of(algorithm), reward=r), backend) for r in (np.nan, 0.0))
    model.set_random_seed(0)
    error = failure(model)
    assert str(error).startswith("env 1 returned a NaN reward at step 21. The weights are untouched; check the env")
    assert (error.env, error.step, error.key) == (1, 21, ())
    sound.set_random_seed(0)
    sound.learn(60, lambda *_: sound.num_timesteps < 21)
    assert np.array_equal(weights(model), weights(sound))
    if hasattr(model, "replay_buffer"):
        assert model.replay_buffer.pos == 6 and np.isfinite(model.replay_buffer.rewards).all()
    assert_trains_on(model)
    if hasattr(model, "replay_buffer"):  # no return runs from the abandoned episodes into the new ones
        assert (model.replay_buffer.timeouts[5] + model.replay_buffer.dones[5]).all()


@pytest.mark.parametrize("algorithm", [A2C, DQN])
@pytest.mark.parametrize(
    ("space", "values", "message"),
    [
        (VECTOR, dict(obs=NAN), r"a NaN observation at step 21: obs\[1\] is nan"),
        (VECTOR, dict(obs=INF), r"an infinite observation at step 21: obs\[2\] is -inf"),
        (VECTOR, dict(obs=np.array([1e39, 0, 0])), r"an infinite observation at step 21: obs\[0\].*float32"),
        (VECTOR, dict(last=NAN), r"a NaN observation at step 21: info\['terminal_observation'\]\[1\]"),
        (VECTOR, dict(first=NAN), r"a NaN observation at step 21: obs\[1\]"),
        (VECTOR, dict(first=NAN, at=0), r"a NaN observation from reset\(\) at step 0: obs\[1\]"),
        (VECTOR, dict(obs=np.zeros(1)), r"observation at step 21: its shape is \(1,\).*\(3,\)"),
        (VECTOR, dict(first=np.zeros(2), at=0), r"observation from reset\(\) at step 0: its shape is \(2,\)"),
        (VECTOR, dict(reward=-1e39), "an infinite reward at step 21"),
        (VECTOR, dict(reward=None), "an unusable reward at step 21: it is None"),
        (VECTOR, dict(reward=None, wrap=Monitor), "an unusable reward at step 21: it is None"),
        (VECTOR, dict(reward=np.zeros(2)), r"an unusable reward at step 21: it has shape \(2,\)"),
        (VECTOR, dict(reward=np.zeros(2), wrap=Monitor), r"an unusable reward at step 21: it has shape \(2,\)"),
        (spaces.Box(-1, 1, (3,), np.float64), dict(obs=np.array([0, 4e38, 0])), r"overflowing.*obs\[1\] is 4e\+38"),
        (spaces.Box(-1, 1, (500,)), dict(obs=np.float32([0] * 499 + [np.inf])), r"obs\[499\] is inf"),
        (spaces.Box(0, 9, (3,), np.uint8), dict(obs=NAN), r"a NaN observation at step 21: obs\[1\]"),
        (spaces.Box(0, 9, (3,), np.int64), dict(last=INF), "an infinite observation at step 21"),
        (spaces.Discrete(4), dict(obs=float("nan")), "a NaN observation at step 21"),
        (NESTED, dict(obs=dict(arm=(0, NAN), speed=np.zeros(3))), r"at step 21: obs\['arm'\]\[1\]\[1\] is nan"),
        (NESTED, dict(obs=dict(arm=(np.nan, np.zeros(3)), speed=np.zeros(3))), r"21: obs\['arm'\]\[0\] is nan"),
        (NESTED, dict(last=dict(arm=(0, np.zeros(3)), speed=INF)), r"observation'\]\['speed'\]\[2\] is -inf"),
        (NESTED, dict(obs=dict(arm=(0, np.zeros(3)))), r"without obs\['speed'\].* at step 21"),
    ],
)
def test_each_kind_of_fault_is_named_with_its_env_step_and_key(algorithm, space, values, message):
    model = make(algorithm, three(space, **values), **{"learning_starts": 99} if algorithm is DQN else {})
    before = weights(model)
    with pytest.raises(BadStepError, match=f"^env 1 .*{message}"):
        model.learn(60)
    assert np.array_equal(weights(model), before)


@given(st.sampled_from(["<f2", "<f4", ">f4", "<f8"]).flatmap(lambda kind: arrays(kind, st.sampled_from([0, 3, 1100]))))
def test_the_quick_test_agrees_with_a_cast_to_float32(array):
    assert is_finite(array) == np.isfinite(array.astype(np.float32)).all()
    for edge in (1.7e38, -3.4e38, 3.5e38, -1e300, np.inf, np.nan, -np.nan):
        longer = np.append(array, np.array(edge, array.dtype))[::-1]
        assert is_finite(longer) == np.isfinite(longer.astype(np.float32)).all()


class Meddling(VecEnvWrapper):
    """A vector environment of somebody else's, which replaces one of the results of its seventh step."""

    def __init__(self, venv, place, value):
        super().__init__(venv)
        self.place, self.value, self.calls = place, value, 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        result, self.calls = list(self.venv.step_wait()), self.calls + 1
        if self.calls == 7:
            result[self.place] = self.value
        return tuple(result)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["bare", "normalised"])
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, np.zeros((3, 1), np.float32), r"observation of the wrong shape at step 21: it is \(3, 1\).*\(3, 3\)"),
        (0, np.zeros((1, 3), np.float32), "observation of the wrong shape at step 21"),
        (1, np.zeros((3, 1), np.float32), r"reward of the wrong shape at step 21: it is \(3, 1\).*\(3,\)"),
        (1, 1.0, "reward of the wrong shape at step 21"),
        (1, [0.0, 0.0, None], "^env 2 returned an unusable reward at step 21: it holds None"),
        (1, np.array([0, 1e300, 0]), "^env 1 returned an overflowing reward at step 21"),
        (2, np.zeros(1, bool), "done flag of the wrong shape at step 21"),
    ],
)
def test_nothing_that_another_vec_env_returns_is_broadcast(wrap, place, value, message):
    model = make(A2C, wrap(Meddling(three(at=None), place, value)))
    with pytest.raises(BadStepError, match=message):
        model.learn(60)
    assert_trains_on(model)


@pytest.mark.parametrize(
    "vectorize",
    [
        peer.DummyVecEnv,
        lambda makers: peer.VecNormalize(peer.DummyVecEnv(makers)),
        lambda makers: VecFrameStack(DummyVecEnv(makers), 2),
        lambda makers: SubprocVecEnv(makers, "fork"),
        lambda makers: gym.vector.AsyncVectorEnv(makers, context="fork"),
    ],
    ids=["peer", "peer's VecNormalize", "stack", "workers", "Gymnasium"],
)
def test_any_vec_env_is_checked(vectorize):
    model = twins.small(A2C, three(vectorize=vectorize, obs=INF), backend="eager")
    try:
        error = failure(model)
        assert (error.env, error.step, error.problem) == (1, 21, "an infinite observation")
        assert_trains_on(model)
    finally:
        model.env.close()


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.float32([[0] * 3, NAN, [0] * 3]), "^env 1 returned a NaN"), (np.zeros((3, 1)), "wrong shape")],
)
def test_a_frame_stack_hides_nothing_by_casting(value, message):
    env = VecFrameStack(Meddling(three(spaces.Box(0, 9, (3,), np.uint8), at=None), 0, value), 2)
    with pytest.raises(BadStepError, match=f"{message}.* at step 21"):
        make(A2C, env).learn(60)


def test_an_error_from_a_worker_gets_its_step():
    model = make(A2C, three(vectorize=lambda makers: SubprocVecEnv(makers, "fork"), wrap=Monitor, reward=None))
    try:
        error = failure(model)
        assert str(pickle.loads(pickle.dumps(error))) == str(error) and (error.env, error.step) == (1, 21)
    finally:
        model.env.close()


def test_the_workers_of_ars_check_too():
    model = make(ARS, three(actions=PUSH, at=None))
    with pytest.raises(BadStepError, match="env 1 returned a NaN reward in an AsyncEval worker, after step 0"):
        model.learn(9, async_eval=AsyncEval([lambda: three(actions=PUSH, reward=np.nan)], model.policy, "fork"))


@pytest.mark.parametrize("algorithm", [PPO, SAC, ARS])
@pytest.mark.parametrize("values", [dict(obs=NAN), dict(obs=INF), dict(last=INF), dict(reward=np.inf)], ids=str)
def test_vec_normalize_neither_hides_a_fault_nor_suffers_from_it(algorithm, values):
    env = VecNormalize(three(VECTOR, actions_of(algorithm), **values))
    model = make(algorithm, env)
    error = failure(model)
    assert (error.env, error.step) == (1, 21)
    assert np.abs(env.obs_rms.mean).max() < 0.5 and (env.obs_rms.var < 1).all() and 0.1 < env.ret_rms.var < 9
    assert_trains_on(model)


def test_a_saved_model_and_buffer_train_on(tmp_path):
    model = make(SAC, three(VECTOR, PUSH, obs=NAN))
    failure(model)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = reloaded(model, env=three(VECTOR, PUSH, at=None), force_reset=False, backend="eager")
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_trains_on(loaded)


def test_a_sealed_run_stops_too(monkeypatch):
    model, iterate, starts = off_policy.small(DQN, "CartPole-v1"), SealedRun.iterate, []

    def in_strange_gravity(run, gradient_steps):
        starts.append(model.num_timesteps)
        model.env.envs[0].unwrapped.gravity = np.nan
        iterate(run, gradient_steps)

    monkeypatch.setattr(SealedRun, "iterate", in_strange_gravity)
    assert failure(model).step == starts[0] + 1 == model.replay_buffer.pos + 1
    assert np.isfinite(model.replay_buffer.next_observations).all() and model._last_obs is None


class Editing(BaseCallback):
    def __init__(self, name, value):
        super().__init__()
        self.name, self.value = name, value

    def _on_step(self):
        if self.num_timesteps == 21:
            (self.model._last_obs if self.name == "_last_obs" else self.locals[self.name])[1] = self.value
        return True


@pytest.mark.parametrize(
    ("algorithm", "name"), [(PPO, "rewards"), (PPO, "new_obs"), (TD3, "buffer_actions"), (TD3, "_last_obs")]
)
def test_a_callback_is_blamed_for_its_own_edit(algorithm, name):
    model = make(algorithm, three(VECTOR, actions_of(algorithm), at=None))
    error = failure(model, Editing(name, np.nan))
    assert str(error).startswith("a callback left env 1 with a NaN") and error.step == 21
    assert_trains_on(model)


def test_a_callback_may_mend_a_step_and_is_not_blamed_for_stumbling_over_one():
    make(PPO, three(reward=np.nan)).learn(24, Editing("rewards", 0))
    error = failure(make(PPO, three(reward=np.nan)), lambda variables, _: int(variables["rewards"].sum()) < 9)
    assert str(error).startswith("env 1 returned a NaN reward")


def test_a_nan_action_is_the_policys_and_never_reaches_the_environment():
    model = make(
        TD3, three(VECTOR, PUSH, at=None), action_noise=NormalActionNoise(np.zeros(2), np.float32([1, np.nan]))
    )
    assert str(failure(model)).startswith("the policy gave env 0 a NaN action at step 3: action[1] is nan")
    assert model.env.get_attr("actions") == [[], [], []]


@pytest.mark.parametrize("backend", twins.BACKENDS)
def test_weights_that_are_not_finite_are_reported_as_such(backend):
    model = make(PPO, three(at=None), backend).learn(24)
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(BadStepError, match=r"^the policy .* not finite at step 27.*weights that have diverged"):
        model.learn(24, reset_num_timesteps=False)


def test_a_relabelled_reward_is_checked_before_it_is_clipped():
    class Strict(BitFlippingEnv):
        def compute_reward(self, achieved, desired, info):
            rewards = super().compute_reward(achieved, desired, info)
            return rewards if isinstance(info, dict | None) else rewards - np.inf

    env = VecNormalize(DummyVecEnv([lambda: Strict(3, continuous=True, max_steps=3)]), norm_obs=False)
    model = make(SAC, env, replay_buffer_class=HerReplayBuffer)
    before = weights(model)
    assert str(failure(model)).startswith("compute_reward, for a transition of env 0, returned a reward that is not")
    assert np.array_equal(weights(model), before) and model._n_updates == 0


class Bounding(FlattenExtractor):
    def forward(self, observations):
        return torch.nan_to_num(observations, 0, 1, -1)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_checks_can_be_turned_off_and_stay_so_in_a_file(algorithm):
    model = make(algorithm, three(obs=INF), policy_kwargs={"features_extractor_class": Bounding})
    model.check_finite = False
    assert np.isfinite(weights(model.learn(30))).all()
    assert reloaded(model).check_finite is False and reloaded(model, check_finite=True).check_finite is True
