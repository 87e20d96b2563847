import json
import shutil
import sys
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from canter.demonstrations import DemonstrationError, as_demonstrations
from tests.demonstrations.examples import SEEN, drawn, tiny

SAMPLE = Path(__file__).parent / "format_1-v0"
KEEPS_PIXELS = minari.__version__ != "0.5.3"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def stored(root):
    tiny().save(root / "tiny-v0")
    return root / "tiny-v0"


def edit_metadata(folder, **changes):
    file = folder / "data" / "metadata.json"
    metadata = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_itself_loads_what_is_written(root, data_format):
    demos = drawn(SEEN if KEEPS_PIXELS else SEEN["parts"])
    demos.save(root / "mine" / "mixed-v1", data_format=data_format, env_spec="CartPole-v1")
    dataset = minari.load_dataset("mine/mixed-v1")
    assert (dataset.id, dataset.total_steps, dataset.spec.env_spec.id) == ("mine/mixed-v1", 6, "CartPole-v1")
    assert (dataset.observation_space, dataset.action_space) == (demos.observation_space, demos.action_space)
    for theirs, ours in zip(dataset, demos.episodes, strict=True):
        np.testing.assert_equal((theirs.observations, theirs.actions, theirs.rewards), tuple(ours[:3]))
        assert (theirs.terminations[-1], theirs.truncations[-1]) == (ours.terminated, not ours.terminated)
    assert as_demonstrations("mine/mixed-v1").digest() == demos.digest()
    long_ones = dataset.filter_episodes(lambda episode: len(episode) > 1)
    assert as_demonstrations(long_ones).digest() == demos.select([0, 2]).digest()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_what_minari_made_is_read_and_split_at_terminations(data_format):
    images = np.arange(4, dtype=np.uint8)[:, None, None, None] * np.full((32, 32, 3), 60, np.uint8)
    episode = EpisodeBuffer(
        observations=images, actions=[0, 1, 0], rewards=[1, 2, 3], terminations=[0, 1, 0], truncations=[0, 0, 1]
    )
    kinds = dict(observation_space=spaces.Box(0, 255, (32, 32, 3), np.uint8), action_space=spaces.Discrete(2))
    minari.create_dataset_from_buffers("theirs-v0", [episode], data_format=data_format, **kinds)
    first, second = as_demonstrations("theirs-v0").episodes
    assert (first.actions.tolist(), first.terminated, second.rewards.tolist()) == ([0, 1], True, [3])
    np.testing.assert_allclose(second.observations, images[2:], atol=2)


def test_the_stored_sample_keeps_its_masks():
    assert as_demonstrations(SAMPLE).digest() == tiny().digest()


def test_a_brains_layout_is_remembered(root):
    torque = spaces.Box(0, 4, (1,))
    demos = drawn(spaces.Box(0, 1, (1,)), torque)
    demos.fitted_to_brain().save(root / "brain")
    back = as_demonstrations(root / "brain", demos.observation_space, torque)
    np.testing.assert_allclose(back.transitions().actions, demos.transitions().actions, atol=1e-6)


def test_nothing_is_downloaded_or_imported(stored, root, monkeypatch):
    with pytest.raises(FileNotFoundError, match="minari download mujoco/ant/expert-v0"):
        as_demonstrations("mujoco/ant/expert-v0")
    (root / "named_by_a_dataset.py").write_text("")
    monkeypatch.syspath_prepend(root)
    spec = json.dumps({"id": "X-v0", "entry_point": "named_by_a_dataset:X", "additional_wrappers": []})
    edit_metadata(stored, env_spec=spec)
    assert as_demonstrations(stored).n_steps == 3
    edit_metadata(stored, action_space=None)
    with pytest.raises(DemonstrationError, match="there is no action_space"):
        as_demonstrations(stored)
    assert "named_by_a_dataset" not in sys.modules


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda group: None, "in episode 1, .*actions"),
        (lambda group: group.create_dataset("actions", data=[7]), "in episode 1, actions has 7 at step 0"),
        (lambda group: group.create_dataset("actions", (10**10,), "i8", chunks=(8,)), "past the limit"),
        (lambda group: group.__setitem__("actions", h5py.ExternalLink("other.h5", "/")), "1/actions is a link"),
    ],
)
def test_damage_is_placed(stored, change, message):
    with h5py.File(stored / "data" / "main_data.hdf5", "a") as file:
        del file["episode_1/actions"]
        change(file["episode_1"])
    with pytest.raises(DemonstrationError, match=f"tiny-v0: .*{message}"):
        as_demonstrations(stored)


def test_cut_files_and_false_counts_are_refused(stored, root):
    edit_metadata(stored, total_steps=4)
    with pytest.raises(DemonstrationError, match="it has 3 steps"):
        as_demonstrations(stored)
    file = stored / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(DemonstrationError, match=r"in main_data\.hdf5"):
        as_demonstrations(stored)
    tiny().save(root / "arrow", data_format="arrow")
    shutil.rmtree(root / "arrow" / "data" / "1")
    with pytest.raises(DemonstrationError, match="in episode 1"):
        as_demonstrations(root / "arrow")


def test_only_a_dataset_is_ever_replaced(stored, root):
    (stored / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tiny().select([0]).save(stored)
    tiny().select([0]).save(stored, overwrite=True, data_format="arrow")
    assert as_demonstrations(stored).n_episodes == 1 and (stored / "notes.txt").exists()
    with pytest.raises(FileExistsError, match="not what would be written"):
        tiny().save(root, overwrite=True)
    assert [path.name for path in root.iterdir()] == ["tiny-v0"]


def test_a_missing_extra_is_named(stored, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"\[minari\]"):
        as_demonstrations(stored)
