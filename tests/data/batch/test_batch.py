"""What a comparison of values with Tianshou's does not show: memory, gradients, limits, cost and messages."""

import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Independent, MultivariateNormal, Normal, Poisson

import canter.data
from canter.data import Batch, to_numpy, to_torch
from canter.data.batch.tree import MAX_DEPTH
from canter.nets.distributions.discrete import MaskableCategorical
from tests import oracles

SHARES_MEMORY = {
    "constructor": (lambda library, b: library.Batch(b), True),
    "constructor with copy": (lambda library, b: library.Batch(b, copy=True), False),
    "slice": (lambda _, b: b[:2], True),
    "list of rows": (lambda _, b: b[[0, 1]], False),
    "shallow copy": (lambda _, b: copy.copy(b), True),
    "deep copy": (lambda _, b: copy.deepcopy(b), False),
    "to_numpy": (lambda _, b: b.to_numpy(), False),
    "to_torch": (lambda _, b: b.to_torch(), False),
    "to_numpy_": (lambda _, b: b.to_numpy_() or b, True),
    "to_torch_": (lambda _, b: b.to_torch_() or b, True),
    "to_numpy of a dict": (lambda library, b: library.to_numpy(b.to_dict()), True),
    "to_torch of a dict": (lambda library, b: library.to_torch(b.to_dict()), False),
    "cat of one": (lambda library, b: library.Batch.cat([b]), False),
    "split": (lambda _, b: next(b.split(-1, shuffle=False)), False),
    "sum": (lambda _, b: b + 0, False),
    "sum in place": (lambda _, b: b.__iadd__(1), True),
    "empty": (lambda library, b: library.Batch.empty(b), False),
    "transform": (lambda _, b: b.apply_values_transform(lambda value: value), True),
}


@pytest.mark.parametrize("name", SHARES_MEMORY)
@pytest.mark.parametrize("peer", [False, True])
def test_memory_is_shared_where_tianshou_shares_it(name, peer):
    library = oracles.tianshou("data") if peer else canter.data
    operation, shares = SHARES_MEMORY[name]
    array, tensor = np.ones(3), torch.ones(3)
    result = operation(library, library.Batch(x=array, inner={"y": tensor}))
    assert np.shares_memory(to_numpy(result.x), array) == shares
    assert np.shares_memory(to_numpy(result.inner.y), tensor.numpy()) == shares


def test_converting_in_place_leaves_alone_a_nested_batch_that_others_hold():
    inner = Batch(x=[1])
    outer = Batch(inner=inner)
    outer.to_torch_()
    assert isinstance(outer.inner.x, torch.Tensor) and isinstance(inner.x, np.ndarray)


def test_a_read_only_or_byte_swapped_array_becomes_a_tensor_of_its_own():
    assert to_torch(np.arange(2, dtype=">i4")).tolist() == [0, 1]
    row = np.ones(2)
    to_torch(np.broadcast_to(row, (2, 2))).zero_()
    assert row.tolist() == [1, 1]


def test_gradients_pass_through_indexing_joining_and_arithmetic():
    weight = torch.ones(3, requires_grad=True)
    batch = Batch(x=weight * 1)
    joined = Batch.cat([batch[:2], (batch + batch) * 5]).to_torch()
    joined /= 2
    Batch.stack([joined, Batch(t=0)]).x.sum().backward()
    assert weight.grad.tolist() == [5.5, 5.5, 5]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: Categorical(logits=p * 100),
        lambda p: Categorical(probs=p.softmax(-1)),
        lambda p: MaskableCategorical(logits=p, masks=torch.tensor([[True, False, True]] * 4)),
        lambda p: Bernoulli(logits=p * 100),
        lambda p: Normal(p, 2.0),
        lambda p: Independent(Normal(p, p.exp()), 1),
        lambda p: MultivariateNormal(p, torch.eye(3)),
    ],
)
@pytest.mark.parametrize("index", [2, slice(1, 3), [3, 0], np.array([True, False, True, False])])
def test_the_rows_of_a_distribution_give_the_same_probabilities(make, index):
    dist = make(torch.linspace(-1, 1, 12).reshape(4, 3).requires_grad_())
    values = torch.zeros_like(dist.sample())
    batch = Batch(dist=dist, value=values)
    part = batch[index]
    found, expected = part.dist.log_prob(part.value), dist.log_prob(values)[index]
    assert found.shape == expected.shape and torch.allclose(found, expected, atol=1e-6)
    assert found.requires_grad
    assert part == batch[index] and part != batch
    assert [len(piece) for piece in batch.split(3)] == [3, 1]


def test_a_distribution_that_cannot_be_made_again_is_refused():
    class Squashed(Normal):
        def sample(self, sample_shape=()):
            return super().sample(sample_shape).tanh()

    for dist in (Poisson(torch.ones(2)), Squashed(torch.zeros(2), 1)):
        with pytest.raises(NotImplementedError, match=f"key 'dist'.*{type(dist).__name__}"):
            Batch(dist=dist)[0]


class Thing:
    def __init__(self, part):
        self.part, self.itself = part, self


@dataclass
class Record:
    part: object


@pytest.mark.parametrize("wrap", [Thing, Record, lambda part: {"k": [part]}, lambda part: Batch(k=part)])
def test_objects_are_compared_by_what_they_hold(wrap):
    def batch(last):
        return Batch(x=np.fromiter([None, wrap(np.array([1, last]))], object))

    assert batch(2) == batch(2) == pickle.loads(pickle.dumps(batch(2)))
    assert batch(2) != batch(3)


def test_every_kind_of_null_is_found():
    pandas = pytest.importorskip("pandas")
    items = [None, float("nan"), np.float32("nan"), complex("nan"), np.datetime64("NaT", "s"), pandas.NA, pandas.NaT]
    items += [0, "", "nan", float("inf"), [None], np.array([np.nan])]
    column = np.fromiter(items, object)
    assert Batch(x=column).isnull().x.tolist() == pandas.isnull(column).tolist() == [True] * 7 + [False] * 6


def nested(levels, wrap):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


def cyclic_dict():
    data = {}
    data["a"] = data["b"] = [data, data]
    return data


def cyclic_list():
    items = []
    items += [items, items]
    return {"a": items}


@pytest.mark.parametrize(
    "make",
    [
        cyclic_dict,
        cyclic_list,
        lambda: nested(MAX_DEPTH + 1, lambda value: {"a": value}),
        lambda: nested(5000, lambda value: {"a": [value]}),
        lambda: nested(5000, lambda value: Batch(a=value)),
        lambda: {"a": nested(5000, lambda value: [value])},
    ],
)
def test_endless_nesting_is_refused(make):
    for function in (Batch, to_numpy, to_torch, lambda data: Batch.stack([data]), Batch().update):
        with pytest.raises(ValueError, match=r"under 'a.*contains itself, or is nested more than the 64 levels"):
            function(make())


def test_a_batch_cannot_be_put_inside_itself():
    batch = Batch(inner={"x": [1]})
    for holder, value in [(batch, batch), (batch.inner, batch), (batch, {"deeper": batch})]:
        with pytest.raises(ValueError, match="cannot contain itself"):
            holder.loop = value
    assert batch == Batch(inner={"x": [1]})


WALKS = [len, repr, copy.deepcopy, pickle.dumps, to_torch, Batch.to_dict, Batch.dropnull, Batch.empty_]
WALKS += [lambda b: b == b, lambda b: b[0], lambda b: b + b, lambda b: b.shape, lambda b: b.__setitem__(0, {})]
WALKS += [lambda b: Batch.cat([b, b]), lambda b: Batch.stack([b, b])]


@pytest.mark.parametrize("walk", WALKS)
def test_the_deepest_batch_works_and_one_grown_deeper_from_inside_is_refused(walk):
    batch = tip = Batch()
    for _ in range(MAX_DEPTH - 1):
        tip.a = Batch()
        tip = tip.a
    tip.x = [1.0]
    walk(batch)
    tip.a = Batch(x=[1.0])
    with pytest.raises(ValueError, match="64 levels"):
        walk(batch)


@pytest.mark.parametrize("join", [Batch.cat, Batch.stack, Batch])
def test_joining_takes_work_in_proportion_to_the_batches(join):
    """Counts calls, of C functions too, which a busy machine does not change as it does a time."""

    def calls(count):
        parts = [Batch(x=[i], inner={"y": torch.ones(1), "z": ["a"] if i % 2 else {}}) for i in range(count)]
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(argument if event == "c_call" else None))
        try:
            joined = join(parts)
        finally:
            sys.setprofile(None)
        assert joined.x.ravel().tolist() == list(range(count))
        assert events.count(torch.cat) + events.count(torch.stack) == 1
        return len(events)

    assert calls(1000) < 10.5 * calls(100)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda b: b[2], IndexError),
        (lambda b: len(b[0]), TypeError),
        (lambda b: b / 2, TypeError),
        (lambda b: b.__setitem__(0, {"obs": {"x": [1, 2]}}), ValueError),
        (lambda b: Batch.cat([b, {"obs": {"x": [[1]]}}]), ValueError),
        (lambda b: Batch.cat([b, {"obs": {"y": [1]}}]), ValueError),
        (lambda b: Batch.stack([b, {"obs": {"y": [1]}}], 1), ValueError),
        (lambda b: Batch(obs={"x": ["a"]}).to_torch(), TypeError),
        (lambda b: Batch(obs={"x": [torch.ones(1), torch.ones(2)]}), TypeError),
    ],
)
def test_an_error_names_the_key(action, error):
    with pytest.raises(error, match=r"'obs\.x'"):
        action(Batch(obs={"x": [1, 2]}))


def test_a_subclass_stays_one():
    class Steps(Batch):
        pass

    steps = Steps(x=[1, 2])
    assert {type(result) for result in (steps[0], steps + 1, steps.to_torch(), copy.deepcopy(steps))} == {Steps}
    assert steps == Batch(x=[1, 2])


def test_every_name_of_the_package_is_found():
    assert all(getattr(canter.data, name).__name__ == name for name in canter.data.__all__)
    assert not hasattr(canter.data, "Bach")


def test_the_package_loads_nothing_until_a_name_is_used():
    script = "import sys, canter.data; assert not {'torch', 'pandas', 'deepdiff'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
