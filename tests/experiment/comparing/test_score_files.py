import json
import warnings

import numpy as np
import pandas as pd
import pytest

from canter.experiment import RunError, compare
from canter.experiment.comparing.inputs import read_runs
from canter.experiment.comparing.names import task_key
from canter.experiment.comparing.references import read_references
from canter.experiment.comparing.scores import Reading

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCORES = {"BankHeist": [980, 1250.5], "Pong": [-3.25, 20]}
LONG = "task,run,score\nBankHeist,0,1250.5\nBankHeist,1,980\nPong,0,20\nPong,1,-3.25\n"
WIDE = "game,seed 1,seed 2\nBankHeist,1250.5,980\nPong,20,-3.25\n"
BY_TASK = "seed,BankHeist,Pong\n0,1250.5,20\n1,980,-3.25\n"
RECORDS = [dict(env=task, seed=seed, reward=score) for task in SCORES for seed, score in enumerate(SCORES[task])]


def european(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.fixture
def save(tmp_path):
    def write(content, name="scores.csv"):
        if not isinstance(content, str | bytes):
            content, name = json.dumps(content), name.replace(".csv", ".json")
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def read(*inputs, exclude=(), **options):
    found = {}
    for task, by_method in read_runs(inputs, Reading(**options), exclude).items():
        for method, runs in by_method.items():
            found.setdefault(method, {})[task] = [run.value for run in runs]
    return found


SAVED = {
    "as it is": str,
    "semicolons and decimal commas": european,
    "tabs and decimal commas": lambda text: european(text).replace(";", "\t"),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "title": lambda text: "Final scores, by game\nSeeds:,2\n,,\n" + text,
    "all at once": lambda text: "\ufeffsep=;\nErgebnisse 2024;;\n\n" + european(text).replace("\n", ";\r\n;;\r\n"),
    "comments": lambda text: "# made by hand, in May\n" + text + "# the end",
    "footnote": lambda text: text + "\nSource: our cluster\n",
    "quotes": lambda text: "".join('"' + line.replace(",", '", "') + '"\n' for line in text.splitlines()),
    "quoted decimal commas": lambda text: text.replace("1250.5", '"1250,5"').replace("-3.25", '"\u22123,25"'),
    "thousands": lambda text: text.replace("1250.5", '"1,250.5"'),
    "European thousands": lambda text: european(text).replace("1250", "1.250"),
    "an index": lambda text: "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(text.splitlines())),
    "a margin": lambda text: "".join(f",{line}\n" for line in text.splitlines()),
    "units": lambda text: text.replace("\n", "\n,-,(points)\n", 1),
    "capitals": str.upper,
    "Markdown": lambda text: "".join(
        f"| {line} |\n" for line in text.replace(",", " | ").replace("\n", "\n--- | --- | ---\n", 1).splitlines()
    ),
    "ids": lambda text: text.replace("Pong", "ALE/Pong-v5").replace("BankHeist", "bank_heist"),
    "old ids": lambda text: text.replace("Pong", "PongNoFrameskip-v4").replace("BankHeist", "Bank Heist"),
}


@pytest.mark.parametrize("change", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(save, change):
    for text in (LONG, WIDE, BY_TASK):
        assert read(save(SAVED[change](text))) == {"scores": SCORES}, text


@pytest.mark.parametrize(
    "content",
    [
        ",0,1\nBankHeist,1250.5,980\nPong,20,-3.25",
        "seed,0,1\nBankHeist,1250.5,980\nPong,20,-3.25",
        "Spiel;1;2\nBankHeist;1250,5;980\nPong;20;-3,25",
        "BankHeist,1250.5,980\nPong,20,-3.25",
        "BankHeist,Pong\n1250.5,20\n980,-3.25",
        "game,s1,s2,s3,mean,std,human\nBankHeist,1250.5,,980,1,1,1\nPong,20,-3.25,,1,1,1\nAverage,1,1,1,1,1,1",
        "Env ID,Final return (mean),steps\nBankHeist,1250.5,1e5\nBankHeist,980,1e5\nPong,20,1e5\nPong,-3.25,1e5",
        LONG + "task,run,score\nPong,mean,8.4\nTotal,,2247.25",
        SCORES,
        {"name": "ours", "seeds": [0, 1], "scores": SCORES},
        {task: {"seed_3": one, "seed_4": two} for task, (one, two) in SCORES.items()},
        {task: {"mean": 0, "scores": list(map(str, scores))} for task, scores in SCORES.items()},
        {task: [{"seed": n, "score": score} for n, score in enumerate(scores)] for task, scores in SCORES.items()},
        {f"seed {n}": {task: scores[n] for task, scores in SCORES.items()} for n in (0, 1)},
        [{"game": task, "scores": scores} for task, scores in SCORES.items()],
        RECORDS,
        "\n".join(map(json.dumps, RECORDS)),
        pd.DataFrame(RECORDS).to_json(),
        LONG + "#Pong,2,-21",
        "game,seed,ppo,ppo_std\nBankHeist,0,1250.5,1\nBankHeist,1,980,1\nPong,0,20,1\nPong,1,-3.25,1",
        SCORES | {"seeds": [0, 1], "steps": 100_000},
        "BankHeist,,Pong,\nseed 1,seed 2,seed 1,seed 2\n1250.5,980,20,-3.25",
    ],
    ids=range(22),
)
def test_other_layouts_of_one_method(save, content):
    assert read(save(content)) == {"scores": SCORES}


@pytest.mark.parametrize(
    "content",
    [
        "algo,env,seed,return\nPPO,t,0,1\nPPO,t,1,2\nTD3,t,0,3\nTD3,t,1,4",
        "method,task,score\nPPO,t,1\nPPO,T.,2\nTD3,t,3\nTD3,t,4",
        "method,task,0,1\nPPO,t,1,2\nTD3,t,3,4",
        "task,seed,PPO,TD3\nt,0,1,3\nt,1,2,4",
        "task,PPO_1,PPO_2,TD3_seed1,TD3_seed2\nt,1,2,3,4",
        "task,PPO,PPO,TD3,TD3\nt,1,2,3,4",
        "method,t\nPPO,1\nPPO,2\nTD3,3\nTD3,4",
        "seed,PPO,TD3\n0,1,3\n1,2,4",
        {"PPO": {"t": [1, 2]}, "TD3": {"t": [3, 4]}},
        {"t": {"PPO": [1, 2], "TD3": [3, 4]}},
        {"PPO": [1, 2], "TD3": [3, 4]},
        ",PPO,,TD3,\ntask,1,2,3,4\nt,1,2,3,4",
        "Results\ntask;PPO;;;TD3;;\n;seed 1;seed 2;mean;seed 1;seed 2;mean\nt;1;2;1,5;3;4;3,5",
        "task,PPO,PPO,TD3,TD3\nseed,0,1,0,1\nt,1,2,3,4",
        pd.DataFrame(
            [[1, 2, 3, 4]],
            pd.Index(["t"], name="task"),
            pd.MultiIndex.from_product([["PPO", "TD3"], [0, 1]], names=["method", "seed"]),
        ).to_csv(),
    ],
    ids=range(15),
)
def test_several_methods_in_one_file(save, content):
    assert {method: [*tasks.values()] for method, tasks in read(save(content)).items()} == {
        "PPO": [[1, 2]],
        "TD3": [[3, 4]],
    }


def test_a_single_column_may_have_either_decimal_mark(save):
    for text in ("score\n1,5\n\n2,25", "score\n1.5\n2.25", "score\n1.5\n2.250"):
        assert read(save(text)) == {"scores": {"task": [1.5, 2.25]}}


def test_a_slip_in_a_methods_name_makes_no_new_method(save):
    assert read(save("method,score\nPPO,1\nppo,2\nPPO,3\nPPO.,4")) == {"PPO": {"task": [1, 2, 3, 4]}}


def test_columns_that_could_be_anything_are_guessed_aloud_or_told(save):
    path = save("seed,walk,run\n0,1.5,3.5\n1,2.5,4.5")
    with pytest.warns(UserWarning, match="walk and run are read as tasks"):
        assert read(path) == {"scores": {"walk": [1.5, 2.5], "run": [3.5, 4.5]}}
    assert read(path, columns="methods") == {"run": {"task": [3.5, 4.5]}, "walk": {"task": [1.5, 2.5]}}
    assert read(path, key="Walk") == {"scores": {"task": [1.5, 2.5]}}
    assert read(save("task,first,second\nt,1,2"), columns="runs") == {"scores": {"t": [1, 2]}}


def test_episodes_and_points_of_a_curve_are_not_runs(save):
    rows = "t,0,30,9\nt,0,10,1\nt,0,20,2\nt,1,10,3\nt,1,20,4\nt,1,30,5"
    assert read(save(f"task,seed,step,score\n{rows}"))["scores"] == {"t": [5, 9]}
    assert read(save(f"task,seed,step,score\n{rows}"), steps=25)["scores"] == {"t": [2, 4]}
    assert read(save(f"task,seed,episode,score\n{rows}"), episodes=2)["scores"] == {"t": [4.5, 5.5]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LONG.replace("980", "NaN"), r"line 3: the score on BankHeist \(run 1\) is 'NaN'"),
        (WIDE.replace("980", "-inf"), r"line 2: the score on BankHeist \(seed 2\) is '-inf'"),
        (LONG.replace("980", "1e999"), "line 3: the score is inf"),
        (LONG.replace("980", ""), "line 3: .* is missing"),
        (LONG.replace("Pong,1", ",1"), "line 5: the task is missing"),
        (LONG.replace("Pong,1", "ALE/Pong-v5,0"), r"line 5: run '0' on ALE/Pong-v5 is there twice \(also line 4"),
        (LONG.replace("980", "98%"), "not a plain number"),
        (LONG.replace("980", "980 ± 3"), "sums up several runs"),
        (LONG.replace("1250.5", "1250,5"), "line 2: 4 values under 3 columns. A decimal comma"),
        (LONG.replace("1250.5", '"1250,5"'), "'1250,5' has a decimal comma, but '-3.25' has a decimal point"),
        (LONG.replace("Pong,0", '"Pong,0'), "quote that is never closed"),
        ("task;score\nPong;1.250\nPong;980", "could be 1.25 or 1250"),
        ('task,score\nPong,"1,250"\nPong,980', "could be 1.25 or 1250"),
        ("task;score\nPong;1.250\nPong;9800,5", "could be 1.25 or 1250"),
        ("game,mean,std\nPong,1,2", "no column of scores. It has only mean and std"),
        ("game,seed,train return,test return\nPong,0,1,2", "with --key"),
        ("Wall time,Step,Value\n1,10,3\n2,20,4", "points of one learning curve are not runs"),
        ("game,step 1000,step 2000\nPong,1,2", "moments of one run are not runs"),
        ("game,seed,episode_1,episode_2\nPong,0,1,2", "moments of one run are not runs"),
        ("task,run,step,score\nt,0,1,1\nt,,2,2\nt,1,1,3\nt,,3,4", "line 3: the run is missing"),
        ("task,run,score\nt,1,5\nt,1.0,6", "is there twice"),
        ({"Pong": {"steps": [1, 2], "scores": [3, 4]}}, "unclear what its runs are"),
        ([{"task": "t", "returns": [1, 2]}, {"task": "t", "returns": [3, 4]}], "episodes are not runs"),
        ("Pong,0,1\nPong,1,2", "no row that names its columns"),
        ("task run score\nPong 0 1", "no scores. Each needs a cell of its own"),
        ("task,score\nPöng,1".encode("cp1252"), "line 2: .* Save it as UTF-8"),
        (" \n", "is empty"),
        ('{"Pong": [1, NaN]}', "at Pong/1: .* is 'nan'"),
        ({"Pong": [1, None]}, "at Pong/1: .* is 'null'"),
        ({"Pong": [1, True]}, "'True', which is not a plain number"),
        ({"Pong": [1], "pong": [2]}, "twice"),
        ('{"Pong": [1], "Pong": [2]}', "the key 'Pong' twice"),
        ('{"Pong": [1,\n2,]}', "line 2: it is not valid JSON at ']}'"),
        ({"ppo": [[1, 2], [3, 4]]}, "in place of one number for each run"),
        ({}, "has no scores"),
        ([{"task": None, "score": 1}, {"task": "t", "score": 1}], "entry 1: the task is missing"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_without_guessing_says_why(save, content, message):
    with pytest.raises(RunError, match=message):
        read(save(content))


def test_one_methods_files_may_be_one_for_each_task_and_may_not_repeat_runs(save):
    files = [save(scores, f"ppo_{task}.json") for task, scores in SCORES.items()]
    assert read({"ppo": files}) == {"ppo": SCORES}
    with pytest.warns(UserWarning, match="name no task, and are taken to be runs of the same one"):
        read({"ppo": [save([1], "walker.json"), save([2], "hopper.json")]})
    with pytest.raises(RunError, match=r"4 runs of .*old\.csv are in .*new\.csv too"):
        read({"ppo": [save(LONG, "old.csv"), save(LONG + "Pong,2,7", "new.csv")]})
    with pytest.warns(UserWarning, match="--steps and --episodes do not apply"):
        read(save(LONG), steps=10)


def test_a_workbook_and_a_huge_file_are_refused(save):
    for path, message in ((save("PK", "a.xlsx"), "Save its scores as CSV"), (save(bytes(17 << 20)), "too large")):
        with pytest.raises(RunError, match=message):
            read(path)


def test_names_of_one_task_and_of_two():
    alike = [
        [
            "Pong",
            "pong",
            "ALE/Pong-v5",
            "ale_py:ALE/Pong-v5",
            "PongNoFrameskip-v4",
            "PongDeterministic-v0",
            "atari_pong",
        ],
        ["MsPacman", "Ms. Pac-Man", "ms_pacman", "ALE-MsPacman-v5"],
        ["MontezumaRevenge", "Montezuma's Revenge"],
        ["Alien", "ALE/Alien-v5"],
        ["AirRaid", "air_raid", "ALE/AirRaid-v5", "AirRaidNoFrameskip-v4"],
        ["Hopper-v4", "hopper-V4", "my.envs:Hopper-v4"],
        *([name] for name in ("Hopper-v5", "Pong-ram-v4", "level 1-11", "level 11-1")),
    ]
    keys = [set(map(task_key, names)) for names in alike]
    assert all(len(each) == 1 for each in keys) and len(set.union(*keys)) == len(alike)
    assert read({"a": {"Hopper": [1]}, "b": {"Hopper-v4": [2]}}) == {"a": {"Hopper-v4": [1]}, "b": {"Hopper-v4": [2]}}
    with pytest.warns(UserWarning, match="ALE/Pong-v5 and PongNoFrameskip-v4 .* sticky"):
        read({"a": {"ALE/Pong-v5": [1]}, "b": {"PongNoFrameskip-v4": [2]}})
    with pytest.raises(RunError, match="a has Hopper-v4; b has Hopper-v5"):
        read({"a": {"Hopper-v4": [1]}, "b": {"Hopper-v5": [2]}})


def test_a_task_that_a_method_lacks_is_named_and_left_out_for_all():
    with pytest.warns(UserWarning, match="since b has no runs of them: BankHeist"):
        assert read({"a": SCORES, "b": {"Pong": [1]}})["a"] == {"Pong": SCORES["Pong"]}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(read({"a": SCORES, "b": {"Pong": [1]}}, exclude=["bank_heist"])["a"]) == ["Pong"]
    with pytest.raises(RunError, match="Did you mean Pong"):
        read({"a": SCORES}, exclude=["Pung"])


def test_how_methods_get_their_names(save, tmp_path):
    (tmp_path / "lr=1").mkdir()
    first, second, third = save(LONG), save(SCORES), save(LONG, "lr=1/scores.csv")
    assert list(read(first, second)) == ["scores.csv", "scores.json"]
    assert set(read(first, str(third))) == {"lr=1/scores", f"{tmp_path.name}/scores"}
    assert read(f"both={first}", f"both={second}")["both"]["Pong"] == [-3.25, -3.25, 20, 20]
    assert read({"frame": pd.DataFrame(RECORDS), "file": first}) == {"file": SCORES, "frame": SCORES}
    assert read(SCORES, pd.DataFrame(RECORDS)) == {"scores": SCORES, "scores (2)": SCORES}
    assert list(read([first, second])) == list(read(first, second)) and read(RECORDS) == {"scores": SCORES}
    with pytest.raises(RunError, match="'walk' is the name of two inputs"):
        read({"walk": [1, 2]}, {"walk": [3, 4]})
    old, new = (save({"ppo": SCORES, "a2c": SCORES}, name) for name in ("old.csv", "new.csv"))
    assert list(read(old, new)) == ["new/a2c", "new/ppo", "old/a2c", "old/ppo"]
    with pytest.raises(RunError, match="given twice"):
        read(f"a={first}", f"a={first}")


@pytest.mark.parametrize(
    "content",
    [
        "game,random,human\nPong,-20.7,14.6\nt,0,1500",
        "\ufeffReference scores\n\nTask;Human score;Random score\nPong;14,6;-20,7\n;;\nt;1.500,0;0",
        ",Pong,t\nmin,-20.7,0\nmax,14.6,1500",
        {"Pong": [-20.7, 14.6], "t": [0, 1500]},
        {"Pong": {"random": -20.7, "expert": 14.6}, "t": {"random": 0, "expert": 1500}},
        {"random": {"Pong": -20.7, "t": 0}, "human": {"Pong": 14.6, "t": 1500}},
        [{"env": "Pong", "random": -20.7, "human": 14.6}, {"env": "t", "random": 0, "human": 1500}],
    ],
    ids=range(7),
)
def test_reference_files(save, content):
    assert read_references(save(content)).of(["ALE/Pong-v5", "T-v1"]) == {
        "ALE/Pong-v5": (-20.7, 14.6),
        "T-v1": (0, 1500),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("game,random,human\nPong,3,3.0", "line 2: the random and human scores of Pong are equal"),
        ("game,random,human\nPong,3,nan", "line 2: the human score of Pong is 'nan'"),
        ("game,random,human\nPong,0,1\npong,0,2", "line 3: pong is there twice"),
        ("game,a,b\nPong,0,1", "needs the columns task, random and human"),
        ("game,random,human\nPung,0,1", "none for 'Pong'. Did you mean Pung"),
        ({"Pong": 3}, "in place of a random and a human score"),
    ],
)
def test_faults_of_a_reference_file_are_named(save, content, message):
    with pytest.raises(RunError, match=message):
        compare({"a": {"Pong": [1, 2]}}, normalize=save(content))


def test_the_57_games_are_those_that_ale_has():
    import ale_py.roms

    games = read_references("atari").by_task
    assert len(games) == 57 and set(map(task_key, games)) <= set(map(task_key, ale_py.roms.get_all_rom_ids()))
    assert all(random < human for random, human in games.values())


@pytest.mark.parametrize(("name", "first", "second"), [("remark", "wide", "deep"), ("lr", "0.1", "0.2")])
def test_an_unknown_column_that_makes_groups_is_not_pooled(save, name, first, second):
    def table(*values):
        return f"task,{name},score\n" + "".join(f"Pong,{value},{score}\n" for score, value in enumerate(values))

    with pytest.raises(RunError, match=f"the column '{name}' divides"):
        read(save(table(first, first, second, second)))
    assert len(compare(save(table(first, first, first))).tasks["Pong"].scores["scores"]) == 3


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (WIDE + "Mittelwert,635.25,488.38", "'Mittelwert' .* the mean of the tasks"),
        (WIDE + "Moyenne,635,488\nÉcart type,870.1,695.3", "'Écart type' .* the standard deviation"),
        (LONG + "合計,0,1270.5\n合計,1,976.75", "the sum of the tasks"),
        (LONG + "Gesamt,,2247.25", "the sum of the tasks"),
        (BY_TASK + "Среднее,1115.25,8.4", "the mean of the runs"),
        ("seed,BankHeist,Pong,Media\n0,1250.5,20,635.25\n1,980,-3.25,488.375", "the mean of the tasks"),
    ],
)
def test_a_summary_in_any_language_is_known_by_its_numbers(save, content, said):
    with pytest.warns(UserWarning, match=said):
        assert read(save(content)) == {"scores": SCORES}


@pytest.mark.parametrize(
    "rows",
    [
        "walk,1250.5,980\nrun,20,-3.25\nswim,635.25,490",  # one run is not the mean
        "walk,1,2\nrun,3,4\nswim,2,3",  # too few digits to tell
        "walk,500,500\nrun,500,500\nswim,500,500",
        "walk,1250.5,980\nrun,20,-3.25\nswim,20,-3.25",  # the least, but beside no mean
        "swim,635.25,488.375\nwalk,1250.5,980\nrun,20,-3.25",
        "walk,1250.5,980\nrun,20,-3.25\nPong,635.25,488.375",
    ],
)
def test_a_task_that_only_resembles_a_summary_is_kept(save, rows):
    assert len(read(save(f"task,seed 1,seed 2\n{rows}"))["scores"]) == 3


@pytest.mark.parametrize(
    "columns",
    [
        [[1, 3, 2]],
        [[100, 900, 500]],  # the mean, of round numbers
        [[250, 750, 500], [0, 1000, 500], [750, 250, 500]],
        [[500, 212.25, 500, 500]],  # the median, since most reach the best score
        [[500, 212.25, 500, 500], [131.5, 500, 500, 500], [500, 500, 77.125, 500]],
        [[9.5, 500, 500, 731.25, 500], [500, 8.25, 912.5, 500, 500]],
        [[0, 487.25, 487.25], [0, 312.75, 312.75]],  # the sum, since one fails
        [[1250.5, 1250.5], [980.25, 980.25]],
    ],
)
@pytest.mark.parametrize("role", ["task", "seed", "method"])
def test_what_is_a_summary_only_by_coincidence_is_kept_without_a_word(save, columns, role):
    other = "task" if role == "seed" else "seed"
    rows = [f"{name},n{at},{score}" for at, scores in enumerate(columns) for name, score in zip("abcde", scores)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* before it")
        found = read(save("\n".join([f"{role},{other},score", *rows])))
    kept = [score for tasks in found.values() for scores in tasks.values() for score in scores]
    assert sorted(kept) == sorted(score for scores in columns for score in scores)


def test_one_number_that_is_the_mean_is_kept_with_a_warning(save):
    with pytest.warns(UserWarning, match="'swim' counts as a task, although it equals the mean"):
        found = read(save("task,score\nwalk,1250.52\nhop,20.06\nswim,635.29"))
    assert found == {"scores": {"walk": [1250.52], "hop": [20.06], "swim": [635.29]}}


def test_a_task_that_fails_is_not_taken_away_with_the_sum_after_it(save):
    rows = "walk,1250.53,980.01\nhop,20.2,31.7\ncrawl,0,0\nswim,0,0\nSumme,1270.73,1011.71"
    assert sorted(read(save(f"task,seed 1,seed 2\n{rows}"))["scores"]) == ["crawl", "hop", "swim", "walk"]


def test_a_key_that_no_input_has_is_refused(save):
    path, other = save("task,run,score,success\nt,0,7,0.5\nt,1,8,0.25"), save("task,score\nt,1\nt,2", "other.csv")
    with pytest.raises(RunError, match=r"No input has scores under 'sucess'. Did you mean success\?"):
        read(path, key="sucess")
    with pytest.warns(UserWarning, match="other.csv has no column 'success'"):
        assert read(path, other, key="success") == {"other": {"t": [1, 2]}, "scores": {"t": [0.25, 0.5]}}


def test_a_file_of_evaluations_is_not_read_for_another_key(tmp_path):
    np.savez(path := tmp_path / "evaluations.npz", timesteps=[10], results=[[1.0, 2.0]])
    assert list(read(path).values()) == [{"task": [1.5]}]
    with pytest.raises(RunError, match="has only eval/mean_reward, and not eval/success_rate"):
        read(path, key="eval/success_rate")
