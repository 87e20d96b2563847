"""`canter train --seeds`, and resuming and plotting such a folder."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from canter.experiment.aggregate import estimate
from canter.experiment.folder import open_run
from canter.log import restore_logged_data
from tests.cli.test_resume import RUN, files_in, result_of, signalled

LINE = f"train ppo CartPole-v1 {RUN} --eval-episodes 2"
IN_TURN = "--launcher sequential"
SAMPLE = Path(__file__).parents[1] / "experiment" / "seeds_format_1"


def seeds_of(folder):
    return sorted(open_run(path).settings.seed for path in Path(folder).glob("seed_*"))


def test_seeds_side_by_side_are_the_runs_that_each_would_be_alone(canter, no_plotting):
    result = canter(f"{LINE} --seed 3 --seeds 3 --workers 2 --out all")
    assert (result.status, seeds_of("all")) == (0, [3, 1003, 2003])
    canter(f"{LINE} --seed 1003 --out alone")
    assert result_of("all/seed_1003") == result_of("alone") != result_of("all/seed_3")
    assert canter("eval all/seed_3 --best --episodes 1").status == 0
    assert "such as all/seed_1003" in canter("eval all").refusal.replace("\\", "/")

    tests = [restore_logged_data(f"all/seed_{seed}")["eval"]["mean_reward"][-1] for seed in (3, 1003, 2003)]
    assert [float(row) for row in re.findall(r"^ +\d+ +192 +\S+ +(\S+)", result.out, re.M)] == tests
    printed = re.search(r"test return +(\S+), the mean of 3 seeds \(95% interval (\S+) to (\S+)\)", result.out)
    assert list(map(float, printed.groups())) == pytest.approx(estimate(tests), abs=0.06)


def test_a_failed_seed_stops_no_other_and_the_same_command_finishes_only_what_is_missing(canter, own_env, no_plotting):
    own_env(
        "def reset(self, seed=None, **_):\n        import os\n"
        "        if seed == 1000 and os.path.exists('broken'): raise OSError('no [red]licence')\n"
        "        return super().reset(seed=seed)"
    )
    Path("broken").touch()
    line = f"train ppo Own-v0 --import own_envs {RUN} --eval-every 0 --out all"
    failed = canter(f"{line} --seed 0 --seeds 3")
    assert failed.status == 1
    assert re.search(
        r"error: 1 of 3 runs failed \(seed_1000\).*no \[red\]licence.*canter resume all --trust", failed.err
    )
    assert re.search(r"1000 +0 +- +failed: .*licence", failed.out)
    assert "the mean of 2 seeds" in failed.out

    Path("broken").unlink()
    done = files_in("all/seed_0") | files_in("all/seed_2000")
    assert "add --trust" in canter("resume all").refusal
    assert "of which 2 finished earlier" in canter(f"{line} --seeds 4").out
    assert [open_run(path).is_finished for path in Path("all").glob("seed_*")] == [True] * 4
    assert files_in("all/seed_0") | files_in("all/seed_2000") == done

    before = files_in("all")
    assert "Nothing is missing" in canter(f"{line} --seeds 2").out
    assert "gamma was 0.99, and is now 0.5" in canter(f"{line} --seeds 5 --set gamma=0.5").refusal
    assert "--seed was 0, and is now 1000" in canter(f"{line} --seeds 5 --seed 1000").refusal
    assert "Add --seeds" in canter(line).refusal
    assert files_in("all") == before


def test_ctrl_c_saves_and_either_command_goes_on_to_the_same_runs(canter, no_plotting):
    line = f"{LINE} --seeds 2 {IN_TURN}"
    stopped = signalled(canter, line, signal.SIGINT, 96)
    (folder,) = Path("runs").iterdir()
    assert (stopped.status, stopped.out.count("not finished"), "canter resume runs" in stopped.out) == (130, 2, True)
    assert signalled(canter, line, signal.SIGTERM, 160).status == 143
    assert list(Path("runs").iterdir()) == [folder]
    first, second = seeds_of(folder)
    shutil.rmtree(folder / f"seed_{second}")
    assert canter(f"resume {folder} {IN_TURN}").status == 0
    canter(f"{line} --seed {first}")
    for seed in (first, second):
        assert result_of(folder / f"seed_{seed}") == result_of(f"runs/ppo_CartPole-v1_2/seed_{seed}")


def test_a_config_files_seed_is_not_replaced_by_that_of_an_earlier_run(canter, no_plotting):
    line = f"{LINE} --config c.yml --seeds 1 {IN_TURN}"
    Path("c.yml").write_text("seed: 3")
    assert signalled(canter, line, signal.SIGINT, 32).status == 130
    Path("c.yml").write_text("seed: 4")
    assert "--seed was 3, and is now 4" in canter(f"{line} --out runs/ppo_CartPole-v1_1").refusal
    assert signalled(canter, line, signal.SIGINT, 32).status == 130
    assert [seeds_of(folder) for folder in sorted(Path("runs").iterdir())] == [[3], [4]]


def test_seeds_that_would_write_the_same_files_get_a_warning(canter, no_plotting):
    Path("c.yml").write_text("callback: {CheckpointCallback: {save_freq: 1000, save_path: models}}")
    stopped = signalled(canter, f"{LINE} --config c.yml --seeds 2 {IN_TURN}", signal.SIGINT, 32)
    assert "warning: Every seed has 'CheckpointCallback' write to 'models'" in stopped.err


def test_a_seed_without_checkpoints_begins_again(canter, no_plotting):
    line = LINE.replace("--checkpoint-every 64", "--no-checkpoints") + f" --seed 0 --seeds 1 {IN_TURN} --out"
    assert signalled(canter, f"{line} run", signal.SIGINT, 96).status == 130
    assert "one seed, which gives no interval" in canter(f"{line} run").out
    canter(f"{line} whole")
    assert result_of("run/seed_0") == result_of("whole/seed_0")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--seeds 0", "--seeds must be"),
        ("--seeds 1e9", "at most"),
        ("--workers 2", "Add --seeds"),
        ("--seeds 2 --launcher rey", "ray"),
        ("--seeds 2 --seed 4294967000", "largest seed"),
        ("--eval-every 0 --eval-episodes 3", "do not go together"),
    ],
)
def test_a_slip_is_one_line_and_writes_nothing(canter, flags, advice):
    assert advice in canter(f"train ppo CartPole-v1 {flags}").refusal
    assert list(Path().iterdir()) == []


def test_folders_of_seeds_are_drawn_as_bands_and_a_seed_that_is_left_out_is_named(canter, sample):
    import matplotlib

    for name in ("one", "other"):
        shutil.copytree(SAMPLE, name)
    assert "Nothing is missing" in canter("resume one").out
    assert Path("one/learning-curve.png").read_bytes().startswith(b"\x89PNG")
    Path("other/seed_1000/finished").unlink()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        result = canter("plot one other --key eval/mean_reward --statistic IQM --out both.svg")
    assert "not finished: seed_1000" in result.err
    texts = re.findall(r">([^<]+)</text>", Path("both.svg").read_text())
    assert {"one (3 seeds)", "other (2 seeds)", "Test return, IQM of seeds with 95% t interval"} <= {*texts}
    assert "has not logged eval/mean_reward" in canter("plot one sample --key eval/mean_reward").refusal

    Path("one/seeds.json").write_text('{"format": 2, "seeds": [0]}')
    assert "newer canter" in canter("plot one").refusal
    Path("one/seeds.json").unlink()
    assert canter("plot one").status == 0
    shutil.copytree(sample, "one/unlike")
    assert "not a run folder" in canter("plot one").refusal
