"""Markdown tables, and the marked places of the page that they go to."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is a name, and the others are figures."""
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(head) - 1), *lines[1:]])


def rewrite(page: Path, name: str, text: str) -> None:
    """Replaces what lies between `<!-- name -->` and `<!-- end name -->`."""
    opening, closing = f"<!-- {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page} needs the line {opening} and, below it, {closing}.")
    page.write_text(f"{before}{opening}\n\n{text.strip()}\n\n{closing}{after}", encoding="utf-8")
