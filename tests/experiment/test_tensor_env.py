"""`tensor_env=true`."""

import pytest

from canter.envs.classic import Pendulum
from canter.experiment.errors import RunError
from canter.experiment.settings import differences, read_settings, write_settings
from canter.experiment.training import make_model, make_test_envs, resolve_settings, revised


def settings_of(env="Pendulum-v1", **options):
    return resolve_settings("ppo", env, 64, {"seed": 0, "n_envs": 2} | options, tuned=False)


def test_only_training_is_in_tensors_and_only_when_asked(tmp_path):
    settings = settings_of(tensor_env=True, env_kwargs={"max_episode_steps": 7})
    write_settings(settings, tmp_path / "settings.yml")
    settings = revised(read_settings(tmp_path / "settings.yml"), {"gamma": 0.5})
    env = make_model(settings, monitor_dir=tmp_path).env
    assert (type(env.unwrapped), env.num_envs, env.max_episode_steps) == (Pendulum, 2, 7)
    assert (tmp_path / "0.monitor.csv").exists()
    env.close()
    assert make_test_envs(settings, 1, 0).get_attr("spec")[0].id == "Pendulum-v1"
    assert not isinstance(make_model(settings_of()).env.unwrapped, Pendulum)
    assert "tensor_env was" in differences(settings_of(), settings_of(tensor_env=True))[0]


def test_what_it_cannot_honour_is_refused():
    with pytest.raises(RunError, match="FrozenLake-v1 has no version in tensors"):
        settings_of("FrozenLake-v1", tensor_env=True)
    with pytest.raises(RunError, match=r"env_kwargs\.g do not go together"):
        settings_of(tensor_env=True, env_kwargs={"g": 9.0})
