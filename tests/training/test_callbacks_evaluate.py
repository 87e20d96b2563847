import numpy as np
import pytest
from stable_baselines3.common import callbacks as peer
from stable_baselines3.common.monitor import Monitor as PeerMonitor

from canter.common import callbacks as ours
from canter.common.logger import configure, read_csv
from canter.envs.dummy import DummyVecEnv
from canter.envs.monitor import Monitor
from canter.envs.normalize import VecNormalize
from tests.training.callback_host import Counter, Host

SKILLS = [0, 1, 3, 2, 3, 5, 5, 4, 4, 4, 9, 0, 0, 0, 0, 0]  # by timestep; an episode returns four times as much


def normalized(length=4, **options):
    return VecNormalize(DummyVecEnv([lambda: Monitor(Counter(length))]), **options)


@pytest.mark.filterwarnings("ignore:Training and eval env")
def test_history_logs_and_best_model_match_stable_baselines3(tmp_path):
    def run(library, monitor, folder):
        env = monitor(Counter(last_infos=[{"is_success": True}, {"is_success": False}]))
        callback = library.EvalCallback(env, None, None, 3, 2, folder, folder)
        host = Host(skill=SKILLS.__getitem__)
        host.get_vec_normalize_env, host.logger = lambda: None, configure(folder, ["csv"])
        host.learn(8, callback).logger.close()
        with np.load(folder / "evaluations.npz") as history:
            arrays = {name: (array.dtype, array.tolist()) for name, array in history.items()}
        logs = read_csv(folder / "progress.csv").to_dict("list")
        return arrays, logs, (folder / "best_model.zip").read_text(), callback.best_mean_reward

    mine = run(ours, Monitor, tmp_path / "ours")
    assert mine == run(peer, PeerMonitor, tmp_path / "peer")
    assert mine[2:] == ("6", 20)


def test_history_is_saved_when_only_some_episodes_report_success(tmp_path):
    env = Monitor(Counter(last_infos=[{"is_success": True}, {"is_success": False}, {}]))
    Host().learn(2, ours.EvalCallback(env, n_eval_episodes=2, eval_freq=1, log_path=tmp_path))
    with np.load(tmp_path / "evaluations.npz") as history:
        np.testing.assert_array_equal(history["successes"], [[1, 0], [1, np.nan]])


@pytest.mark.parametrize("library", [ours, peer])
@pytest.mark.parametrize(
    ("slot", "name", "arguments", "last_step"),
    [
        ("callback_on_new_best", "StopTrainingOnRewardThreshold", (20,), 5),
        ("callback_after_eval", "StopTrainingOnNoModelImprovement", (1,), 4),
        ("callback_after_eval", "StopTrainingOnNoModelImprovement", (2,), 8),
        ("callback_after_eval", "StopTrainingOnNoModelImprovement", (2, 7), 13),
    ],
)
def test_children_of_either_library_stop_training_at_the_same_evaluation(library, slot, name, arguments, last_step):
    child = ours.CallbackList([getattr(library, name)(*arguments)])
    evaluation = ours.EvalCallback(Monitor(Counter()), n_eval_episodes=1, eval_freq=1, **{slot: child})
    assert Host(skill=SKILLS.__getitem__).learn(15, evaluation).num_timesteps == last_step


@pytest.mark.parametrize("training", [True, False])
def test_evaluation_sees_the_training_statistics_and_does_not_move_them(training):
    host, eval_env = Host(normalized()), normalized(length=20, training=training)
    host.learn(8, ours.EvalCallback(eval_env, n_eval_episodes=1, eval_freq=8))
    statistics = host.env.obs_rms
    expected = np.clip((np.arange(20) - statistics.mean) / np.sqrt(statistics.var + 1e-8), -10, 10)
    np.testing.assert_allclose(np.ravel(host.seen), expected, rtol=1e-5)
    assert eval_env.obs_rms.count == statistics.count
    assert eval_env.training is training


def test_unnormalised_eval_env_beside_a_normalised_training_env_is_refused():
    with pytest.warns(UserWarning, match="VecNormalize"), pytest.raises(AssertionError, match="the same way"):
        Host(normalized()).learn(2, ours.EvalCallback(Monitor(Counter()), eval_freq=2))


def test_frequency_of_zero_never_evaluates():
    assert Host().learn(3, ours.EvalCallback(Monitor(Counter()), eval_freq=0)).seen == []
