import os
import re
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common import callbacks as peer

from canter import PPO
from canter.common import callbacks as ours
from canter.common.env_util import make_vec_env
from canter.common.maskable.callbacks import MaskableEvalCallback
from canter.common.monitor import load_results
from canter.common.vec_env import VecMonitor
from canter.training.callbacks import progress
from tests.log.lives import killed, needs_fork

pytestmark = [needs_fork, pytest.mark.filterwarnings("error::canter.store.state.ResumeWarning")]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Halt(Exception):
    pass


class Rising(gym.Wrapper):
    """Each episode pays more than the last, so that every evaluation finds a new best model."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward * 1e-3 + self.episodes + observation[0], *rest


def script(folder, library, evaluator, at=None, then=None):
    def fault(variables, _):
        return then() if model.num_timesteps == at else True

    env = make_vec_env(lambda: Rising(gym.make("CartPole-v1", max_episode_steps=5)), seed=3, monitor_dir=folder)
    patience = library.StopTrainingOnNoModelImprovement(50)
    evaluation = evaluator(
        env, library.StopTrainingOnRewardThreshold(1e9), patience, 2, 11, folder, folder, deterministic=False, verbose=0
    )
    tally, saving = library.StopTrainingOnMaxEpisodes(1000), library.CheckpointCallback(2, folder)
    every = library.EveryNTimesteps(21, saving)
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, seed=0, backend="eager")
    everything = [fault, evaluation, library.CallbackList([tally, every]), library.LogEveryNTimesteps(13)]
    model.learn(96, everything, checkpoint_dir=f"{folder}/run", checkpoint_every=32)
    return {
        "weights": weights_of(model),
        "best": (weights_of(PPO.load(f"{folder}/best_model")), evaluation.best_mean_reward),
        "history": {name: array.tolist() for name, array in np.load(f"{folder}/evaluations.npz").items()},
        "episodes": load_results(folder)["r"].tolist(),
        "counts": [tally.n_episodes, every.last_time_trigger, saving.n_calls, patience.n_calls, everything[-1].n_calls],
        "saved": sorted(file.name for file in Path(folder).glob("rl_model*")),
    }


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).tolist()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def halt():
    raise Halt


@pytest.mark.parametrize(("library", "evaluator"), [(ours, ours.EvalCallback), (peer, peer.EvalCallback)])
def test_callbacks_and_their_files_end_as_without_the_kills(library, evaluator):
    def after_restore(at):
        with pytest.raises(Halt):
            script("a", library, evaluator, at, halt)

    killed(lambda: script("a", library, evaluator, 25, die))
    assert Path("a/best_model.zip").exists()
    after_restore(1)
    assert not Path("a/best_model.zip").exists()
    killed(lambda: script("a", library, evaluator, 90, die))
    assert PPO.load("a/best_model").num_timesteps == 88
    after_restore(65)
    assert PPO.load("a/best_model").num_timesteps == np.load("a/evaluations.npz")["timesteps"][-1] == 55
    os.truncate(max(Path("a/run").glob("checkpoint-*.zip")), 100)
    with pytest.warns(UserWarning, match="falls back"):
        after_restore(33)
    assert PPO.load("a/best_model").num_timesteps == 22
    with pytest.warns(UserWarning, match="falls back"):
        resumed = script("a", library, evaluator)
    assert resumed == script("b", library, evaluator)


def test_a_masked_evaluation_in_a_monitored_vector_goes_on_with_its_episodes():
    def run(folder, at=None):
        env = VecMonitor(
            make_vec_env("CartPole-v1", 2, seed=1, env_kwargs={"max_episode_steps": 30}), keep_existing=True
        )
        evaluation = MaskableEvalCallback(env, None, None, 2, 8, folder, use_masking=False, verbose=0)
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, seed=0, backend="eager")
        fault = lambda *_: die() if model.num_timesteps == at else True  # noqa: E731
        model.learn(48, [fault, evaluation], checkpoint_dir=folder, checkpoint_every=16)
        return evaluation.evaluations_results, env.episode_count, env.reset().tolist()

    killed(lambda: run("a", 27))
    assert run("a") == run("b")


def test_the_bar_starts_at_the_resumed_step(monkeypatch):
    def run(at=None):
        def callback(*_):
            return die() if model.num_timesteps == at else True

        model = PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, backend="eager")
        model.learn(32, callback, progress_bar=True, checkpoint_dir="run", checkpoint_every=16)

    killed(lambda: run(20))
    texts, frame = [], progress.ProgressBarCallback._frame

    def noted(self, finished=False):
        row = frame(self, finished)
        texts.append(re.match(r"\d+/\d+", str(next(row.columns[1].cells)))[0])
        return row

    monkeypatch.setattr(progress.ProgressBarCallback, "_frame", noted)
    run()
    assert (texts[1], texts[-1]) == ("16/32", "32/32")
