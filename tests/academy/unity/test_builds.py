"""Finding builds, and the lives of their processes."""

import subprocess
import sys
import uuid
import warnings

import pytest

from canter.academy import learn
from canter.academy.settings.schema import EngineSettings, EnvSettings, RunSettings
from canter.academy.unity import RawBytesChannel, UnityError, UnityWorld, find_build, is_build, make_unity_vec_env
from canter.academy.unity import world as world_module
from canter.envs.processes import wait_until
from canter.envs.watchdog import is_running
from tests.academy.unity.scripts import logged, zeros
from tests.stand_in import make_build
from tests.stand_in.player import ENGINE, FLOAT_PROPERTIES, PARAMETERS

launches = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux build")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    "platform, typed, files",
    [
        ("linux", "Game", ["Game.x86_64", "Game.x86", "Game_Data/a"]),
        ("linux", "Game.exe", ["Game.x86"]),
        ("linux", "My [v1.2]", ["My [v1.2]"]),
        ("linux", "Game/", ["Game/Other.x86_64", "Game/UnityPlayer.so"]),
        ("darwin", "Game.app/", ["Game.app/Contents/MacOS/Game", "Game.app/Contents/MacOS/A"]),
        ("darwin", "Game", ["Game.app/Contents/MacOS/Product", "Game.app/Contents/MacOS/.DS_Store"]),
        ("darwin", "Out", ["Out/Game.app/Contents/MacOS/Product"]),
        ("win32", "Game.x86_64", ["Game.exe"]),
        ("win32", "Game", ["Game/Zoo.EXE", "Game/UnityCrashHandler64.exe"]),
    ],
)
def test_a_build_is_found(tmp_path, monkeypatch, platform, typed, files):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, *files)
    assert find_build(typed, platform) == tmp_path / files[0]


@pytest.mark.parametrize(
    "files, cause",
    [([], r"looked for .*Game\.x86_64"), (["Game.exe"], "for Windows"), (["Game/a.x86", "Game/b.x86"], "Name one")],
)
def test_a_build_that_cannot_be_used_is_explained(tmp_path, files, cause):
    touch(tmp_path, *files)
    with pytest.raises(UnityError, match=cause):
        find_build(tmp_path / "Game", "linux")


def test_a_build_is_told_from_other_environments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "Game.exe", "package/__init__.py")
    names = ["Game", "missing.x86_64", "package", "CartPole-v1", "package:Class", "ALE/Pong-v5"]
    assert list(filter(is_build, names)) == names[:2]


def counter(folder, scene=(), **settings):
    return UnityWorld(make_build(folder, "counter", **dict(scene)), log_folder=folder, base_port=0, **settings)


def have_ended(*pids):
    return wait_until(lambda: not any(map(is_running, pids)), 20)


@launches
def test_a_build_that_may_not_run_is_explained(tmp_path):
    touch(tmp_path, "Game.x86_64")
    with pytest.raises(UnityError, match=r"chmod \+x"):
        UnityWorld(tmp_path / "Game", base_port=0)


@launches
def test_a_build_that_dies_at_once_is_quoted_and_not_restarted(tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    cause = r"exited with code 3 before it connected\. There is no display.*libgame\.so is missing.*Player-0\.log\.$"
    with counter(tmp_path, dict(at=-1)) as world, pytest.raises(UnityError, match=cause):
        world.reset()


@launches
def test_a_build_that_never_connects_is_explained(tmp_path):
    (build := tmp_path / "idle").write_text("#!/bin/sh\nexec sleep 60\n")
    build.chmod(0o755)
    with UnityWorld(build, base_port=0, timeout_wait=0.1) as world, pytest.raises(UnityError, match="first scene"):
        world.reset()


@launches
def test_players_have_their_own_arguments_seeds_and_ids_and_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(world_module, "_QUIT_S", 0.2)
    (folder := tmp_path / "a $(b) c").mkdir()
    build = make_build(folder, "counter", fault="hang", seeds=[8], has_child=True)
    env = EnvSettings(str(build), ("; x",), base_port=0, num_envs=2, seed=7, worker_id=3)
    settings = RunSettings(env_settings=env, engine_settings=EngineSettings(no_graphics_monitor=True))
    with UnityWorld.from_settings(settings, folder) as world:
        records, ports = world.reset(), world.ports
        first = records["Counter"].decisions
        for _ in range(20):
            records = world.step(zeros(world, records))
    assert first.observations[0][:, 0].tolist() == [7, 7, 8, 8]
    assert (len(set(first.ids)), len(set(first.groups))) == (4, 2)
    assert records["Counter"].decisions.observations[0][0, 1] >= 19
    logs = [folder / "Player-3.log", folder / "Player-4.log"]
    assert [logged(log, "arguments")[0] for log in logs] == [
        ["--mlagents-port", str(ports[0]), "-logFile", str(logs[0]), "; x"],
        ["-nographics", "-batchmode", "--mlagents-port", str(ports[1]), "-logFile", str(logs[1]), "; x"],
    ]
    assert have_ended(*(logged(log, kind)[0] for log in logs for kind in ("pid", "child")))


@launches
def test_a_reset_catches_a_player_in_mid_step(tmp_path):
    with counter(tmp_path, dict(fault="dawdle", at=1, seeds=[1]), num_envs=2, seed=0) as world:
        world.step(zeros(world, world.reset()))
        assert world.reset()["Counter"].decisions.observations[0].tolist() == [[0, 0], [0, 0], [1, 0], [1, 0]]
    assert logged(tmp_path / "Player-1.log", "end") == ["goodbye"]


@launches
@pytest.mark.parametrize("fault, cause", [("crash", "killed by SIGKILL"), ("quit", "has quit"), ("hang", "nothing")])
def test_a_failed_player_is_replaced_and_told_everything_again(tmp_path, fault, cause):
    log = tmp_path / "Player-0.log"
    with counter(tmp_path, dict(fault=fault, seeds=[0]), seed=0) as world:
        records = world.reset(parameters={"g": 1})
        world.set_parameters({"g": 2})
        world.float_properties.set_property("w", 1)
        records = world.step(zeros(world, records))
        if fault == "hang":
            answer = world._players[0].answer

            def answer_long_ago(*arguments):
                del world._players[0].answer
                answer(*arguments)
                world._players[0]._waited = 60

            world._players[0].answer = answer_long_ago
        with pytest.warns(UserWarning, match=f"{cause}.*Restarting"):
            decisions, endings, lost = world.step(zeros(world, records))["Counter"]
        assert have_ended(*logged(tmp_path / "Player-0-prev.log", "pid"))
    assert (lost, len(endings.ids), decisions.observations[0].tolist()) == ((0, 1), 0, [[1, 0], [1, 0]])
    assert not set(decisions.ids) & set(lost)
    assert [channel for channel, _ in logged(log, "heard")] == [*[ENGINE] * 5, PARAMETERS, FLOAT_PROPERTIES]
    assert logged(log, "heard")[5][1] == "01000000670000000000000040"


@launches
@pytest.mark.parametrize(
    "limits, cause",
    [({}, "rate-limit-n allows 1 in 60 s"), (dict(restarts_rate_limit_n=-1, max_lifetime_restarts=1), "restarts is 1")],
)
def test_restarts_have_limits(tmp_path, limits, cause):
    with counter(tmp_path, dict(fault="crash", at=1), **limits) as world:
        with pytest.warns(UserWarning, match="Restarting"):
            records = world.step(zeros(world, world.reset()))
        with pytest.raises(UnityError, match=f"SIGKILL.*{cause}"):
            world.step(zeros(world, records))


@launches
def test_each_restart_is_announced_and_each_launch_gets_a_channels_opening_messages(tmp_path):
    channel = RawBytesChannel(uuid.UUID(int=7))
    channel.send_raw_data(b"level")
    settings = dict(side_channels=[channel], restarts_rate_limit_n=-1)
    with (
        counter(tmp_path, dict(fault="crash", at=1), **settings) as world,
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("default")
        records = world.reset()
        channel.send_raw_data(b"only once")
        for _ in range(2):
            records = world.step(zeros(world, records))
        world.reset(seed=3)
    assert ["Restarting" in str(each.message) for each in seen] == [True, True]
    for log in "Player-0-prev.log", "Player-0.log":
        assert [payload for key, payload in logged(tmp_path / log, "heard") if key != ENGINE] == [b"level".hex()]


@launches
def test_a_vec_env_keeps_its_slots_through_a_new_seed_and_a_crash(tmp_path):
    build = make_build(tmp_path, "counter", fault="crash", seeds=[5])
    env = make_unity_vec_env(build, base_port=0, num_envs=2, seed=0)
    try:
        env.seed(5)
        assert env.reset()[:, 0].tolist() == [5, 5, 6, 6]
        env.step([[0]] * 4)
        with pytest.warns(UserWarning, match="Restarting"):
            seen, _, dones, infos = env.step([[0]] * 4)
    finally:
        env.close()
    assert (seen.tolist(), dones.tolist()) == ([[7, 0], [7, 0], [6, 2], [6, 2]], [True, True, False, False])
    assert infos[0]["TimeLimit.truncated"] and infos[0]["terminal_observation"].tolist() == [5, 1]
    assert infos[0]["episode"]["r"] == 1


@launches
def test_training_goes_on_through_a_crash(tmp_path):
    build = make_build(tmp_path, "counter", fault="crash", at=5, seeds=[0])
    behavior = dict(
        trainer_type="ppo", hyperparameters=dict(batch_size=8, buffer_size=16), time_horizon=4, max_steps=60
    )
    with pytest.warns(UserWarning, match="Restarting"):
        flags = dict(env=str(build), base_port=0, seed=0, results_dir=str(tmp_path))
        result = learn({"behaviors": {"Counter": behavior}}, verbose=0, **flags)
    assert result.brains["Counter"].steps >= 60 and (result.folder / "Counter.onnx").exists()
    log = result.folder / "run_logs" / "Player-0.log"
    assert (logged(log, "welcome")[0]["seed"], logged(log, "end")) == (1, ["goodbye"])


OWNER = """
import sys
from canter.academy.records import Actions
from canter.academy.unity import UnityWorld
assert not {"grpc", "PIL", "torch"} & set(sys.modules)
world = UnityWorld(sys.argv[1], log_folder=sys.argv[2], base_port=0)
world.reset()
if sys.argv[3] == "killed":
    world.step({"Counter": Actions([[0], [0]])})
"""


@launches
@pytest.mark.parametrize("end", ["killed", "never closed"])
def test_no_player_outlives_its_owner(tmp_path, end):
    build, log = make_build(tmp_path, "counter", fault="hang", at=1, has_child=True), tmp_path / "Player-0.log"
    with subprocess.Popen([sys.executable, "-c", OWNER, build, tmp_path, end]) as owner:
        if end == "killed":
            assert wait_until(lambda: logged(log, "fault"), 60)
            owner.kill()
        assert owner.wait(60) == (-9 if end == "killed" else 0)
    assert have_ended(*logged(log, "pid"), logged(log, "child")[0])
