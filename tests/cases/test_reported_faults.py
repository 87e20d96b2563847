"""Faults that users of reinforcement-learning libraries have reported in public.

Each test is one example of a kind of fault: fix the kind, for every algorithm
and wrapper it touches. Where the input is ambiguous or invalid, a test also
accepts an error (or, where it says so, a warning) that names the cause.
"""

import csv
import re
import warnings

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter import DQN, PPO, SAC, HerReplayBuffer, MaskablePPO
from canter.common.callbacks import EvalCallback, StopTrainingOnMaxEpisodes
from canter.common.logger import configure
from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, VecNormalize

ON_POLICY = dict(n_steps=32, batch_size=32, n_epochs=1, seed=0, device="cpu")
OFF_POLICY = dict(buffer_size=500, batch_size=8, train_freq=1, seed=0, device="cpu")
NEVER = 10**6  # as learning_starts: collect transitions, never train


class Clock(gym.Env):
    """Observes (episode number, step number) and keeps the actions it is given."""

    def __init__(self, action_space=None, length=8):
        self.observation_space = spaces.Box(-1e3, 1e3, (2,), np.float32)
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.length = length
        self.episode = self.t = 0
        self.actions = []

    def observe(self):
        return np.array([self.episode, self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.actions.append(np.array(action))
        self.t += 1
        return self.observe(), 1.0, False, self.t >= self.length, {}


def as_array(values):
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def refuses(call, cause):
    """Run `call`; True if it raised an error that names `cause`. Other errors pass through."""
    try:
        call()
    except Exception as error:
        if re.search(cause, str(error), re.IGNORECASE):
            return True
        raise
    return False


def refuses_or_warns(call, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        refused = refuses(call, cause)
    return refused or any(re.search(cause, str(w.message), re.IGNORECASE) for w in caught)


# Spaces


def test_discrete_actions_honour_the_start_of_their_space():
    """Spaces that do not count from zero."""
    for algorithm, settings in [(PPO, ON_POLICY), (DQN, dict(OFF_POLICY, learning_starts=48))]:
        env = Clock(spaces.Discrete(3, start=-1))
        model = algorithm("MlpPolicy", env, **settings).learn(96)
        assert {int(action) for action in env.actions} == {-1, 0, 1}
        action, _ = model.predict(env.observe(), deterministic=True)
        assert int(action) in (-1, 0, 1)


def test_multidiscrete_actions_may_form_a_grid():
    """Spaces with more than one axis."""
    env = Clock(spaces.MultiDiscrete([[2, 3], [4, 2], [3, 5]]))
    model = PPO("MlpPolicy", env, **ON_POLICY).learn(128)
    action, _ = model.predict(env.observe())
    assert all(env.action_space.contains(a) for a in [*env.actions, action])
    np.testing.assert_array_equal(np.max(env.actions, axis=0), env.action_space.nvec - 1)


def test_tuple_observations_can_be_learned_from():
    """Observations built from Gymnasium's container spaces."""

    class NameTheCard(gym.Env):
        observation_space = spaces.Tuple((spaces.Discrete(2), spaces.Discrete(3)))
        action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.hand = (int(self.np_random.integers(2)), int(self.np_random.integers(3)))
            return self.hand, {}

        def step(self, action):
            return self.hand, float(action == self.hand[1]), True, False, {}

    settings = dict(ON_POLICY, n_steps=128, n_epochs=4, learning_rate=3e-3)
    try:
        model = PPO("MlpPolicy", NameTheCard(), **settings)
    except Exception:  # either policy name may be the one that takes a Tuple
        model = PPO("MultiInputPolicy", NameTheCard(), **settings)
    model.learn(1536)
    assert [int(model.predict((1, card), deterministic=True)[0]) for card in range(3)] == [0, 1, 2]


def test_enormous_action_bounds_never_give_non_finite_actions():
    """Action bounds that break the rescaling to and from [-1, 1]."""
    largest = np.finfo(np.float32).max
    env = Clock(spaces.Box(-largest, largest, (2,), np.float32))

    def train():
        SAC("MlpPolicy", env, learning_starts=16, **OFF_POLICY).learn(24)

    if not refuses(train, "bound|action.space"):
        assert len(env.actions) >= 24
    assert np.isfinite(env.actions).all()


# What environments hand back


def test_terminal_observation_survives_an_env_that_reuses_its_array():
    """Environments that return the same object every step and change it in place."""

    class InPlace(Clock):
        def __init__(self):
            super().__init__(length=3)
            self.state = np.zeros(2, np.float32)

        def observe(self):
            self.state[:] = self.episode, self.t
            return self.state

    envs = DummyVecEnv([InPlace])
    episode = envs.reset()[0, 0]
    for _ in range(3):
        observations, _, dones, infos = envs.step(np.array([0]))
    assert dones[0]
    np.testing.assert_array_equal(observations[0], [episode + 1, 0])
    np.testing.assert_array_equal(infos[0]["terminal_observation"], [episode, 3])


def test_four_value_step_works_or_is_explained():
    """Environments whose return values stray from the Gymnasium contract."""

    class HalfMigrated(Clock):
        def step(self, action):
            observation, reward, _, done, info = super().step(action)
            return observation, reward, done, info

    env = HalfMigrated()
    if not refuses(lambda: PPO("MlpPolicy", env, **ON_POLICY).learn(32), "truncated|gym|step"):
        assert env.episode >= 4


# Files, resumed runs and seeds


def test_model_saved_under_a_name_with_a_dot_loads_with_or_without_zip(tmp_path):
    """Ordinary file names that confuse saving and loading."""
    name = str(tmp_path / "ppo_lr_0.001")
    PPO("MlpPolicy", Clock(), gamma=0.875, **ON_POLICY).save(name)
    assert PPO.load(name).gamma == 0.875
    assert PPO.load(name + ".zip").gamma == 0.875


def test_resumed_run_keeps_the_csv_rows_of_the_first_run(tmp_path):
    """Logs that are lost or unreadable when a run is stopped and resumed."""
    logs = tmp_path / "logs"
    model = PPO("MlpPolicy", Clock(), **ON_POLICY)
    for _ in range(2):
        logger = configure(str(logs), ["csv"])
        model.set_logger(logger)
        model.learn(64, reset_num_timesteps=False)
        logger.close()
        model.save(tmp_path / "model.zip")
        model = PPO.load(tmp_path / "model.zip", env=Clock(), device="cpu")

    logged = set()
    for path in logs.rglob("*.csv*"):  # one file or several: the rows must be somewhere
        rows = csv.DictReader(path.read_text().splitlines())
        logged |= {float(row.get("time/total_timesteps") or 0) for row in rows}
    assert logged >= {32, 64, 96, 128}


def test_schedules_never_see_progress_outside_zero_to_one():
    """Schedules driven out of range, here to a negative learning rate by a last rollout that overshoots."""
    seen = []

    def linear(progress_remaining):
        seen.append(float(progress_remaining))
        return 1e-3 * progress_remaining

    PPO("MlpPolicy", Clock(), learning_rate=linear, **ON_POLICY).learn(40)
    assert 0.0 <= min(seen) < 1.0
    assert max(seen) <= 1.0


def test_loading_a_model_does_not_rewind_the_programs_random_numbers(tmp_path):
    """A saved seed that replays the same randomness after every load."""
    PPO("MlpPolicy", Clock(), **ON_POLICY).save(tmp_path / "opponent.zip")
    draws = set()
    for _ in range(3):
        PPO.load(tmp_path / "opponent.zip", device="cpu")
        draws.add(np.random.random())
    assert len(draws) == 3


# Replay buffers


def test_hindsight_goals_come_from_the_same_episode_after_a_second_learn_call():
    """Stored episodes that run together when the environment is reset part-way through one."""

    class GoalClock(Clock):
        def __init__(self):
            super().__init__(spaces.Box(-1, 1, (1,), np.float32), length=10)
            keys = ("observation", "achieved_goal", "desired_goal")
            self.observation_space = spaces.Dict(dict.fromkeys(keys, self.observation_space))

        def observe(self):
            now = super().observe()
            return dict(observation=now, achieved_goal=now.copy(), desired_goal=np.full(2, -1, np.float32))

        def compute_reward(self, achieved_goal, desired_goal, info):
            return np.all(achieved_goal == desired_goal, axis=-1).astype(np.float32)

    model = SAC(
        "MultiInputPolicy", GoalClock(), replay_buffer_class=HerReplayBuffer, learning_starts=NEVER, **OFF_POLICY
    )
    model.learn(15)  # stops in the middle of an episode
    model.learn(20)  # starts with a reset
    batch = model.replay_buffer.sample(512)
    episode = as_array(batch.observations["observation"])[:, 0]
    goal_episode = as_array(batch.observations["desired_goal"])[:, 0]
    relabelled = goal_episode >= 0
    assert relabelled.any()
    np.testing.assert_array_equal(goal_episode[relabelled], episode[relabelled])


def test_step_on_which_a_callback_stops_training_is_still_stored():
    """Transitions lost when training stops early."""

    class PaysAtTheEnd(Clock):
        def step(self, action):
            observation, _, _, last, info = super().step(action)
            return observation, float(last), last, False, info

    model = DQN("MlpPolicy", PaysAtTheEnd(length=4), learning_starts=NEVER, **OFF_POLICY)
    model.learn(100, callback=StopTrainingOnMaxEpisodes(1))
    assert model.num_timesteps == 4
    assert as_array(model.replay_buffer.sample(256).rewards).max() == 1.0


def test_memory_saving_replay_keeps_the_true_next_observation_at_a_timeout():
    """Bootstrapping from the next episode's first observation after a time limit."""
    models = []

    def collect():
        model = DQN("MlpPolicy", Clock(length=4), optimize_memory_usage=True, learning_starts=NEVER, **OFF_POLICY)
        models.append(model.learn(30))

    if not refuses(collect, "optimize_memory_usage"):
        batch = models[0].replay_buffer.sample(512)
        np.testing.assert_array_equal(
            as_array(batch.next_observations), as_array(batch.observations) + np.array([0, 1])
        )
        assert not as_array(batch.dones).any()


# Masks and evaluation


def test_mask_that_allows_no_action_is_reported():
    """Masked actions that are taken silently."""

    class DeadEnd(Clock):
        def action_masks(self):
            return np.full(2, self.t != 3)

    assert refuses_or_warns(lambda: MaskablePPO("MlpPolicy", DeadEnd(), **ON_POLICY).learn(32), "mask")


def test_normalisation_does_not_drift_during_an_evaluation():
    """Evaluation that measures something other than the policy as it was trained."""

    class Still(Clock):
        def observe(self):
            return np.array([7, -2], np.float32)

    actions = spaces.Box(-1, 1, (2,), np.float32)
    still = Still(actions, length=20)
    train_env = VecNormalize(DummyVecEnv([lambda: Monitor(Clock(actions))]))
    eval_env = VecNormalize(DummyVecEnv([lambda: Monitor(still)]))  # training=False forgotten

    def train():
        evaluation = EvalCallback(eval_env, eval_freq=32, n_eval_episodes=1, deterministic=True, verbose=0)
        PPO("MlpPolicy", train_env, **ON_POLICY).learn(32, callback=evaluation)

    if not refuses_or_warns(train, "normali[sz]"):
        assert len(still.actions) >= 20
        assert np.ptp(still.actions, axis=0).max() < 1e-6  # same observation, same action
