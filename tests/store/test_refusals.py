"""Files that must not load, or not without trust."""

import importlib
import io
import json
import pickle
import sys
import tracemalloc
import types
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from canter.ops.schedules import LinearSchedule
from canter.store.archive import load_archive, save_archive
from canter.store.errors import ArchiveError, UntrustedError


def saved(**values):
    file = io.BytesIO()
    save_archive(file, "test", values)
    return file


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return file


def members_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edited(file, **changes):
    members = members_of(file)
    return zipped(members | {"canter.json": json.dumps(json.loads(members["canter.json"]) | changes)})


def naming(name):
    return edited(saved(), values={"cls": {"$": "class", "name": name}})


def test_a_pickle_runs_only_with_trust(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    file = saved(options={"extra": [Marker()]})
    with pytest.raises(UntrustedError, match=r"Marker.*custom_objects=\{'options.extra.0'.*trust=True"):
        load_archive(file, "test")
    for key, result in [("options", 1), ("extra", {"extra": 1}), ("options.extra.0", {"extra": [1]})]:
        assert load_archive(file, "test", custom_objects={key: 1}, trust=True) == {"options": result}
    assert not (tmp_path / "ran").exists()
    load_archive(file, "test", trust=True)
    assert (tmp_path / "ran").exists()


def test_a_top_level_replacement_leaves_its_nested_namesakes_alone():
    loaded = load_archive(saved(gamma=1, buffer={"gamma": 2}), "test", custom_objects={"gamma": 3})
    assert loaded == {"gamma": 3, "buffer": {"gamma": 2}}


def test_a_class_is_found_only_once_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text("import torch\nclass Swish(torch.nn.Module): pass")
    monkeypatch.syspath_prepend(tmp_path)
    file = saved(cls=importlib.import_module("my_layers").Swish)
    del sys.modules["my_layers"]
    with pytest.raises(UntrustedError, match="my_layers:Swish"):
        load_archive(file, "test")
    assert "my_layers" not in sys.modules
    assert load_archive(file, "test", trust=True)["cls"] is sys.modules["my_layers"].Swish
    assert load_archive(file, "test")["cls"] is sys.modules.pop("my_layers").Swish


def test_trust_brings_back_a_class_from_a_script_that_is_gone():
    file = saved(cls=type("Gone", (nn.Module,), {"__module__": "__main__", "width": 7}))
    with pytest.raises(UntrustedError, match="__main__:Gone"):
        load_archive(file, "test")
    assert load_archive(file, "test", trust=True)["cls"].width == 7


def test_classes_made_by_one_function_are_told_apart():
    def make():
        class Local(nn.Module):
            pass

        return Local

    classes = [make(), make()]
    assert load_archive(saved(classes=classes), "test")["classes"] == classes
    with pytest.raises(UntrustedError):  # as another process would see it: two candidates, and no token
        load_archive(naming(f"{__name__}:{classes[0].__qualname__}"), "test")


def test_a_class_must_derive_from_the_base_expected_in_its_place():
    file = saved(options={"deep": {"optimizer_class": [nn.ReLU]}})
    with pytest.raises(UntrustedError, match=r"torch.nn:ReLU, which does not derive from torch.optim:Optimizer"):
        load_archive(file, "test", expected={"optimizer_class": torch.optim.Optimizer})
    for cls in (io.StringIO, dict, torch.fx.GraphModule):
        with pytest.raises(UntrustedError, match=cls.__name__):
            load_archive(saved(cls=cls), "test")
        assert load_archive(saved(cls=cls), "test", trust=True)["cls"] is cls


def test_looking_for_a_class_does_not_wake_a_lazy_module(monkeypatch):
    lazy, asked = types.ModuleType("lazy"), []
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    with pytest.raises(UntrustedError):
        load_archive(naming("lazy:Layer"), "test")
    assert "Layer" not in asked


def test_our_own_classes_are_named_by_package_and_found_after_a_move():
    assert b'"canter.ops:LinearSchedule"' in members_of(saved(cls=LinearSchedule))["canter.json"]
    for name in ("canter.ops:LinearSchedule", "canter.former_package:LinearSchedule"):
        assert load_archive(naming(name), "test", expected={"cls": LinearSchedule})["cls"] is LinearSchedule


def test_a_space_of_the_users_class_loads_as_its_base_or_with_trust_as_itself():
    class Dice(spaces.Discrete):
        pass

    file = saved(space=Dice(6, start=1))
    space = load_archive(file, "test")["space"]
    assert type(space) is spaces.Discrete and space == spaces.Discrete(6, start=1)
    assert type(load_archive(file, "test", trust=True)["space"]) is Dice


def test_a_value_that_contains_itself_is_pickled():
    loop = []
    loop.append(loop)
    back = load_archive(saved(loop=loop), "test", trust=True)["loop"]
    assert back[0] is back


def torch_file():
    file = io.BytesIO()
    torch.save({}, file)
    return file


def array_file(*descrs):
    nodes = [{"$": "numpy.array", "entry": "a", "descr": descr, "shape": [1]} for descr in descrs]
    return edited(saved(a=np.zeros(1)), values={"a": nodes})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (io.BytesIO, "empty"),
        (lambda: io.BytesIO(saved(a=1).getvalue()[:-30]), "truncated"),
        (lambda: io.BytesIO(b"some text"), "wasn't a zip-file"),
        (lambda: io.BytesIO(pickle.dumps(1)), "pickle"),
        (torch_file, "torch.save"),
        (lambda: zipped({"notes.txt": ""}), "no canter.json"),
        (lambda: edited(saved(), version=2, written_by="9.0"), r"version 2, from a newer canter \(9.0\)"),
        (lambda: edited(saved(), kind="policy"), "holds a policy, not a test"),
        (lambda: edited(saved(), values={"a": {"$": "numpy.novelty"}}), "newer release"),
        (lambda: io.BytesIO(saved(a=b"weights").getvalue().replace(b"weights", b"wEights")), "damaged.*CRC"),
        (lambda: array_file("|O"), "hold objects"),
        (lambda: array_file("<f8", "<f8"), "used twice"),
        (lambda: zipped(members_of(saved()), zipfile.ZIP_BZIP2), "deflate"),
        (lambda: zipped({"canter.json": bytes(20 << 20)}, zipfile.ZIP_DEFLATED), "would expand"),
        (lambda: zipped({"canter.json": '["]]]",' * 100_000}), "nests deeper"),
        (lambda: zipped({"canter.json": "[" + "[]," * 2_100_000}, zipfile.ZIP_DEFLATED), "4,000,000 items"),
        (lambda: zipped(members_of(saved(a=b"x")) | {"tensors.safetensors": b"\xff" * 8}), "longer than the limit"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause_in_little_memory(tmp_path, make, cause):
    path = tmp_path / "bad.zip"
    path.write_bytes(make().getvalue())
    tracemalloc.start()
    try:
        with pytest.raises(ArchiveError, match=f"bad.zip: .*{cause}"):
            load_archive(path, "test")
        assert tracemalloc.get_traced_memory()[1] < 80 << 20
    finally:
        tracemalloc.stop()


def test_a_tensor_larger_than_its_file_is_never_allocated():
    header = json.dumps({"a": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}).encode()
    members = members_of(saved(a=b"x")) | {"tensors.safetensors": len(header).to_bytes(8, "little") + header}
    with pytest.raises(ArchiveError, match="does not lie where"):
        load_archive(zipped(members), "test")


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("canter.store.archive.MAX_JSON_ITEMS", 100)
    with pytest.raises(ValueError, match="largest value is 'history'"):
        save_archive(tmp_path / "file", "test", {"a": 1, "history": [0.5] * 200})
    assert not list(tmp_path.iterdir())


def test_a_file_zipped_again_with_deflate_loads():
    file = zipped(members_of(saved(a=np.arange(9))), zipfile.ZIP_DEFLATED)
    assert load_archive(file, "test")["a"].tolist() == list(range(9))


@settings(max_examples=max(200, settings().max_examples))
@given(st.data())
def test_a_changed_byte_is_reported_or_harmless(data):
    contents = bytearray(saved(a=torch.arange(5), b="text").getvalue())
    contents[data.draw(st.integers(0, len(contents) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        values = load_archive(io.BytesIO(contents), "test")
    except ArchiveError as error:
        assert str(error).startswith("Cannot load the BytesIO given")
    else:
        assert (values["a"].tolist(), values["b"]) == ([0, 1, 2, 3, 4], "text")
