import csv
import json
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from canter import ARS, DQN, PPO
from canter.academy import CurriculumCallback, GymnasiumWorld
from canter.academy.settings import SettingsWarning
from canter.academy.vec_env import WorldVecEnv
from canter.common.callbacks import BaseCallback
from canter.common.logger import configure
from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from canter.experiment.errors import RunError
from canter.training.resume import ResumeError, ResumeWarning

RAMP = Path(__file__).parent / "settings" / "cases" / "curricula" / "ramp"


class Slope(gym.Env):
    """Shows the angle that it was reset with and the present one. An episode has 5 steps, and a return of 10."""

    observation_space = gym.spaces.Box(-100, 100, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.ramp_angle, self.crate_mass, self.first, self.time = -1.0, -1, -1.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first, self.time = self.ramp_angle, 0
        return self._seen(), {}

    def step(self, action):
        self.time += 1
        return self._seen(), 2.0, self.time == 5, False, {}

    def _seen(self):
        return np.array([self.first, self.ramp_angle, self.time], np.float32)


class Told(Slope):
    def set_parameters(self, values):
        self.ramp_angle = 2 * values["tilt"]


class Witness(BaseCallback):
    def __init__(self, fail_at=None):
        super().__init__()
        self.seen, self.fail_at = [], fail_at

    def _on_step(self):
        if self.num_timesteps == self.fail_at:
            raise OSError("power cut")
        self.seen.append(self.locals["new_obs"].tolist())
        return True


def staircase(*values, name="ramp_angle", **criteria):
    criteria = {"threshold": 9, "min_lesson_length": 2, "signal_smoothing": False} | criteria
    lessons = [{"value": value, "completion_criteria": criteria} for value in values[:-1]]
    return {name: {"curriculum": [*lessons, {"value": values[-1]}]}}


def uniform(low, high):
    return {"sampler_type": "uniform", "sampler_parameters": {"min_value": low, "max_value": high}}


def ppo(env):
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, seed=0, backend="eager")


def dqn(env):
    return DQN("MlpPolicy", env, learning_starts=8, buffer_size=200, batch_size=4, seed=0, backend="eager")


def watch(env, lessons, steps, **options):
    """`[step, env, (angle at the reset, angle now, time)]`."""
    witness = Witness()
    ppo(env).learn(steps, [CurriculumCallback(lessons, **options), witness])
    return np.array(witness.seen)


def test_an_old_folder_moves_on_by_returns_and_is_logged(tmp_path, capsys):
    model, witness = ppo(Slope()), Witness()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(32, [CurriculumCallback(RAMP), witness])
    assert [row[0][1] for row in witness.seen] == [5] * 10 + [12.5] * 10 + [20] * 12
    assert [row[0][0] for row in witness.seen[:4] + witness.seen[10:14]] == [5] * 4 + [12.5] * 4
    mass = model.env.get_attr("crate_mass")[0]
    assert (mass, type(mass)) == (3, int)
    with (tmp_path / "progress.csv").open() as file:
        assert [row["curriculum/lesson"] for row in csv.DictReader(file)] == ["0", "1", "2", "2"]
    out = capsys.readouterr().out
    assert "Step 10: RampLearning is in lesson 1: ramp_angle = 12.5, crate_mass = 1" in out
    assert "lesson 2 waits for 2 more episodes of RampLearning, and a mean reward above 0.8" in out


@pytest.mark.parametrize("require_reset", [False, True])
def test_progress_changes_a_value_in_mid_episode_or_starts_a_new_one(require_reset):
    lessons = staircase(1, 2, measure="progress", threshold=0.4, min_lesson_length=0, require_reset=require_reset)
    seen = watch(Slope(), lessons, 16)[:, 0].tolist()
    assert seen[6] == [1, 1, 2]
    assert seen[7] == ([2, 2, 1] if require_reset else [1, 2, 3])


def test_a_reset_cuts_the_episode_short_in_a_replay_buffer():
    model = dqn(Slope())
    lessons = staircase(1, 2, measure="progress", threshold=0.4, min_lesson_length=0, require_reset=True)
    model.learn(16, CurriculumCallback(lessons))
    buffer = model.replay_buffer
    assert buffer.next_observations[6, 0].tolist() == [1, 1, 2]
    assert buffer.observations[7, 0].tolist() == [2, 2, 0]
    assert buffer.dones[6, 0] * (1 - buffer.timeouts[6, 0]) == 0


@pytest.mark.parametrize("make", [Slope, lambda: Monitor(Slope())])
@pytest.mark.parametrize(("threshold", "last"), [(9.9, 2), (10, 1)])
def test_returns_are_taken_from_before_normalisation(make, threshold, last):
    env = VecNormalize(DummyVecEnv([make] * 2), norm_obs=False)
    assert watch(env, staircase(1, 2, threshold=threshold), 32)[-1, :, 1].tolist() == [last] * 2


def test_each_episode_of_each_subprocess_gets_its_own_draw():
    env = SubprocVecEnv([Slope] * 2, start_method="fork")
    try:
        seen = watch(env, {"ramp_angle": uniform(3, 4)}, 32)
    finally:
        env.close()
    during = seen[:15, :, 1].reshape(3, 5, 2)[:, :4]
    assert (during == during[:, :1]).all() and len(np.unique(during)) == 6
    assert ((during >= 3) & (during <= 4)).all()
    assert (seen == watch(DummyVecEnv([Slope] * 2), {"ramp_angle": uniform(3, 4)}, 32)).all()


def test_a_vector_environment_that_is_changed_as_a_whole_shares_its_draws():
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    with pytest.warns(SettingsWarning, match="share each draw"):
        ppo(env).learn(24, CurriculumCallback({"gravity": uniform(3, 4)}))
    assert 3 <= env.unwrapped.gravity <= 4


def test_a_method_takes_the_values_through_wrappers():
    env = gym.wrappers.TimeLimit(Told(), 100)
    assert watch(env, staircase(1, 4, name="tilt"), 16)[[0, -1], 0, 1].tolist() == [2, 8]


def test_a_world_is_given_the_samplers():
    seen = watch(WorldVecEnv(GymnasiumWorld(Slope)), staircase(1, uniform(3, 4)), 32)[:, 0, 0]
    assert seen[0] == 1 and len(set(seen[-15:])) > 2 and (seen[-15:] >= 3).all()


def test_it_starts_in_a_chosen_lesson_and_keeps_its_place_between_calls():
    model, callback = ppo(Slope()), CurriculumCallback(staircase(1, 2, 3, 4), lesson=1)
    model.learn(8, callback)
    assert callback.curriculum.numbers == {"ramp_angle": 1}
    model.learn(8, callback, reset_num_timesteps=False)
    assert callback.curriculum.numbers == {"ramp_angle": 2}


@pytest.mark.parametrize(("make", "fail_at"), [(ppo, 4), (ppo, 52), (dqn, 28)])
def test_a_resumed_run_is_the_same_run(tmp_path, make, fail_at):
    lessons = staircase(uniform(0, 1), uniform(2, 3), uniform(4, 5), min_lesson_length=3, signal_smoothing=True)
    lessons |= staircase(1, 2, name="crate_mass", measure="progress", threshold=0.36, require_reset=True)

    def run(folder, fail_at=None):
        model, callback, witness = make(DummyVecEnv([Slope] * 2)), CurriculumCallback(lessons), Witness(fail_at)
        model.learn(64, [callback, witness], checkpoint_dir=folder, checkpoint_every=folder and 8)
        return witness.seen, callback.curriculum.state(), model.policy.parameters_to_vector().tolist()

    whole = run(None)
    assert whole[1]["lessons"]["parameter ramp_angle"]["number"] == 2
    with pytest.raises(OSError, match="power cut"):
        run(tmp_path, fail_at)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        assert run(tmp_path, -1) == whole


def test_a_resumed_second_call_is_the_same_run(tmp_path):
    def run(folder, fail_at=None):
        model, callbacks = ppo(Slope()), [CurriculumCallback(staircase(1, uniform(2, 3), 4)), Witness(fail_at)]
        for _ in range(2):
            model.learn(16, callbacks, reset_num_timesteps=False, checkpoint_dir=folder, checkpoint_every=folder and 8)
        return callbacks[1].seen

    with pytest.raises(OSError, match="power cut"):
        run(tmp_path, 27)
    assert run(tmp_path, -1) == run(None)


def test_a_world_that_cannot_be_restored_is_told_the_lesson_again(tmp_path):
    def run(fail_at):
        witness = Witness(fail_at)
        callbacks = [CurriculumCallback(staircase(1, 2)), witness]
        ppo(WorldVecEnv(GymnasiumWorld(Slope))).learn(24, callbacks, checkpoint_dir=tmp_path, checkpoint_every=8)
        return witness.seen

    with pytest.raises(OSError, match="power cut"):
        run(18)
    with pytest.warns(ResumeWarning, match="new episodes"):
        assert run(-1)[16] == [[2, 2, 1]]


def test_other_lessons_cannot_resume_a_run(tmp_path):
    ppo(Slope()).learn(8, CurriculumCallback(staircase(1, 2)), checkpoint_dir=tmp_path)
    with pytest.raises(ResumeError, match=r"CurriculumCallback\.lessons"):
        ppo(Slope()).learn(8, CurriculumCallback(staircase(1, 3)), checkpoint_dir=tmp_path)


def test_the_lessons_may_come_in_any_of_their_forms(tmp_path):
    old = json.loads((RAMP / "RampLearning.json").read_text())
    (tmp_path / "all.yaml").write_text(json.dumps({"RampLearning": old}))
    for source in (old, RAMP / "RampLearning.json", tmp_path / "all.yaml", {"curriculum": {"Any": old}}):
        assert CurriculumCallback(source, lesson=1).curriculum.parameters["ramp_angle"].value == 12.5
    with pytest.warns(SettingsWarning, match="only the lessons are read"):
        callback = CurriculumCallback(RAMP.parents[1] / "behaviors_bom_crlf.yaml")
    assert callback.behavior == "Fork Lift"


def test_what_cannot_work_is_refused():
    with pytest.raises(RunError, match=r"no attribute 'ramp_angel'.*Did you mean ramp_angle"):
        ppo(Slope()).learn(8, CurriculumCallback({"ramp_angel": 1}))
    with pytest.raises(RunError, match="whole trials"):
        ARS("LinearPolicy", Slope(), backend="eager").learn(8, CurriculumCallback({"ramp_angle": 1}))
    with pytest.raises(RunError, match="no environment parameters"):
        CurriculumCallback({})
    two = staircase(1, 2, behavior="Big") | staircase(1, 2, name="crate_mass", behavior="Small")
    with pytest.raises(RunError, match="Big and Small"):
        CurriculumCallback(two)
    with pytest.warns(SettingsWarning, match="the brain Small"):
        CurriculumCallback(two, behavior="Big")
