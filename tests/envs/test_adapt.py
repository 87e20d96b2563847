import warnings

import gymnasium as gym
import pytest
from stable_baselines3.common import env_util as peer
from stable_baselines3.common.monitor import Monitor as PeerMonitor

from canter.common.env_util import make_vec_env, unwrap_wrapper
from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv, VecTransposeImage
from canter.envs.adapt import as_vec_env
from canter.envs.vec_monitor import is_monitored
from tests.envs.samples import Clock, Sampler, run


@pytest.fixture
def clock_id():
    gym.register("CanterClock-v0", Clock, disable_env_checker=True)
    yield "CanterClock-v0"
    del gym.registry["CanterClock-v0"]


def test_an_id_is_made_with_frames_where_the_env_has_them(clock_id):
    assert as_vec_env("CartPole-v1").render_mode == "rgb_array"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert as_vec_env(clock_id).render_mode is None


def test_an_id_registered_by_the_script_reaches_a_fresh_worker(clock_id):
    venv = make_vec_env(clock_id, vec_env_cls=SubprocVecEnv)
    assert venv.reset().tolist() == [[1, 0]]
    venv.close()


def test_a_mistyped_id_gets_the_nearest_match():
    with pytest.raises(gym.error.Error, match="Did you mean: `CartPole`"):
        as_vec_env("CartPol-v1")


def test_an_env_gets_one_monitor_and_says_so(capsys):
    assert run(as_vec_env(Clock(), verbose=1), 3)[-1][3][0]["episode"] == {"r": 6, "l": 3}
    assert "Monitor" in capsys.readouterr().out
    assert not is_monitored(as_vec_env(Clock(), monitor_wrapper=False))
    for kind in (Monitor, PeerMonitor):
        env = gym.Wrapper(kind(Clock()))
        assert as_vec_env(env).envs[0] is env
        assert unwrap_wrapper(env, Monitor) is env.env


def test_the_peers_vec_env_is_taken_as_it_is():
    venv = peer.make_vec_env("CartPole-v1")
    assert as_vec_env(venv) is venv
    assert is_monitored(venv)


def test_nested_images_are_transposed_once_unless_the_user_declined():
    venv = as_vec_env(Sampler())
    assert venv.reset()["arm"][1]["camera"].shape == (1, 3, 9, 8)
    assert as_vec_env(venv) is venv
    declined = VecTransposeImage(DummyVecEnv([Sampler]), skip=True)
    assert as_vec_env(declined) is declined


@pytest.mark.parametrize("thing", [Clock, None])
def test_what_is_no_environment_is_refused(thing):
    with pytest.raises(ValueError, match="not a Gymnasium environment"):
        as_vec_env(thing)
