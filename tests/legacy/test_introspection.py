import importlib.util
import inspect
import subprocess
import sys

import pytest

from canter import DQN, PPO, TRPO


def test_getfullargspec_lists_the_arguments():
    assert inspect.getfullargspec(PPO.__init__).args[:4] == ["self", "policy", "env", "learning_rate"]


def test_dir_lists_only_what_can_be_read():
    assert "load_parameters" not in dir(DQN("MlpPolicy", "CartPole-v1", buffer_size=10))


def test_probing_for_an_old_module_finds_nothing():
    assert importlib.util.find_spec("canter.common.cmd_util") is None
    with pytest.raises(ModuleNotFoundError, match="env_util"):
        importlib.import_module("canter.common.cmd_util")


def test_submodules_are_attributes_of_their_packages():
    program = "import canter; canter.common.vec_env.vec_normalize.VecNormalize; canter.common.maskable.utils"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_trpo_refuses_a_hook_that_it_would_not_call():
    class Own(TRPO):
        def _compute_actor_grad(self): ...

    with pytest.raises(TypeError, match="Override `train`"):
        Own("MlpPolicy", "CartPole-v1")
