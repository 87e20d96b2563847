import csv
import json
import math
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from canter.common.logger import CSVOutputFormat, JSONOutputFormat, read_csv, read_json

AWKWARD = st.text("ab01 ,;\"'=+-@#.\n\r\té", max_size=8)


def write(format_class, path, *rows):
    with closing(format_class(path)) as output:
        for row in rows:
            output.write(row, {})


def test_new_keys_become_columns_that_pandas_reads(tmp_path):
    path = tmp_path / "progress.csv"
    write(CSVOutputFormat, path, {"a": 1, "note": 'two\nlines, "quoted"'}, {"b": 0.25}, {"a": 3, "c": True})
    table = pd.read_csv(path)
    assert table.astype(object).where(table.notna(), None).to_dict("list") == {
        "a": [1, None, 3],
        "note": ['two\nlines, "quoted"', None, None],
        "b": [None, 0.25, None],
        "c": [None, None, True],
    }
    pd.testing.assert_frame_equal(read_csv(path), table)


@given(key=AWKWARD, texts=st.lists(AWKWARD, min_size=1, max_size=4))
@example(key="=x", texts=["007", "", "nan", "True", "'=1", "-5", "'-5"])
def test_any_text_reads_back_the_same_after_columns_are_added(key, texts):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "progress.csv")
        for number, text in enumerate(texts):
            write(CSVOutputFormat, path, {key: text, f"new{number}": number})
        assert read_csv(path)[key].tolist() == texts
        with path.open(newline="", encoding="utf-8") as file:
            assert [len(row) for row in csv.reader(file)] == [len(texts) + 1] * (len(texts) + 1)


def test_formulas_are_marked_as_text_and_signed_numbers_are_not(tmp_path):
    path = tmp_path / "progress.csv"
    write(CSVOutputFormat, path, {"=key": "=1+1", "a": "@SUM(A1)", "b": "-1+2", "c": "-2.50", "d": -2.5})
    assert list(csv.reader(path.read_text().splitlines())) == [
        ["'=key", "a", "b", "c", "d"],
        ["'=1+1", "'@SUM(A1)", "'-1+2", "-2.50", "-2.5"],
    ]


def test_arrays_take_one_cell_and_single_values_are_numbers(tmp_path):
    row = {"list": [1, 2], "array": np.arange(3), "tensor": torch.ones(1, requires_grad=True), "int": np.int64(4)}
    write(CSVOutputFormat, tmp_path / "p.csv", row)
    write(JSONOutputFormat, tmp_path / "p.json", row)
    assert (tmp_path / "p.csv").read_text().splitlines()[1] == '"[1, 2]","[0, 1, 2]",1.0,4'
    assert json.loads((tmp_path / "p.json").read_text()) == {"list": [1, 2], "array": [0, 1, 2], "tensor": 1, "int": 4}


@pytest.mark.parametrize(
    "left_behind",
    [
        "a,b\n1,2\n7",
        'a,b\n1,2\n7,"half\nwritten',
        "a,b\n1,2",
        "\ufeffa,b\r\n1,2\r\n\r\n",
        '"a","b"\n1,2\n,\n',
        "a, b,\n1, 2,\n  \n",
    ],
)
def test_csv_is_continued_after_a_kill_or_an_editor(tmp_path, left_behind):
    path = tmp_path / "progress.csv"
    path.write_bytes(left_behind.encode())
    assert read_csv(path).to_dict("list") == {"a": [1], "b": [2]}
    write(CSVOutputFormat, path, {"b": 4, "a": 3})
    assert path.read_bytes() == b"a,b\n1,2\n3,4\n"


@pytest.mark.parametrize("content", [b"a;b\n1,5;2\n", "a,b\n1,2\n".encode("utf-16"), b'a,b\n1,"x"y\n'])
def test_csv_that_cannot_be_continued_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "progress.csv"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"progress\.csv.*comma"):
        CSVOutputFormat(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("left_behind", ['{"a": 1}\n{"a": 7', '{"a": 1}', '{"a": 1}\n'])
def test_json_is_continued_after_a_kill_or_an_editor(tmp_path, left_behind):
    path = tmp_path / "progress.json"
    path.write_text(left_behind)
    assert read_json(path)["a"].tolist() == [1]
    write(JSONOutputFormat, path, {"a": math.inf})
    assert [json.loads(line) for line in path.read_text().splitlines()] == [{"a": 1}, {"a": math.inf}]


def test_damaged_json_line_is_named(tmp_path):
    (tmp_path / "progress.json").write_text('{"a": 1}\n{"a"\n{"a": 2}\n')
    with pytest.raises(ValueError, match="line 2"):
        read_json(tmp_path / "progress.json")


def test_two_open_loggers_can_take_turns_at_one_csv(tmp_path):
    path = tmp_path / "progress.csv"
    with closing(CSVOutputFormat(path)) as first, closing(CSVOutputFormat(path)) as second:
        first.write({"a": 1}, {})
        second.write({"b": 2}, {})
        first.write({"a": 3}, {})
    assert path.read_text() == "a,b\n1,\n,2\n3,\n"


def test_process_that_dies_while_adding_a_column_loses_no_row(tmp_path):
    path = tmp_path / "progress.csv"
    program = (
        "import os, sys; from canter.log.csv_format import CSVOutputFormat\n"
        "output = CSVOutputFormat(sys.argv[1])\n"
        "for a in range(3): output.write({'a': a}, {})\n"
        "os.fsync = lambda descriptor: os._exit(9)\n"
        "output.write({'b': 1}, {})"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 9
    assert path.read_text() == "a\n0\n1\n2\n"
