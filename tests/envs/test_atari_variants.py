"""The options in which libraries' Atari wrappers differ. Expected frames are worked out by hand or by Gymnasium."""

import copy

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, GrayscaleObservation, ResizeObservation

from canter.common import atari_wrappers as ours
from canter.common.buffers import ReplayBuffer
from canter.common.env_util import make_ale_vec_env, make_atari_env
from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, VecFrameStack
from canter.data.replay.stacking import find_frame_stacks
from canter.envs.resume import capture_env, restore_env, track
from canter.envs.sealed import runs_no_user_code
from tests.envs.samples import NESTED, Sampler, run
from tests.envs.test_atari import PONG, Flicker

LIMIT = "max_num_frames_per_episode"
UNUSUAL = dict(
    fire_reset_actions=(1,), resize_order="resize_first", life_reset_checks_done=False, final_frame_pool="last_two"
)


class Script(gym.Env):
    """Frame t of a game lights pixel t alone. A life is lost on frame `death`, and the game ends on frame `end`."""

    observation_space, action_space = spaces.Box(0, 255, (1, 16, 3), np.uint8), spaces.Discrete(4)

    def __init__(self, end=15, death=99):
        self.ale, self.end, self.death, self.actions, self.games = self, end, death, [], 0
        self.screen = np.zeros((1, 16, 3), np.uint8)

    def lives(self):
        return 2 - (self.t >= self.death)

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP", "DOWN"]

    def show(self):
        self.screen[:] = 0
        self.screen[0, self.t] = 255
        return self.screen

    def reset(self, *, seed=None, options=None):
        self.t, self.games = 0, self.games + 1
        return self.show(), {}

    def step(self, action):
        self.t += 1
        self.actions.append(action)
        return self.show(), 1.0, self.t == self.end, False, {}


def lit(screen):
    return np.flatnonzero(screen[0, :, 0]).tolist()


@pytest.mark.parametrize(
    ("end", "stale", "last_two"), [(5, [3, 4], [5]), (6, [3, 4], [5, 6]), (7, [4, 7], [6, 7]), (8, [7, 8], [7, 8])]
)
def test_the_frames_that_are_pooled_when_a_game_ends_inside_a_skip(end, stale, last_two):
    for pool, expected in [("stale", stale), ("last_two", last_two)]:
        env = ours.MaxAndSkipEnv(Script(end), final_frame_pool=pool)
        env.reset()
        assert lit(env.step(0)[0]) == [3, 4]
        screen, reward, is_over, *_ = env.step(0)
        assert (lit(screen), reward, is_over) == (expected, end - 4, True)


@pytest.mark.parametrize("actions", [(1, 2), (1,), [3, 1, 1], ()])
def test_the_actions_that_start_a_game(actions):
    env = ours.AtariWrapper(game := Script(), noop_max=0, frame_skip=1, fire_reset_actions=actions)
    env.reset()
    assert game.actions == list(actions)


@pytest.mark.parametrize("checks", [True, False])
def test_a_game_that_ends_on_the_no_op_after_a_lost_life(checks):
    env = ours.EpisodicLifeEnv(Monitor(game := Script(end=2, death=1)), life_reset_checks_done=checks)
    env.reset()
    assert env.step(2)[2] and not env.was_real_done
    assert (lit(env.reset()[0]), game.games) == (([0], 2) if checks else ([2], 1))
    if not checks:
        screen, reward, is_over, _, info = env.step(3)
        assert (lit(screen), reward, is_over, info["episode"]["l"]) == ([2], 0.0, True, 2)
        assert (lit(env.reset()[0]), game.games, game.actions) == ([0], 2, [2, 0])


def test_resizing_first_is_gymnasiums_resize_and_then_opencvs_grey():
    rng, frame, game = np.random.default_rng(0), np.zeros((210, 160, 3), np.uint8), Flicker()
    game.observation_space = spaces.Box(0, 255, frame.shape, np.uint8)
    warp, usual = ours.WarpFrame(game, resize_order="resize_first"), ours.WarpFrame(game)
    resize = ResizeObservation(game, (84, 84))
    for count in [*range(20), 0, 500]:
        frame[rng.integers(210, size=count)] = rng.integers(256, size=(count, 160, 3))
        found, small = warp.observation(frame)[..., 0], resize.observation(frame)
        assert np.array_equal(found, cv2.cvtColor(small, cv2.COLOR_RGB2GRAY))
    assert np.abs(found.astype(int) - usual.observation(frame)[..., 0]).max() == 1
    # CleanRL's Gymnasium, 0.29, used OpenCV. Today's has other weights, and so is no oracle.
    assert not np.array_equal(found, GrayscaleObservation(resize).observation(small))


@pytest.mark.parametrize(
    "options",
    [
        dict(resize_order="grey_first"),
        dict(final_frame_pool=True, frame_skip=1),
        dict(life_reset_checks_done="false"),
        dict(fire_reset_actions=1),
        dict(fire_reset_actions=(1, 4)),
        dict(max_episode_frames=100),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ours.AtariWrapper(Script(), **options)


def test_every_game_that_ale_py_registers_has_the_usual_limit():
    specs = [spec for spec in gym.registry.values() if spec.entry_point == "ale_py.env:AtariEnv"]
    assert len(specs) > 200 and {spec.kwargs[LIMIT] for spec in specs} == {108_000}


def test_a_bare_game_gets_the_usual_limit_and_one_that_has_chosen_keeps_its_own():
    assert ours.AtariWrapper(ale_py.AtariEnv("pong")).unwrapped.ale.getInt(LIMIT) == 108_000
    unlimited = gym.make(PONG, **{LIMIT: None})
    assert ours.AtariWrapper(unlimited).unwrapped.ale.getInt(LIMIT) == 0
    with pytest.raises(ValueError, match="max_episode_frames must be a whole number"):
        ours.AtariWrapper(unlimited, max_episode_frames=-1)
    limited = ours.AtariWrapper(unlimited, max_episode_frames=70)
    assert copy.deepcopy(limited.unwrapped).ale.getInt(LIMIT) == 70


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "Pong-v4"])
def test_the_limit_counts_the_emulators_frames_whoever_skips_them(env_id):
    venv = make_atari_env(env_id, seed=0, wrapper_kwargs=dict(max_episode_frames=150, noop_max=2))
    ends = [infos[0] for *_, dones, infos in run(venv, 30)[1:] if dones[0]]
    assert len(ends) > 1 and all(end["TimeLimit.truncated"] and end["episode_frame_number"] == 150 for end in ends)


def test_the_limit_of_ale_pys_vector_environment_counts_frames_too():
    venv = make_ale_vec_env(PONG, seed=0, max_episode_frames=100, noop_max=0, use_fire_reset=False)
    ends = [infos[0] for *_, dones, infos in run(venv, 60)[1:] if dones[0]]
    assert [(end["episode"]["l"], end["TimeLimit.truncated"]) for end in ends] == [(25, True)] * 2


def test_a_game_under_every_option_is_sealed_and_resumes_exactly(tmp_path):
    def make():
        options = UNUSUAL | dict(max_episode_frames=61, noop_max=9)
        return VecFrameStack(make_atari_env(PONG, seed=0, wrapper_kwargs=options), 4, frame_stack_padding="repeat")

    first, second, up = make(), make(), np.array([2])
    assert runs_no_user_code(first)
    track(first)
    run(first, 20)
    assert restore_env(second, capture_env(first, tmp_path), tmp_path) is None
    for _ in range(30):
        np.testing.assert_equal(first.step(up)[:3], second.step(up)[:3])
    assert first.get_attr("spec")[0].additional_wrappers[-1].kwargs == UNUSUAL | {"max_episode_frames": 61}


# The stack of frames


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(("padding", "theirs"), [("repeat", "reset"), ("zeros", "zero")])
def test_stacks_and_terminal_stacks_are_gymnasiums(padding, theirs, order):
    def samplers():
        return [Sampler(spaces.Box(-9, 9, (2, 3)), spaces.Discrete(2), length) for length in (1, 2, 5)]

    def joined(stack):
        return np.concatenate(stack, 0 if order == "first" else -1)

    venv = VecFrameStack(
        DummyVecEnv([lambda env=env: env for env in samplers()]), 3, order, frame_stack_padding=padding
    )
    first, *steps = run(venv, 11)
    for index, env in enumerate(FrameStackObservation(env, 3, padding_type=theirs) for env in samplers()):
        assert np.array_equal(first[index], joined(env.reset(seed=index)[0]))
        for stacks, _, _, infos in steps:
            stack, _, is_over, *_ = env.step(0)
            if is_over:
                assert np.array_equal(infos[index]["terminal_observation"], joined(stack))
                stack = env.reset()[0]
            assert np.array_equal(stacks[index], joined(stack))


def test_each_part_of_a_nested_observation_is_repeated():
    venv = VecFrameStack(DummyVecEnv([lambda: Sampler(NESTED, spaces.Discrete(2))]), 2, frame_stack_padding="repeat")
    camera = run(venv, 3)[-1][0]["arm"][1]["camera"][0]
    assert np.array_equal(camera, np.tile(venv.get_attr("shown")[0][-1]["arm"][1]["camera"], 2))
    with pytest.raises(ValueError, match="frame_stack_padding must be one of 'zeros', 'repeat'"):
        VecFrameStack(venv, 2, frame_stack_padding="zero")


def test_a_replay_buffer_holds_repeated_frames_once_and_exactly():
    image = spaces.Box(0, 255, (6, 6, 1), np.uint8)
    venv = VecFrameStack(DummyVecEnv([lambda: Sampler(image, spaces.Discrete(2), 5)]), 4, frame_stack_padding="repeat")
    space = venv.observation_space
    buffer = ReplayBuffer(20, space, venv.action_space, frame_stack=find_frame_stacks(venv, space))
    (last, *steps), seen = run(venv, 20), []
    for stacks, rewards, dones, infos in steps:
        seen.append((last, infos[0]["terminal_observation"][None] if dones[0] else stacks))
        buffer.add(*seen[-1], np.zeros(1), rewards, dones, infos)
        last = stacks
    np.testing.assert_equal([buffer.observations[:], buffer.next_observations[:]], np.swapaxes(seen, 0, 1))
    assert len(buffer.observations.pool.counts) == 1 + 20 + 4  # the zeros, each step's frame and each episode's first
