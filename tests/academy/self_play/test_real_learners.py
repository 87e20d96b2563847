"""Self-play with the real algorithms, on an Academy and on PettingZoo's games."""

import numpy as np
import pytest
import torch
import yaml

from canter.academy import learn
from canter.academy.self_play import sides
from tests.academy.self_play.test_plain_learning import Auction
from tests.academy.training.mocks import column
from tests.academy.unity.scripts import Script, agent, editor


@pytest.fixture
def ghosts(monkeypatch):
    made, make = [], sides.Ghost.__init__
    monkeypatch.setattr(sides.Ghost, "__init__", lambda self, learner: made.append(learner) or make(self, learner))
    return made


def bidder(self_play, **settings):
    usual = {"trainer_type": "ppo", "hyperparameters": {"batch_size": 32, "buffer_size": 32, "learning_rate": 0.03}}
    network = {"hidden_units": 8, "num_layers": 1, "normalize": True}
    return {"behaviors": {"bidder": usual | {"network_settings": network, "self_play": self_play} | settings}}


def test_a_parallel_game_is_learned_and_no_swap_or_change_of_team_records_again(tmp_path, ghosts):
    self_play = {"save_steps": 200, "swap_steps": 16, "team_change": 64, "window": 1}
    settings = bidder(self_play | {"play_against_latest_model_ratio": 0}, max_steps=384)
    brain = learn(settings, Auction, num_envs=4, seed=0, results_dir=tmp_path, verbose=0).brains["bidder"]
    last_rounds = np.array([[0, 1], [1, 1]], np.float32)
    assert brain.model.predict(last_rounds, deterministic=True)[0].tolist() == [[2], [2]] and brain.elo > 1202
    (ghost,) = ghosts
    assert (ghost.model._runtime.recordings, ghost.model.num_timesteps) == (1, 0)

    # What it replays is the network that it was last lent, with that one's normaliser.
    counts = [value.item() for name, value in ghost.model.policy.state_dict().items() if name.endswith("count")]
    assert counts and all(190 < count < 210 for count in counts)
    choice = ghost.decide((np.tile(last_rounds, (2, 1)),), None, None)
    with torch.no_grad():
        family = ghost.model.policy.get_distribution(torch.tensor(np.tile(last_rounds, (2, 1))))
    chances = family.log_prob(torch.tensor(choice.actions.discrete))
    assert choice.notes[0][:, 1] == pytest.approx(chances.numpy(), abs=1e-5)


def test_self_play_without_a_value_is_off_and_an_empty_block_is_the_defaults(tmp_path, ghosts, monkeypatch):
    monkeypatch.setenv("CANTER_BACKEND", "eager")
    learn(bidder(None, max_steps=32), Auction, results_dir=tmp_path, verbose=0)
    assert not ghosts
    assert learn(bidder({}, max_steps=32), Auction, results_dir=tmp_path, force=True, verbose=0).brains["bidder"].elo
    assert len(ghosts) == 1


def test_a_little_tic_tac_toe_against_itself_is_enough_to_beat_chance():
    benchmark = pytest.importorskip("benchmarks.self_play")
    settings = yaml.safe_load(benchmark.CONFIG.read_text())
    settings["behaviors"]["player"]["max_steps"] = 6000
    results = benchmark.against_chance(benchmark.by_config(0, settings), 300, deterministic=True)
    assert np.mean(results < 0) < 0.25 and np.mean(results > 0) > 0.65  # chance loses and wins 44% each


class Rigged(Script):
    """Unity's two teams, in games of one decision that team 1 always wins."""

    def step(self, actions):
        self.commands.append(actions)
        ended = [agent(team, team, f"A?team={team}", done=True, reward=2.0 * team - 1) for team in (0, 1)]
        return ended * (actions != "reset") + [agent(team, team, f"A?team={team}") for team in (0, 1)]


def test_unitys_teams_take_turns(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_BACKEND", "eager")
    scene = Rigged(behaviors={f"A?team={team}": (1, ()) for team in (0, 1)})
    self_play = {"team_change": 16, "play_against_latest_model_ratio": 0}
    settings = {"default_settings": bidder(self_play, max_steps=48, summary_freq=16)["behaviors"]["bidder"]}
    with editor(scene) as world:
        folder = learn(settings, world, results_dir=tmp_path, verbose=0).folder / "A"
    assert [number for number, command in enumerate(scene.commands) if command == "reset"] == [0, 17, 34]
    assert column(folder, "Environment/Cumulative Reward") == [-1, 1, -1]
