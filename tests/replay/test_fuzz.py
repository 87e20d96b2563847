"""Random models and edits. `benchmarks/fuzz_replay.py` is the long form."""

import pytest
from hypothesis import Phase, given, settings

from canter.replay.lower.builder import RULES
from canter.replay.lower.expr import load
from canter.replay.safety import guards
from tests.replay.lockstep import assert_history_changes_no_bit, assert_replay_matches_eager
from tests.replay.scenarios import scenarios

SMALL = {
    "algorithm": "DQN",
    "policy": "MlpPolicy",
    "env": (("Box", "float32", 3), ("Discrete", 2)),
    "n_envs": 1,
    "normalize": False,
    "network": {"net_arch": [5], "activation_fn": "Tanh", "optimizer_class": "Adam"},
    "options": {"batch_size": 8, "buffer_size": 99, "learning_starts": 3, "train_freq": 4},
    "seed": 0,
    "edits": [[("replace_data", "step", 0)]],
}


@settings(max_examples=max(settings.default.max_examples // 6, 1), phases=[Phase.generate])
@given(scenarios())
def test_replay_matches_eager(scenario):
    assert_replay_matches_eager(scenario)


def test_new_programs_and_loaded_optimizer_state_change_no_bit():
    assert_history_changes_no_bit(SMALL)


def stale_address(patch):
    patch.setattr(guards._Memory, "holds", lambda watch: True)


def slope_off_by_a_thousandth(patch):
    patch.setitem(RULES, "tanh_backward", lambda b, out, g, y: b.store(out, load(g) * (1.001 - load(y) * load(y))))


@pytest.mark.parametrize("plant", [stale_address, slope_off_by_a_thousandth])
def test_a_planted_fault_is_found(monkeypatch, tmp_path, plant):
    assert not assert_replay_matches_eager(SMALL).excused
    if plant is not stale_address:
        monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="replay differs from eager"):
        assert_replay_matches_eager(SMALL)
