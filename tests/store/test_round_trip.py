import enum
import io
import json
import math
import zipfile
from collections import OrderedDict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from canter.ops.schedules import ConstantSchedule, FloatSchedule, LinearSchedule, TableSchedule
from canter.store.archive import load_archive, save_archive
from canter.store.errors import UntrustedError

SAMPLE = Path(__file__).with_name("format_1.zip")


class Unit(enum.Enum):
    STEP = "step"


class Every(NamedTuple):
    count: int
    unit: Unit


def saved(values, **options):
    file = io.BytesIO()
    save_archive(file, "test", values, **options)
    return file


def round_trip(value, **options):
    return load_archive(saved({"value": value}, **options), "test")["value"]


def described(value):
    """Everything that must survive, as plain data that `==` can compare (NaN included)."""
    if isinstance(value, torch.Tensor):
        contents = value.detach().to(torch.complex128).tolist()
        detail = (value.dtype, value.shape, value.requires_grad, repr(contents))
    elif isinstance(value, np.ndarray | np.generic):
        detail = (value.dtype, value.shape, repr(value.tolist()))
    elif isinstance(value, spaces.Dict | spaces.Tuple):
        detail = described(value.spaces)
    elif isinstance(value, spaces.Space):
        names = ("shape", "dtype", "low", "high", "n", "nvec", "start")
        detail = [described(getattr(value, name, None)) for name in names]
    elif isinstance(value, dict):
        detail = [(described(key), described(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple | deque):
        detail = ([described(item) for item in value], getattr(value, "maxlen", None))
    elif isinstance(value, set | frozenset):
        detail = sorted(map(repr, value))
    elif isinstance(value, np.random.Generator):
        detail = described(value.bit_generator.state)
    elif isinstance(value, torch.Generator):
        detail = value.get_state().tolist()
    else:
        detail = repr(value)
    return type(value), detail


TORCH_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]
TORCH_DTYPES += [torch.int64, torch.int8, torch.uint8, torch.bool]
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
dtypes = hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes() | hnp.array_dtypes(max_size=2)
arrays = hnp.arrays(dtypes, shapes)


@st.composite
def tensors(draw):
    base = torch.tensor(draw(hnp.arrays(np.int8, shapes))).to(draw(st.sampled_from(TORCH_DTYPES)))
    views = (
        [base, base.expand(2, *base.shape), base.conj(), base.flatten()[1::2], base.permute(*range(base.ndim)[::-1])]
        if base.ndim
        else [base]
    )
    tensor = draw(st.sampled_from(views))
    return tensor.detach().requires_grad_() if tensor.dtype == torch.float32 and draw(st.booleans()) else tensor


small = st.integers(1, 4)
leaf_spaces = st.one_of(
    st.builds(
        spaces.Box, st.just(0), small, st.lists(small, max_size=3).map(tuple), st.sampled_from([np.uint8, np.float64])
    ),
    st.builds(lambda n: spaces.Box(-np.inf, np.arange(n, dtype=np.float32)), small),
    st.builds(spaces.Discrete, small, start=st.integers(-3, 3), dtype=st.sampled_from([np.int64, np.int8])),
    st.builds(lambda n: spaces.MultiDiscrete([[n, 2], [3, 4]], np.int32, start=[[-n, 0], [1, 2]]), small),
    st.builds(spaces.MultiBinary, small | st.lists(small, min_size=1, max_size=2)),
)
any_space = st.recursive(
    leaf_spaces,
    lambda inner: (
        st.lists(inner, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3).map(lambda d: spaces.Dict(list(d.items())))
    ),
    max_leaves=4,
)
atoms = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.sampled_from(["$", '\\"[', 2**200])
)
keys = atoms | st.tuples(atoms, atoms)
leaves = st.one_of(
    atoms,
    st.floats(),
    st.complex_numbers(),
    st.just(Path("runs/a b")),
    arrays,
    arrays.map(np.transpose),
    dtypes,
    hnp.scalar_dtypes().flatmap(hnp.from_dtype),
    tensors(),
    st.sampled_from([*TORCH_DTYPES, torch.device("cuda:1"), torch.Size([2, 3]), torch.nn.ReLU, np.float32, float]),
    any_space,
    st.sets(keys, max_size=3),
    st.frozensets(keys, max_size=3),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(deque, st.lists(inner, max_size=3), st.none() | small),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


@settings(max_examples=max(200, settings().max_examples))
@given(values)
def test_values_come_back_the_same_without_trust(value):
    assert described(round_trip(value)) == described(value)


@given(any_space)
def test_spaces_come_back_equal(space):
    assert round_trip(space) == space


@given(tensors())
def test_tensors_of_any_dtype_and_layout_come_back_the_same(tensor):
    assert described(round_trip(tensor)) == described(tensor)


def test_unbounded_integer_box_stays_unbounded():
    box = round_trip(spaces.Box(0, np.inf, (2,), np.int32))
    assert box.is_bounded("below") and not box.is_bounded("above")


def test_enums_named_tuples_and_object_arrays_are_data():
    every, objects = round_trip([Every(4, Unit.STEP), np.array([[{"a": 1}, None]])])
    assert type(every) is Every and every == (4, Unit.STEP)
    assert objects.dtype == object and objects.tolist() == [[{"a": 1}, None]]


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_numpy_generators_carry_on_where_they_were(bits):
    generator = np.random.Generator(getattr(np.random, bits)(3))
    generator.random(5, np.float32), generator.spawn(1)
    twin = round_trip(generator)
    assert twin.random(5, np.float32).tolist() == generator.random(5, np.float32).tolist()
    assert twin.spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_torch_generator_carries_on_where_it_was():
    generator = torch.Generator().manual_seed(1)
    torch.randn(3, generator=generator)
    assert torch.equal(torch.randn(3, generator=round_trip(generator)), torch.randn(3, generator=generator))


def test_a_shared_layer_is_stored_once_and_keeps_its_version():
    layer = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.BatchNorm1d(1))
    state = torch.nn.Sequential(layer, layer, layer).state_dict()
    assert len(saved(state).getvalue()) < 1.5 * layer[0].weight.nbytes
    assert described(round_trip(state)) == described(state)
    assert round_trip(state)._metadata["0.1"] == {"version": 2}


def test_other_tools_can_read_the_members():
    weight = torch.arange(6.0).reshape(2, 3).T.bfloat16()
    file = saved({"net": {"weight": weight}, "odd": np.array(["abc"]), "n": np.arange(3), "x": [math.nan, -math.inf]})
    with zipfile.ZipFile(file) as members:
        manifest = json.loads(members.read("canter.json"), parse_constant=pytest.fail)
        read = safetensors.torch.load(members.read("tensors.safetensors"))
    assert (manifest["version"], manifest["kind"]) == (1, "test")
    assert torch.equal(read["net/weight"], weight) and read["n"].tolist() == [0, 1, 2]


def test_members_past_the_zip32_limit_work(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)  # 2 GB, for the price of a few kilobytes
    monkeypatch.setattr("canter.store.tensors._CHUNK", 333)
    tensor = torch.arange(2000.0)
    assert torch.equal(round_trip([tensor, tensor + 1])[1], tensor + 1)


def test_a_schedule_becomes_a_table_that_further_saves_leave_alone():
    first = saved({"rate": lambda p: math.cos(p) + (p > 0.3)}, schedules=["rate"])
    table = load_archive(first, "test")["rate"]
    assert table(0.7) == pytest.approx(math.cos(0.7) + 1, rel=1e-5) and table.__name__ == "<lambda>"
    assert saved({"rate": table}, schedules=["rate"]).getvalue() == first.getvalue()


def test_a_function_is_a_schedule_only_where_it_is_said_to_be():
    assert round_trip({"deep": FloatSchedule(lambda p: 2 * p)})["deep"](0.25) == 0.5
    assert round_trip(lambda progress_remaining: 2 * progress_remaining)(0.25) == 0.5
    with pytest.raises(UntrustedError):
        round_trip(lambda x: 2 * x)


def test_saving_does_not_move_on_a_schedule_that_counts_its_calls():
    class Halving:
        value = 1.0

        def __call__(self, _):
            self.value /= 2
            return self.value

    def closure(_):
        nonlocal calls
        calls += 1
        return calls

    halving, calls = Halving(), 0
    assert [round_trip(FloatSchedule(schedule))(0.1) for schedule in (halving, closure)] == [0.5, 1.0]
    assert (halving.value, calls) == (1.0, 0)


def sample_values():
    """What format_1.zip holds. The file is never written again: it stands for the files that users have."""
    return {
        "plain": [None, True, -3, 2**70, 0.5, math.inf, math.nan, 1j, "é", b"\x00\xff", Path("runs/one")],
        "containers": [(1,), {2}, frozenset({3}), deque([4], 5), {(6, 7): 8}, {"$": 9}, OrderedDict(b=1, a=2)],
        "numpy": [np.arange(4, dtype=np.int16).reshape(2, 2), np.float32(1.5), np.str_("a"), np.dtype("u1")],
        "objects": np.array([None, 1]),
        "generator": np.random.Generator(np.random.PCG64(7)),
        "torch": [torch.ones(2).bfloat16(), torch.nn.Parameter(torch.ones(1)), torch.int8, torch.device("cpu")],
        "size": torch.Size([1]),
        "spaces": spaces.Dict(
            [
                ("z", spaces.Tuple([spaces.Box(-1, np.inf, (2,)), spaces.Discrete(3, start=-1)])),
                ("a", spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.MultiBinary([2, 2])])),
            ]
        ),
        "schedules": [
            FloatSchedule(0.2),
            ConstantSchedule(1),
            LinearSchedule(1, 0, 0.5),
            TableSchedule([0, 1], [2, 3]),
        ],
        "classes": [torch.nn.Tanh, torch.optim.Adam],
    }


def test_a_file_in_format_1_still_opens():
    assert described(load_archive(SAMPLE, "sample")) == described(sample_values())
