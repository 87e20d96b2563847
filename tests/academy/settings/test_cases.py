"""Files as people really keep them, in `cases/`."""

from pathlib import Path

import pytest

from canter.academy.curriculum import Curriculum
from canter.academy.samplers import Constant, Gaussian, Uniform
from canter.academy.settings.schema import (
    CompletionCriteria,
    CuriositySettings,
    Lesson,
    MemorySettings,
    NetworkSettings,
    PPOSettings,
    SignalSettings,
)
from canter.experiment.errors import RunError

CASES = Path(__file__).parent / "cases"


def test_the_files_have_kept_their_bytes():
    contents = (CASES / "behaviors_bom_crlf.yaml").read_bytes()
    assert contents.startswith(b"\xef\xbb\xbf") and contents.count(b"\r\n") == contents.count(b"\n")
    assert b"\t" in (CASES / "curricula/ramp/RampLearning.json").read_bytes()


def test_the_flat_file(load):
    settings = load(CASES / "old_flat.yaml", train=True)
    ramp, cellar, other = (settings.behavior(name) for name in ("RampLearning", "CellarLearning", "Unlisted"))
    assert (ramp.trainer_type, ramp.max_steps, ramp.step_unit) == ("ppo", 200_000, "exchanges")
    assert ramp.hyperparameters == PPOSettings(batch_size=128, buffer_size=4096, beta=4e-3)
    assert ramp.reward_signals == {"extrinsic": SignalSettings(gamma=0.995)}
    assert ramp.network_settings == NetworkSettings(normalize=True, hidden_units=96, memory=None)
    assert settings.behavior("RampLearningCopy") == ramp
    assert (other.max_steps, other.hyperparameters.batch_size) == (50_000, 512)
    assert (cellar.max_steps, cellar.network_settings.memory) == (50_000, MemorySettings(16, 64))
    assert cellar.reward_signals == {
        "extrinsic": SignalSettings(gamma=0.99),
        "curiosity": CuriositySettings(strength=0.02, network_settings=NetworkSettings(hidden_units=32)),
    }
    assert list(ramp.reward_signals) == ["extrinsic"]
    repeated, unused = load.said
    assert "line 30: batch_size is given on line 29 too" in repeated
    assert "line 31: 'graph_scope'" in unused


def test_the_curriculum_folder(load):
    curriculum = Curriculum(load(CASES / "old_flat.yaml", curriculum=CASES / "curricula" / "ramp"))
    seen = []
    for mean in (0.6, 0.6, 0.85, 0.85):
        curriculum.add_returns("RampLearning", [mean, mean])
        curriculum.advance({"RampLearning": 0.1})
        values = tuple(curriculum.parameters[name].value for name in ("ramp_angle", "crate_mass"))
        seen.append((*curriculum.state()["lessons"]["brain RampLearning"].values(), values))
    assert seen == [
        (0, pytest.approx(0.45), (5, 1)),
        (1, pytest.approx(0.5625), (12.5, 1)),
        (1, pytest.approx(0.778125), (12.5, 1)),
        (2, pytest.approx(0.83203125), (20, 3)),
    ]


def test_todays_file_with_a_bom_and_crlf(load):
    settings = load(CASES / "behaviors_bom_crlf.yaml")
    lift = settings.behavior("Fork Lift?team=0")
    schedules = dict.fromkeys(["learning_rate_schedule", "beta_schedule", "epsilon_schedule"], "constant")
    assert lift.hyperparameters == PPOSettings(batch_size=256, buffer_size=4096, learning_rate=1e-4, **schedules)
    assert (lift.trainer_type, lift.max_steps, lift.self_play) == ("ppo", 1_500_000, None)
    assert lift.network_settings == NetworkSettings(normalize=True, memory=MemorySettings(32, 128))
    assert lift.reward_signals == {
        "extrinsic": SignalSettings(0.99, 1),
        "curiosity": CuriositySettings(0.99, 0.02, NetworkSettings(hidden_units=64)),
    }
    assert settings.behavior("Unlisted").hyperparameters == PPOSettings(256, learning_rate=1e-4, **schedules)
    assert settings.environment_parameters == {
        "gravity": (Lesson("gravity", Constant(-9.81)),),
        "friction": (Lesson("friction", Uniform(0.2, 0.9)),),
        "ramp_angle": (
            Lesson("Flat", Constant(0), CompletionCriteria("Fork Lift", "progress", 0.25, 10)),
            Lesson("Steep", Gaussian(20, 2)),
        ),
    }
    assert load.said == []


def test_the_misplaced_key(load):
    with pytest.raises(RunError, match=r"key.yaml, line 7: 'use_recurrent'.*old format.*network_settings\.memory"):
        load(CASES / "behaviors_misplaced_key.yaml")
