"""`canter eval` on a model from `canter learn`."""

import gymnasium as gym
import numpy as np
import pytest

from canter.academy import GymnasiumWorld, learn
from canter.academy.inference import load_decider
from canter.academy.training import keeper
from canter.experiment.playing import open_player
from canter.experiment.saved import find_saved


class Choosy(gym.Env):
    """It allows one option on each step, and pays the number that it is given with that."""

    observation_space = gym.spaces.Dict(place=gym.spaces.Discrete(5), action_mask=gym.spaces.MultiBinary(3))
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(3, start=1), gym.spaces.Box(10, 20, (1,))])

    def seen(self):
        return {"place": self.age, "action_mask": np.eye(3, dtype=np.int8)[self.age % 3]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.seen(), {}

    def step(self, action):
        assert action[0] == 1 + self.age % 3
        self.age += 1
        return self.seen(), float(action[1][0]), self.age == 4, False, {}


@pytest.mark.filterwarnings("ignore:.*before its first update")
@pytest.mark.parametrize(("env", "trainer"), [("CartPole-v1", "ppo"), ("Choosy-v0", "ppo"), ("Choosy-v0", "sac")])
def test_it_plays_as_it_does_in_the_world_that_it_was_trained_in(canter, monkeypatch, env, trainer):
    monkeypatch.setitem(gym.registry, "Choosy-v0", gym.envs.registration.EnvSpec("Choosy-v0", Choosy))
    monkeypatch.setenv("CANTER_BACKEND", "eager")
    monkeypatch.setattr(keeper.Keeper, "_export", lambda *_: None)
    behavior = {"trainer_type": trainer, "max_steps": 8, "network_settings": {"hidden_units": 8}}
    learn({"behaviors": {env: behavior}}, env=env, run_id="r", seed=0)
    file = f"results/r/{env}/checkpoint.zip"

    world, total = GymnasiumWorld(env), 0.0
    decider, record = load_decider(file, world.specs[env], deterministic=True), world.reset(seed=3)[env]
    while not len(record.endings.ids):
        total += record.decisions.rewards.sum()
        record = world.step({env: decider.decide(record.decisions.observations, record.decisions.masks)[0]})[env]

    with open_player(find_saved(file, env), 3) as player:
        assert player.play(1, True).returns == pytest.approx([total + record.endings.rewards.sum()])
    assert "1 episode" in canter(f"eval {file} --env {env} --episodes 1").out
    assert "spaces do not match" in canter(f"eval {file} --env Acrobot-v1").refusal
