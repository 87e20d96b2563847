"""What the sequential and local launchers do alike, and what only processes can."""

import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import threadpoolctl
import torch

from canter import PPO
from canter.experiment.errors import RunError
from canter.experiment.launch import (
    JoblibConfig,
    JoblibExpLauncher,
    LocalLauncher,
    RayLauncher,
    RegisteredExpLauncher,
    SequentialExpLauncher,
    SequentialLauncher,
    dispatch,
    make_launcher,
    process,
)
from canter.experiment.launch.cores import available_cores, cpu_quota
from tests.experiment.launch.jobs import Call, fingerprint, results, run, wait_for_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="spawning a worker for each case would take minutes")


def local(workers=1, **options):
    return LocalLauncher(workers, start_method="fork", **options)


@pytest.fixture(params=[SequentialLauncher, local], ids=["sequential", "local"])
def launcher(request):
    return request.param()


def fail(error):
    raise error


def test_outcomes_come_in_the_order_of_the_jobs_whichever_ends_first(tmp_path):
    def slow(folder, link):
        while not (tmp_path / "third").exists():
            time.sleep(0.01)
        return folder

    quick = Call(lambda *_: "quick")
    jobs = [Call(slow, folder=tmp_path / "a"), quick, quick, Call(lambda *_: (tmp_path / "third").touch())]
    outcomes = run(local(2), *jobs)
    assert [each.result for each in outcomes] == [tmp_path / "a", "quick", "quick", None]
    assert all(outcome.job is job for outcome, job in zip(outcomes, jobs, strict=True))
    assert local().run([]) == []


def test_a_failed_job_says_why_and_the_others_go_on(launcher):
    outcomes = run(
        launcher,
        lambda *_: fail(ValueError("two\nlines")),
        lambda *_: fail(RunError("Put it right.")),
        lambda *_: sys.exit(3),
        lambda *_: fail(AssertionError()),
        lambda *_: "fine",
    )
    errors = ["ValueError: two lines.", "Put it right.", "It called sys.exit(3).", "AssertionError.", None]
    assert [each.error for each in outcomes] == errors
    assert "in fail" in outcomes[0].traceback and outcomes[-1].result == "fine"


def test_a_job_that_takes_its_process_with_it_fails_alone():
    def crash(*_):
        print("last words")
        faulthandler.disable()
        ctypes.string_at(0)

    def leave_a_child_with_the_pipes(*_):
        if not os.fork():
            time.sleep(1)
        os._exit(7)

    outcomes = run(
        local(2),
        crash,
        leave_a_child_with_the_pipes,
        lambda *_: os.kill(os.getpid(), signal.SIGKILL),
        lambda *_: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(10)),
        lambda *_: "fine",
    )
    for outcome, cause in zip(outcomes, ["SIGSEGV", "exit code 7", "SIGKILL", "SIGTERM stopped it"]):
        assert cause in outcome.error
    assert outcomes[-1].result == "fine"


def test_what_cannot_travel_fails_its_own_job():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    lock, unloadable = threading.Lock(), Unloadable()
    jobs = lambda *_: lock, lambda *_: unloadable, lambda *_: threading.Lock(), lambda *_: Unloadable(), lambda *_: 1
    starts = "It cannot be pickled", "The worker could not load", "The job's result", "The driver could not load"
    *failed, last = run(local(), *jobs)
    assert [each.error[: len(start)] for each, start in zip(failed, starts)] == list(starts)
    assert last.result == 1


def test_large_jobs_and_results_arrive_whole():
    values = np.arange(3_000_000)
    assert (results(local(), lambda *_: values * 2)[0] == values * 2).all()


def test_questions_are_answered_in_the_driver(launcher):
    def answer(job, question):
        return (os.getpid(), job.name, 10 // question)

    asked, refused = run(launcher, lambda _, link: link.ask(5), lambda _, link: link.ask(0), answer=answer)
    assert asked.result == (os.getpid(), "job-0", 2)
    assert refused.error.startswith("ZeroDivisionError")
    assert "no `answer`" in run(launcher, lambda _, link: link.ask(1))[0].error


def test_jobs_can_be_made_as_others_end_and_workers_are_reused():
    with local(2).open(show_progress=False) as pool:
        assert pool.capacity == 2
        pids = []
        for _ in range(pool.capacity):
            pool.submit(Call(lambda *_: os.getpid()))
        while pool.unfinished:
            pids.append(pool.next_outcome().result)
            if len(pids) < 7:
                pool.submit(Call(lambda *_: os.getpid()))
        with pytest.raises(RuntimeError, match="no outcome"):
            pool.next_outcome()
        with pytest.raises(TypeError, match="lacks `name`"):
            pool.submit(print)
    assert len(pids) == 8 and len(set(pids)) <= 2 and os.getpid() not in pids
    wait_for_end(pids, 0)
    with pytest.raises(RuntimeError, match="not open"):
        pool.submit(Call(print))


def test_jobs_with_one_folder_take_turns(tmp_path):
    def visit(folder, link):
        (folder / "here").mkdir()
        time.sleep(0.05)
        (folder / "here").rmdir()

    assert results(local(3), *[Call(visit, folder=tmp_path)] * 3) == [None] * 3


def settings_and_draws(*_):
    blas = [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]
    settings = torch.get_num_threads(), set(blas), torch.get_default_dtype(), torch.is_grad_enabled(), np.geterr()
    surroundings = os.getcwd(), os.environ["OMP_NUM_THREADS"], os.getenv("CANTER_BACKEND"), os.getenv("LEFT_BEHIND")
    return settings, surroundings, (random.random(), np.random.rand(), torch.rand(()).item())


def test_a_job_does_not_depend_on_its_launcher_or_on_the_job_before(tmp_path):
    def make_a_mess(*_):
        torch.set_num_threads(3), torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False)
        random.seed(0), np.random.seed(0), torch.manual_seed(0), np.seterr(all="raise"), os.chdir(tmp_path)
        os.environ.update(CANTER_BACKEND="eager", LEFT_BEHIND="1")

    def after(first, launcher):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        seen = results(launcher, first, settings_and_draws, settings_and_draws)[1:]
        return seen, settings_and_draws()

    (first, second), driver = expected = after(lambda *_: None, SequentialLauncher())
    assert after(make_a_mess, SequentialLauncher()) == after(make_a_mess, local()) == expected
    assert after(make_a_mess, local(3)) == expected
    assert first[0][:2] == (1, {1}) and len({*first[2], *second[2], *driver[2]}) == 9


def test_a_job_has_the_launchers_threads_and_not_the_drivers():
    def train(*_):
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, policy_kwargs={"net_arch": [256, 256]})
        return torch.get_num_threads(), fingerprint(model)

    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = train()
        torch.set_num_threads(2)
        assert results(SequentialLauncher(), train) == results(local(), train) == [alone]
        assert torch.get_num_threads() == 2
        assert results(SequentialLauncher(threads=2), train) == results(local(threads=2), train) == [train()]
    finally:
        torch.set_num_threads(usual)


def test_the_driver_shows_what_jobs_print_and_warn(launcher, capsys):
    def talk(*_):
        print("a [bold]line"), print("no end", end="", file=sys.stderr)
        warnings.warn("take care", FutureWarning, stacklevel=1)

    with pytest.warns(FutureWarning, match="take care"):
        results(launcher, talk)
    out, err = capsys.readouterr()
    assert out == "a [bold]line\n" and err.strip() == "no end"
    with warnings.catch_warnings():
        warnings.simplefilter("error", (BytesWarning, FutureWarning))
        assert run(launcher, talk)[0].error == "FutureWarning: take care."


def test_a_registration_that_cannot_travel_fails_only_the_jobs_that_need_it(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Locked-v0", "nowhere:Env", kwargs={"lock": threading.Lock()})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    needy, other = run(local(), lambda *_: gym.make("Locked-v0"), lambda *_: gym.make("CartPole-v1").spec.id)
    assert "Locked-v0 could not be pickled" in needy.error and other.result == "CartPole-v1"


def test_workers_that_cannot_start_fail_the_jobs_and_are_not_tried_for_ever(monkeypatch):
    monkeypatch.setattr(process, "_work", lambda *_: os._exit(9))
    errors = [each.error for each in run(local(2), print, print, print)]
    assert errors == ["No worker could be started. Its process died (exit code 9)."] * 3


def test_a_job_that_ignores_the_signal_is_killed_in_the_end(monkeypatch):
    def stubborn(_, link):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        link.ask(os.getpid())
        time.sleep(60)

    def interrupt(job, pid):
        pids.append(pid)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(dispatch, "STOP_SECONDS", 0.3)
    pids, handler = [], signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        run(local(), stubborn, stubborn, answer=interrupt)
    assert len(pids) == 1 and signal.getsignal(signal.SIGTERM) == handler
    wait_for_end(pids, 0)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_ends_the_sequential_launcher_and_not_only_its_job(number, error):
    ran = []
    with pytest.raises(error):
        run(SequentialLauncher(), lambda *_: signal.raise_signal(number), lambda *_: ran.append(1))
    assert ran == []


def test_it_does_not_fork_beside_other_threads():
    ended = threading.Event()
    (thread := threading.Thread(target=ended.wait)).start()
    try:
        assert not process.can_fork()
    finally:
        ended.set(), thread.join()


def test_launchers_by_name():
    assert type(make_launcher()) is type(make_launcher("joblib")) is LocalLauncher
    assert type(make_launcher(" Sequential", workers=1)) is SequentialLauncher
    ray = make_launcher("RAY", workers=3, address="head", threads=2)
    assert (type(ray), ray.workers, ray.address, ray.threads) == (RayLauncher, 3, "head:6379", 2)
    assert make_launcher(ray) is ray
    assert make_launcher().open().capacity == available_cores() <= os.cpu_count()
    assert make_launcher(threads=1000).open().capacity == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lokal", {}, "Did you mean local"),
        ("local", {"workers": 0}, "workers must be a whole number of at least 1"),
        ("local", {"threads": 1.5}, "threads must be a whole number"),
        ("local", {"address": "head:6379"}, "for the ray launcher"),
        ("sequential", {"workers": 4}, "one job at a time"),
        ("ray", {"address": "http://head:8265"}, "not the address of a Ray cluster"),
        ("ray", {"address": "head:port"}, "not the address of a Ray cluster"),
        ("ray", {"address": ""}, "not the address of a Ray cluster"),
        (SequentialLauncher(), {"threads": 2}, "constructor"),
    ],
)
def test_bad_choices_are_refused(name, options, message):
    with pytest.raises(RunError, match=message):
        make_launcher(name, **options)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install '.\[ray\]'"):
        make_launcher("ray")


def test_tianshous_launchers_leave_out_failures_and_raise_if_nothing_is_left(caplog):
    def experiment(divisor):
        return SimpleNamespace(name=f"by-{divisor}", divisor=divisor, as_job=lambda: Call(lambda *_: 6 // divisor))

    launcher = RegisteredExpLauncher.sequential.create_launcher()
    assert launcher.launch([experiment(1), experiment(0), experiment(2)]) == [6, 3]
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(RuntimeError, match=r"All experiments failed .*by-0: ZeroDivisionError"):
        SequentialExpLauncher(lambda each: 1 / each.divisor).launch([experiment(0)])
    joblib = JoblibExpLauncher(JoblibConfig(n_jobs=-1), lambda each: each.name)
    assert joblib.workers == available_cores() and joblib.experiment_runner(experiment(1)) == "by-1"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "400000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_a_containers_quota_counts(tmp_path, groups, files, cores):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path / "groups", tmp_path) == cores
