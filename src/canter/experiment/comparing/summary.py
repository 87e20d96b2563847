"""A comparison in words and tables, which the terminal and the page both show."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from canter.experiment.aggregate import Estimate
from canter.experiment.comparing.aggregates import AGGREGATES, FEW_RUNS
from canter.experiment.comparing.results import Comparison, PairResult
from canter.experiment.comparing.scores import listed
from canter.experiment.comparing.verdicts import VERDICTS, TaskResult, Tests
from canter.experiment.text import counted, number, printable
from canter.log.spreadsheets import quote

LABELS = {"iqm": "IQM", "median": "median", "mean": "mean", "optimality_gap": "optimality gap"}
_WIDTH, _MOST_SENTENCES = 110, 6
_BASES = {
    "limit": "One method has the same score in every run on {}, so the limit of Welch's test is used.",
    "permutation": "Several methods have the same score in every run on {}, so a permutation test is used.",
}


class Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    remarks: list[str]
    text_columns: tuple[int, ...] = (0,)
    """The others are numbers."""


def figure(value: float) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:.3g}" if abs(value) >= 1e12 else number(value + 0.0)


def scaled(value: float) -> str:
    """Normalised scores and chances are published with three decimals."""
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 or value == 0 else figure(value)


def with_interval(estimate: Estimate, written: Callable[[float], str] = figure) -> str:
    value, low, high = map(written, estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


def p_value(p: float) -> str:
    return f"{p:.1e}" if 0 < p < 0.0001 else f"{p:.4f}"


def level(result: Comparison) -> str:
    return f"{result.options.confidence * 100:g}%"


def shown_aggregates(result: Comparison) -> list[str]:
    """The median over one task is its mean."""
    first = next(iter(result.methods.values()))
    known = [key for key in AGGREGATES if not math.isnan(getattr(first, key).value)]
    return [key for key in known if key != "median" or len(result.tasks) > 1]


def heading(result: Comparison) -> str:
    tasks = counted(len(result.tasks), "task") if len(result.tasks) > 1 else next(iter(result.tasks))
    return f"{listed(result.methods)} on {tasks}"


def introduction(result: Comparison) -> list[str]:
    options, counts = result.options, {len(runs) for task in result.tasks.values() for runs in task.scores.values()}
    runs = counted(min(counts), "run") if len(counts) == 1 else f"{min(counts):,} to {max(counts):,} runs"
    each = [what for what, some in (("method", result.methods), ("task", result.tasks)) if len(some) > 1]
    lines = [f"{runs}{' for each ' if each else ''}{' and '.join(each)}."]
    if quantities := sorted({text for method in result.methods.values() for text in method.scored_by}):
        lines.append(f"A logged run's score is {' or '.join(quantities)}.")
    if options.normalize not in (None, "none"):
        lines.append(f"Over tasks, scores are normalised so that random is 0 and human is 1 ({options.normalize}).")
    elif not shown_aggregates(result):
        lines.append(
            "Scores of unlike tasks are not averaged. For the IQM and the other aggregates, add --normalize atari, "
            "--normalize FILE, or --normalize none if they already share a scale."
        )
    if options.margin is not None and result.pairs:
        unit = "" if options.normalize in (None, "none") else " in normalised units"
        lines.append(f"The margin of equivalence is {options.margin:g}{unit}.")
    return lines


def method_section(result: Comparison) -> Section | None:
    if not (keys := shown_aggregates(result)):
        return None
    options, counts = result.options, result.options.normalize not in (None, "none") and len(result.tasks) > 1
    rows = [
        [
            name,
            *(with_interval(getattr(method, key), scaled) for key in keys),
            *[str(method.tasks_above_human)] * counts,
        ]
        for name, method in result.methods.items()
    ]
    remarks = [
        f"In brackets, {level(result)} intervals from {options.resamples:,} resamples of each task's runs "
        f"(seed {options.seed})." + (" A lower optimality gap is better." if "optimality_gap" in keys else "")
    ]
    has_intervals = any(not math.isnan(method.iqm.low) for method in result.methods.values())
    header = ["method", *(LABELS[key] for key in keys), *["above human"] * counts]
    return Section("Aggregates", header, rows, remarks if has_intervals else [])


def pair_section(result: Comparison, aggregates: Sequence[str] = ("iqm", "mean")) -> Section | None:
    """All four aggregates are too wide for a terminal."""
    if not result.pairs:
        return None
    keys = [key for key in shown_aggregates(result) if key in aggregates]
    rows = [
        [
            f"{pair.first} against {pair.second}",
            *(with_interval(getattr(pair, key), scaled) for key in ("probability_of_improvement", *keys)),
        ]
        for pair in result.pairs
    ]
    fewest = min(len(scores) for task in result.tasks.values() for scores in task.scores.values())
    can_conclude = len(result.tasks) > 1 and fewest >= FEW_RUNS
    remarks = [_overall(pair) for pair in result.pairs] if can_conclude and len(result.pairs) <= _MOST_SENTENCES else []
    remarks.append(
        "P(improvement) is the chance that a run of the first beats a run of the second on the same task."
        + (" The other columns are the first's less the second's." if keys else "")
        + (" Each interval holds alone, and is not corrected for the number of pairs." if len(result.pairs) > 1 else "")
    )
    return Section("Differences", ["pair", "P(improvement)", *(LABELS[key] for key in keys)], rows, remarks)


def _overall(pair: PairResult) -> str:
    def leader(estimate: Estimate, even: float) -> str | None:
        return pair.first if estimate.low > even else pair.second if estimate.high < even else None

    both = f"{pair.first} and {pair.second}"
    by_iqm, by_wins = leader(pair.iqm, 0), leader(pair.probability_of_improvement, 0.5)
    wins = f"{by_wins} wins more often than not" if by_wins else "these runs do not show which wins more often"
    if math.isnan(pair.iqm.value):
        return f"Of {both}, {wins}."
    iqm = f"{by_iqm} has the higher IQM" if by_iqm else "neither is shown to have the higher IQM"
    return f"Of {both}, {iqm}, and {wins}."


def explanation(task: TaskResult) -> str:
    """What follows the verdict."""
    tests = task.tests
    if tests is None:
        return "a test needs two runs of each method"
    equivalence, gap = tests.equivalence, figure(tests.difference.value)
    if task.verdict == "different":
        lead = f"{tests.highest} is higher by {gap}"
        if len(task.means) > 2:
            lead = f"{tests.highest} is highest, {gap} above {tests.lowest}"
        return lead + (", which is real but within the margin" if equivalence and equivalence.holds else "")
    same = f"every run scored {figure(task.means[tests.highest].value)}" if tests.welch.basis == "constant" else ""
    if equivalence and equivalence.holds:
        return same or f"the means are within {figure(equivalence.margin)}"
    needs = f"it takes {_seeds(tests.seeds_needed)} to show a gap of {gap}"
    if not tests.difference.value:
        needs = same or "the means are equal"
    if equivalence and tests.difference.value < equivalence.margin:
        needs += f"; equivalence takes {_seeds(equivalence.seeds_needed)}"
    return needs


def _seeds(count: int | None) -> str:
    return "over a million seeds" if count is None else counted(count, "seed")


def task_section(result: Comparison) -> Section:
    if len(result.methods) == 1:
        return _alone(result)
    rows = []
    for name, task in result.tasks.items():
        tests = task.tests
        figures = [p_value(tests.welch.adjusted_p), figure(tests.detectable_corrected.score)] if tests else ["-", "-"]
        means = (figure(mean.value) for mean in task.means.values())
        rows.append([name, *means, *figures, f"{task.verdict}: {explanation(task)}"])
    header = ["task", *result.methods, "p", "detectable", "verdict"]
    return Section("Tasks", header, rows, _task_remarks(result), (0, len(header) - 1))


def _alone(result: Comparison) -> Section:
    rows, has_scale = [], result.options.normalize not in (None, "none")
    for name, task in result.tasks.items():
        (scores,), (mean,) = task.scores.values(), task.means.values()
        rows.append([name, str(len(scores)), with_interval(mean), figure(min(scores)), figure(max(scores))])
        if has_scale:
            low, high = result.references[name]
            rows[-1].append(scaled((mean.value - low) / (high - low)))
    remark = f"Scores are in each task's own units, with Student's {level(result)} interval of the mean."
    return Section(
        "Tasks", ["task", "runs", "mean", "lowest", "highest", *["normalised mean"] * has_scale], rows, [remark]
    )


def tested(result: Comparison) -> dict[str, Tests]:
    return {name: task.tests for name, task in result.tasks.items() if task.tests}


def tally(result: Comparison) -> str:
    counts = Counter(task.verdict for task in result.tasks.values())
    parts = listed(f"{counts[each]:,} {each}" for each in VERDICTS if counts[each])
    return f"{counted(len(result.tasks), 'task')}: {parts}."


def _task_remarks(result: Comparison) -> list[str]:
    options, tests = result.options, tested(result)
    remarks = [tally(result)] if len(result.tasks) > 1 else []
    if any(task.verdict == "inconclusive" for task in result.tasks.values()):
        advice = " To test for equivalence, give --margin." if options.margin is None else ""
        remarks.append(f"Inconclusive does not mean the same: these runs are too few to tell.{advice}")
    if not tests:
        return remarks
    correction = f" after Holm's correction for {len(tests):,} tasks" if len(tests) > 1 else ""
    remarks.append(
        f"Means are in each task's own units. p is that of Welch's test{correction}, and a task is different below "
        f"{options.alpha:g}. Detectable is the smallest true gap that these runs would find four times in five. Seeds "
        "are for each method, and are rough, since they take the gap and the spread seen here for the true ones."
    )
    alone = sum(each.welch.p < options.alpha for each in tests.values())
    if alone > sum(task.verdict == "different" for task in result.tasks.values()):
        remarks.append(
            f"Without the correction {alone:,} would be called different, where chance alone gives "
            f"{options.alpha * len(tests):.2g} on average."
        )
    if any(task.verdict == "different" for task in result.tasks.values()):
        remarks.append(
            "The test takes scores to be about normal. Where some runs fail outright, or methods differ in spread, "
            "it is wrong more often than it claims: confirm a verdict that matters on fresh seeds."
        )
    for basis, remark in _BASES.items():
        if some := [name for name, each in tests.items() if each.welch.basis == basis]:
            remarks.append(remark.format(listed(some)))
    return remarks


def detail_section(result: Comparison) -> Section | None:
    """Every test's figures, for the page."""
    has_margin, rows = result.options.margin is not None, []
    for name, tests in tested(result).items():
        row = [name, with_interval(tests.difference)]
        for test in (tests.anova, tests.welch):
            degrees = f" ({test.df_between:g}, {test.df_within:.3g})" if test.basis in ("F", "limit") else ""
            row += [figure(test.f) + degrees if degrees else test.basis, p_value(test.p), p_value(test.adjusted_p)]
        row.append(figure(tests.eta_squared))
        row += [p_value(tests.equivalence.p), p_value(tests.equivalence.adjusted_p)] if tests.equivalence else []
        row += [
            f"{figure(each.score)} ({each.deviations:.2f} SD)"
            for each in (tests.detectable, tests.detectable_corrected)
        ]
        rows.append([*row, "-" if tests.seeds_needed is None else f"{tests.seeds_needed:,}"])
    header = [
        "task",
        "highest less lowest",
        "one-way F",
        "p",
        "Holm",
        "Welch F",
        "p",
        "Holm",
        "\N{GREEK SMALL LETTER ETA}²",
    ]
    header += [*["TOST p", "Holm"] * has_margin, "detectable alone", "detectable among all", "seeds needed"]
    remark = (
        "The verdict is Welch's, since the one-way ANOVA takes all methods to vary alike. The interval of the gap is "
        "Welch's, and is corrected neither for the number of tasks nor for picking the two methods furthest apart."
    )
    return Section("Tests", header, rows, [remark]) if rows else None


def setting_section(result: Comparison) -> Section | None:
    names = [name for name in result.methods if any(name in each.values for each in result.settings)]
    rows = [[each.setting, *(each.values.get(name, "-") for name in names)] for each in result.settings]
    header = ["setting", *names]
    if any(len(each.tasks) < len(result.tasks) for each in result.settings):
        header.append("on")
        for row, each in zip(rows, result.settings):
            row.append(listed(each.tasks, 4) if len(each.tasks) < len(result.tasks) else "all tasks")
    return Section("Settings that differ", header, rows, [], tuple(range(len(header)))) if rows else None


def as_text(result: Comparison) -> str:
    lines = _wrapped(" ".join([f"{heading(result)}:", *introduction(result)]), "")
    for section in filter(
        None, (each(result) for each in (method_section, pair_section, task_section, setting_section))
    ):
        rows = [list(map(printable, row)) for row in (section.header, *section.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows)]
        lines += ["", section.title]
        for row in rows:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths)]
            cells = (cell + gaps[at] if at in section.text_columns else gaps[at] + cell for at, cell in enumerate(row))
            lines.append("  ".join(["", *cells]).rstrip())
        lines += [""] * bool(section.remarks) + [line for remark in section.remarks for line in _wrapped(remark, "  ")]
    return "\n".join(lines)


def _wrapped(text: str, indent: str) -> list[str]:
    lines = textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [indent + line for line in lines]


def as_csv(result: Comparison) -> str:
    """The figures of a task's tests are in each of its rows."""
    header = ["task", "method", "runs", "mean", "low", "high", "verdict", "anova_p", "anova_adjusted_p", "welch_p"]
    header += ["welch_adjusted_p", "equivalence_adjusted_p", "detectable", "seeds_needed"]
    lines = [",".join(header)]
    for name, task in result.tasks.items():
        figures: list[float | None] = [None] * 7
        if tests := task.tests:
            figures = [tests.anova.p, tests.anova.adjusted_p, tests.welch.p, tests.welch.adjusted_p]
            figures += [tests.equivalence and tests.equivalence.adjusted_p, tests.detectable_corrected.score]
            figures.append(tests.seeds_needed)
        for method, mean in task.means.items():
            lines.append(",".join(map(_cell, [name, method, len(task.scores[method]), *mean, task.verdict, *figures])))
    return "\n".join(lines) + "\n"


def _cell(value: str | float | None) -> str:
    return quote(value) if isinstance(value, str) else repr(value) if value is not None and math.isfinite(value) else ""
