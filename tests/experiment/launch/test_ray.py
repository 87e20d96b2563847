"""Each pool takes seconds to start its workers, so these tests are few and long."""

import contextlib
import csv
import dataclasses
import importlib
import os
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import gymnasium as gym
import pytest

from canter import PPO
from canter.experiment import EnvFactoryRegistered, ExperimentConfig, PPOExperimentBuilder, SamplingConfig
from canter.experiment.errors import RunError
from canter.experiment.launch import RayLauncher, ray_launcher
from canter.experiment.launch.ray_session import ray_session
from canter.training.callbacks import BaseCallback
from canter.training.resume.folder import newest_checkpoint, read_head
from tests.experiment.launch.cluster import Cluster, assert_only_loopback, own_token, processes_under
from tests.experiment.launch.jobs import Call, contents, fingerprint, run, wait_for, wait_for_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters are for Linux")


@pytest.fixture(scope="module")
def ray():
    with own_token():
        yield pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster(ray):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack)
        cluster.add_node("second")
        yield cluster


def test_a_private_instance_joins_nothing_keeps_to_loopback_and_is_shut_down(ray, monkeypatch):
    def look_around(job, question):
        started.extend(each for each in processes_under(os.getpid()) if each.pid not in before)
        assert_only_loopback(started)
        return Path(ray._private.worker._global_node.get_session_dir_path())

    started, before = [], {each.pid for each in processes_under(os.getpid())}
    handler = signal.getsignal(signal.SIGTERM)
    with socket.create_server(("127.0.0.1", 0)) as stray:
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{stray.getsockname()[1]}")
        [outcome] = run(RayLauncher(workers=1), lambda _, link: link.ask(None), answer=look_around)
        stray.setblocking(False)
        with pytest.raises(BlockingIOError):
            stray.accept()
    assert outcome.error is None, outcome.traceback
    assert not ray.is_initialized() and not outcome.result.exists() and signal.getsignal(signal.SIGTERM) == handler
    wait_for_end([each.pid for each in started if not has_word(each, "resource_tracker")])


def has_word(process, word):
    with contextlib.suppress(Exception):
        return word in " ".join(process.cmdline())


def test_an_address_with_no_cluster_is_an_error_at_once(ray):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match=r"No Ray cluster answers at 127\.0\.0\.1"):
            run(RayLauncher(f"127.0.0.1:{silent.getsockname()[1]}"), print)


def test_a_cluster_with_no_room_says_so_and_the_users_session_stays(ray, cluster, monkeypatch):
    monkeypatch.setattr(ray_launcher, "QUIET_SECONDS", 0.1)
    with ray_session(cluster.address, 0):
        with pytest.warns(
            RuntimeWarning, match="lack of room: a job needs 2 CPUs on one node, and 2 of the cluster's 2"
        ):
            outcomes = run(RayLauncher(threads=2, patience=0.5), print, print)
        assert [each.error.endswith("It waited for 0.5 seconds.") for each in outcomes] == [True, True]
        with pytest.raises(RunError, match="already connected"):
            run(RayLauncher("127.0.0.1:1"), print)
        assert ray.is_initialized()


@pytest.fixture
def own_package(tmp_path, monkeypatch):
    """Imported here, and out of the nodes' reach."""
    (package := tmp_path / "code" / "own_worlds").mkdir(parents=True)
    (package / "gravity.txt").write_text("3.5")
    (package / "__init__.py").write_text("import gymnasium\ngymnasium.register('Moon-v0', 'own_worlds.moon:Moon')")
    (package / "moon.py").write_text(
        "import pathlib\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Moon(CartPoleEnv):\n    pull = float(pathlib.Path(__file__).with_name('gravity.txt').read_text())"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(package.parent)
        importlib.import_module("own_worlds")
    read = ray_launcher.read_source
    monkeypatch.setattr(ray_launcher, "read_source", lambda *paths: read(*paths)._replace(root=str(tmp_path / "none")))
    yield
    del sys.modules["own_worlds"], gym.registry["Moon-v0"]


def edit_files(folder, link):
    (folder / "out").write_bytes((folder / "deep" / "in").read_bytes()[::-1])
    link.saved()
    seen = link.ask("look")
    (folder / "deep" / "in").unlink(), (folder / "last").touch()
    return folder, seen


def fail_after_writing(folder, link):
    (folder / "error.txt").write_text("why")
    (folder / "absent").read_text()


def count_and_be_killed(folder, link):
    with (folder / "starts").open("a") as file:
        file.write("x")
    link.saved()
    os.kill(os.getpid(), signal.SIGTERM), time.sleep(10)


def train_until_stopped(folder, link):
    class Interrupts(BaseCallback):
        def _on_step(self):
            return self.num_timesteps != 20 or link.ask("interrupt")

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=16, seed=0, backend="eager")
    model.learn(10**9, Interrupts(), checkpoint_dir=folder / "checkpoints")


def test_files_code_failures_and_ctrl_c_cross_to_a_node_and_back(ray, cluster, own_package, tmp_path):
    def answer(job, question):
        if question == "interrupt":
            signal.raise_signal(signal.SIGINT)
            return True
        assert_only_loopback(cluster.processes("head", "second"))
        return sorted(contents(job.folder)), is_locked(job.folder)

    def outcome_of(function, folder=None):
        pool.submit(Call(function, folder=folder and tmp_path / folder))
        return pool.next_outcome()

    (tmp_path / "a" / "deep").mkdir(parents=True)
    (tmp_path / "a" / "deep" / "in").write_bytes(data := os.urandom(20_000_000))
    launcher = RayLauncher(cluster.address, workers=1, restarts=2)
    with pytest.raises(KeyboardInterrupt), launcher.open(answer, show_progress=False) as pool:
        outcome = outcome_of(edit_files, "a")
        assert outcome.error is None, outcome.traceback
        scratch, seen = outcome.result
        assert scratch.is_relative_to(cluster.root) and scratch.name == "a" and not scratch.exists()
        assert seen == (["deep/in", "out"], True) and not is_locked(tmp_path / "a")
        assert contents(tmp_path / "a") == {"out": data[::-1], "last": b""}

        assert outcome_of(fail_after_writing, "b").error.endswith(f"{tmp_path / 'b' / 'absent'}.")
        assert contents(tmp_path / "b") == {"error.txt": b"why"}
        assert outcome_of(count_and_be_killed, "c").error == "SIGTERM stopped it. It had been started again 2 times."
        assert contents(tmp_path / "c") == {"starts": b"xxx"}
        (tmp_path / "b" / "link").symlink_to(tmp_path / "a")
        assert "link is a link" in outcome_of(print, "b").error

        assert outcome_of(lambda *_: gym.make("Moon-v0").unwrapped.pull).result == 3.5
        assert "no_such_module is missing on the node" in outcome_of(lambda *_: __import__("no_such_module")).error
        outcome_of(train_until_stopped, "d")
    assert read_head(newest_checkpoint(tmp_path / "d" / "checkpoints")).head["step"] >= 32
    assert not ray.is_initialized() and not is_locked(tmp_path / "d")
    wait_for(lambda: not list(Path(cluster.root).glob("*/canter-scratch-*")), 10)


def is_locked(folder):
    try:
        with filelock.FileLock(folder / "checkpoints" / "lock", timeout=0):
            return False
    except filelock.Timeout:
        return True


class Witness:
    """Notes which node makes each collection. When it is told to, it holds up the second node in mid-run."""

    def __init__(self, notes):
        self.notes = str(notes)

    def __call__(self, epoch, env_step, context):
        notes, node = Path(self.notes), os.getenv("TEST_NODE")
        if node is None:
            return
        with (notes / node).open("a") as file:
            file.write(f"{context.policy.seed} {env_step}\n")
        wait_for(lambda: (notes / "head").exists() and (notes / "second").exists(), 120)  # so that both get work
        if node == "second" and env_step == 160 and (notes / "trap").exists():
            (notes / "caught").touch()
            time.sleep(120)

    def collections_on(self, node):
        return [tuple(map(int, line.split())) for line in Path(self.notes, node).read_text().splitlines()]


def run_collection(launcher, folder, witness):
    """Each run's statistics, weights and logs, without the clock."""
    config = ExperimentConfig(persistence_base_dir=str(folder), checkpoint_every=64)
    sizes = dict(step_per_collect=32, batch_size=16, num_train_envs=2, num_test_envs=2, num_test_episodes=2)
    sampling = SamplingConfig(num_epochs=4, step_per_epoch=64, **sizes)
    builder = PPOExperimentBuilder(EnvFactoryRegistered(task="CartPole-v1"), config, sampling).with_name("pole")
    collection = builder.with_epoch_train_callback(witness).build_seeded_collection(3)
    found = []
    for experiment, stats in zip(collection.experiments, collection.run(launcher, show_progress=False), strict=True):
        assert stats, stats.traceback or stats.error
        models = {path.name: fingerprint(PPO.load(path)) for path in experiment.folder().glob("*model.zip")}
        logs = {path.name: timeless_rows(path) for path in experiment.folder().rglob("*.csv")}
        assert "model.zip" in models and logs["progress.csv"]
        found.append((dataclasses.replace(stats, timing=None), models, logs))
    return found


def timeless_rows(path):
    rows = csv.DictReader(line for line in path.read_text().splitlines() if not line.startswith("#"))
    return [{key: cell for key, cell in row.items() if not re.search("^t$|time|timing|speed|fps", key)} for row in rows]


def test_two_nodes_give_the_sequential_results_even_if_one_is_killed(cluster, tmp_path):
    """It comes last, since the cluster is a node short afterwards."""
    (notes := tmp_path / "notes").mkdir()
    witness = Witness(notes)
    expected = run_collection("sequential", tmp_path / "sequential", witness)
    assert len({models["model.zip"] for _, models, _ in expected}) == 3

    assert run_collection(RayLauncher(cluster.address), tmp_path / "ray", witness) == expected
    assert len(witness.collections_on("head")) + len(witness.collections_on("second")) == 3 * 8

    (notes / "head").unlink(), (notes / "second").unlink(), (notes / "trap").touch()
    with ThreadPoolExecutor(1) as thread:
        killing = thread.submit(lambda: wait_for((notes / "caught").exists, 120) and cluster.kill("second"))
        assert run_collection(RayLauncher(cluster.address), tmp_path / "killed", witness) == expected
        killing.result()
    lost = witness.collections_on("second")[0][0]
    assert witness.collections_on("second") == [(lost, step) for step in range(0, 161, 32)]
    assert [step for seed, step in witness.collections_on("head") if seed == lost] == [128, 160, 192, 224]
