import ctypes
import gc
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from canter import replay
from canter.replay import cache, compiler, jit
from tests.replay.fences import in_child, needs_fork
from tests.replay.oracle import make_step

PROGRAM = """
import numpy as np
from canter import replay
step = replay.Runtime("replay").step("test", lambda x: (x * 1.2345).tanh().sum(0))
print(step(np.ones((3, 7))).tolist(), step.outcome.program.was_cached)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load_and_run(number):
    text = f"define i32 @canter_run(ptr %table, i32 %resume) nounwind {{\nret i32 {number}\n}}"
    code, was_cached = jit.load(text, jit.host_target())
    return code.run(ctypes.c_void_p(), 0), was_cached


def test_another_process_finds_the_code(folder):
    step = make_step(lambda x: (x * 1.2345).tanh().sum(0))
    result = step(np.ones((3, 7)))
    assert not step.outcome.program.was_cached
    other = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert other.stdout.strip() == f"{result.tolist()} True"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert load_and_run(41) == (41, False)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_and_run(41) == (41, False)
    assert load_and_run(41) == (41, True)


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write_entry("one", b"code")
    (folder / "one.bin").rename(folder / "two.bin")
    assert cache.read_entry("two") is None


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert [load_and_run(42), load_and_run(42)] == [(42, False)] * 2


def test_no_home_folder_costs_only_time(monkeypatch):
    monkeypatch.setenv("CANTER_CACHE_DIR", "~nobody-has-this-name/cache")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert load_and_run(43) == (43, False)


def test_readers_see_whole_entries_among_concurrent_writers(folder):
    code = os.urandom(200_000)

    def write_and_read(_):
        cache.write_entry("key", code)
        return cache.read_entry("key") == code

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))
    assert [path.name for path in folder.iterdir()] == ["key.bin"]


def test_a_graph_seen_before_skips_the_passes_and_works_on_its_own_tensors(folder, monkeypatch):
    def results(seed):
        torch.manual_seed(seed)
        wide, noise = torch.randn(300, 300), replay.Noise(seed)

        def function(x, index):
            replay.require(x.isfinite(), KeyError, "not finite")
            noisy = replay.scan(lambda _, row: (None, row + replay.draw("normal", row.shape, like=row)), None, x)[1]
            return (noisy.cumsum(0) @ wide)[index]

        x, index = np.ones((100, 300), np.float32), np.array([3, 1])
        steps = [replay.Runtime(backend).step("f", function, noise=noise) for backend in ("replay", "eager")]
        for step in steps:
            noise.seed(seed)
            yield step(x, index)
        for error, args in [(IndexError, (x, index + 99)), (KeyError, (x * np.float32("inf"), index))]:
            with pytest.raises(error):
                steps[0](*args)

    np.testing.assert_allclose(*results(0), atol=1e-2)
    monkeypatch.setattr(compiler, "lower", None)
    np.testing.assert_allclose(*results(1), atol=1e-2)


def test_graphs_that_differ_in_one_constant_do_not_share_code(folder):
    for factor in (0.0, -0.0, 2, 2.5):
        result = make_step(lambda x, factor=factor: x * factor)(np.ones(2, np.int64))
        assert repr(result.tolist()) == repr([factor] * 2)


def compile_and_run(factor):
    """Through both kinds of entry, the graph's and the code's. Whether the code was found."""
    gc.collect(0)  # a program that is still alive would lend its code
    step = make_step(lambda x: x * factor)
    assert step(np.ones(3)).tolist() == [factor] * 3
    step.runtime.forget(step.name)
    return step.outcome.program.was_cached


def flip_a_bit(paths):
    for path in paths:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 4
        path.write_bytes(data)


def rotate(paths):
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents[1:] + contents[:1]):
        path.write_bytes(data)


def replaced_by(make):
    return lambda paths: [(path.unlink(), make(path)) for path in paths]


def largest_half(paths):
    return sorted(paths, key=lambda path: path.stat().st_size)[len(paths) // 2 :]


DAMAGE = {
    "flipped bit": flip_a_bit,
    "flipped bit in the code alone": lambda paths: flip_a_bit(largest_half(paths)),
    "missing code": lambda paths: [path.unlink() for path in largest_half(paths)],
    "truncated": lambda paths: [os.truncate(path, path.stat().st_size - 1) for path in paths],
    "empty": lambda paths: [os.truncate(path, 0) for path in paths],
    "swapped": rotate,
    "directory": replaced_by(Path.mkdir),
}
if os.name == "posix":
    DAMAGE["a terabyte"] = lambda paths: [os.truncate(path, 1 << 40) for path in paths]
    DAMAGE["pipe"] = replaced_by(os.mkfifo)
    DAMAGE["link to itself"] = replaced_by(lambda path: path.symlink_to(path))


@pytest.fixture
def warm_process(request):
    """The compiler's own code is loaded before the folder is set, so that only the test's entries are there."""
    make_step(torch.neg)(np.zeros(1))
    return request.getfixturevalue("folder")


@pytest.mark.parametrize("name", DAMAGE)
def test_any_damage_costs_only_time(warm_process, name):
    assert [compile_and_run(factor) for factor in (3.25, 4.25, 3.25)] == [False, False, True]
    DAMAGE[name](sorted(warm_process.iterdir()))
    assert [compile_and_run(factor) for factor in (3.25, 4.25)] == [False, False]
    assert compile_and_run(3.25) == (name != "directory")
    assert not list(warm_process.glob("*.part"))


@needs_fork
def test_a_read_only_cache_is_used_and_an_unreadable_entry_costs_only_time(warm_process, monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # somewhere that another user can reach
        monkeypatch.setenv("CANTER_CACHE_DIR", name)
        compile_and_run(5.25)
        readable = list(Path(name).iterdir())
        compile_and_run(6.25)
        for path in Path(name).iterdir():
            path.chmod(0o444 if path in readable else 0)
        os.chmod(name, 0o555)

        def run():
            if not os.geteuid():  # whom permissions do not bind
                os.seteuid(65534)
            with pytest.raises(PermissionError):
                Path(name, "new").touch()
            assert [compile_and_run(factor) for factor in (5.25, 6.25, 7.25, 7.25)] == [True, False, False, False]

        assert in_child(run) == 0


@needs_fork
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_in_mid_write_costs_only_time(warm_process, monkeypatch, killed):
    def run():
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert not compile_and_run(8.25)

    assert in_child(run) == -signal.SIGXFSZ * killed
    left = list(warm_process.iterdir())
    assert [path.stat().st_size for path in left] == [100] * killed
    assert [compile_and_run(8.25), compile_and_run(8.25)] == [False, True]

    for path in left:
        assert path.exists()  # for all that anyone can tell, it is still being written
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "_room", {})
    compile_and_run(9.25)
    assert not list(warm_process.glob("*.part"))


def test_the_folder_stays_within_its_size_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 400_000)
    folder.mkdir()
    (users := folder / "weights.bin").write_bytes(b"mine")
    os.utime(users, (0, 0))
    keys = [f"{number:064x}" for number in range(150)]
    for number, key in enumerate(keys):
        cache.write_entry(key, bytes(8000))
        os.utime(folder / f"{key}.bin", (number, number))
        assert cache.read_entry(keys[0])
        assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MOST_BYTES
    assert users.exists() and not cache.read_entry(keys[1]) and all(map(cache.read_entry, keys[-30:]))
