import gymnasium as gym
import numpy as np
import pygame
import pytest
from gymnasium import spaces

from canter import PPO, academy
from canter.academy import Academy, Agent, HeuristicBrain, Keyboard, LearningBrain, PlayerBrain
from canter.academy.unity import UnityWorld
from canter.common.vec_env import DummyVecEnv, VecNormalize
from canter.demonstrations import DemonstrationError, record
from canter.errors import RunError
from tests.stand_in import make_build


class Count(gym.Env):
    """Counts from 100 in an array that it reuses. Action 2 ends it, and the fourth step cuts it short."""

    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(4)
    render_mode, metadata = "rgb_array", {"render_fps": 10_000}

    def __init__(self, script=None):
        self.script, self.total, self.state = script or {}, 0, np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.state[:] = 100
        return self.state, {}

    def step(self, action):
        self.state += 1
        self.total += 1
        for kind, key in self.script.get(self.total, ()):
            pygame.event.post(pygame.event.Event(kind, key=key))
        return self.state, float(self.state[0]), action == 2, self.state[0] == 104, {}

    def action_masks(self):
        return np.array([True, self.state[0] != 100, True, True])

    def render(self):
        return np.zeros((4, 6, 3), np.uint8)


@pytest.fixture(autouse=True)
def unseen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    yield
    pygame.display.quit()


def test_a_function_is_recorded_with_its_masks_and_true_last_observation():
    (episode,) = record(lambda seen, mask: int(mask[1]), Count(), 1).episodes
    assert (episode.observations.ravel().tolist(), episode.terminated) == ([100, 101, 102, 103, 104], False)
    assert (episode.actions.tolist(), episode.action_masks[:2, 1].tolist()) == ([0, 1, 1, 1], [False, True])
    assert record(lambda seen: 2, Count(), 1).episodes[0].terminated
    cut = record(lambda seen: 0, DummyVecEnv([Count, Count]), 5, max_steps=11)
    assert [each.observations[-1, 0] for each in cut.episodes] == [104, 104, 102, 101]
    with pytest.raises(DemonstrationError, match=r"chose 4, which is not an action of Discrete\(4\)"):
        record(lambda seen: 4, Count())


def test_a_model_sees_scaled_observations_and_raw_ones_are_kept(tmp_path):
    env = VecNormalize(DummyVecEnv([Count]))
    env.obs_rms.mean[:] = 100
    PPO("MlpPolicy", env, n_steps=8, batch_size=8).save(tmp_path / "model")
    model, seen = PPO.load(tmp_path / "model"), []
    model.predict = lambda observations, *_, **__: (seen.append(observations.item()) or np.array([0]), None)
    for place in (env, Count()):
        demos = record(model, place, 1)
        assert demos.episodes[0].observations.ravel().tolist() == [100, 101, 102, 103, 104]
        assert demos.returns.tolist() == [410]
    assert seen == pytest.approx([0, 1, 2, 3] * 2) and env.obs_rms.mean == 100
    with pytest.raises(DemonstrationError, match="model's actions are Discrete"):
        record(model, "Pendulum-v1")


def test_a_brains_model_is_stretched_to_its_environment_and_no_other_is():
    def always_half(action_space):
        env = gym.make("Pendulum-v1")
        env.observation_space, env.action_space = spaces.Box(-np.inf, np.inf, (3,)), action_space
        model = PPO("MlpPolicy", env, backend="eager")
        model.policy.action_net.weight.data[:], model.policy.action_net.bias.data[:] = 0, 0.5
        return model

    demos = academy.record(always_half(spaces.Box(-1, 1, (1,))), "Pendulum-v1", max_steps=2)
    assert demos.transitions().actions.ravel().tolist() == [1, 1]
    with pytest.raises(DemonstrationError, match="model's actions are"):
        academy.record(always_half(spaces.Box(-3, 3, (1,))), "Pendulum-v1")


def test_ctrl_c_keeps_the_finished_episodes():
    def tiring(seen):
        if env.total == 6:
            raise KeyboardInterrupt
        return 0

    env = Count()
    with pytest.warns(UserWarning, match="stopped"):
        assert record(tiring, env, None).lengths.tolist() == [4]
    with pytest.raises(KeyboardInterrupt):
        record(tiring, env)


def test_a_person_holds_taps_and_closes_the_window():
    down, up = pygame.KEYDOWN, pygame.KEYUP
    script = {
        1: [(down, pygame.K_LEFT)],
        2: [(down, pygame.K_UP), (up, pygame.K_UP)],
        4: [(up, pygame.K_LEFT)],
        6: [(pygame.QUIT, 0)],
    }
    with pytest.warns(UserWarning, match="stopped"):
        demos = record(Keyboard({"left": 1, "Up+left": 3}), Count(script))
    assert [each.actions.tolist() for each in demos.episodes] == [[0, 1, 3, 1]]
    assert not pygame.display.get_init()


def test_a_waiting_keyboard_steps_only_on_a_press():
    env, frames = Count(), iter(range(1000))
    presses = {2: pygame.K_a, 4: pygame.K_b}

    def render():
        if key := presses.get(next(frames)):
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
        return Count.render(env)

    env.render = render
    assert record(Keyboard({"a": 3, "b": 2}, wait=True, fps=60), env, 1).episodes[0].actions.tolist() == [3, 2]


@pytest.mark.parametrize(
    "keys, message", [({"lefft": 0}, "no key 'lefft'"), ({"a": 9}, "stands for 9"), ({}, "no keys")]
)
def test_bad_keys_are_refused_before_play(keys, message):
    with pytest.raises(RunError, match=message):
        record(Keyboard(keys), Count())


class Walker(Agent):
    def __init__(self, brain, length, events=None):
        super().__init__(brain)
        self.length, self.events, self.total = length, events or {}, 0

    def agent_reset(self):
        self.place = 0

    def collect_observations(self):
        return self.place

    def agent_action(self, action):
        self.place, self.total = self.place + 1, self.total + 1
        self.add_reward(self.place)
        if self.total in self.events:
            pygame.event.post(pygame.event.Event(self.events[self.total], key=pygame.K_UP))
        if self.place == self.length:
            self.done()


class Shown(Academy):
    fixed_delta_time = 1e-4

    def render(self):
        return np.zeros((4, 6, 3), np.uint8)


def test_a_heuristic_brain_is_watched_and_short_episodes_are_not_favoured():
    brain = HeuristicBrain("A", 1, continuous=1, decide=lambda vector_obs: vector_obs / 8)
    demos = academy.record(None, Academy([Walker(brain, 1), Walker(brain, 4)]), 3)
    assert demos.lengths.tolist() == [1, 1, 4]
    last = demos.episodes[2]
    assert (last.observations.ravel().tolist(), last.rewards.tolist()) == ([0, 1, 2, 3, 4], [1, 2, 3, 4])
    assert (last.actions.ravel().tolist(), last.terminated) == ([0, 0.125, 0.25, 0.375], True)
    with pytest.raises(RunError, match="A decides by itself"):
        academy.record("random", Academy([Walker(brain, 1)]))


@pytest.mark.parametrize("is_player", [True, False])
def test_a_person_plays_an_academy(is_player):
    brain = PlayerBrain("A", 1, branches=2, keys={"up": 1}) if is_player else LearningBrain("A", 1, branches=2)
    world = Shown([Walker(brain, 3, {1: pygame.KEYDOWN, 4: pygame.QUIT})])
    with world, pytest.warns(UserWarning, match="stopped"):
        demos = academy.record(None if is_player else Keyboard({"up": 1}), world)
    assert [each.actions.ravel().tolist() for each in demos.episodes] == [[0, 1, 1]]


def test_every_other_controlled_brain_needs_an_actor():
    world = Academy([Walker(LearningBrain(name, 1, branches=2), 2) for name in "AB"])
    with pytest.raises(RunError, match="one of A, B"):
        academy.record("random", world)
    with pytest.raises(RunError, match="Nothing decides for A"):
        academy.record("random", world, brain="B")
    demos = academy.record(lambda seen: 1, world, 5, others={"A": "random"}, max_steps=3)
    assert [(each.actions.ravel().tolist(), each.terminated) for each in demos.episodes] == [([1, 1], 1), ([1], 0)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_both_players_of_a_turn_based_game_are_recorded():
    from pettingzoo.classic import tictactoe_v3

    demos = academy.record(lambda seen, mask: mask.argmax(), tictactoe_v3.env(), 2)
    games = sorted((each.actions.ravel().tolist(), each.rewards.sum()) for each in demos.episodes)
    assert games == [([0, 2, 4, 6], 1), ([1, 3, 5], -1)]


def test_a_unity_build_is_recorded(tmp_path):
    with UnityWorld(make_build(tmp_path, "balance", agents=2), base_port=0) as world:
        demos = academy.record(lambda seen: [1, -1], world, 2, seed=0)
    assert demos.n_episodes == 2 and demos.layout == "brain" and demos.episodes[0].terminated
    assert (demos.transitions().actions == [1, -1]).all()
