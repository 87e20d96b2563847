"""Where `Batch` departs from Tianshou's on purpose, as docs/batch.md lists: our answer, and that theirs is another."""

import pickle
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.distributions import Beta, Normal

import canter.data
from canter.data import Batch
from tests import oracles
from tests.data.batch.samples import Raised, attempt, plain


def objects(*items):
    return np.fromiter(items, object, len(items))


def shared_array_plus_one(B):
    array = np.zeros(2)
    batch = B(obs=array, obs_next=array)
    batch += 1
    return (batch + 1).obs


def overlapping_views_doubled(B):
    array = np.ones(3)
    batch = B(obs=array[:-1], obs_next=array[1:])
    batch *= 2
    return array


def after(batch, method, *arguments):
    """The batch after a call, which may fail."""
    attempt(getattr(batch, method), *arguments)
    return batch


def with_gradients():
    return torch.ones(2, requires_grad=True) * 2


TIMES = np.array(["2020-01-01"], "datetime64[ns]")

WRONG_THERE = {
    "an empty dict keeps its row": (lambda B: B(info=[{}, {"x": 1}, {}]).info.x, np.array([0, 1, 0])),
    "a key of some rows takes a dtype for all": (
        lambda B: B([{"x": 1, "t": 0}, {"t": 1}, {"x": 2.5, "t": 2}]).x,
        np.array([1, 0, 2.5]),
    ),
    "so it does in cat": (
        lambda B: B.cat([B(x=[1], t=[0]), B(x={}, t=[1]), B(x=[2.5], t=[2])]).x,
        np.array([1, 0, 2.5]),
    ),
    "a key of some rows is not broadcast": (
        lambda B: B([{"x": [1, 2]}, {"t": 1}, {"x": [3]}]).x,
        objects(np.array([1, 2]), None, np.array([3])),
    ),
    "numbers beside strings stay numbers": (lambda B: B(x=[1, "a"]).x, objects(1, "a")),
    "so they do in rows": (lambda B: B([{"x": 1}, {"x": "a"}]).x, objects(1, "a")),
    "times stay times": (lambda B: B(x=TIMES).x, objects(TIMES[0])),
    "any mapping is a nested batch": (lambda B: B(x=UserDict(y=[1])).x, Batch(y=[1])),
    "data without a key is refused": (lambda B: B([1, 2]), TypeError),
    "update refuses other keys than strings": (lambda B: B().update({1: 2}), AssertionError),
    "a string has no rows": (lambda B: B(x=[1], name="pong")[0], IndexError),
    "a tensor of one index keeps the axis": (lambda B: B(x=[5, 6])[torch.tensor([1])].x, np.array([6])),
    "addition matches keys by name": (lambda B: (B(x=[1], y=[10]) + B(y=[10], x=[1])).x, np.array([2])),
    "addition refuses other keys": (lambda B: B(x=[1]) + B(y=[1]), ValueError),
    "an array under two keys changes once": (shared_array_plus_one, np.full(2, 2.0)),
    "so do views that overlap": (overlapping_views_doubled, np.full(3, 2.0)),
    "cat_ pads its own key": (lambda B: after(B(x=[1], t=[0]), "cat_", B(x={}, t=[1])).x, np.array([1, 0])),
    "stack_ pads its own key": (lambda B: after(B(x=[1, 2]), "stack_", [B(t=1)]).x, np.array([[1, 2], [0, 0]])),
    "stack refuses an axis out of range": (lambda B: B.stack([B(x=[1]), B(x=[2])], 3), ValueError),
    "dropnull keeps the shape of a row": (lambda B: B(x=[[1, 2], [np.nan, 4]]).dropnull().x, np.array([[1.0, 2]])),
    "NaN is found in tensors": (lambda B: B(x=torch.tensor([1, np.nan])).isnull().x, np.array([False, True])),
    "dropnull keeps tensors": (lambda B: B(x=torch.tensor([1, np.nan])).dropnull().x, torch.ones(1)),
    "a new array of strings is padded with None": (
        lambda B: after(B(t=[0, 1]), "set_array_at_key", np.array(["a"]), "x", [0]).x,
        objects("a", None),
    ),
    "a key named copy is pickled": (lambda B: pickle.loads(pickle.dumps(B({"copy": [1]}))), Batch({"copy": [1]})),
    "a copy of no strings is an array": (lambda B: B(x=["a"])[:0].to_numpy().x, objects()),
    "keys with two underscores are compared": (lambda B: B({"__x": 1}) == B({"__x": 2}), False),
    "so are the shapes of empty arrays": (lambda B: B(x=np.zeros((0, 2))) == B(x=np.zeros(0)), False),
    "a list of tensors and arrays is refused": (lambda B: B(x=[torch.ones(1), np.ones(1)]), TypeError),
    "dicts that were objects stack as objects": (lambda B: B([B(x=[{"k": 1}, None])[0]]).x, objects({"k": 1})),
    "a failed assignment changes nothing": (
        lambda B: after(B(x=[1, 2], y=[3, 4]), "__setitem__", 0, {"x": 9, "y": [9, 9]}).x,
        np.array([1, 2]),
    ),
    "nor does failed arithmetic": (lambda B: after(B(x=[1.0], y=[1]), "__imul__", 0.5).x, np.ones(1)),
    "copy gives a batch": (lambda B: B(x=[1]).copy(), Batch(x=[1])),
}

ERRORS_THERE = {
    "tensors with gradients are converted": (lambda B: B(x=with_gradients()).to_numpy().x, np.full(2, 2, np.float32)),
    "and compared": (lambda B: B(x=with_gradients()) == B(x=with_gradients()), True),
    "rows of several lengths are compared": (
        lambda B: B(x=[np.ones(2), np.ones(3)]) == B(x=[np.ones(2), np.ones(3)]),
        True,
    ),
    "a reversed array becomes a tensor": (lambda B: after(B(x=[1, 2])[::-1], "to_torch_").x, torch.tensor([2, 1])),
    "a distribution has a length": (lambda B: len(B(dist=Normal(torch.zeros(3), 1))), 3),
    "more distributions have rows": (lambda B: B(dist=Beta(torch.ones(3), 1))[0].dist.mean, torch.tensor(0.5)),
    "a nested batch of some rows has several sets of keys": (
        lambda B: B([{"info": {"x": 1}}, {"t": 1}, {"info": {"y": 2}}]).info,
        Batch(x=[1, 0, 0], y=[0, 0, 2]),
    ),
    "any shapes stack as objects": (lambda B: B.stack([B(x=np.ones((2, 1))), B(x=np.ones((2, 3)))]).x.shape, (2,)),
    "a new key takes rows with axes": (
        lambda B: after(B(t=[0, 1]), "set_array_at_key", np.ones((1, 2)), "x", [1], 0).x,
        np.array([[0.0, 0], [1, 1]]),
    ),
    "no rows split into no pieces": (lambda B: list(B().split(-1)), []),
    "a key may be named as a method": (lambda B: B({"items": [1, 2], "keys": [3, 4]})[1]["items"], np.int64(2)),
}
CASES = WRONG_THERE | ERRORS_THERE


def outcome(case, library):
    result = attempt(case, library.Batch)
    return plain(result.kind if isinstance(result, Raised) else result)


@pytest.mark.parametrize("name", CASES)
def test_our_answer(name):
    case, expected = CASES[name]
    assert outcome(case, canter.data) == plain(expected)


@pytest.mark.parametrize("name", CASES)
def test_tianshou_gives_another(name):
    case, expected = CASES[name]
    assert outcome(case, oracles.tianshou("data")) != plain(expected)


def test_stack_leaves_out_a_batch_with_no_keys_as_tianshou_does_but_says_so():
    with pytest.warns(UserWarning, match="later rows move up"):
        assert Batch.stack([{}, {"x": 1}]).x.tolist() == [1]


def test_to_torch_leaves_the_dtype_of_an_array_as_tianshou_does_but_says_so():
    batch = Batch(x=np.zeros(1), y=torch.zeros(1, dtype=torch.float64), z=np.zeros(1, np.float32))
    with pytest.warns(UserWarning, match="arrays at 'x' keep their dtype"):
        converted = batch.to_torch(torch.float32)
    assert (converted.x.dtype, converted.y.dtype) == (torch.float64, torch.float32)
    assert batch.to_torch().to_torch(torch.float32).x.dtype == torch.float32
