"""A Gymnasium environment as a world, against the same environment stepped directly."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from canter.academy import Actions, GymnasiumWorld
from canter.academy.samplers import Uniform
from canter.experiment.errors import RunError
from tests.academy.counting import plain, run


class Fixed(gym.Env):
    def __init__(self, sees=None, observation=0, does=None, info=None, reward=0):
        self.observation_space, self.action_space = sees or spaces.Discrete(2), does or spaces.Discrete(2)
        self.observation, self.info, self.reward, self.actions = observation, info or {}, reward, []

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        self.actions.append(action)
        return self.observation, self.reward, False, False, self.info


def test_copies_match_environments_that_are_stepped_directly():
    with GymnasiumWorld("CartPole", 2, env_kwargs={"max_episode_steps": 12}) as world:
        history = [world.reset(seed=5), *(world.step([1, step % 2]) for step in range(30))]
    kinds = set()
    for copy in range(2):
        env = gym.make("CartPole-v1", max_episode_steps=12)
        env.reset(seed=5 + copy)
        for step, records in enumerate(history[1:]):
            decisions, endings, _ = records["CartPole-v1"]
            observation, reward, terminated, truncated, _ = env.step(step % 2 if copy else 1)
            assert (copy in endings.ids) == (terminated or truncated)
            if terminated or truncated:
                row = endings.ids.tolist().index(copy)
                assert plain([endings.observations[0][row], endings.rewards[row]]) == [observation.tolist(), reward]
                assert endings.truncated[row] == (not terminated)
                kinds.add(terminated)
                observation, reward = env.reset()[0], 0
            assert plain([decisions.observations[0][copy], decisions.rewards[copy]]) == [observation.tolist(), reward]
    assert kinds == {True, False}


PICTURE = np.random.default_rng(0).integers(0, 256, (2, 20, 24, 3), np.uint8)


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    "space, observation, expected",
    [
        (spaces.Discrete(3, start=-1), 0, [[0, 1, 0]]),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), [5, 2], [[1, 0, 0, 0, 1]]),
        (spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Box(0, 9, ())), {"a": 7, "b": [1, 0]}, [[1, 0], [7]]),
        (
            spaces.Tuple([spaces.Box(0, 9, (2, 1, 2)), spaces.Discrete(2)]),
            ([[[1, 2]], [[3, 4]]], 1),
            [[1, 2, 3, 4], [0, 1]],
        ),
        (pixels(1, 2, 1), [[[255], [0]]], [[1, 0]]),
        (pixels(20, 24, 3), PICTURE[0], [np.moveaxis(PICTURE[0], 2, 0)]),
        (pixels(3, 20, 24), np.moveaxis(PICTURE[0], 2, 0), [np.moveaxis(PICTURE[0], 2, 0)]),
        (pixels(20, 24), PICTURE[0, ..., 0], [PICTURE[:1, ..., 0]]),
        (pixels(2, 20, 24, 3), PICTURE, [np.array([frame[..., channel] for frame in PICTURE for channel in range(3)])]),
    ],
)
def test_observations_become_sensors(space, observation, expected):
    world = GymnasiumWorld(Fixed(space, observation))
    sensors = [sensor[0] for sensor in world.reset()["Fixed"].decisions.observations]
    assert plain(sensors) == plain(expected)
    assert all(spec.space.contains(sensor) for spec, sensor in zip(world.specs["Fixed"].observations, sensors))


def test_actions_are_stretched_offset_and_nested():
    low, high = np.float32([0, -3, -np.inf, 5]), np.float32([10, -1, np.inf, np.inf])
    parts = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[1, 10]), spaces.MultiBinary(2)
    space = spaces.Dict(a=spaces.Box(low, high), b=spaces.Tuple(parts), c=spaces.Box(0, 4, (1, 1), np.int32))
    with pytest.warns(UserWarning, match="lack a bound"):
        world = GymnasiumWorld(env := Fixed(does=space), brain="Mine")
    assert (world.specs["Mine"].continuous, world.specs["Mine"].branches) == (5, (3, 2, 3, 2, 2))
    world.reset()
    world.step(Actions([[0.5, -1, 0.25, -1, 0.4]], [[0, 1, 2, 0, 1]]))
    assert plain(env.actions) == [{"a": [7.5, -3, 0.25, 5], "b": [-1, [2, 12], [0, 1]], "c": [[3]]}]
    assert space.contains(env.actions[0])


@pytest.mark.parametrize("source", ["method", "info", "parts", "observation"])
def test_masks_are_found(source):
    mask = np.int8([1, 0, 0, 1, 1])
    env = Fixed(does=spaces.MultiDiscrete([2, 3]))
    if source == "method":
        env.action_masks = mask.tolist
    elif source == "observation":
        env.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(5), rest=spaces.Discrete(2))
        env.observation = {"action_mask": mask, "rest": 1}
    else:
        env.info = {"action_mask": mask if source == "info" else (mask[:2], mask[2:])}
    world = GymnasiumWorld(gym.wrappers.TimeLimit(env, 3))
    decisions = world.reset()["Fixed"].decisions
    assert decisions.masks.tolist() == [[True, False, False, True, True]] and len(decisions.observations) == 1
    with pytest.raises(RunError, match="which its mask forbids"):
        world.step([[0, 0]])


def test_parameters_are_drawn_for_each_episode_and_repeat_with_the_seed():
    def gravities():
        world.reset(seed=3, parameters={"gravity": Uniform(5, 6)})
        seen = []
        for _ in range(4):
            seen.append([env.unwrapped.gravity for env in world.envs])
            world.step([0, 0])
        return seen

    world = GymnasiumWorld("CartPole-v1", 2, env_kwargs={"max_episode_steps": 2})
    with pytest.raises(RunError, match="Did you mean gravity"):
        world.reset(parameters={"gravty": 1})
    first = gravities()
    assert first == gravities() and first[0] == first[1] and len({*first[1], *first[2]}) == 4
    assert np.abs(np.array(first) - 5.5).max() <= 0.5


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(reward=np.nan), "reward of env 0 must be a finite number"),
        (dict(observation=2), "outside its space"),
        (dict(sees=spaces.Box(0, 1, (2,)), observation=[0.0, np.nan]), "obs of env 0 has a NaN"),
        (dict(sees=spaces.Box(0, 1, (2,)), observation=[0.0]), r"has shape \(1,\), but its space has \(2,\)"),
        (dict(sees=spaces.Dict(a=spaces.Discrete(2)), observation={}), r"obs\['a'\] of env 0 is missing"),
        (dict(sees=spaces.Text(3)), "A brain takes Gymnasium's Box"),
        (dict(info={"action_mask": [0, 0]}), "allows nothing in branch 0"),
        (dict(info={"action_mask": [1, 0, 1]}), "has 3 entries"),
    ],
)
def test_a_faulty_environment_is_named(options, message):
    with pytest.raises(RunError, match=message):
        run(GymnasiumWorld(Fixed, env_kwargs=options), 1)


def test_misuse_is_named():
    env = Fixed()
    with pytest.raises(RunError, match="Pass its id or a function"):
        GymnasiumWorld(env, 2)
    with pytest.raises(RunError, match="same environment twice"):
        GymnasiumWorld(lambda: env, 2)
    with pytest.raises(RunError, match=r"Call reset\(\) before"):
        GymnasiumWorld(env).step([0])
