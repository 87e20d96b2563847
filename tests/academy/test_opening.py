"""What `--env` may name, and copies of a world."""

import sys
import textwrap

import gymnasium as gym
import numpy as np
import pytest

from canter.academy import Academy, GymnasiumWorld, PettingZooWorld, random_actions
from canter.academy.copies import Copies
from canter.academy.opening import adopt_world, open_world
from canter.academy.records import Actions
from canter.academy.samplers import Uniform
from canter.academy.settings import SettingsWarning, load_settings
from canter.experiment.errors import RunError
from tests.academy.training.mocks import Corridor

pytestmark = pytest.mark.filterwarnings("error::canter.academy.settings.SettingsWarning")

GAME = """
    import gymnasium
    from canter.academy import Academy

    class Game(Academy):
        def __init__(self, size=1, word=""):
            self.size, self.word = 6 // size, word

    def pole():
        return gymnasium.make("CartPole-v1")

    def number():
        return 3

    ready = Game()
"""


@pytest.fixture(autouse=True)
def game_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    for name in ("my_game.py", "elsewhere/json.py"):
        (tmp_path / name).write_text(textwrap.dedent(GAME))
    (tmp_path / "broken.py").write_text("\n\nraise KeyError('oh')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_game", None)


def opened(env, **flags):
    return open_world(load_settings(None, env=env, **flags))


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        ("my_game:Game", Academy),
        ("my_game.py:Game", Academy),
        ("elsewhere/json.py:Game", Academy),
        ("my_game:ready", Academy),
        ("my_game:pole", GymnasiumWorld),
        ("CartPole-v1", GymnasiumWorld),
        ("my_game:CartPole", GymnasiumWorld),
        ("pettingzoo.classic.rps.rps:env", PettingZooWorld),
        ("classic/rps-v2", PettingZooWorld),
    ],
)
def test_each_kind_of_name_opens(env, kind):
    assert isinstance(opened(env), kind)


def test_arguments_and_copies_reach_a_python_world():
    world = opened("my_game:Game", env_args=["size=2", "--word=hi"], num_envs=2)
    assert [(each.size, each.word) for each in world.worlds] == [(3, "hi")] * 2
    world = opened("CartPole-v1", env_args=["max_episode_steps=1"], num_envs=3)
    decisions = world.reset(seed=0)["CartPole-v1"].decisions
    assert len({*decisions.ids.tolist()}) == len({*decisions.observations[0][:, 0].tolist()}) == 3
    actions = random_actions(world.specs["CartPole-v1"], decisions, np.random.default_rng(0))
    assert world.step({"CartPole-v1": actions})["CartPole-v1"].endings.truncated.tolist() == [True] * 3


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ("my_game:Gane", {}, "has no Gane. Did you mean Game"),
        ("no_such_module:Game", {}, "Cannot import 'no_such_module'"),
        ("absent.py:Game", {}, "There is no file absent.py"),
        ("broken.py:Game", {}, r"KeyError: 'oh' \(in .*broken.py, line 3\)"),
        ("my_game.py", {}, "needs a name"),
        ("my_game:number", {}, "gives 3, and not an Academy"),
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("builds/Game.x86_64", {}, "(?s)^(?!There is no environment).*builds.Game"),
        ("my_game:Game", {"env_args": ["size=0"]}, "ZeroDivisionError.*my_game.py, line 7"),
        ("my_game:Game", {"env_args": ["-batchmode"]}, "takes key=value"),
        ("my_game:ready", {"num_envs": 2}, "--num-envs needs a class"),
        ("my_game:ready", {"env_args": ["size=2"]}, "--env-args needs a class"),
    ],
)
def test_a_slip_is_named(env, flags, message):
    with pytest.raises(RunError, match=message):
        opened(env, **flags)


def test_a_game_of_pettingzoo_says_so_if_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(RunError, match="pip install pettingzoo"):
        opened("classic/tictactoe-v3")


def test_a_setting_that_only_unity_has_gets_a_warning():
    with pytest.warns(SettingsWarning, match="not a Unity build: base_port, num_areas, time_scale"):
        opened("CartPole-v1", base_port=6000, num_areas=2, time_scale=3, no_graphics=True)
    with pytest.warns(SettingsWarning, match="learn was given a world"):
        adopt_world(Corridor(), load_settings(None, env="CartPole-v1"))


def test_slow_shows_a_world_that_can_be_drawn():
    world, scales = Corridor(), []
    world.can_render, world.show = True, scales.append
    adopt_world(world, load_settings(None, slow=True))
    assert scales == [1]
    with pytest.warns(SettingsWarning, match=r"not a Unity build: width\.$"):
        adopt_world(world, load_settings(None, slow=True, width=640))
    with pytest.warns(SettingsWarning, match="render_mode=human"):
        opened("CartPole-v1", slow=True)


def test_copies_keep_agents_groups_and_actions_apart():
    def with_extras(world, records):
        decisions = records["A"].decisions._replace(groups=np.array([0, 1]), masks=np.zeros((2, 1), bool))
        records["A"] = records["A"]._replace(decisions=decisions, lost=(5,))

    worlds = [Corridor(["A", "B"]), Corridor(["A", "B"], present={"A": []}), Corridor(["A"], hook=with_extras)]
    seeds = []
    for world in worlds:
        world.set_parameters = lambda parameters: seeds.append(parameters["g"].seed)
    with Copies(worlds) as copies:
        records = copies.reset(seed=4)
        decisions = records["A"].decisions
        assert decisions.ids.tolist() == [0, 3, 2, 5] and records["B"].decisions.ids.tolist() == [30, 33, 31, 34]
        assert decisions.groups.tolist() == [0, 0, 0, 5] and decisions.masks[:, 0].tolist() == [1, 1, 0, 0]
        assert records["A"].lost == (17,)
        copies.step({"A": Actions(np.arange(4.0)[:, None]), "B": Actions(np.arange(4.0, 8)[:, None])})
        copies.set_parameters({"g": Uniform(seed=1)})
    answers = [{name: each.continuous[:, 0].tolist() for name, each in world.answers[0].items()} for world in worlds]
    assert answers == [{"A": [0, 1], "B": [4, 5]}, {"B": [6, 7]}, {"A": [2, 3]}]
    assert [world.calls for world in worlds] == [[("reset", seed, {}), ("close", None, {})] for seed in (4, 5, 6)]
    assert len(set(seeds)) == 3


@pytest.mark.parametrize(
    "typed, advice",
    [
        ("games.Arena", "as in games:Arena"),
        ("pettingzoo.classic.go_v5", "as in pettingzoo.classic.go_v5:env"),
        ("tests.academy.counting:Counter", "is an Agent. Name the Academy"),
    ],
)
def test_a_near_miss_of_an_environment_gets_advice(typed, advice):
    with pytest.raises(RunError, match=advice):
        opened(typed)


def test_actions_without_bounds_get_a_warning():
    env = gym.make("Pendulum-v1")
    env.action_space = gym.spaces.Box(0, np.inf, (1,))
    with pytest.warns(UserWarning, match="actions of Pendulum-v1 lack a bound"):
        adopt_world(env, load_settings(None))
