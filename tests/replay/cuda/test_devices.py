"""The cases beside this file run in a process of their own, since a stand-in device cannot be taken away again."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=needs_gpu)])
def test_steps_and_training_under_graphs(device):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *map(str, sorted(HERE.glob("cases_*.py")))]
    environment = os.environ | {"CANTER_TEST_DEVICE": device}
    run = subprocess.run(command, cwd=HERE.parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
