"""Other ways to run the same programs. `CANTER_TEST_MACHINE=name pytest tests/replay` runs a whole test in one."""

import contextlib

import lief
import pytest

from canter.replay import jit
from canter.replay.target import Target
from tests.replay.fences import fenced


@contextlib.contextmanager
def plain_sse2():
    """The first x86-64: no AVX, no fused multiply-add, no instruction to round with. Nothing may need a library."""
    target, object_code = Target(jit.host_target().triple, "x86-64"), jit.object_code

    def checked(text, target):
        code = object_code(text, target)
        symbols = lief.parse(list(code)).symbols
        places = {s.name: s.shndx if isinstance(s, lief.ELF.Symbol) else s.numberof_sections for s in symbols}
        assert not [name for name, section in places.items() if name and not section]
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host_target", lambda: target)
        patch.setattr(jit, "object_code", checked)
        yield


@contextlib.contextmanager
def fenced_sse2():
    with plain_sse2(), fenced():
        yield


MACHINES = {"host": contextlib.nullcontext, "fenced": fenced, "fenced arena": lambda: fenced(apart=False)}
if jit.host_target().is_x86:
    MACHINES |= {"sse2": plain_sse2, "fenced sse2": fenced_sse2}
