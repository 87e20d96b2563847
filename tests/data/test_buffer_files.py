import copy
import io
import itertools
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common import buffers as peer

from canter.common.buffers import ReplayBuffer
from canter.data.replay import files, load_buffer, save_buffer
from canter.data.replay.infos import from_columns, to_columns
from canter.store.archive import save_archive
from canter.store.errors import ArchiveError, UntrustedError
from tests.data import test_her as her
from tests.data.naive import ACTIONS, VECTOR, fill, image, seeded, steps
from tests.data.test_replay_buffer import make

FORMAT_1 = Path(__file__).with_name("replay_buffer_format_1.zip")


class Tagged(ReplayBuffer):
    def __init__(self, tag):
        super().__init__(8, VECTOR, ACTIONS)
        self.tag, self.ages = tag, np.ones(8)


def through_a_file(buffer, **options):
    save_buffer(buffer, file := io.BytesIO())
    file.seek(0)
    return load_buffer(file, device="cpu", **options)


COPIES = {"file": through_a_file, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("count", [0, 4, 23])
@pytest.mark.parametrize(("name", "once"), [("vector", False), ("nested", True), ("frames last", False)])
def test_a_copy_carries_on_as_the_original_would(how, count, name, once):
    buffer, naive, stream = make(name, 9, 2, optimize_memory_usage=once, n_steps=2, prioritized=True, beta=lambda p: p)
    buffer.beta = 0.5 if how == "pickle" else buffer.beta
    fill(buffer, stream, count, naive)
    buffer.update_priorities([0, 3], [4.0, 0.1])
    twin = COPIES[how](buffer)
    for step in itertools.islice(stream, 11):
        naive.steps.append(step)
        for one in (twin, buffer):
            one.add(*step)
            one.progress_remaining = 0.3
        batch = seeded(twin).sample(40)
        torch.testing.assert_close(batch, seeded(buffer).sample(40))
    naive.check(batch)


@pytest.mark.parametrize("how", COPIES)
def test_hindsight_comes_back_without_its_environment(how):
    buffer = her.make(20, 2, copy_info_dict=True, goal_selection_strategy="episode")
    fill(buffer, her.goal_steps(2), 15)
    twin = COPIES[how](buffer)
    assert twin.env is None and buffer.env is not None
    twin.set_env(buffer.env)
    torch.testing.assert_close(seeded(twin).sample(50), seeded(buffer).sample(50))


def test_infos_of_any_make_come_back_the_same():
    odd = [
        1,
        2.0,
        True,
        "a",
        "b\0",
        None,
        2**70,
        np.float32(1),
        np.ones(2),
        np.ones(3),
        np.array(1),
        [1],
        {},
        {1: {2: 3}},
    ]
    infos = [{"x": value} for value in odd] * 2 + [{}, {"y": 1, "x": 2}]
    assert repr(from_columns(to_columns(infos))) == repr(infos)
    assert len(to_columns([{"a": 1, "b": np.ones(2)}] * 1000)) == 1


def sample_for_format_1():
    buffer, naive, stream = make(
        "nested", 6, 2, optimize_memory_usage=True, n_steps=2, prioritized=True, alpha=1, eps=1
    )
    fill(buffer, stream, 4, naive)
    buffer.update_priorities([1], [2.0])
    return buffer, naive, stream


def test_a_file_of_the_first_format_opens():
    buffer, (_, naive, stream) = seeded(load_buffer(FORMAT_1, device="cpu")), sample_for_format_1()
    assert buffer.get_priorities()[0].tolist() == pytest.approx([1, 3])
    for _ in range(3):
        assert len(set(naive.check(buffer.sample(300)))) == 2 * len(naive.times())
        fill(buffer, stream, 3, naive)


@pytest.mark.parametrize("frames", [None, 4])
def test_only_the_filled_part_is_written_and_nothing_is_held_twice(tmp_path, frames):
    buffer = ReplayBuffer(2000, image(4, 64, 64), ACTIONS, frame_stack=frames)
    buffer.add(*next(steps(buffer.observation_space, 1, 0)))
    save_buffer(buffer, tmp_path / "one")
    assert (tmp_path / "one.pkl").stat().st_size < 100_000
    fill(buffer, itertools.cycle(itertools.islice(steps(buffer.observation_space, 1, 0), 20)), 1200)
    tracemalloc.start()
    try:
        save_buffer(buffer, tmp_path / "many")
        assert tracemalloc.get_traced_memory()[1] < 5e6
        loaded = load_buffer(tmp_path / "many", device="cpu")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held > 3e7 and peak - held < 1e7
    np.testing.assert_array_equal(loaded.next_observations[1190:1210], buffer.next_observations[1190:1210])


@pytest.mark.parametrize(("name", "written"), [("a", "a.pkl"), ("a.zip", "a.zip"), ("lr_0.1", "lr_0.1.pkl")])
def test_the_name_given_to_save_loads(tmp_path, name, written):
    save_buffer(Tagged(0), tmp_path / "new" / name)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [written]
    assert type(load_buffer(str(tmp_path / "new" / name), device="cpu")) is Tagged


def test_a_subclass_keeps_its_attributes_and_code_needs_trust():
    loaded = through_a_file(Tagged({"a": 1}))
    assert loaded.tag == {"a": 1} and loaded.ages.tolist() == [1] * 8
    with pytest.raises(UntrustedError, match="tag"):
        through_a_file(Tagged(abs))
    assert through_a_file(Tagged(abs), trust=True).tag is abs
    assert through_a_file(Tagged(abs), custom_objects={"tag": 1}).tag == 1


def test_the_peers_buffer_is_saved_too():
    buffer = peer.NStepReplayBuffer(8, VECTOR, ACTIONS, "cpu")
    fill(buffer, steps(VECTOR, 1, 0), 5)
    loaded = through_a_file(through_a_file(buffer))
    assert type(loaded) is type(buffer) and loaded.can_sample()
    torch.testing.assert_close(loaded._get_samples(np.arange(5)), buffer._get_samples(np.arange(5)))


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    save_buffer(Tagged(1), tmp_path / "buffer")
    with pytest.raises(TypeError, match="Cannot save tag"):
        save_buffer(Tagged(step for step in ()), tmp_path / "buffer")
    assert load_buffer(tmp_path / "buffer", device="cpu").tag == 1


def test_files_that_are_not_right_say_why(tmp_path, monkeypatch):
    def refused(message, data=None, **options):
        if data is not None:
            path.write_bytes(data)
        with pytest.raises(ArchiveError, match=message):
            load_buffer(path, device="cpu", **options)

    path, good = tmp_path / "buffer.pkl", FORMAT_1.read_bytes()
    refused("looks like a pickle", pickle.dumps(Tagged(1)))
    refused("truncated", good[:-100])
    refused("damaged", good[:-400] + bytes([good[-400] ^ 1]) + good[-399:])
    refused("Observation spaces do not match", good, fit=Tagged(0))
    refused("filled by 2 environments", fit=make("nested", 4, 3)[0])
    save_archive(path, "model", {})
    refused("holds a model, not a replay buffer")
    save_archive(path, files.KIND, {":version": 1, ":foreign": False, ":class": dict})
    refused("does not derive from")
    for name, value, message in [
        ("pos", 99, "position"),
        ("rewards", np.zeros((8, 2)), "shape"),
        ("add", 1, "methods"),
    ]:
        setattr(buffer := Tagged(0), name, value)
        save_buffer(buffer, path)
        refused(message)
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 2)
        save_buffer(Tagged(0), path)
    refused("newer canter")
