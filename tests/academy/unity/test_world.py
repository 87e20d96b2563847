"""The conversation with one player, here a stand-in editor."""

import contextlib
import signal
import socket
import struct
import threading
import uuid

import grpc
import numpy as np
import pytest

from canter.academy.actions import random_actions
from canter.academy.records import Actions
from canter.academy.samplers import Gaussian, MultiRangeUniform, Uniform
from canter.academy.settings.schema import EnvSettings
from canter.academy.unity import (
    IncomingMessage,
    OutgoingMessage,
    PlayerStopped,
    RawBytesChannel,
    UnityError,
    UnityWorld,
    server,
)
from canter.academy.unity.player import port_of
from tests.academy.unity.scripts import A, Script, agent, editor, has_ipv6, playing, zeros
from tests.stand_in.player import ENGINE, METHOD, PARAMETERS, dial, floats, play, text
from tests.stand_in.scenes import ECHO, Tour


def test_teams_are_one_brain_and_each_agent_gets_its_own_action():
    with editor(Tour()) as world:
        records, given, ended = world.reset(seed=0), {}, []
        assert list(world.specs) == ["Runner"]
        assert records["Runner"].decisions.teams.tolist() == [0, 0, 0, 1]
        assert records["Runner"].decisions.groups.tolist() == [0, 0, 0, 2]
        for step in range(1, 8):
            actions, ids = zeros(world, records), records["Runner"].decisions.ids
            options = random_actions(world.specs["Runner"], records["Runner"].decisions).discrete
            actions["Runner"] = Actions(np.c_[ids / 512, ids * 0 + step / 8], options)
            given.update(zip(ids.tolist(), np.hstack(actions["Runner"][:2]).tolist()))
            records = world.step(actions)
            for rows in records["Runner"][:2]:
                assert rows.observations[0].tolist() == [given[each] for each in rows.ids]
            ended += zip(records["Runner"].endings.ids.tolist(), records["Runner"].endings.truncated.tolist())
        assert ended[:4] == [(300, False), (-7, True), (0, False), (5, True)]
        assert [each.is_goal for each in world.specs["Runner"].observations] == [False, False, True]
        assert world.specs["Late Watcher"].branches == (4,)
        assert world.take_stats()[:2] == [("Tour/Time", 1, "latest"), ("Tour/Time", 2, "sum")]
        assert world.take_stats() == []


def test_a_team_without_masks_is_allowed_everything():
    scene = Script([agent(1), agent(2, name="A?team=3", mask=[True, False])])
    scene.behaviors = {A: (0, (2,)), "A?team=3": (0, (2,))}
    with editor(scene) as world:
        assert world.reset()["A"].decisions.masks.tolist() == [[True, True], [False, True]]


def test_teams_that_differ_are_refused():
    scene = Script([agent(1), agent(2, name="A?team=1")], behaviors={A: (1, ()), "A?team=1": (2, ())})
    with editor(scene) as world, pytest.raises(UnityError, match=r"team=1 has .* 2 continuous .* 1 continuous"):
        world.reset()


def test_a_request_that_its_own_message_ends_is_void_and_keeps_its_place():
    tangled = [agent(1, reward=1), agent(2), agent(1, 5, reward=2, done=True), agent(1, 6, done=True), agent(3)]
    scene = Script(tangled, [agent(2)])
    with editor(scene) as world:
        decisions, endings, _ = world.reset()["A"]
        world.step({"A": Actions([[0.25], [0.5]])})
    assert (decisions.ids.tolist(), endings.ids.tolist()) == ([2, 3], [1])
    assert (endings.rewards.tolist(), endings.observations[0].tolist()) == ([3], [[5]])
    assert scene.commands[1] == {(A, 1): ([0], []), (A, 2): ([0.25], []), (A, 3): ([0.5], [])}


@pytest.mark.parametrize(
    "layout, actions, received",
    [((2, ()), Actions([[0.5, -1]]), ([0.5, -1], [])), ((0, (2, 3)), Actions(None, [[1, 2]]), ([], [1, 2]))],
)
def test_a_player_of_release_1_is_served(layout, actions, received):
    old = dict(has_old_actions=True, package_version="1.0.8", communication_version="1.0.0")
    scene = Script([agent(0)], [agent(0)], behaviors={A: layout}, **old)
    with editor(scene, num_areas=3) as world:
        world.reset(seed=2**31 + 4)
        world.step({"A": actions})
    assert scene.commands[1] == {(A, 0): received}
    assert scene.notes["welcome"] == {"seed": 4, "package_version": "0.16.1", "num_areas": 3}
    assert scene.notes["end"] == "goodbye"


def test_bad_actions_are_refused_before_anything_is_sent():
    scene = Script([agent(0, mask=[False, True, False])], [agent(0)], behaviors={A: (1, (3,))})
    with editor(scene) as world:
        with pytest.raises(UnityError, match="reset"):
            world.step({})
        world.reset()
        for actions, cause in [
            ({}, "no actions for A"),
            ({"a": Actions()}, "Did you mean A"),
            ({"A": Actions([[0], [0]], [[0]])}, r"not \(2, 1\)"),
            ({"A": Actions([[np.nan]], [[0]])}, "got nan"),
            ({"A": Actions([[0]], [[3]])}, "from 0 to 2"),
            ({"A": Actions([[0]], [[1]])}, "mask forbids"),
            ({"A": Actions([[0]], [[0]], ("hello",))}, "texts"),
        ]:
            with pytest.raises(ValueError, match=cause):
                world.step(actions)
        world.step({"A": Actions([[1]], [[2]])})
    assert scene.commands == ["reset", {(A, 0): ([1], [2])}]
    with pytest.raises(UnityError, match="closed"):
        world.reset()


def test_a_reset_recovers_from_a_nan():
    with editor(Script([agent(0)], [agent(0, np.nan)], [agent(0, 2)])) as world:
        records = world.reset()
        with pytest.raises(UnityError, match="Agent 0 of A"):
            world.step(zeros(world, records))
        assert world.reset()["A"].decisions.observations[0] == 2


def test_lockstep_runs_through_messages_that_ask_nothing():
    scene = Script([agent(0)], [agent(0, 1, done=True)], [], [agent(0, 2, done=True)], [agent(0, 3)])
    with editor(scene, lockstep=True) as world:
        decisions, endings, _ = world.step(zeros(world, world.reset()))["A"]
    assert (endings.observations[0].tolist(), decisions.observations[0].tolist()) == ([[1]], [[3]])


def test_engine_settings_and_parameters_are_the_bytes_that_ml_agents_sends():
    scene = Script([agent(0)], [agent(0)])
    with editor(scene, width=3) as world:
        records = world.reset(seed=4, parameters={"g": 1, "m": Uniform(0, 1)})
        first, scene.heard = scene.heard, []
        with pytest.raises(UnityError, match="ASCII"):
            world.set_parameters({"g": 2, "größe": 1})
        world.set_parameters({"n": Gaussian(2, 3, seed=9), "r": MultiRangeUniform(((0, 1), (2, 4)))})
        world.set_engine(time_scale=1)
        world.step(zeros(world, records))
    assert first[0] == (ENGINE, struct.pack("<3i", 0, 3, 84))
    assert [(channel, payload.hex()) for channel, payload in (first[2], *first[5:])] == [
        (ENGINE, "020000000000a041"),
        (PARAMETERS, "0100000067000000000000803f"),
        (PARAMETERS, "010000006d010000000500000000000000000000000000803f"),
    ]
    assert scene.heard[:2] == [
        (PARAMETERS, text("n") + struct.pack("<3i2f", 1, 9, 1, 2, 3)),
        (PARAMETERS, text("r") + struct.pack("<4i4f", 1, 7, 2, 4, 0, 1, 2, 4)),
    ]
    assert (ENGINE, struct.pack("<if", 2, 1)) in scene.heard[2:]


def test_no_sampler_starts_again_from_a_seed_that_it_has_had():
    scene = Script(*[[agent(0)]] * 3)
    with editor(scene) as world:
        world.reset(seed=4, parameters={"m": Uniform(0, 1), "n": Uniform(0, 1)})
        world.reset(parameters={"m": Uniform(0, 1), "n": Uniform(0, 2)})
        world.reset(parameters={"m": Uniform(0, 1), "n": Uniform(0, 1)})
    seeds = [struct.unpack_from("<4xc4xi", payload) for channel, payload in scene.heard if channel == PARAMETERS]
    assert seeds == [(b"m", 4), (b"n", 5), (b"n", 6), (b"n", 7)]


def test_the_users_channels_work_both_ways():
    echo = RawBytesChannel(uuid.UUID(ECHO))
    echo.send_raw_data(b"abc")
    with editor(Tour(), side_channels=[echo]) as world:
        world.float_properties.set_property("wind", 1.5)
        records = world.reset()
        echo.send_raw_data(b"")
        world.step(zeros(world, records))
    assert echo.get_and_clear_received_messages() == [b"cba", b""]
    assert world.float_properties.get_property_dict_copy() == {"wind": 1.5, "doubled": 3}


def test_an_unknown_channel_is_a_warning_and_a_broken_frame_an_error():
    scene = Script([agent(0)], [agent(0)])
    scene.say(ECHO, b"a")
    with editor(scene) as world:
        with pytest.warns(UserWarning, match=ECHO):
            records = world.reset()
        scene.outbox = bytes(16) + struct.pack("<i", -1)
        with pytest.raises(UnityError, match="cannot be read: a side channel"):
            world.step(zeros(world, records))


def test_values_in_a_channels_message():
    message = OutgoingMessage()
    message.write_bool(True)
    message.write_int32(-2)
    message.write_string("hi")
    message.write_float32_list([0.5, 2])
    assert message.buffer.hex() == "01" + "feffffff" + "020000006869" + "020000000000003f00000040"
    read = IncomingMessage(bytes(message.buffer))
    assert [read.read_bool(), read.read_int32(), read.read_string()] == [True, -2, "hi"]
    assert [read.read_float32_list(), read.read_float32(7.0)] == [[0.5, 2], 7]


def test_a_message_may_be_larger_than_grpcs_usual_limit():
    big = dict(shape=[2**20 + 1], floats=dict(values=[0.5] * (2**20 + 1)))
    with editor(Script([(A, dict(observations=[big, floats([3])]))])) as world:
        large, small = world.reset()["A"].decisions.observations
    assert (large.nbytes > 4 << 20, set(large[0].tolist()), small) == (True, {0.5}, 3)


def test_a_message_over_our_limit_is_refused(monkeypatch):
    monkeypatch.setattr(server, "LARGEST_MESSAGE", 100)
    with UnityWorld(base_port=0) as world, dial(world.ports[0]) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(METHOD)(bytes(101), timeout=20)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_both_loopback_addresses_answer(host):
    if host != "127.0.0.1" and not has_ipv6():
        pytest.skip("no IPv6")
    with editor(Script([agent(8)]), host) as world:
        assert world.reset()["A"].decisions.ids == 8


def test_only_loopback_is_listened_on(monkeypatch):
    addresses, kind = [], grpc._server._Server
    listen = kind.add_insecure_port
    monkeypatch.setattr(kind, "add_insecure_port", lambda self, at: addresses.append(at) or listen(self, at))
    with UnityWorld(base_port=0) as world:
        assert addresses == [f"{host}:{world.ports[0]}" for host in ["127.0.0.1", "[::1]"][: 1 + has_ipv6()]]


def test_a_port_is_not_shared_and_is_free_again_after_closing():
    with editor(Script([agent(0)])) as world:
        world.reset()
        (port,) = world.ports
        with pytest.raises(UnityError, match=f"Port {port} is in use"):
            UnityWorld(base_port=port)
        if hasattr(socket, "SO_REUSEPORT"):
            with socket.socket() as rival, pytest.raises(OSError):
                rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                rival.bind(("127.0.0.1", port))
    UnityWorld(base_port=port).close()
    assert "canter-unity" not in [thread.name for thread in threading.enumerate()]


def test_ports_are_those_of_ml_agents():
    assert port_of(EnvSettings(), 0) == 5004
    assert port_of(EnvSettings("build", worker_id=10), 2) == 5017


def test_a_second_player_is_turned_away():
    second = Script([agent(1)])
    with editor(Script([agent(0)], [agent(0, 1)])) as world:
        records = world.reset()
        play(second, world.ports[0])
        assert world.step(zeros(world, records))["A"].decisions.observations[0] == 1
    assert second.notes["end"] == "FAILED_PRECONDITION"


def test_leaving_play_mode_stops_the_run():
    with editor(Script([agent(0)])) as world, pytest.raises(PlayerStopped, match="left Play mode"):
        world.step(zeros(world, world.reset()))


def test_the_editor_cannot_be_seeded_again():
    with editor(Script([agent(0)], [agent(0)])) as world:
        world.reset(seed=1)
        with pytest.warns(UserWarning, match="2 is not used"):
            world.reset(seed=2)


def test_another_major_version_is_refused():
    with editor(Script(communication_version="2.0.0")) as world, pytest.raises(UnityError, match=r"version '2\.0\.0'"):
        world.reset()


@pytest.mark.parametrize(
    "method, cause", [(METHOD.replace("Proto", ""), r"ML-Agents 0\.x"), (METHOD, "cannot be read: field 1 should")]
)
def test_a_caller_that_speaks_something_else_is_named(method, cause):
    def call(port):
        with dial(port) as channel, contextlib.suppress(grpc.RpcError):
            channel.unary_unary(method)(b"\x0a\x09")

    with UnityWorld(base_port=0) as world, playing(call, world.ports[0]), pytest.raises(UnityError, match=cause):
        world.reset()


def test_an_editor_that_never_connects_is_explained(capsys):
    with UnityWorld(base_port=0, timeout_wait=0.05) as world:
        assert f"port {world.ports[0]}. Press Play" in capsys.readouterr().err
        with pytest.raises(UnityError, match=r"did not connect .* Behavior Type"):
            world.reset()


def stalling(stage, action):
    """A scene that does `action` in place of its call at this stage."""
    if stage == "handshake":
        return Script([agent(0)], start=lambda _: action())
    return Script(*[[agent(0)]] * (stage == "step"), lambda: action() and [agent(0)], [agent(0, 9)])


@pytest.mark.parametrize(
    "stage, cause", [("handshake", "refused this trainer"), ("reset", "Decision Requester"), ("step", "paused")]
)
def test_a_silence_is_explained_by_its_stage(stage, cause):
    released = threading.Event()

    def stall():
        world._players[0]._settings = EnvSettings(timeout_wait=0.05)  # no sooner, so that load cannot fail the test
        return released.wait()

    with editor(stalling(stage, stall)) as world:
        with pytest.raises(UnityError, match=rf"0\.05 s.*{cause}"):
            world.step(zeros(world, world.reset()))
        released.set()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("stage", ["reset", "step"])
def test_ctrl_c_ends_a_wait_and_a_reset_goes_on_from_there(stage):
    released = threading.Event()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return released.wait()

    with editor(stalling(stage, interrupt)) as world:
        with pytest.raises(KeyboardInterrupt):
            world.step(zeros(world, world.reset()))
        released.set()
        assert world.reset()["A"].decisions.observations[0] == 9


@pytest.mark.parametrize(
    "settings, cause",
    [
        (dict(num_envs=2), "only one editor"),
        (dict(num_envs=0), "at least 1"),
        (dict(timeout_wait=float("nan")), "above 0"),
        (dict(timescale=1), "Did you mean time_scale"),
        (dict(env_args="--a b"), "list of arguments"),
        (dict(base_port=70000), "Cannot listen"),
        (dict(width=1.5), "32-bit integer"),
        (dict(side_channels=[RawBytesChannel(uuid.UUID(ECHO)) for _ in range(2)]), "Two side channels"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        UnityWorld(**{"base_port": 0, **settings})
