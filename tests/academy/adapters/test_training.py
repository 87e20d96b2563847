"""A parallel PettingZoo environment, under the real trainer."""

import numpy as np
from gymnasium import spaces

from canter.academy import learn


class Relay:
    """Each runner earns 1 for repeating its cue, and may never pick 2. One joins late, and one leaves early."""

    possible_agents = ("runner_0", "runner_1")

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["runner_0"]
        return self.look()

    def look(self):
        self.cues = dict(zip(self.possible_agents, self.rng.integers(2, size=2)))
        return self.cues, {agent: {"action_mask": [1, 1, 0]} for agent in self.cues}

    def step(self, actions):
        assert list(actions) == self.agents
        assert 2 not in actions.values()
        rewards = {agent: float(action == self.cues[agent]) for agent, action in actions.items()}
        self.time += 1
        self.agents = [["runner_0", "runner_1"], ["runner_1"], []][self.time - 1]
        observations, infos = self.look()
        return observations, rewards, {"runner_0": self.time == 2}, {"runner_1": self.time == 3}, infos

    def close(self):
        pass


def test_agents_that_come_and_go_learn_within_their_masks(tmp_path):
    runner = {
        "trainer_type": "ppo",
        "hyperparameters": {"batch_size": 32, "buffer_size": 60, "learning_rate": 0.02},
        "network_settings": {"hidden_units": 8, "num_layers": 1},
        "max_steps": 1600,
    }
    result = learn({"behaviors": {"runner": runner}}, Relay, results_dir=tmp_path, num_envs=2, seed=0, verbose=0)
    assert 1.7 < result.brains["runner"].mean_reward <= 2  # guessing earns 1
