import sys

import pandas as pd
import pytest
from stable_baselines3.common import monitor as peer

from canter.log.monitor_files import LoadMonitorResultsError, get_monitor_files, load_results

START = '#{"t_start": 100.5, "env_id": "Toy-v0"}\n'
ROWS = "r,l,t\n-1463.466035,200,1.622209\n-12.5,1200,2.5\n7.25,13,1003.123\n"
EPISODES = [[-1463.466035, 200, 1.622209], [-12.5, 1200, 2.5], [7.25, 13, 1003.123]]


def load(folder, text):
    (folder / "monitor.csv").write_bytes(text.encode())
    return load_results(folder)[["r", "l", "t"]].to_numpy().tolist()


def test_several_files_merge_as_in_stable_baselines3(tmp_path):
    (tmp_path / "0.monitor.csv").write_text(START + 'r,l,t,won,note\n1.0,3,1.5,True,"a,b"\n2.0,4,9.0,False,c\n')
    (tmp_path / "1.monitor.csv").write_text('#{"t_start": 103.0}\nr,l,t,won,note\n5.5,7,0.25,True,d\n')
    (tmp_path / "2.monitor.csv").write_text('#{"t_start": 99.0}\nr,l,t,won,note\n')
    pd.testing.assert_frame_equal(load_results(tmp_path), peer.load_results(str(tmp_path)))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + START + ROWS, id="bom"),
        pytest.param((START + ROWS).replace("\n", "\r\n"), id="crlf"),
        pytest.param((START + ROWS).replace("\n", "\r\r\n"), id="doubled-cr"),
        pytest.param(START + ROWS.replace(",", ";"), id="semicolons"),
        pytest.param(START + ROWS.replace(",", ";").replace(".", ","), id="decimal-commas"),
        pytest.param(START + ROWS.replace(",", "\t"), id="tabs"),
        pytest.param(START + ROWS.replace("\n", "\n\n,,\n"), id="blank-rows"),
        pytest.param(START + ROWS + "# stopped here\n", id="comment"),
        pytest.param('"#{""t_start"": 100.5"," ""env_id"": ""Toy-v0""}",\n' + ROWS, id="requoted-start"),
        pytest.param(ROWS, id="start-removed"),
        pytest.param(START + ROWS.rstrip(), id="no-last-newline"),
        pytest.param(START + ROWS + "3.5,2", id="last-row-lacks-cells"),
        pytest.param(START + ROWS + "3.5,20,", id="last-row-lacks-time"),
        pytest.param(START + ROWS + "3.5,20,10", id="last-row-lacks-digits"),
    ],
)
def test_resaved_and_interrupted_files_read_as_the_clean_one(tmp_path, text):
    assert load(tmp_path, text) == EPISODES


def test_rows_sorted_in_a_spreadsheet_are_all_kept(tmp_path):
    assert load(tmp_path, START + "r,l,t\n7.25,13,1003.123\n-12.5,1200,2.5\n-1463.466035,200,1.622209") == EPISODES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "r;l;t\n1,234;10;5\n", r"line 3: r is '1,234'"),
        (START + "r,l,t\n1,10,1\n#N/A,10,2\n", r"line 4: r is '#N/A'"),
        (START + "r,l,t\n1,1.2,1\n", r"line 3: l is '1.2'.*whole number"),
        (START + "r,l,t\n1,10\n1,10,2\n", r"line 3: 2 values under 3 columns"),
        (START + ROWS + START + ROWS, r"line 6"),
        (START + "reward,length\n1,2\n", r"names the columns r, l and t"),
    ],
)
def test_unclear_files_are_refused_with_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(LoadMonitorResultsError, match=r"monitor\.csv.*" + message):
        load(tmp_path, text)


def test_file_without_a_start_time_cannot_be_ordered_among_others(tmp_path):
    (tmp_path / "0.monitor.csv").write_text(START + ROWS)
    (tmp_path / "1.monitor.csv").write_text(ROWS)
    with pytest.raises(LoadMonitorResultsError, match=r"1\.monitor\.csv has no start time"):
        load_results(tmp_path)


@pytest.mark.parametrize("text", ["", '#{"t_st', START, START + "r,l", START + "r,l,t\n"])
def test_monitor_that_has_just_started_has_no_episodes(tmp_path, text):
    assert load(tmp_path, text) == []
    assert list(load_results(tmp_path).columns) == ["index", "r", "l", "t"]


def test_files_are_found_in_a_folder_with_brackets_and_lock_files_are_not(tmp_path):
    folder = tmp_path / "net[64, 64]"
    folder.mkdir()
    with pytest.raises(LoadMonitorResultsError, match="No monitor files"):
        load_results(folder)
    for name in ("0.monitor.csv", "~$0.monitor.csv", "._0.monitor.csv", "progress.csv"):
        (folder / name).touch()
    assert get_monitor_files(folder) == [str(folder / "0.monitor.csv")]


def test_missing_pandas_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"pandas is required for loading results.*\.\[plot\]"):
        load_results(tmp_path)
