"""The programs in examples/ run."""

import csv
import json
import math
import runpy
from pathlib import Path

import pytest

from canter import PPO
from canter.common.monitor import load_results

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.filterwarnings("ignore:.*get_linear_fn")
def test_one_run_of_the_atari_study_trains_logs_and_scores_whole_games(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CANTER_BACKEND", "eager")  # compiling takes longer than this run
    main = runpy.run_path(str(EXAMPLES / "atari_ppo.py"))["main"]
    command = ["Breakout", "--seed", "3", "--steps", "256", "--envs", "1", "--episodes", "1"]
    with pytest.warns(UserWarning, match="batch"):
        main(command)
    folder = Path("runs/atari_ppo/BreakoutNoFrameskip-v4/seed_3")
    model, result = PPO.load(folder / "model.zip"), json.loads((folder / "evaluation.json").read_text())
    assert (model.num_timesteps, model.max_grad_norm, model.observation_space.shape) == (256, math.inf, (4, 84, 84))
    last = list(csv.DictReader((folder / "progress.csv").read_text().splitlines()))[-1]
    assert float(last["train/learning_rate"]) == pytest.approx(1.25e-4)
    assert float(last["train/clip_range_vf"]) == pytest.approx(0.1)
    assert result["scores"] == [load_results(str(folder)).r.iloc[-1]] and result["seed"] == 3
    assert "in 1 games" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(command)
