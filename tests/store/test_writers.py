"""Every writer, killed or out of room at moments all through its work."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import canter
from canter import foreign
from canter.cli import main
from canter.common import save_util
from canter.common.callbacks import CheckpointCallback, EvalCallback
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.experiment.folder import open_run
from canter.experiment.training import save_model
from canter.store import atomic
from canter.store.archive import verify_archive
from canter.store.atomic import atomic_write, remove_leftovers

resource = pytest.importorskip("resource")


def scaled():
    return VecNormalize(make_vec_env("CartPole-v1", seed=0))


@pytest.fixture(scope="module")
def model():
    options = dict(buffer_size=2000, learning_starts=5000, policy_kwargs=dict(net_arch=[64]), backend="eager")
    return canter.DQN("MlpPolicy", scaled(), seed=0, **options).learn(600)


def one_step_of(callback, model):
    callback.init_callback(model)
    callback.on_step()


def evaluate(model, **paths):
    one_step_of(EvalCallback(scaled(), eval_freq=1, n_eval_episodes=1, verbose=0, **paths), model)


def checkpoint(model, folder):
    one_step_of(CheckpointCallback(1, folder, save_replay_buffer=True, save_vecnormalize=True), model)


WRITERS = {
    "model": lambda model, folder: model.save(folder / "file"),
    "policy": lambda model, folder: model.policy.save(folder / "file"),
    "statistics": lambda model, folder: model.env.save(folder / "file"),
    "buffer": lambda model, folder: model.save_replay_buffer(folder / "file"),
    "save_to_pkl": lambda model, folder: save_util.save_to_pkl(folder / "file", np.ones(9999)),
    "save_to_zip_file": lambda model, folder: save_util.save_to_zip_file(folder / "file", {}, model.get_parameters()),
    "their model": lambda model, folder: foreign.write_model(model, folder / "file"),
    "their buffer": lambda model, folder: foreign.write_buffer(model.replay_buffer, folder / "file"),
    "their statistics": lambda model, folder: foreign.write_statistics(model.env, folder / "file"),
    "best model": lambda model, folder: evaluate(model, best_model_save_path=str(folder)),
    "evaluations": lambda model, folder: evaluate(model, log_path=str(folder)),
    "checkpoints": checkpoint,
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith(".tmp")}


def leftovers(folder):
    return list(folder.glob(".*.tmp"))


@contextlib.contextmanager
def room_for(size):
    """The system fails any write beyond this size of a file, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def forked(action):
    if (pid := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(1)
    return pid


def killed_at_byte(size, action):
    """Runs `action` in a child that gets SIGKILL as soon as any file would pass this size."""

    def doomed():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with room_for(size):
            action()

    assert os.waitstatus_to_exitcode(os.waitpid(forked(doomed), 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_names_the_file_and_leaves_the_old_one(writer, model, tmp_path):
    WRITERS[writer](model, tmp_path)
    old = contents(tmp_path)
    smallest = min(map(len, old.values()))
    for size in (0, 1, 40, smallest // 3, smallest // 2, smallest - 100, smallest - 30):
        with pytest.raises(OSError) as caught, room_for(size):
            WRITERS[writer](model, tmp_path)
        assert caught.value.errno == errno.EFBIG and any(str(tmp_path / name) in str(caught.value) for name in old)
        assert contents(tmp_path) == old and not leftovers(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_kill_in_the_middle_leaves_the_old_file_and_the_next_save_tidies_up(writer, model, tmp_path):
    WRITERS[writer](model, tmp_path)
    old = contents(tmp_path)
    smallest = min(map(len, old.values()))
    for size in (smallest // 2, smallest - 30):
        killed_at_byte(size, lambda: WRITERS[writer](model, tmp_path))
        assert contents(tmp_path) == old and len(leftovers(tmp_path)) == 1
    WRITERS[writer](model, tmp_path)
    assert not leftovers(tmp_path)


def test_an_export_that_runs_out_of_room_leaves_the_old_one(model, tmp_path):
    (tmp_path / "agent.pt2").write_bytes(b"old")
    with pytest.raises(OSError, match=r"agent\.pt2"), room_for(1000):
        model.export(tmp_path / "agent.pt2")
    assert contents(tmp_path) == {"agent.pt2": b"old"} and not leftovers(tmp_path)


def test_kills_at_random_moments_leave_whole_files_and_no_pile(model, tmp_path):
    def keep_saving():
        for model.num_timesteps in itertools.count(1000):
            for writer in ("model", "buffer", "statistics"):
                WRITERS[writer](model, tmp_path)
            os.write(saved, b".")

    seen = set()
    for pause in np.random.default_rng(0).uniform(0, 0.03, 12):
        ready, saved = os.pipe()
        pid = forked(keep_saving)
        os.close(saved)
        assert os.read(ready, 1)
        time.sleep(pause)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(ready)
        env = VecNormalize.load(tmp_path / "file", make_vec_env("CartPole-v1"))
        loaded = canter.DQN.load(tmp_path / "file.zip", env)
        loaded.load_replay_buffer(tmp_path / "file.pkl")
        assert loaded.replay_buffer.size() == 600 and len(leftovers(tmp_path)) <= 1
        seen.add(loaded.num_timesteps)
    assert min(seen) >= 1000


def test_a_checkpoints_model_appears_after_its_buffer_and_statistics(model, tmp_path):
    checkpoint(model, tmp_path / "whole")
    sizes = {name: len(data) for name, data in contents(tmp_path / "whole").items()}
    largest = max(sizes, key=sizes.get)
    assert "replay_buffer" in largest
    killed_at_byte(sizes[largest] - 30, lambda: checkpoint(model, tmp_path / "cut"))
    assert not list((tmp_path / "cut").glob("*.zip"))


def test_a_run_folder_keeps_a_whole_model_and_statistics(model, tmp_path):
    run = open_run(Path(shutil.copytree(Path(__file__).parents[1] / "experiment" / "run_format_1", tmp_path / "run")))
    old = run.model_file.read_bytes()
    for size, name in [(500, "vecnormalize"), (8000, "model")]:
        with pytest.raises(OSError, match=rf"{name}\.zip"), room_for(size):
            save_model(run, model)
        killed_at_byte(size, lambda: save_model(run, model))
        verify_archive(run.statistics_file, "VecNormalize")
        assert run.model_file.read_bytes() == old


@pytest.mark.parametrize("to", ["canter", "sb3"])
def test_a_conversion_that_runs_out_of_room_says_where_and_can_be_run_again(to, model, tmp_path, capsys):
    model.save(tmp_path / "old.zip")
    command = ["convert", str(tmp_path / "old.zip"), str(tmp_path / "new.zip"), "--to", to]
    with room_for(5000):
        status = main(command)
    assert status != 0 and "new.zip" in capsys.readouterr().err and os.listdir(tmp_path) == ["old.zip"]
    assert main(command) == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("writer", ["model", "their model"])
def test_no_space_left_is_reported_with_the_name(writer, model, tmp_path):
    (tmp_path / "file.zip").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: .*file\.zip"):
        WRITERS[writer](model, tmp_path)


def test_a_failed_write_that_the_writer_ignores_still_keeps_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="file"), atomic_write(path) as file:
        with contextlib.suppress(OSError), room_for(10):
            file.write(bytes(1 << 20))
        file.write(b"the rest")
    assert contents(tmp_path) == {"file": b"old"}


def write(path):
    with atomic_write(path) as file:
        file.write(bytes(100))


def test_a_living_writers_file_is_never_taken_for_a_leftover(tmp_path):
    with atomic_write(tmp_path / "slow") as file:
        file.write(b"slow")
        os.utime(leftovers(tmp_path)[0], (0, 0))
        os.waitpid(forked(lambda: (write(tmp_path / "quick"), remove_leftovers(tmp_path))), 0)
    assert contents(tmp_path) == {"slow": b"slow", "quick": bytes(100)}


def test_another_machines_leftover_goes_when_it_is_old_or_the_folder_is_locked(tmp_path, monkeypatch):
    (tmp_path / ".notes.tmp").write_bytes(b"the user's")
    os.utime(tmp_path / ".notes.tmp", (0, 0))
    for name in "ab":
        monkeypatch.setattr(atomic, "_HOST", name * 8)
        killed_at_byte(10, lambda: write(tmp_path / name))  # noqa: B023
    monkeypatch.undo()
    os.utime(next(tmp_path.glob(".a.*")), (0, time.time() - atomic.STALE_SECONDS - 5))
    write(tmp_path / "c")
    assert sorted(path.name[:3] for path in leftovers(tmp_path)) == [".b.", ".no"]
    remove_leftovers(tmp_path)
    assert leftovers(tmp_path) == [tmp_path / ".notes.tmp"]


def test_processes_that_save_to_one_name_at_once_all_succeed(model, tmp_path):
    def save_often():
        for _ in range(15):
            model.env.save(tmp_path / "file")
        os._exit(0)

    assert [os.waitpid(pid, 0)[1] for pid in [forked(save_often) for _ in range(3)]] == [0, 0, 0]
    verify_archive(tmp_path / "file")
