import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import pytest

from canter.common.envs import BitFlippingEnv
from canter.experiment import tuned
from canter.experiment.environments import resolve_env, without_version
from canter.experiment.errors import RunError
from canter.experiment.training import make_model, resolve_settings
from canter.experiment.values import parse_assignments


def resolve(algorithm, env, *assignments, steps=None, **more):
    return resolve_settings(algorithm, env, steps, parse_assignments(assignments), **more)


@pytest.mark.filterwarnings("error")
def test_they_are_the_default_and_can_be_done_without():
    settings = resolve("ppo", "CartPole")
    assert (settings.steps, settings.n_envs, settings.options["clip_range"]) == (100_000, 8, "lin_0.2")
    assert settings.source == "the RL Zoo's tuned settings for CartPole-v1"
    for plain in (
        resolve("ppo", "CartPole", tuned=False),
        resolve("ppo", "FrozenLake"),
        resolve("rainbow", "CartPole"),
    ):
        assert (plain.steps, plain.n_envs, plain.source) == (100_000, 1, None)


@pytest.mark.parametrize(
    ("algorithm", "env", "env_kwargs", "used"),
    [
        ("ppo", "HalfCheetah-v5", {}, "HalfCheetah-v4"),
        ("recurrentppo", "LunarLanderNoVel-v3", {}, "LunarLanderNoVel-v2"),
        ("ppo", "LunarLander-v3", {"continuous": True}, "LunarLanderContinuous-v3"),
        ("dqn", "ALE/Pong-v5", {}, "Atari games"),
        ("dqn", "ALE/Pong-v5", {"obs_type": "ram"}, None),
        ("ppo", "CartPole-v0", {}, None),
        ("ppo", "phys2d/CartPole-v1", {}, None),
    ],
)
def test_the_entry_that_is_used_is_named(algorithm, env, env_kwargs, used):
    source = tuned.tuned_entry(algorithm, resolve_env(env), env_kwargs).source
    assert source == (used and f"the RL Zoo's tuned settings for {used}")


def test_a_users_environment_of_the_same_name_has_none(monkeypatch):
    monkeypatch.setitem(gym.registry, "Hopper-v9", gym.envs.registration.EnvSpec("Hopper-v9", "mine:Hopper"))
    assert tuned.tuned_entry("ppo", "Hopper-v9", {}).options == {}


@pytest.mark.parametrize(
    ("algorithm", "env", "assignment", "steps", "note"),
    [
        ("ppo", "CartPole", "n_envs=32", None, "has 256 steps, and with n_envs=32 it has 1,024.*n_steps=8"),
        ("ppo", "CartPole", "gamma=0.9", 100, "one rollout has 256 steps"),
        ("dqn", "CartPole", "n_envs=4", None, "0.25 times as many"),
        ("dqn", "CartPole", "gamma=0.9", 1000, "learning_starts is 1,000, so 1,000 steps learn nothing"),
    ],
)
def test_a_figure_that_no_longer_fits_is_pointed_out(algorithm, env, assignment, steps, note):
    with pytest.warns(UserWarning, match=note):
        resolve(algorithm, env, assignment, steps=steps)


def test_what_was_chosen_for_a_replaced_value_is_left_out():
    with pytest.warns(UserWarning, match="policy_kwargs.log_std_init, chosen for use_sde=True"):
        assert resolve("a2c", "Pendulum", "use_sde=no").options["policy_kwargs"] == {"ortho_init": False}
    assert resolve("a2c", "Pendulum", "use_sde=yes").options["policy_kwargs"]["log_std_init"] == -2
    with pytest.warns(UserWarning, match="net_arch"):
        assert not resolve("ars", "Pendulum", "policy=LinearPolicy").options["policy_kwargs"]


def test_the_kind_and_size_of_noise_are_replaced_one_at_a_time():
    noises = [
        resolve("ddpg", "MountainCarContinuous", "policy_kwargs.net_arch=[4]", assignment).options["action_noise"]
        for assignment in ("noise_std=0.3", "noise_type=normal", "noise_type=none", "action_noise=0.2")
    ]
    assert noises == ["ou_0.3", "normal_0.5", None, "normal_0.2"]


def test_a_failure_says_that_tuned_settings_are_in_use():
    with pytest.raises(RunError, match=r"tuned settings for Pendulum-v1\. .*--no-tuned"):
        resolve("ppo", "Pendulum", "env_wrapper={DiscretizeAction: {bins: 3}}")


@pytest.mark.parametrize(
    ("family", "name", "algorithm"),
    [
        ("classic_control", "CartPoleNoVel-v1", "recurrentppo"),
        ("box2d", "CarRacing-v3", "ppo"),
        ("mujoco", "Reacher-v2", "ppo"),
        ("atari", "atari", "recurrentppo"),
        ("fetch", "FetchReach-v1", "tqc"),
    ],
)
def test_an_entry_of_each_family_builds_its_model(monkeypatch, family, name, algorithm):
    """benchmarks/tuned.py builds them all."""
    home = "gymnasium_robotics.envs.fetch.reach"  # a goal environment stands in for the robot
    monkeypatch.setitem(sys.modules, home, SimpleNamespace(Env=partial(BitFlippingEnv, continuous=True)))
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", SimpleNamespace())
    monkeypatch.setitem(gym.registry, "FetchReach-v4", gym.envs.registration.EnvSpec("FetchReach-v4", f"{home}:Env"))
    env = "ALE/Pong-v5" if family == "atari" else without_version(name)
    small = ["n_envs=1", "n_steps=512", "policy_kwargs.ortho_init=false"] if family in ("box2d", "atari") else []
    small += ["normalize=false", "buffer_size=100"] * (family == "fetch")
    settings = resolve(algorithm, env, *small)
    assert settings.steps == tuned.family(family)[name][algorithm]["steps"]
    shapes = {"classic_control": (4,), "box2d": (2, 64, 64), "mujoco": (10,), "atari": (4, 84, 84), "fetch": None}
    assert make_model(settings).observation_space.shape == shapes[family]
    assert settings.monitor_kwargs == ({"info_keywords": ["is_success"]} if family == "fetch" else {})
