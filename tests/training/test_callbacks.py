from collections import UserDict

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks as peer
from stable_baselines3.common.vec_env import DummyVecEnv as PeerVecEnv
from stable_baselines3.common.vec_env import VecNormalize as PeerNormalize

from canter.common import callbacks as ours
from canter.envs.dummy import DummyVecEnv
from canter.training.callbacks import as_callback, reads_locals
from tests.training.callback_host import Counter, Host


def diary(base, verdict=True):
    """A callback on `base` that notes each hook as it runs."""

    class Diary(base):
        def _on_step(self):
            self.notes.append(("step", self.n_calls, self.num_timesteps, bool(self.locals["dones"][0])))
            return verdict

    for hook in ("_init_callback", "_on_training_start", "_on_rollout_start", "_on_rollout_end", "_on_training_end"):
        setattr(Diary, hook, lambda self, hook=hook: self.notes.append(hook))
    callback = Diary()
    callback.notes = []
    return callback


def steps(callback):
    return [note[2] for note in callback.notes if note[0] == "step"]


def test_hooks_run_as_those_of_stable_baselines3_do_in_its_own_loop():
    mine, theirs = diary(ours.BaseCallback), diary(peer.BaseCallback)
    model = sb3.A2C("MlpPolicy", PeerVecEnv([Counter] * 2), n_steps=3, policy_kwargs=dict(net_arch=[]))
    model.learn(12, [ours.CallbackList([mine]), theirs])
    assert mine.notes == theirs.notes
    assert steps(mine) == [2, 4, 6, 8, 10, 12]


def test_callbacks_of_stable_baselines3_work_alone_in_lists_and_as_children():
    mine, alone, listed, child = (diary(base) for base in [ours.BaseCallback, *[peer.BaseCallback] * 3])
    event = ours.EveryNTimesteps(2, [child])
    Host().learn(4, alone)
    Host().learn(4, [mine, listed, event])
    assert alone.notes == listed.notes == mine.notes
    assert child.notes == [*mine.notes[:2], ("step", 1, 2, False), ("step", 2, 4, True), "_on_training_end"]
    assert child.parent is event


@pytest.mark.parametrize("verdict", [False, None, np.False_, torch.tensor(False)])
def test_one_member_stops_training_after_all_have_seen_the_step(verdict):
    later = diary(ours.BaseCallback)
    assert Host().learn(10, [diary(ours.BaseCallback, verdict), later]).num_timesteps == 1
    assert steps(later) == [1]


def test_lazy_locals_are_handed_down_unread():
    class Untouchable(UserDict):
        def __iter__(self):
            raise AssertionError("iterated")

    child, step_locals = diary(ours.BaseCallback), Untouchable()
    best = diary(ours.BaseCallback)
    ours.CallbackList([ours.EveryNTimesteps(1, child), ours.EvalCallback(Counter(), best)]).update_locals(step_locals)
    assert child.locals is step_locals
    assert best.locals is step_locals


def test_plain_dicts_are_merged_into_the_locals():
    callback = diary(ours.BaseCallback)
    callback.update_locals({"a": 1, "b": 1})
    callback.update_locals({"b": 2})
    assert callback.locals == {"a": 1, "b": 2}


def test_function_assigns_to_the_loops_locals_and_stops_training():
    def double(locals_, globals_):
        locals_["rewards"] = 2 * locals_["rewards"]
        return not locals_["dones"][0]

    host = Host().learn(10, double)
    assert (host.num_timesteps, host.step_locals["rewards"].tolist()) == (4, [2])


def test_callback_appended_to_the_users_list_runs():
    members = []
    group = ours.CallbackList(members)
    members.append(diary(ours.BaseCallback))
    Host().learn(2, group)
    assert steps(members[0]) == [1, 2]


def test_as_callback_adds_no_layer_that_is_not_needed():
    mine, bar = diary(ours.BaseCallback), ours.ProgressBarCallback()
    assert as_callback(None) is None
    assert as_callback(mine) is mine
    assert type(as_callback(None, progress_bar=True)) is ours.ProgressBarCallback
    assert as_callback([mine, bar], progress_bar=True).callbacks == [mine, bar]


@pytest.mark.parametrize(("wrong", "message"), [(ours.ProgressBarCallback, "pass an instance"), (["eval"], "'eval'")])
def test_what_is_not_a_callback_is_named(wrong, message):
    with pytest.raises(TypeError, match=message):
        as_callback(wrong)


def test_only_unmodified_built_in_callbacks_are_known_not_to_read_locals():
    def saver():
        return ours.CheckpointCallback(1, "unused")

    patched = saver()
    patched._on_step = lambda: True
    quiet = [
        ours.ProgressBarCallback(),
        ours.LogEveryNTimesteps(5),
        ours.EveryNTimesteps(5, saver()),
        ours.EvalCallback(Counter(), ours.StopTrainingOnRewardThreshold(1), ours.StopTrainingOnNoModelImprovement(1)),
    ]
    assert not reads_locals(as_callback(quiet))
    for reader in [
        patched,
        type("Subclass", (ours.ProgressBarCallback,), {})(),
        type("Subclass", (ours.LogEveryNTimesteps,), {})(5),
        type("Subclass", (ours.CallbackList,), {})([]),
        peer.CheckpointCallback(1, "unused"),
        ours.StopTrainingOnMaxEpisodes(1),
        ours.EvalCallback(Counter(), callback_on_new_best=lambda locals_, globals_: True),
        ours.EveryNTimesteps(5, [saver(), diary(ours.BaseCallback)]),
    ]:
        assert reads_locals(as_callback([*quiet, reader])), reader


def test_abort_reaches_every_descendant_even_past_one_that_raises():
    told = []

    class Told(ours.BaseCallback):
        def _on_step(self):
            raise KeyboardInterrupt

        def on_training_aborted(self):
            told.append(self.verbose)
            if self.verbose == 1:
                raise OSError("clean-up failed")

    with pytest.raises(OSError, match="clean-up"):
        Host().learn(4, [diary(peer.BaseCallback), Told(1), ours.EvalCallback(Counter(), Told(2), [Told(3)])])
    assert told == [1, 2, 3]


def test_checkpoints_have_the_names_that_stable_baselines3_gives_them(tmp_path):
    savers = [
        library.CheckpointCallback(2, tmp_path / name, "dqn", save_replay_buffer=True, save_vecnormalize=True)
        for name, library in [("ours", ours), ("peer", peer)]
    ]
    sb3.DQN("MlpPolicy", PeerNormalize(PeerVecEnv([Counter] * 2)), buffer_size=16).learn(8, savers)
    mine, theirs = ({path.name for path in (tmp_path / name).iterdir()} for name in ("ours", "peer"))
    assert mine == theirs
    assert len(mine) == 6


def test_checkpoint_skips_what_the_model_does_not_have(tmp_path):
    Host().learn(5, ours.CheckpointCallback(2, tmp_path, save_replay_buffer=True))
    saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert saved == {"rl_model_2_steps.zip": "2", "rl_model_4_steps.zip": "4"}


def test_timestep_events_count_over_all_environments_and_restart_with_the_model():
    host, logging = Host(DummyVecEnv([Counter] * 3)), ours.LogEveryNTimesteps(5)
    host.learn(15, logging).learn(6, logging, resume=True).learn(9, logging)
    assert host.dumps == [6, 12, 18, 6]


def test_episode_limit_is_for_each_environment_on_average():
    limit = ours.StopTrainingOnMaxEpisodes(2)
    host = Host(DummyVecEnv([lambda: Counter(2), lambda: Counter(5)])).learn(100, limit)
    assert (limit.n_episodes, host.num_timesteps) == (4, 12)  # episodes end at calls 2, 4, 5 and 6


@pytest.mark.parametrize("stopper", [ours.StopTrainingOnRewardThreshold, ours.StopTrainingOnNoModelImprovement])
def test_stoppers_that_need_an_evaluation_say_so(stopper):
    with pytest.raises(AssertionError, match="must be used with an EvalCallback"):
        Host().learn(1, stopper(1))
