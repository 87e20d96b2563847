import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import replay
from canter.replay import compiler
from canter.replay.graph import Scan, every_node
from tests.replay.oracle import agree, assert_same, make_step, normal, seeds
from tests.replay.test_passes import instructions, interpret


@settings(max_examples=settings.default.max_examples // 2)
@given(instructions, instructions, st.sampled_from([2, 6, 16]), st.integers(0, 9), seeds)
def test_nested_scans_over_partly_constant_tensors_match(outer, inner, size, last, seed):
    arrays = normal((size, size), (size, size), dtype="float64")

    def run(backend):
        rng = np.random.default_rng(seed)
        weights = [torch.tensor(array) for array in arrays(rng)]

        def function(x, y):
            def outside(carry, first):
                tensors = interpret(outer, [carry.clone(), *weights, x * 2, y.clone()])

                def inside(total, second):
                    replay.stop_if(3 * first + second == last)
                    results = interpret(inner, [total.clone(), *tensors[-2:], x + y])
                    weights[0].add_(results[-2]).tanh_()
                    return (total + results[-1]).tanh(), None

                return replay.scan(inside, carry, torch.arange(3))[0], None

            replay.scan(outside, x, torch.arange(3))

        step = make_step(function, backend)
        for _ in range(2):
            step(*arrays(rng))
        return [weight.numpy() for weight in weights]

    assert_same(run("replay"), run("eager"), tolerance=1e4)


def test_weights_are_packed_before_a_scan_that_only_reads_them(monkeypatch, tmp_path):
    graphs, plan = [], compiler.plan_memory
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "plan_memory", lambda graph: graphs.append(graph) or plan(graph))

    def function(xs, w):
        return replay.scan(lambda carry, x: ((x + carry @ (w / 8).exp().t() / 32).tanh(), None), xs[0], xs)[0]

    agree(function, normal((5, 8, 32), (32, 32)), tolerance=10)
    (scan,) = (node for node in every_node(graphs[0].nodes) if isinstance(node, Scan))
    assert not [loop for loop in scan.body if loop.size == 32 * 32]


def test_a_check_that_a_stop_prevents_does_not_fail():
    def function(x, index, stop):
        def body(carry, _):
            replay.stop_if(stop)
            return carry + x[index], None

        replay.scan(body, x[:1], x)
        return x + 1

    step = make_step(function)
    step(np.zeros(3), np.array([0]), np.array(False))
    assert step(np.zeros(3), np.array([7]), np.array(True)).tolist() == [1, 1, 1]
    with pytest.raises(IndexError):
        step(np.zeros(3), np.array([7]), np.array(False))
