import subprocess
import sys
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import vec_env as peer
from stable_baselines3.common.vec_env.base_vec_env import tile_images as peer_tile_images

from canter.common import vec_env as ours
from canter.common.vec_env import DummyVecEnv
from tests.envs.samples import Clock, Sampler, assert_close, run

VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (6, 5, 2), np.uint8)
BOTH = spaces.Dict(vector=VECTOR, image=IMAGE)


@pytest.mark.parametrize(
    "name, space, arguments",
    [
        ("VecFrameStack", VECTOR, [3]),
        ("VecFrameStack", VECTOR, [1]),
        ("VecFrameStack", IMAGE, [2]),
        ("VecFrameStack", spaces.Box(0, 255, (2, 6, 5), np.uint8), [4]),
        ("VecFrameStack", BOTH, [2, {"vector": None, "image": "first"}]),
        ("VecTransposeImage", IMAGE, []),
        ("VecTransposeImage", IMAGE, [True]),
        ("VecTransposeImage", BOTH, []),
        ("VecExtractDictObs", BOTH, ["image"]),
        ("VecMonitor", VECTOR, []),
        ("VecCheckNan", BOTH, [True]),
    ],
)
def test_wrappers_give_what_the_peers_do(name, space, arguments):
    envs = [partial(Sampler, space, spaces.Discrete(2), length) for length in (2, 5)]
    found, expected = (getattr(library, name)(library.DummyVecEnv(envs), *arguments) for library in (ours, peer))
    assert found.observation_space == expected.observation_space
    assert_close(run(found, 11), run_copying(expected, 11))


def run_copying(venv, steps):
    """`run`, for the peer's wrappers, some of which write into observations that they have handed out."""
    step, reset = venv.step, venv.reset
    venv.step, venv.reset = lambda actions: deepcopy(step(actions)), lambda: deepcopy(reset())
    return run(venv, steps)


def test_nested_images_are_stacked_and_transposed():
    venv = ours.VecTransposeImage(ours.VecFrameStack(DummyVecEnv([Sampler]), 2))
    observations, _, _, infos = run(venv, 3)[-1]
    frames = [np.moveaxis(shown["arm"][1]["camera"], 2, 0) for shown in venv.get_attr("shown")[0]]
    assert venv.observation_space["arm"][1]["camera"].shape == (6, 9, 8)
    assert_close(infos[0]["terminal_observation"]["arm"][1]["camera"], np.concatenate(frames[2:4]))
    assert_close(observations["arm"][1]["camera"][0], np.concatenate([0 * frames[4], frames[4]]))


def test_stacked_bounds_line_up_with_the_stacked_values():
    space = spaces.Box(np.float32([-1, -9]), np.float32([1, 9]))
    assert ours.VecFrameStack(DummyVecEnv([partial(Sampler, space)]), 2).observation_space.high.tolist() == [1, 9, 1, 9]


def test_a_nan_is_traced_to_the_model_or_the_env():
    class EndsBadly(Clock):
        def observe(self):
            return self.now * (np.inf if self.now[1] == 3 else 1), {}

    venv = ours.VecCheckNan(DummyVecEnv([Sampler]), raise_exception=True)
    with pytest.raises(ValueError, match=r"nan in actions\.move.*RL model"):
        venv.step({"move": np.array([[0, np.nan]]), "use": (np.zeros(1), np.zeros((1, 2)))})
    with pytest.warns(UserWarning, match="inf in terminal_observation.*the environment") as caught:
        run(ours.VecCheckNan(DummyVecEnv([EndsBadly])), 7)
    assert len(caught) == 1


def test_attributes_are_found_further_in_unless_two_layers_have_them():
    inner = ours.VecNormalize(DummyVecEnv([Clock]), gamma=0.5)
    outer = ours.VecCheckNan(inner)
    outer.reset()
    assert outer.gamma == 0.5 and outer.unwrapped is inner.venv
    assert outer.reset_infos[0]["now"].tolist() == [1, 0]
    assert peer.VecCheckNan(outer).gamma == 0.5
    with pytest.raises(AttributeError, match="ambiguous"):
        _ = ours.VecCheckNan(ours.VecNormalize(inner)).gamma
    with pytest.raises(TypeError, match="DummyVecEnv"):
        ours.VecNormalize(Clock())


class Brightening(Clock):
    render_mode = "rgb_array"
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def render(self):
        return np.full((15, 17, 3), 20 * self.steps_taken + self.length, np.uint8)


def test_frames_are_tiled_and_shown():
    pygame = pytest.importorskip("pygame")
    venv = DummyVecEnv([partial(Brightening, length) for length in range(1, 6)])
    sheet = peer_tile_images(venv.get_images())
    np.testing.assert_array_equal(venv.render(), sheet)
    venv.render("human")
    np.testing.assert_array_equal(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), sheet)
    with pytest.warns(UserWarning, match="render_mode"):
        assert DummyVecEnv([Clock]).render() is None


def test_clips_hold_the_frames_from_their_trigger_on(tmp_path):
    moviepy = pytest.importorskip("moviepy")
    venv = ours.VecVideoRecorder(DummyVecEnv([Brightening]), tmp_path, lambda step: step % 6 == 0, 3, "clip")
    run(venv, 7)
    venv.close()
    for name, steps in [("clip-step-0-to-step-3.mp4", [0, 1, 2, 3]), ("clip-step-6-to-step-9.mp4", [6, 7])]:
        with moviepy.VideoFileClip(tmp_path / name) as clip:
            assert [round(frame[5, 5, 0] / 20) for frame in clip.iter_frames()] == steps


def test_importing_loads_nothing_optional():
    script = (
        "import sys, canter.common.vec_env, canter.common.monitor, canter.common.env_checker, canter.envs.adapt;"
        "print({'pandas', 'matplotlib', 'cv2', 'moviepy', 'pygame', 'stable_baselines3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
