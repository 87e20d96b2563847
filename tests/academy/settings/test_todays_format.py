"""The values expected here are those that `mlagents` 1.1.0 resolves to, wherever it takes the file."""

import re

import pytest

from canter.academy.samplers import Constant, MultiRangeUniform
from canter.academy.settings import BehaviorSettings, SettingsWarning, load_settings
from canter.academy.settings.schema import (
    BehavioralCloningSettings,
    GAILSettings,
    NetworkSettings,
    RNDSettings,
    SACSettings,
    SelfPlaySettings,
)
from canter.experiment.errors import RunError


def ball(line):
    """With `line` as its fourth."""
    return f"behaviors:\n  Ball:\n    trainer_type: ppo\n    {line}\n"


def parameter(text):
    return ball("") + f"environment_parameters:\n  mass: {text}\n"


def lesson(criteria):
    return parameter(f"{{curriculum: [{{value: 1, completion_criteria: {{{criteria}}}}}, {{value: 2}}]}}")


def test_an_unlisted_behavior_needs_defaults_or_no_file(load):
    assert load(None).behavior("Any") == BehaviorSettings()
    with pytest.raises(RunError, match=r"'ball': it lists Ball\. Rename Ball"):
        load(ball("")).behavior("ball")
    settings = load(ball("") + "default_settings: {max_steps: 1e6}")
    assert settings.behavior("ball").max_steps == 1_000_000
    with pytest.warns(SettingsWarning, match=r"Ball are unused.*ball has the default settings: is Ball meant"):
        settings.check_brains(["ball?team=0"])


def test_every_block_resolves_with_its_own_defaults(load):
    behavior = load("""
        behaviors:
          007:
            trainer_type: poca
            keep_checkpoints: 4
            even_checkpoints: true
            reward_signals:
              extrinsic:
              rnd: {encoding_size: 16}
              gail: {demo_path: a.demo, use_vail: yes}
            behavioral_cloning: {demo_path: b.demo}
            self_play: {save_steps: 30}
    """).behavior("007")
    assert behavior.checkpoint_interval == 125_000
    assert behavior.reward_signals["rnd"] == RNDSettings(0.99, 1, NetworkSettings(hidden_units=16), 1e-4)
    assert behavior.reward_signals["gail"] == GAILSettings(demo_path="a.demo", use_vail=True)
    assert behavior.behavioral_cloning == BehavioralCloningSettings("b.demo", 1, 0, 0)
    assert behavior.self_play == SelfPlaySettings(30, 150, 2000, 10, 0.5, 1200)
    assert behavior.trainer_type == "poca"
    assert load.said == []


def test_defaults_are_filled_in_before_they_are_merged(load):
    settings = load("""
        default_settings:
          trainer_type: ppo
          hyperparameters: {learning_rate: 0.01, beta: 0.1}
          network_settings: {memory: {memory_size: 8}}
          self_play: {save_steps: 10}
        behaviors:
          A:
            hyperparameters: {learning_rate_schedule: constant}
            network_settings: {memory: }
            self_play: {save_steps: 1000}
          B:
            trainer_type: sac
            hyperparameters: {steps_per_update: 4}
            network_settings:
            self_play:
    """)
    a, b = settings.behaviors.values()
    assert (a.hyperparameters.beta_schedule, a.self_play.team_change, a.network_settings.memory) == ("linear", 50, None)
    assert b.hyperparameters == SACSettings(learning_rate=0.01, steps_per_update=4, reward_signal_steps_per_update=4)
    assert (b.network_settings.memory.memory_size, b.self_play) == (8, None)


@pytest.mark.parametrize("spelled", ["5e6", "5.0e6", "5.0e+6", "5_000_000", "'5000000'", '"5e6"', "5000000.0", "5E6"])
def test_a_count_in_any_spelling(load, spelled):
    steps = load(ball(f"summary_freq: {spelled}")).behavior("Ball").summary_freq
    assert (steps, type(steps)) == (5_000_000, int)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_encodings_line_ends_and_letter_case(load, encoding):
    text = "Behaviors:\r\n  Zoë:\r\n    Trainer_Type: SAC\r\n    max-steps: 77777\r\n"
    assert load(text.encode(encoding)) == load("behaviors: {Zoë: {trainer_type: sac, max_steps: 77777}}")


def test_anchors_and_merges(load):
    settings = load("""
        shared: &shared {time_horizon: 8, max_steps: 20000}
        behaviors:
          A: &a {<<: *shared, time_horizon: 9}
          B: *a
    """)
    assert (settings.behavior("B").time_horizon, settings.behavior("B").max_steps, load.said) == (9, 20_000, [])


def test_samplers(load):
    text = "{sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2], [4, 1e1]], seed: 3}}"
    assert load(parameter(text)).environment_parameters["mass"][0].value == MultiRangeUniform(((1, 2), (4, 10)), 3)
    assert load(parameter("3e-4")).environment_parameters["mass"][0].value == Constant(0.0003)


def test_what_ml_agents_records_of_a_run_is_read_without_a_word(load):
    signals = {"extrinsic": {"gamma": 0.9, "network_settings": {"hidden_units": 128, "memory": None}}}
    settings = load(
        {
            "default_settings": None,
            "behaviors": {"A": {"reward_signals": signals | {"curiosity": {"encoding_size": None}}, "init_path": None}},
            "env_settings": {"env_path": None, "env_args": None},
            "environment_parameters": None,
            "checkpoint_settings": {"run_id": 12, "load_model": False, "train_model": False},
        }
    )
    assert (settings.checkpoint_settings.run_id, load.said) == ("12", [])


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (ball("max_step: 9"), 4, "Did you mean max_steps?"),
        (ball("batch_size: 9"), 4, "belongs under hyperparameters."),
        (ball("hidden_units: 9"), 4, "belongs under network_settings"),
        (ball("environment_parameters: {}"), 4, "top of the file"),
        (ball("hyperparameters: {tau: 0.1}"), 4, "for sac"),
        (ball("hyperparameters: {lambda: 0.1}"), 4, "Did you mean lambd?"),
        (ball("hyperparameters: {lambd: 1.5}"), 4, "from 0 to 1"),
        (ball("hyperparameters: {beta: .nan}"), 4, "beta must be a number of at least 0"),
        (ball("hyperparameters: {beta: .inf}"), 4, "finite"),
        (ball("hyperparameters: {beta: -1}"), 4, "at least 0"),
        (ball("hyperparameters: {beta: true}"), 4, "not True"),
        (ball("hyperparameters:\n      beta: 0,005"), 5, "decimal point"),
        (ball("hyperparameters:\n      beta:0.1"), 4, "space after each colon"),
        (ball("hyperparameters:\n      - beta: 0.1"), 4, "dashes"),
        (ball("hyperparameters: {batch_size: 64, buffer_size: 32}"), 4, "above its buffer_size"),
        (ball("hyperparameters: {beta_schedule: cosine}"), 4, "linear"),
        (ball("max_steps: 1,000,000"), 4, "without separators"),
        (ball("max_steps: 500.000"), 4, "may part thousands"),
        (ball("max_steps: 0.5"), 4, "whole number"),
        (ball("max_steps: yes"), 4, "whole number"),
        (ball("max_steps: [1]"), 4, "one value"),
        (ball("max_steps:"), 4, "has no value"),
        (ball("max_steps: 9\t"), 4, "tab"),
        (ball("max_steps: 9\n    Max-Steps: 8"), 5, "one setting"),
        (ball("threaded: 2"), 4, "true or false"),
        (ball("init_path: 1.10"), 4, "quotes"),
        (ball("init_path: !!python/object/apply:os.getcwd []"), 4, "not plain data"),
        (ball("network_settings: {memory: {memory_size: 7}}"), 4, "even"),
        (ball("network_settings: {memory: {sequence_length: 2000}}"), 4, "above its batch_size"),
        (ball("reward_signals: {curiousity: {}}"), 4, "Did you mean curiosity?"),
        (ball("reward_signals: {extrinsic: {gama: 1}}"), 4, "Did you mean gamma?"),
        (ball("reward_signals: {gail: {}}"), 4, "gail needs demo_path"),
        (ball("reward_signals: {}"), 4, "nothing to learn from"),
        (ball("even_checkpoints: true\n    keep_checkpoints: 0"), 4, "at least 1"),
        ("behaviors:\n  Ball:\n    hyperparameters: {}", 3, "needs a trainer_type"),
        ("behaviors:\n  Ball:\n    trainer_type: poca\n    hyperparameters: {shared_critic: true}", 4, "for ppo"),
        ("behaviors:\n  Ball:\n  trainer_type: ppo", 3, "Indent it"),
        ("behaviors:\n  Ball?team=1:", 2, "Name the section Ball"),
        ("behaviours:\n  Ball:\n    trainer_type: ppo", 1, "Did you mean behaviors?"),
        ("Ball:\n  trainer_type: ppo", 1, "belongs under `behaviors:`"),
        (ball("") + "unused: &never {a: 1}", 5, "not a setting"),
        (ball("") + "env_settings: {env: a}", 5, "Did you mean env_path?"),
        (ball("") + "env_settings: {env_args: --fast}", 5, "must be a list"),
        (ball("") + "checkpoint_settings: {run_id: ../other}", 5, "inside the results folder"),
        (parameter("heavy"), 6, "finite number"),
        (parameter("{sampler_type: uniform}"), 6, "both sampler_type and sampler_parameters"),
        (parameter("{sampler_type: uniform, min_value: 1}"), 6, "belongs under sampler_parameters"),
        (parameter("{sampler_type: normal, sampler_parameters: {}}"), 6, "gaussian"),
        (parameter("{sampler_type: uniform, sampler_parameters: {\n    min_value: 2}}"), 7, "above max_value"),
        (parameter("{sampler_type: gaussian, sampler_parameters: {st_dev: -1}}"), 6, "at least 0"),
        (parameter("{sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1]]}}"), 6, "lowest, highest"),
        (parameter("{curriculum: []}"), 6, "no lessons"),
        (
            parameter("\n    curriculum:\n    - value: 1\n    - value: 2"),
            8,
            "lesson 0 of mass needs completion_criteria",
        ),
        (lesson("threshold: 1"), 6, "needs behavior"),
        (lesson("behavior: Bal"), 6, "Did you mean Ball?"),
        (lesson("behavior: Ball, measure: progress, threshold: 25"), 6, "from 0 to 1"),
    ],
)
def test_a_fault_is_refused_with_its_line_and_cause(load, text, line, cause):
    with pytest.raises(RunError, match=rf"c\.yaml[,:] line {line}: .*{re.escape(cause)}"):
        load(text)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (ball("network_settings: {hiden_units: 9}"), 4, "has no effect. Did you mean hidden_units?"),
        (ball("network_settings: {memory_size: 8}"), 4, "belongs under network_settings.memory"),
        (ball("network_settings: {num_layers: 0}"), 4, "one layer"),
        (ball("self_play: {play_against_current_self_ratio: 1}"), 4, "play_against_latest_model_ratio"),
        (ball("framework: tensorflow"), 4, "no effect"),
        (ball("threaded: true\n    threaded: false"), 5, "on line 4 too"),
        (ball("even_checkpoints: true\n    checkpoint_interval: 5"), 5, "100000"),
        (ball("max_steps: 100"), 4, "before its first update"),
        (ball("target_episodes: 5"), 4, "no target_reward"),
        (ball("reward_signals: {curiosity: {}}"), 4, "does not list extrinsic"),
        (ball("reward_signals: {extrinsic: {network_settings: {num_layers: 5}}}"), 4, "has no network"),
        (ball("reward_signals: {extrinsic: {}, rnd: {encoding_size: 8, network_settings: {}}}"), 4, "which is 128"),
        ("behaviors:\n  A: {trainer_type: sac, hyperparameters: {reward_signal_steps_per_update: 9}}", 2, "nothing to"),
        ("behaviors:\n  default: {}", 2, "default_settings at the top"),
        ("behaviors: {A: {}, B: {}}\ndefault_settings:\n  network_settings: {colour: red}", 3, "'colour'"),
        (lesson("behavior: Ball, treshold: 1"), 6, "Did you mean threshold?"),
        (lesson("behavior: Ball, measure: progress, signal_smoothing: true"), 6, "never smoothed"),
        (parameter("{curriculum: [{value: 1, completion_criteria: {behavior: Ball}}]}"), 6, "never ends"),
    ],
)
def test_what_has_no_effect_gets_one_warning(load, text, line, cause):
    load(text)
    (message,) = load.said
    assert message.startswith(f"c.yaml, line {line}: ") and cause in message


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "is empty"),
        ("- 1", "key: value"),
        ("#" * 300_000, "too large"),
        ("a: " + "[" * 5000, "nested"),
        ("behaviors:\n" + "".join(f"  B{n}:\n" for n in range(129)), "over 128 behaviors"),
        (BOMB, "aliases expanded"),
        ("a: &a {b: *a}", "aliases expanded"),
        (b"behaviors:\n  Zo\xeb:", "line 2: .*not UTF-8"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_is_no_config(load, text, cause):
    with pytest.raises(RunError, match=rf"c\.yaml.*{cause}"):
        load(text)


def test_a_fault_in_a_dict_is_named_by_its_keys():
    with pytest.raises(RunError, match=r"^behaviors\.A\.max_steps: max_steps must be"):
        load_settings({"behaviors": {"A": {"max_steps": -1}}})
