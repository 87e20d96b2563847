from pathlib import Path

import gymnasium as gym
import numpy as np
import pygame
import pytest

from canter import PPO
from canter.common.vec_env import DummyVecEnv, VecNormalize
from canter.demonstrations import as_demonstrations
from tests.demonstrations.test_npz import saved


def test_a_run_is_recorded_raw_and_described(canter, sample):
    result = canter("record out/expert-v0 --model sample --episodes 2 --seed 3")
    assert (result.status, result.out.count("Episode ")) == (0, 2)
    episode, env = as_demonstrations("out/expert-v0").episodes[0], gym.make("CartPole-v1")
    played = [env.reset(seed=3)[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(episode.observations, played)
    model = PPO.load(sample / "model.zip")
    scaled = VecNormalize.load(sample / "vecnormalize.zip", DummyVecEnv([lambda: env])).normalize_obs(
        episode.observations[:-1]
    )
    np.testing.assert_array_equal(model.predict(scaled, deterministic=True)[0], episode.actions)
    (sample / "model.zip").rename("alone.zip")
    alone = "--model alone.zip --statistics sample/vecnormalize.zip --env CartPole-v1"
    assert canter(f"record alone.demo {alone} --episodes 1 --seed 3").status == 0
    np.testing.assert_array_equal(as_demonstrations("alone.demo").episodes[0].observations, played)
    assert "Discrete(2)" in canter("info out/expert-v0").out


def test_a_heuristic_is_recorded_and_converted_both_ways(canter):
    Path("rules.py").write_text("def push(seen):\n    return [1.5]\n")
    line = "record a.demo --env Pendulum-v1 --heuristic rules:push --steps 5 --env-kwargs g=1.0"
    assert canter(line).status == 0
    assert as_demonstrations("a.demo").transitions().actions.ravel().tolist() == [0.75] * 5
    assert "add --overwrite" in canter(line).refusal
    assert "from the same record" in canter("convert a.demo b --env Pendulum-v1 --data-format arrow").out
    assert as_demonstrations("b").transitions().actions.ravel().tolist() == [1.5] * 5
    assert canter("convert b a.demo --overwrite").status == 0
    assert "for .demo files" in canter("info b --alignment next").refusal
    assert "give `canter convert` an --env" in canter(f"convert {saved(Path())} c").refusal
    assert "with CartPole-v1: its observations" in canter("convert expert.npz c --env CartPole-v1").refusal


def test_a_person_plays_with_named_keys(canter, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pygame.display.init()
    pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=pygame.K_RIGHT))
    assert canter("record a --env CartPole-v1 --key left=0 --key right=1 --fps 1000 --episodes 1").status == 0
    assert set(as_demonstrations("a").transitions().actions) == {1}
    pygame.display.init()
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    assert "nothing is written" in canter("record b --env MountainCar-v0 --keyboard").refusal


def test_an_academy_is_recorded_with_its_camera(canter):
    world = "canter.academy.examples.grid_world:GridWorld"
    assert canter(f"record a.demo --env {world} --env-kwargs boards=1 --model random --episodes 2").status == 0
    demos = as_demonstrations("a.demo")
    assert (demos.n_episodes, demos.observation_space.dtype) == (2, np.uint8)


def test_an_onnx_file_acts(canter):
    from onnx import TensorProto, helper, save

    def value(name, width):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])

    nodes = [helper.make_node("MatMul", ["obs", "w"], ["action"])]
    weights = helper.make_tensor("w", TensorProto.FLOAT, [3, 1], [2, 0, 0])
    graph = helper.make_graph(nodes, "rule", [value("obs", 3)], [value("action", 1)], [weights])
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "rule.onnx")
    assert canter("record a --env Pendulum-v1 --model rule.onnx --steps 4").status == 0
    steps = as_demonstrations("a").transitions()
    np.testing.assert_allclose(steps.actions[:, 0], 2 * steps.observations[:, 0])
    assert "rule.onnx takes" in canter("record b --env CartPole-v1 --model rule.onnx").refusal


def test_a_recording_that_cannot_be_written_is_kept_elsewhere(canter, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("free.py").write_text(
        "import gymnasium as gym\n"
        "def make():\n"
        "    env = gym.make('Pendulum-v1')\n"
        "    env.action_space = gym.spaces.Box(-float('inf'), float('inf'), (1,))\n"
        "    return env\n"
        "def push(seen):\n"
        "    return [5]\n"
    )
    refusal = canter("record a.demo --env free.py:make --heuristic free.py:push --steps 2").err
    (spare,) = tmp_path.glob("canter-recording-*/*")
    assert "no bounds" in refusal and str(spare) in refusal and as_demonstrations(spare).n_steps == 2


def test_an_error_leaves_the_finished_episodes(canter):
    Path("tiring.py").write_text("left = [0] * 15\ndef push(seen):\n    return left.pop() if left else 7\n")
    assert "chose 7" in canter("record a.demo --env CartPole-v1 --heuristic tiring:push").refusal
    assert as_demonstrations("a.demo").n_episodes == 1


@pytest.mark.parametrize(
    "line, message",
    [
        ("a --env CartPole-v1", "Nothing decides"),
        ("a --model random", "Add --env"),
        ("a.npz --env CartPole-v1 --model random", "name a .demo file"),
        ("a.demo --env CartPole-v1 --model random --data-format arrow", "--data-format is no option"),
        ("a --env CartPole-v1 --model random --key a=1", "Choose one"),
        ("a --env CartPole-v1 --model random --fps 3", "--fps is for --key"),
        ("a --env CartPole-v1 --model random --brain B", "no brain to name"),
        ("a --env CartPole-v1 --key left", "NAME=VALUE"),
        ("a --env CartPole-v1 --heuristic os:nothing", "os has no function"),
        ("a --env CartPol-v1 --model random", "Did you mean CartPole-v1"),
    ],
)
def test_slips_are_refused(canter, line, message):
    assert message in canter(f"record {line}").refusal
    assert not list(Path().iterdir())


def test_a_run_of_canter_learn_is_told_from_no_run(canter):
    Path("results/ball/run_logs").mkdir(parents=True)
    Path("results/ball/configuration.yaml").touch()
    assert "Name one brain's" in canter("record out.demo --env CartPole-v1 --model results/ball").err
