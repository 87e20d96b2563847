import gc
import itertools
import sys
import weakref

import pytest

from benchmarks.endurance import KINDS, ROUND, footprint, live_and_die, make_model
from tests.envs.troubles import POSIX

pytestmark = [*POSIX, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def assert_flat(before, after):
    assert after.threads <= before.threads and after.files <= before.files
    assert after.megabytes < before.megabytes + 3 and after.mappings < before.mappings + 20
    assert after.objects < before.objects + 300


def test_nothing_grows_over_a_run_ten_times_as_long():
    models = [make_model(kind, stats_window_size=10).learn(448) for kind in KINDS]
    before = footprint()
    for model in models:
        model.learn(9 * 448, reset_num_timesteps=False)
    assert_flat(before, footprint())


def test_nothing_is_left_of_models_environments_and_loggers_that_are_dropped(tmp_path):
    def generations(count, backend):
        for number, kind in zip(range(count), itertools.cycle(KINDS)):
            live_and_die(kind, tmp_path, number % 8 == 1, backend=backend)

    generations(4, "auto")
    before = footprint()
    generations(8, "auto")
    assert_flat(before, footprint())


def test_a_dropped_model_is_freed_with_its_policy_and_environment():
    models = [make_model(kind).learn(ROUND) for kind in ("PPO", "DQN")]
    parts = [weakref.ref(part) for model in models for part in (model, model.policy, model.env, model.logger)]
    del models
    gc.collect()
    assert [part() for part in parts] == [None] * len(parts)
