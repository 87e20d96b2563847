"""Self-play in a run, seen through a learner whose action is how many steps it has learned from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from canter.academy import learn
from canter.academy.learners.base import Choice
from canter.academy.records import Actions, BrainRecord, Decisions, Endings
from canter.academy.self_play.league import League
from canter.academy.self_play.sides import Side
from canter.academy.settings import SettingsWarning
from canter.academy.settings.schema import SelfPlaySettings
from canter.academy.training import roster
from canter.academy.world import World
from canter.experiment.errors import RunError
from canter.store.archive import load_archive, save_archive
from tests.academy.training.mocks import SPEC, Tape, column, config, saved_in, status_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAMPLE = Path(__file__).with_name("self_play_1.zip")


class Scholar(Tape):
    """Its memory counts its decisions."""

    memory_size = 1

    def __init__(self, *args, **options):
        self.policy = torch.nn.Module()
        self.policy.register_buffer("learned", torch.zeros(()))
        super().__init__(*args, **options)

    weights = property(lambda self: int(self.policy.learned), lambda self, value: self.policy.learned.fill_(value))

    def decide(self, observations, masks, memory):
        return Choice(*super().decide(observations, masks, memory)[:2], memory + 1)


class Duel(World):
    """Games of two decisions for each agent, who sees its team. Whoever has learned more wins.

    :ivar moves: the actions of each exchange, by agent.
    """

    def __init__(self, brains=("A", "A"), teams=(0, 1), truncated=False):
        self.brains, self.teams, self.truncated = np.array(list(brains)), np.array(teams), truncated
        self.moves, self.resets = [], []

    @property
    def specs(self):
        return dict.fromkeys(self.brains.tolist(), SPEC)

    def reset(self, *, seed=None, parameters=None):
        self.resets.append(len(self.moves))
        self.age = 0
        return self.records(None)

    def step(self, actions):
        moves = np.zeros(len(self.teams))
        for name, each in actions.items():
            moves[self.brains == name] = each.continuous[::-1, 0]
        self.moves.append(moves.tolist())
        self.age += 1
        return self.records(None if self.age % 2 else np.sign(moves - moves.mean()).astype("f4"))

    def records(self, results):
        records = {}
        for name in self.specs:
            ids = np.flatnonzero(self.brains == name)[::-1]
            teams, ended = self.teams[ids], slice(0 if results is None else None)
            seen, nothing = np.stack([teams, ids], 1).astype("f4"), np.zeros(len(ids), "f4")
            last, cut = nothing if results is None else results[ids], np.full(len(ids), self.truncated)
            endings = Endings(ids[ended], (seen[ended],), last[ended], cut[ended], teams[ended])
            records[name] = BrainRecord(Decisions(ids, (seen,), nothing, teams=teams), endings)
        return records

    def set_parameters(self, parameters):
        raise NotImplementedError

    def close(self):
        pass


@pytest.fixture(autouse=True)
def scholars(taped, monkeypatch):
    monkeypatch.setattr(roster, "learner_class", lambda *_: Scholar)


def contest(brains=("A",), max_steps=40, more=None, **self_play):
    usual = {"save_steps": 1000, "swap_steps": 1000, "team_change": 1000, "play_against_latest_model_ratio": 0}
    return config(brains, max_steps=max_steps, self_play=usual | self_play, **more or {})


def teams_learned_from(model):
    return [int(segment.observations[0][0, 0]) for segment in model.segments]


def test_only_the_learning_team_trains_and_the_teams_take_turns(taped):
    world = Duel(["A"] * 3, [0, 1, 2])
    result = learn(contest(team_change=10), world)
    assert teams_learned_from(result.models["A"]) == [0] * 5 + [1] * 5 + [2] * 5 + [0] * 5
    assert (result.brains["A"].steps, result.brains["A"].episodes, world.resets) == (40, 20, [0, 10, 20, 30])
    assert [world.moves[exchange] for exchange in (9, 10, 29, 39)] == [[8, 0, 0], [0, 10, 0], [0, 0, 28], [38, 0, 0]]


def test_an_opponent_keeps_its_weights_until_the_next_swap():
    latest, past = Duel(), Duel()
    learn(contest(swap_steps=6, play_against_latest_model_ratio=1), latest)
    assert [moves[1] for moves in latest.moves] == [exchange // 6 * 6 for exchange in range(40)]
    learn(contest(swap_steps=1, save_steps=10, window=2), past, force=True, seed=0)
    assert [{moves[1] for moves in past.moves[first : first + 10]} for first in (0, 10, 20, 30)] == [
        *({0}, {0, 10}, {10, 20}, {20, 30})
    ]


def test_the_rating_is_logged_printed_and_kept(taped, capsys):
    result = learn(contest(initial_elo=100), Duel())
    own, other, curve = 100.0, 100.0, [100.0]  # the first game is a draw
    for _ in range(19):
        gain = 1 - 1 / (1 + 10 ** ((other - own) / 400))
        own, other = own + gain, other - gain
        curve.append(own)
    assert column(taped / "A", "Self-play/ELO") == pytest.approx([np.mean(curve[:10]), np.mean(curve[10:])])
    assert f"Training. ELO: {np.mean(curve[10:]):.3f}.\n" in capsys.readouterr().out
    assert result.brains["A"].elo == status_in(taped)["A"]["elo"] == pytest.approx(own)


def test_games_that_are_cut_short_are_not_rated():
    assert learn(contest(), Duel(truncated=True)).brains["A"].elo == 1200


def test_two_brains_take_turns_and_one_that_has_finished_gets_no_more(taped):
    settings, world = contest("AB", team_change=10, play_against_latest_model_ratio=1), Duel("AB")
    settings["behaviors"]["B"]["max_steps"] = 14
    result = learn(settings, world)
    assert world.resets == [0, 10, 20, 30, 34] and len(world.moves) == 54
    assert [world.moves[exchange] for exchange in (9, 19, 29, 53)] == [[8, 0], [10, 8], [18, 10], [38, 14]]
    assert result.brains["A"].elo > 1200 and result.brains["A"].elo + result.brains["B"].elo == pytest.approx(2400)
    assert saved_in(taped / "B" / "best.zip").weights == 14  # though it has only lost


def test_a_brain_without_self_play_trains_all_the_time():
    settings = contest("AB", team_change=10)
    settings["behaviors"]["B"]["self_play"] = None
    world = Duel("AABB", [0, 1, 0, 1])
    assert teams_learned_from(learn(settings, world).models["B"]) == [1, 0] * 10


@pytest.mark.parametrize("brains", ["AA", "AB"])
def test_one_team_gets_a_warning_and_trains_as_usual(brains):
    world = Duel(brains, [3, 3])
    with pytest.warns(SettingsWarning, match="self_play has had no effect.*in team 3"):
        learn(contest(set(brains), team_change=4), world)
    assert world.resets == [0] and all(first == second for first, second in world.moves)


def test_the_best_model_has_the_highest_rating_and_not_the_highest_return(taped):
    settings = contest(max_steps=80, swap_steps=3, save_steps=20, window=1)  # a snapshot draws with it now and then
    settings["behaviors"]["A"]["self_play"] |= {"play_against_latest_model_ratio": 0.3}
    learn(settings, Duel(), seed=1)
    returns = column(taped / "A", "rollout/ep_rew_mean")
    assert np.argmax(returns) < 3 and saved_in(taped / "A" / "best.zip").weights == 80


def test_a_target_must_be_met_from_every_seat_after_each_team_has_learned():
    settings = contest(team_change=10, more={"target_reward": 0.9, "target_episodes": 2})
    brain = learn(settings, Duel()).brains["A"]
    assert (brain.reached_target, brain.steps) == (True, 24)


def test_the_window_the_ratings_and_the_turn_survive_a_resume(taped):
    def settings(max_steps):
        return contest(max_steps=max_steps, team_change=20, save_steps=12, window=1, swap_steps=2)

    whole, parts = Duel(), Duel()
    rating = learn(settings(60), whole, run_id="whole").brains["A"].elo
    learn(settings(30), parts)
    with pytest.warns(SettingsWarning, match="max_steps"):
        assert learn(settings(60), parts, resume=True).brains["A"].elo == rating
    assert parts.moves == whole.moves and whole.moves[30] == [24, 30]


def test_inference_plays_every_team_with_the_model():
    learn(contest(), Duel())
    learn(contest(), world := Duel(), resume=True, inference=True)
    assert world.moves == [[40, 40]] * 20


def league_of_one():
    league = League(0)
    league.sides["A"] = side = Side(SelfPlaySettings(window=2), Scholar(), lambda number: Scholar())
    return league, side


def test_the_first_version_of_the_file_opens_and_a_bad_one_is_named(tmp_path):
    path, (league, side) = shutil.copy(SAMPLE, tmp_path / "self_play.zip"), league_of_one()
    league.restore(tmp_path)
    assert (league.teams, league.changes, side.learning_team, side.pool.saved_at) == ([1, 0], 1, 1, 24)
    assert [each.weights["learned"].item() for each in side.pool.window] == [12, 24] and side.pool.latest.rating > 1200
    saved = load_archive(path, "self-play")
    other = {"sides": {"A": saved["sides"]["A"] | {"window": [{"learned": torch.zeros(2)}] * 3}}}
    for change, message in ({"version": 2}, "version 2"), (other, "other networks"), ({"teams": []}, "teams"):
        save_archive(path, "self-play", saved | change)
        with pytest.raises(RunError, match=f"self_play.zip.*{message}"):
            league_of_one()[0].restore(tmp_path)


def rows(kind, ids, teams, rewards=0.0, groups=None):
    count = len(ids)
    columns = np.array(ids, np.int64), (np.zeros((count, 2), "f4"),), np.full(count, rewards, "f4")
    extra = {"truncated": np.zeros(count, bool)} if kind is Endings else {}
    return kind(*columns, teams=np.array(teams), groups=groups and np.array(groups), **extra)


def exchange(league, side, decisions, endings=None):
    league.enrol(side, decisions, 0)
    sorted_ = side.sort(BrainRecord(decisions, endings or rows(Endings, [], [])), league.fixtures.clock)
    side.decide(lambda own: Actions(np.zeros((len(own.ids), 1), "f4")))
    league.fixtures.clock += 1
    return sorted_


def test_an_agent_that_leaves_its_group_playing_has_no_result_and_one_that_changes_sides_is_lost():
    league, side = league_of_one()
    exchange(league, side, rows(Decisions, [0, 1, 2, 3], [0, 0, 0, 1], groups=[5, 5, 6, 7]))
    record, games = exchange(league, side, rows(Decisions, [2], [1]), rows(Endings, [0], [0], -1, [5]))
    assert (record.endings.ids.tolist(), record.lost, len(record.decisions.ids), games) == ([0], (2,), 0, [])
    last = rows(Endings, [1, 3], [0, 1], -0.5, [5, 7])._replace(group_rewards=np.array([2, -2], "f4"))
    assert exchange(league, side, rows(Decisions, [2], [1]), last)[1] == [(0, 1.5)]


def test_an_opponent_remembers_until_its_game_ends_or_another_takes_over(monkeypatch):
    (league, side), seen, decide = league_of_one(), [], Scholar.decide
    monkeypatch.setattr(Scholar, "decide", lambda *given: seen.append(given[3][:, 0].tolist()) or decide(*given))
    for endings in (None, None, rows(Endings, [1], [1]), None):
        exchange(league, side, rows(Decisions, [0, 1, 2], [0, 1, 1]), endings)
    drawn = side.ghosts[1].player
    while side.ghosts[1].player is drawn:
        league.swap(side)
    exchange(league, side, rows(Decisions, [1, 2], [1, 1]))
    assert seen == [[0, 0], [1, 1], [0, 2], [1, 3], [0, 0]]
