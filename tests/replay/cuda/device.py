"""The device that the cases run on: the stand-in, or with CANTER_TEST_DEVICE=cuda a real GPU."""

import os

import pytest
import torch

if os.environ.get("CANTER_TEST_DEVICE") == "cuda":
    DEVICE, machine = torch.device("cuda"), None
    torch.backends.cudnn.allow_tf32 = False  # the cases compare with the CPU
else:
    from tests.replay.cuda.stand_in import DEVICE as DEVICE
    from tests.replay.cuda.stand_in import machine

needs_stand_in = pytest.mark.skipif(machine is None, reason="looks inside the stand-in")
