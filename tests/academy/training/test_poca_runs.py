"""`trainer_type: poca` through `learn`. benchmarks/poca.py has the dungeon at full length, on five seeds."""

import csv

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from benchmarks import poca as benchmark
from canter import PPO, academy
from canter.academy import HeuristicBrain, PettingZooWorld
from canter.academy.examples.dungeon import Dungeon
from canter.academy.inference import load_decider
from canter.academy.learners.poca import POCALearner
from canter.demonstrations import Demonstrations, Episode
from canter.experiment.errors import RunError
from tests.academy.unity.scripts import Script, agent, editor


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CANTER_BACKEND", "eager")  # these runs are too short to repay compiling


class Gift:
    """A parallel game of one step. An agent's choice of 1 costs it 1, and gives 3 to its partner."""

    possible_agents = ("red_0", "red_1", "blue_0", "blue_1")

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {}

    def step(self, actions):
        names, self.agents = self.agents, []
        rewards = {name: 3.0 * actions[names[place ^ 1]] - actions[name] for place, name in enumerate(names)}
        return dict.fromkeys(names, np.ones(1, np.float32)), rewards, dict.fromkeys(names, True), {}, {}

    def close(self):
        pass


def config(brain="B", trainer="poca", **more):
    hyper = {"batch_size": 32, "buffer_size": 64, "learning_rate": 0.02}
    usual = {"hyperparameters": hyper, "network_settings": {"hidden_units": 8}, "max_steps": 600, "summary_freq": 300}
    return {"behaviors": {brain: {"trainer_type": trainer} | usual | more}}


def logged(result, brain, tag):
    with (result.folder / brain / "progress.csv").open() as file:
        return [float(row[tag]) for row in csv.DictReader(file) if row.get(tag)]


def one_brain(**options):
    return PettingZooWorld(Gift(), brains="B", **options)


def test_one_prisoner_learns_to_fall_for_a_reward_that_it_never_gets(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_BACKEND", "replay")
    best = benchmark.train("poca", 0, tmp_path, steps=25_000).with_name("best.zip")  # by the group's return
    assert benchmark.solved(benchmark.play(best, seed=1, games=100)) > 0.8


@pytest.mark.parametrize("falls, escaped", [(False, 0), (True, 2)])
def test_the_gate_opens_only_for_a_fall_and_the_faller_gets_nothing(falls, escaped):
    with Dungeon(1) as game:
        rule = HeuristicBrain("Rule", like=game.agents[0].brain, decide=lambda seen: 2 - (falls and not seen[1:].any()))
        for prisoner in game.agents:
            prisoner.give_brain(rule)
        game.reset(seed=0)
        endings = []
        while not (stats := game.take_stats()):
            endings.append(game.step({})["Rule"].endings)
    first = next(each for each in endings if len(each.ids))
    assert stats[0].value == escaped
    assert not first.group_rewards.any() and first.rewards[0] == pytest.approx(-0.1 * falls)


def test_unitys_groups_reach_the_learner(monkeypatch):
    taken = []
    monkeypatch.setattr(POCALearner, "take", lambda _, segment: taken.append(segment))
    scene = Script(
        [agent(1, 1.0, group=5), agent(2, 2.0, group=5), agent(3, 3.0, "A?team=1", group=6)],
        [agent(1, 4.0, group=5, done=True)],
        [agent(2, 5.0, group=5, group_reward=8.0), agent(3, 6.0, "A?team=1", group=6, done=True)],
        [agent(2, 7.0, group=5, done=True)],
        behaviors={"A?team=0": (1, ()), "A?team=1": (1, ())},
    )
    with editor(scene, timeout_wait=20) as world, pytest.warns(UserWarning, match="before its first update"):
        academy.learn(config("A", max_steps=4), world, verbose=0, run_id="unity")
    first, rival, last = (segment.mates for segment in taken)
    assert (first.observations[0].ravel().tolist(), first.rewards.tolist()) == ([2, 5], [8])
    assert (rival.present.size, last.present.tolist()) == (0, [[True], [False], [False]])


def test_pettingzoo_teams_are_groups_unless_others_are_named():
    def groups(**options):
        found = one_brain(**options).reset()["B"].decisions.groups
        return None if found is None else found.tolist()

    assert groups() == [1, 1, 2, 2] and groups(groups=7) == [7] * 4 and groups(groups=0) is None
    assert groups(groups={"red_1": 3, "blue_0": 3}) == [0, 3, 3, 0]
    with pytest.raises(RunError, match="groups names 'green'"):
        groups(groups={"green": 1})
    with pytest.raises(RunError, match="The group of red_0"):
        groups(groups=lambda agent: agent)


def test_agents_learn_to_give_where_ppo_learns_not_to_and_the_run_exports_and_resumes():
    selfish = academy.learn(config(trainer="ppo"), one_brain, verbose=0, seed=0, run_id="ppo", num_envs=2)
    result = academy.learn(config(), one_brain, verbose=0, seed=0, run_id="poca", num_envs=2)
    assert selfish.brains["B"].mean_reward < 0.3 and result.brains["B"].mean_reward > 1.7
    assert logged(result, "B", "Policy/Extrinsic Reward")[-1] > 3.4
    assert len(logged(result, "B", "Losses/Baseline Loss")) == 2
    for file in filter(None, (result.brains["B"].model_file, result.brains["B"].onnx_file)):
        decider = load_decider(file, one_brain().specs["B"], deterministic=True)
        assert decider.decide((np.ones((1, 1), np.float32),))[0].discrete == 1
    with pytest.warns(UserWarning, match="max_steps was 600"):
        again = academy.learn(config(max_steps=704), one_brain, verbose=0, run_id="poca", resume=True, num_envs=2)
    resumed = again.brains["B"]
    assert resumed.steps == 704 and resumed.model._n_updates > result.brains["B"].model._n_updates


def test_it_learns_by_self_play_with_cloning_and_gail(monkeypatch):
    spec, sizes, take = one_brain().specs["B"], set(), POCALearner.take
    episode = Episode(np.ones((2, 1), np.float32), np.ones((1, 1), np.int64), np.zeros(1), True)
    Demonstrations(spec.observation_space, spec.action_space, [episode] * 40).save("gifts.demo")
    monkeypatch.setattr(POCALearner, "take", lambda self, one: (sizes.add(one.mates.present.shape), take(self, one)))
    settings = config(
        self_play={"save_steps": 100, "team_change": 200, "swap_steps": 50},
        behavioral_cloning={"demo_path": "gifts.demo"},
        reward_signals={"extrinsic": {}, "gail": {"demo_path": "gifts.demo", "strength": 0.1}},
    )
    result = academy.learn(settings, one_brain, verbose=0, seed=0, run_id="all")
    assert sizes == {(2, 1)} and result.brains["B"].mean_reward > 1.7
    for tag in ("Self-play/ELO", "Losses/Pretraining Loss", "Policy/Gail Baseline Estimate"):
        assert logged(result, "B", tag)


def test_model_learn_goes_on_as_ppo_with_each_agent_alone():
    with pytest.warns(UserWarning, match="each learns alone"):
        result = academy.learn(config("CartPole-v1", max_steps=150), env="CartPole-v1", verbose=0, run_id="alone")
    brain = result.brains["CartPole-v1"]
    env = gymnasium.wrappers.TransformAction(
        gymnasium.make("CartPole-v1"), lambda each: each[0], brain.model.action_space
    )
    env.observation_space = brain.model.observation_space
    brain.model.set_env(env)
    for model in (PPO.load(brain.model_file, env), brain.model):
        before = model.policy.vf_features_extractor.state.weight.clone()
        model.learning_rate = 0.01
        model.learn(64)
        assert not model.policy.vf_features_extractor.state.weight.equal(before)
