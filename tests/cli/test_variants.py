import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from canter import PPO
from canter.common.vec_env import VecFrameStack
from canter.envs.lookup import unwrap_vec_wrapper
from canter.experiment.config import entry_of, write_config
from canter.experiment.env_options import flat_options
from canter.experiment.errors import RunError
from canter.experiment.folder import create_run
from canter.experiment.playing import open_player
from canter.experiment.saved import find_saved
from canter.experiment.settings import differences
from canter.experiment.training import build_model, make_model, resolve_settings, revised, save_model
from canter.experiment.tuning.built_in import Task, built_in_ranges
from canter.experiment.variants import VARIANTS, resolved_variant, task_of_env
from tests.cli.test_resume import result_of, signalled

pytestmark = pytest.mark.usefixtures("no_plotting")
SMALL = "--set n_steps=16 --set n_epochs=1 --set batch_size=16 --set policy_kwargs.net_arch=[4] --set backend=eager"


def settled(env="Pendulum-v1", algorithm="ppo", config=None, **options):
    return resolve_settings(algorithm, env, 4096, {"seed": 0} | options, config=config)


def everything(settings):
    return (
        settings.options | flat_options(settings) | {"n_envs": settings.n_envs, "normalize": bool(settings.normalize)}
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_sets_the_learner_and_the_environment_in_place_of_the_tuned_settings(name):
    settings = settled(variant=name.upper())
    rate = {"learning_rate": 3e-4 if name == "sb3" else "lin_0.0003"}
    if name == "mlagents":
        rate = {"learning_rate": "lin_0.0003_to_1e-10", "ent_coef": "lin_0.005_to_1e-05"}
    assert everything(settings).items() >= (resolved_variant(name, "mujoco") | rate).items()
    assert (settings.variant, settings.options["use_sde"], settings.options["gamma"]) == (name, False, 0.99)
    spelled_out = resolve_settings(
        "ppo", "Pendulum-v1", 4096, resolved_variant(name, "mujoco") | {"seed": 0}, tuned=False
    )
    assert {line.split()[0] for line in differences(spelled_out, settings)} == {"variant", "pixel_divisor"}


def test_the_environment_side_is_each_librarys():
    cleanrl, tianshou = (resolved_variant(name, "mujoco") for name in ("cleanrl", "tianshou"))
    assert [cleanrl[key] for key in ("n_envs", "norm_scope", "norm_reward")] == [1, "per_env", "reset_on_terminal"]
    assert [tianshou[key] for key in ("n_envs", "norm_eps", "norm_init_count")] == [8, np.finfo("f").eps, 0]
    assert "resize_order" not in cleanrl and "norm_scope" not in resolved_variant("cleanrl", "atari")
    assert resolved_variant("baselines", "atari")["max_episode_frames"] == 400_000
    assert resolved_variant("baselines", task_of_env("ALE/SpaceInvaders-v5"))["max_episode_frames"] == 300_000
    assert "action_bounds" not in resolved_variant("tianshou", task_of_env("CartPole-v1"))
    assert task_of_env("Acrobot-v1").family == "mujoco"


def test_explicit_settings_win_even_if_they_are_the_defaults_and_survive_a_config_file(tmp_path):
    mine = dict(value_clip=None, learning_rate=3e-4, n_envs=2, norm_scope="shared", normalize={"epsilon": 1e-3})
    settings = settled(variant="cleanrl", **mine)
    expected = dict(value_clip="none", learning_rate=3e-4, norm_scope="shared", norm_eps=1e-3, batch_size=128)
    assert everything(settings).items() >= (expected | {"norm_reward": "reset_on_terminal"}).items()
    write_config(tmp_path / "again.yml", settings.env, entry_of(settings), "")
    assert differences(settings, settled(config=tmp_path / "again.yml")) == []
    assert differences(settled(variant="tianshou", **mine), revised(settings, {"variant": "tianshou"})) == []
    assert revised(settled(variant="cleanrl", normalize=False), {"n_steps": 64}).normalize is False
    assert settled(variant="cleanrl", normalize=True).normalize["norm_scope"] == "per_env"


def test_a_search_over_variants_starts_each_afresh_and_not_from_the_tuned_settings():
    assert differences(settled(variant="tianshou"), revised(settled(), {"variant": "tianshou"})) == []


def test_options_win_over_a_config_file_which_wins_over_its_variant(tmp_path):
    (config := tmp_path / "c.yml").write_text("Pendulum-v1:\n  variant: tianshou\n  norm_eps: 1e-3\n  vf_coef: 0.1\n")
    found = everything(settings := settled(config=config, normalize={"epsilon": 0.5}))
    assert [found[key] for key in ("norm_eps", "vf_coef", "n_envs")] == [0.5, 0.1, 8]
    assert settings.source.endswith("c.yml, over the tianshou variant's settings for MuJoCo")
    assert settled(config=config, normalize=False).normalize is False
    config.write_text("Pendulum-v1:\n  variant: sb3\n  resize_order: gray_first\n")
    with pytest.raises(RunError, match="line 3: resize_order would have no effect"):
        settled(config=config)


def test_observations_that_cannot_be_scaled_are_left_alone():
    normalize = settled("FrozenLake-v1", variant="cleanrl").normalize
    assert (normalize["norm_obs"], normalize["norm_reward"]) == (False, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ppo Pendulum-v1 --variant cleanr", "Did you mean cleanrl?"),
        ("sac Pendulum-v1 --variant sb3", "SAC has none"),
        ("ppo Pendulum-v1 --variant sb3 --set variant=sb3", "given twice"),
        ("ppo Pendulum-v1 --variant sb3 --set resize_order=gray_first", "for Atari games, and Pendulum-v1 is not one"),
        ("ppo Pendulum-v1 --set max_episode_frames=5", "max_episode_frames would have no effect"),
        ("ppo Pendulum-v1 --set frame_stack_padding=repeat", "no frames are stacked"),
        ("ppo Pendulum-v1 --set pixel_divisor=1", "pixel_divisor would have no effect"),
        ("ppo CartPole-v1 --set action_bounds=clip_rescale", "it is for Box actions"),
        ("ppo CartPole-v1 --set norm_scope=per_env", "Set normalize=true"),
        ("ppo CartPole-v1 --variant sb3 --set norm_eps=1 --set normalize.epsilon=2", "norm_eps is given twice"),
        ("ppo CartPole-v1 --variant sb3 --set norm_eps=0,1", "norm_eps must be a number"),
        ("ppo CartPole-v1 --variant sb3 --set norm_reward=reset_terminal", "Did you mean reset_on_terminal?"),
        ("ppo CartPole-v1 --set norm_scop=shared", "Did you mean norm_scope?"),
        ("ppo ALE/Pong-v5 --set max_episode_frames=none", "Write 0 for no limit"),
        ("ppo CartPole-v1 --set value_head_gain=defalt", "a finite number or default"),
        ("ppo ALE/Pong-v5 --set atari=false --set resize_order=gray_first", "Set atari=true"),
        ("ppo ALE/Pong-v5 --set fire_reset_actions=FIRE", "each entry of fire_reset_actions"),
        ("ppo ALE/Pong-v5 --set max_episode_frames=9 --env-kwargs max_num_frames_per_episode=8", "given twice"),
    ],
)
def test_an_option_that_is_wrong_or_can_have_no_effect_is_refused(canter, line, cause):
    assert cause in canter(f"train {line}").refusal
    assert not Path("runs").exists()


def test_a_run_records_its_variant_and_resumes_evaluates_and_exports_under_it(canter):
    line = (
        f"train ppo Pendulum-v1 --variant cleanrl {SMALL} --set n_envs=2 --env-kwargs max_episode_steps=7 --seed 0 "
        "--steps 128 --checkpoint-every 32 --eval-every 64 --eval-episodes 1 --out"
    )
    assert "Using the cleanrl variant's settings for MuJoCo." in canter(f"{line} whole").out
    assert signalled(canter, f"{line} run", signal.SIGINT, 64).status == 130
    assert "normalize.norm_scope was 'per_env'" in canter(f"{line} run --set norm_scope=shared").refusal
    assert canter("resume run").status == 0 and result_of("run") == result_of("whole")
    recorded = yaml.safe_load(Path("run/settings.yml").read_text())
    assert (recorded["options"]["value_clip"], recorded["normalize"]["reset_on_terminal"]) == ("max", True)

    model, raw = PPO.load("run/model.zip"), np.float32([[1, 0, 0.5]])
    assert model.normalization.obs_rms.per_env.mean.shape == (2, 3)
    assert canter("eval run --episodes 1").status == canter("export run policy.pt2").status == 0
    expected = model.predict(model.normalization.normalize_obs(raw), deterministic=True)[0]
    np.testing.assert_allclose(
        torch.export.load("policy.pt2").module()(torch.tensor(raw)).detach(), expected, atol=1e-6
    )


def test_a_game_is_wrapped_as_its_variant_has_it_to_train_and_to_play(canter):
    options = dict(n_envs=1, n_steps=8, batch_size=8, policy="MlpPolicy", policy_kwargs={"net_arch": []})
    settings = settled("ALE/Pong-v5", variant="tianshou", max_episode_frames="4e5", **options)
    assert settings.normalize is False and settings.env_options == {
        "max_episode_frames": 400_000,
        "frame_stack_padding": "repeat",
        "fire_reset_actions": [1],
        "resize_order": "gray_first",
        "life_reset_checks_done": False,
        "final_frame_pool": "last_two",
    }
    save_model(run := create_run(settings, Path("run")), model := build_model(run))
    with open_player(find_saved("run"), 0, fallback_limit=30_000) as player:
        assert player.added_limit is None
        for env in (model.env, player.env):
            assert env.get_attr("ale")[0].getInt("max_num_frames_per_episode") == 400_000
            assert env.get_attr("final_frame_pool") + env.get_attr("fire_reset_actions") == ["last_two", (1,)]
            assert unwrap_vec_wrapper(env, VecFrameStack).frame_stack_padding == "repeat"


@pytest.mark.parametrize("width", [80, 120])
def test_the_table_has_every_option_and_fits_the_terminal(canter, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    table = canter("variants").out
    assert max(map(len, table.splitlines())) <= width
    options = resolved_variant("sb3", "atari") | resolved_variant("sb3", "mujoco")
    assert options.keys() - set(table.split()) == set()
    assert "norm_reward reset_after_done reset_on_terminal reset_after_done none" in " ".join(table.split())


def test_two_names_show_only_what_differs(canter):
    words = " ".join(canter("variants sb3 CleanRL").out.split())
    assert "value_clip none max" in words and "clip_range Atari lin_0.1 0.1 Atari games" in words
    assert "adam_eps" not in words and "tianshou" not in words
    assert "do not differ" in canter("variants sb3 sb3").out
    assert "Did you mean baselines?" in canter("variants sb3 baseline").refusal


def test_a_falling_rate_goes_below_zero_only_where_progress_is_not_clamped():
    rates = [make_model(settled(variant="sb3", learning_rate="lin_1", clamp_progress=one)) for one in (False, True)]
    for model in rates:
        model._update_current_progress_remaining(110, 100)
    assert [model.lr_schedule(model._current_progress_remaining) for model in rates] == [pytest.approx(-0.1), 0]


def test_the_mlagents_variant_trains_on_its_own_networks_and_schedules(canter):
    sizes = "--set n_steps=16 --set batch_size=8 --set policy_kwargs.Hidden_Units=4 --set backend=eager --steps 32"
    line = f"train ppo Pendulum-v1 --variant mlagents {sizes} --eval-episodes 1 --env-kwargs max_episode_steps=7"
    assert canter(f"{line} --set clip_range=LIN_0.3_to_0.2 --out run").status == 0
    model = PPO.load("run/model.zip")
    assert model.normalization is None and model.policy_kwargs == {"hidden_units": 4, "normalize": True}
    assert (model.clip_range(1), model.clip_range(0), model.ent_coef(0), model.max_grad_norm) == (0.3, 0.2, 1e-5, None)
    assert "each end of clip_range must be a number above 0" in canter(f"{line} --set clip_range=lin_1_to_-1").refusal
    assert 'networks="mlagents", which is not set' in canter(f"train ppo CartPole-v1 {sizes}").refusal


def test_a_search_under_the_mlagents_variant_keeps_its_networks():
    settings = settled(variant="mlagents")
    ranges = built_in_ranges(Task.of(settings, ()))
    of_the_policy = {key for key in ranges if key.startswith("policy_kwargs") or "sde" in key}
    assert of_the_policy == {"policy_kwargs.hidden_units", "policy_kwargs.log_std_init"}
    assert revised(settings, {"policy_kwargs": {"hidden_units": 32}}).options["networks"] == "mlagents"
