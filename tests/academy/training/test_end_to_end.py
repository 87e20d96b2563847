"""With real learners, a real Academy, and the real command."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import yaml

from canter import PPO, SAC
from canter.academy import Academy, Agent, LearningBrain, learn
from canter.academy.training import keeper
from tests.academy.training.mocks import column, status_in

NETWORK = {"hidden_units": 8, "num_layers": 1}
ON_POLICY = {"trainer_type": "ppo", "hyperparameters": {"batch_size": 32, "buffer_size": 60, "learning_rate": 0.02}}
OFF_POLICY = {"trainer_type": "sac", "hyperparameters": {"batch_size": 32, "learning_rate": 0.02, "init_entcoef": 0.05}}
OFF_POLICY["hyperparameters"] |= {"steps_per_update": 4}


class Guesser(Agent):
    def agent_reset(self):
        self.coin = np.random.randint(2)

    def collect_observations(self):
        self.add_vector_obs(self.coin, 2)

    def agent_action(self, vector_action, text_action):
        self.add_reward(float(vector_action[0] == self.coin))
        self.done()


class Guessing(Academy):
    reset_parameters = {"level": 0.0}

    def __init__(self, brains="AB", fatal_level=None):
        self.names, self.fatal_level = brains, fatal_level

    def initialize_academy(self):
        for name in self.names:
            brain = LearningBrain(name, 2, branches=[2])
            for _ in range(4):
                self.add_agent(Guesser(brain))

    def academy_step(self):
        if self.reset_parameters["level"] == self.fatal_level and self.get_step_count() == 60:
            os.kill(os.getpid(), signal.SIGKILL)


class Sealed(Guessing):
    runs_user_code = False


def test_two_algorithms_learn_at_once_and_a_seed_gives_the_same_run(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "INTERVAL", 0.3)  # so that each run is saved at other moments
    monkeypatch.setattr(keeper, "SHARE", 1)
    usual = {"network_settings": NETWORK, "max_steps": 800, "summary_freq": 200}
    settings = {"behaviors": {"A": ON_POLICY | usual, "B": OFF_POLICY | usual | {"threaded": True}}}
    first, same, other = (
        learn(settings, world, results_dir=tmp_path, run_id=name, seed=seed, verbose=0)
        for name, world, seed in (("first", Guessing, 0), ("same", Sealed, 0), ("other", Guessing, 1))
    )
    for name, algorithm in (("A", PPO), ("B", SAC)):
        assert first.brains[name].mean_reward > 0.85 and first.brains[name].onnx_file.exists()
        weights = algorithm.load(first.brains[name].model_file).policy.parameters_to_vector()
        assert (weights == same.models[name].policy.parameters_to_vector()).all()
        assert (weights != other.models[name].policy.parameters_to_vector()).any()

    flags = {"results_dir": tmp_path, "run_id": "first", "inference": True, "deterministic": True}
    assert [each.mean_reward for each in learn(settings, Guessing, verbose=0, **flags).brains.values()] == [1, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_command_resumes_in_the_same_lesson(tmp_path):
    criteria = {"behavior": "A", "threshold": 0.8, "min_lesson_length": 50, "require_reset": True}
    lessons = [{"name": "Easy", "value": 0, "completion_criteria": criteria}, {"name": "Hard", "value": 1}]
    behavior = ON_POLICY | {"network_settings": NETWORK, "max_steps": 1200, "summary_freq": 100}
    config = {"behaviors": {"A": behavior}, "environment_parameters": {"level": {"curriculum": lessons}}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    flags = ["config.yaml", f"--env={__file__}:Guessing", "--seed=0", "--env-args", "brains=A", "fatal_level=1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-m", "canter", "learn", *flags], cwd=tmp_path, env=environment)
    assert killed.returncode == -signal.SIGKILL

    folder = tmp_path / "results" / "ppo"
    saved_step = status_in(folder)["metadata"]["canter"]["brains"]["A"]["steps"]
    assert column(folder / "A")[-1] > saved_step
    with pytest.warns(UserWarning, match="env_args was"):
        result = learn(tmp_path / "config.yaml", Guessing("A"), results_dir=folder.parent, resume=True, verbose=0)
    assert column(folder / "A") == list(range(100, 1201, 100)) and result.models["A"].num_timesteps == 1200
    later = slice(saved_step // 100, None)
    assert set(column(folder / "A", "Environment/Lesson Number/level")[later]) == {1}
    assert min(column(folder / "A", "Environment/Cumulative Reward")[later]) > 0.75
