import csv
import json
from pathlib import Path

import pytest

from canter.common.monitor import load_results

SMALL = "--steps 128 --set n_steps=64 --set batch_size=32 --set n_epochs=1 --set backend=eager --eval-episodes 1"
SMALL += " --set policy_kwargs.net_arch=[4] --set learning_rate=0.01 --from sb3 --to cleanrl --out out"
ABLATE = f"ablate ppo Pendulum-v1 --env-kwargs max_episode_steps=20 {SMALL} --only truncation,kl_stop"


def mean_return(arm, seed):
    return load_results(f"out/{arm}/Pendulum-v1/seed_{seed}/logs")["r"].mean()


def test_effects_are_those_of_the_runs_and_more_seeds_train_only_what_is_missing(canter):
    first = canter(f"{ABLATE} --seeds 2 --seed 5 --workers 2")
    assert first.status == 0 and "Training 6 runs." in first.out and "target_kl is not set" in first.out
    assert Path("out/effects.png").stat().st_size
    assert "Training 3 runs." in canter(f"{ABLATE} --seeds 3 --launcher sequential").out

    effects = json.loads(canter(f"{ABLATE} --seeds 3 --json").out)["tasks"]["Pendulum-v1"]["effects"]
    gains = [mean_return("sb3+truncation=terminal", seed) - mean_return("sb3", seed) for seed in (5, 1005, 2005)]
    assert effects["truncation"]["gains"] == pytest.approx(gains, abs=1e-4) and all(gains)
    with open("out/effects.csv") as file:
        rows = {row["option"]: row for row in csv.DictReader(file)}
    assert list(rows) == list(effects) == ["truncation", "kl_stop", "all at once"]
    assert float(rows["truncation"]["low"]) == effects["truncation"]["low"]

    tested = json.loads(canter(f"{ABLATE} --seeds 3 --json --score test").out)["tasks"]["Pendulum-v1"]["effects"]
    assert len(tested["truncation"]["gains"]) == 3 and tested["truncation"]["gains"] != effects["truncation"]["gains"]
    assert "gamma was 0.99, and is now 0.9" in canter(f"{ABLATE} --set gamma=0.9").refusal
    assert "--seed was 5" in canter(f"{ABLATE} --seed 6").refusal


def test_a_failed_run_stops_no_other_and_is_left_out_by_name(canter, own_env):
    env = own_env("def reset(self, seed=None, options=None): assert seed != 1000; return super().reset(seed=seed)")
    result = canter(f"ablate ppo {env} {SMALL} --only value_clip --seeds 3 --seed 0 --launcher sequential")
    assert result.status == 1 and "3 runs failed" in result.err and "seed_1000" in result.err
    assert "1 of 3 seeds have no score" in result.out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{ABLATE} --to sb3", "both sb3"),
        (f"{ABLATE} --to cleanlr", "Did you mean cleanrl?"),
        (f"{ABLATE} --only value_clp", "Did you mean value_clip?"),
        (f"{ABLATE} --seeds 1", "--seeds"),
        (f"{ABLATE} --margin 0", "--margin must be a number above 0"),
        (f"{ABLATE} --set variant=sb3", "--from and --to"),
        (ABLATE.replace("Pendulum-v1", "Pendulum-v1 Pendulum"), "given twice"),
        ("ablate sac Pendulum-v1 --from sb3 --to cleanrl --out out", "SAC has none"),
    ],
)
def test_a_slip_is_one_line_and_writes_nothing(canter, line, cause):
    assert cause in canter(line).refusal and not Path("out").exists()


def test_a_folder_with_other_files_is_refused(canter):
    Path("out").mkdir(), Path("out/effects.csv").write_text("mine")
    assert "not empty" in canter(ABLATE).refusal and Path("out/effects.csv").read_text() == "mine"
