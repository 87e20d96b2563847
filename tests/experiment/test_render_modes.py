"""A run's environments get ready to be rendered only if something in the run could render them."""

import contextlib

import gymnasium as gym
import pytest

from canter.experiment.training import make_model, make_test_envs, resolve_settings


def modes_of(settings):
    with (
        contextlib.closing(make_model(settings).env) as training,
        contextlib.closing(make_test_envs(settings, 1, 0)) as test,
    ):
        return training.render_mode, test.render_mode


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, None),
        ({"env_kwargs": {"render_mode": "rgb_array"}}, "rgb_array"),
        ({"env_wrapper": "gymnasium.wrappers.TimeAwareObservation"}, "rgb_array"),
    ],
)
def test_a_run_has_a_render_mode_only_for_a_wrapper_or_on_request(options, mode):
    assert modes_of(resolve_settings("a2c", "CartPole-v1", None, options)) == (mode, mode)


def test_an_environment_that_takes_no_render_mode_is_given_none(monkeypatch):
    def bare():
        return gym.make("CartPole-v1").unwrapped

    monkeypatch.setitem(gym.registry, "Bare-v0", gym.envs.registration.EnvSpec("Bare-v0", bare))
    assert modes_of(resolve_settings("a2c", "Bare-v0", None, {})) == (None, None)
