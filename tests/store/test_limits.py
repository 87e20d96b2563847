"""Small files that ask for much are refused in little memory, and honest ones load."""

import io
import os
import re

import numpy as np
import pytest
import torch

import canter
from canter.common.torch_layers import FlattenExtractor
from canter.data.replay import ReplayBuffer, load_buffer, save_buffer
from canter.store import limits
from canter.store.archive import load_archive, save_archive
from canter.store.errors import ArchiveError
from tests.data import naive
from tests.store import fuzzing
from tests.store.fuzzing import Sample, named, small, written
from tests.store.mutations import edited, setting


def sample(name):
    return next(found for found in fuzzing.samples() if found.name == name)


def with_rows(rows, **changes):
    """A buffer that claims this many rows, in all its arrays."""

    def stretch(node, header, old):
        if isinstance(node, dict) and f"room for {node.get('entry')}" in header["__metadata__"]:
            rooms, key = header["__metadata__"], f"room for {node['entry']}"
            rooms[key], node["shape"][0] = str(int(rooms[key]) * (rows // old)), node["shape"][0] * (rows // old)
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            stretch(child, header, old)

    def edit(values, header):
        stretch(values, header, old := values["buffer_size"])
        values.update(changes, buffer_size=rows // old * old)

    return edit


def room_in_a_space(values, header):
    for bound in (values["observation_space"][name] for name in ("low", "high")):
        header["__metadata__"][f"room for {bound['entry']}"], bound["shape"] = str(4 * 10**8), [10**8]


def discrete(n):
    return {"$": "space.discrete", "n": n, "start": 0, "dtype": "int64"}


NETWORKS = "the networks that its options and spaces describe"
GREEDY = [
    *[(name, {"policy_kwargs.net_arch": [30_000] * 2}, NETWORKS) for name in ("PPO", "DQN", "SAC", "ARS", "CrossQ")],
    ("2.9.2 ppo", {"policy_kwargs": {"net_arch": [30_000] * 2}}, NETWORKS),
    ("policy", {"arguments.net_arch": [30_000] * 2}, NETWORKS),
    ("A2C", {"policy_kwargs.net_arch": [1] * 300_000}, NETWORKS),
    ("A2C", {"observation_space": discrete(10**9)}, NETWORKS),
    ("DQN", {"action_space": discrete(10**8)}, NETWORKS),
    ("TRPO", {"observation_space": {"$": "space.multi_binary", "n": [4000, 2000]}}, NETWORKS),
    ("MaskablePPO", {"action_space": {"$": "space.multi_binary", "n": 10**8}}, "MultiBinary"),
    ("TQC", {"policy_kwargs.n_critics": 10**9}, NETWORKS),
    ("QRDQN", {"policy_kwargs.n_quantiles": 10**8}, NETWORKS),
    ("RecurrentPPO", {"policy_kwargs.lstm_hidden_size": 10**4}, NETWORKS),
    ("RecurrentPPO", {"policy_kwargs.lstm_hidden_size": 200, "n_envs": 10**6}, NETWORKS),
    ("PPO", {"n_steps": 10**9}, "n_steps times n_envs is 1,000,000,000"),
    ("2.9.2 ppo", {"n_steps": 10**5, "n_envs": 10**5}, "n_steps times n_envs"),
    ("MaskablePPO", {"n_steps": 10**5, "action_space": discrete(10**4)}, "with masks"),
    ("PPO", {"n_envs": 10**7}, "n_envs is 10,000,000"),
    ("DQN", {"buffer_size": 1e12}, r"load\(path, buffer_size="),
    ("Rainbow", {"buffer_size": 10**8}, "a buffer_size of 100,000,000"),
    ("SAC", {"buffer_size": 10**8}, "a buffer_size of 100,000,000"),
    ("DQN", {"buffer_size": 10**8, "replay_buffer_kwargs.prioritized": True}, "a buffer_size of"),
    ("DQN", {"replay_buffer_kwargs.n_envs": 10**8}, "n_envs"),
    ("DQN", {"seed": {"$": "int", "hex": "f" * 10**6}}, "an integer of more than"),
    ("DQN", {"policy_kwargs.net_arch": {"$": "numpy.objects", "shape": [10**8, 0], "items": []}}, "empty array"),
    ("DQN", {"x": [{"$": "class", "name": "torch.nn:Tanh", "token": n} for n in range(999)]}, "500 classes"),
    ("buffer 0", with_rows(3 * 10**7), "its buffer_size"),
    ("buffer 1", with_rows(10**7, full=True), "the rows that it claims"),
    ("buffer 1", with_rows(10**15), "more memory than this machine gives"),
    ("buffer 0", room_in_a_space, "longer than what is stored"),
    ("hindsight buffer", {"buffer_size": 10**8}, "its buffer_size"),
]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_small_file_that_asks_for_much_is_refused_without_the_memory(monkeypatch):
    def case(number):
        name, edit, cause = GREEDY[number]

        def load(file):
            try:
                sample(name).load(file)
            except ArchiveError as error:
                assert re.search(cause, str(error)), error
                raise
            raise AssertionError("it loaded")

        contents = edited(sample(name).contents, edit if callable(edit) else setting(edit))
        return Sample(f"{name}: {cause}", contents, load)

    monkeypatch.setattr(fuzzing, "MOST_BYTES", 150 << 20)
    report = fuzzing.run(case, len(GREEDY))
    assert not report.faults, "\n".join(report.faults)


def test_a_tensor_cannot_be_named_without_end():
    weights = torch.zeros(250_000)
    assert (
        len(load_archive(named(written(lambda f: save_archive(f, "test", {"a": [weights] * 200}))), "test")["a"]) == 200
    )
    greedy = written(lambda file: save_archive(file, "test", {"a": [weights] * 300}))
    with pytest.raises(ArchiveError, match=r"names many times.*trust=True"):
        load_archive(named(greedy), "test")
    assert len(load_archive(named(greedy), "test", trust=True)["a"]) == 300


def test_the_callers_own_sizes_and_a_trusted_files_have_no_limit(monkeypatch):
    monkeypatch.setattr("canter.training.load_limits.MAX_STEPS", 1000)
    greedy = edited(sample("DQN").contents, setting({"buffer_size": 2000}))
    with pytest.raises(ArchiveError, match="buffer_size is 2,000"):
        canter.DQN.load(named(greedy))
    for options in (dict(trust=True), dict(buffer_size=2000), dict(custom_objects={"buffer_size": 2000})):
        assert canter.DQN.load(named(greedy), **options).replay_buffer.buffer_size == 2000


def test_honest_networks_need_nothing_beyond_their_files_size(monkeypatch):
    monkeypatch.setattr(limits, "FREE_NETWORKS", 0)
    for layers in ([300, 300], [1] * 60):
        for model in (small(name, "Pendulum-v1", layers=dict(net_arch=layers)) for name in ("PPO", "TD3")):
            loaded = type(model).load(named(written(model.save)))
            torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict())


class Borrowing(FlattenExtractor):
    """Like one that keeps a few layers of a large network."""

    def __init__(self, space, size):
        super().__init__(space)
        torch.empty(size, dtype=torch.uint8)


def test_a_users_class_may_make_more_than_it_saves_but_not_without_limit():
    layers = dict(features_extractor_class=Borrowing, features_extractor_kwargs=dict(size=500 << 20))
    contents = written(small("PPO", "CartPole-v1", layers=layers).save)
    canter.PPO.load(named(contents))
    with pytest.raises(ArchiveError, match=NETWORKS):
        canter.PPO.load(named(edited(contents, setting({"policy_kwargs.features_extractor_kwargs.size": 1 << 31}))))


def test_a_large_buffer_with_few_steps_loads():
    space = naive.image(4, 12, 12)
    buffer = ReplayBuffer(2_000_000, space, naive.ACTIONS, "cpu", prioritized=True, frame_stack=4)
    naive.fill(buffer, naive.steps(space, 1, 0), 5)
    save_buffer(buffer, file := io.BytesIO())
    loaded = load_buffer(file)
    assert len(file.getvalue()) < 50_000 and (loaded.buffer_size, loaded.size()) == (2_000_000, 5)
    np.testing.assert_array_equal(loaded.next_observations[:5], buffer.next_observations[:5])
    for tree in ("sums", "minima"):
        buffer.sampler_state()
        assert np.array_equal(getattr(loaded._priority_trees, tree), getattr(buffer._priority_trees, tree))
