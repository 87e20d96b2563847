import itertools
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter import DQN
from canter.experiment.errors import RunError
from canter.experiment.launch import mirror
from canter.experiment.launch.mirror import Batch, Commit, Piece, Receiver, Sender, Written
from canter.log.logger import configure
from canter.store.atomic import atomic_write
from canter.training.callbacks import BaseCallback
from canter.training.resume.folder import CheckpointFolder
from tests.experiment.launch.jobs import contents, fingerprint


def transfer(sender, receiver):
    """How many bytes of files each batch held."""
    sizes = []
    for batch in sender.batches():
        receiver.take(batch)
        sizes.append(sum(len(piece.data) for piece in batch.pieces))
    return sizes


@pytest.fixture
def ends(tmp_path):
    (tmp_path / "node").mkdir()
    return Sender(tmp_path / "node"), Receiver(tmp_path / "driver")


def test_only_changes_travel_in_bounded_batches(ends, monkeypatch):
    monkeypatch.setattr(mirror, "BATCH", 4 * mirror.BLOCK)
    sender, receiver = ends
    (big := sender.folder / "big").write_bytes(os.urandom(10 * mirror.BLOCK + 5))
    sizes = transfer(sender, receiver)
    assert sum(sizes) == big.stat().st_size and max(sizes) <= mirror.BATCH
    assert transfer(sender, receiver) == [0]
    with big.open("r+b") as file:
        file.seek(3 * mirror.BLOCK), file.write(b"edited")
        file.seek(0, os.SEEK_END), file.write(b"more")
    assert transfer(sender, receiver) == [mirror.BLOCK + 9]
    assert contents(receiver.folder) == contents(sender.folder)
    assert sorted(os.listdir(sender.folder.parent)) == ["driver", "node"]


def test_old_files_are_not_read_again(ends, monkeypatch):
    sender, receiver = ends
    (part := sender.folder / "part").write_bytes(b"data")
    os.utime(part, (1e9, 1e9))
    transfer(sender, receiver)
    monkeypatch.setattr(mirror, "_hashed_blocks", None)
    assert transfer(sender, receiver) == [0]


NAMES = st.lists(st.sampled_from(["a", "b", "\xe9 :"]), min_size=1, max_size=3).map("/".join)
EDITS = st.tuples(st.sampled_from(["write", "append", "delete", "folder"]), NAMES, st.binary(max_size=12))


@given(st.lists(st.lists(EDITS, max_size=5), min_size=2, max_size=5))
def test_the_copy_follows_any_edits(rounds):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "BLOCK", 4)
        (node := Path(root, "node")).mkdir(), (driver := Path(root, "driver")).mkdir()
        sender, receiver = Sender(node), Receiver(driver, is_durable=False)
        for edits in rounds:
            for kind, name, data in edits:
                path = node / name
                for blocker in (each for each in (*path.parents, path) if each.is_file()):
                    if blocker != path or kind != "append":
                        blocker.unlink()
                shutil.rmtree(path, ignore_errors=True)
                (path if kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
                if kind in ("write", "append"):
                    with path.open("ab") as file:
                        file.write(data)
            transfer(sender, receiver)
            assert contents(driver) == contents(node)
            assert {path.relative_to(driver) for path in driver.rglob("*")} == {
                path.relative_to(node) for path in node.rglob("*")
            }


@pytest.mark.parametrize("name", ["../out", "/out", "a/../../out", "link/out", "link", "", ".", "a//b", "a\0"])
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    (folder := tmp_path / "run").mkdir(), (outside := tmp_path / "outside").mkdir()
    (outside / "out").write_text("kept"), (tmp_path / "out").write_text("kept"), (folder / "link").symlink_to(outside)
    name = str(outside / "out") if name == "/out" else name
    writing = Batch(True, [Piece(name, 0, b"x", False)], Commit([Written(name, 1, b"")], [], []))
    for batch in (writing, Batch(True, [], Commit([], [name], [])), Batch(True, [], Commit([], [], [name]))):
        with pytest.raises(RunError, match="only inside"):
            Receiver(folder).take(batch)
    assert contents(tmp_path) == {"out": b"kept", "outside/out": b"kept"}


def test_links_locks_and_unfinished_writes_stay_behind(ends, tmp_path):
    sender, receiver = ends
    (tmp_path / "secret").write_text("x"), (sender.folder / "link").symlink_to(tmp_path / "secret")
    (sender.folder / "lock").touch(), (sender.folder / "kept").touch()
    with atomic_write(sender.folder / "model.zip"):
        transfer(sender, receiver)
    assert os.listdir(receiver.folder) == ["kept"]


def test_a_copy_that_was_changed_meanwhile_is_not_patched(ends, monkeypatch):
    monkeypatch.setattr(mirror, "BLOCK", 4)
    sender, receiver = ends
    (sender.folder / "log").write_text("one two ")
    transfer(sender, receiver)
    (sender.folder / "log").write_text("one two three"), (receiver.folder / "log").write_text("the user's")
    with pytest.raises(RunError, match="Something else has changed"):
        transfer(sender, receiver)
    assert contents(receiver.folder) == {"log": b"the user's"}


def learn(folder, callback=None):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=300, learning_starts=100, seed=0, backend="eager")
    model.set_logger(configure(str(folder / "logs"), ["csv"]))
    model.learn(400, callback, log_interval=1, checkpoint_dir=folder / "checkpoints", checkpoint_every=60)
    model.logger.close()
    return model


@pytest.mark.parametrize("clock", ["fine", "coarse"])
def test_a_kill_between_any_two_changes_leaves_a_folder_that_resumes(ends, tmp_path, monkeypatch, clock):
    sender, receiver = ends
    moments, numbers = [], itertools.count()

    def and_copy(change):
        def changed(*arguments, **options):
            change(*arguments, **options)
            moments.append(shutil.copytree(receiver.folder, tmp_path / f"moment-{next(numbers)}"))

        return changed

    def save():
        for path in sender.folder.rglob("*") if clock == "coarse" else ():
            os.utime(path, (4e9, 4e9))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", and_copy(os.replace)), patch.setattr(Path, "unlink", and_copy(Path.unlink))
            transfer(sender, receiver)

    class Saves(BaseCallback):
        def _on_step(self):
            if self.num_timesteps % 130 == 0:  # over two checkpoints apart, so that all of the copy's are replaced
                save()
            return True

    whole = learn(sender.folder, Saves())
    (sender.folder / "finished").touch()
    save()
    steps = []
    for moment in moments:
        if (moment / "finished").exists():
            assert contents(moment).items() >= contents(sender.folder).items()
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # the newest checkpoint has all of its parts
            (moment / "checkpoints").mkdir(exist_ok=True)
            saved = CheckpointFolder(moment / "checkpoints").find_whole()
        steps.append(saved.head["step"] if saved else 0)
    assert steps == sorted(steps) and steps[-1] == 400 and len(set(steps)) > 4
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fingerprint(learn(moments[len(moments) // 2])) == fingerprint(whole)
