"""`pretrain` and `BehavioralCloning`. Most cases run eagerly, to save compiling, unless CANTER_BACKEND is set."""

import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from benchmarks import cloning as benchmark
from canter import A2C, ARS, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, CrossQ, MaskablePPO, Rainbow, RecurrentPPO
from canter.common.callbacks import BaseCallback, BehavioralCloning
from canter.common.logger import configure
from canter.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from canter.demonstrations import Demonstrations, Episode
from canter.envs.structure import leaf_at, leaves, map_space
from canter.sac.mlagents import MLAgentsSACPolicy
from canter.training.resume import ResumeError

BACKEND = os.environ.get("CANTER_BACKEND") or "eager"
VECTOR = spaces.Box(-100, 100, (2,), np.float32)
BOX = spaces.Box(np.float32([2, -1]), np.float32([6, 0]))
CHOICE = spaces.Discrete(3, start=5)
HYBRID = spaces.Tuple([BOX, spaces.MultiDiscrete([2, 3])])
IMAGE = spaces.Box(0, 255, (4, 4, 1), np.uint8)


def extreme(space, is_high):
    """The lowest or the highest value of each part: a batch, if `is_high` is one."""

    def of(leaf):
        if isinstance(leaf, spaces.Box):
            ends = (np.float32([-1, -1]), np.float32([1, 1])) if leaf == VECTOR else (leaf.low, leaf.high)
        elif isinstance(leaf, spaces.MultiBinary):
            ends = np.zeros(leaf.shape), np.ones(leaf.shape)
        else:
            ends = leaf.start, leaf.start + getattr(leaf, "nvec", getattr(leaf, "n", None)) - 1
        return np.array(ends, leaf.dtype)[np.asarray(is_high, int)]

    return map_space(of, space)


class Coin(gym.Env):
    """Shows one of two observations, and pays nothing."""

    def __init__(self, action_space, observation_space=VECTOR):
        self.action_space, self.observation_space = action_space, observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return extreme(self.observation_space, self.np_random.integers(2)), {}

    def step(self, action):
        self.left -= 1
        return extreme(self.observation_space, self.np_random.integers(2)), 0.0, not self.left, False, {}

    def action_masks(self):
        return np.ones(3, bool)


def copying(action_space, observation_space=VECTOR, episodes=8, length=8, contrary=()):
    """An expert who answers the low observation with the lowest action, and the high with the highest."""
    made = []
    for number, coins in enumerate(np.random.default_rng(0).integers(2, size=(episodes, length + 1))):
        actions = extreme(action_space, coins[:-1] ^ (number in contrary))
        made.append(Episode(extreme(observation_space, coins), actions, np.zeros(length), True))
    return Demonstrations(observation_space, action_space, made)


def assert_copies(model, observation_space=VECTOR, scale=lambda obs: obs):
    actions = model.predict(scale(extreme(observation_space, [0, 1])), deterministic=True)[0]
    for path, leaf in leaves(model.action_space):
        slack = 0.1 * (leaf.high - leaf.low) if isinstance(leaf, spaces.Box) else 0
        assert (abs(leaf_at(actions, path) - extreme(leaf, [0, 1])) <= slack).all(), actions


def make(cls, env, policy="MlpPolicy", backend=BACKEND, seed=0, policy_kwargs=None, **options):
    small = {"hidden_units": 16} if policy is MLAgentsSACPolicy or "networks" in options else {"net_arch": [16]}
    small = {} if policy == "LinearPolicy" else small
    if hasattr(cls, "load_replay_buffer"):
        options = {"buffer_size": 200, "learning_starts": 8, "batch_size": 8} | options
    elif cls is not ARS:
        options = {"n_steps": 16} | ({} if cls is A2C else {"batch_size": 16}) | options
    return cls(policy, env, seed=seed, backend=backend, policy_kwargs=small | (policy_kwargs or {}), **options)


def weights(model):
    return torch.cat([tensor.flatten().float() for tensor in model.policy.state_dict().values()])


def case(name, cls, action_space, observation_space=VECTOR, **options):
    return pytest.param(cls, action_space, observation_space, options, id=name)


NESTED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([VECTOR, spaces.MultiBinary(2)]))
POLICIES = [
    case("ppo", PPO, BOX),
    case("a2c", A2C, CHOICE),
    case("trpo", TRPO, spaces.MultiBinary(2)),
    case("masked", MaskablePPO, CHOICE),
    case("nested", PPO, spaces.Dict(x=HYBRID, y=CHOICE), NESTED, policy="MultiInputPolicy"),
    case("image", PPO, CHOICE, IMAGE),
    case("scaled", PPO, BOX, policy_kwargs={"scale_actions": True}),
    case("given", PPO, BOX, policy_kwargs={"dist_fn": lambda pair: torch.distributions.Laplace(*pair)}),
    case("gsde", PPO, BOX, use_sde=True, policy_kwargs={"squash_output": True}),
    case("mlagents", PPO, HYBRID, networks="mlagents"),
    case("sac", SAC, BOX),
    case("sac-gsde", SAC, BOX, use_sde=True),
    case("sac-discrete", SAC, CHOICE),
    case("sac-hybrid", SAC, HYBRID),
    case("sac-mlagents", SAC, HYBRID, policy=MLAgentsSACPolicy, policy_kwargs={"normalize": True}),
    case("tqc", TQC, BOX),
    case("crossq", CrossQ, BOX, policy_kwargs={"batch_norm_momentum": 0.2}),
    case("td3", TD3, BOX),
    case("ddpg", DDPG, BOX),
    case("td3bc", canter.TD3BC, BOX),
    case("dqn", DQN, CHOICE),
    case("qrdqn", QRDQN, CHOICE, policy_kwargs={"n_quantiles": 4}),
    case("rainbow", Rainbow, CHOICE, policy_kwargs={"n_atoms": 5}),
    case("ars", ARS, BOX, learning_rate=1e-3),
    case("ars-linear", ARS, CHOICE, policy="LinearPolicy", learning_rate=1e-3),
]


@pytest.mark.parametrize(("cls", "action_space", "observation_space", "options"), POLICIES)
def test_every_policy_copies_actions_at_the_bounds_and_keeps_them(cls, action_space, observation_space, options):
    model = make(cls, Coin(action_space, observation_space), **options)
    history = model.pretrain(copying(action_space, observation_space), 40, 0.05, val_interval=20, batch_size=56)
    assert history.loss[-1] < history.loss[0] / 2
    assert history.validation_epochs == [20, 40]
    assert_copies(model, observation_space)
    state = model.policy.state_dict()
    for name in [name for name in state if "_target." in name]:
        assert torch.equal(state[name], state[name.replace("_target.", ".")]), name
    assert all(parameter.grad is None for parameter in model.policy.parameters())
    assert_copies(model.learn(12), observation_space)


def test_the_loss_is_the_documented_one():
    model, data = make(PPO, Coin(HYBRID)), copying(HYBRID, episodes=1, length=5)
    with torch.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias.copy_(torch.tensor([2, 0, 0, 0, 0, 0, 0]))
    high = data.episodes[0].actions[0][:, 0] == 6
    # The errors are (4, 0) or (0, 1), each deviation is 1, and the least ones are 0.05 and 0.025.
    continuous = np.where(high, 16 + 3**2 + 0.975**2, 0.95**2 + 1) / 2
    expected = continuous.mean() + (np.log(2) + np.log(3)) / 2
    assert model.pretrain(data, 1).loss == pytest.approx([expected])


def recalling(lengths):
    """The first observation has a sign, and every action is to repeat it."""
    episodes = []
    for number, length in enumerate(lengths):
        observations = np.zeros((length + 1, 2))
        observations[0] = 1 if number % 2 else -1
        episodes.append(Episode(observations, extreme(CHOICE, [number % 2] * length), np.zeros(length), True))
    return Demonstrations(VECTOR, CHOICE, episodes)


@pytest.mark.parametrize(
    ("cls", "policy", "sizes"),
    [(RecurrentPPO, "MlpLstmPolicy", {"lstm_hidden_size": 8}), (SAC, MLAgentsSACPolicy, {"memory_size": 16})],
)
def test_a_policy_with_memory_learns_from_sequences(cls, policy, sizes):
    options = {"replay_buffer_kwargs": {"sequence_length": 4}} if cls is SAC else {}
    model = make(cls, Coin(CHOICE), policy, policy_kwargs=sizes, **options)
    model.pretrain(recalling([4, 4, 2, 3]), 25, 0.05, batch_size=16, validation_split=0)
    state, obs = None, extreme(VECTOR, [0, 1])
    for _ in range(4):
        actions, state = model.predict(obs, state, deterministic=True)
        obs = np.zeros_like(obs)
        assert actions.tolist() == [5, 7]


def test_padding_counts_for_nothing():
    data = recalling([5, 1, 3])
    model = make(
        RecurrentPPO, Coin(CHOICE), "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 8, "ortho_init": False}
    )
    expected = []
    for episode in data.episodes:
        for step, (obs, action) in enumerate(zip(episode.observations, episode.actions)):
            state = None if step % 4 == 0 else state  # noqa: F821
            expected.append(-model.action_probability(obs, action, logp=True, state=state))
            state = model.predict(obs, state)[1]
    history = model.pretrain(data, 1, 1e-12, batch_size=12, sequence_length=4, validation_split=0)
    assert history.loss == pytest.approx([np.mean(expected)], rel=1e-5)


def test_replay_agrees_with_eager_and_records_once_for_any_size():
    models = [make(PPO, Coin(HYBRID), backend=backend) for backend in ("eager", "replay")]
    for episodes in (3, 7):
        eager, replayed = (model.pretrain(copying(HYBRID, episodes=episodes), 2, batch_size=5) for model in models)
        assert replayed.loss + replayed.validation_loss == pytest.approx(eager.loss + eager.validation_loss, rel=1e-4)
    torch.testing.assert_close(*map(weights, models), atol=1e-5, rtol=1e-4)
    pieces = models[1].backend_report().pieces
    assert {name: (each.backend, each.recordings) for name, each in pieces.items()} == {
        "pretrain": ("replay", 1),
        "pretrain validation": ("replay", 1),
    }


def test_whole_episodes_are_held_out_and_the_best_epoch_is_kept(tmp_path):
    held = make(PPO, Coin(CHOICE)).pretrain(copying(CHOICE), 1, validation_split=0.25).validation_episodes
    data, model, first = copying(CHOICE, contrary=held), make(PPO, Coin(CHOICE)), make(PPO, Coin(CHOICE))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    history = model.pretrain(data, 6, 0.1, validation_split=0.25, keep_best=True)
    assert len(held) == 2
    assert history.loss[-1] < 0.1 < 2 < history.validation_loss[-1]
    first.pretrain(data, history.best_epoch, 0.1, validation_split=0.25)
    assert history.best_epoch == 1
    assert torch.equal(weights(model), weights(first))
    model.logger.close()
    logged = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True)
    assert logged["pretrainvalidation_loss"] == pytest.approx(history.validation_loss)


def test_masks_count_only_for_a_model_that_uses_them():
    masks = np.tile([True, False, True], (9, 1))
    data = Demonstrations(VECTOR, CHOICE, [copying(CHOICE).episodes[0]._replace(action_masks=masks)])
    losses = [make(cls, Coin(CHOICE)).pretrain(data, 1).loss[0] for cls in (MaskablePPO, PPO)]
    assert losses == pytest.approx(np.log([2, 3]), abs=0.02)
    wrong = Demonstrations(VECTOR, CHOICE, [data.episodes[0]._replace(action_masks=~masks)])
    with pytest.warns(UserWarning, match="8 actions are forbidden"):
        assert make(MaskablePPO, Coin(CHOICE)).pretrain(wrong, 1).loss == pytest.approx([np.log(2)], abs=0.02)


def test_normalisers_take_the_statistics_of_the_demonstrations(tmp_path):
    plain = copying(CHOICE).episodes
    data = Demonstrations(VECTOR, CHOICE, [each._replace(observations=each.observations / 100 + 50) for each in plain])
    mean = data.transitions().observations.mean(0, np.float64)
    env = VecNormalize(DummyVecEnv([lambda: Coin(CHOICE)]), norm_init_count=1e-12)
    model = make(PPO, env)
    model.pretrain(data, 20, 0.05, validation_split=0)
    assert env.obs_rms.mean == pytest.approx(mean)
    model.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model", backend=BACKEND)
    assert loaded.pretrain(data, 1).loss[0] < 0.05
    assert_copies(loaded, scale=lambda obs: loaded.normalization.normalize_obs(obs / 100 + 50))

    model = make(PPO, Coin(CHOICE), networks="mlagents")
    model.pretrain(data, 1, validation_split=0)
    assert model.policy.pi_features_extractor.sensors[0][1].mean.numpy() == pytest.approx(mean * 64 / 65)

    stacked = VecFrameStack(VecNormalize(DummyVecEnv([lambda: Coin(CHOICE)])), 2)
    with pytest.raises(ValueError, match="outer wrapper"):
        make(PPO, stacked).pretrain(copying(CHOICE, stacked.observation_space))


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (copying(BOX), {}, "action"),
        (copying(CHOICE), {"n_epochs": 0}, "n_epochs"),
        (copying(CHOICE), {"learning_rate": -1}, "learning_rate"),
        (copying(CHOICE), {"validation_split": 1}, "below 1"),
        (copying(CHOICE), {"sequence_length": 4}, "with memory"),
        (copying(CHOICE, episodes=1), {"validation_split": 0.5}, "only one"),
        (copying(CHOICE), {"validation_split": 0, "keep_best": True}, "keep_best needs"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(data, options, words):
    model = make(ARS, Coin(CHOICE))
    with pytest.raises(ValueError, match=words):
        model.pretrain(data, **options)
    assert not weights(model).any()


def test_a_loss_that_is_not_finite_does_not_reach_the_weights():
    model, episode = make(TD3, Coin(BOX)), copying(BOX).episodes[0]
    with torch.no_grad():
        model.policy.actor.mu[0].weight.fill_(torch.inf)
    before = model.policy.actor.mu[2].weight.clone()
    with pytest.raises(canter.BadLossError, match="cloning loss"):
        model.pretrain(Demonstrations(VECTOR, BOX, [episode]))
    assert torch.equal(model.policy.actor.mu[2].weight, before)


@pytest.mark.parametrize(("cls", "space"), [(A2C, CHOICE), (DQN, CHOICE), (TD3, BOX)])
def test_the_callback_teaches_any_algorithm(cls, space):
    model = make(cls, Coin(space), learning_rate=1e-4)
    assert_copies(model.learn(32, BehavioralCloning(copying(space), 500, steps=0, n_epochs=15, every=16)))


def test_the_callback_fades_and_then_leaves_training_alone():
    class Rates(BaseCallback):
        def _on_rollout_start(self):
            rates.append(self.logger.name_to_value.get("train/cloning_rate"))

        def _on_step(self):
            return True

    rates, data = [], copying(CHOICE)
    make(A2C, Coin(CHOICE), learning_rate=0.01).learn(64, [BehavioralCloning(data, 2), Rates()])
    assert rates[1:] == pytest.approx([0.015, 0.01, 0.005])
    faded = make(A2C, Coin(CHOICE)).learn(32, BehavioralCloning(data, steps=16))
    assert torch.equal(weights(faded), weights(make(A2C, Coin(CHOICE)).learn(32)))


class Crash(BaseCallback):
    _not_state = ("_at",)

    def __init__(self, step):
        super().__init__()
        self._at = step

    def _on_step(self):
        if self.num_timesteps == self._at:
            raise KeyError("crash")
        return True


@pytest.mark.parametrize("cls", [A2C, DQN])
def test_a_run_with_the_callback_resumes_exactly(cls, tmp_path):
    def run(folder, crash=None, data=copying(CHOICE)):  # noqa: B008
        callbacks = [BehavioralCloning(data, 10, samples_per_update=20, batch_size=8, every=16), Crash(crash)]
        return make(cls, Coin(CHOICE)).learn(64, callbacks, checkpoint_dir=tmp_path / folder, checkpoint_every=32)

    with pytest.raises(KeyError):
        run("broken", crash=40)
    with pytest.raises(ResumeError, match="other demonstrations"):
        run("broken", data=copying(CHOICE, episodes=3))
    assert torch.equal(weights(run("broken")), weights(run("whole")))


def test_cloning_solves_cartpole_from_ten_episodes():
    assert benchmark.cloned_return(0, evaluations=5) >= benchmark.GOAL
