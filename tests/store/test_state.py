import collections
import dataclasses
import enum
import io
import logging
import random
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter.store.archive import load_archive, save_archive
from canter.store.state import ResumeWarning, capture, capture_attributes, passed_over, restore, restore_attributes

pytestmark = pytest.mark.filterwarnings("error")
Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Item:
    weight: float
    next: object = None


class Thing(SimpleNamespace):
    pass


def carry(old, new, **options):
    """Through a file, which is opened without trust."""
    file = io.BytesIO()
    save_archive(file, "state", {"state": capture(old, None, **options)})
    file.seek(0)
    restore(new, load_archive(file, "state")["state"], None, **options)
    return new


def test_values_of_every_plain_kind_come_back():
    old = Thing(
        numbers=[0.5] * 20,
        huge=[1 << 70] * 20,
        mixed=[1, 2.0] * 10,
        singles=[np.float32(0.1)] * 20,
        recent=collections.deque([1, 2], maxlen=3),
        visits=collections.defaultdict(int, {(0, 1): 2}),
        counts=collections.Counter("aab"),
        seen={1, "a", (2, 3)},
        point=Point(1, [2]),
        phase=Phase.LATE,
        items=[Item(1.0), Item(2.0, Item(3.0))],
    )
    new = carry(old, Thing(phase=Phase.EARLY, items=[Item(0.0)], visits=None))
    assert new == old
    assert repr(vars(new)["singles"]) == repr(old.singles)
    assert (new.recent.maxlen, new.visits[9], type(new.point)) == (3, 0, Point)


def test_generators_go_on_in_place():
    def make(seed):
        kinds = np.random.default_rng, np.random.RandomState, random.Random, torch.Generator().manual_seed
        return Thing(each=[kind(seed) for kind in kinds], space=spaces.Discrete(1 << 20, seed=seed))

    def draws(thing):
        a, b, c, d = thing.each
        return a.random(), b.normal(), c.gauss(0, 1), torch.rand(1, generator=d).item(), thing.space.sample()

    old, new = make(0), make(1)
    draws(old)
    held = list(new.each)
    assert draws(carry(old, new)) == draws(old)
    assert all(a is b for a, b in zip(held, new.each))


def test_a_list_that_the_script_holds_is_refilled():
    history, fresh = [1, 2], []
    assert carry(Thing(history=history), Thing(history=fresh)).history is fresh
    assert fresh == history


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_constant_that_the_fresh_object_starts_from_is_left_alone(kind):
    start = kind([0, 0])
    new = carry(Thing(position=kind([3, 4])), Thing(position=start))
    assert (list(new.position), list(start)) == ([3, 4], [0, 0])


def test_what_was_one_object_is_one_and_what_was_two_is_two():
    one, other = np.ones(2), np.zeros(2)
    new = carry(Thing(a=one, b=one), Thing(a=np.zeros(2), b=np.zeros(2)))
    assert new.a is new.b
    new = carry(Thing(a=one, b=other), Thing(a=(same := np.full(2, 5.0)), b=same))
    assert (new.a.tolist(), new.b.tolist()) == ([1, 1], [0, 0])


def test_a_view_keeps_looking_at_its_memory():
    def make(value):
        memory = np.full(4, value)
        return Thing(part=memory[:2]), memory

    (old, _held), (new, memory) = make(1.0), make(0.0)
    carry(old, new)
    assert memory.tolist() == [1, 1, 0, 0]


def test_a_tensor_is_refilled_only_if_its_memory_has_another_name():
    old_memory, new_memory, constant = torch.ones(2), torch.zeros(2), torch.zeros(2)
    new = carry(Thing(tied=old_memory.detach(), own=torch.ones(2)), Thing(tied=new_memory.detach(), own=constant))
    assert new_memory.tolist() == new.own.tolist() == [1, 1]
    assert constant.tolist() == [0, 0]


def test_a_pytorch_without_its_private_count_of_holders_still_saves_tensors(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    with pytest.warns(ResumeWarning, match="which tensors share memory"):
        new = carry(Thing(own=torch.ones(2)), Thing(own=torch.zeros(2)))
    assert new.own.tolist() == [1, 1]


def test_a_long_chain_and_a_cycle_need_no_recursion():
    first = last = Item(0.0)
    for weight in range(3000):
        item = Item(float(weight))
        last.next, last = item, item
    last.next = first
    new = item = carry(first, Item(9.0))
    for _ in range(3000):
        item = item.next
    assert (item.weight, item.next is new) == (2999, True)


def test_what_belongs_to_the_process_stays():
    with tempfile.TemporaryFile() as old_file, tempfile.TemporaryFile() as file:
        old = Thing(file=old_file, log=logging.Logger("old"), shared=Thing(count=1))
        new = Thing(file=file, log=logging.Logger("new"), shared=Thing(count=0))
        assert "logging:Logger" in passed_over(capture(old, None))
        carry(old, new, apart=[old.shared, new.shared])
    assert (new.file, new.log.name, new.shared.count) == (file, "new", 0)


def test_a_class_can_take_over():
    class Own:
        _not_state = ("scratch",)

        def __init__(self, value):
            self.value = self.scratch = self.skipped = value

        def _capture_state(self, folder):
            return capture_attributes(self, folder, skip=["skipped"])

        def _restore_state(self, state, folder):
            restore_attributes(self, state, folder)
            self.was_told = True

    assert vars(carry(Thing(own=Own(1)), Thing(own=Own(0))).own) == dict(value=1, scratch=0, skipped=0, was_told=True)


def test_a_file_cannot_have_any_class_made():
    state = capture(Thing(item=Item(1.0)), None)
    state["nodes"][1]["class"] = "tempfile:TemporaryDirectory"
    with pytest.warns(ResumeWarning, match="Thing.item had become a TemporaryDirectory"):
        restore(new := Thing(item=None), state, None)
    assert new.item is None
