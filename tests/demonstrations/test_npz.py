import io
import zipfile

import cv2
import numpy as np
import pytest
from gymnasium import spaces

from canter.demonstrations import DemonstrationError, as_demonstrations

ARRAYS = dict(
    obs=np.arange(6.0).reshape(3, 2),
    actions=np.array([[1], [0], [1]]),
    rewards=np.array([[1.0], [2.0], [4.0]]),
    episode_returns=np.array([3.0, 4.0]),
    episode_starts=np.array([True, False, True]),
)


def saved(folder, **changes):
    np.savez(folder / "expert.npz", **{key: value for key, value in (ARRAYS | changes).items() if value is not None})
    return folder / "expert.npz"


def test_episodes_take_the_spaces_of_the_model(tmp_path):
    demos = as_demonstrations(path := saved(tmp_path), spaces.Box(-9, 9, (2,)), spaces.Discrete(2))
    assert (demos.returns.tolist(), demos.transitions().actions.tolist()) == ([3, 4], [1, 0, 1])
    assert demos.episodes[0].observations.tolist() == [[0, 1], [2, 3], [2, 3]]
    with pytest.raises(DemonstrationError, match=r"float64 of shape \(2,\), and should be"):
        as_demonstrations(path, spaces.Box(-9, 9, (3,)), spaces.Discrete(2))
    with pytest.raises(DemonstrationError, match=r"episode 0 of .*expert\.npz, actions has 1 at step 0"):
        as_demonstrations(path, spaces.Box(-9, 9, (2,)), spaces.Discrete(1))
    with pytest.raises(DemonstrationError, match="does not say what its spaces are"):
        as_demonstrations(path).save(tmp_path / "a.demo")


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_images_are_found_beside_the_file_as_opencv_wrote_them(tmp_path, channels):
    images = np.random.default_rng(0).integers(0, 256, (3, 5, 6, channels), np.uint8)
    (tmp_path / "recorded_images").mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(str(tmp_path / "recorded_images" / f"{index}.png"), image[..., ::-1] if channels == 3 else image)
    path = saved(tmp_path, obs=[rf"C:\elsewhere\recorded_images\{index}.png" for index in range(3)])
    np.testing.assert_array_equal(as_demonstrations(path).transitions().observations, images)
    (tmp_path / "recorded_images" / "2.png").unlink()
    with pytest.raises(DemonstrationError, match=r"at step 2, .* has no recorded_images/2\.png"):
        as_demonstrations(path)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(episode_starts=None), "it has no episode_starts"),
        (dict(rewards=np.zeros(2)), r"rewards has shape \(2,\)"),
        (dict(actions=np.array([{}, {}, {}])), "in key actions, there are pickled objects"),
    ],
)
def test_a_bad_key_is_named(tmp_path, changes, message):
    with pytest.raises(DemonstrationError, match=f"expert.npz: {message}"):
        as_demonstrations(saved(tmp_path, **changes))


def test_a_false_size_and_a_cut_are_refused(tmp_path):
    path, header = saved(tmp_path, obs=None), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, dict(descr="<f8", fortran_order=False, shape=(10**11,)))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("obs.npy", header.getvalue())
    with pytest.raises(DemonstrationError, match=r"in key obs, .* past the limit"):
        as_demonstrations(path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DemonstrationError, match=r"expert\.npz: it is damaged"):
        as_demonstrations(path)


def test_actions_on_another_scale_are_refused(tmp_path):
    path, seen = saved(tmp_path, actions=np.array([[0.5], [-2.0], [1.0]])), spaces.Box(-9, 9, (2,))
    assert as_demonstrations(path, seen, spaces.Box(-1.99999, 2, (1,))).n_steps == 3
    with pytest.raises(
        DemonstrationError, match=r"expert\.npz with this model: it has the action -2, which is outside"
    ):
        as_demonstrations(path, seen, spaces.Box(-1, 1, (1,)))
