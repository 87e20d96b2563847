"""Each operation, and sequences of them, gives what Tianshou's `Batch` gives, or the same kind of error.

Inputs on which the two differ on purpose are left out here by name, and pinned in test_differences.py.
"""

import copy
import inspect
import operator
import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, event, given, note
from hypothesis import strategies as st

import canter.data as ours
from tests import oracles
from tests.data.batch import samples
from tests.data.batch.samples import ARRAYS, OBJECTS, ODD, TENSORS, Column, Raised, attempt, fill, is_batch, plain

theirs = oracles.tianshou("data")

SEEDS = st.integers(0, 3)
REGULAR = ARRAYS + TENSORS + OBJECTS
LAYOUTS = samples.layouts() | samples.layouts(ARRAYS + TENSORS) | samples.layouts(REGULAR + ODD)
NUMBERS = st.sampled_from([2, -1, 0, 0.5, True, np.float32(1.5), np.int64(3), 1j, [1], "2", None])


def agree(mine, expected):
    """Returns whether there was a result."""
    if isinstance(expected, Raised):
        assert isinstance(mine, Raised), f"Tianshou raises {expected}"
        # Tianshou trips over a value of the wrong type, where ours names it.
        assert mine.kind in ((TypeError, ValueError) if expected.kind is AttributeError else (expected.kind,)), (
            mine,
            expected,
        )
        return False
    assert not isinstance(mine, Raised), mine
    assert plain(mine) == plain(expected)
    return True


def on_both(function):
    return agree(attempt(function, ours), attempt(function, theirs))


def values_in(batch):
    for value in vars(batch).values():
        yield from values_in(value) if is_batch(value) else [value]


def holds(batch, test):
    return any(test(value) for value in values_in(batch))


def is_objects(value):
    return isinstance(value, np.ndarray) and value.dtype == object


def is_ragged(value):
    return is_objects(value) and any(isinstance(item, np.ndarray | list) for item in value.ravel())


def is_text(value):
    return isinstance(value, str)


def is_reread(value):
    """Tianshou reads values afresh when it copies them, and takes an empty array of objects for a list of no dicts."""
    return is_objects(value) and value.ndim > 0 and len(value) == 0


def twin(batch, library, seed=None):
    """Separate data in the same structure, past the constructor. A seed changes the order of the rows."""
    result = library.Batch()
    for key, value in vars(batch).items():
        if is_batch(value):
            value = twin(value, library, seed)
        elif seed and getattr(value, "ndim", 0):
            value = value[np.random.default_rng(seed).permutation(len(value))]
        vars(result)[key] = value if is_batch(value) else copy.deepcopy(value)
    return result


def rows_of(batch):
    rows = attempt(len, batch)
    return 1 if isinstance(rows, Raised) else rows


# An operation draws its arguments for a batch, and returns `step(library, batch)`, or None where the two differ.

OPERATIONS = {}


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


def copying(function):
    """For operations in which Tianshou copies the batch."""
    OPERATIONS[function.__name__] = lambda draw, batch: None if holds(batch, is_reread) else function(draw, batch)
    return function


@operation
def describe(draw, batch):
    reader = draw(st.sampled_from([len, bool, repr, list, lambda b: b.shape, lambda b: b.to_list_of_dicts()]))
    return lambda _, b: reader(b)


@operation
def as_a_dict(draw, batch):
    key, recursive = draw(st.sampled_from("abcz")), draw(st.booleans())
    return lambda _, b: [
        [list(b.keys()), list(b.get_keys()), list(b.values()), list(b.items()), dict(**b), b.to_dict(recursive)],
        [key in b, hasattr(b, key), b.get(key), b.get(key, 3), b.pop(key, 4), b.pop(key)],
    ]


@operation
def read_a_key(draw, batch):
    key = draw(st.sampled_from("abcd"))
    return lambda _, b: [b[key], getattr(b, key)]


@operation
def set_keys(draw, batch):
    layout, seed, way = draw(LAYOUTS), draw(SEEDS), draw(st.integers(0, 4))
    rows = rows_of(batch)

    def step(library, b):
        data = fill(layout, (rows,), seed)
        if way < 2:
            for key, value in data.items():
                (setattr, operator.setitem)[way](b, key, value)
        elif way < 4:
            b.update(data if way == 2 else library.Batch(data), a=[seed] * rows)
        else:
            b.update(**data)

    return step


@operation
def index(draw, batch):
    at = draw(samples.indices(rows_of(batch)))
    return None if holds(batch, is_text) else lambda _, b: b[at]


@copying
def assign(draw, batch):
    at, seed = draw(samples.indices(rows_of(batch))), draw(SEEDS)
    way = draw(st.sampled_from(["batch", "batch", "dict", "fewer keys", "more keys", "all rows", "number"]))
    source = attempt(lambda: twin(batch, ours, seed)[slice(None) if way == "all rows" else at])
    if isinstance(source, Raised):
        source = ours.Batch()
    # With two faults, such as a wrong shape and a value that has no rows, either may be found first.
    no_rows = holds(batch, lambda value: not isinstance(value, np.ndarray | torch.Tensor))
    if holds(source, is_reread) or (no_rows and len(list(values_in(batch))) > 1):
        return None

    def step(library, b):
        value = twin(source, library)
        if way == "fewer keys" and vars(value):
            vars(value).popitem()
        if way == "more keys":
            value.z = 1
        b[at] = {"dict": value.to_dict(), "number": 1}.get(way, value)

    return step


@copying
def arithmetic(draw, batch):
    names = ["add", "mul", "truediv", "iadd", "imul", "itruediv"]
    function, number = getattr(operator, draw(st.sampled_from(names))), draw(NUMBERS)
    return lambda _, b: function(b, number)


@copying
def add_a_batch(draw, batch):
    function, seed = draw(st.sampled_from([operator.add, operator.iadd])), draw(SEEDS)
    return lambda library, b: function(b, twin(batch, library, seed))


@copying
def compare(draw, batch):
    if holds(batch, is_ragged):
        return None
    seed = draw(SEEDS)
    change = draw(st.sampled_from([None, None, "to_torch_", "to_numpy_", "empty_", "popitem", "reverse", "cast"]))
    other = twin(batch, ours, seed)
    if change == "reverse":
        other = ours.Batch(dict(reversed(vars(other).items())))
    elif change == "cast":
        attempt(other.apply_values_transform, lambda value: np.asarray(value, np.float64), True)
    elif change:
        attempt(getattr(other, change))
    return lambda library, b: [b == twin(other, library), b != twin(other, library), b == b.to_dict()]


@copying
def convert(draw, batch):
    dtype = draw(st.sampled_from([None, torch.float32, torch.int64]))
    return draw(
        st.sampled_from(
            [
                lambda _, b: b.to_numpy(),
                lambda _, b: b.to_numpy_(),
                lambda _, b: b.to_torch(dtype),
                lambda _, b: b.to_torch_(dtype=dtype, device="cpu"),
                lambda library, b: library.to_numpy(b),
                lambda library, b: library.to_numpy(b.to_dict()),
                lambda library, b: library.to_torch(b, dtype),
                lambda library, b: library.to_torch(b.to_dict(), dtype),
                lambda library, b: library.to_torch_as(b, torch.zeros(1, dtype=dtype)),
            ]
        )
    )


@copying
def cat(draw, batch):
    seeds, in_place = draw(st.lists(SEEDS, max_size=3)), draw(st.booleans())
    way = draw(st.sampled_from(["batches", "batches", "dicts", "with an empty one", "reserved key", "other keys"]))
    key = draw(st.sampled_from("abcd"))
    if way == "reserved key" and (key not in batch or not is_even(batch)):
        return None
    if way == "other keys" and in_place and not rows_of(batch):
        return None

    def step(library, b):
        others = [twin(batch, library, seed) for seed in seeds]
        if way == "dicts":
            others = [other.to_dict() for other in others]
        elif way == "with an empty one":
            others.insert(1, library.Batch())
        elif others and way == "other keys":
            others[0].z = np.zeros(rows_of(batch))
        elif others and way == "reserved key":
            others[-1][key] = library.Batch()
        if in_place and way != "reserved key":
            return b.cat_(others)
        return library.Batch.cat([b, *others])

    return step


def is_even(batch):
    return len({len(value) if getattr(value, "ndim", 0) else None for value in values_in(batch)}) <= 1


@copying
def stack(draw, batch):
    seeds, in_place = draw(st.lists(SEEDS, max_size=2)), draw(st.booleans())
    fewest = min((getattr(value, "ndim", 0) for value in values_in(batch)), default=0)
    axis = draw(st.integers(-fewest - 1, fewest))

    def step(library, b):
        others = [twin(batch, library, seed) for seed in seeds]
        return b.stack_(others, axis) if in_place else library.Batch.stack([b, *others], axis)

    return step


@operation
def split(draw, batch):
    arguments = draw(st.sampled_from([2, 1, 3, 4, 6, -1, 0, -2])), draw(st.booleans()), draw(st.booleans())

    def step(_, b):
        np.random.seed(0)
        return list(b.split(*arguments))

    return None if arguments[0] == -1 and not rows_of(batch) else step


@copying
def empty(draw, batch):
    at, in_place = draw(st.none() | samples.indices(rows_of(batch))), draw(st.booleans())
    return lambda library, b: b.empty_(at) if in_place else library.Batch.empty(b, at)


@copying
def nulls(draw, batch):
    method = draw(st.sampled_from(["isnull", "hasnull"]))
    return None if holds(batch, torch.is_tensor) else lambda _, b: getattr(b, method)()


@copying
def dropnull(draw, batch):
    # Tianshou joins the rows end to end, in NumPy, which is right only for arrays with one axis.
    flat = not holds(batch, lambda value: getattr(value, "ndim", 0) > 1 or isinstance(value, torch.Tensor))
    return (lambda _, b: b.dropnull()) if flat and not holds(batch, is_ragged) else None


@copying
def transform(draw, batch):
    functions = [np.shape, np.atleast_1d, lambda value: None, lambda value: value * 2, lambda value: {"x": value}, str]
    function, in_place = draw(st.sampled_from(functions)), draw(st.booleans())
    return lambda _, b: b.apply_values_transform(function, in_place)


@operation
def set_array(draw, batch):
    rows, key = rows_of(batch), draw(st.sampled_from("abz"))
    beyond = [rows] if key not in batch or not rows else []  # with an array that does not fit, that is two faults
    at = draw(st.none() | st.lists(st.sampled_from([*range(rows), *beyond]), max_size=3) | st.just(slice(1, 3)))
    size = draw(st.sampled_from([rows, 2])) if at is None or isinstance(at, slice) else len(at)
    array = np.arange(size).astype(draw(st.sampled_from([bool, int, np.float32, object])))
    default = draw(st.sampled_from([None, 0, 1.5]))
    if not rows and (is_objects(array) or (key in batch and at)):
        return None
    return lambda _, b: b.set_array_at_key(array.copy(), key, at, default)


@copying
def duplicate(draw, batch):
    return draw(
        st.sampled_from(
            [
                lambda _, b: pickle.loads(pickle.dumps(b)),
                lambda _, b: copy.copy(b),
                lambda _, b: copy.deepcopy(b),
                lambda library, b: library.Batch(b),
                lambda library, b: library.Batch(b, copy=True),
                lambda library, b: library.Batch(list(b)),
            ]
        )
    )


@copying
def free_reserved_keys(draw, batch):
    return lambda _, b: b.replace_empty_batches_by_none()


def check(name, draw, batch):
    """Runs one operation on both, comparing the result and what is left of the batch. Returns the next batch."""
    before = twin(batch, ours)
    step = OPERATIONS[name](draw, before)
    if step is None:
        event(f"{name}: left out")
        return batch
    note(f"{name} of {batch}")
    peer = twin(batch, theirs)
    result = attempt(step, ours, batch)
    if agree(result, attempt(step, theirs, peer)):
        event(f"{name}: result")
        assert plain(batch) == plain(peer)
    else:
        event(f"{name}: error")
        assert plain(batch) == plain(before)
    return result if is_batch(result) else batch


@st.composite
def batches(draw):
    lead = draw(st.sampled_from([(3,), (3,), (5,), (2, 2), (1,), (0,), ()]))
    return ours.Batch(fill(draw(LAYOUTS), lead, draw(SEEDS)))


@pytest.mark.parametrize("name", OPERATIONS)
@given(batches(), st.data())
def test_an_operation(name, batch, data):
    check(name, data.draw, batch)


@given(batches(), st.lists(st.sampled_from(list(OPERATIONS)), min_size=3, max_size=10), st.data())
def test_a_sequence_of_operations(batch, names, data):
    for name in names:
        batch = check(name, data.draw, batch)


@given(LAYOUTS, st.sampled_from([(), (0,), (1,), (3,), (2, 2)]), SEEDS, st.booleans())
def test_construction_from_a_dict_and_from_keywords(layout, lead, seed, copied):
    assert on_both(lambda library: library.Batch(fill(layout, lead, seed), copy=copied))
    assert on_both(lambda library: library.Batch({"a": 1, "z": 2}, **fill(layout, lead, seed)))


@st.composite
def thinned(draw, layout):
    """The layout with some arrays left out or reserved. A nested batch stays, with at least one key."""
    kept = {}
    for key, part in layout.items():
        if not isinstance(part, Column):
            kept[key] = draw(thinned(part)) if part else {}
        elif (fate := draw(st.integers(0, 3))) < 3:
            kept[key] = part if fate < 2 else {}
    return kept or layout


@given(samples.layouts(ARRAYS + TENSORS + ("str", "None")), st.sampled_from([(), (2,)]), st.data())
def test_rows_with_missing_keys(layout, lead, data):
    parts = data.draw(st.lists(thinned(layout), min_size=1, max_size=4))
    container = data.draw(st.sampled_from([list, tuple, np.array]))
    axis = data.draw(st.sampled_from([0, 0, -1]))

    def rows():
        return container([fill(part, lead, seed) for seed, part in enumerate(parts)])

    assert on_both(lambda library: library.Batch(rows()))
    assert on_both(lambda library: library.Batch(info=rows()))
    on_both(lambda library: library.Batch.stack([library.Batch(row) for row in rows()], axis))


@given(LAYOUTS, st.data())
def test_rows_that_lack_a_whole_nested_batch(layout, data):
    has_it = data.draw(st.lists(st.booleans(), min_size=2, max_size=4))
    assume("objects" not in str(layout))  # single objects are of several types, and Tianshou keeps the first's dtype

    def rows():
        return [{"t": i} | ({"info": fill(layout, (), i)} if has else {}) for i, has in enumerate(has_it)]

    assert on_both(lambda library: library.Batch(rows()))


@given(st.lists(st.sampled_from(ARRAYS + TENSORS), min_size=2, max_size=3), st.sampled_from(["cat", "stack"]))
def test_joining_several_dtypes(kinds, method):
    parts = [{"a": Column(kind, (2,))} for kind in kinds]
    assert on_both(lambda library: getattr(library.Batch, method)([fill(part, (3,), 0) for part in parts]))


@given(
    st.sampled_from(REGULAR + ODD), st.sampled_from([(), (0,), (3,), (2, 2)]), st.sampled_from([None, torch.float16])
)
def test_converting_one_value(kind, shape, dtype):
    def value():
        return fill(Column(kind, shape), (), 0)

    on_both(lambda library: library.to_numpy(value()))
    on_both(lambda library: library.to_torch(value(), dtype))
    on_both(lambda library: library.to_torch_as(value(), dtype and torch.zeros(1, dtype=dtype)))


@pytest.mark.parametrize(
    "value",
    [
        {1: 2},
        {1, 2},
        range(3),
        b"bytes",
        len,
        int,
        [],
        [[], []],
        [None, 1],
        [2**70, 1],
        [[1], [2, 3]],
        [{"x": 1}, None],
        [[{"x": 1}], [{"x": 2}]],
        [{"x": [1]}, {"x": [1, 2]}],
        [{"x": None}, {"x": 1.5}],
        np.array({"x": 1}),
        np.array("word"),
        np.ma.array([1, 2], mask=[0, 1]),
        np.array([1, 2], "timedelta64[s]"),
        np.zeros(2, [("x", int), ("y", float)]),
        [np.zeros((2, 3)), np.zeros((3, 3))],
        [np.zeros((3, 2)), np.zeros((3, 3))],
        [torch.zeros(2), torch.zeros(3)],
        [torch.tensor(1.0), 2.0],
        [torch.zeros(2), None],
        [[torch.zeros(2)], [torch.zeros(2)]],
    ],
    ids=lambda value: type(value).__name__,
)
def test_storing_an_unusual_value(value):
    on_both(lambda library: library.Batch(a=value))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([1, None], [1.0, None]),
        ([True, None], [np.int64(1), None]),
        ([1, None], ["1", None]),
        (np.array([1], object), [1]),
        ("x", ["x"]),
        (None, [None]),
        (None, {}),
        ([np.nan], [np.nan]),
        (np.zeros((2, 1)), np.zeros(2)),
        (np.zeros(2, np.int32), np.zeros(2, np.int64)),
        (torch.zeros(2), np.zeros(2, np.float32)),
        ([object()], [object()]),
        ({1, 2}, {2, 1}),
    ],
)
def test_comparing_values_that_are_nearly_the_same(left, right):
    assert on_both(lambda library: library.Batch(a=left) == library.Batch(a=right))


def test_numpy_takes_the_mean_over_rows():
    assert on_both(lambda library: np.mean(library.Batch(a=[[1.0, 2.0], [3.0, 5.0]], b={"c": [1.0, 4.0]}, d={})))


def test_every_method_is_there_with_its_parameters():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    pairs = [(getattr(ours, name), getattr(theirs, name)) for name in ("to_numpy", "to_torch", "to_torch_as", "Batch")]
    methods = [name for name, _ in inspect.getmembers(theirs.Batch, inspect.isfunction) if name[0] != "_"]
    pairs += [(getattr(ours.Batch, name), getattr(theirs.Batch, name)) for name in methods]
    assert len(methods) > 20
    assert [parameters(mine) for mine, _ in pairs] == [parameters(peer) for _, peer in pairs]
