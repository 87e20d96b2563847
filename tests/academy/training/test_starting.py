import subprocess
import sys

SCRIPT = """
import sys, torch
from canter.academy.training.starting import without_dynamo

before = dict(vars(torch.optim.Optimizer))
with without_dynamo():
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
assert "torch._dynamo" not in sys.modules
assert all(vars(torch.optim.Optimizer)[name] is method for name, method in before.items())
"""


def test_an_optimizer_is_made_and_saved_without_importing_the_compiler():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
