"""The benchmark behind docs/performance.md: its stopwatch, its tables and the rewriting of the page."""

import itertools
import shutil
from types import SimpleNamespace

import pytest

from benchmarks.proof import scaling, speed, stopwatch
from benchmarks.proof.page import rewrite
from benchmarks.proof.results import ROOT, Results
from benchmarks.workloads import WORKLOADS


@pytest.fixture
def page(tmp_path):
    return tmp_path / shutil.copy(ROOT / "docs" / "performance.md", tmp_path)


def store(results, library, workload, *speeds, **changes):
    run = dict(first=2.0, megabytes=300.0, updates_per_step=0.25, parameters=4610) | changes
    results.write(results.name(library, workload), [run | {"speed": each} for each in speeds])


def test_only_the_text_between_the_markers_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("top\n<!-- a -->\nold\n<!-- end a -->\n<!-- b -->\nkept\n<!-- end b -->\n")
    for text in ("first", r"new \1"):
        rewrite(page, "a", text)
    assert page.read_text() == "top\n<!-- a -->\n\nnew \\1\n\n<!-- end a -->\n<!-- b -->\nkept\n<!-- end b -->\n"


@pytest.mark.parametrize("text", ["no markers", "<!-- a -->\nthe rest", "<!-- end a -->\n<!-- a -->"])
def test_a_page_without_both_markers_is_left_alone(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(ValueError, match="needs the line <!-- a -->"):
        rewrite(page, "a", "new")
    assert page.read_text() == text


def test_the_tables_give_medians_and_mark_what_is_missing_or_unequal(tmp_path, page):
    results, dqn = Results(tmp_path / "results"), WORKLOADS["dqn"]
    store(results, "canter", dqn, 9000, 50_000, 12_000, first_cached=1.5)
    store(results, "sb3", dqn, 1000)
    store(results, "tianshou", dqn, 2000)
    store(results, "cleanrl", dqn, 6000, parameters=10_934, updates_per_step=0.1)
    store(results, "canter", WORKLOADS["sac"], 500)
    speed.write(results, page)
    text = page.read_text(encoding="utf-8")
    assert "| `dqn` | 12,000 | 1,000 | missing | 2,000 | 6,000† | - | 12.0x | 6.0x |" in text
    assert "CleanRL trains 10,934 parameters against 4,610 and takes 0.1 optimizer steps a step against 0.25." in text
    assert "| `dqn` | 2.0 (1.5) | 2.0 | missing | 2.0 | 2.0† | - |" in text
    assert "| `sac` | 500 |" not in text


def test_scaling_refuses_to_compare_unequal_work(tmp_path, page):
    results, workload = Results(tmp_path / "results"), scaling.WORKLOADS["width-100"]
    store(results, "canter", workload, 4000)
    store(results, "sb3", workload, 250, parameters=1)
    with pytest.raises(ValueError, match="On width-100, canter trains 4,610 parameters against 1 "):
        scaling.write(results, page)


def test_an_absent_peer_stores_no_figure(tmp_path, capsys):
    results = Results(tmp_path / "results", peers=tmp_path)
    results.measure("ppo", "sbx", WORKLOADS["ppo"], rounds=1)
    assert results.cell("sbx", WORKLOADS["ppo"]) is None
    assert "sbx is missing" in capsys.readouterr().out


@pytest.mark.parametrize("costs", [{2: 0.002, 1: 0.001}, {2: 0.001, 1: 0.002}])
def test_the_stopwatch_leaves_out_compiling_and_keeps_the_better_thread_count(monkeypatch, costs):
    """The library is simulated: it compiles for 5 s in the first lap and 3 s in the second."""
    run = SimpleNamespace(clock=100.0, steps=0, threads=2)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(time=lambda: run.clock, perf_counter=lambda: run.clock))
    monkeypatch.setattr(stopwatch, "CORES", 2)
    watch = stopwatch.Stopwatch(WORKLOADS["dqn"], started=99.0, seconds=1.0, compiles=True)
    laps = watch.laps(lambda: stopwatch.Work(run.steps, run.steps // 4, 7), lambda n: setattr(run, "threads", n))
    for steps, compiling in zip(laps, itertools.chain([5, 3], itertools.repeat(0))):
        run.steps += steps
        run.clock += compiling + steps * costs[run.threads]
    assert watch.timing.first == pytest.approx(1 + 5 + 104 * costs[2])
    assert watch.timing[2:] == (pytest.approx(1000), min(costs, key=costs.get), 0.25, 7)
