"""eval, play and plot."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from canter import PPO
from canter.cli import evaluate, play
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import VecNormalize


def mean_return(result):
    assert result.status == 0, result.err
    return float(re.search(r"return +(\S+)", result.out)[1].replace(",", ""))


def edit_settings(run, old, new):
    path = run / "settings.yml"
    path.write_text(path.read_text().replace(old, new))


def test_eval_applies_the_saved_statistics(canter, sample):
    model = PPO.load(sample / "model.zip")
    scaled = VecNormalize.load(sample / "vecnormalize.zip", make_vec_env("CartPole-v1", seed=4))
    expected, unscaled = (evaluate_policy(model, env, 3)[0] for env in (scaled, make_vec_env("CartPole-v1", seed=4)))
    assert abs(expected - unscaled) > 1
    assert mean_return(canter("eval sample/model.zip --episodes 3 --seed 4")) == pytest.approx(expected, abs=0.051)


def test_sampled_actions_follow_the_seed(canter, sample):
    first, again, other = (canter(f"eval sample --episodes 3 --stochastic --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert mean_return(first) != mean_return(canter("eval sample --episodes 3 --seed 1"))


def test_an_episode_with_no_time_limit_is_cut_short(canter, monkeypatch, no_plotting):
    monkeypatch.setattr(evaluate, "LONGEST_EPISODE", 10)  # the goal is 13 steps away
    canter("train a2c CliffWalking --no-tuned --eval-every 0 --steps 5 --set backend=eager --out run")
    assert "2 episodes, at 10 steps" in canter("eval run --episodes 2").out


@pytest.mark.parametrize("command", ["eval sample --episodes 1", "play sample --video v.gif --max-steps 2"])
def test_a_module_that_a_run_names_is_imported_only_with_trust(canter, sample, own_env, command):
    edit_settings(sample, "CartPole-v1", own_env())
    assert "--trust" in canter(command).refusal
    assert canter("plot sample").status == 0
    assert "own_envs" not in sys.modules
    assert canter(f"{command} --trust").status == 0


def test_a_model_that_needs_its_own_code_is_loaded_only_with_trust(canter, sample):
    model = PPO.load(sample / "model.zip")
    model.policy_class = type("Elsewhere", (model.policy_class,), {"__module__": "not_imported"})
    model.save(sample / "model.zip")
    assert "--trust" in canter("eval sample").refusal
    assert mean_return(canter("eval sample --episodes 1 --trust")) > 100


@pytest.mark.parametrize("command", ["eval", "play", "plot"])
def test_a_mistyped_run_gets_the_nearest(canter, sample, command):
    assert "Did you mean sample?" in canter(f"{command} smaple").refusal


@pytest.mark.parametrize("name", ["model.zip", "vecnormalize.zip", "settings.yml"])
def test_a_damaged_or_missing_file_is_named(canter, sample, name):
    (sample / name).write_bytes((sample / name).read_bytes()[:200])
    assert name in canter("eval sample").refusal
    (sample / name).unlink()
    assert name in canter("eval sample").refusal


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("format: 1", "format: 3", "Upgrade canter"),
        ("algorithm: ppo", "algorithm: os.path", "no algorithm"),
        ("algorithm: ppo", "algorithm: a2c", "saved by PPO"),
        ("CartPole-v1", "Pendulum-v1", "Pendulum-v1"),
        ("CartPole-v1", r'"\e]0;title\a"', r"\x1b]0;title\x07"),
    ],
)
def test_settings_that_do_not_fit_are_one_line(canter, sample, old, new, advice):
    edit_settings(sample, old, new)
    assert advice in canter("eval sample").refusal


@pytest.mark.parametrize(("name", "codec"), [("v.mp4", "h264"), ("new/v.WEBM", "vp8"), ("v.gif", "gif")])
def test_a_video_has_the_format_of_its_extension_and_shows_the_episode(canter, sample, name, codec):
    reader = pytest.importorskip("imageio_ffmpeg").read_frames
    assert canter(f"play sample --video {name} --max-steps 8").status == 0
    facts, *frames = reader(name)
    assert (facts["codec"].rstrip(","), facts["size"], len(frames)) == (codec, (600, 400), 7)
    assert frames[0] != frames[-1]
    track = np.frombuffer(frames[0], np.uint8).reshape(400, 600, 3)[290:310, 100]
    assert track.min(axis=0).max() < 100  # a black line, in every channel


def test_a_failed_video_leaves_the_earlier_one(canter, sample, own_env):
    edit_settings(sample, "CartPole-v1", own_env("def render(self): raise OSError('no GL here')"))
    Path("v.mp4").write_text("earlier")
    assert "no GL here" in canter("play sample --video v.mp4 --trust").refusal
    assert Path("v.mp4").read_text() == "earlier"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("play sample --video v.mp5", "Did you mean .mp4?"),
        ("plot sample --out curve.pgn", "Did you mean .png?"),
        ("plot sample --out sample/model.zip/curve.png", "Cannot write"),
        ("eval sample --episodes 0", "at least 1"),
    ],
)
def test_a_bad_option_is_one_line(canter, sample, line, advice):
    assert advice in canter(line).refusal


def test_with_no_display_play_suggests_a_video(canter, sample, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert "canter play sample --video" in canter("play sample").refusal


def test_the_window_shows_frames_until_it_is_closed(canter, sample, monkeypatch):
    pygame = pytest.importorskip("pygame")
    shown = []

    def flip():
        shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
        if len(shown) == 3:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(play, "_UNSEEN_DRIVERS", ())
    monkeypatch.setattr(pygame.display, "flip", flip)
    assert canter("play sample").status == 0
    assert np.shape(shown) == (3, 600, 400, 3)
    assert shown[0].std() > 0


def test_plot_names_each_run_exactly_as_it_is_spelled(canter, sample):
    import matplotlib

    shutil.copytree(sample, r"$\nope$ [red]/sample")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert canter(r"plot sample '$\nope$ [red]/sample' --out both.svg").status == 0
    texts = re.findall(r">([^<]+)</text>", Path("both.svg").read_text())
    assert {"PPO on CartPole-v1", str(Path(r"$\nope$ [red]/sample")), str(Path(Path.cwd().name, "sample"))} <= {*texts}


def test_plot_without_the_extra_says_how_to_get_it(canter, sample, no_plotting):
    assert "pip install '.[plot]'" in canter("plot sample").refusal
