import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from canter import replay
from canter.replay import cache, compiler, jit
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
