"""What scans, stops, checks and noise mean under graphs, and when a graph is not trusted."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from canter import replay
from canter.replay.cuda import check, transfers
from canter.replay.cuda.driver import driver_for
from canter.replay.step import SMALLEST_BORROWED
from tests.replay.cuda.device import DEVICE, machine, needs_stand_in


def floats(*values):
    return np.array(values, np.float32)


def on_device(function, backend="replay", **options):
    runtime = replay.Runtime(backend)
    step = runtime.step("step", function, **options)
    return lambda *args: step(*args, device=DEVICE), lambda: runtime.pieces()["step"]


def discounted(rewards, gamma):
    def look_back(later, reward):
        total = reward + gamma * later
        return total, total

    return replay.scan(look_back, rewards.new_zeros(()), rewards, reverse=True)[1]


def test_a_scan_follows_its_inputs_and_results_are_the_callers():
    step, piece = on_device(discounted)
    first, second = step(floats(1, 1, 1), floats(0.5)[0, ...]), step(floats(1, 2, 4), floats(2)[0, ...])
    assert (first.tolist(), second.tolist()) == ([1.75, 1.5, 1], [21, 10, 4])
    assert (piece().backend, piece().recordings) == ("graph", 1)


def test_a_large_input_is_read_anew_on_each_call():
    step, piece = on_device(lambda x, y: x[0] + y[-1], borrow=True)
    inputs = [np.full(SMALLEST_BORROWED, k, np.float32) for k in (1, 2, 4)]
    assert [step(x, torch.tensor(10 * x, device=DEVICE)).item() for x in inputs] == [11, 22, 44]
    assert (piece().backend, piece().recordings) == ("graph", 1)


def test_the_check_leaves_an_input_on_the_device_as_it_was():
    step, piece = on_device(lambda x: x.mul_(2), "auto")
    assert (step(torch.ones(1, device=DEVICE)).item(), piece().backend) == (2, "graph")


@needs_stand_in
def test_what_is_captured_does_not_grow_with_a_scan():
    captured = []
    for length in (2, 40):
        machine.counts.clear()
        on_device(discounted)[0](np.ones(length, np.float32), floats(0.5)[0, ...])
        captured.append(machine.counts["captured"])
    assert captured[0] == captured[1] > 0


def test_what_a_scan_reads_from_before_it_outlasts_the_bodys_temporaries():
    def repeat(xs):
        gain = xs[0] + 1
        return replay.scan(lambda _, x: (None, ((x * gain + 1) * 2 + 1) * 2), None, xs)[1]

    assert on_device(repeat)[0](floats(1, 2, 3)).tolist() == [14, 22, 30]


def test_a_stop_leaves_nested_scans_as_they_were_at_that_moment():
    before, after = torch.zeros((), device=DEVICE), torch.zeros(3, dtype=torch.uint8, device=DEVICE)

    def add_up(rows, limit):
        def entry(total, x):
            before.add_(1)
            replay.stop_if(x == limit)
            after.add_(1)
            return total + x, None

        return replay.scan(lambda total, row: replay.scan(entry, total, row), rows.new_zeros(()), rows)[0] * 2

    step, piece = on_device(add_up)
    for limit, total, begun, ended in ((9, 42, 6, 6), (4, 6, 4, 3), (1, 0, 1, 0), (6, 20, 6, 5)):
        before.zero_(), after.zero_()
        assert step(floats(1, 2, 3, 4, 5, 6).reshape(3, 2), floats(limit)) == total
        assert (before.item(), after.tolist()) == (begun, [ended] * 3)
    assert piece().recordings == 1


def test_noise_in_and_after_a_scan_that_may_stop_is_that_of_eager_code():
    def walk(limits):
        def move(place, limit):
            replay.stop_if(limit > 0)
            return place + replay.draw("normal", (2,), like=place) * replay.draw("uniform", (), like=place), None

        start = replay.draw("exponential", (2,), like=limits)
        return replay.scan(move, start, limits)[0] + replay.draw("normal", (2,), like=limits)

    steps = [on_device(walk, backend, noise=replay.Noise(0))[0] for backend in ("replay", "eager")]
    for limits in (floats(0, 0, 0), floats(0, 1, 0), floats(0, 0, 0)):
        np.testing.assert_array_equal(*[step(limits) for step in steps])


def test_a_failed_check_keeps_earlier_writes_alone_and_lets_no_bad_index_through():
    counts, table = torch.zeros(2, device=DEVICE), torch.arange(4.0, device=DEVICE)

    def look_up(indices):
        def one(total, index):
            counts[0].add_(1)
            replay.require(index < 4, IndexError, "too far")
            counts[1].add_(1)
            return total + table.index_select(0, index), None

        return replay.scan(one, table.new_zeros(1), indices)[0]

    step, piece = on_device(look_up)
    good, bad = np.array([[1], [3], [2]]), np.array([[1], [99], [2]])
    for _ in range(2):  # before there is a graph, and then under it
        counts.zero_()
        with pytest.raises(IndexError, match="too far"):
            step(bad)
        assert counts.tolist() == [2, 1]
        assert step(good) == 6
    assert piece().backend == "graph"


def test_a_failed_check_lets_no_bad_probability_through():
    step, piece = on_device(lambda p: torch.distributions.Bernoulli(p).sample())
    assert step(floats(0, 1)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="Expected parameter probs"):
        step(floats(0, 2))
    assert (step(floats(1, 0)).tolist(), piece().backend) == ([1, 0], "graph")


def test_an_operator_of_the_users_own_follows_its_python_state():
    gains = [1]
    with torch.library._scoped_library("users", "DEF") as library:
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: x * gains[-1], "CompositeExplicitAutograd")
        step, piece = on_device(lambda x: torch.ops.users.scaled.default(x), "auto")
        assert [gains.append(k) or step(floats(1)).item() for k in (2, 3, 4, 5)] == [2, 3, 4, 5]
    assert piece().backend == "eager" and "users.scaled" in piece().detail


def test_a_graphs_memory_is_freed_without_the_garbage_collector(monkeypatch):
    """An eager step that takes over from a rejected graph may need it."""
    programs = []
    monkeypatch.setattr(check, "_difference", lambda _, program, *rest: programs.append(weakref.ref(program)) or 1.0)
    gc.disable()
    try:
        on_device(discounted, "auto")[0](floats(1, 1), floats(0.5)[0, ...])
        assert programs[0]() is None
    finally:
        gc.enable()


def test_dropout_takes_the_generators_next_numbers_and_the_check_takes_none():
    driver, results = driver_for(DEVICE), []
    start = driver.random_state()
    for backend in ("replay", "eager"):
        driver.set_random_state(start)
        step = on_device(lambda x: torch.nn.functional.dropout(x, 0.5), backend)[0]
        results.append([step(np.ones(64, np.float32)).tolist() for _ in range(2)])
    assert results[0] == results[1] and results[0][0] != results[0][1]


def test_a_gradient_that_the_user_keeps_is_not_overwritten():
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    step, piece = on_device(lambda x: replay.backward((weight * x).sum(), [weight]), grad=True)
    step(floats(1, 2))
    kept = weight.grad
    step(floats(3, 4))
    assert (kept.tolist(), weight.grad.tolist(), piece().recordings) == ([1, 2], [3, 4], 1)


def test_code_that_runs_in_a_backward_pass_is_inspected():
    """Autograd would run it on the device's own thread."""
    weight, notes = torch.ones(2, device=DEVICE, requires_grad=True), []
    weight.register_hook(lambda _: print(end="") or notes.append(1))
    step, piece = on_device(lambda x: replay.backward((weight * x).sum(), [weight]), "auto", grad=True)
    step(floats(1, 2)), step(floats(1, 2))
    assert len(notes) == 2 and "print" in piece().detail


def test_literals_from_the_host_are_constants():
    step = on_device(lambda x: x[:, [1, 0]] * torch.tensor(2.0) + (torch.arange(2) + 1).to(x.device))[0]
    assert [step(floats([k, 5])).tolist() for k in (1, 2)] == [[[11, 4]], [[11, 6]]]


def test_a_number_can_be_assigned_through_a_mask():
    def blank(rows):
        rows[rows[:, 0] < 0] = 7
        return rows

    step = on_device(blank)[0]
    assert [step(floats([k, 2], [-k, 3])).tolist() for k in (1, -1)] == [[[1, 2], [7, 7]], [[7, 7], [1, 3]]]


GAIN = torch.ones(())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * GAIN, "stays on the CPU"),
        (lambda x: x + 0 * torch.rand(1).to(x.device), "random numbers on the CPU"),
        (lambda x: torch.zeros(1).copy_(x).to(x.device), "changes a tensor on the CPU"),
        (lambda x: x.index_put((x > 0,), x), "through a mask"),
        (lambda x: x.cpu().to(x.device), "not a dense one on"),
        (lambda x: x.new_tensor([x.item()]), "takes a tensor's value"),
    ],
)
def test_work_on_the_host_runs_eagerly(function, reason):
    step, piece = on_device(function, "auto")
    assert [step(floats(k)).item() for k in (2, 3)] == [2, 3]
    assert piece().backend == "eager" and reason in piece().detail and "cases_steps.py" in piece().detail


def test_a_change_of_kernel_settings_captures_again(monkeypatch):
    step, piece = on_device(lambda x: x + 1)
    step(floats(1))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)
    step(floats(1))
    assert piece().recordings == 2


def counting(count=1):
    totals = [torch.ones(1, device=DEVICE) for _ in range(count)]

    def add(x):
        totals[0].add_(x.exp())
        for total in totals[1:]:
            total.add_(x)
        return x * 2

    return totals[0], add


def replacing(monkeypatch, name, change):
    def tamper(captured):
        captured[:] = [(op, change(work) if op.overloadpacket.__name__ == name else work) for op, work in captured]

    monkeypatch.setattr(machine, "tamper", tamper)


@needs_stand_in
@pytest.mark.parametrize("count", [1, 30], ids=["grossly", "in one tensor of many"])
def test_a_graph_that_differs_is_not_used(monkeypatch, count):
    replacing(monkeypatch, "exp", lambda work: tuple)  # as if that kernel had gone to another stream
    total, add = counting(count)
    step, piece = on_device(add, "auto")
    assert [step(floats(0)).item(), step(floats(0)).item(), total.item()] == [0, 0, 3]
    assert (piece().backend, piece().recordings) == ("eager", 1) and "differs from an eager step" in piece().detail
    with pytest.raises(replay.ReplayError, match="differs from an eager step"):
        on_device(add)[0](floats(0))
    assert total.item() == 3


@pytest.mark.parametrize(("factor", "backend"), [(1.02, "graph"), (1.5, "eager")])
def test_a_graph_may_drift_a_little_from_eager_code_that_takes_other_kernels(factor, backend):
    step, piece = on_device(lambda x: x * (factor if replay.is_recording() else 1), "auto")
    step(floats(1))
    assert factor - 1 > check.TOLERANCE and piece().backend == backend


@pytest.mark.parametrize(("second", "is_used"), [([1.01, 1.01, 1], True), ([1, 1, 1], False)])
def test_kernels_that_differ_from_run_to_run_may_agree_on_one_tensor_by_chance(second, is_used):
    runs = iter([[1.01, 1.01, 1.01], [1, 1, 1], second])  # the graph, and then its operators twice
    trials = mock.Mock(outcome=lambda _: next(runs), errors=lambda *pair: abs(np.subtract(*pair)).tolist())
    assert (check._difference(trials, mock.Mock(), None, [1, 1, 1]) is None) == is_used


@needs_stand_in
def test_a_check_that_runs_out_of_memory_falls_back(monkeypatch):
    monkeypatch.setattr(check, "Snapshot", mock.Mock(side_effect=torch.OutOfMemoryError))
    total, add = counting()
    step, piece = on_device(add, "auto")
    assert [step(floats(0)).item(), total.item()] == [0, 2] and "too little memory" in piece().detail


@needs_stand_in
def test_a_failed_capture_falls_back(monkeypatch):
    monkeypatch.setattr(machine, "tamper", lambda _: torch.ones(1, device=DEVICE).item())
    total, add = counting()
    step, piece = on_device(add, "auto")
    assert [step(floats(0)).item(), total.item()] == [0, 2]
    assert piece().backend == "eager" and "not permitted when stream is capturing" in piece().detail


@needs_stand_in
def test_an_interrupt_between_launches_undoes_the_call(monkeypatch):
    total, presses = torch.zeros((), device=DEVICE), []
    step = on_device(lambda xs: replay.scan(lambda _, x: (None, total.add_(x) * 1), None, xs)[1])[0]
    step(floats(1, 1, 1))

    class Stream(type(machine.stream)):
        def extend(self, works):
            presses.append(super().extend(works))
            if len(presses) == 4:
                raise KeyboardInterrupt

    monkeypatch.setattr(machine, "stream", Stream())
    with pytest.raises(KeyboardInterrupt):
        step(floats(1, 1, 1))
    assert step(floats(1, 1, 1)).tolist() == [4, 5, 6]


def test_uploads_that_share_their_staging_memory_all_arrive(monkeypatch):
    monkeypatch.setattr(transfers, "STAGING_BYTES", 16)
    uploader, sources = transfers.Uploader(driver_for(DEVICE)), np.arange(120, dtype=np.uint8).reshape(3, 40)
    targets = torch.zeros(3, 40, dtype=torch.uint8, device=DEVICE).unbind()
    uploader.send(zip(targets[:2], sources))
    uploader.send([(targets[2], sources[2])])
    assert [target.tolist() for target in targets] == sources.tolist()
