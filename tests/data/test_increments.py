import collections
import dataclasses
import io
import itertools
import mmap
import os
import shutil
import signal
import sys
import threading
import time
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import buffers as peer

from canter import DQN, replay
from canter.common.buffers import ReplayBuffer
from canter.data.replay import blocks, increments, journal
from canter.data.replay.increments import BufferCheckpoints
from canter.data.replay.make import adopt
from canter.data.replay.virtual import VirtualArray
from canter.store.archive import load_archive, save_archive
from canter.store.errors import ArchiveError
from canter.store.state import ResumeWarning, capture_attributes, restore_attributes
from tests.data import test_her as her
from tests.data.naive import ACTIONS, VECTOR, fill, image, sampling_step, seeded, steps
from tests.data.test_replay_buffer import make

FORMAT_1 = Path(__file__).with_name("buffer_checkpoint_format_1.zip")
WIDE = spaces.Box(0, 5, (64,), np.float32)
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads Linux's accounts")


@pytest.fixture
def tiny(monkeypatch):
    """Blocks, files and the search for edits so small that a buffer of a few rows counts as a large one."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)
    monkeypatch.setattr(blocks._Bytes, "length", 16)
    monkeypatch.setattr(blocks, "BLOCK_OBJECTS", 1)
    monkeypatch.setattr(blocks._Infos, "length", 1)
    monkeypatch.setattr(blocks._Bytes, "always_compared", 1)
    monkeypatch.setattr(blocks._Infos, "always_compared", 1)
    monkeypatch.setattr(journal, "FILE_BLOCKS", 256)
    monkeypatch.setattr(increments, "SEARCH_SHARE", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def hurried(monkeypatch):
    """Real blocks, of which a search for edits sees only 64 in an array."""
    monkeypatch.setattr(blocks._Bytes, "always_compared", 64)
    monkeypatch.setattr(increments, "SEARCH_SHARE", 0)


def stored(data):
    save_archive(file := io.BytesIO(), "model", {"data": data})
    assert not [name for name in zipfile.ZipFile(file).namelist() if "pickles" in name]
    return load_archive(file, "model")["data"]


def contents(value):
    """All that a buffer holds, found without the code under test."""
    if isinstance(value, VirtualArray):
        return np.asarray(value).tobytes(), value.slots.tobytes(), value.pool.counts[1:], list(value.pool._free)
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.dtype == object else (value.shape, value.dtype, value.tobytes())
    if isinstance(value, dict):
        return {key: contents(part) for key, part in value.items()}
    if isinstance(value, tuple | list | collections.deque):
        return [contents(part) for part in value]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "buffer_size") or hasattr(value, "minima"):
        others = ("_runtime", "_noise", "_reader", "_drawn", "env", "beta")
        return contents({name: x for name, x in vars(value).items() if name not in others and not callable(x)})
    return value


def restored(folder, data, fresh):
    checkpoints = BufferCheckpoints(folder)
    checkpoints.verify(data := stored(data))
    checkpoints.restore(fresh, data)
    return fresh


def play(folder, build, stream, moves):
    """One buffer is never saved. The other is saved after each move, and now and then replaced by its checkpoint."""
    straight, resumed, checkpoints, kept = build(), build(), BufferCheckpoints(folder), []
    for number, (move, is_killed) in enumerate(moves):
        added = list(itertools.islice(stream, move if type(move) is int else 3))
        if move == "replace":
            straight, resumed = build(), build()
        batches = []
        for buffer in (straight, resumed):
            fill(buffer, added, len(added))
            if move == "reset":
                buffer.reset()
                fill(buffer, added, 1)
            elif move == "cut":
                buffer.end_episodes()
            elif move == "relabel":
                buffer.rewards[0] = -buffer.rewards[0]
            elif move == "learn" and buffer.can_sample() and buffer.size() > 1:
                np.random.seed(number)
                batches.append(batch := seeded(buffer, number).sample(5))
                if getattr(buffer, "prioritized", False):
                    buffer.update_priorities(batch.indices, batch.rewards * 9)
        torch.testing.assert_close(batches[:1], batches[1:], rtol=0, atol=0)
        kept = [*kept[-1:], (checkpoints.save(resumed), contents(straight))]
        checkpoints.prune([data for data, _ in kept])
        assert contents(resumed) == contents(straight)
        if is_killed:
            checkpoints = BufferCheckpoints(folder)
            checkpoints.restore(resumed := build(), stored(kept[-1][0]))
    for data, expected in kept:
        assert contents(restored(folder, data, build())) == expected


def histories(*moves):
    one = st.integers(0, 4) | st.integers(0, 30) | st.sampled_from(["cut", "relabel", "learn", "replace", *moves])
    return st.lists(st.tuples(one, st.booleans()), min_size=3, max_size=7)


FEW = settings(
    max_examples=max(settings.default.max_examples // 4, 1), suppress_health_check=["function_scoped_fixture"]
)


@pytest.mark.parametrize("name", ["vector", "scalar", "frames last", "nested"])
@FEW
@given(
    rows=st.integers(2, 14),
    n_envs=st.integers(1, 3),
    options=st.fixed_dictionaries(
        dict(n_steps=st.sampled_from([1, 3]), optimize_memory_usage=st.booleans(), prioritized=st.booleans())
    ),
    moves=histories("reset"),
)
def test_a_resumed_buffer_is_one_that_was_never_saved(tiny, tmp_path_factory, name, rows, n_envs, options, moves):
    stream = make(name, rows, n_envs, **options)[2]
    play(tmp_path_factory.mktemp("parts"), lambda: make(name, rows, n_envs, **options)[0], stream, moves)


@FEW
@given(
    rows=st.integers(2, 14),
    n_envs=st.integers(1, 2),
    options=st.fixed_dictionaries(
        dict(optimize_memory_usage=st.booleans(), prioritized=st.booleans(), copy_info_dict=st.booleans())
    ),
    moves=histories("reset"),
)
def test_so_is_one_with_hindsight(tiny, tmp_path_factory, rows, n_envs, options, moves):
    play(tmp_path_factory.mktemp("parts"), lambda: her.make(rows, n_envs, **options), her.goal_steps(n_envs), moves)


def peers_hindsight():
    env = stable_baselines3.common.vec_env.DummyVecEnv([her.Distance])
    return stable_baselines3.HerReplayBuffer(40, her.SPACE, ACTIONS, env, "cpu", 2, copy_info_dict=True)


PEERS = {
    "plain": (lambda: peer.ReplayBuffer(40, VECTOR, ACTIONS, "cpu", 2), VECTOR),
    "once": (lambda: peer.ReplayBuffer(40, VECTOR, ACTIONS, "cpu", 2, True, False), VECTOR),
    "n steps": (lambda: peer.NStepReplayBuffer(40, VECTOR, ACTIONS, "cpu", 2), VECTOR),
    "hindsight": (peers_hindsight, None),
}


@pytest.mark.parametrize("name", PEERS)
def test_so_is_one_of_the_peers_which_does_not_count_its_laps(tiny, tmp_path, name):
    build, space = PEERS[name]
    moves = [(3, False), (9, True), ("learn", False), (20, True), ("cut", False), (43, True), ("learn", True)]
    play(tmp_path, lambda: adopt(build()), steps(space, 2, 0) if space else her.goal_steps(2), moves)


def test_masks_and_a_pool_that_has_grown(tiny, tmp_path):
    def build():
        return ReplayBuffer(40, image(4, 5, 5), spaces.Discrete(3), "cpu", masked=True, frame_stack=4)

    buffer, checkpoints, rng = build(), BufferCheckpoints(tmp_path), np.random.default_rng(0)
    pool = buffer.observations.pool
    pool.items = pool.items[:8].copy()
    for count, step in enumerate(itertools.islice(steps(buffer.observation_space, 1, 0), 50)):
        buffer.add(*step._replace(action=np.ones(1)), action_masks=rng.random((1, 3)) < 0.5)
        if count % 7 == 0:
            assert contents(restored(tmp_path, checkpoints.save(buffer), build())) == contents(buffer)
    assert len(pool.items) > 200


def test_a_program_that_was_recorded_before_the_restore_goes_on_with_the_restored_priorities(tmp_path):
    def learn(sampler, state):
        batch = sampler.sample(state, 8)
        sampler.update_priorities(state, batch.indices, batch.rewards * 5)
        return batch.indices

    (buffer, _, stream), fresh = make("vector", 50, 2, prioritized=True), make("vector", 50, 2, prioritized=True)[0]
    fill(fresh, steps(VECTOR, 2, 1), 45)
    fill(buffer, stream, 20)
    noise, checkpoints, rewards = replay.Noise(0), BufferCheckpoints(tmp_path), fresh.rewards
    program = replay.Runtime("replay").step("learn", learn, noise=noise)
    checkpoints.save(buffer)
    for one in (buffer, buffer, fresh):
        program(one.sampler(), one.sampler_state())
    fill(buffer, stream, 3)  # which have no priority yet
    restored(tmp_path, checkpoints.save(buffer), fresh)
    assert fresh.rewards is rewards and contents(fresh) == contents(buffer)
    batches = [sampling_step("eager")(one.sampler(), one.sampler_state(), 30) for one in (buffer, fresh)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


@dataclasses.dataclass
class Note:
    words: list


class Reservoir(ReplayBuffer):
    """Writes where it likes, and keeps things of its own."""

    def __init__(self):
        super().__init__(300, WIDE, ACTIONS, "cpu")
        self.rng, self.recent, self.notes = np.random.default_rng(0), collections.deque(maxlen=3), []
        self.ages, self.alias = np.ones((300, 40)), self.actions
        self.halves = {"first": self.observations[:, :, :32], "seen": np.zeros(3000)}

    def add(self, obs, *step):
        self.recent.append(obs)
        self.notes.append(Note([len(self.notes)]))
        if not self.full:
            return super().add(obs, *step)
        row = self.rng.integers(300)
        self.observations[row], self.ages[: row + 30] = obs, 0
        self.late = np.arange(2000 + len(self.notes))


def test_a_subclass_with_arrays_and_an_add_of_its_own(tiny, tmp_path):
    buffer, stream, checkpoints = Reservoir(), steps(WIDE, 1, 0), BufferCheckpoints(tmp_path)
    for count in (300, 1, 1):
        fill(buffer, stream, count)
        data = checkpoints.save(buffer)
    twin = restored(tmp_path, data, Reservoir())
    assert contents(twin) == contents(buffer) and {"ages", "late"} < set(data["arrays"])
    assert twin.alias is twin.actions and np.shares_memory(twin.halves["first"], twin.observations)


class Hooked(ReplayBuffer):
    _not_state = ("cache",)

    def __init__(self, owner):
        super().__init__(300, WIDE, ACTIONS, "cpu")
        self.cache, self.owner, self.counter = np.zeros(5000), owner, itertools.count()

    def _capture_state(self, folder):
        self.counter = itertools.count(count := next(self.counter))
        return count, capture_attributes(self, folder)

    def _restore_state(self, data, folder):
        self.counter = itertools.count(data[0])
        restore_attributes(self, data[1], folder)


def test_a_subclass_may_say_what_its_state_is(tmp_path):
    buffer, twin = Hooked(Note([1])), Hooked(Note([2]))
    fill(buffer, steps(WIDE, 1, 0), 5)
    buffer.cache[:], _ = 1, next(buffer.counter)
    data = BufferCheckpoints(tmp_path, apart=[buffer.owner]).save(buffer)
    save_archive(file := io.BytesIO(), "model", data)
    restored(tmp_path, data, twin)
    assert (twin.pos, next(twin.counter), twin.cache.any(), twin.owner) == (5, 1, False, Note([2]))
    assert contents(twin.observations) == contents(buffer.observations) and len(file.getvalue()) < 20_000


def test_a_buffer_may_be_replaced_by_one_of_other_options_but_not_of_another_class(tmp_path):
    checkpoints, (old, _, stream) = BufferCheckpoints(tmp_path), make("nested", 9, 1)
    fill(old, stream, 5)
    checkpoints.save(old)
    new = make("nested", 20, 1, optimize_memory_usage=True, prioritized=True)[0]
    fill(new, stream, 12)
    twin = restored(tmp_path, data := checkpoints.save(new), make("nested", 9, 1)[0])
    for step in itertools.islice(stream, 15):
        twin.add(*step), new.add(*step)
    assert contents(twin) == contents(new)
    with pytest.raises(ArchiveError, match="it is a ReplayBuffer, and the model has a Reservoir"):
        restored(tmp_path, data, Reservoir())


def test_infos_of_any_make_are_kept_or_named(tmp_path):
    buffer, checkpoints = her.make(copy_info_dict=True), BufferCheckpoints(tmp_path)
    fill(buffer, her.goal_steps(1), 40)
    checkpoints.save(buffer)
    buffer.infos[2, 0].update(note=Note([1, None]), pair=(np.ones(2), "a"), nothing=None)
    assert contents(restored(tmp_path, checkpoints.save(buffer), her.make())) == contents(buffer)
    buffer.infos[3, 0]["lock"] = threading.Lock()
    with pytest.warns(ResumeWarning, match="infos held _thread:lock"):
        twin = restored(tmp_path, checkpoints.save(buffer), her.make())
    assert twin.infos[3, 0] == buffer.infos[3, 0] | {"lock": None}


def wide(rows=20_000, cls=ReplayBuffer, filled=None):
    """625 blocks in each array of observations."""
    buffer = cls(rows, WIDE, ACTIONS, "cpu")
    buffer.pos = rows - 5000 if filled is None else filled
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        array[: buffer.pos] = np.random.default_rng(0).random(array[: buffer.pos].shape, np.float32)
    return buffer


def is_saved(folder, data, buffer):
    return contents(restored(folder, data, wide(buffer.buffer_size, type(buffer), 0))) == contents(buffer)


EDITS = {
    "one reward": lambda buffer: buffer.rewards.__setitem__(7777, 3),
    "the signs of two rewards": lambda buffer: np.negative(buffer.rewards[1:4:2], out=buffer.rewards[1:4:2]),
    "many observations": lambda buffer: buffer.observations[4000:5000].fill(1),
    "the episode in progress": lambda buffer: buffer.observations[14_900].fill(1),
    "a new array": lambda buffer: setattr(
        buffer, "observations", np.where(np.arange(20_000)[:, None, None] == 7777, 1, buffer.observations)
    ),
    "another dtype": lambda buffer: setattr(buffer, "observations", buffer.observations.astype(np.float16)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_old_rows_is_in_the_next_checkpoint(hurried, tmp_path, edit):
    buffer, checkpoints = wide(), BufferCheckpoints(tmp_path)
    checkpoints.save(buffer)
    fill(buffer, steps(WIDE, 1, 0), 3)
    EDITS[edit](buffer)
    assert is_saved(tmp_path, checkpoints.save(buffer), buffer)


def test_a_lone_edit_of_a_large_array_is_found_in_turn_and_later_ones_at_once(hurried, tmp_path):
    buffer, checkpoints = wide(), BufferCheckpoints(tmp_path)
    first = checkpoints.save(buffer)
    buffer.observations[7777] = 1
    assert checkpoints.save(buffer)["files"] == first["files"]  # the limit that the manual states
    for _ in range(7):
        data = checkpoints.save(buffer)
    assert is_saved(tmp_path, data, buffer)
    (checkpoints := BufferCheckpoints(tmp_path)).restore(buffer := wide(filled=0), data)
    buffer.observations[7777] = 2
    assert is_saved(tmp_path, checkpoints.save(buffer), buffer)


@pytest.mark.parametrize("thorough", [True, False])
def test_given_the_time_a_save_finds_any_edit(hurried, monkeypatch, tmp_path, thorough):
    buffer, checkpoints = wide(), BufferCheckpoints(tmp_path)
    checkpoints.save(buffer)
    buffer.observations[7777] = 1
    checkpoints._saved_at -= 1e6
    monkeypatch.setattr(increments, "SEARCH_SHARE", 0 if thorough else 0.01)
    assert is_saved(tmp_path, checkpoints.save(buffer, thorough=thorough), buffer)


@pytest.mark.parametrize("name", ["frames first", "vector"])
def test_an_edit_of_observations_that_are_stored_once_is_never_missed(tiny, tmp_path, name):
    (buffer, _, stream), checkpoints = make(name, 40, 1, optimize_memory_usage=True), BufferCheckpoints(tmp_path)
    fill(buffer, stream, 30)
    for value in (9, 8):  # the second takes the slot that the first had
        checkpoints.save(buffer)
        for _ in range(2):
            buffer.next_observations[11] = 7
            buffer.next_observations[11] = value
    twin = restored(tmp_path, checkpoints.save(buffer), make(name, 40, 1, optimize_memory_usage=True)[0])
    assert contents(twin) == contents(buffer)


@pytest.mark.parametrize("frames", [None, 4])
def test_a_save_reads_and_writes_little_more_than_what_is_new(hurried, monkeypatch, tmp_path, frames):
    def build():
        return ReplayBuffer(1000, image(4, 64, 64), ACTIONS, "cpu", frame_stack=frames)

    buffer, checkpoints, read = build(), BufferCheckpoints(tmp_path), []
    stream = itertools.cycle(itertools.islice(steps(buffer.observation_space, 1, 0, {(4, 64, 64): (4, 0)}), 23))
    fill(buffer, stream, 995)
    monkeypatch.setattr(journal, "FILE_BLOCKS", 128)
    tracemalloc.start()
    try:
        data = checkpoints.save(buffer)
        (checkpoints := BufferCheckpoints(tmp_path)).restore(buffer, data)
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()
    before = set(tmp_path.iterdir())
    fill(buffer, stream, 10)
    digest = blocks.xxh3_64_intdigest
    monkeypatch.setattr(blocks, "xxh3_64_intdigest", lambda block: read.append(len(block)) or digest(block))
    data = checkpoints.save(buffer)
    assert sum(path.stat().st_size for path in set(tmp_path.iterdir()) - before) < (2e5 if frames else 4.2e5)
    assert sum(read) < (1e6 if frames else 3e6)
    assert contents(restored(tmp_path, data, build())) == contents(buffer)


@needs_fork
@pytest.mark.parametrize("frames", [None, 4])
def test_pages_that_no_step_has_reached_are_neither_read_nor_written(tmp_path, frames):
    def is_mapped(array):
        with open("/proc/self/pagemap", "rb") as pages:
            pages.seek(array[len(array) // 2].ctypes.data // mmap.PAGESIZE * 8)
            return bool(pages.read(8)[7] & 0x80)

    buffer, fresh = (ReplayBuffer(20_000, image(4, 64, 64), ACTIONS, "cpu", frame_stack=frames) for _ in range(2))
    fill(buffer, steps(buffer.observation_space, 1, 0), 5)
    (checkpoints := BufferCheckpoints(tmp_path)).save(buffer)
    restored(tmp_path, checkpoints.save(buffer, thorough=True), fresh)
    arrays = [one.observations.pool.items if frames else one.observations for one in (buffer, fresh)]
    assert not any(map(is_mapped, arrays)) and is_mapped(arrays[1][:2])


def test_disk_space_and_files_stay_bounded(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(blocks._Bytes, "always_compared", 4096)
    buffer, stream = ReplayBuffer(100, WIDE, ACTIONS, "cpu", prioritized=True), steps(WIDE, 1, 0)
    checkpoints, kept, rng = BufferCheckpoints(tmp_path), [], np.random.default_rng(0)
    whole = (buffer.observations.nbytes * 2 + 100 * 28) // 16
    for _ in range(250):
        fill(buffer, stream, 1)
        buffer.rewards[rng.integers(buffer.size(), size=3)] += 1
        buffer.observations[rng.integers(buffer.size(), size=6)] += 1
        kept = [*kept[-1:], checkpoints.save(buffer, thorough=True)]
        checkpoints.prune(kept)
        held = {name: count for data in kept for _, name, _, count in data["files"]}
        assert set(held) == set(os.listdir(tmp_path)) and sum(held.values()) < 2.2 * whole and len(held) < 45
    assert contents(restored(tmp_path, kept[-1], ReplayBuffer(100, WIDE, ACTIONS, "cpu"))) == contents(buffer)


def test_many_small_saves_are_merged_without_writing_everything_again(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    buffer, checkpoints, written = wide(filled=0), BufferCheckpoints(tmp_path), {}
    for _ in range(150):
        buffer.observations[buffer.pos : buffer.pos + 128] = 1
        buffer.pos += 128
        data = checkpoints.save(buffer)
        written |= {name: count for _, name, _, count in data["files"]}
        assert len(data["files"]) <= 16
    assert sum(written.values()) < 5 * 600 and is_saved(tmp_path, data, buffer)


def flip(path, place):
    raw = bytearray(path.read_bytes())
    raw[int(place * len(raw))] ^= 4
    path.write_bytes(raw)


DAMAGE = {
    "missing": lambda path, other: path.unlink(),
    "empty": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: os.truncate(path, 5000),
    "a bit in the blocks": lambda path, other: flip(path, 0.5),
    "a bit in the manifest": lambda path, other: flip(path, 0.004),
    "another file": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_file_is_named_and_the_checkpoint_before_goes_on(tmp_path, how):
    buffer, checkpoints = wide(2000, filled=1000), BufferCheckpoints(tmp_path)
    older, expected = checkpoints.save(buffer), contents(buffer)
    (old_file,) = tmp_path.iterdir()
    fill(buffer, steps(WIDE, 1, 0), 20)
    newer = checkpoints.save(buffer)
    (new_file,) = set(tmp_path.iterdir()) - {old_file}
    DAMAGE[how](new_file, old_file)
    checkpoints, buffer = BufferCheckpoints(tmp_path), wide(2000, filled=0)
    for attempt in (checkpoints.verify, lambda data: checkpoints.restore(buffer, data)):
        with pytest.raises(ArchiveError, match=new_file.name):
            attempt(newer)
    checkpoints.restore(buffer, older)
    assert contents(buffer) == expected
    fill(buffer, steps(WIDE, 1, 1), 20)
    checkpoints.prune([older, data := checkpoints.save(buffer)])
    assert is_saved(tmp_path, data, buffer) and not new_file.exists()


def test_a_save_makes_up_for_files_that_have_gone(tmp_path):
    """As when the checkpoint that was to name them could not be written, and they were pruned."""
    buffer, checkpoints = wide(2000, filled=1000), BufferCheckpoints(tmp_path)
    first = checkpoints.save(buffer)
    fill(buffer, steps(WIDE, 1, 0), 200)
    checkpoints.save(buffer)
    (other := tmp_path / "env-3.zip").touch()
    checkpoints.prune([first, None])
    assert is_saved(tmp_path, checkpoints.save(buffer), buffer) and other.exists()


@needs_fork
def test_a_full_disk_loses_nothing(hurried, tmp_path):
    import resource

    buffer, checkpoints, stream = wide(), BufferCheckpoints(tmp_path), steps(WIDE, 1, 0)
    older, expected = checkpoints.save(buffer), contents(buffer)
    fill(buffer, stream, 500)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="buffer-000002"):
            checkpoints.save(buffer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(restored(tmp_path, older, wide(filled=0))) == expected
    fill(buffer, stream, 1)
    assert is_saved(tmp_path, checkpoints.save(buffer), buffer)


@needs_fork
def test_a_kill_at_any_moment_leaves_both_checkpoints(monkeypatch, tmp_path):
    def numbered():
        return sorted(tmp_path.glob("checkpoint-*.zip"))[-2:]

    def advance(buffer, until):
        while buffer._added < until:
            buffer.add(*script[buffer._added % len(script)])

    def run():
        buffer, checkpoints = wide(500, filled=0), BufferCheckpoints(parts)
        kept = [load_archive(path, "model") for path in numbered()]
        if kept:
            checkpoints.restore(buffer, kept[-1])
        while True:
            advance(buffer, buffer._added + 70)
            kept = [*kept[-1:], checkpoints.save(buffer)]
            save_archive(tmp_path / f"checkpoint-{buffer._added:09d}.zip", "model", kept[-1])
            checkpoints.prune(kept)

    monkeypatch.setattr(journal, "FILE_BLOCKS", 4)
    parts, script, straight = tmp_path / "parts", list(itertools.islice(steps(WIDE, 1, 0), 77)), wide(500, filled=0)
    expected = {}
    for delay in np.random.default_rng(0).random(12) * 0.03:
        before = numbered()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            try:
                run()
            finally:
                os._exit(1)
        while numbered() == before and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.002)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        for path in numbered():
            if path not in expected:
                advance(straight, int(path.stem[-9:]))
                expected[path] = contents(straight)
            assert contents(restored(parts, load_archive(path, "model"), wide(500, filled=0))) == expected[path]


def test_training_goes_on_to_the_same_bits_from_a_restored_buffer(tmp_path):
    def trained(is_restored):
        options = dict(n_steps=3, prioritized_replay=True, policy_kwargs=dict(net_arch=[8]), seed=0, backend="eager")
        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=90, learning_starts=20, **options)
        checkpoints = BufferCheckpoints(tmp_path)
        for _ in range(3):
            model.learn(40, reset_num_timesteps=False)
            if is_restored:
                model.replay_buffer = restored(tmp_path, checkpoints.save(model.replay_buffer), model._make_buffer())
        return model.policy.state_dict()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def samples_for_format_1():
    nested, _, stream = make("nested", 6, 2, optimize_memory_usage=True, n_steps=2, prioritized=True, alpha=1, eps=1)
    hindsight = her.make(6, copy_info_dict=True)
    return {"nested": (nested, stream), "hindsight": (hindsight, her.goal_steps(1))}


def write_format_1(folder):
    """How the sample was made."""
    for name, (buffer, stream) in samples_for_format_1().items():
        checkpoints = BufferCheckpoints(folder / name)
        for _ in range(2):
            fill(buffer, stream, 4)
            checkpoints.prune([data := checkpoints.save(buffer)])
        save_archive(folder / name / "data.zip", "model", data)
    shutil.make_archive(FORMAT_1.with_suffix(""), "zip", folder)


@pytest.mark.parametrize("name", ["nested", "hindsight"])
def test_checkpoints_of_the_first_format_open_and_a_newer_one_says_so(tmp_path, name):
    shutil.unpack_archive(FORMAT_1, tmp_path)
    (buffer, stream), (fresh, _) = samples_for_format_1()[name], samples_for_format_1()[name]
    fill(buffer, stream, 8)
    data = load_archive(tmp_path / name / "data.zip", "model")
    assert contents(restored(tmp_path / name, data, fresh)) == contents(buffer)
    with pytest.raises(ArchiveError, match="format 2, from a newer canter"):
        BufferCheckpoints(tmp_path / name).verify(data | {"version": 2})
