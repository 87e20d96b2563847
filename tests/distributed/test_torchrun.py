"""The command line under the real launcher."""

import os
import subprocess
import sys

import numpy as np

from canter import PPO
from canter.training.resume import newest_checkpoint
from tests.distributed.ranks import LOOPBACK, free_port, needs_fork, weights


@needs_fork
def test_two_ranks_train_one_run_with_a_drawn_seed(tmp_path):
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    train = "-m canter train ppo CartPole-v1 --no-tuned --steps 64 --eval-every 32 --eval-episodes 1"
    options = "--set n_steps=16 --set batch_size=8 --set n_epochs=1"
    ended = subprocess.run(
        [sys.executable, *f"{launch} {train} {options}".split()],
        cwd=tmp_path,
        env=os.environ | LOOPBACK | {"CANTER_BACKEND": "eager"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("2 ranks share the steps") == ended.stdout.count("Finished after 64 steps") == 1
    (run,) = (tmp_path / "runs").iterdir()
    model, other = PPO.load(run / "model.zip"), PPO.load(newest_checkpoint(run / "checkpoints/rank-1"))
    assert model._n_updates == 2 and np.array_equal(weights(model), weights(other))
    assert {path.name for path in run.glob("logs/*.csv")} == {"progress.csv", "0.monitor.csv", "rank1.0.monitor.csv"}
