"""Our codec against Google's."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.academy.unity import UnityError
from canter.academy.unity.behaviors import Behaviors
from canter.academy.unity.errors import DamagedMessage
from canter.envs.unity_protocol import messages, wire
from canter.envs.unity_protocol.agent_lists import AgentReader
from canter.envs.unity_protocol.messages import ActionLayout
from tests.stand_in.player import _report, floats, png
from tests.stand_in.scenes import Tour
from tests.stand_in.schema import proto

INT32 = st.integers(-(2**31), 2**31 - 1)
REAL = st.floats(width=32, allow_nan=False, allow_infinity=False)
AGENT = st.fixed_dictionaries(
    dict(
        id=INT32 | st.just(0),
        reward=REAL,
        done=st.booleans(),
        max_step=st.booleans(),
        mask=st.just([]) | st.lists(st.booleans(), min_size=5, max_size=5),
        observations=st.tuples(*(st.lists(REAL, min_size=size, max_size=size).map(floats) for size in (1, 40))),
        group=st.just(0) | INT32,
        group_reward=REAL,
    )
)
UNKNOWN = wire.integer(900, 5) + wire.sized(2, b"\xff\xff") + b"\x09" + bytes(8) + b"\x1d" + bytes(4)


def listed(agents, extra=b""):
    return b"".join(wire.sized(1, extra + proto.Agent(**agent).SerializeToString()) for agent in agents)


def read(agents, version="3.0.0", branches=()):
    reader = AgentReader("A", ActionLayout(1, branches), listed(agents), version)
    return reader.spec, reader.read(listed(agents))


@pytest.mark.parametrize("extra", [b"", UNKNOWN], ids=["as Unity writes them", "with unknown fields"])
@given(st.lists(AGENT, min_size=1, max_size=4))
def test_agents_read_as_they_were_written(extra, agents):
    data = listed(agents, extra)
    reader = AgentReader("A", ActionLayout(0, (2, 3)), data, "")
    assert (reader._matched(data) is None) == bool(extra)
    rows = reader.read(data)
    columns = dict(id=rows.ids, reward=rows.rewards, done=rows.done, max_step=rows.truncated)
    for name, column in (columns | dict(group=rows.groups, group_reward=rows.group_rewards)).items():
        assert ([0] * len(agents) if column is None else column.tolist()) == [agent[name] for agent in agents]
    for index, values in enumerate(rows.observations):
        assert values.tolist() == [agent["observations"][index]["floats"]["values"] for agent in agents]
        assert values.flags.writeable
    allowed = np.ones((len(agents), 5), bool) if rows.masks is None else rows.masks
    assert (~allowed).tolist() == [agent["mask"] or [False] * 5 for agent in agents]


def test_an_agent_that_claims_the_next_ones_bytes_is_not_read_as_two():
    one = proto.Agent(id=1, observations=[floats([1.0])]).SerializeToString()
    reader = AgentReader("A", ActionLayout(1, ()), wire.sized(1, one), "")
    assert len(reader.read(wire.sized(1, one + wire.sized(1, one))).ids) == 1


def test_lists_may_be_unpacked_or_in_pieces():
    fields = wire.Fields(wire.integer(1, -3) + wire.integer(1, 300) + wire.sized(2, b"\1") + wire.sized(2, b"\2\3"))
    assert (fields.integers(1), fields.integers(2), fields.integer(1)) == ((-3, 300), (1, 2, 3), 300)
    assert wire.Fields(b"\x0d" + struct.pack("<f", 2)).reals(1) == struct.pack("<f", 2)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\x7f", "only 0 remain"),
        (b"\x08" + b"\x80" * 100_000, "has no end"),
        (b"\x0b" * 100_000, "does not begin a field"),
        (b"\0\0", "does not begin a field"),
        (b"", "no header"),
    ],
    ids=["huge length", "endless number", "nested groups", "zeros", "empty"],
)
def test_damage_is_named(data, cause):
    with pytest.raises(DamagedMessage, match=cause):
        messages.read_output(data)


def tour_message():
    scene = Tour()
    scene.start(0)
    scene.reset()
    scene.time = 2
    return _report(scene, scene._agents(), [])[0].SerializeToString()


TOUR = tour_message()


@pytest.mark.filterwarnings("ignore:.*action mask")
@settings(max_examples=settings().max_examples * 12)
@given(st.lists(st.tuples(st.integers(0, len(TOUR) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_message_with_changed_bytes_is_read_or_refused(changes):
    data, specs = bytearray(TOUR), {}
    for place, byte in changes:
        data[place] = byte
    with contextlib.suppress(UnityError):
        output, behaviors = messages.read_output(bytes(data)), Behaviors(specs, 0, "3.0.0")
        behaviors.announce(output.announced)
        for behavior, decisions, _ in behaviors.read(output.agents or {}):
            for values, spec in zip(decisions.observations, specs[behavior.brain].observations, strict=True):
                assert (values.shape, values.dtype) == ((len(decisions.ids), *spec.shape), spec.dtype)


@pytest.mark.parametrize("continuous, choices", [(2, []), (0, [0, 127]), (40, [128, 0, 65535]), (0, [])])
def test_actions_are_written_in_the_new_fields_and_the_old(continuous, choices):
    values = np.arange(3 * continuous, dtype="f").reshape(3, continuous) / -4
    rows = messages.write_actions(values, np.array([choices] * 3, np.int64))
    message = proto.Message.FromString(messages.step_command({"Å?team=1": rows.tobytes()}, b"side"))
    (entry,) = message.input.step.entries
    assert (message.header.status, message.input.step.side_channel, entry.key) == (200, b"side", "Å?team=1")
    found = [(list(each.continuous), list(each.discrete), list(each.old)) for each in entry.value.actions]
    assert found == [(row, choices, row + choices) for row in values.tolist()]


@pytest.mark.parametrize("spec", [dict(continuous=-1), dict(continuous=2**30), dict(discrete=1, branches=[0])])
def test_impossible_actions_are_refused(spec):
    with pytest.raises(DamagedMessage, match="behavior B has"):
        messages.read_behavior(proto.Behavior(name="B", spec=spec).SerializeToString())


PIXELS = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6) * 2
FILES = [png(PIXELS[..., :3].tolist()), png(PIXELS[..., 3:].tolist())]


def camera(shape, files, mapping=()):
    return dict(observations=[dict(shape=shape, compression=1, files=files, mapping=mapping, name="eye")])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "files, mapping, groups",
    [
        (1, [], [[0], [1], [2]]),
        (1, [], [[0, 1, 2]]),
        (2, [], [[0], [1], [2], [3], [4], [5]]),
        (2, [], [[0], [1]]),
        (2, [2, -1, 0, -1, 1, -1], [[2], [4], [0]]),
        (2, [0, 0, 0, 1, 1, 1], [[0, 1, 2], [3, 4, 5]]),
    ],
)
def test_png_planes_become_channels_whatever_the_package_version_says(channels_last, files, mapping, groups):
    shape = [4, 5, len(groups)] if channels_last else [len(groups), 4, 5]
    spec, rows = read([camera(shape, b"".join(FILES[:files]), mapping)] * 2, "3.0.0" if channels_last else "2.0.1")
    (images,), expected = rows.observations, np.stack([PIXELS[..., group].mean(axis=2) for group in groups])
    assert spec.observations[0].shape == (len(groups), 4, 5)
    is_exact = len(groups[0]) == 1
    assert images.dtype == spec.observations[0].dtype == ("uint8" if is_exact else "float32")
    np.testing.assert_allclose(images, [expected if is_exact else expected / 255] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    "version, properties, channels_last",
    [("2.0.1", [], True), ("3.0.0-exp.1", [], False), ("10.1.0", [], False), ("2.3.0", [1, 2, 2], False)],
)
def test_the_order_of_a_plain_image_is_told_by_its_axes_or_else_the_version(version, properties, channels_last):
    values = np.arange(24.0).reshape(2, 3, 4)
    spec, rows = read([dict(observations=[floats(values.ravel(), values.shape, properties=properties)])], version)
    assert spec.observations[0].shape == rows.observations[0][0].shape
    np.testing.assert_array_equal(rows.observations[0][0], values.transpose(2, 0, 1) if channels_last else values)


@pytest.mark.parametrize(
    "agents, cause",
    [
        ([camera([3, 4, 5], b"GIF89a" * 9)], "not a PNG"),
        ([camera([3, 4, 5], FILES[0][:-20])], "cut short"),
        ([camera([3, 4, 5], FILES[0][:45] + bytes(9) + FILES[0][54:])], "eye, a PNG file is damaged"),
        ([camera([3, 4, 5], FILES[0][:16] + b"\x7f" * 8 + FILES[0][24:])], "should be 5x4"),
        ([camera([4, 4, 5], FILES[0])], "3 planes, and 4 are needed"),
        ([camera([2, 4, 5], FILES[0], [0, 0, 2])], "does not make 2 channels"),
        ([camera([1, 4, 5], FILES[0] * 2, [0, 0, 0])], "more planes"),
        ([camera([3, 10**5, 10**5], FILES[0])], "at most 67,108,864 values"),
        ([dict(observations=[floats([1, 2], [3])])], r"2 values for \[3\]"),
        ([dict(observations=[floats([1])]), dict(observations=[floats([1, 2])])], "need the same sensors"),
        ([dict(observations=[floats([1])]), dict(id=4)], "agent 4 has 0 sensors"),
        ([dict(id=7, observations=[floats([1, np.nan], name="ray")])], r"7 of A sent nan as value \[1\] of sensor ray"),
        ([dict(id=7, reward=np.inf)], "7 of A sent inf as its reward"),
    ],
)
def test_a_bad_observation_is_named(agents, cause):
    with pytest.raises(UnityError, match=cause):
        read(agents)


def test_a_mask_of_the_wrong_length_allows_everything():
    with pytest.warns(UserWarning, match="3 options, so its action mask of 2"):
        assert read([dict(mask=[True, False])], branches=(3,))[1].masks is None


def test_the_teams_of_a_brain_must_have_the_same_sensors():
    behaviors = Behaviors({}, 0, "3.0.0")
    behaviors.announce({f"A?team={team}": ActionLayout(1, ()) for team in range(3)})
    one, two = (listed([dict(observations=[floats(values)])]) for values in ([1], [1, 2]))
    assert len(behaviors.read({"A?team=0": one, "A?team=1": one})) == 2
    with pytest.raises(UnityError, match=r"A\?team=2 has .*float32 \[2\].* other agents named A have .*float32 \[1\]"):
        behaviors.read({"A?team=2": two})
