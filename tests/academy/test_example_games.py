"""The example games can be won, and their files are valid. benchmarks/academy.py shows that they are learned."""

from pathlib import Path

import numpy as np
import pytest

from canter.academy import HeuristicBrain, PlayerBrain
from canter.academy.curriculum import Curriculum
from canter.academy.examples import ball_balancer, grid_world, wall_jump
from canter.academy.settings import load_settings
from tests.academy.counting import run

FILES = Path(__file__).parents[2] / "examples" / "academy"
GAMES = {ball_balancer: ball_balancer.BallBalancer, grid_world: grid_world.GridWorld, wall_jump: wall_jump.WallJump}


def returns(history, brain):
    totals, ended = {}, []
    for records in history:
        decisions, endings, _ = records[brain]
        ended += [totals.pop(agent) + reward for agent, reward in zip(endings.ids, endings.rewards)]
        for agent, reward in zip(decisions.ids, decisions.rewards):
            totals[agent] = totals.get(agent, 0) + reward
    return np.array(ended)


def ruled(game, decide):
    rule = HeuristicBrain("Rule", like=game.agents[0].brain, decide=decide)
    game.small_wall = game.big_wall = rule
    for agent in game.agents:
        agent.give_brain(rule)
    return game


def test_a_controller_keeps_the_balls_on_and_chance_does_not():
    game = ruled(
        ball_balancer.BallBalancer(3), lambda seen: np.clip(np.array([-5, -2, -2]) @ seen.reshape(3, 2), -1, 1)
    )
    assert returns(run(game, 200), "Rule") == pytest.approx([100] * 3, abs=0.01)
    assert returns(run(ball_balancer.BallBalancer(), 100), "Ball").mean() < 20


def test_the_camera_shows_the_way_to_the_goal():
    def decide(visual_obs, mask):
        _, goal, walker = (np.argwhere(plane)[0] if plane.any() else None for plane in visual_obs[0])
        assert mask.tolist() == [True, walker[0] > 0, walker[0] < 16, walker[1] > 0, walker[1] < 16]
        return np.argmax(np.array(grid_world.MOVES) @ (goal - walker))

    scores = returns(run(ruled(grid_world.GridWorld(4), decide), 20, parameters={"pits": 0}), "Rule")
    assert len(scores) > 10 and scores.min() > 0.9


@pytest.mark.parametrize("height, uses_crate, wins", [(1.2, False, True), (2.0, False, False), (2.5, True, True)])
def test_a_big_wall_needs_the_crate(height, uses_crate, wins):
    def decide(agent, mask):
        if not uses_crate:
            agent.crate = -5
        return 2, mask[4] and (not uses_crate or agent.crate >= wall_jump.WALL - wall_jump.CRATE)

    heights = {"small_wall_height": height, "big_wall_height": height}
    scores = returns(run(ruled(wall_jump.WallJump(3), decide), 60, parameters=heights), "Rule")
    assert len(scores) >= 3 and ((scores > 0.7) if wins else (scores < 0)).all()


@pytest.mark.filterwarnings("error::canter.academy.settings.SettingsWarning")
@pytest.mark.parametrize("module", GAMES, ids=lambda module: module.__name__)
def test_a_game_fits_its_config_has_keys_and_draws_itself(module):
    name, game = module.__name__.rpartition(".")[2], GAMES[module]()
    flags = {"curriculum": str(FILES / "wall_jump_curriculum")} if module is wall_jump else {}
    settings = load_settings(FILES / f"{name}.yaml", **flags)
    game.reset(seed=0, parameters=Curriculum(settings).parameters)
    assert set(settings.behaviors) == set(game.specs) and game.reset_parameters.get("big_wall_height", 0) < 1
    PlayerBrain("You", like=game.agents[0].brain, keys=module.KEYS)
    before = game.picture()
    run(game, 3)
    assert before.dtype == np.uint8 and (game.picture() != before).any()
