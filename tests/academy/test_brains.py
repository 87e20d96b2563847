"""Brains that decide by themselves, and the hub that says which do."""

import numpy as np
import pygame
import pytest

from canter import PPO, RecurrentPPO
from canter.academy import Academy, Agent, HeuristicBrain, LearningBrain, PlayerBrain, window
from canter.common.envs import IdentityEnv
from canter.experiment.errors import RunError
from tests.academy.counting import Counter, answer, at, brain, plain, run


def chosen(history, name="A", kind="discrete"):
    return [getattr(records[name].decisions.actions, kind).tolist() for records in history]


def test_a_watched_brain_shows_its_choices_beside_a_controlled_one():
    rule = HeuristicBrain("A", 1, branches=5, decide=lambda seen: int(seen[0]) + 1)
    agent = Counter(rule)
    academy = Academy([agent, Counter(brain("B"))])
    history = run(academy, 2)
    assert chosen(history) == [[[1]], [[2]], [[3]]] and history[0]["B"].decisions.actions is None
    history[-1]["A"].decisions.actions.discrete[:] = 0
    with pytest.raises(RunError, match="A, which is only watched"):
        academy.step({"A": [0], "B": [0]})
    academy.step({"B": [0]})
    assert plain(agent.actions) == [[1], [2], [3]]


def test_a_hidden_brain_goes_on_deciding_out_of_the_records():
    agent = Counter(HeuristicBrain("A", 1, continuous=1, decide=lambda: 0))
    academy = Academy([agent])
    academy.reset()
    academy.broadcast_hub.hide("A")
    assert (academy.step()["A"].lost, academy.step(), agent.count) == ((0,), {}, 2)


def test_a_heuristic_subclass_gets_the_five_arguments_and_keeps_a_memory_for_each_episode():
    class Rule(HeuristicBrain):
        def decide(self, vector, images, last_reward, is_done, remembered):
            calls.append((vector.tolist(), images, last_reward, is_done, remembered))
            return [0.5], [1], "said"

        def make_memory(self, vector_obs, memory):
            return [*memory, vector_obs[0]]

    calls = []
    history = run(Academy([Counter(Rule("A", 1, continuous=1, branches=2), at(2, Agent.done))]), 3)
    assert calls == [
        ([0], [], 0, False, []),
        ([1], [], 1, False, [0]),
        ([0], [], 0, True, []),
        ([1], [], 1, False, [0]),
    ]
    assert plain(history[0]["A"].decisions.actions) == [[[0.5]], [[1]], ["said"]]


def test_a_rule_may_ask_for_more_by_name():
    class Speaker(Agent):
        def collect_observations(self):
            self.set_text_obs("abc")
            self.set_action_mask([0, 1])

    rule = HeuristicBrain(
        "A", branches=[4, 4, 4], decide=lambda mask, text_obs, agent: (mask.argmax(), len(text_obs), agent.team)
    )
    assert chosen(run(Academy([Speaker(rule, team=1)]), 0)) == [[[2, 3, 1]]]


def one(brain):
    return Academy([Counter(brain)])


def ruled(decide):
    return one(HeuristicBrain("A", 1, branches=2, decide=decide))


class Forgetful(HeuristicBrain):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda: ruled(lambda: None).reset(), "returned None, but an action is 1 discrete"),
        (lambda: ruled(lambda: [0, 1]).reset(), r"returned \[0, 1\]"),
        (lambda: ruled(lambda: 2).reset(), "got 2 for branch 0"),
        (lambda: ruled(lambda mask, other: 0), "takes `other`"),
        (lambda: ruled(None), "has no rule"),
        (lambda: one(Forgetful()), r"Forgetful.__init__ must call super\(\).__init__"),
        (lambda: ruled(lambda: 0).broadcast_hub.control("A"), "Only a LearningBrain"),
        (lambda: one(brain()).broadcast_hub.watch("a"), "Did you mean A"),
        (lambda: Academy([Counter(brain()), Counter(brain())]), "Two brains are named A"),
        (lambda: (academy := one(brain()), academy.broadcast_hub.watch("A"), academy.reset()), "has no model"),
        (lambda: one(brain(model="nowhere.zip")).reset(), "nowhere.zip"),
        (lambda: brain(branches=[2, 0]), "branches of A must be a whole number of at least 1"),
        (lambda: brain(cameras=[(1, 2, 3, 4)]), r"is \(height, width, channels\)"),
        (lambda: brain(like=brain()), "no sizes of its own"),
        (lambda: PlayerBrain("P", branches=3, keys={"a": 3}), "no option 3"),
        (lambda: PlayerBrain("P", continuous=2, keys={"a": (2, 1)}), "has 2 continuous actions"),
        (lambda: one(PlayerBrain("P", 1, branches=3, keys={"lefty": 1})).reset(), "the key 'lefty'"),
        (lambda: one(brain()).play(), "no picture to show"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(RunError, match=message):
        misuse()


class Coded(Counter):
    def collect_observations(self):
        self.add_vector_obs(self.count % 4, 4)


@pytest.mark.parametrize("form", ["object", "zip", "onnx"])
def test_a_learning_brain_runs_a_model(form, tmp_path, monkeypatch):
    from canter.export.unity import export_unity

    monkeypatch.setenv("CANTER_BACKEND", "eager")
    model = given = PPO("MlpPolicy", IdentityEnv(4), seed=2)
    if form == "zip":
        model.save(given := tmp_path / "model.zip")
    elif form == "onnx":
        export_unity(model, given := tmp_path / "model.onnx")
    learned = LearningBrain("A", 4, branches=4, model=given, deterministic=True)
    academy = Academy([Coded(learned)])
    expected = [[[int(model.predict(np.array(state), deterministic=True)[0])]] for state in range(4)]
    assert chosen(run(academy, 3)) == expected and expected != expected[:1] * 4
    learned.deterministic = False
    assert chosen(run(academy, 12, 1)) == chosen(run(academy, 12, 1)) != chosen(run(academy, 12, 2))
    academy.broadcast_hub.control(learned)
    assert academy.reset()["A"].decisions.actions is None


def test_a_model_remembers_for_each_agent_and_forgets_with_the_episode(monkeypatch):
    monkeypatch.setenv("CANTER_BACKEND", "eager")
    model = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=dict(lstm_hidden_size=8), seed=0)
    Still = type("Still", (Agent,), {"collect_observations": lambda self: [1, 0, 3]})
    shared = LearningBrain("A", 3, continuous=1, model=model, deterministic=True)
    actions = np.array(chosen(run(Academy([Still(shared, max_step=2), Still(shared)]), 3), kind="continuous"))[..., 0]
    state, expected = None, []
    for _ in range(4):
        action, state = model.predict(np.array([1, 0, 3.0]), state, deterministic=True)
        expected.append(action[0] / 2)
    np.testing.assert_allclose(actions.T, [expected[:2] * 2, expected], rtol=1e-3)
    assert expected[0] != pytest.approx(expected[2], rel=1e-2)


@pytest.fixture(autouse=True)
def no_window_left():
    yield
    pygame.display.quit()


def post(kind, key=None, **fields):
    pygame.event.post(pygame.event.Event(kind, key=key, **fields))


def test_a_player_holds_and_taps_keys():
    class Blocked(Counter):
        def collect_observations(self):
            self.set_action_mask([0, 2])
            return 0

    keys = {"left": (0, 2), "Space": (1, 1)}
    pushes = {"a": (0, -1), pygame.K_d: (0, 0.5)}
    player = PlayerBrain("A", 1, continuous=2, branches=[3, 2], keys=keys, continuous_keys=pushes, axes={3: (1, -1)})
    second = PlayerBrain("B", 1, continuous=1, keys={"space": 1})
    academy = Academy([Counter(player), Blocked(player), Counter(second)])
    history = [academy.reset()]
    for key in pygame.K_LEFT, pygame.K_SPACE, pygame.K_a, pygame.K_d:
        post(pygame.KEYDOWN, key)
    post(pygame.KEYUP, pygame.K_SPACE)
    history.append(academy.step())
    post(pygame.KEYUP, pygame.K_a)
    post(pygame.JOYAXISMOTION, axis=3, value=0.25)
    history.append(academy.step())
    assert chosen(history) == [[[0, 0], [1, 0]], [[2, 1], [1, 1]], [[2, 0], [1, 0]]]
    assert [rows[0] for rows in chosen(history, kind="continuous")] == [[0, 0], [-0.5, 0], [0.5, -0.25]]
    assert chosen(history, "B", "continuous") == [[[0]], [[1]], [[0]]]


class Shown(Academy):
    fixed_delta_time = 0.5

    def render(self):
        return np.full((4, 6, 3), self.agents[0].count, np.uint8)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_a_shown_academy_is_drawn_and_paced(monkeypatch):
    monkeypatch.setattr(window, "time", clock := Clock())
    academy = Shown([Counter(brain(), lambda agent: clock.sleep(0.05), decision_frequency=4)])
    academy.show(time_scale=2)
    history = run(academy, 2)
    screen = pygame.display.get_surface()
    assert (screen.get_size(), screen.get_at((0, 0))[0], clock.now) == ((6, 4), 7, pytest.approx(8 * 0.25 + 0.05))
    post(pygame.QUIT)
    with pytest.raises(KeyboardInterrupt):
        answer(academy, history[-1])


def test_a_window_that_nobody_could_see_is_an_error(monkeypatch):
    pygame.display.quit()
    start = pygame.display.init
    monkeypatch.setattr(pygame.display, "init", lambda: start() or monkeypatch.delenv("SDL_VIDEODRIVER"))
    with pytest.raises(RunError, match="there is no display"):
        Shown([Counter(brain())]).show()


def test_play_runs_until_escape_or_its_limit(monkeypatch):
    monkeypatch.setattr(window, "time", Clock())
    leave = at(3, lambda agent: post(pygame.KEYDOWN, pygame.K_ESCAPE))
    agent = Counter(PlayerBrain("A", 1, branches=2, keys={"up": 1}), leave)
    academy = Shown([agent])
    academy.play(steps=2)
    assert agent.count == 2
    academy.play()
    assert agent.count == 3 and not pygame.display.get_init()
    with pytest.raises(RunError, match="Nothing decides for B"):
        Shown([Counter(brain("B"))]).play()
