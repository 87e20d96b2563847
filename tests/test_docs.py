"""The examples in the manual run, and its links lead somewhere."""

import importlib.metadata
import re
import sys
import types
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    """Each Python block, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for example in examples_of(page):
        exec(compile(example, str(page), "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("package", ["canter", "canter.academy", "canter.data", "canter.experiment", "canter.log"])
def test_the_api_reference_finds_all_that_a_package_exports_lazily(package):
    module = importlib.import_module(package)
    path, extensions = Path(module.__file__), griffe.load_extensions(str(ROOT / "docs/api/exports.py"))
    as_read = griffe.visit(package, path, path.read_text(encoding="utf-8"), extensions=extensions)
    assert set(map(str, as_read.exports)) == set(module.__all__)


def test_the_start_page_lists_every_extra():
    start = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    extras = importlib.metadata.metadata("canter").get_all("Provides-Extra")
    assert [extra for extra in extras if f"`{extra}`" not in start] == []
