"""Files that are cut, changed in a bit, or not what the loader is for."""

import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import canter
from canter.common import save_util
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.data.replay import load_buffer
from canter.store.archive import load_archive, open_archive, save_archive, verify_archive
from canter.store.errors import ArchiveError
from tests.store import peer_samples as peers
from tests.store.fuzzing import NAME, named, small, written
from tests.store.mutations import members_of, zipped


@pytest.fixture(scope="module")
def model():
    return small("DQN", VecNormalize(make_vec_env("CartPole-v1")), buffer_size=20, learning_starts=50).learn(8)


@pytest.fixture(scope="module")
def files(model):
    savers = {"model": model.save, "policy": model.policy.save, "VecNormalize": model.env.save}
    return {kind: written(save) for kind, save in (savers | {"replay buffer": model.save_replay_buffer}).items()}


LOADERS = {
    "load": ("model", lambda model, path: canter.DQN.load(path)),
    "set_parameters": ("model", lambda model, path: model.set_parameters(path)),
    "load_from_zip_file": ("model", lambda model, path: save_util.load_from_zip_file(path)),
    "verify_archive": ("model", lambda model, path: verify_archive(path, "model")),
    "policy": ("policy", lambda model, path: type(model.policy).load(path)),
    "VecNormalize": ("VecNormalize", lambda model, path: VecNormalize.load(path, model.env.venv)),
    "load_from_pkl": ("VecNormalize", lambda model, path: save_util.load_from_pkl(path)),
    "load_replay_buffer": ("replay buffer", lambda model, path: model.load_replay_buffer(path)),
}


def with_manifest(data, **changes):
    members = members_of(data)
    return zipped(members | {"canter.json": json.dumps(json.loads(members["canter.json"]) | changes)})


def flipped(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


@pytest.mark.parametrize("loader", LOADERS)
def test_each_loader_gives_the_name_and_the_cause(loader, model, files, tmp_path):
    kind, load = LOADERS[loader]
    good, other = files[kind], "replay buffer" if kind == "policy" else "policy"
    for data, cause in [
        (b"", "it is empty"),
        *[(good[:size], "truncated") for size in (1, 30, len(good) // 2, len(good) - 1)],
        (bytes(len(good)), "canter did not write it"),
        (b"<html>Not found</html>", "canter did not write it"),
        (zipped({"notes.txt": ""}), "canter did not write it"),
        (zipped({"canter.json": "[]"}), "not written by canter"),
        (with_manifest(good, version=2), "newer canter"),
        (files[other], f"it holds a {other}, not"),
        (flipped(good, good.index(b'"values"') + 30), "damaged.*CRC"),
        (flipped(good, good.index(b"PK\x01\x02") - 1), "damaged.*CRC"),
    ]:
        (tmp_path / "saved.bin").write_bytes(data)
        with pytest.raises(ArchiveError, match=rf"^Cannot load .*saved\.bin: .*{cause}"):
            load(model, tmp_path / "saved.bin")


def test_a_file_for_another_algorithm_or_environment_is_named(model, files):
    wider = small("DQN", "Acrobot-v1", buffer_size=20)
    for kind, load, cause in [
        ("model", canter.SAC.load, "saved by DQN"),
        ("model", small("SAC", "Pendulum-v1", buffer_size=20).set_parameters, "invalid object name"),
        ("model", wider.set_parameters, "size mismatch"),
        ("model", lambda file: canter.DQN.load(file, wider.env), "spaces do not match"),
        ("policy", canter.PPO.policy_aliases["MlpPolicy"].load, "ActorCriticPolicy cannot be made"),
        ("VecNormalize", lambda file: VecNormalize.load(file, wider.env), "shape"),
        ("replay buffer", wider.load_replay_buffer, "spaces do not match"),
    ]:
        with pytest.raises(ArchiveError, match=f"(?s){NAME}: .*{cause}"):
            load(named(files[kind]))


def test_an_error_keeps_the_type_that_programs_catch(files):
    with pytest.raises(RuntimeError, match="size mismatch") as caught:
        canter.DQN.load(named(files["model"]), custom_objects={"policy_kwargs": {"net_arch": [5]}})
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_no_flipped_bit_changes_what_is_loaded():
    good = written(lambda file: save_archive(file, "test", {"a": np.arange(3, dtype=np.uint8), "b": 1.5}))
    for place in range(len(good)):
        for bit in range(8):
            data, verdicts = flipped(good, place, bit), []
            for check in (verify_archive, lambda file: load_archive(file, "test")):
                try:
                    verdicts.append(repr(check(io.BytesIO(data))))
                except ArchiveError:
                    verdicts.append("refused")
            assert verdicts in (["refused"] * 2, ["None", "{'a': array([0, 1, 2], dtype=uint8), 'b': 1.5}"])


def test_no_flipped_bit_in_the_directory_of_their_zip_hides_or_shortens_a_member():
    members = {"data": b"{}", "_stable_baselines3_version": b"1.10", "policy.optimizer.pth": b"xy"}
    good = zipped(members)
    for place in range(good.index(b"PK\x01\x02"), len(good)):
        for bit in range(8):
            try:
                with open_archive(io.BytesIO(flipped(good, place, bit)), "model") as archive:
                    archive.verify()
            except ArchiveError:
                continue
            assert archive.release == (1, 10) and archive._members.sizes == {k: len(v) for k, v in members.items()}


def test_a_flipped_bit_in_their_weights_is_found():
    good = peers.file("2.9.2", "ppo.zip").read()
    weights = peers.load("2.9.2", "ppo").policy.value_net.weight.detach().numpy().tobytes()
    for load in (verify_archive, canter.PPO.load):
        with pytest.raises(ArchiveError, match="CRC"):
            load(named(flipped(good, good.index(weights))))


def test_a_flipped_bit_in_a_partly_filled_buffer_is_found(model, files):
    good = files["replay buffer"]
    with pytest.raises(ArchiveError, match="CRC"):
        load_buffer(named(flipped(good, good.index(model.replay_buffer.observations[3].tobytes()))))


def test_a_cut_file_is_not_taken_for_the_one_inside_it():
    inner = written(lambda file: save_archive(file, "test", {"which": "inner"}))
    outer = written(lambda file: save_archive(file, "test", {"copy": inner, "rest": np.zeros(99)}))
    with pytest.raises(ArchiveError, match="truncated"):
        load_archive(io.BytesIO(outer[:-300]), "test")
    assert load_archive(io.BytesIO(outer + inner), "test") == {"which": "inner"}  # as two saves to one object leave it


def test_verifying_reads_every_member_and_keeps_none(tmp_path):
    save_archive(path := tmp_path / "file", "test", {"weights": torch.ones(10_000_000), "code": abs})
    tracemalloc.start()
    try:
        verify_archive(path)
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()
    good = path.read_bytes()
    for place in (len(good) // 2, good.rindex(b"PK\x03\x04") + 50):
        with pytest.raises(ArchiveError, match="CRC"):
            verify_archive(io.BytesIO(flipped(good, place)))
