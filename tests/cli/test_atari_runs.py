from pathlib import Path

import yaml

from canter import PPO
from canter.experiment.folder import create_run
from canter.experiment.playing import open_player
from canter.experiment.saved import find_saved
from canter.experiment.training import build_model, resolve_settings, save_model

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"ortho_init": False}}


def test_an_atari_run_is_wrapped_and_stacked_to_train_and_to_play(canter, no_plotting):
    options = "--set n_steps=8 --set batch_size=8 --set n_epochs=1 --set policy_kwargs.ortho_init=false"
    trained = canter(f"train ppo ALE/Pong-v5 --no-tuned --eval-every 0 --steps 8 --seed 0 --out run {options}")
    assert trained.status == 0 and "CnnPolicy" in trained.out
    assert PPO.load("run/model.zip").observation_space.shape == (4, 84, 84)
    with open_player(find_saved("run"), 0, max_steps=25) as player:
        assert player.play(1, deterministic=True).lengths == [25]
        assert player.env.env_method("get_episode_lengths") == [[100]]
        assert player.env.get_attr("_frameskip") == [1]
        assert player.env.render().shape == (210, 160, 3)


def test_a_run_that_does_not_mention_the_wrappers_plays_without_them(canter):
    options = SMALL | {"atari": False, "policy": "MlpPolicy", "policy_kwargs": {"net_arch": []}}
    run = create_run(resolve_settings("ppo", "PongNoFrameskip-v4", 8, options, tuned=False), Path("run"))
    save_model(run, build_model(run))
    document = yaml.safe_load(Path("run/settings.yml").read_text())
    del document["atari"]
    Path("run/settings.yml").write_text(yaml.safe_dump(document))
    assert "5 steps" in canter("eval run --episodes 1 --max-steps 5").out


def test_only_a_game_can_have_the_wrappers(canter):
    assert "not an Atari game" in canter("train ppo CartPole-v1 --set atari=true").refusal
