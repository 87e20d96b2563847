import csv
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
A = {"Pong": [18, 20, 19, 21, 17], "Boxing": [5, 9, 1, 12, 3], "Freeway": [0] * 5}
B = {"Pong": [1, 3, 2, 0, 4], "Boxing": [4, 7, 2, 8, 3], "Freeway": [0] * 5}
QUICK = "--resamples 200"


@pytest.fixture(autouse=True)
def _score_files(tmp_path):
    for name, scores in {"a": A, "b": B}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(scores))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_the_tables_give_each_task_a_verdict_in_words(canter):
    result = canter(f"compare b.json a.json --normalize atari {QUICK}")
    assert (result.status, result.err) == (0, "")
    assert re.search(r"Pong +19.0 +2 .* different: a is higher by 17.0", result.out)
    assert re.search(r"Boxing .* inconclusive: it takes \d+ seeds to show a gap of 1.2\n", result.out)
    assert re.search(r"Freeway .* inconclusive: every run scored 0", result.out)
    assert "3 tasks: 1 different and 2 inconclusive." in result.out
    assert {"Aggregates", "Differences", "Performance profiles", "Tasks", "Tests"} <= set(Page("comparison.html").texts)
    wide = canter(f"compare a.json b.json --normalize atari --margin 1 {QUICK}").out
    assert (
        "higher by 17.0, which is real but within the margin" in wide
        and "equivalent: the means are within 12.0" in wide
    )


def test_one_input_is_summed_up_alone(canter):
    out = canter(f"compare a.json --normalize atari {QUICK} --out deep/a.html").out
    assert re.search(r"Pong +5 +19.0 \[17.0, 21.0\] +17.0 +21.0 +1.125", out) and "verdict" not in out
    assert "Aggregates" in Page("deep/a.html").texts


@pytest.mark.parametrize(
    "line", ["a.json b.json --json", "--json a.json b.json", "a.json --json b.json", "a.json b.json --json -"]
)
def test_json_alone_prints_nothing_else_and_writes_nothing(canter, tmp_path, line):
    data = json.loads(canter(f"compare {line} --normalize none {QUICK}").out, parse_constant=pytest.fail)
    assert data["methods"]["a"]["mean"]["value"] == pytest.approx(25 / 3)
    for key in ("iqm", "mean", "median", "optimality_gap"):
        assert list(data["methods"]["b"][key]) == ["value", "low", "high"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "b.json"]
    assert json.loads(Path("b.json").read_text()) == B


def test_json_goes_to_a_file_that_is_new_or_an_earlier_result_but_never_over_scores(canter):
    for inputs, names in (("a.json b.json", ["a", "b"]), ("a.json", ["a"])):
        assert "The JSON is in out.json" in canter(f"compare {inputs} --json out.json --no-html {QUICK}").out
        assert list(json.loads(Path("out.json").read_text())["methods"]) == names
    assert "is the result of a comparison" in canter("compare out.json").refusal
    assert "is an input" in canter("compare x=a.json --json=a.json").refusal


def test_names_stay_text(canter):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=y>', "=1+1", "@a & $b$\x1b[2J", "</title></svg><b>"]
    rows = [(name, name, run, step, run + step) for name in names for run in range(2) for step in (1, 2)]
    with open("odd.csv", "w", newline="") as file:
        table = [(method, *row[1:]) for method in names for row in rows]
        csv.writer(file).writerows([("method", "task", "run", "step", "score"), *table])
    result = canter(f"compare odd.csv --normalize none --csv out.csv {QUICK}")
    assert result.status == 0 and "\x1b" not in result.out + result.err
    page = Page("comparison.html")
    assert {"script", "img", "link", "a"}.isdisjoint(page.tags) and page.tags.count("b") == 1 + len(names)
    assert {"src", "href", "onerror"}.isdisjoint(name for name, _ in page.attributes)
    assert {*names[:3], names[4], "Learning curves"} <= set(page.texts)
    assert not any(
        "nan" in value or "inf" in value for name, value in page.attributes if name in ("points", "x1", "cx")
    )
    with open("out.csv", newline="") as file:
        written = list(csv.DictReader(file))
    assert (
        {row["task"] for row in written}
        == {row["method"] for row in written}
        == {*names[:2], "'=1+1", f"'{names[3]}", names[4]}
    )
    assert {row["mean"] for row in written} == {"2.5"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.jsn", "Did you mean a.json?"),
        ("a.json --normalize atarri", "takes atari, none or a file"),
        ("a.json --margin 0,1", "decimal point"),
        ("a.json --margin -1", "above 0"),
        ("a.json --confidence 95", "such as 0.95"),
        ("a.json --alpha 5", "such as 0.05"),
        ("a.json --resamples 1e9", "at most"),
        ("a.json --columns run", "Did you mean runs?"),
        ("a.json --out x.html --no-html", "Keep one"),
        (f"a.json {QUICK} --out a.json/x.html", "Cannot write"),
    ],
)
def test_slips(canter, line, message):
    assert message in canter(f"compare {line}").refusal


def test_comparing_needs_neither_pytorch_nor_an_extra(tmp_path):
    shutil.copytree(TESTS / "experiment" / "seeds_format_1", tmp_path / "seeds")
    script = (
        "import sys; from canter.cli import main\n"
        f"print([main(f'compare {{inputs}} {QUICK}'.split()) for inputs in ('a.json b.json', 'seeds')])\n"
        "print(sorted({'torch', 'gymnasium', 'matplotlib', 'pandas', 'tensorboard'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "[0, 0]" in done.stdout and done.stdout.splitlines()[-1] == "[]"
