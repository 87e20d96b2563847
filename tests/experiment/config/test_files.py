"""Config files as people write and save them."""

import dataclasses
import re
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from canter.experiment.config import entry_of, write_config
from canter.experiment.errors import RunError
from canter.experiment.provenance import git_state
from canter.experiment.settings import differences, needs_trust, read_settings, write_settings
from canter.experiment.training import build_callbacks, make_model, resolve_settings, revised
from canter.experiment.values import parse_env_kwargs, parse_value
from canter.experiment.yaml_files import read_yaml, write_yaml

TEXT = """\
base: &base
  gamma: 0.98
  n_steps: 64
CartPole-v1:
  <<: *base
  n_timesteps: 100000
  policy: 'MlpPolicy'
  learning_rate: lin_0.001
  normalize: true
  env_kwargs:
    sutton_barto_reward: false
  policy_kwargs: "dict(net_arch=[8, 8],
                       activation_fn=nn.ReLU,
                       optimizer_kwargs=dict(eps=1e-5))"
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 2
"""
SAME = {
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 unmarked": TEXT.encode("utf-16-le"),
    "exponents": TEXT.replace("100000", "1e5").replace("0.98", "98E-2").replace("skip: 2", "skip: 2e0"),
    "underscores": TEXT.replace("100000", "100_000").replace(": 64", ": 064"),
    "tags": TEXT.replace("100000", "!!float 1e5"),
    "quotes": re.sub(r": ([\d.]+|true|false)$", r': "\1"', TEXT, flags=re.M).replace("1e-5", "'1e-5'"),
    "upper case": TEXT.upper(),
    "lower case": TEXT.lower(),
    "hyphens": TEXT.replace("n_steps", "n-steps").replace("learning_rate", "Learning Rate"),
    "full width": TEXT.replace("Mlp", "\uff2d\uff4c\uff50"),
    "no version": TEXT.replace("-v1", ""),
    "sums": TEXT.replace("[8, 8]", "[2**3] * 2"),
    "default": TEXT.replace("CartPole-v1", "default"),
}


@pytest.mark.parametrize("contents", SAME.values(), ids=SAME)
def test_the_same_file_saved_or_typed_otherwise_gives_the_same_run(resolve, contents):
    settings = resolve(contents)
    assert (settings.steps, settings.normalize["gamma"], settings.options["n_steps"]) == (100_000, 0.98, 64)
    assert (settings.options["learning_rate"], settings.options["policy"]) == ("lin_0.001", "MlpPolicy")
    networks = {"net_arch": [8, 8], "activation_fn": "ReLU", "optimizer_kwargs": {"eps": 1e-5}}
    assert settings.options["policy_kwargs"] == networks
    assert repr(settings.env_wrapper) == "[{'FrameSkip': {'skip': 2}}]"
    assert settings.env_kwargs == {"sutton_barto_reward": False}


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("gamma", "gama", 2, "Did you mean gamma?"),
        ("n_timesteps", "total_timesteps", 6, "Did you mean n_timesteps?"),
        ("env_wrapper", "env_wrappers", 15, "Did you mean env_wrapper?"),
        ("activation_fn", "activation", 13, "Did you mean activation_fn?"),
        ("nn.ReLU", "nn.RelLU", 13, "Did you mean ReLU?"),
        ("eps=", "epsilon=", 14, "Did you mean eps?"),
        ("[8, 8]", "dict(pi=[8], qf=[8])", 12, "Did you mean vf?"),
        ("sutton_barto_reward", "sutton_reward", 11, "Did you mean sutton_barto_reward?"),
        ("skip:", "skips:", 17, "Did you mean skip?"),
        ("FrameSkip", "FrameSkipp", 16, "Did you mean FrameSkip?"),
        ("normalize: true", "normalize: {norm_rewards: no}", 9, "Did you mean norm_reward?"),
        ("normalize: true", "monitor_kwargs: dict(info_keyword=())", 9, "Did you mean info_keywords?"),
        ("normalize: true", "callback: {CheckpointCallback: {save_frq: 1}}", 9, "Did you mean save_freq?"),
        ("normalize: true", "callback: CheckpointCallback", 9, "save_freq"),
        ("normalize: true", "callback: rl_zoo3.callbacks.ParallelTrainCallback", 9, "train_freq"),
        ("normalize: true", "vec_env_wrapper: stable_baselines3.common.vec_env.VecNormalize", 9, "key normalize"),
        ("normalize: true", "noise_type: normal", 9, "action noise"),
        ("normalize: true", "frame_stack: 0", 9, "at least 1"),
        ("normalize: true", "model_class: sac", 9, "canter train sac"),
        ("normalize: true", "batch_size: 1", 9, "batch_size"),
        ("CartPole-v1", "CartPole-v0", 4, "Did you mean CartPole-v0?"),
        ("MlpPolicy", "MlpPolcy", 7, "Did you mean MlpPolicy?"),
        ("0.98", "1.98", 2, "from 0 to 1"),
        ("0.98", "0,98", 2, "decimal point"),
        ("lin_0.001", "lin_0,001", 8, "decimal point"),
        ("1e-5", "0,1", 12, "decimal point"),
        ("100000", "100,000", 6, "without separators"),
        ("100000", "100.000", 6, "thousands"),
        ("100000", "1:40", 6, "whole number"),
        ("normalize: true", "normalize: {clip_obs: 2,5}", 9, "2,5 is not one number"),
        ("normalize: true", "normalize: {norm_obs_keys: [1,024]}", 9, "1,024 is not one number"),
        ("normalize: true", "eval_freq: 1000", 9, "Did you mean --eval-every?"),
        ("CartPole-v1:", "---\nCartPole-v1:", 4, "second document"),
        ("skip: 2", "skip: 2.5", 17, "whole number"),
        ("skip: 2", "skip: 0", 16, "at least 1"),
        ("false", "nein", 11, "true or false"),
        ("  policy:", "\tpolicy:", 7, "tab"),
        ("  policy:", "\xa0\xa0policy:", 7, "no-break space"),
        ("'MlpPolicy'", "\u2018MlpPolicy\u2019", 7, "curly quotes"),
        ("normalize: true", "n_timesteps: 5", 9, "twice, here and on line 6"),
        ("normalize: true", "N_Timesteps: 5", 9, "twice"),
        ("net_arch=[8, 8]", "net_arch=[8], net_arch=[4]", 12, "twice"),
        ("        skip", "      skip", 16, "indent"),
        ("  env_wrapper:", "env_wrapper:", 15, "in no entry"),
        ("normalize: true", "normalize:true", 10, "from line 9"),
        ("base: &base", "```yaml\nbase: &base", 1, "code fence"),
        ("[8, 8]", "[8,\xa08]", 12, "no-break space"),
        ("*base", "*bass", 5, "bass"),
        ("[8, 8]", "[open('made', 'w')]", 12, "No code is run"),
        ("lin_0.001", "!!python/object/apply:os.mkdir [made]", 8, "not plain data"),
        ("rl_zoo3.wrappers.FrameSkip", "os.mkdir", 16, "--import os"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(resolve, old, new, line, cause):
    with pytest.raises(RunError, match=rf"c\.yml[,:] line {line}: .*{re.escape(cause)}"):
        resolve(TEXT.replace(old, new))
    assert not Path("made").exists()


def test_a_fault_in_an_option_is_not_laid_to_the_file(resolve):
    with pytest.raises(RunError, match=r"^policy_kwargs has no option"):
        resolve(TEXT, options={"policy_kwargs": {"netarch": [1]}})


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))
MERGES = "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}, *a{n}]}}\n" for n in range(20))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "is empty"),
        ("- 1", "holds only"),
        ("format: 2\nalgorithm: ppo\noptions: {}", "record of a run"),
        ("CartPole-v1:\ngamma: 0.9", "line 1: CartPole-v1 is empty"),
        ("Acrobot-v1: {gamma: 0.9}", "no entry for CartPole-v1"),
        ("CartPole-v1: {}\ncartpole-v1: {}", "line 2: .*twice"),
        ("# f\xfcr\nCartPole-v1: {}".encode("cp1252"), "line 1: .*UTF-8"),
        ("a: &a [*a]", "levels"),
        ("a: &a {<<: *a}", "levels"),
        (BOMB, "aliases"),
        (MERGES, "aliases"),
        ("[" * 100_000, "nested"),
        ("#" * 300_000, "too large"),
    ],
    ids=lambda value: repr(value[-16:]),
)
def test_a_file_that_is_no_config_is_refused_quickly(resolve, contents, cause):
    start = time.process_time()
    with pytest.raises(RunError, match=f"c.yml.*{cause}"):
        resolve(contents)
    assert time.process_time() - start < 2


def test_a_missing_file_gets_the_nearest():
    Path("ppo.yml").touch()
    with pytest.raises(RunError, match=r"Did you mean ppo\.yml"):
        resolve_settings("ppo", "CartPole-v1", 1, {}, config=Path("ppo.yaml"))


@pytest.mark.parametrize("near", ["CartPole-v0", "CartPol-v1"])
def test_the_default_entry_is_not_used_in_silence_beside_a_near_miss(resolve, near):
    with pytest.warns(UserWarning, match=f"line 1: {near} is not CartPole-v1, so the entry default is used"):
        assert resolve(f"{near}: {{gamma: 0.5}}\ndefault: {{gamma: 0.7}}").options["gamma"] == 0.7


def test_as_in_the_zoo_the_entrys_discount_is_that_of_its_normalisation(resolve):
    with pytest.warns(UserWarning, match="takes the place of normalize.gamma"):
        assert resolve("gamma: 0.5\nnormalize: dict(gamma=0.7)").normalize["gamma"] == 0.5
    assert resolve("normalize: dict(gamma=0.7)").normalize["gamma"] == 0.7


def test_options_go_over_the_file_which_takes_the_place_of_the_tuned_settings(resolve):
    settings = resolve(TEXT.upper(), options={"gamma": 0.5, "policy_kwargs": {"net_arch": [4]}})
    assert (settings.options["gamma"], settings.normalize["gamma"]) == (0.5, 0.5)
    assert (settings.options["n_epochs"], settings.n_envs) == (10, 1)
    networks = settings.options["policy_kwargs"]
    assert (networks["net_arch"], networks["activation_fn"]) == ([4], "ReLU")


MODULE = """
import gymnasium as gym
from canter.common.torch_layers import FlattenExtractor
class Shift(gym.RewardWrapper):
    def __init__(self, env, by=0.0):
        super().__init__(env)
        self.by = by
    def reward(self, reward):
        return reward + self.by
class Flat(FlattenExtractor):
    pass
def function(env):
    open("called", "w").close()
"""
USES_MODULE = """
env_wrapper: {mine.parts.Shift: {by: "2.5"}}
policy_kwargs: dict(features_extractor_class=mine.parts.Flat)
"""


@pytest.fixture
def package():
    Path("mine").mkdir()
    Path("mine/__init__.py").touch()
    Path("mine/parts.py").write_text(MODULE)


@pytest.mark.parametrize("leave", [{"imports": ["mine"]}, {"imports": ["mine/parts.py"]}, {"trust": True}])
def test_a_users_class_needs_its_module_to_be_imported_or_trust(resolve, package, leave):
    with pytest.raises(RunError, match=r"line 2: .*Add --import mine\.parts, or --trust"):
        resolve(USES_MODULE)
    assert "mine" not in sys.modules
    settings = resolve(USES_MODULE, **leave)
    assert needs_trust(settings).startswith("imports 'mine")
    del sys.modules["mine"], sys.modules["mine.parts"]
    with pytest.raises(RunError, match="--trust"):
        make_model(settings)
    assert "mine" not in sys.modules
    model = make_model(settings, trust=True)
    model.env.reset()
    assert (model.env.step([0])[1], type(model.policy.features_extractor).__name__) == ([3.5], "Flat")


@pytest.mark.parametrize("key", ["env_wrapper", "vec_env_wrapper", "callback", "policy"])
@pytest.mark.parametrize("name", ["function", "Flat"])
def test_even_with_trust_only_a_class_of_the_right_kind_is_called(resolve, package, key, name):
    with pytest.raises(RunError, match="not a subclass"):
        resolve(f"{key}: mine.parts.{name}", trust=True)
    assert not Path("called").exists()


def test_a_slip_among_arguments_that_are_passed_on_is_named_too(resolve, monkeypatch):
    class Own(CartPoleEnv):
        def __init__(self, size=(1, 2), **more):
            super().__init__(**more)
            self.size = size

    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", Own))
    assert make_model(resolve("env_kwargs:\n  size: 3, 4", env="Own-v0")).env.get_attr("size") == [(3, 4)]
    with pytest.raises(RunError, match=r"line 3: .*'sutton_reward'. Did you mean sutton_barto_reward"):
        resolve("env_kwargs:\n  size: 3, 4\n  sutton_reward: true", env="Own-v0")


@pytest.fixture
def given(resolve, monkeypatch):
    """The arguments that reach an environment whose names differ only in letter case."""

    class Own(CartPoleEnv):
        def __init__(self, m=0.1, M=1.0, noisy=False, table=None, render_mode=None, **more):
            super().__init__()
            self.given = {"m": m, "M": M, "noisy": noisy, "table": table, **more}

    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", Own))

    def arguments(text, *typed):
        write_settings(resolve(text, env="Own-v0", env_kwargs=parse_env_kwargs(typed)), Path("settings.yml"))
        return make_model(read_settings(Path("settings.yml"))).env.get_attr("given")[0]

    return arguments


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        ("env_kwargs: {M: 5}", ["m=2"], {"m": 2, "M": 5}),
        ("Env_Kwargs.M: 5\nenv_kwargs.m: 2\nenv_kwargs.GridSize: 3", [], {"m": 2, "M": 5, "GridSize": 3}),
        ("base: &base {M: 5}\ndefault:\n  env_kwargs: {<<: *base, m: 2}", [], {"m": 2, "M": 5}),
        ("env_kwargs: {table: {A: 1, b-c: 2}}", ["table.a=3", "table.b-c=4"], {"table": {"A": 1, "a": 3, "b-c": 4}}),
        ("env_kwargs: {table: {0.5: 1, false: 2, on: 3}}", [], {"table": {0.5: 1, False: 2, "on": 3}}),
        ("n_envs: 1", ["table={1: 'a', 0.125: 'b'}"], {"table": {1: "a", 0.125: "b"}}),
    ],
)
def test_the_users_own_names_reach_the_environment_as_they_were_typed(given, text, typed, expected):
    assert given(text, *typed) == {"m": 0.1, "M": 1.0, "noisy": False, "table": None} | expected


@pytest.mark.parametrize(
    ("typed", "warning"),
    [
        ("noisy=flase", "the text 'flase', though its default is true or false"),
        ("m=1/60", "the text '1/60', though its default is a number"),
        ("Noisy=true", "Noisy is taken to mean noisy"),
    ],
)
def test_a_doubtful_argument_gets_a_warning(given, typed, warning):
    with pytest.warns(UserWarning, match=warning):
        given("n_envs: 1", typed)


def test_a_wrapper_whose_statistics_would_be_lost_gets_a_warning(resolve):
    with pytest.warns(UserWarning, match="NormalizeObservation are not saved"):
        resolve("env_wrapper: gymnasium.wrappers.NormalizeObservation")


def test_an_id_of_another_package_is_not_only_taken_for_a_slip(resolve):
    with pytest.raises(RunError, match=r"Did you mean HalfCheetah-v\d\? .*--import MODULE"):
        resolve("n_envs: 1", env="HalfCheetahBulletEnv-v0")


def test_the_peers_names_need_no_peer(resolve, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("stable_baselines3", "sb3_contrib"))]:
        monkeypatch.delitem(sys.modules, name)
    text = """
    policy: stable_baselines3.common.policies.ActorCriticPolicy
    env_wrapper: [gymnasium.wrappers.time_limit.TimeLimit: {max_episode_steps: 5}, rl_zoo3.wrappers.TimeFeatureWrapper]
    callback: {stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes: {max_episodes: 3}}
    """
    settings = resolve(text, trust=True)
    model = make_model(settings).learn(1000, build_callbacks(settings))
    assert [episode["l"] for episode in model.ep_info_buffer] == [5, 5, 5]  # the monitor hears of the wrapper's ends
    assert needs_trust(settings) is None
    assert not {"stable_baselines3", "sb3_contrib", "rl_zoo3"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("x = 1", "must define hyperparams"),
        ("x = 1\nhyperparams = {", "line 2: SyntaxError"),
        ("x = 1\n\nraise SystemExit(3)", "line 3: SystemExit"),
        ("hyperparams = {\n 'CartPole-v1': dict(\n  gama=0.9,\n )}", "line 3: .*Did you mean gamma"),
    ],
)
def test_a_fault_in_a_python_config_has_its_line(resolve, contents, cause):
    with pytest.raises(RunError, match=f"c.py.*{cause}"):
        resolve(contents, name="c.py", trust=True)


def test_a_python_config_is_not_run_without_trust(resolve):
    with pytest.raises(RunError, match="--trust"):
        resolve("open('made', 'w')", name="c.PY")
    assert not Path("made").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"normalize": {"gamma": 0.99}}, {"gamma": "lin_0.9"}])
def test_a_written_config_gives_the_same_run_and_revising_is_as_setting(resolve, options):
    settings = resolve(TEXT, options=options)
    write_config("out/best.yml", settings.env, entry_of(settings), "Found by\na search: {}")
    assert differences(settings, resolve(Path("out/best.yml").read_bytes())) == []
    more = {"gamma": 0.5, "policy_kwargs": {"net_arch": [4]}}
    assert revised(settings, more) == resolve(TEXT, options=options | more)


def test_differences_cover_the_environment(resolve):
    other = resolve(TEXT.replace("skip: 2", "skip: 3"), env_kwargs={"sutton_barto_reward": True})
    assert differences(resolve(TEXT), other) == [
        "env_kwargs.sutton_barto_reward was False, and is now True",
        "env_wrapper.FrameSkip.skip was 2, and is now 3",
    ]


def test_a_slip_in_the_settings_file_is_not_passed_over(resolve):
    write_settings(settings := resolve(TEXT), path := Path("settings.yml"))
    text = path.read_text()
    path.write_text(text.replace("env_wrapper", "Env_Wrapper"))
    assert read_settings(path) == settings
    path.write_text(text.replace("\nenv_wrapper", "\nenv_wraper"))
    with pytest.raises(RunError, match=r"line \d+: .*Did you mean env_wrapper"):
        read_settings(path)


def test_a_run_that_would_write_elsewhere_needs_trust(resolve):
    settings = dataclasses.replace(resolve(TEXT), env_wrapper=[{"Monitor": {"FileName": "elsewhere"}}])
    assert "write to 'elsewhere'" in needs_trust(settings)


def test_any_plain_data_comes_back_as_it_was_written():
    texts = ["None", "1e5", "064", "1:30", "no", "2024-01-02", "\u201cx\u201d", "a\xa0b", " a\n\tb \n", "<<", "=", ""]
    data = {"texts": texts, "on": (1, [1e-8, 1e22, None]), "1e5": {1: True, "1": 2.5}, "<<": 1}
    write_yaml(Path("a.yml"), data, "\x1b\u2028a: 1")
    assert read_yaml(Path("a.yml"), from_people=False).data == data


def test_environment_arguments_are_typed_our_way_or_the_zoos():
    typed = ["g=9.8", "shape:(2, 3)", "mode:'a=b'", "url=http://x", "inner:dict(a=-np.inf)", "day:2024-10-12"]
    expected = [9.8, (2, 3), "a=b", "http://x", {"a": float("-inf")}, "2024-10-12"]
    assert list(parse_env_kwargs(typed).values()) == expected
    for wrong in ("g", "g:np.float32(1)"):
        with pytest.raises(RunError, match="--env-kwargs"):
            parse_env_kwargs([wrong])


def test_sums_cannot_grow():
    assert parse_value("[9**9**9, [0] * 10**9]") == ["9**9**9", "[0] * 10**9"]


def test_a_run_records_the_commit_of_the_working_directory(resolve, monkeypatch, tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(name, raising=False)
    assert git_state() == (None, None)
    Path("code.py").touch()
    for arguments in (["init"], ["add", "code.py"], ["commit", "-m", "First"]):
        git(*arguments)
    settings = resolve(TEXT)
    assert (settings.git_commit, settings.git_dirty) == (git("rev-parse", "HEAD"), False)
    Path("code.py").write_text("changed")
    assert git_state() == (settings.git_commit, True)
    monkeypatch.setenv("PATH", "")
    assert git_state() == (None, None)
