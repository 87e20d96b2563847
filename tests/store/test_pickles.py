"""The reader of pickles: what it gives for honest ones, and that others neither run code nor take the machine."""

import base64
import functools
import io
import json
import os
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict, deque

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import PPO
from canter.common import save_util
from canter.common.save_util import data_to_json, json_to_data, load_from_pkl
from canter.ops.schedules import ConstantSchedule, LinearSchedule
from canter.store.errors import ArchiveError, UntrustedError
from canter.store.lost import LostSchedule
from tests.store.peer_samples import actions_of, expected, file

RATE = 0.5


def unpickled(data, **options):
    return load_from_pkl(io.BytesIO(data), **options)


class Calls:
    def __init__(self, function, *args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced


def with_members(**members):
    """A real model's file, with some members replaced."""
    result = io.BytesIO()
    with zipfile.ZipFile(file("2.9.2", "ppo.zip")) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, members.get(name.replace(".", "_"), lambda same: same)(source.read(name)))
    return result


def with_attribute(name, value):
    entry = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    return with_members(data=lambda text: json.dumps(json.loads(text) | {name: entry}))


def torch_bytes(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_data_comes_back_as_python_would_give_it(protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid, np.asfortranarray(grid), grid.transpose(1, 0, 2), grid.astype(">f8"), np.zeros((0, 3)), grid > 5]
    arrays += [np.array(["ab", "c"]), np.asfortranarray([[{}, 1], [None, "x"]]), np.float32(1.5), np.array(2)]
    plain = [1 << 80, -3, 2.5, "é", b"\xff", b"", (1, (2,)), {1: {2}}, frozenset("a"), deque([1], 3), 1j, None]
    plain += [OrderedDict(b=1, a=2), np.float32, torch.nn.Tanh, torch.float16, torch.device("cpu"), torch.Size([2])]
    plain += [spaces.Dict([("z", spaces.Discrete(3, start=1)), ("a", spaces.MultiBinary([2, 2]))])]
    plain += [spaces.Tuple([spaces.Box(0, 255, (2,), np.uint8), spaces.MultiDiscrete([2, 3])])]
    tensor = torch.arange(12.0).reshape(3, 4)[1:, ::2]
    found = unpickled(pickle.dumps([arrays, plain, tensor], protocol))
    for array, wanted in zip(found[0], arrays, strict=True):
        np.testing.assert_array_equal(array, wanted)
        assert array.shape == wanted.shape and array.dtype.kind == wanted.dtype.kind
    assert found[1] == plain and list(found[1][-2]) == ["z", "a"] and found[2].equal(tensor)


@pytest.mark.parametrize("as_zip", [True, False])
def test_tensors_saved_from_a_gpu_load_in_both_of_torchs_formats(as_zip, monkeypatch):
    def from_gpu(data):
        weights = torch.load(io.BytesIO(data))
        with monkeypatch.context() as patch:
            patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
            result = torch_bytes(weights, _use_new_zipfile_serialization=as_zip)
        assert b"cuda:3" in result
        return result

    model, case = PPO.load(with_members(policy_pth=from_gpu)), expected("2.9.2")["ppo"]
    np.testing.assert_allclose(actions_of(model, case), case["actions"], atol=1e-5)


def escapes(path):
    direct = Calls(os.mkdir, path)
    return {
        "call": direct,
        "eval": Calls(eval, f"__import__('os').mkdir({path!r})"),
        "iterator": Calls(list, Calls(map, os.mkdir, [path])),
        "nested pickle": Calls(pickle.loads, pickle.dumps(direct)),
        "storage": Calls(torch.storage._load_from_bytes, pickle.dumps(direct)),
        "torch file in a storage": Calls(
            torch.storage._load_from_bytes, torch_bytes(direct, _use_new_zipfile_serialization=False)
        ),
        "in an array": np.array([direct]),
        "as a dtype": Calls(np.dtype, direct),
        "as a key": {direct: 1},
        "as a state": Calls(OrderedDict, [direct]),
        "allowed class": Calls(torch.nn.Linear, direct, 1),
    }


@pytest.mark.parametrize("way", escapes(""))
def test_nothing_runs(way, tmp_path):
    attack = escapes(str(tmp_path / "proof"))[way]
    for attempt in (
        lambda: unpickled(pickle.dumps(attack)),
        lambda: PPO.load(with_attribute("gamma", attack)),
        lambda: PPO.load(with_members(policy_pth=lambda _: torch_bytes({"weight": attack}))),
    ):
        with pytest.raises(ArchiveError):
            attempt()
    assert not (tmp_path / "proof").exists()


def test_nothing_is_imported_and_a_class_needs_the_right_base():
    with pytest.raises(UntrustedError, match="no imported module defines"):
        unpickled(b"\x80\x02cthis\nX\n.")
    assert "this" not in sys.modules
    for name, value in [("policy_class", torch.nn.Linear), ("policy_class", os.system), ("gamma", zipfile.ZipFile)]:
        with pytest.raises(UntrustedError, match=name):
            PPO.load(with_attribute(name, value))
    with pytest.raises(ArchiveError, match="sets the model's env"):
        PPO.load(with_attribute("env", "some_module:Some-v0"))


def test_trust_runs_what_the_file_asks_for(tmp_path):
    unpickled(pickle.dumps(Calls(os.mkdir, str(tmp_path / "proof"))), trust=True)
    assert (tmp_path / "proof").exists()

    class Local(torch.nn.Module):
        def forward(self, x):
            return super().__repr__(), x * RATE

    data = cloudpickle.dumps([Local(), functools.partial(torch.nn.LeakyReLU, 0.2), lambda x: np.sqrt(x)])
    module, leaky, root = unpickled(data, trust=True)
    assert module(4) == ("Local()", 2) and leaky().negative_slope == 0.2 and root(9) == 3


def doubled(times):
    value = ("x" * 10,)
    for _ in range(times):
        value = (value, value)
    return value


def array_with(shape, dtype, contents):
    return Calls(
        np.ndarray.__reduce__(np.zeros(0))[0], np.ndarray, (0,), b"b", state=(1, shape, dtype, False, contents)
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x05\x96" + struct.pack("<Q", 1 << 40) + b".", "truncated"),
        (b"\x80\x04\x8d" + struct.pack("<Q", 1 << 40) + b".", "truncated"),
        (b"\x80\x04]", "truncated"),
        (b"\x80\x04})" + b"\x85" * 50_000 + b"Ns.", "nests deeper"),
        (b"\x80\x04" + b"(" * 200_000, "nests deeper"),
        (b"\x80\x04" + b"]" * 200_000 + b".", "objects"),
        (b"\x80\x04N" + b"\x94" * 200_000 + b".", "objects"),
        (b"\x80\x04]\x94h\x00a.", "contains itself"),
        (b"\x80\x02\x82\x01.", "instruction"),
        (pickle.dumps(doubled(50)), "would expand"),
        (pickle.dumps([np.zeros(100_000)] * 10_000), "would expand"),
        (pickle.dumps(torch.zeros(1).expand(1 << 20, 1 << 20)), "would expand"),
        (pickle.dumps(Calls(bytearray, 1 << 40)), "bytearray"),
        (pickle.dumps(Calls(np.ndarray, (1 << 40,))), "ndarray"),
        (pickle.dumps(array_with((1 << 40,), np.dtype("f8"), b"12345678")), "reshape"),
        (pickle.dumps(array_with((1 << 40, 0), np.dtype("f8"), b"")), "empty array"),
        (pickle.dumps(array_with((1,), np.dtype("O"), b"12345678")), "not of its type"),
        (pickle.dumps(np.zeros(1, [("a", "O")])), "other than numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_file_cannot_ask_for_much(data, cause):
    with pytest.raises(ArchiveError, match=cause):
        unpickled(data)


def test_a_torch_file_cannot_reach_outside_its_storage_or_inflate():
    storage = torch.zeros(2)._typed_storage()
    beyond = Calls(torch._utils._rebuild_tensor_v2, storage, 1, (5,), (1,), False, OrderedDict())
    with pytest.raises(ArchiveError, match="out of bounds"):
        PPO.load(with_members(policy_pth=lambda _: torch_bytes({"weight": beyond})))
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("archive/data/0", bytes(20 << 20))
    with pytest.raises(ArchiveError, match="would expand"):
        PPO.load(with_members(policy_pth=lambda _: bomb.getvalue()))


def test_damage_anywhere_is_an_archive_error():
    data, generator, refused = file("1.6.2", "dqn_buffer.pkl").read(), np.random.default_rng(0), 0
    for place in generator.integers(2, 900, 150):
        try:
            unpickled(data[:place] + generator.bytes(1) + data[place + 1 :])
        except ArchiveError:
            refused += 1
    assert refused > 50


def closure(start, end):
    def schedule(p):
        """A docstring moves the constants along."""
        return end + (start - end) * p

    return schedule


def as_read(function):
    return json_to_data(data_to_json({"learning_rate": function}))["learning_rate"]


@pytest.mark.parametrize(
    "function", [lambda _: 3e-4, lambda p: p, lambda p: 1 - p / 4, lambda p: RATE * (2 - p), closure(np.float64(3), 1)]
)
def test_a_straight_line_is_read_from_bytecode(function):
    schedule = as_read(function)
    assert type(schedule) in (ConstantSchedule, LinearSchedule)
    assert [schedule(p) for p in (0, 0.3, 1)] == pytest.approx([function(p) for p in (0, 0.3, 1)], abs=1e-15)


@pytest.mark.parametrize(
    "function",
    [
        *(lambda p: p * p, lambda p: p**2, lambda p: 1 / (p + 1), lambda p: p // 0.5, lambda p: max(p, 0.5)),
        *(lambda p: 1 if p > 0.5 else 2, lambda p, k=2: p * k, lambda p: p * np.pi, lambda p: 0 * (p * p), os.getpid),
        closure([1], 2),
    ],
)
def test_nothing_else_is_guessed_at(function):
    assert type(as_read(function)) is LostSchedule


def test_loose_values_and_the_parts_of_a_model_go_through_files(tmp_path):
    save_util.save_to_pkl(tmp_path / "value", {"a": np.arange(3), "call": functools.partial(max, 2)})
    with pytest.raises(UntrustedError, match=r"value\.call"):
        load_from_pkl(tmp_path / "value")
    assert load_from_pkl(tmp_path / "value.pkl", trust=True)["call"](1) == 2

    data, parameters, variables = save_util.load_from_zip_file(file("2.0.0", "ppo.zip"))
    assert data["n_steps"] == 8 and list(parameters) == ["policy", "policy.optimizer"]
    save_util.save_to_zip_file(tmp_path / "model", data | {"gamma": 0.5}, parameters, variables)
    model, case = PPO.load(tmp_path / "model"), expected("2.0.0")["ppo"]
    np.testing.assert_allclose(actions_of(model, case), case["actions"], atol=1e-5)
    assert model.gamma == 0.5 and save_util.load_from_zip_file(tmp_path / "model", load_data=False)[0] is None
