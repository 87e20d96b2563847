"""An unchanged script on two ranks: its seeds, step counts, stops, logs and files."""

import csv
import io
import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from canter import PPO, distributed
from canter.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, StopTrainingOnRewardThreshold
from canter.common.env_util import make_vec_env
from canter.common.logger import configure
from canter.common.vec_env import VecNormalize
from canter.envs.classic import CartPole
from canter.training.interludes import Interlude
from tests.distributed.ranks import At, in_child, needs_fork, outcome, results, small, weights

pytestmark = needs_fork


class Noting(BaseCallback):
    def _on_training_start(self):
        self.first_obs, self.counts = self.model._last_obs.copy(), []
        self.draws = np.random.rand(), torch.rand(()).item(), self.model._runtime.noise.generator.random()

    def _on_step(self):
        self.counts.append(self.num_timesteps)
        return True


@pytest.mark.parametrize("seeded", ["model", "environment", "environment, and reset since"])
def test_one_seed_gives_each_rank_other_episodes_and_noise_and_the_same_ones_each_time(seeded):
    def start():
        torch.manual_seed(1), np.random.seed(1)
        env, noting = make_vec_env("CartPole-v1", 2, seed=None if seeded == "model" else 5), Noting()
        env.reset() if "reset" in seeded else None
        small(env, seed=5 if seeded == "model" else None).learn(32, noting)
        return noting.first_obs.tolist(), noting.draws, noting.counts

    (first, first_again), (second, second_again) = results(lambda rank: (start(), start()))
    assert (first, second) == (first_again, second_again)
    assert first[:2] == start()[:2], "rank 0 begins as a process on its own does"
    assert len({tuple(row) for row in first[0] + second[0]}) == 4 and not {*first[1]} & {*second[1]}
    assert first[2] == second[2] == list(range(4, 33, 4))
    if "reset" not in seeded:
        assert second[0] == make_vec_env("CartPole-v1", 2, seed=1_000_005).reset().tolist()


def test_ranks_in_a_tensor_environment_meet_other_episodes_and_log_them_all():
    def train(rank):
        model, noting = small(CartPole(num_envs=2), n_steps=32), Noting()
        model.learn(128, noting)
        model.backend = "replay"
        model.learn(128, reset_num_timesteps=False)
        assert model.backend_report().pieces["rollout"].backend == "replay"
        return noting.first_obs.tolist(), weights(model).tolist(), list(model.ep_info_buffer), model.num_timesteps

    first, second = results(train)
    assert first[0] != second[0] and first[1:] == second[1:] and first[3] == 256
    assert 128 < sum(episode["l"] for episode in first[2]) <= 256


class Stopping(Interlude):
    def _on_interlude(self):
        return False


def test_a_stop_on_one_rank_stops_all_and_they_can_go_on():
    def train(rank):
        model, steps = small(), []
        threshold = EvalCallback(make_vec_env("CartPole-v1"), StopTrainingOnRewardThreshold(0), None, 1, 10)
        callbacks = [
            At(11, lambda model: False) if rank else None,
            Stopping(64) if rank else None,
            None if rank else threshold,
            None,
        ]
        for callback in callbacks:
            model.learn(96, callback)
            steps.append((model.num_timesteps, model._n_updates))
        return steps, weights(model).tolist()

    first, second = results(train)
    assert first == second and first[0] == [(32 + 16 + 6, 1), (64, 3), (32 + 4 + 16, 4), (96, 7)]


def test_rank_0_alone_logs_and_saves_and_its_log_covers_every_episode(tmp_path, capfd):
    def script(rank):
        os.chdir(tmp_path)
        limit = {"max_episode_steps": 3 + 2 * rank}
        env = VecNormalize(make_vec_env("Pendulum-v1", 2, monitor_dir="logs", env_kwargs=limit))
        model = small(env, verbose=1)
        model.set_logger(configure("logs", ["csv", "stdout"]))
        test_env = VecNormalize(make_vec_env("Pendulum-v1", env_kwargs=limit))
        testing = EvalCallback(test_env, None, None, 1, 8, f"test{rank}", f"test{rank}")
        model.learn(64, [testing, CheckpointCallback(16, f"saved{rank}", save_vecnormalize=True)], progress_bar=True)
        model.save("model")
        loaded = PPO.load("model")
        env.save(f"statistics{rank}")
        model.policy.save(f"policy{rank}")
        model.save(own := io.BytesIO())
        with distributed.alone():
            small(seed=rank).learn(16).save(f"own{rank}")
        return np.array_equal(weights(loaded), weights(model)), bool(own.getvalue()), testing.evaluations_results

    first, second = results(script)
    assert first == second and first[:2] == (True, True)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    monitors = {f"logs/{rank}{env}.monitor.csv" for rank in ("", "rank1.") for env in (0, 1)}
    assert files == monitors | {
        *("logs/progress.csv", "model.zip", "statistics0", "policy0", "own0.zip", "own1.zip"),
        *("test0/best_model.zip", "test0/evaluations.npz"),
        *("saved0/rl_model_64_steps.zip", "saved0/rl_model_vecnormalize_64_steps.pkl"),
    }
    episodes = np.concatenate([np.loadtxt(tmp_path / name, delimiter=",", skiprows=2) for name in monitors])
    last = list(csv.DictReader((tmp_path / "logs/progress.csv").read_text().splitlines()))[-1]
    assert len(episodes) == 2 * 5 + 2 * 3 and last["time/total_timesteps"] == "64"
    logged = [float(last[f"rollout/ep_{name}_mean"]) for name in ("rew", "len")]
    assert logged == pytest.approx(episodes.mean(0)[:2])
    printed = capfd.readouterr().out
    counts = {"Using cpu": 2, "Eval num_timesteps=32": 1, "ep_rew_mean": 2, "64/64": 1}
    assert {text: printed.count(text) for text in counts} == counts


def test_a_rank_waits_for_the_file_that_it_saves_whatever_rank_0_has_saved_alone(tmp_path):
    def script(rank):
        os.chdir(tmp_path)
        model = small().learn(32)
        model.save("model")
        model.learn(32)
        if rank == 0:
            model.save("backup")
            time.sleep(0.5)
        model.save("model")
        is_new = np.array_equal(weights(PPO.load("model")), weights(model))
        refusals = [outcome(model.save, name).message for name in ("own", "other") if rank]
        child = in_child(lambda: small().learn(16))
        return is_new, refusals, child.message, model.learn(32).num_timesteps

    first, second = results(script)
    assert first[0] and second[0] and first[3] == second[3] == 32
    assert ["gone on without writing rank 1's" in message for message in second[1]] == [True, True]
    assert "a child of a rank" in first[2] and "a child of a rank" in second[2]


def test_ranks_that_have_trained_alone_under_one_seed_do_not_go_on_in_the_same_episodes():
    def train(rank):
        with distributed.alone():
            model = small().learn(16)
        seen = [model._last_obs.tolist()]
        for _ in range(2):
            model.learn(32, noting := Noting(), reset_num_timesteps=False)
            seen += [noting.first_obs.tolist(), model._last_obs.tolist()]
        return seen

    first, second = results(train)
    assert first[0] == second[0] == first[1] != second[1]
    assert first[2] == first[3] and second[2] == second[3], "from then on, each keeps its episodes"


def test_successes_of_all_ranks_share_the_window_evenly():
    def train(rank):
        def succeed(variables, _):
            for info in variables["infos"]:
                info["is_success"] = bool(rank)
            return True

        env = make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 2})
        whole, short = (small(env, stats_window_size=size).learn(96, succeed) for size in (100, 4))
        return list(whole.ep_success_buffer), list(short.ep_success_buffer)

    assert results(train) == [([0, 1] * 24, [0, 1] * 2)] * 2


def test_a_group_of_the_scripts_own_is_used_and_stays_its_own(tmp_path):
    def train(rank):
        del os.environ["TORCHELASTIC_RUN_ID"], os.environ["MASTER_PORT"]
        apart = small(seed=rank).learn(16)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        total = torch.ones(())
        model = small(seed=rank).learn(32, At(3, lambda model: dist.all_reduce(total)))
        dist.all_reduce(total)
        os.environ["CANTER_DISTRIBUTED"] = "0"
        assert np.array_equal(weights(small(seed=rank).learn(16)), weights(apart))
        return weights(model).tolist(), model._n_updates, total.item()

    first, second = results(train)
    assert first == second and first[1:] == (1, 4)
