import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import yaml
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import ResultsWriter
from torch.utils.tensorboard import SummaryWriter

from canter.experiment import RunError, compare
from canter.log.monitor_files import load_results

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAMPLES = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quick(*inputs, **options):
    return compare(*inputs, resamples=100, **options)


def scores(*inputs, **options):
    return {name: task.scores for name, task in quick(*inputs, **options).tasks.items()}


def monitor(path, returns, env="Hopper-v4", length=10, start=0.0):
    writer = ResultsWriter(path, {"t_start": start, "env_id": env})
    for second, value in enumerate(returns):
        writer.write_row({"r": value, "l": length, "t": second})
    writer.close()


def cleanrl(name, returns):
    """As its scripts log: two environments may end an episode at one step."""
    with SummaryWriter(f"runs/{name}") as writer:
        writer.add_text("hyperparameters", "|param|value|")
        for episode, value in enumerate(returns):
            writer.add_scalar("charts/episodic_return", value, 20 * (episode // 2 + 1))
            writer.add_scalar("losses/value_loss", 7, 20 * (episode // 2 + 1))


def own(folder, *changes):
    shutil.copytree(SAMPLES / "seeds_format_1", folder)
    for file in Path(folder).glob("*/settings.yml"):
        for old, new in changes:
            file.write_text(file.read_text().replace(old, new))


def test_a_runs_score_is_the_mean_of_its_last_episodes_in_all_its_environments():
    monitor("a/first/0.monitor.csv", range(0, 150, 2))
    monitor("a/first/1.monitor.csv", range(1, 150, 2), start=0.5)
    monitor("a/first/eval/monitor.csv", [1e6])
    monitor("a/second/train/monitor.csv", [3] * 150)
    monitor("a/second/eval/monitor.csv", [1e6])
    Path("a/latest").symlink_to("second")
    assert scores("a") == {"Hopper-v4": {"a": [3, 99.5]}}
    assert scores("a", episodes=4, steps=1000) == {"Hopper-v4": {"a": [3, 97.5]}}
    band = quick("a").curves["Hopper-v4"]["a"]
    assert (band.steps[-1], band.value[0], band.value[-1]) == (1500, 1.5, 51.25)
    assert scores("a/first/0.monitor.csv") == {"Hopper-v4": {"first": [74]}}


def test_monitor_files_with_names_of_their_own_are_runs_and_folders_may_name_the_task():
    for seed in (1, 2):
        monitor(f"a/ppo_seed{seed}.monitor.csv", [seed], "ALE/BankHeist-v5")
        monitor(f"b/bank_heist/seed_{seed}/logs/monitor.csv", [10 * seed], "None")
        monitor(f"c/ppo_BankHeistNoFrameskip-v4_{seed}/monitor.csv", [100 * seed], None)
    assert scores("a", "b", "c") == {"BankHeist": {"a": [1, 2], "b": [10, 20], "c": [100, 200]}}


@pytest.mark.parametrize("name", ["{}/{}/monitor.csv", "{}_{}/monitor.csv", "{}_{}.monitor.csv"])
@pytest.mark.parametrize("env", ["Hopper-v4", None])
def test_runs_named_after_unlike_algorithms_are_unlike_methods(name, env):
    for seed in (1, 2):
        monitor("logs/" + name.format("PPO", seed), [seed], env)
        monitor("logs/" + name.format("A2C", seed), [10 * seed], env)
    assert scores("logs") == {env or "task": {"a2c": [10, 20], "ppo": [1, 2]}}
    if env:
        monitor("logs/" + name.format("AWR", 1), [7], env)
        assert scores("logs")[env] == {"a2c": [10, 20], "AWR": [7], "ppo": [1, 2]}


def test_runs_that_may_be_wrongly_pooled_are_named():
    for seed in (1, 2):
        monitor(f"a/lr_high/run{seed}/monitor.csv", [1])
        monitor(f"a/lr_low/run{seed}/monitor.csv", [2])
        monitor(f"b/{seed}.monitor.csv", [1, 2], start=100.0 * seed)
        monitor(f"c/{seed}.monitor.csv", [1, 2], start=0.1 * seed)
    assert "a/lr_high/run1 and a/lr_low/run1 are taken for seeds of one method" in " ".join(quick("a").notes)
    assert "b/2.monitor.csv began after b/1.monitor.csv had ended" in " ".join(quick("b").notes)
    assert not any("taken for" in note or "began after" in note for note in quick("a/lr_low", "c").notes)


def test_the_zoos_tree_is_parted_by_algorithm_and_has_evaluations():
    for algo, env, seed in [
        (algo, env, seed) for algo in ("ppo", "a2c") for env in ("A-v0", "B-v1") for seed in (1, 2)
    ]:
        folder = Path(f"logs/{algo}/{env}_{seed}")
        monitor(f"{folder}/0.monitor.csv", [seed + (algo == "ppo") * 10], env)
        (folder / env).mkdir()
        (folder / env / "args.yml").write_text(yaml.dump(OrderedDict(algo=algo, env=env, seed=seed)))
        np.savez(folder / "evaluations", timesteps=[5, 10], results=[[0, 0], [seed, seed + 1]], ep_lengths=[[1, 1]] * 2)
    assert (
        scores("logs")
        == scores("logs/ppo", "logs/a2c")
        == {env: {"a2c": [1, 2], "ppo": [11, 12]} for env in ("A-v0", "B-v1")}
    )
    assert scores("logs/ppo", key="eval/mean_reward")["A-v0"] == {"ppo": [1.5, 2.5]}


def test_cleanrls_runs_meet_monitors_that_count_frames():
    for seed in (1, 2):
        cleanrl(f"PongNoFrameskip-v4__ppo_atari__{seed}__1700000000", [-21] * 20 + [seed] * 99 + [seed + 100])
        cleanrl(f"ALE/Pong-v5__dqn_atari__{seed}__1700000000", [0] * 120)
        monitor(f"sb3/{seed}/monitor.csv", [5] * 120, "PongNoFrameskip-v4", length=40)
    result = quick("runs", "sb3")
    assert result.tasks["Pong"].scores == {"dqn_atari": [0, 0], "ppo_atari": [2, 3], "sb3": [5, 5]}
    assert [band.steps[-1] for band in result.curves["Pong"].values()] == [1200] * 3
    assert scores("ppo=runs/*ppo_atari*", key="losses/value_loss") == {"Pong": {"ppo": [7, 7]}}
    cleanrl("PongNoFrameskip-v4__ppo_atari__2__1700009999", [0])
    with pytest.raises(RunError, match="are both seed 2"):
        quick("runs/*ppo_atari*")


def test_a_damaged_return_in_a_tensorboard_log_is_an_error():
    cleanrl("A-v0__ppo__1__1", [1.5, 2.5])
    (file,) = Path("runs").glob("*/*")
    file.write_bytes(file.read_bytes().replace(np.float32(2.5).tobytes(), np.float32(9).tobytes()))
    with pytest.raises(RunError, match="damaged"):
        quick("runs")


def test_two_logs_of_one_run_count_once():
    for seed in (1, 2):
        logger = configure(f"a/Hopper-v4/tb/PPO_{seed}", ["tensorboard"])
        for step in (10, 20):
            logger.record("rollout/ep_rew_mean", step + seed)
            logger.dump(step)
        logger.close()
    assert scores("a") == {"Hopper-v4": {"a": [21, 22]}}
    for seed in (1, 2):
        monitor(f"a/Hopper-v4/monitor/{seed}/monitor.csv", [seed])
    assert scores("a") == {"Hopper-v4": {"a": [1, 2]}}


def test_runs_that_are_short_empty_or_not_numbers_are_named():
    for name, returns in {"long": [1] * 20, "short": [2] * 10, "empty": []}.items():
        monitor(f"a/{name}/monitor.csv", returns)
    notes = " ".join(quick("a").notes)
    assert "a/short ends at step 100, and a/long at 200" in notes and "a/empty is left out" in notes
    assert scores("a", steps=200) == {"Hopper-v4": {"a": [1]}}
    monitor("a/broken/monitor.csv", [1, float("nan")])
    with pytest.raises(RunError, match="a/broken: the score is nan"):
        quick("a")


def test_our_own_runs_list_the_settings_that_differ():
    own("runs/a")
    own("runs/b", ("gamma: 0.99", "gamma: 0.9"), ("    - 4", "    - 8"), ("verbose: 0", "verbose: 1"))
    result = quick("runs/a", "runs/b")
    assert result.settings == [
        ("gamma", {"a": "0.99", "b": "0.9"}, ["CartPole-v1"]),
        ("policy_kwargs.net_arch", {"a": "[4]", "b": "[8]"}, ["CartPole-v1"]),
    ]
    assert 22.571428571428573 in result.tasks["CartPole-v1"].scores["a"] and result.methods["a"].runs == 3
    assert quick("runs").to_json() == result.to_json()
    assert scores("runs/a/seed_0", key="eval/mean_reward") == {"CartPole-v1": {"seed_0": [62.5]}}
    with pytest.raises(RunError, match=r"differ in gamma \(0.99 and 0.9\), so they are not seeds of one method"):
        quick("x=runs/a/seed_0", "x=runs/b/seed_1000")


def test_the_arguments_of_what_is_switched_off_are_no_further_difference():
    own("a")
    own("b", ("normalize: false", "normalize: {clip_obs: 5.0}"))
    own("c", ("normalize: false", "normalize: {clip_obs: 9.0}"))
    assert [each.setting for each in quick("a", "b").settings] == ["normalize"]
    assert [each.setting for each in quick("a", "b", "c").settings] == ["normalize", "normalize.clip_obs"]


def test_our_own_runs_count_only_when_finished_unless_none_is():
    own("a")
    Path("a/seed_0/finished").unlink()
    shutil.rmtree("a/seed_1000")
    result = quick("a")
    assert result.methods["a"].runs == 1
    assert "are left out: a/seed_0" in result.notes[0] and "no run for these of its seeds: 1000" in result.notes[1]
    sample = SAMPLES / "run_format_1"
    returns = load_results(sample / "logs")["r"]
    assert quick(sample).methods["run_format_1"].mean.value == pytest.approx(returns[-100:].mean())
    assert quick(sample, episodes=5).methods["run_format_1"].mean.value == pytest.approx(returns[-5:].mean())


def test_a_folder_without_runs_says_what_it_has():
    Path("a").mkdir()
    Path("a/scores.csv").write_text("task,score\nPong,1")
    with pytest.raises(RunError, match=r"a has no runs.* a/scores\.csv"):
        quick("a")
