"""A comparison as one HTML page."""

from collections.abc import Iterable

from canter.experiment.comparing import summary
from canter.experiment.comparing.aggregates import AGGREGATES
from canter.experiment.comparing.charts import Line, Mark, interval_chart, legend, line_chart, text
from canter.experiment.comparing.results import Comparison
from canter.experiment.comparing.summary import Section
from canter.experiment.comparing.verdicts import VERDICTS
from canter.version import __version__

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --quiet: #5c6370; --paper: #fff; }
@media (prefers-color-scheme: dark) { :root { --quiet: #a4abb6; --paper: #16181c; } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 0 auto; padding: 1rem 1rem 3rem;
  background: var(--paper); }
h1 { font-size: 1.6rem; line-height: 1.25; } h2 { font-size: 1.2rem; margin: 2.2rem 0 .6rem; }
h1, p, li, figcaption { overflow-wrap: anywhere; } p, .notes { max-width: 50rem; } p { margin: .5rem 0; }
.remark, footer { color: var(--quiet); font-size: .9rem; } footer { margin-top: 3rem; }
.notes { border-left: 4px solid #e69f00; background: #e69f001a; padding: .6rem 1rem .6rem 2rem;
  box-sizing: border-box; }
.table { overflow-x: auto; margin: .6rem 0; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--faint); text-align: right; white-space: nowrap; }
th { vertical-align: bottom; white-space: normal; } .text { text-align: left; white-space: normal; }
tr > :first-child { position: sticky; left: 0; background: var(--paper); padding-left: 0; }
.verdict { min-width: 17rem; } .verdict b { padding: 0 .35rem; border-radius: .25rem; background: #8883; }
.verdict .different { background: #d55e0040; } .verdict .equivalent { background: #009e7340; }
.charts { display: grid; gap: 1rem 1.5rem; grid-template-columns: repeat(auto-fill, minmax(min(16rem, 100%), 1fr)); }
.charts.wide { grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); }
figure { margin: .5rem 0; min-width: 0; break-inside: avoid; } figcaption { font-weight: 600; margin-bottom: .3rem; }
figure > svg { display: block; overflow: visible; }
.rows { width: calc(100% - 32px); margin: 0 16px; } .lines { width: calc(100% - 64px); margin: 10px 18px 38px 46px; }
text { font-size: 12px; fill: currentColor; } .tick { fill: var(--quiet); } .grid { stroke: var(--faint); }
.even { stroke: var(--quiet); stroke-dasharray: 4 3; } .centre { stroke: currentColor; stroke-width: 2; }
.curve { fill: none; stroke-width: 2; vector-effect: non-scaling-stroke; stroke-linejoin: round; }
.point { stroke-width: 8; stroke-linecap: round; }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; list-style: none; padding: 0; margin: .5rem 0; }
.legend svg { margin-right: .4rem; }
@media (max-width: 40rem) {
  .text { min-width: 6.5rem; overflow-wrap: anywhere; } th, td { padding: .3rem .4rem; }
  table:has(.verdict) { width: 100%; font-size: .8rem; }
  table:has(.verdict) tr { display: flex; flex-wrap: wrap; border-bottom: 1px solid var(--faint); }
  table:has(.verdict) tr > * { flex: 1 0 4rem; border: 0; padding: .1rem .2rem; overflow-wrap: anywhere; }
  table:has(.verdict) tr > .text { flex-basis: 100%; box-sizing: border-box; padding-left: 0; }
}
"""


def as_html(result: Comparison) -> str:
    title = text(summary.heading(result))
    notes = "".join(f"<li>{text(note)}</li>" for note in result.notes)
    body = [
        f"<h1>{title}</h1>",
        f"<p>{text(' '.join(summary.introduction(result)))}</p>",
        f"<p><b>{text(summary.tally(result))}</b></p>" if result.pairs and len(result.tasks) > 1 else "",
        f'<ul class="notes">{notes}</ul>' if notes else "",
        _section(summary.method_section(result), _aggregate_charts(result)),
        _section(summary.pair_section(result, AGGREGATES), _pair_charts(result)),
        _profiles(result),
        _section(summary.task_section(result)),
        _section(summary.setting_section(result)),
        _curves(result),
        _runs(result),
        _section(summary.detail_section(result)),
        f"<footer>Made by canter {__version__}. Aggregates follow Agarwal et al. (2021), arXiv:2108.13264.</footer>",
    ]
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{title}</title>",
        f"<style>{_STYLE}</style>",
    ]
    lines = ["<!doctype html>", '<html lang="en">', "<head>", *head, "</head>", "<body>", *body, "</body>", "</html>"]
    return "\n".join(filter(None, lines)) + "\n"


def _section(section: Section | None, charts: str = "") -> str:
    if section is None:
        return ""
    verdicts = len(section.header) - 1 if section.title == "Tasks" and len(section.text_columns) > 1 else None

    def cell(tag: str, at: int, content: str) -> str:
        verdict, _, reason = content.partition(": ")
        if tag == "td" and at == verdicts and verdict in VERDICTS:
            return f'<td class="text verdict"><b class="{verdict}">{verdict}</b> {text(reason)}</td>'
        kind = ' class="text"' if at in section.text_columns else ""
        return f"<{tag}{kind}>{text(content)}</{tag}>"

    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(cell(tag, at, content) for at, content in enumerate(cells))}</tr>\n"

    rows = "".join(row("td", cells) for cells in section.rows)
    table = f'<div class="table"><table><thead>{row("th", section.header)}</thead><tbody>{rows}</tbody></table></div>'
    return f"<h2>{text(section.title)}</h2>{charts}{table}{''.join(map(_remark, section.remarks))}"


def _remark(remark: str) -> str:
    return f'<p class="remark">{text(remark)}</p>'


def _grid(charts: Iterable[str], is_wide: bool = False) -> str:
    return f'<div class="charts{" wide" if is_wide else ""}">' + "\n".join(charts) + "</div>"


def _styles(result: Comparison) -> dict[str, int]:
    return {name: style for style, name in enumerate(result.methods)}


def _title(key: str) -> str:
    return summary.LABELS[key][0].upper() + summary.LABELS[key][1:]


def _aggregate_charts(result: Comparison) -> str:
    def marks(key: str) -> list[Mark]:
        return [Mark(name, style, getattr(result.methods[name], key)) for name, style in _styles(result).items()]

    return _grid(interval_chart(_title(key), marks(key)) for key in summary.shown_aggregates(result))


def _pair_charts(result: Comparison) -> str:
    def marks(key: str) -> list[Mark]:
        return [Mark(f"{pair.first} against {pair.second}", None, getattr(pair, key)) for pair in result.pairs]

    if not result.pairs:
        return ""
    charts = [interval_chart("Probability of improvement", marks("probability_of_improvement"), 0.5)]
    if summary.shown_aggregates(result):
        charts.append(interval_chart("Difference in IQM", marks("iqm"), 0))
    return _grid(charts, is_wide=True)


def _profiles(result: Comparison) -> str:
    profiles = [method.profile for method in result.methods.values()]
    lines = {style: Line(*profile) for style, profile in enumerate(profiles) if profile and len(profile.thresholds)}
    if not lines:
        return ""
    unit = "score" if result.options.normalize in (None, "none") else "normalised score"
    chart = line_chart("Share of runs above each score", lines, unit, 280)
    remark = "Every task has the same weight. A band holds at each score alone, and not for the curve as a whole."
    return f"<h2>Performance profiles</h2>{legend(_styles(result))}{_grid([chart], is_wide=True)}{_remark(remark)}"


def _curves(result: Comparison) -> str:
    if not result.curves:
        return ""
    styles = {
        name: style for name, style in _styles(result).items() if any(name in each for each in result.curves.values())
    }
    charts = [
        line_chart(task, {styles[name]: Line(*band[:4]) for name, band in bands.items()}, "steps")
        for task, bands in result.curves.items()
    ]
    remark = (
        f"The mean over runs of the score as it stood at each step, with Student's {summary.level(result)} "
        "interval. A curve covers the steps that all of its runs do."
    )
    return f"<h2>Learning curves</h2>{legend(styles)}{_grid(charts, len(charts) <= 4)}{_remark(remark)}"


def _runs(result: Comparison) -> str:
    charts = [
        interval_chart(
            name, [Mark(each, style, task.means[each], task.scores[each]) for each, style in _styles(result).items()]
        )
        for name, task in result.tasks.items()
    ]
    remark = "A dot for each run, a line at the mean, and a bar for Student's interval of the mean."
    return f"<h2>Runs</h2>{_remark(remark)}{_grid(charts, len(charts) <= 2)}"
