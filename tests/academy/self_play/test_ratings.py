import numpy as np
import pytest
import torch

from canter.academy.self_play.pool import Pool
from canter.academy.self_play.ratings import Contender, Fixtures
from canter.academy.settings.schema import SelfPlaySettings


def played(player, stints, began, final_reward):
    fixtures = Fixtures()
    for opponents, length in stints:
        fixtures.change(opponents, began)
        fixtures.clock += length
    return fixtures.rate(player, began, final_reward)


@pytest.mark.parametrize(("final_reward", "gain"), [(0.01, 10 / 11), (0, 0.5 - 1 / 11), (-30, -1 / 11)])
def test_a_game_is_scored_by_the_sign_of_its_last_reward(final_reward, gain):
    player, other = Contender(1200), Contender(1600)  # 400 points are odds of ten to one
    assert played(player, [([other], 3)], 0, final_reward)
    assert (player.rating, other.rating) == pytest.approx((1200 + gain, 1600 - gain))


def test_each_opponent_of_a_game_counts_by_its_share():
    player, gone, equal, strong = Contender(1200), Contender(0), Contender(1200), Contender(1600)
    played(player, [([gone], 5), ([equal], 4), ([strong], 1)], 6, 1)
    assert (gone.rating, equal.rating, strong.rating) == pytest.approx((0, 1200 - 3 / 8, 1600 - 10 / 44))
    assert player.rating == pytest.approx(1200 + 3 / 8 + 10 / 44)


def test_games_against_oneself_or_nobody_change_nothing():
    player = Contender(1200)
    assert played(player, [([player], 2)], 0, 1) and not played(player, [([], 2)], 0, 1)
    assert player.rating == 1200


def test_the_window_holds_copies_of_the_last_snapshots_and_is_drawn_from_evenly():
    pool, live = Pool(SelfPlaySettings(save_steps=10, window=3, play_against_latest_model_ratio=0.25)), torch.zeros(1)
    for step in range(45):
        pool.latest.rating = live.fill_(step).item()
        pool.keep_up(step, lambda: {"w": live})
    assert [(each.rating, each.weights["w"].item()) for each in pool.window] == [(20, 20), (30, 30), (40, 40)]
    random = np.random.default_rng(0)
    drawn = [pool.draw(random).rating for _ in range(4000)]
    assert [drawn.count(rating) for rating in (20, 30, 40, 44)] == pytest.approx([1000] * 4, rel=0.1)
