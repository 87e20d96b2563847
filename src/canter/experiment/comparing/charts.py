"""The page's plots, as inline SVG. They need no plotting package, and a name in them is only ever escaped text."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.experiment.aggregate import Estimate
from canter.experiment.comparing.aggregates import round_numbers
from canter.experiment.text import printable

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
"""Okabe and Ito's, which colour-blind readers can tell apart. Further methods get them again, with dashes."""
_DASHES = ("none", "6 3", "2 3", "8 3 2 3")
_MOST_POINTS = 120


class Line(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Mark(NamedTuple):
    label: str
    style: int | None
    """The method's number, or None for no method's colour."""
    estimate: Estimate
    dots: Sequence[float] = ()


def text(value: str) -> str:
    """For an element or an attribute."""
    return html.escape(printable(value))


def _colour(style: int | None) -> str:
    return "currentColor" if style is None else _COLOURS[style % len(_COLOURS)]


def _stroke(style: int) -> str:
    return f'stroke="{_colour(style)}" stroke-dasharray="{_DASHES[style // len(_COLOURS) % len(_DASHES)]}"'


def legend(styles: Mapping[str, int]) -> str:
    swatch = '<svg width="26" height="10" aria-hidden="true"><path d="M0 5H26" stroke-width="3" {}/></svg>'
    entries = (f"<li>{swatch.format(_stroke(style))}{text(name)}</li>" for name, style in styles.items())
    return f'<ul class="legend">{"".join(entries)}</ul>'


class _Axis:
    """It ends on ticks or, if it is tight, with the values."""

    def __init__(self, values: Iterable[float], most_ticks: int, *, is_tight: bool = False) -> None:
        finite = [value for value in values if math.isfinite(value)]
        low, high = min(finite), max(finite)
        self.ticks = round_numbers(low, high, most_ticks)
        if is_tight and len(inside := self.ticks[(low <= self.ticks) & (self.ticks <= high)]) > 1:
            self.ticks, self._ends = inside, (low, high)
        else:
            self._ends = self.ticks[0], self.ticks[-1]

    def share(self, value: float) -> float:
        return float((value - self._ends[0]) / (self._ends[1] - self._ends[0]))

    def labels(self) -> list[tuple[float, str]]:
        """Each tick's share of the axis, and its text."""
        largest = float(np.abs(self.ticks).max())
        unit, suffix = next(
            ((unit, suffix) for unit, suffix in ((1e6, "M"), (1e3, "k")) if largest >= 2 * unit), (1, "")
        )
        return [(self.share(tick), f"{tick / unit:.10g}{suffix if tick else ''}") for tick in self.ticks]


def _figure(title: str, body: str) -> str:
    return f"<figure><figcaption>{text(title)}</figcaption>{body}</figure>"


def interval_chart(title: str, marks: Sequence[Mark], reference: float | None = None) -> str:
    """A row for each mark. Positions are shares of the width, so that text keeps its size on any screen."""
    values = [value for mark in marks for value in (*mark.estimate, *mark.dots)]
    axis, row = _Axis([*values, math.nan if reference is None else reference], 4), 38
    bottom = row * len(marks) + 4

    def x(value: float) -> str:
        return f"{axis.share(value):.2%}"

    parts = []
    for share, label in axis.labels():
        parts.append(f'<line class="grid" x1="{share:.2%}" x2="{share:.2%}" y2="{bottom}"/>')
        parts.append(f'<text class="tick" x="{share:.2%}" y="{bottom + 15}" text-anchor="middle">{label}</text>')
    if reference is not None:
        parts.append(f'<line class="even" x1="{x(reference)}" x2="{x(reference)}" y2="{bottom}"/>')
    for at, (label, style, (value, low, high), dots) in enumerate(marks):
        y, colour = row * at + 27, _colour(style)
        # The inner picture cuts off a name that is too long for the screen.
        parts.append(f'<svg y="{y - 26}" height="18"><text x="3" y="13">{text(label)}</text></svg>')
        parts.append(f"<g><title>{text(label)}: {value:.4g}</title>")
        if not math.isnan(low):
            ends = f'x1="{x(low)}" x2="{x(high)}" y1="{y}" y2="{y}"'
            parts.append(f'<line {ends} stroke="{colour}" stroke-width="12" opacity="{0.25 if dots else 0.55}"/>')
        parts += [f'<circle cx="{x(dot)}" cy="{y}" r="3" fill="{colour}" opacity="0.8"/>' for dot in dots]
        parts.append(f'<line class="centre" x1="{x(value)}" x2="{x(value)}" y1="{y - 8}" y2="{y + 8}"/></g>')
    picture = f'<svg class="rows" height="{bottom + 20}" role="img" aria-label="{text(title)}">{"".join(parts)}</svg>'
    return _figure(title, picture)


def line_chart(title: str, lines: Mapping[int, Line], x_label: str, height: int = 200) -> str:
    """`lines` are by style. A band may leave the picture, since that of two runs would flatten every curve."""
    x_axis = _Axis((x for line in lines.values() for x in (line.x.min(), line.x.max())), 6, is_tight=True)
    centres = np.concatenate([line.value for line in lines.values()])
    ends = np.concatenate([end for line in lines.values() for end in (line.low, line.high)])
    reach = np.ptp(centres) / 2 or math.inf
    y_axis = _Axis([*centres, *ends.clip(centres.min() - reach, centres.max() + reach)], 5)

    def points(xs: np.ndarray, ys: np.ndarray) -> list[str]:
        picks = np.linspace(0, len(xs) - 1, min(len(xs), _MOST_POINTS)).round().astype(int)
        return [f"{1000 * x_axis.share(xs[at]):.1f},{1000 - 1000 * y_axis.share(ys[at]):.1f}" for at in picks]

    parts = []
    for share, label in x_axis.labels():
        parts.append(f'<line class="grid" x1="{share:.2%}" x2="{share:.2%}" y2="100%"/>')
        parts.append(f'<text class="tick" x="{share:.2%}" y="{height + 16}" text-anchor="middle">{label}</text>')
    for share, label in y_axis.labels():
        parts.append(f'<line class="grid" x2="100%" y1="{1 - share:.2%}" y2="{1 - share:.2%}"/>')
        parts.append(f'<text class="tick" x="-6" y="{1 - share:.2%}" dy="4" text-anchor="end">{label}</text>')
    parts.append(f'<text class="tick" x="50%" y="{height + 33}" text-anchor="middle">{text(x_label)}</text>')
    parts.append('<svg viewBox="0 0 1000 1000" preserveAspectRatio="none">')
    for style, line in lines.items():
        if not np.isnan(line.low).any():
            outline = " ".join(points(line.x, line.low) + points(line.x, line.high)[::-1])
            parts.append(f'<polygon points="{outline}" fill="{_colour(style)}" opacity="0.2"/>')
    for style, line in lines.items():
        path = points(line.x, line.value)
        kind = "curve" if len(path) > 1 else "curve point"
        parts.append(f'<polyline class="{kind}" points="{" ".join([path[0], *path])}" {_stroke(style)}/>')
    picture = f'<svg class="lines" height="{height}" role="img" aria-label="{text(title)}">{"".join(parts)}</svg></svg>'
    return _figure(title, picture)
