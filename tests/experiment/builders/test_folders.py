import codecs
import dataclasses
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from canter import PPO
from canter import experiment as ce
from canter.experiment.folder import open_run
from canter.log.monitor_files import load_results
from canter.ops.schedules import LinearSchedule
from canter.store.errors import UntrustedError
from canter.training.action_noise import NormalActionNoise
from tests.experiment.builders.small import Walk, Walks, builder, cart_pole, weights

SAMPLE = Path(__file__).with_name("experiment_format_1")
FOLDER = Path("log/walk")
FAILS_AT = {}
"""The step at which `Counting` raises, by the seed of the model."""


class Counting(ce.EpochTrainCallback):
    """What it has counted bears on the result, so a resumed run needs it."""

    def __init__(self):
        self.calls = 0

    def callback(self, epoch, env_step, context):
        if FAILS_AT.get(context.policy.seed) == env_step:
            raise OSError("the power is out")
        self.calls += 1
        context.policy.gamma = 0.9**self.calls


class Line:
    def __init__(self):
        self.reports, self.saves = [], 0

    def report(self, progress):
        self.reports.append(progress)

    def saved(self):
        self.saves += 1


def tempered(temperature):
    return lambda logits: torch.distributions.Categorical(logits=logits / temperature)


def untimed(stats):
    return dataclasses.replace(stats, timing=None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def sample_builder():
    made = builder(
        ce.TD3ExperimentBuilder, cart_pole(), keep=True, update_per_step=0.125, config=dict(checkpoints=False)
    )
    made.env_factory = ce.EnvFactoryRegistered(task="Pendulum-v1", train_seed=1, test_seed=9, max_episode_steps=5)
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.2))
    made.with_td3_params(ce.TD3Params(actor_lr=LinearSchedule(0.01, 0.0, 1), exploration_noise=noise))
    made.with_actor_factory_default([3], torch.nn.Tanh).with_critic_factory_default([3]).with_optim_factory_default()
    return made.with_normalization().with_epoch_stop_callback(ce.EpochStopCallbackRewardThreshold(0))


def test_the_folder_is_a_run_folder(monkeypatch):
    monkeypatch.setattr("canter.experiment.builders.experiment.git_state", lambda: ce.provenance.GitState("abc", True))
    result = builder(factory=cart_pole(max_episode_steps=4), keep=True, num_epochs=2).build().run(experiment_name="a/b")
    run = open_run("log/a/b")
    settings = run.settings
    assert run.is_finished and (settings.algorithm, settings.env, settings.seed) == ("ppo", "CartPole-v1", 42)
    assert (settings.git_commit, settings.steps, settings.options["n_steps"]) == ("abc", 32, 8)
    assert settings.versions["PyTorch"] == torch.__version__
    assert load_results(run.logs)["l"].tolist() == [4] * 8
    assert ce.restore_logged_data(run.folder)["test"]["env_step"].tolist() == [0, 16, 32]
    assert weights(PPO.load(run.model_file)) == weights(result.model)


def test_a_name_is_run_once_and_then_read():
    experiment = builder(keep=True).with_normalization().build()
    first, before = experiment.run(), contents(FOLDER)
    with pytest.raises(FileExistsError, match="raise_error_on_dirname_collision=False"):
        experiment.run()
    for same in (experiment, ce.Experiment.from_directory(FOLDER)):
        again = same.run(raise_error_on_dirname_collision=False)
        assert (again.trainer_result, weights(again.model)) == (first.trainer_result, weights(first.model))
        assert again.model.normalization.obs_rms.count == first.model.normalization.obs_rms.count
    assert experiment.as_job().run(FOLDER, None) == first.trainer_result
    assert contents(FOLDER) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda made: made.with_ppo_params(ce.PPOParams(lr=0.5)), r"params\.lr was 0\.001, and is now 0\.5"),
        (lambda made: made.with_dist_fn(tempered(3)), "dist_fn was the function"),
        (lambda made: setattr(made.env_factory, "shift", 1) or made, "shift was 0, and is now 1"),
        (lambda made: setattr(made.experiment_config, "seed", 1) or made, "seed was 42"),
    ],
)
def test_a_folder_with_other_settings_is_refused(change, message):
    made = builder(keep=True, config=dict(checkpoints=False)).with_dist_fn(tempered(2))
    made.build().run()
    before, other = contents(FOLDER), change(made).build()
    for attempt in (lambda: other.as_job().run(FOLDER, Line()), lambda: other.save(FOLDER)):
        with pytest.raises(ce.RunError, match=message):
            attempt()
    assert contents(FOLDER) == before


def test_a_run_that_cannot_start_leaves_its_name_free_and_other_files_alone():
    with pytest.raises(ValueError, match="dist_fn"):
        builder(keep=True).with_dist_fn(torch.distributions.Normal).build().run()
    assert builder(keep=True).build().run().trainer_result.train_step == 16
    Path("log/notes/logs").mkdir(parents=True)
    Path("log/notes/logs/mine.txt").write_text("mine")
    for name, message in (("notes", "not empty"), ("../up", "inside persistence_base_dir")):
        with pytest.raises(ce.RunError, match=message):
            builder(keep=True).build().run(name)
    assert list(contents(Path("log/notes")).values()) == [b"mine"]


@pytest.mark.parametrize("kind", [ce.PPOExperimentBuilder, ce.DQNExperimentBuilder])
def test_a_job_resumes_exactly(kind, monkeypatch):
    prefill = dict(start_timesteps=12) if kind is ce.DQNExperimentBuilder else {}
    made = builder(kind, keep=True, num_epochs=4, update_per_step=0.125, config=dict(checkpoint_every=32), **prefill)
    job, line = made.with_normalization().with_epoch_train_callback(Counting()).build().as_job(), Line()
    whole = job.run(Path("whole"), line)
    assert line.saves >= 3 and line.reports[-1][:2] == (64, 64)
    monkeypatch.setitem(FAILS_AT, 42, 48)
    with pytest.raises(OSError, match="power"):
        job.run(Path("cut"), Line())
    monkeypatch.setitem(FAILS_AT, 42, 16)  # which a run that started again would meet
    assert untimed(job.run(Path("cut"), Line())) == untimed(whole)

    def outcome(folder):
        models = [weights(job.experiment.agent.algorithm.load(f"{folder}/{one}")) for one in ("model", "best_model")]
        tests = ce.restore_logged_data(folder)["test"]["returns_stat"]["mean"]
        return models, tests.tolist(), sorted(load_results(f"{folder}/logs")["r"])

    assert outcome("cut") == outcome("whole")


def test_a_collection_shows_a_failure_and_then_finishes_what_is_missing(monkeypatch):
    collection = builder(keep=True, num_epochs=2).with_epoch_train_callback(Counting()).build_seeded_collection(3)
    monkeypatch.setitem(FAILS_AT, 1042, 16)
    with pytest.warns(UserWarning, match="1 of 3 experiments failed"):
        first = collection.run("sequential", show_progress=False)
    assert [bool(one) for one in first] == [True, False, True] and "the power is out" in first[1].error
    with pytest.raises(AttributeError, match="because it failed"):
        first[1].best_reward  # noqa: B018
    monkeypatch.setattr(sys.modules[__name__], "FAILS_AT", {42: 0, 2042: 0})
    second = collection.run(ce.RegisteredExpLauncher.sequential, show_progress=False)
    assert second[::2] == first[::2] and second[1].train_step == 32
    band = ce.aggregate_logs([one.folder() for one in collection], "test/returns_stat/mean")
    assert band.steps[-1] == 32 and band.low[-1] < band.value[-1] < band.high[-1]
    with pytest.raises(ce.RunError, match="Two experiments would run in"):
        ce.ExperimentCollection([collection.experiments[0]] * 2).run("sequential")


def test_the_best_model_keeps_the_statistics_of_its_moment_and_is_restored():
    class Fading(Walks):
        def create_env(self, mode):
            return Declining(mode.value, shift=5.0)

    class Declining(Walk):
        episodes = 0

        def step(self, action):
            obs, _, done, *rest = super().step(action)
            self.episodes += done
            return obs, float(done and self.episodes == 2), done, *rest  # only the test after the first epoch scores

    last = (
        builder(factory=Fading(), keep=True, num_epochs=3, num_test_envs=1, num_test_episodes=1)
        .with_normalization()
        .build()
        .run()
        .model
    )
    best = PPO.load(FOLDER / "best_model.zip")
    counts = [round(model.normalization.obs_rms.count) for model in (best, last)]
    assert (best.num_timesteps, counts) == (16, [18, 50])
    world = ce.Experiment.from_directory(FOLDER).create_experiment_world("more", reset_collectors=False)
    assert weights(world.policy) == weights(best)
    np.testing.assert_array_equal(world.envs.test_envs.obs_rms.mean, best.normalization.obs_rms.mean)


def test_what_is_saved_comes_back_equal_without_trust():
    experiment = builder(factory=Walks(train_seed=3, venv_type="subproc")).with_epoch_train_callback(Counting()).build()
    experiment.save("saved")
    assert ce.Experiment.from_directory("saved") == experiment


def test_the_sample_of_format_1_opens_and_is_finished():
    shutil.copytree(SAMPLE, FOLDER)
    experiment = ce.Experiment.from_directory(FOLDER, restore_policy=False)
    assert experiment.describe().tree == sample_builder().build().describe().tree
    result = experiment.run(raise_error_on_dirname_collision=False)
    assert (result.trainer_result.train_step, result.trainer_result.gradient_step) == (16, 2)
    assert result.model.lr_schedule(0.5) == 0.005


def test_a_function_needs_trust_or_to_be_given_again():
    builder().with_dist_fn(tempered(2)).with_options(learning_rate=lambda left: left / 8).build().save("saved")
    with pytest.raises(UntrustedError, match=r"agent\.dist_fn is a pickled .*custom_objects.*trust=True"):
        ce.Experiment.from_directory("saved")
    for options in (dict(trust=True), dict(custom_objects=dict(dist_fn=tempered(2)))):
        agent = ce.Experiment.from_directory("saved", **options).agent
        assert agent.dist_fn(torch.tensor([2.0, 0.0])).logits.diff() == pytest.approx(-1)
        assert agent.options["learning_rate"](0.5) == 1 / 16


def edited(*replacements, encode=str.encode):
    builder(factory=cart_pole()).build().save("saved")
    text = (file := Path("saved/experiment.json")).read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new, 1)
    file.write_bytes(encode(text))
    return ce.Experiment.from_directory("saved")


@pytest.mark.parametrize("encode", [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")])
def test_a_description_as_people_save_it_reads_the_same(encode):
    read = edited(("\n", "\r\n"), ('"num_epochs": 1', '"num_epochs": "1e0"'), encode=encode)
    assert read == builder(factory=cart_pole()).build()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade canter"),
        ('"num_epochs"', '"num_epoch"', "Did you mean num_epochs"),
        ('"num_epochs": 1', '"num_epochs": 1, "num_epochs": 2', "given twice"),
        ('"num_epochs": 1', '"num_epochs": "many"', "num_epochs must be"),
        ('"num_epochs": 1', '"num_epochs": ' + "[" * 100 + "]" * 100, "levels deep"),
        ('"num_epochs": 1,', '"num_epochs": 1', "line"),
        ('"CartPole-v1"', '"this:CartPole-v1"', "imports that module.*trust=True"),
        ("canter.ppo:PPO", "subprocess:Popen", "agent.algorithm is the class subprocess:Popen"),
        ("canter.experiment:EnvFactoryRegistered", "this:Factory", "no imported module defines"),
        ('"task"', '"create_env"', "replaces the method"),
    ],
)
def test_a_bad_description_is_refused_with_its_cause(old, new, message):
    with pytest.raises(ValueError, match=message):
        edited((old, new))
    assert "this" not in sys.modules


SCRIPT = """
import gymnasium as gym, torch
from gymnasium.envs.classic_control import CartPoleEnv
from canter import experiment as ce

class Heavy(CartPoleEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(obs[0]), *rest

class Mine(ce.EnvFactoryRegistered):
    pass

def sharp(logits):
    return torch.distributions.Categorical(logits=2 * logits)
"""


def test_a_scripts_own_classes_run_in_workers_and_need_trust_elsewhere(monkeypatch):
    exec(SCRIPT, script := {"__name__": "never_imported"})
    monkeypatch.setitem(gym.registry, "Heavy-v0", gym.envs.registration.EnvSpec("Heavy-v0", script["Heavy"]))
    made = builder(factory=script["Mine"](task="Heavy-v0"), keep=True).with_dist_fn(script["sharp"])
    local, sequential = (
        made.with_name(name).build_seeded_collection(2).run(ce.make_launcher(name, workers=1), show_progress=False)
        for name in ("local", "sequential")
    )
    assert [*map(untimed, local)] == [*map(untimed, sequential)] and local[0].best_reward != local[1].best_reward
    folder = next(Path("log").glob("local*"))
    with pytest.raises(UntrustedError, match="env_factory is the class never_imported:Mine"):
        ce.Experiment.from_directory(folder)
    for options in (dict(trust=True), dict(custom_objects=dict(env_factory=script["Mine"], dist_fn=script["sharp"]))):
        result = ce.Experiment.from_directory(folder, **options).run(raise_error_on_dirname_collision=False)
        assert result.trainer_result in local and result.model.policy.action_dist.dist_fn.__name__ == "sharp"


def test_a_run_without_checkpoints_starts_again_and_a_saved_folder_keeps_its_files(monkeypatch):
    made = builder(keep=True, num_epochs=2, config=dict(checkpoints=False)).with_epoch_train_callback(Counting())
    monkeypatch.setitem(FAILS_AT, 42, 16)
    with pytest.raises(OSError, match="power"):
        made.build().as_job().run(FOLDER, Line())
    monkeypatch.delitem(FAILS_AT, 42)
    made.build().as_job().run(FOLDER, Line())
    assert ce.restore_logged_data(FOLDER)["test"]["env_step"].tolist() == [0, 16, 32]
    assert len(load_results(FOLDER / "logs")) == 6

    Path("log/mine/logs").mkdir(parents=True)
    Path("log/mine/logs/notes.txt").write_text("mine")
    made.build().save("log/mine")
    made.build().run("mine")
    assert Path("log/mine/logs/notes.txt").read_text() == "mine"
