import itertools

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from canter.common.envs import BitFlippingEnv
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from canter.envs.faults import BadStepError
from canter.her import GoalSelectionStrategy, HerReplayBuffer
from tests.data.naive import ACTIONS, fill, seeded, steps

GOAL = spaces.Box(-1e6, 1e6, (2,))
SPACE = spaces.Dict(observation=GOAL, achieved_goal=GOAL, desired_goal=GOAL)


class Distance(gym.Env):
    observation_space, action_space = SPACE, ACTIONS

    def compute_reward(self, achieved, desired, infos):
        return achieved[:, 0] - desired[:, 0] + np.array([info.get("bonus", 0) for info in infos])


def make(rows=50, n_envs=1, **options):
    return seeded(HerReplayBuffer(rows * n_envs, SPACE, ACTIONS, DummyVecEnv([Distance]), "cpu", n_envs, **options))


def goal_steps(n_envs, ending=0.2):
    """The goal achieved by a step is its (time, env), as its action is. The real goal is (-1, -1)."""
    for time, step in enumerate(steps(SPACE, n_envs, 0, ending=ending)):
        wish = {"desired_goal": np.full((n_envs, 2), -1, np.float32)}
        infos = [info | {"bonus": time / 100} for info in step.infos]
        yield step._replace(
            obs=step.obs | wish, next_obs=step.next_obs | wish | {"achieved_goal": step.action}, infos=infos
        )


@given(
    rows=st.integers(2, 8),
    n_envs=st.integers(1, 2),
    ending=st.sampled_from([0.3, 0.05]),
    options=st.fixed_dictionaries(
        dict(
            goal_selection_strategy=st.sampled_from(["future", "final", "episode"]),
            n_steps=st.sampled_from([1, 3]),
            optimize_memory_usage=st.booleans(),
            prioritized=st.booleans(),
            copy_info_dict=st.booleans(),
        )
    ),
    moves=st.lists(st.integers(0, 9), min_size=3, max_size=6),
)
def test_goals_and_rewards_are_those_of_a_list_of_episodes(rows, n_envs, ending, options, moves):
    buffer, stream, history = make(rows, n_envs, gamma=0.5, **options), goal_steps(n_envs, ending), []
    room, finished, going = rows - options["optimize_memory_usage"], [], [[] for _ in range(n_envs)]

    def finish(envs):
        for env in envs:
            finished.append((env, going[env]))
            going[env] = []

    for move in moves:
        for step in itertools.islice(stream, move):
            buffer.add(*step)
            going = [[*times, len(history)] for times in going]
            history.append(step)
            finish([env for env in range(n_envs) if step.done[env] or len(going[env]) == room])
        if not move:
            buffer.end_episodes()
            finish(range(n_envs))
        kept = [(env, [time for time in times if time >= len(history) - room]) for env, times in finished]
        episode = {(time, env): times for env, times in kept for time in times}
        assert buffer.can_sample() == bool(episode)
        if not episode:
            continue

        batch, seen = buffer.sample(2500), set()
        goals = batch.observations["desired_goal"].numpy()
        assert (goals == batch.next_observations["desired_goal"].numpy()).all()
        assert (goals[:500] == -1).all() and (goals[500:, 1] == batch.actions[500:, 1].numpy()).all()
        table = np.column_stack([batch.actions, goals[:, 0], batch.rewards, batch.dones])
        for time, env, goal, reward, done in np.unique(table, axis=0):
            time, env = int(time), int(env)
            seen.add((time, env, goal))
            ahead = [later for later in range(time, time + options["n_steps"]) if later in episode[time, env]]
            if len(ahead) < options["n_steps"] and not buffer.dones[ahead[-1] % rows, env]:
                continue  # a return rightly goes on where an episode was split for being too long
            relabelled = [later - goal + later / 100 * options["copy_info_dict"] for later in ahead]
            rewards = relabelled if goal >= 0 else [history[later].reward[env] for later in ahead]
            assert reward == pytest.approx(sum(r * 0.5**lag for lag, r in enumerate(rewards)), abs=1e-4)
            last = history[ahead[-1]]
            assert done == (last.done[env] and not last.infos[env]["TimeLimit.truncated"])
        allowed = {
            "future": lambda time, times: [later for later in times if later >= time],
            "final": lambda time, times: times[-1:],
            "episode": lambda time, times: times,
        }[options["goal_selection_strategy"]]
        assert seen == {(*at, goal) for at, times in episode.items() for goal in [-1, *allowed(at[0], times)]}


def test_episodes_are_laid_out_as_the_peer_does():
    ours, theirs = make(n_envs=2), stable_baselines3.HerReplayBuffer(100, SPACE, ACTIONS, None, n_envs=2)
    for buffer in (ours, theirs):
        fill(buffer, goal_steps(2, 0.1), 40)
        with pytest.warns(UserWarning, match="The last trajectory in the replay buffer will be truncated"):
            buffer.truncate_last_trajectory()
        buffer.truncate_last_trajectory()
    for name in ("ep_start", "ep_length", "_current_ep_start", "dones", "timeouts", "her_ratio"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)


def test_rewards_are_computed_from_raw_goals_and_then_normalised():
    buffer, env = make(), VecNormalize(DummyVecEnv([Distance]), clip_obs=1e3, clip_reward=1e3)
    env.obs_rms["desired_goal"].var[:], env.ret_rms.var = 4, np.array(100.0)
    fill(buffer, goal_steps(1), 40)
    batch = buffer.sample(100, env)
    goals = 2 * batch.next_observations["desired_goal"][20:, 0]
    np.testing.assert_allclose(batch.rewards[20:, 0], (batch.actions[20:, 0] - goals) / 10, atol=1e-5)


@pytest.mark.parametrize("kind", ["discrete_obs_space", "image_obs_space"])
def test_bits_are_relabelled_through_subprocesses(kind):
    cls = (lambda fns: SubprocVecEnv(fns, "fork")) if kind == "discrete_obs_space" else DummyVecEnv
    env = cls([lambda: BitFlippingEnv(3, **{kind: True})] * 2)
    buffer = seeded(HerReplayBuffer(40, env.observation_space, env.action_space, env, "cpu", 2, masked=True))
    env.seed(0)
    obs, mask = env.reset(), np.array([[True, False, True]] * 2)
    for time in range(15):
        next_obs, *outcome = env.step(np.array([time % 3, 0]))
        buffer.add(obs, next_obs, np.array([time % 3, 0]), *outcome, action_masks=mask)
        obs = next_obs
    batch = buffer.sample(100)
    env.close()
    reached = (batch.next_observations["achieved_goal"] == batch.next_observations["desired_goal"]).flatten(1).all(1)
    assert (batch.rewards[20:, 0] == reached[20:].float() - 1).all() and 0 < reached[20:].sum() < 80
    assert (batch.action_masks.numpy() == mask[0]).all()


def test_infos_are_copies():
    buffer, step = make(copy_info_dict=True), next(goal_steps(1, ending=1))
    buffer.add(*step)
    step.infos[0]["bonus"] = 5
    assert buffer.sample(5).rewards[-1] == 0


def test_goals_may_be_chosen_by_a_subclass():
    buffer = make()
    buffer._sample_goals = lambda rows, envs: np.full((len(rows), 2), 100.0)
    fill(buffer, goal_steps(1), 20)
    batch = buffer.sample(10)
    assert (batch.rewards[2:, 0] == batch.actions[2:, 0] - 100).all()


def test_what_is_missing_is_named():
    buffer = HerReplayBuffer(10, SPACE, ACTIONS, None, goal_selection_strategy=GoalSelectionStrategy.FINAL)
    fill(buffer, goal_steps(1, ending=0), 3)
    with pytest.raises(RuntimeError, match="before the end of the first episode"):
        buffer.sample(8)
    buffer.end_episodes()
    with pytest.raises(RuntimeError, match="set_env"):
        buffer.sample(8)
    buffer.set_env(DummyVecEnv([Distance]))
    buffer.sample(8)
    buffer.env.envs[0].compute_reward = lambda *_: 0.0
    with pytest.raises(ValueError, match="must work on batches"):
        buffer.sample(8)
    with pytest.raises(ValueError, match="achieved_goal"):
        HerReplayBuffer(10, GOAL, ACTIONS, None)
    with pytest.raises(ValueError, match="goal_selection_strategy"):
        make(goal_selection_strategy="past")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_relabelled_reward_that_is_not_finite_is_refused(bad):
    buffer = make(n_envs=2, copy_info_dict=True)
    fill(buffer, goal_steps(2), 20)
    buffer.infos[3, 1]["bonus"] = bad
    with pytest.raises(BadStepError, match=r"compute_reward, for a transition of env 1.*row 3 of the replay buffer"):
        buffer.sample(1000)
