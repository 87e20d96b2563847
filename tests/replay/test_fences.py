"""No kernel reads or writes outside its tensors, whether it is made for this processor or for plain SSE2."""

import contextlib
import faulthandler
import re
import signal

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from canter import replay
from canter.replay import compiler, jit
from canter.replay.emit import _Writer, blocks, products, windows
from canter.replay.emit.ir import Function
from canter.replay.emit.loops import LoopKernel
from tests.replay.fences import FencedProgram, fenced, in_child, needs_fork
from tests.replay.machines import MACHINES
from tests.replay.oracle import agree, make_step, normal, with_gradients
from tests.replay.test_tasks import cut_finely

pytestmark = needs_fork


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    make_step(torch.neg)(np.zeros(1))  # the one-off trial of the compiler, which each child would repeat
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))


def loops(x, wide, square, small, index):
    strided, mask = x[1::2, ::3], small > 0
    steps = replay.scan(lambda carry, row: ((carry + row).tanh(), carry), x[0], x, reverse=True)
    return (
        (x.exp(), strided.sin() + strided[:, :1], x.t().contiguous(), square.t().contiguous(), F.gelu(wide.floor())),
        (x.sum(), x.amax(0), strided.std(1), x.log_softmax(1), x.argmin(1), wide.view(3, 3, -1).sum(1), mask.any(0)),
        (small * small, mask, small.float(), x[index], x.index_select(1, index), x.gather(1, index[:, None])),
        (x.clone().index_copy_(0, index[:1], x[-1:]), x.sort(1).values, torch.cat([x[:, :2], x[:, 3:]], 1), steps),
    )


def loop_arrays(rng):
    floats = normal((7, 19), (9, 259), (16, 12))(rng)
    return [*floats, rng.integers(-9, 9, (5, 37), np.int8), np.array([6, 0, 3, 6, 1, 2, 5])]


def layers(x, w, b, tall):
    return F.linear(x, w, b).tanh() @ w[:, 1:8], tall.t() @ tall[:, ::2], x[:1] @ w.t(), x[:, :2] @ w[:2], w @ x[-1]


layer_arrays = normal((13, 29), (37, 29), (37,), (5, 19))
convolution = with_gradients(lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2)).tanh())
convolution_arrays = normal((3, 3, 7, 5), (19, 3, 3, 2), (19,))


def run_every_family():
    kinds, kernel = set(), _Writer._kernel

    def noted(*args):
        made = kernel(*args)
        kinds.add((type(made), made.tasks > 1))
        return made

    _Writer._kernel = noted
    agree(loops, loop_arrays, tolerance=10)
    agree(layers, layer_arrays, tolerance=50)
    with cut_finely():
        agree(
            lambda x, w: ((x @ w.t()).relu().sum(0), w[:, :13].t() @ w, x.exp()),
            normal((13, 29), (37, 29)),
            tolerance=50,
        )
        agree(convolution, convolution_arrays, grad=True, tolerance=50)
    shared = {(kind, True) for kind in (LoopKernel, blocks.BlockedProductKernel, windows.WindowKernel)}
    assert kinds >= {(LoopKernel, False), (products.ProductKernel, False), *shared}
    assert FencedProgram.segments >= 12


@pytest.mark.parametrize("machine", [name for name in ("fenced", "fenced sse2") if name in MACHINES])
def test_every_family_of_kernels_stays_inside_its_tensors(machine):
    assert in_child(MACHINES[machine]()(run_every_family)) == 0


def test_the_usual_code_stays_inside_its_arena_and_the_weights():
    weight, bias = torch.randn(37, 29), torch.randn(37)

    @fenced(apart=False)
    def run():
        agree(lambda x: F.linear(x, weight, bias).softmax(1), normal((13, 29)), tolerance=10)
        assert FencedProgram.segments >= 3

    assert in_child(run) == 0


def whole_vectors(patch):
    """The classic: a last load that runs on to the end of its register. The results are still right."""
    load = Function.load
    patch.setattr(Function, "load", lambda code, p, dtype, n=1: code.resize(load(code, p, dtype, n + n % 2), n))


def one_before(patch):
    """Writes back, unchanged, the byte before whatever it stores."""
    store = Function.store

    def faulty(code, value, pointer):
        before = code.address(pointer, torch.uint8, -1)
        byte = code.emit(f"load volatile i8, ptr {before}", torch.uint8, pure=False)
        code.lines.append(f"store volatile {byte}, ptr {before}")
        store(code, value, pointer)

    patch.setattr(Function, "store", faulty)


def short_stack_array(patch):
    allocate = Function.allocate
    patch.setattr(Function, "allocate", lambda code, nbytes: allocate(code, nbytes - 4))


@pytest.mark.parametrize(
    ("plant", "function", "shapes"),
    [
        (whole_vectors, torch.tanh, [(7,)]),
        (one_before, torch.neg, [(7,)]),
        (short_stack_array, lambda x, w: (x @ w).tanh(), [(4, 5), (5, 16)]),
    ],
)
def test_the_fences_catch_an_overrun(plant, function, shapes):
    def run():
        faulthandler.disable()
        with fenced(), pytest.MonkeyPatch.context() as patch:
            plant(patch)
            make_step(function)(*normal(*shapes)(np.random.default_rng(0)))

    assert in_child(run) in (-signal.SIGSEGV, -signal.SIGBUS)


@pytest.mark.skipif("sse2" not in MACHINES, reason="needs an x86 processor")
def test_code_for_plain_sse2_has_no_later_instruction(monkeypatch):
    texts, emit = [], compiler.emit
    monkeypatch.setattr(compiler, "emit", lambda *args: texts.append(module := emit(*args)) or module)
    later = re.compile(r"^\t(v\w+|round[ps][sd]|blendv?p[sd]|pmulld|pinsr[bdq]|pextr[bdq]|pcmpgtq|insertps)\b", re.M)
    found = {}
    for name in ("sse2", "host"):
        with MACHINES[name](), contextlib.closing(jit._machine(target := jit.host_target())) as machine:
            agree(lambda x: ((x @ x).tanh(), x.floor(), x.long().amax(0)), normal((9, 9)), tolerance=10)
            found[name] = later.findall(machine.emit_assembly(jit._llvm().parse_assembly(texts[-1].text)))
    assert not found["sse2"]
    assert found["host"] or not target.has("avx")
