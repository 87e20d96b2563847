"""Code for other processors and platforms, and what a program does to the one that runs it."""

import dataclasses
import re
import signal
import time

import lief
import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from canter import replay
from canter.replay import jit
from canter.replay.emit import scheduler
from canter.replay.safety import probes
from canter.replay.target import Target
from tests.replay.oracle import agree, make_step, normal, with_gradients

X86 = {"x86-64": "", "haswell": "+avx,+avx2,+fma", "skylake-avx512": "+avx,+avx2,+fma,+avx512f"}
PLATFORMS = ["unknown-linux-gnu", "apple-darwin", "pc-windows-msvc"]
TARGETS = [Target(f"x86_64-{platform}", cpu, features) for platform in PLATFORMS for cpu, features in X86.items()]
TARGETS += [Target(f"aarch64-{platform}", "generic", "+neon") for platform in PLATFORMS]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """These tests change what a graph compiles to, so they can neither use the suite's cache nor add to it."""
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))


def everything(x, w, wide, index):
    """Every kind of kernel and instruction."""
    hidden = F.linear(x, w).tanh()
    total = (hidden.log_softmax(1).gather(1, index) * hidden.std()).sum() + x.sin().mean()
    total = total + torch.atan2(x[0] % 3, x[1]).sum() + (index // 7).sum() + x.view(-1, 2)[:, 0].exp().mean()
    total = total + F.linear(x[:3], w).tanh().sum() + F.linear(wide, wide[:2]).tanh().sum().float()
    curves = F.gelu(wide) + F.mish(wide) + F.elu(wide) + wide.floor() + (wide.abs() + 1).log().sqrt()
    whole = (wide.detach() * 3).long()
    casts = (whole * whole).float(), whole.byte().double(), whole.amax(0), whole.argmin(1), x[index[:, 0]]
    steps, _ = replay.scan(lambda carry, row: (carry * 0.5 + row, None), wide.detach()[0], wide.detach())
    return total + (curves @ wide.t()).mean().float(), casts, steps, torch.zeros(5000)


def arrays(rng):
    return [*normal((37, 24), (48, 24))(rng), *normal((9, 35), dtype="float64")(rng), rng.integers(0, 37, (37, 1))]


def crowded(x):
    """Has more values alive at once than there are registers, and so a stack frame of several pages."""
    terms = [x + number for number in range(90)]
    total = x
    for term in terms + terms[::-1]:
        total = total * term
    return total


def with_width(nbytes, registers):
    class Resized(Target):
        def lanes(self, dtype=torch.float32):
            return nbytes // dtype.itemsize

    Resized.registers = registers
    return Resized(*dataclasses.astuple(jit.host_target()))


@pytest.mark.parametrize("nbytes, registers", [(16, 32), (32, 16), (64, 32)])
def test_every_vector_width_is_right(monkeypatch, nbytes, registers):
    target = with_width(nbytes, registers)
    monkeypatch.setattr(jit, "host_target", lambda: target)
    agree(with_gradients(everything), arrays, grad=True, tolerance=20)


def test_a_tile_of_three_vectors_stays_in_registers(monkeypatch):
    """LLVM makes scalars of any other vector that a loop carries, which halved the speed of 400x300 layers."""
    target, texts, load = with_width(64, 32), [], jit.load
    monkeypatch.setattr(jit, "host_target", lambda: target)
    monkeypatch.setattr(jit, "load", lambda text, target: texts.append(text) or load(text, target))
    agree(lambda x, w: (x @ w.t(), x @ w[:40], x[:, :5].sum(0)), normal((13, 40), (44, 40)), tolerance=50)
    carried = {int(lanes) for lanes in re.findall(r"phi <(\d+) x", "".join(texts))}
    assert "<48 x float>" in "".join(texts) and carried and all(lanes.bit_count() == 1 for lanes in carried)


@pytest.mark.skipif(not jit.host_target().is_x86, reason="needs an x86 processor")
def test_plain_sse2_is_right(monkeypatch):
    target = Target(jit.host_target().triple, "x86-64")
    monkeypatch.setattr(jit, "host_target", lambda: target)
    agree(with_gradients(everything), arrays, grad=True, tolerance=20)


@pytest.mark.skipif(not jit.host_target().triple.startswith("x86_64-unknown-linux"), reason="needs Linux on x86")
def test_code_for_windows_is_right_when_called_as_windows_would(monkeypatch):
    make_step(torch.neg)(np.zeros(1))  # the one-off trial of the compiler needs the real host
    target, load = Target("x86_64-pc-windows-msvc", "x86-64"), jit.load
    caller = """
        define i32 @canter_run(ptr %table, i32 %resume) nounwind {
        %status = call win64cc i32 @windows(ptr %table, i32 %resume)
        ret i32 %status
        }"""
    monkeypatch.setattr(jit, "host_target", lambda: target)
    monkeypatch.setattr(jit, "load", lambda text, _: load(text.replace("@canter_run", "@windows") + caller, target))
    agree(everything, arrays, tolerance=20)
    agree(crowded, normal((64,), dtype="float64"))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.triple}-{target.cpu}")
def test_no_platform_has_a_symbol_to_resolve(monkeypatch, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    make_step(torch.neg)(np.zeros(1))  # the one-off trial of the compiler needs the real host
    texts, host, load = [], jit.host_target(), jit.load

    def keep(text, _):
        texts.append(text)
        return load("define i32 @canter_run(ptr %table, i32 %resume) nounwind {\nret i32 0\n}", host)

    monkeypatch.setattr(jit, "host_target", lambda: target)
    monkeypatch.setattr(jit, "load", keep)
    make_step(everything)(*arrays(np.random.default_rng(0)))
    make_step(crowded)(np.zeros(64))
    make_step(lambda x, w: (x @ w.t()).tanh().sum(0))(np.zeros((70, 1100), "f"), np.zeros((200, 1100), "f"))
    assert len(texts) == 3 and "@canter_threads" in texts[2]
    texts += [probes.module_text(target), scheduler.module_text(target)]
    if target.is_windows:  # llvmlite adds this to the triple when it runs there
        from_triple = llvm.Target.from_triple
        monkeypatch.setattr(llvm.Target, "from_triple", lambda triple: from_triple(f"{triple}-elf"))
    for text in texts:
        binary = lief.parse(list(jit.object_code(text, target)))
        symbols = {s.name: s.shndx if isinstance(s, lief.ELF.Symbol) else s.numberof_sections for s in binary.symbols}
        assert any(name.endswith("canter_run") and section for name, section in symbols.items())
        assert not [name for name, section in symbols.items() if name and not section]


def test_denormals_are_flushed_only_inside_a_program():
    def function(x):
        replay.require(x > 0, ValueError, "not positive")
        return x * 1e-10, (x.cumsum(0).half().float() + x).cumprod(0)

    step, small = make_step(function), np.full(2, 1e-20, "f")
    assert step(small)[1][1] > 0
    assert not step(small * np.float32(1e-10))[0].any()
    assert (small * small).all()
    with pytest.raises(ValueError, match="not positive"):
        step(-small)
    assert (small * small).all()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_a_long_scan_can_be_interrupted():
    def function(x, limit):
        def inner(carry, _):
            replay.stop_if(limit < 0)
            return (carry @ x).tanh(), None

        steps = torch.zeros(5000)
        return replay.scan(lambda carry, _: replay.scan(inner, carry, steps), x, steps)[0]

    step, x = make_step(function), np.eye(64, dtype="f")
    step(x, np.array(-1))
    previous, start = signal.signal(signal.SIGVTALRM, signal.default_int_handler), time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            step(x, np.array(1))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert time.process_time() - start < 2
    np.testing.assert_array_equal(step(x, np.array(-1)), x)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_carries_on_after_a_pause(monkeypatch, reverse):
    monkeypatch.setattr("canter.replay.emit.WORK_BETWEEN_PAUSES", 2000)
    agree(lambda xs: replay.scan(lambda c, x: ((c + x).tanh(), c), xs[0], xs, reverse=reverse), normal((50, 3)))
