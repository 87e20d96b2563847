"""The quick ways into a program notice whatever the slow way would."""

import gc
import weakref

import numpy as np
import pytest
import torch

from canter import replay
from canter.replay.calling import make_matcher
from canter.replay.safety import probes
from canter.replay.safety.guards import Guards

A, B = np.zeros(2, np.float32), np.ones((1, 3), np.int64)
USUAL = A, 1, {"b": B, "c": (A, None)}


def test_a_matcher_gives_the_arrays_in_order():
    first, second, third = A + 1, B + 1, A + 2
    found = make_matcher(USUAL)((first, 1, {"b": second, "c": (third, None)}))
    assert [*map(id, found)] == [id(first), id(second), id(third)]


@pytest.mark.parametrize(
    "args",
    [
        USUAL[:2],
        (A[:1], *USUAL[1:]),  # which would be broadcast
        (A.astype(np.int32), *USUAL[1:]),
        (torch.zeros(2), *USUAL[1:]),
        (A, 2, USUAL[2]),
        (A, True, USUAL[2]),
        (A, 1, {"c": (A, None), "b": B}),
        (A, 1, {"b": B, "c": [A, None]}),
        (A, 1, {"b": B, "c": (A, A)}),
        (A, 1, {"b": B, "c": (A, None, None)}),
    ],
)
def test_a_matcher_refuses_any_other_form(args):
    assert make_matcher(USUAL)(args) is None


def test_nested_results_are_the_callers_own_and_a_dropped_program_is_freed_at_once():
    runtime = replay.Runtime("replay")
    step = runtime.step("nest", lambda x: (x + 1, ("name", x + 2), {"last": [x + 3]}))
    results = [step(A + number) for number in range(3)]
    for number, (first, (name, second), third) in enumerate(results):
        assert (first[0], name, second[0], third["last"][0][0]) == (number + 1, "name", number + 2, number + 3)
    gc.collect()
    program = weakref.ref(step.outcome.program)
    runtime.forget("nest")
    del step
    assert program() is None


class Base:
    shared = 1


class Holder(Base):
    def __init__(self):
        self.own, self.busy = 1, 0


def set_own(holder, value):
    holder.own = value


def set_in_base(holder, value):
    Base.shared = value


def set_in_class(holder, value):
    Holder.shared = value


@pytest.mark.parametrize("change", [set_own, set_in_base, set_in_class])
@pytest.mark.parametrize("is_read", [False, True])
def test_guards_that_skip_what_is_untouched_notice_each_change(change, is_read):
    probes.load_prober()
    holder, guards = Holder(), Guards()
    guards.entry(vars(holder), "own")
    guards.attribute(Holder, "shared")
    try:
        for _ in range(100):  # until the interpreter has specialised the assignments
            for value in (1, 2):
                holder.busy += 1
                change(holder, value)
                assert not is_read or value in (holder.own, holder.shared)  # a look-up gives the class a new version
                assert [guards.hold() for _ in range(3)] == [value == 1] * 3
    finally:
        Base.shared = 1
        if "shared" in vars(Holder):
            del Holder.shared


def test_a_class_attribute_that_is_computed_is_never_skipped():
    class Computed:
        answer = 1

        def __get__(self, instance, owner):
            return self.answer

    probes.load_prober()
    computed, guards = Computed(), Guards()
    guards.attribute(type("Owner", (), {"value": computed}), "value")
    assert all(guards.hold() for _ in range(4))
    computed.answer = 2
    assert not guards.hold()


def test_probes_are_skipped_until_their_class_changes():
    calls, home = [], type("Home", (), {"value": 1})

    def count():
        calls.append(1)

    check = probes.compile_probes(probes.unless_untouched(home, [(probes.Ask.RESULT, id(count), 0, id(None))]))
    for changes in (1, 2):
        home.value += 1
        assert home.value == changes + 1
        assert (check(), check(), len(calls)) == (0, 0, changes)
