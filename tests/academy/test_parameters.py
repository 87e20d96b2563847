import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from canter.academy.parameters import Parameters, hand_over
from canter.academy.samplers import Gaussian, MultiRangeUniform, Uniform
from canter.experiment.errors import RunError


def draws(sampler, count=4000):
    parameters = Parameters({"x": sampler}, seed=0)
    return np.array([parameters.draw()["x"] for _ in range(count)])


def test_samplers_draw_from_their_distributions():
    flat, bell, parts = draws(Uniform(2, 4)), draws(Gaussian(20, 2)), draws(MultiRangeUniform(((0, 1), (10, 13))))
    assert (flat.min(), flat.mean(), flat.max()) == pytest.approx((2, 3, 4), abs=0.04)
    assert (bell.mean(), bell.std()) == pytest.approx((20, 2), abs=0.15)
    assert np.histogram(parts, [0, 1, 10, 11.5, 13])[0] / 4000 == pytest.approx([0.25, 0, 0.375, 0.375], abs=0.03)


def test_each_parameter_has_its_own_stream():
    alone, among = Parameters({"x": Uniform()}, 1), Parameters({"w": Uniform(), "x": Uniform()}, 1)
    assert alone.draw()["x"] == among.draw()["x"] != among["w"]
    assert Parameters({"x": Uniform()}, 2)["x"] != Parameters({"x": Uniform()}, 1)["x"]
    assert Parameters({"x": Uniform(seed=5)}, 2)["x"] == Parameters({"x": Uniform(seed=5)}, 1)["x"]


def test_setting_one_leaves_the_others_and_a_bad_value_changes_nothing():
    parameters = Parameters({"x": Uniform(), "y": 1}, 0)
    before = parameters["x"]
    parameters.set({"x": Uniform(), "y": 2})
    with pytest.raises(RunError, match="finite number"):
        parameters.set({"y": 3, "x": float("nan")})
    assert dict(parameters) == {"x": before, "y": 2}


def test_values_reach_the_environment_inside_its_wrappers():
    env = gym.make("CartPole-v1")
    hand_over(env, {"gravity": 3.5, "screen_width": 300.0})
    assert repr((env.unwrapped.gravity, env.unwrapped.screen_width)) == "(3.5, 300)"
    with pytest.raises(RunError, match="Did you mean masscart"):
        hand_over(env, {"gravity": 1, "mascart": 1})
    assert env.unwrapped.gravity == 3.5
    with pytest.raises(RunError, match="set_parameters"):
        hand_over(env, {"kinematics_integrator": 1})


def test_a_pettingzoo_environment_takes_them_by_attribute_or_by_method():
    class Field(ParallelEnv):
        size = 1.0

    class Told(Field):
        def set_parameters(self, values):
            self.told = values

    plain, told = Field(), Told()
    for env in (plain, told):
        hand_over(BaseParallelWrapper(env), {"size": 2.0})
    assert (plain.size, told.size, told.told) == (2, 1, {"size": 2})
