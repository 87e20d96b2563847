import functools
import mmap
import os
import signal

import pytest

from tests.store import fuzzing

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_a_changed_file_loads_or_is_refused_by_name():
    report = fuzzing.run(functools.partial(fuzzing.changed, 0), 420)
    assert not report.faults, "\n".join(report.faults)
    assert report.outcomes["loaded"] > 60 and report.outcomes["refused"] > 60  # the changes get past the checksums


def test_the_fuzzer_sees_each_kind_of_fault(monkeypatch):
    def unnamed(_):
        raise fuzzing.ArchiveError("it is damaged")

    def greedy(_):  # in new pages: the heap may have room that is resident already
        mmap.mmap(-1, 40 << 20).write(b"x" * (40 << 20))

    monkeypatch.setattr(fuzzing, "MOST_BYTES", 20 << 20)
    readers = [lambda _: {}["key"], unnamed, lambda _: signal.raise_signal(signal.SIGKILL), greedy]
    faults = fuzzing.run(lambda number: fuzzing.Sample("case", b"", readers[number]), 4).faults
    for fault, sign in zip(faults, ["KeyError", "no name", "ended with -9", "it took"], strict=True):
        assert sign in fault
    monkeypatch.setattr(fuzzing, "MOST_SECONDS", 0.1)
    assert fuzzing.run(lambda _: fuzzing.Sample("case", b"", lambda _: signal.pause()), 1).faults == ["case: it hangs"]
