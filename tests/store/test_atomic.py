import os
import stat
import subprocess
import sys

import pytest

from canter.store import atomic
from canter.store.atomic import atomic_write

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links and pipes")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def write(path):
    with atomic_write(path) as file:
        file.write(b"new")


def test_the_old_contents_stay_until_the_block_ends(old):
    with atomic_write(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert old.read_bytes() == b"new" and os.listdir(old.parent) == ["file"]


def test_an_interrupt_leaves_only_the_old_file(old):
    with pytest.raises(KeyboardInterrupt), atomic_write(old) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert old.read_bytes() == b"old" and os.listdir(old.parent) == ["file"]


def test_a_process_that_dies_while_writing_leaves_the_old_file(old):
    script = f"""
import os, runpy
with runpy.run_path({atomic.__file__!r})["atomic_write"]({str(old)!r}) as file:
    file.write(b"new"), file.flush(), os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert old.read_bytes() == b"old"


def test_a_missing_folder_is_reported_under_the_name_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.zip'"):
        write(tmp_path / "absent" / "model.zip")


@posix_only
def test_permissions_are_those_of_a_plain_write(old):
    write(old.with_name("fresh"))
    assert old.with_name("fresh").stat().st_mode == old.stat().st_mode
    old.chmod(0o640)
    write(old)
    assert stat.S_IMODE(old.stat().st_mode) == 0o640


@posix_only
def test_links_and_pipes_are_written_through(old):
    link, pipe = old.with_name("link"), old.with_name("pipe")
    link.symlink_to(old.name)
    write(link)
    assert link.is_symlink() and old.read_bytes() == b"new"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert pipe.is_fifo() and reader.read() == b"new"
