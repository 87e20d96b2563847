"""The Atari wrappers, against Stable-Baselines3's."""

import subprocess
import sys

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import atari_wrappers as peer
from stable_baselines3.common import env_util as peer_util
from stable_baselines3.common import vec_env as peer_vec

from canter.common import atari_wrappers as ours
from canter.common.env_util import make_ale_vec_env, make_atari_env, make_vec_env
from canter.common.monitor import Monitor
from canter.common.vec_env import SubprocVecEnv, VecFrameStack
from canter.envs.adapt import as_vec_env
from canter.envs.sealed import may_reuse_arrays, runs_no_user_code

PONG, BREAKOUT = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"


def without_times(infos):
    return [info | {"episode": info["episode"] | {"t": 0}} if "episode" in info else info for info in infos]


def play_alike(venv, other, steps):
    """Returns the info of each step that ended an episode."""
    rng, endings = np.random.default_rng(0), []
    np.testing.assert_equal(venv.reset(), other.reset())
    assert (venv.observation_space, venv.action_space) == (other.observation_space, other.action_space)
    for _ in range(steps):
        np.testing.assert_equal(list(venv.unwrapped.reset_infos), list(other.unwrapped.reset_infos))
        actions = rng.integers(venv.action_space.n, size=venv.num_envs)
        (*arrays, infos), (*expected, expected_infos) = venv.step(actions), other.step(actions)
        assert all(map(np.array_equal, arrays, expected))
        np.testing.assert_equal(without_times(infos), without_times(expected_infos))
        endings += [info for info in infos if "terminal_observation" in info]
    return endings


def pair(env_id, n_envs=1, **options):
    return make_atari_env(env_id, n_envs, 3, **options), peer_util.make_atari_env(env_id, n_envs, 3, **options)


def test_lives_and_games_end_as_the_peers_do_behind_a_frame_stack():
    venv, other = pair(BREAKOUT)
    endings = play_alike(VecFrameStack(venv, 4), peer_vec.VecFrameStack(other, 4), 450)
    lengths = [info["episode"]["l"] for info in endings if "episode" in info]
    assert 2 <= len(lengths) < len(endings)
    assert lengths == [info["episode_frame_number"] for info in endings if "episode" in info]


@pytest.mark.parametrize(
    ("env_id", "wrapper", "options"),
    [
        ("SpaceInvadersNoFrameskip-v4", dict(action_repeat_probability=0.25, clip_reward=False), {}),
        ("MsPacmanNoFrameskip-v0", dict(frame_skip=7, screen_size=60, noop_max=0), {}),
        ("ALE/Qbert-v5", dict(frame_skip=2, terminal_on_life_loss=False), {}),
        ("Breakout-v4", dict(frame_skip=3), {}),
        (PONG, dict(frame_skip=1), dict(max_num_frames_per_episode=90)),
    ],
)
def test_games_and_options_match_the_peer(env_id, wrapper, options):
    play_alike(*pair(env_id, wrapper_kwargs=wrapper, env_kwargs=options), 80)


@pytest.mark.parametrize("limit", [9, 47])
def test_a_time_limit_strikes_in_any_frame_of_a_skip_or_a_reset(limit):
    venv, other = pair(BREAKOUT, env_kwargs=dict(max_episode_steps=limit), wrapper_kwargs=dict(noop_max=12))
    endings = play_alike(venv, other, 12 if limit < 12 else 60)
    assert len(endings) > 3
    assert all(info["TimeLimit.truncated"] and info["episode"]["l"] == limit for info in endings)
    assert venv.env_method("get_total_steps") == other.env_method("get_total_steps")


class Flicker(gym.Env):
    """No game: random frames and rewards, and episodes of any length."""

    observation_space, action_space = gym.spaces.Box(0, 255, (9, 7, 3), np.uint8), gym.spaces.Discrete(3)

    def __init__(self):
        self.ale, self.left = self, 0

    def lives(self):
        return self.left

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return self.np_random.integers(256, size=(9, 7, 3), dtype=np.uint8), {"fresh": True}

    def step(self, action):
        rng = self.np_random
        self.left = max(0, self.left + rng.choice([-1, 0, 1], p=[0.1, 0.88, 0.02]))
        over, frame = self.left == 0 and rng.random() < 0.5, rng.integers(256, size=(9, 7, 3), dtype=np.uint8)
        return frame, rng.integers(-2, 3), over, rng.random() < 0.02, {"action": action}


def test_every_order_of_endings_matches_the_peer():
    options = dict(noop_max=5, screen_size=4, action_repeat_probability=0.3)
    assert len(play_alike(*pair(Flicker, 2, wrapper_kwargs=options), 400)) > 200


@pytest.mark.parametrize(("width", "height"), [(84, 84), (160, 84), (80, 84), (200, 84), (64, 42)])
def test_frames_that_change_in_part_shrink_as_the_peers_do(width, height):
    rng, frame = np.random.default_rng(0), np.zeros((210, 160, 3), np.uint8)
    warp, other = (wrappers.WarpFrame(Flicker(), width, height) for wrappers in (ours, peer))
    for count in [*range(60), 0, 1000] * 2:
        frame[rng.integers(210, size=count)] = rng.integers(256, size=(count, 160, 3))
        small = warp.observation(frame)
        assert np.array_equal(small, other.observation(frame))
        small[...] = 0


@pytest.fixture
def fetches(monkeypatch):
    """The frame number of each screen that is taken from the emulator."""
    frames = []

    class Counting(ale_py.ALEInterface):
        def getScreenRGB(self):
            frames.append(self.getEpisodeFrameNumber())
            return super().getScreenRGB()

    monkeypatch.setattr(ale_py, "ALEInterface", Counting)
    return frames


def ten_noops_and_two_steps(env, fetches):
    noops = ours.NoopResetEnv(env)
    noops.override_num_noops = 10
    env = ours.MaxAndSkipEnv(noops)
    env.reset(seed=0)
    fetches.clear()
    env.reset()
    env.step(0)
    env.step(0)
    return fetches


def test_screens_that_would_be_thrown_away_are_not_fetched(fetches):
    monitor = Monitor(ours.StickyActionEnv(gym.make(PONG, max_episode_steps=99), 0.5))
    assert ten_noops_and_two_steps(monitor, fetches) == [10, 13, 14, 17, 18]
    assert monitor.get_total_steps() == 28
    assert monitor.step(0)[0].shape == (210, 160, 3)


class OwnMonitor(Monitor):
    pass


@pytest.mark.parametrize("way", ["wrapper", "subclass", "object", "class"])
def test_code_of_the_users_sees_every_screen(way, fetches, monkeypatch):
    env = {"wrapper": gym.Wrapper, "subclass": OwnMonitor}.get(way, Monitor)(gym.make(PONG))
    if way == "object":
        env.env.step = lambda action, step=env.env.step: step(action)
    if way == "class":
        monkeypatch.setattr(ale_py.AtariEnv, "step", lambda *args, step=ale_py.AtariEnv.step: step(*args))
    assert ten_noops_and_two_steps(env, fetches)[-18:] == list(range(1, 19))


def test_an_error_in_a_skipped_frame_leaves_the_screen_on():
    env = ours.MaxAndSkipEnv(gym.make(PONG, disable_env_checker=True))
    env.reset()
    with pytest.raises(IndexError):
        env.step(99)
    assert env.env.step(0)[0] is not None


@pytest.mark.parametrize("wrappers", [ours, peer])
def test_a_game_without_the_button_is_refused(wrappers):
    env = Flicker()
    env.get_action_meanings = lambda: ["UP", "DOWN", "LEFT"]
    for make in (wrappers.FireResetEnv, wrappers.NoopResetEnv, lambda env: wrappers.StickyActionEnv(env, 0.1)):
        with pytest.raises(AssertionError):
            make(env)


def test_the_stock_stack_is_sealed_until_a_method_is_replaced():
    venv = as_vec_env(VecFrameStack(make_atari_env(PONG, wrapper_kwargs=dict(action_repeat_probability=0.1)), 4))
    assert runs_no_user_code(venv)
    venv.unwrapped.envs[0].env.reward = abs
    assert not runs_no_user_code(venv)
    assert not runs_no_user_code(make_atari_env(Flicker))


@pytest.mark.filterwarnings("error")
def test_spawned_workers_find_the_game(capfd):
    venv = make_atari_env(PONG, seed=3, vec_env_cls=SubprocVecEnv, vec_env_kwargs=dict(start_method="spawn"))
    play_alike(venv, make_atari_env(PONG, seed=3), 5)
    venv.close()
    assert "Overriding" not in capfd.readouterr().err


def test_an_id_is_enough_and_nothing_is_imported_before_it():
    script = (
        "import sys, canter.common.atari_wrappers, canter.common.env_util; from canter.envs.adapt import as_vec_env\n"
        "assert not {'ale_py', 'cv2'} & set(sys.modules)\n"
        "assert as_vec_env('CartPole-v1') and 'ale_py' not in sys.modules\n"
        "assert as_vec_env('Pong-v4').observation_space.shape == (3, 210, 160)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("missing", ["ale_py", "cv2"])
def test_a_missing_package_names_the_extra(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    if missing == "ale_py":
        monkeypatch.delitem(gym.registry, "ALE/Pong-v5")
    with pytest.raises(ImportError, match=rf"{missing} is required .*\[atari\]"):
        make_atari_env("ALE/Pong-v5")


# ale-py's own vector environment


def test_the_vector_environment_reports_lives_and_true_scores(tmp_path):
    game, frames = "SpaceInvadersNoFrameskip-v4", 1500
    venv = make_ale_vec_env(game, 2, 5, max_num_frames_per_episode=frames, monitor_dir=tmp_path)
    options = dict(max_num_frames_per_episode=frames, reward_clipping=False, autoreset_mode="SameStep")
    raw = ale_py.AtariVectorEnv("space_invaders", 2, **options)
    first, info = raw.reset(seed=5)
    np.testing.assert_equal(venv.reset(), first)
    rng, scores, games, deaths = np.random.default_rng(0), np.zeros(2), 0, 0
    for _ in range(400):
        actions, lives = rng.integers(6, size=2), info["lives"]
        observations, rewards, dones, infos = venv.step(actions)
        expected, points, over, cut_short, info = raw.step(actions)
        assert np.array_equal(observations, expected)
        assert np.array_equal(rewards, points > 0)
        assert np.array_equal(dones, over | cut_short | ((info["lives"] < lives) & (info["lives"] > 0)))
        scores += points
        for i in np.flatnonzero(dones):
            ended = over[i] or cut_short[i]
            np.testing.assert_equal(infos[i]["terminal_observation"], (info["final_obs"] if ended else expected)[i])
            assert (infos[i]["TimeLimit.truncated"], "episode" in infos[i]) == (cut_short[i], ended)
            games, deaths = games + ended, deaths + (not ended)
            if ended:
                assert infos[i]["episode"]["r"] == scores[i] > 20
                scores[i] = 0
    assert (games, deaths > 0) == (2, True)
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 4
    assert runs_no_user_code(venv) and not may_reuse_arrays(venv)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_vector_environment_can_be_given_as_it_is(mode):
    venv = as_vec_env(gym.make_vec("ALE/Pong-v5", 2, max_num_frames_per_episode=60, autoreset_mode=mode))
    venv.seed(2**32 - 2)
    assert venv.reset().shape == (2, 4, 84, 84)
    infos = [info for _ in range(20) for info in venv.step(np.zeros(2, int))[3]]
    assert sum("terminal_observation" in info for info in infos) >= 2
    assert not any("final_obs" in info for info in infos)


def test_the_vector_environment_refuses_what_it_cannot_honour():
    with pytest.raises(TypeError, match="terminal_on_life_loss"):
        make_ale_vec_env(PONG, episodic_life=True)
    with pytest.raises(ValueError, match="batch_size"):
        make_ale_vec_env(PONG, 2, batch_size=1)
    with pytest.raises(ValueError, match="not an Atari game"):
        make_ale_vec_env("CartPole-v1")
    assert make_vec_env("ALE/Pong-v5").observation_space.shape == (210, 160, 3)
