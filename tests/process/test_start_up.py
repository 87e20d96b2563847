import subprocess
import sys

SCRIPT = """
import io, sys, torch
from canter import SAC

before = dict(vars(torch.optim.Optimizer))
small = {"buffer_size": 9, "learning_starts": 2, "batch_size": 2, "policy_kwargs": {"net_arch": [2]}}
model = SAC("MlpPolicy", "Pendulum-v1", seed=0, backend="replay", device="cpu", **small).learn(4)
model.save(file := io.BytesIO())
file.seek(0)
assert SAC.load(file).actor.optimizer.state
assert "torch._dynamo" not in sys.modules
assert all(vars(torch.optim.Optimizer)[name] is method for name, method in before.items())
"""


def test_a_model_is_made_trained_saved_and_loaded_without_importing_the_compiler():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
