"""A restored environment is held to the original, which simply goes on, and to one that was never tracked."""

import copy
import io
import random
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from canter.envs.atari.vector import make_ale_vec_env
from canter.envs.base import VecEnvWrapper
from canter.envs.calls import JOURNAL
from canter.envs.check_nan import VecCheckNan
from canter.envs.dummy import DummyVecEnv
from canter.envs.frame_stack import VecFrameStack
from canter.envs.gymnasium_vector import from_gymnasium
from canter.envs.make import make_atari_env, make_vec_env
from canter.envs.normalize import VecNormalize
from canter.envs.resume import capture_env, journal, restore_env, track
from canter.envs.sealed import runs_no_user_code
from canter.envs.subproc import SubprocVecEnv
from canter.envs.toy.bit_flipping import BitFlippingEnv
from canter.envs.vec_monitor import VecMonitor
from canter.store import state
from canter.store.archive import open_archive, save_archive
from canter.store.state import ResumeWarning
from tests.envs import hiding

pytestmark = pytest.mark.filterwarnings("error::canter.store.state.ResumeWarning")
FORKING = partial(SubprocVecEnv, start_method="fork")


@pytest.fixture
def long_run(monkeypatch):
    """As hours into a run: the beginning is forgotten, and only the latest episodes can be played again."""
    monkeypatch.setattr(journal, "PAUSE", 0)
    monkeypatch.setattr(journal, "LOOK_EVERY", 16)
    monkeypatch.setattr(journal, "SHORT_HISTORY_S", 0)
    monkeypatch.setattr(journal, "LONG_HISTORY_S", 0)


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def run(venv, steps, seed, meddle=None):
    """All that comes back but for times. Like a learner, it draws on the process's generators between steps."""
    seed_globals(seed)
    space, seen = copy.deepcopy(venv.action_space), []
    space.seed(seed)
    for step in range(steps):
        if meddle:
            meddle(venv, step)
        np.random.randn(), random.random()
        actions = [space.sample() for _ in range(venv.num_envs)]
        *result, infos = venv.step(actions if isinstance(space, gym.spaces.Dict) else np.array(actions))
        ends = [(info.get("terminal_observation"), *map(info.get("episode", {}).get, "rl")) for info in infos]
        seen.append((*result, *ends))
    return seen


def stored(data):
    """Through a file, from which nothing is unpickled."""
    file = io.BytesIO()
    save_archive(file, "test", {"data": data})
    file.seek(0)
    with open_archive(file, "test") as archive:
        return archive.read("data")


def started(make, tracked=True):
    seed_globals(0)
    venv = make()
    venv.seed(5)
    if tracked:
        track(venv)
    venv.reset()
    return venv


def assert_same(found, expected):
    assert [n for n, pair in enumerate(zip(found, expected, strict=True)) if not data_equivalence(*pair, True)] == []


def assert_resumes(make, folder, before=103, after=30, meddle=None, times=2):
    """Each stretch runs in a new environment, restored from the one before."""
    whole = started(make, tracked=False)
    expected = [run(whole, before, 1, meddle), *(run(whole, after, 2 + n) for n in range(times))]
    whole.close()
    venv = started(make)
    assert_same(run(venv, before, 1, meddle), expected[0])
    for n in range(times):
        data = stored(capture_env(venv, folder))
        venv.close()
        venv = started(make)
        assert restore_env(venv, data, folder) is None
        assert_same(run(venv, after, 2 + n), expected[1 + n])
    venv.close()
    return data


def interrupted(make, folder, steps=103, meddle=None):
    """(a fresh environment, the state of one that has run)."""
    venv = started(make)
    run(venv, steps, 1, meddle)
    data = stored(capture_env(venv, folder))
    venv.close()
    return started(make), data


@pytest.mark.parametrize(
    "name",
    [
        "CartPole-v1",
        "Pendulum-v1",
        "Acrobot-v1",
        "MountainCarContinuous-v0",
        "FrozenLake-v1",
        "Blackjack-v1",
        "Hopper-v5",
        "Ant-v5",
        "Humanoid-v5",
        "Reacher-v5",
        BitFlippingEnv,
    ],
)
def test_stock_environments_are_copied_and_need_no_journal(name, tmp_path):
    data = assert_resumes(lambda: make_vec_env(name, 2), tmp_path, before=43, after=30, times=1)
    assert [each["journal"] for each in data["envs"]] == [None, None]


def test_changes_to_a_mujoco_model_are_kept(tmp_path):
    def meddle(venv, step):
        model = venv.envs[0].unwrapped.model
        model.body_mass *= 1.01
        model.opt.gravity[2] += 0.1
        model.opt.timestep *= 0.99

    assert_resumes(lambda: make_vec_env("Hopper-v5"), tmp_path, 20, 20, meddle, times=1)


@pytest.mark.parametrize(
    ("name", "options", "before", "after"),
    [
        ("LunarLander-v3", {}, 150, 90),
        ("LunarLander-v3", {"enable_wind": True, "continuous": True}, 150, 90),
        ("BipedalWalker-v3", {"max_episode_steps": 20}, 70, 50),  # strays unless its world's free list is put back
        ("BipedalWalkerHardcore-v3", {"max_episode_steps": 20}, 50, 20),
        ("CarRacing-v3", {"max_episode_steps": 4, "domain_randomize": True}, 5, 3),
    ],
)
def test_box2d_plays_only_its_latest_episode(name, options, before, after, long_run, tmp_path):
    make = partial(make_vec_env, name, env_kwargs=options)
    data = assert_resumes(make, tmp_path, before, after, times=2 if name == "LunarLander-v3" else 1)
    assert list(data["envs"][0]["journal"]["marks"]) == ["episode"]


def test_atari_with_lives_no_ops_and_sticky_actions(long_run, tmp_path):
    def make():
        return VecFrameStack(make_atari_env("ALE/Breakout-v5", wrapper_kwargs={"action_repeat_probability": 0.25}), 4)

    data = assert_resumes(make, tmp_path, 75, 25, times=1)
    assert list(data["envs"][0]["journal"]["marks"]) == ["episode"]


def test_the_vector_environment_of_ale_py(tmp_path):
    assert_resumes(lambda: make_ale_vec_env("ALE/Breakout-v5", num_threads=1), tmp_path, 30, 20, times=1)


COPIED = [hiding.Curriculum, hiding.Endless, hiding.GlobalDraws]
PLAYED = [hiding.Script, hiding.ScriptWithGlobalDraws, hiding.Phases, hiding.Nested]
HIDDEN = {"count": hiding.Iterator, "calls": hiding.Closure} | {
    variable: partial(hiding.from_new_module, name)
    for variable, name in [("RESETS", "InModule"), ("resets", "InClass")]
}


@pytest.mark.parametrize("env", COPIED + PLAYED)
@pytest.mark.parametrize("is_long", [False, True])
def test_users_environments(env, is_long, request, tmp_path):
    if is_long:
        request.getfixturevalue("long_run")
    assert_resumes(lambda: make_vec_env(env, 2), tmp_path, 50, 90, times=1)


@pytest.mark.parametrize("name", HIDDEN)
def test_state_that_no_attribute_holds_comes_back_by_playing_the_whole_run(name, tmp_path):
    assert_resumes(lambda: make_vec_env(HIDDEN[name]), tmp_path)


@pytest.mark.parametrize("name", HIDDEN)
def test_such_state_is_named_once_the_run_is_too_long_though_all_results_agree(name, long_run, tmp_path):
    venv, data = interrupted(lambda: make_vec_env(HIDDEN[name]), tmp_path)
    with pytest.warns(ResumeWarning, match=f"not exactly: env 0 .* uses .*{name}"):
        assert restore_env(venv, data, tmp_path) is None


def test_gymnasiums_stateful_wrappers(long_run, tmp_path):
    def wrap(env):
        env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env, 5, "all")))
        return wrappers.FrameStackObservation(wrappers.DelayObservation(env, 2), 3)

    for env in ("CartPole-v1", "LunarLander-v3", hiding.Curriculum):
        assert_resumes(partial(make_vec_env, env, wrapper_class=wrap), tmp_path, times=1)


def blow(venv, step):
    if step == 100:
        venv.set_attr("wind", 0.25)
    if step in (50, 101):
        venv.env_method("blow", np.float32(step / 100), times=2)


def make_async(env, mode=AutoresetMode.NEXT_STEP):
    vector = AsyncVectorEnv([env] * 2, context="fork", autoreset_mode=mode)
    return from_gymnasium(wrappers.vector.RecordEpisodeStatistics(vector))


VECTORS = {
    "dummy": lambda env: DummyVecEnv([env] * 2),
    "subproc": lambda env: FORKING([env] * 2),
    "sync": lambda env: from_gymnasium(wrappers.vector.ClipReward(SyncVectorEnv([env] * 2), -50, 50)),
    "async": make_async,
    "async in the same step": partial(make_async, mode=AutoresetMode.SAME_STEP),
}


@pytest.mark.parametrize("kind", VECTORS)
def test_calls_in_the_middle_of_an_episode_are_made_again(kind, long_run, tmp_path):
    assert_resumes(partial(VECTORS[kind], hiding.Script), tmp_path, after=20, meddle=blow, times=1)


@pytest.mark.parametrize("kind", ["subproc", "async"])
def test_the_generators_of_workers(kind, tmp_path):
    def env():
        seed_globals(7)
        return hiding.GlobalDraws()

    assert_resumes(partial(VECTORS[kind], env), tmp_path, 20, 20, times=1)


def test_attributes_that_are_changed_behind_the_journals_back(tmp_path):
    def meddle(venv, step):
        venv.envs[0].unwrapped.wind = step / 10

    assert_resumes(lambda: make_vec_env(hiding.Curriculum), tmp_path, meddle=meddle)


def test_gymnasiums_own_vector_of_cart_poles(tmp_path):
    assert_resumes(lambda: from_gymnasium(gym.make_vec("CartPole-v1", 3)), tmp_path)


class Smoothing(VecEnvWrapper):
    def reset(self):
        self.mean = self.venv.reset()
        return self.mean

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        self.mean = (self.mean + observations) / 2
        return self.mean, *rest


def test_vector_wrappers(tmp_path):
    def make():
        venv = DummyVecEnv([partial(gym.make, "CartPole-v1")] * 3)
        return VecCheckNan(VecFrameStack(VecNormalize(Smoothing(VecMonitor(venv))), 3))

    assert_resumes(make, tmp_path)


def test_the_peers_vector_environment(tmp_path):
    peer = pytest.importorskip("stable_baselines3.common.vec_env")
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor
    assert_resumes(lambda: peer.VecNormalize(peer.DummyVecEnv([lambda: monitor(hiding.Script())])), tmp_path)


def test_seeds_and_options_that_wait_for_a_reset(tmp_path):
    first, second = (started(lambda: make_vec_env(hiding.Walk, 2)) for _ in range(2))
    first.seed(11), first.set_options({"shift": 100})
    assert restore_env(second, stored(capture_env(first, tmp_path)), tmp_path) is None
    expected = [np.random.default_rng(seed).normal(size=2) + 100 for seed in (11, 12)]
    np.testing.assert_array_equal(second.reset(), expected)


@pytest.mark.parametrize("env", ["LunarLander-v3", "BipedalWalker-v3", hiding.Script, hiding.Curriculum])
@pytest.mark.parametrize("is_reset", [False, True])
def test_without_a_seed_and_into_an_environment_that_was_not_tracked(env, is_reset, tmp_path):
    first, second = make_vec_env(env), make_vec_env(env)
    first._reset_seeds(), second._reset_seeds()
    track(first), first.reset(), run(first, 25, 1)
    if is_reset:
        second.reset()
    assert restore_env(second, stored(capture_env(first, tmp_path)), tmp_path) is None
    assert_same(run(second, 25, 2), run(first, 25, 2))


@pytest.mark.parametrize(("env", "steps"), [(hiding.Curriculum, 0), (hiding.Curriculum, 2), (hiding.Script, 12)])
def test_tracking_that_begins_in_the_middle_of_an_episode(env, steps, tmp_path):
    first, second = (started(lambda: make_vec_env(env), tracked=False) for _ in range(2))
    run(first, 13, 1), track(first), track(first), run(first, steps, 2)
    assert restore_env(second, stored(capture_env(first, tmp_path)), tmp_path) is None
    assert_same(run(second, 25, 3), run(first, 25, 3))


def test_an_episode_that_began_unseen_resumes_only_where_the_script_has_played_it_again(tmp_path):
    first, again, fresh = (started(lambda: make_vec_env("LunarLander-v3"), tracked=False) for _ in range(3))
    run(first, 13, 1), run(again, 13, 1)
    data = stored(capture_env(first, tmp_path))
    assert restore_env(again, data, tmp_path) is None
    assert_same(run(again, 25, 2), run(first, 25, 2))
    with pytest.warns(ResumeWarning, match="began before checkpoints were asked for"):
        assert restore_env(fresh, data, tmp_path) is not None


def test_an_environment_that_saves_itself(tmp_path):
    first, second = (started(lambda: make_vec_env(hiding.SavesItself)) for _ in range(2))
    run(first, 13, 1)
    assert restore_env(second, stored(capture_env(first, tmp_path)), tmp_path) is None
    assert_same(run(second, 25, 2), run(first, 25, 2))


def test_an_environment_among_the_attributes_of_something_else(tmp_path):
    first, second = ({"env": started(lambda: VecNormalize(make_vec_env(hiding.Script)))} for _ in range(2))
    run(first["env"], 13, 1)
    state.restore(second, stored(state.capture(first, tmp_path)), tmp_path)
    assert_same(run(second["env"], 25, 2), run(first["env"], 25, 2))


@pytest.mark.parametrize("env", [hiding.Noisy, hiding.NoisyReward, hiding.NoisyReset])
def test_an_environment_that_is_not_deterministic_is_named_and_starts_anew(env, tmp_path):
    def make():
        return VecNormalize(VecMonitor(DummyVecEnv([hiding.Walk, env])))

    venv, data = interrupted(make, tmp_path)
    with pytest.warns(ResumeWarning, match=rf"new episodes start: env 1 \({env.__name__}\) gave another") as caught:
        observations = restore_env(venv, data, tmp_path)
    assert len(caught) == 1 and observations.shape == (2, 2)
    assert venv.obs_rms.count == pytest.approx(2 * 105, abs=0.01) and venv.episode_count == 2 * 11
    assert venv.get_attr("episodes") == [13, 13]
    assert [end[2] for end in run(venv, 9, 2)[-1][3:]] == [9, 9]


def test_a_function_that_a_callback_has_set_is_not_passed_over(tmp_path):
    def meddle(venv, step):
        venv.set_attr("shaping", hiding.Walk.extra)

    venv, data = interrupted(lambda: make_vec_env("CartPole-v1"), tmp_path, 5, meddle)
    with pytest.warns(ResumeWarning, match="Walk.extra, and a checkpoint holds no code"):
        assert restore_env(venv, data, tmp_path) is not None


def test_envpool_says_so_and_keeps_its_statistics(tmp_path):
    envpool = pytest.importorskip("envpool")

    def make():
        return VecNormalize(from_gymnasium(envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1)))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        venv, data = interrupted(make, tmp_path, 20)
    with pytest.warns(ResumeWarning, match="new episodes start: EnvPoolVecEnv"):
        assert restore_env(venv, data, tmp_path).shape == (2, 4)
    assert venv.obs_rms.count == pytest.approx(2 * 22, abs=0.01)


@pytest.mark.parametrize("other", [lambda: make_vec_env("CartPole-v1", 2), lambda: make_vec_env("Acrobot-v1")])
def test_another_environment_is_not_given_the_state(other, tmp_path):
    _, data = interrupted(lambda: make_vec_env("CartPole-v1"), tmp_path, 5)
    venv = started(other)
    with pytest.warns(ResumeWarning, match="is now .* and was"):
        assert restore_env(venv, data, tmp_path) is not None
    run(venv, 5, 1)


@pytest.mark.parametrize("env", [hiding.Iterator, hiding.Noisy])
def test_playing_again_doubles_no_monitor_row(env, tmp_path):
    options = {"monitor_dir": tmp_path, "monitor_kwargs": {"allow_early_resets": False}}
    venv, data = interrupted(partial(make_vec_env, env, **options), tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)
        assert (restore_env(venv, data, tmp_path) is None) == (env is hiding.Iterator)
    run(venv, 9, 2)
    assert venv.env_method("get_episode_lengths") == [[9] * 12]
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 2 + 12


def test_playing_again_films_nothing(tmp_path):
    pytest.importorskip("moviepy")
    asked = []

    class Filmed(hiding.Script):
        render_mode = "rgb_array"

    def film(env):
        return wrappers.RecordVideo(env, str(tmp_path / f"{len(asked)}"), episode_trigger=asked.append)

    venv, data = interrupted(partial(make_vec_env, Filmed, wrapper_class=film), tmp_path, 20)
    assert restore_env(venv, data, tmp_path) is None
    run(venv, 9, 2)
    assert asked == [0, 1, 2, 0, 3]


def test_an_endless_episode_takes_bounded_memory(long_run, monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "SHORT_TAPE", 1000)
    data = assert_resumes(lambda: DummyVecEnv([hiding.Endless]), tmp_path, before=1000, times=1)
    assert len(data["envs"][0]["journal"]["tape"]["calls"]) < 1000


def test_an_endless_episode_that_cannot_be_copied_is_given_up_at_the_limit(long_run, monkeypatch, tmp_path):
    class Endless(hiding.Script):
        length = None

    monkeypatch.setattr(journal, "SHORT_TAPE", 1000)
    monkeypatch.setattr(journal, "LONG_TAPE", 4000)
    assert_resumes(lambda: DummyVecEnv([Endless]), tmp_path, times=1)
    venv, data = interrupted(lambda: DummyVecEnv([Endless]), tmp_path, 500)
    assert len(data["envs"][0]["journal"]["tape"]["calls"]) < 4000
    with pytest.warns(ResumeWarning, match="holds a generator, and its episode is too long"):
        assert restore_env(venv, data, tmp_path) is not None


def test_capturing_changes_nothing(long_run, tmp_path):
    for env in ("BipedalWalker-v3", hiding.ScriptWithGlobalDraws):
        make = partial(make_vec_env, env)
        expected = run(started(make, tracked=False), 20, 1)
        assert_same(run(started(make), 20, 1, lambda venv, _: capture_env(venv, tmp_path)), expected)


def test_a_journal_does_not_count_as_the_users_code_nor_hide_it():
    plain, patched = make_vec_env("LunarLander-v3"), make_vec_env("LunarLander-v3")
    patched.envs[0].step = partial(patched.envs[0].step)
    track(plain), track(patched)
    assert JOURNAL in vars(plain.envs[0]) and runs_no_user_code(plain) and not runs_no_user_code(patched)
