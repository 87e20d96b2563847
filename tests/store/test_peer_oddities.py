"""Files of Stable-Baselines3's that hold more than, or something other than, the usual."""

import io
import pickle
from collections import defaultdict

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from torch import nn

from canter import PPO, SAC, foreign
from canter.common.policies import ActorCriticPolicy
from canter.common.save_util import load_from_pkl, save_to_pkl
from canter.data.replay import HerReplayBuffer, ReplayBuffer
from canter.data.replay.pickled import from_peer
from canter.store.errors import ArchiveError, UntrustedError
from canter.store.lost import LostSchedule
from tests.store.peer_samples import Random, file

BOX = spaces.Box(-1, 1, (2,))


def env(observation_space=BOX, action_space=BOX):
    return Random(type("Spaces", (), {"observation_space": observation_space, "action_space": action_space}))


def saved(model, **options):
    model.save(stream := io.BytesIO(), **options)
    return io.BytesIO(stream.getvalue())


def unpickled(value):
    return load_from_pkl(io.BytesIO(pickle.dumps(value)))


def test_spaces_that_are_treated_otherwise_are_warned_of():
    shifted = spaces.Dict(cell=spaces.Discrete(5, start=1))
    with pytest.warns(UserWarning, match="observations .* numbers them from `start`"):
        PPO.load(saved(sb3.PPO("MultiInputPolicy", env(shifted))))
    with pytest.warns(UserWarning, match="actions .* rounds them"):
        PPO.load(saved(sb3.PPO("MlpPolicy", env(action_space=spaces.Box(0, 5, (1,), int)))))


def test_a_subclass_keeps_attributes_named_like_another_algorithms():
    added = {"max_episode_length": 500, "n_quantiles": 7, "processes": 3, "policy_delay": 2}
    vars(model := sb3.SAC("MlpPolicy", env(), buffer_size=1)).update(added)
    assert added.items() <= vars(SAC.load(saved(model))).items()


def test_buffers_that_were_saved_with_the_model():
    theirs = sb3.SAC("MlpPolicy", env(), buffer_size=50, policy_kwargs={"net_arch": [4]}).learn(12)
    for trust in (False, True):
        model = SAC.load(saved(theirs, include=["replay_buffer"]), env(), trust=trust, backend="eager")
        assert isinstance(model.replay_buffer, ReplayBuffer)
        np.testing.assert_array_equal(model.replay_buffer.rewards, theirs.replay_buffer.rewards)
        model.learning_starts = 0
        assert model.learn(3).replay_buffer.size() == 15
    on_policy = saved(sb3.PPO("MlpPolicy", env(), n_steps=8, batch_size=8), include=["rollout_buffer"])
    assert PPO.load(on_policy, env(), backend="eager").learn(8).num_timesteps == 8


def test_a_maskable_model_goes_on_using_masks():
    model = PPO.load(saved(sb3_contrib.MaskablePPO("MlpPolicy", env(action_space=spaces.Discrete(3)))))
    foreign.write_model(model, again := io.BytesIO())
    assert model.use_masking and PPO.load(again).use_masking
    assert not PPO.load(file("2.9.2", "ppo.zip")).use_masking


def test_a_file_written_for_them_says_whose_bytecode_it_holds():
    foreign.write_model(PPO("MlpPolicy", env(), learning_rate=lambda progress: 0.5 * progress), stream := io.BytesIO())
    assert PPO.load(stream).lr_schedule(0.5) == 0.25


class Trunk:
    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.shared_net = nn.Sequential(nn.Linear(2, 2))


def test_a_policy_of_the_users_keeps_its_shared_net(tmp_path):
    theirs = type("Theirs", (Trunk, sb3.common.policies.ActorCriticPolicy), {})(BOX, BOX, lambda _: 0.1)
    theirs.save(tmp_path / "policy")
    ours = type("Ours", (Trunk, ActorCriticPolicy), {}).load(tmp_path / "policy")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_model_cut_short_anywhere_is_called_truncated():
    whole = file("2.9.2", "ppo.zip").read()
    for twentieths in range(1, 20):
        with pytest.raises(ArchiveError, match="truncated"):
            PPO.load(io.BytesIO(whole[: len(whole) * twentieths // 20]))


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([2, 2])])
def test_a_space_of_strings_is_refused(space):
    space.dtype = np.dtype("U999999")
    with pytest.raises(ArchiveError, match="not of numbers"):
        unpickled(space)


def through_canter(value):
    save_to_pkl(stream := io.BytesIO(), value)
    return load_from_pkl(stream)


@pytest.mark.parametrize("read", [unpickled, through_canter])
@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys])
def test_keys_with_equal_hashes_are_limited(read, kind):
    keys = [(number * (2**61 - 1),) for number in range(257)]
    assert read(kind(keys[1:])) == kind(keys[1:])
    with pytest.raises(ArchiveError, match="256 keys with equal hashes"):
        read(kind(keys))


@pytest.mark.parametrize("read", [unpickled, through_canter])
def test_default_dicts_and_ranges_are_data(read):
    counts, span = read([defaultdict(list, a=[1]), range(2, 9, 3)])
    assert (counts["a"], counts["b"], span) == ([1], [], range(2, 9, 3))
    for other in (defaultdict(input), range(1 << 70)):
        with pytest.raises(UntrustedError):
            read(other)


def test_an_old_hindsight_buffers_shapes_must_agree():
    arrays = defaultdict(lambda: np.zeros((1, 1, 4000)), reward=np.zeros((100, 100, 1)))
    with pytest.raises(ValueError, match=r"has the shape \(1, 1, 4000\)"):
        from_peer(HerReplayBuffer, {"_buffer": arrays, "episode_lengths": np.zeros(100, int)})


def test_a_schedule_that_is_only_named_can_be_imported():
    assert "trust=True" in str(LostSchedule("learning_rate", "module:function").error())
    assert "trust=True" not in str(LostSchedule("learning_rate", "<lambda>").error())
