"""Observations, masks and actions, and the ways in which a subclass can be written or miswritten."""

import copy
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from canter.academy import Academy, Actions, Agent, HeuristicBrain, LearningBrain
from canter.experiment.errors import RunError
from tests.academy.counting import Counter, at, brain, plain, run, told


def seeing(collect, **sizes):
    """An Academy with one agent, whose `collect_observations` is `collect`."""
    return Academy([type("Seer", (Agent,), {"collect_observations": collect})(LearningBrain("A", **sizes))])


def test_a_vector_takes_numbers_in_any_form():
    def collect(self):
        for value in 0.5, 2, True, np.float32(3), np.bool_(False), [4, (5, np.array([6]))], np.eye(2):
            self.add_vector_obs(value)
        self.add_vector_obs(np.int64(1), 3)
        return np.array([9.0])

    (vectors,) = seeing(collect, vector_size=16).reset()["A"].decisions.observations
    assert vectors.dtype == np.float32 and vectors.tolist() == [[0.5, 2, 1, 3, 0, 4, 5, 6, 1, 0, 0, 1, 0, 1, 0, 9]]


def test_a_stack_has_the_oldest_first_and_zeros_before_the_episode():
    class Pair(Counter):
        def collect_observations(self):
            return self.count + 1, -1

    history = run(Academy([Pair(LearningBrain("A", 2, stacked=3, branches=2), max_step=3)]), 3)
    start = [0, 0, 0, 0, 1, -1]
    stacks = [records["A"].decisions.observations[0][0].tolist() for records in history]
    assert stacks == [start, [0, 0, 1, -1, 2, -1], [1, -1, 2, -1, 3, -1], start]
    assert history[3]["A"].endings.observations[0].tolist() == [[2, -1, 3, -1, 4, -1]]


def test_images_are_copied_as_bytes_with_channels_first():
    colour = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)

    def collect(self):
        buffer = colour.copy()
        self.add_visual_obs(buffer)
        buffer[:] = 0
        self.add_vector_obs(1)
        self.add_visual_obs([[0.0, 0.2, 1.0]])

    academy = seeing(collect, vector_size=1, cameras=[(2, 4, 3), (1, 3)])
    observations = academy.reset()["A"].decisions.observations
    assert plain(observations) == [[colour.transpose(2, 0, 1).tolist()], [[[[0, 51, 255]]]], [[1]]]
    assert academy.specs["A"].observation_space.contains(tuple(sensor[0] for sensor in observations))


def test_a_mask_and_a_text_are_for_one_decision():
    def collect(self):
        if not self.get_step_count():
            self.set_action_mask([0])
            self.set_action_mask(1, np.array([1, 2]))
            self.set_text_obs("hello")

    academy = seeing(collect, branches=[2, 3])
    first, second = academy.reset()["A"].decisions, academy.step([[1, 0]])["A"].decisions
    assert (first.masks.tolist(), first.texts) == ([[False, True, True, False, False]], ("hello",))
    assert (second.masks.all(), second.texts) == (True, None)


def test_a_last_state_may_forbid_everything():
    class Stuck(Counter):
        def collect_observations(self):
            self.set_action_mask(0, range(2 * self.count))
            return self.count

    history = run(Academy([Stuck(brain(branches=2), at(1, Agent.done))]), 1)
    assert history[1]["A"].decisions.masks.all() and told(history)[1] == ("over", 1, 1)


@pytest.mark.parametrize(
    "collect, message",
    [
        (lambda self: [1], r"Seer \(agent 0\) added 1 numbers .* A has vector_size=2"),
        (lambda self: [0, float("nan")], "observed nan as number 1"),
        (lambda self: ["1", 2], "add_vector_obs a str"),
        (lambda self: self.add_vector_obs(None), "add_vector_obs a NoneType"),
        (lambda self: self.add_vector_obs(0.1, 0.2), "For several numbers, pass a list"),
        (lambda self: self.add_vector_obs(-1, 2), "one-hot"),
        (lambda self: self.add_visual_obs(np.zeros((2, 2))), "more images than"),
        (lambda self: self.set_action_mask(1, [0, 1, 2]) or [0, 0], "masked all 3 options of branch 1"),
        (lambda self: self.set_action_mask(2, [0]), "its brain has 2 discrete branches"),
        (lambda self: self.set_action_mask(0, [2]), "from 0 to 1"),
        (lambda self: self.set_action_mask([True, False]), "indices to forbid"),
        (lambda self: self.add_reward(float("nan")), r"reward of Seer \(agent 0\) must be a finite number"),
        (lambda self: self.set_reward(np.float32("inf")), "must be a finite number"),
        (lambda self: self.add_reward(np.ones(2)), "must be a finite number"),
        (lambda self: self.leave(), "cannot leave during collect_observations"),
        (lambda self: setattr(self, "done", True), r"Call self.done\(\)"),
        (lambda self: self.give_brain("A"), "needs a LearningBrain"),
    ],
)
def test_misuse_is_named(collect, message):
    with pytest.raises(RunError, match=message):
        seeing(collect, vector_size=2, branches=[2, 3]).reset()


@pytest.mark.parametrize(
    "image, message",
    [
        (np.zeros((3, 2, 1)), r"shape \(3, 2, 1\) for a camera of \(2, 3, 1\)"),
        (np.full((2, 3), 200.0), "floats from 0"),
    ],
)
def test_an_image_must_fit_its_camera(image, message):
    with pytest.raises(RunError, match=message):
        seeing(lambda self: self.add_visual_obs(image), cameras=(2, 3, 1)).reset()


def test_both_kinds_of_action_and_a_text_reach_the_agent():
    got = []
    Actor = type("Actor", (Agent,), {"agent_action": lambda self, action, text: got.append([*plain(action), text])})
    shared = LearningBrain("A", continuous=2, branches=[3])
    academy = Academy([Actor(shared), Actor(shared)])
    academy.reset()
    academy.step({shared: Actions([[0.5, -1], [0, 1]], [2, 0], ["a", "b"])})
    assert got == [[[0.5, -1], [2], "a"], [[0, 1], [0], "b"]]


@pytest.mark.parametrize(
    "actions, message",
    [
        ({}, "no actions for A, which has 2 waiting"),
        ({"a": 0}, "no brain here. Did you mean A"),
        ({"A": [0, 0]}, r"give it Actions\(continuous, discrete\)"),
        ({"A": Actions([0], [0, 0])}, r"continuous actions of shape \(2, 1\).* not \(1,\)"),
        ({"A": Actions([[0, 0]], [0, 0])}, r"not \(1, 2\)"),
        ({"A": Actions([0, 0])}, "needs numbers as its discrete actions"),
        ({"A": Actions([0, 1.5], [0, 0])}, "Agent 1 of A got 1.5 as continuous action 0"),
        ({"A": Actions([np.nan, 0], [0, 0])}, "Agent 0 of A got nan"),
        ({"A": Actions([0, 0], [0, 3])}, "Agent 1 of A got 3 for branch 0, whose options are .* 0 to 2"),
        ({"A": Actions([0, 0], [-1, 0])}, "got -1 for branch 0"),
        ({"A": Actions([0, 0], [0.5, 0])}, "got 0.5 for branch 0"),
        ({"A": Actions([0, 0], [1, 1])}, "Agent 1 of A got 1 for branch 0, which its mask forbids"),
        ({"A": Actions([0, 0], [0, 0], "ab")}, "a sequence of 2 strings"),
    ],
)
def test_wrong_actions_are_refused_and_can_be_given_again(actions, message):
    class Picky(Counter):
        def collect_observations(self):
            self.set_action_mask(0, 1)
            return 0

    shared = brain(branches=3)
    academy = Academy([Counter(shared), Picky(shared)])
    academy.reset()["A"].decisions.masks[:] = True  # the arrays are the caller's
    with pytest.raises(RunError, match=message):
        academy.step(actions)
    assert academy.step(Actions([0, 0], [1, 2]))["A"].decisions.rewards.tolist() == [1, 1]


def test_a_subclass_needs_no_call_of_super_and_may_use_any_names():
    @dataclass
    class Runner(Agent):
        reward: float
        decision_frequency: int = 2

        def initialize_agent(self):
            self.brain, self._state, self.id, self.step_count = self.academy.shared, 4, "mine", 0

        def collect_observations(self):
            return self._state

        def agent_action(self, action):
            self.add_reward(self.reward)

    class Race(Academy):
        def __init__(self):
            self.shared, self._state = brain(), None
            self.agents = [Runner(3), Runner(3)]

    assert told(run(Race(), 1), agent=1) == [("asks", 4, 0), ("asks", 4, 6)]


def test_a_brain_may_be_given_in_the_body_of_the_class():
    class Born(Counter):
        brain = LearningBrain("A", 1, continuous=1)

    agent = Born(then=lambda agent: agent.give_brain(other))
    other = brain("B")
    assert told(run(Academy([agent]), 1)) == [("asks", 0, 0), ("cut", 1, 1)] and agent.brain is other


def test_a_copy_of_an_academy_goes_on_as_the_original_does():
    academy = Academy([Counter(brain(), max_step=3)])
    run(academy, 1)
    twin = copy.deepcopy(academy)
    assert told([twin.step([0]), twin.step([0])]) == told([academy.step([0]), academy.step([0])])


@pytest.mark.parametrize(
    "body, message",
    [
        ({"__init__": lambda self, brain: None}, r"has no brain.*super\(\).__init__\(brain\)"),
        ({"AgentReset": lambda self: None}, "AgentReset would never be called. Name it agent_reset"),
        ({"on_action_received": lambda self, action: None}, "Name it agent_action"),
        ({"agent_action": lambda self: None}, r"must take \(self, vector_action\)"),
        ({"max_steps": 10}, "named max_step"),
        ({"decision_period": 5}, "named decision_frequency"),
        ({"decision_frequency": 0}, "decision_frequency of .* at least 1"),
        ({"agent_reset": lambda self: self.add_vector_obs(1)}, "outside collect_observations"),
    ],
)
def test_a_slip_in_a_subclass_is_not_ignored(body, message):
    with pytest.raises(RunError, match=message):
        Academy([type("Slip", (Agent,), body)(LearningBrain("A", continuous=1))]).reset()


def test_an_academy_loads_nothing_optional_and_no_pytorch():
    program = (
        "import sys; from canter.academy import PlayerBrain, PettingZooWorld;"
        "from canter.academy.examples.wall_jump import WallJump; WallJump().reset();"
        "print(*{'torch', 'pygame', 'pettingzoo', 'onnx', 'PIL', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"


def test_an_action_that_overshoots_a_little_is_clipped():
    shared = brain(continuous=3)
    agent = Counter(shared)
    academy = Academy([agent])
    academy.reset()
    academy.step([1.001, -1.05, 0.5])
    assert plain(agent.actions) == [[1, -1, 0.5]]


@pytest.mark.parametrize(
    "base, slip, hook",
    [
        (Agent, "agent_actions", "agent_action"),
        (Agent, "initialise_agent", "initialize_agent"),
        (Academy, "academy_rest", "academy_reset"),
    ],
)
def test_a_misspelled_hook_is_refused_unless_the_hook_is_there_too(base, slip, hook):
    with pytest.raises(RunError, match=f"{slip} would never be called. Name it {hook}"):
        type("Mine", (base,), {slip: print})
    type("Mine", (base,), {slip: print, hook: print})


def test_a_brain_offers_its_own_name_for_one_of_unitys():
    with pytest.raises(TypeError, match=r"LearningBrain has no argument vector_observation_size.*mean vector_size"):
        LearningBrain("A", vector_observation_size=3)


class Shopper(Counter):
    def collect_observations(self):
        for thing in range(self.count):
            self.add_entity_obs([1, thing])
        self.add_goal_obs(self.count, 3)
        return self.count


def test_entities_are_padded_and_a_goal_is_its_own_sensor():
    learner, seen = brain(entities=(2, 2), goal_size=3), []
    rule = HeuristicBrain(
        "B", like=learner, decide=lambda entity_obs, goal_obs: seen.append([entity_obs, goal_obs]) or 0
    )
    history = run(Academy([Shopper(learner, max_step=2), Shopper(rule, max_step=2)]), 2)
    assert [(each.shape, each.is_goal) for each in rule.spec.observations] == [((2, 2), 0), ((3,), 1), ((1,), 0)]
    assert plain(history[1]["A"].decisions.observations) == [[[[1, 0], [0, 0]]], [[0, 1, 0]], [[1]]]
    assert plain(history[2]["A"].endings.observations) == [[[[1, 0], [1, 1]]], [[0, 0, 1]], [[2]]]
    assert plain(seen[1]) == [[[1, 0], [0, 0]], [0, 1, 0]]


@pytest.mark.parametrize(
    "sizes, message",
    [
        (dict(entities=(1, 2), goal_size=3), r"2 numbers as entity 2, but its brain A has entities=\(1, 2\)"),
        (dict(entities=(2, 3), goal_size=3), "2 numbers as entity 1"),
        (dict(goal_size=3), r"entities=\(\)"),
        (dict(entities=(2, 2)), "3 numbers with add_goal_obs, but its brain A has goal_size=0"),
    ],
)
def test_entities_and_goals_must_fit_the_brain(sizes, message):
    with pytest.raises(RunError, match=message):
        run(Academy([Shopper(brain(**sizes))]), 2)
