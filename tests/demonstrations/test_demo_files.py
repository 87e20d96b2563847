from pathlib import Path

import numpy as np
import pytest

from canter.demonstrations import DemonstrationError, as_demonstrations, read_demo
from canter.envs.unity_protocol.wire import Fields, read_varint
from tests.demonstrations.examples import demo_file, drawn, floats, row, tiny

SAMPLE = Path(__file__).parent / "format_1.demo"
RECORDED = [
    row(10, 0),
    row(11, 1, 0.5),
    row(12, 2, 1.0, done=True),
    row(20, 0, agent=2, forbidden=(0, 1, 0)),
    row(21, 2, 2.0, done=True, cut=True, agent=2),
    row(30, 0, agent=3),
]


def told(demos):
    return [
        (each.observations.ravel().tolist(), each.actions.ravel().tolist(), each.rewards.tolist(), each.terminated)
        for each in demos.episodes
    ]


def test_unitys_recorder_stores_each_action_a_record_late(tmp_path):
    demos = read_demo(path := demo_file(tmp_path / "a.demo", RECORDED, trailer=True))
    assert told(demos) == [([10, 11, 12], [1, 2], [0.5, 1], True), ([20, 21], [2], [2], False)]
    assert demos.episodes[1].action_masks[0].tolist() == [True, False, True]
    assert "next record, since Unity's recorder" in demos.notes[0]
    assert [episode[1] for episode in told(read_demo(path, alignment="same"))] == [[0, 1], [0]]
    never_closed = demo_file(tmp_path / "b.demo", RECORDED, count=0)
    assert told(read_demo(never_closed)) == told(demos)


def test_blank_first_actions_tell_where_the_trailer_is_gone(tmp_path):
    rows = [row(step, min(step, 2), done=step == 3, agent=agent) for agent in range(1, 6) for step in range(4)]
    assert told(read_demo(demo_file(tmp_path / "a.demo", rows)))[0][1] == [1, 2, 2]
    assert "nothing in the file tells" in read_demo(demo_file(tmp_path / "a.demo", rows[:4])).notes[0]


def test_an_old_ending_is_also_the_next_episodes_first_decision(tmp_path):
    rows = [row(10, 1), row(11, 2, 0.5), row(20, 1, 1.0, done=True), row(21, None, 2.0)]
    demos = read_demo(path := demo_file(tmp_path / "a.demo", rows))
    assert told(demos) == [([10, 11, 11], [1, 2], [0.5, 1], True), ([20, 21], [1], [2], False)]
    assert told(read_demo(path, done_starts_episode=False)) == [([10, 11, 20], [1, 2], [0.5, 1], True)]


def test_an_action_against_its_mask_counts_as_allowed(tmp_path):
    demos = read_demo(demo_file(tmp_path / "a.demo", [row(0, 1, forbidden=(1, 1, 0)), row(1, None)]))
    assert demos.episodes[0].action_masks[0].tolist() == [False, True, True]
    assert "against their masks" in demos.notes[1]


def test_the_stored_sample_is_read_and_written_again(tmp_path):
    assert read_demo(SAMPLE).fitted(tiny().observation_space, tiny().action_space).digest() == tiny().digest()
    tiny().save(tmp_path / SAMPLE.name)
    assert (tmp_path / SAMPLE.name).read_bytes() == SAMPLE.read_bytes()


def test_pairing_each_record_with_the_next_gives_the_steps_and_no_others():
    """As ML-Agents does. benchmarks/demo_files.py runs its real reader."""
    data, at, records = SAMPLE.read_bytes(), 33, []
    while at < len(data):
        size, at = read_varint(data, at)
        records.append(Fields(data[at : (at := at + size)]))
    steps = [
        (now.message(1).message(13).message(4).reals(1), now.message(2).integers(7), then.real(7), then.integer(8))
        for now, then in zip(records[1:], [record.message(1) for record in records[2:]])
    ]
    assert steps == [(floats(0), (1,), 0.5, 0), (floats(1), (2,), 1, 1), (floats(7), (0,), -1, 1)]


@pytest.mark.parametrize("lengths", [(3, 1, 2), (1,)])
def test_images_and_both_kinds_of_action_survive(tmp_path, lengths):
    demos = drawn(lengths=lengths)
    demos.save(path := tmp_path / "new" / "Ünïcödé and a long näme.DEMO")
    assert as_demonstrations(path).digest() == demos.fitted_to_brain().digest()


@pytest.mark.filterwarnings("ignore:.*mask")
def test_every_cut_and_every_changed_byte_is_an_error_or_is_read(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "bad.demo"
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(DemonstrationError, match=r"bad\.demo: (it is empty|in (its|record \d of 4).*)"):
            read_demo(path)
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            read_demo(path)
        except DemonstrationError as error:
            assert "bad.demo" in str(error)
            refused += 1
    assert refused > len(whole) / 3


@pytest.mark.parametrize(
    "rows, count, message",
    [
        ([row(0, 1), row(np.nan, 1), row(2, None)], None, "in record 1, .* sent nan"),
        ([row(0, 1), row(1, 3), row(2, None)], None, r"in record 1, the action \[3.0\]"),
        ([row(0, 1), row(1, None), row(2, None)], None, "record 1 has no action"),
        ([row(0, 1), row(1, 1), row(2, None)], 2, "bytes follow the 2 records"),
        ([row(0, 1), row(1, 1)], 2**30, "in record 2 of 1073741824, the file is cut short"),
        ([b"\x3d\0\0\0\0"] * 2, None, "recorded again"),
    ],
)
def test_a_fault_is_placed(tmp_path, rows, count, message):
    with pytest.raises(DemonstrationError, match=message):
        read_demo(demo_file(tmp_path / "a.demo", rows, count=count))


def test_a_folder_is_joined_in_order_and_a_stranger_is_named(tmp_path):
    demo_file(tmp_path / "b.demo", RECORDED, trailer=True)
    tiny().save(tmp_path / "a.demo")
    (tmp_path / "._a.demo").write_text("macOS")
    (tmp_path / "a.demo.meta").write_text("Unity")
    assert as_demonstrations(tmp_path).returns.tolist() == [1.5, -1, 1.5, 2]
    drawn().save(tmp_path / "c.demo")
    with pytest.raises(DemonstrationError, match=r"c\.demo with .*a\.demo"):
        as_demonstrations(tmp_path)


def test_nothing_is_replaced_unasked_or_by_half_a_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.demo").write_text("precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tiny().save(path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("canter.demonstrations.demo_writing._observations", lambda *_: 1 / 0)
        tiny().save(path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]
    tiny().save(path, overwrite=True)
    assert read_demo(path).n_steps == 3
    with pytest.raises(FileNotFoundError, match=r"b\.demo"):
        as_demonstrations(tmp_path / "b.demo")
