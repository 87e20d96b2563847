"""A run that crashes and is started again ends as one that was never saved at all."""

import copy
import datetime
import itertools
import random
import shutil
import threading
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from canter import (
    A2C,
    ARS,
    DDPG,
    DQN,
    PPO,
    QRDQN,
    SAC,
    TD3,
    TQC,
    TRPO,
    CrossQ,
    HerReplayBuffer,
    MaskablePPO,
    Rainbow,
    RecurrentPPO,
)
from canter.common.callbacks import BaseCallback, EvalCallback
from canter.common.env_util import make_vec_env
from canter.common.envs import BitFlippingEnv, InvalidActionEnvDiscrete
from canter.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.vec_env import VecNormalize
from canter.store import archive
from canter.training.resume import ResumeWarning, newest_checkpoint
from tests.resume.runs import At, Crash, crashing, fingerprint, off_policy, ppo, with_rows
from tests.training.twins import PUSH, VECTOR, drifts, small, weights

pytestmark = pytest.mark.filterwarnings("error::canter.store.state.ResumeWarning")
STEPS = 112


class Dropping(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))

    def forward(self, observations):
        return self.layers(observations)


def masked():
    return make_vec_env(lambda: InvalidActionEnvDiscrete(4, ep_length=5, n_invalid_actions=2), 2)


def bits():
    return make_vec_env(lambda: BitFlippingEnv(3, max_steps=3), 2)


EAGER = dict(backend="eager")  # which spares compiling each algorithm
MODELS = {
    "ppo": ppo,
    "ppo, normalised, a schedule": lambda: ppo(env=VecNormalize(drifts()), learning_rate=lambda left: 0.01 * left),
    "ppo, gSDE": lambda: ppo(env=drifts(VECTOR, PUSH), use_sde=True, sde_sample_freq=3, **EAGER),
    "ppo, dropout": lambda: ppo(policy_kwargs=dict(features_extractor_class=Dropping), **EAGER),
    "masks": lambda: small(MaskablePPO, masked(), **EAGER),
    "memory": lambda: small(RecurrentPPO, policy="MlpLstmPolicy", policy_kwargs=dict(lstm_hidden_size=4), **EAGER),
    "a2c": lambda: small(A2C, **EAGER),
    "trpo": lambda: small(TRPO, batch_size=8, n_critic_updates=1, **EAGER),
    "ars": lambda: ARS("LinearPolicy", drifts(VECTOR, PUSH, 1), n_delta=2, seed=0, **EAGER),
    "dqn": lambda: off_policy(target_update_interval=20),
    "dqn, masks": lambda: off_policy(env=masked(), use_masking=True, **EAGER),
    "dqn, parameter noise": lambda: off_policy(param_noise=dict(interval=3), **EAGER),
    "dqn, hindsight": lambda: off_policy(
        env=bits(), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **EAGER
    ),
    "qrdqn, episodes": lambda: off_policy(QRDQN, env=drifts(n_envs=1), train_freq=(2, "episode"), **EAGER),
    "rainbow": lambda: off_policy(Rainbow, **EAGER),
    "ddpg, a walk": lambda: off_policy(
        DDPG, PUSH, action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)), train_freq=4, **EAGER
    ),
    "td3": lambda: off_policy(TD3, PUSH, action_noise=NormalActionNoise(0, np.ones(2)), train_freq=3, **EAGER),
    "sac, normalised": lambda: off_policy(SAC, env=VecNormalize(drifts(VECTOR, PUSH)), train_freq=4, **EAGER),
    "tqc, gSDE": lambda: off_policy(TQC, PUSH, use_sde=True, train_freq=4, **EAGER),
    "crossq": lambda: off_policy(CrossQ, PUSH, train_freq=4, **EAGER),
}


def check_exact(make, folder, callbacks=list, crashes=(37, 85)):
    whole = make()
    whole_rows = with_rows(whole)
    expected = fingerprint(whole.learn(STEPS, callbacks(), log_interval=1))
    for step in crashes:
        with_rows(model := make())
        crashing(model, STEPS, folder, step, callbacks(), log_interval=1)

    resumed, seen = make(), []
    rows = with_rows(resumed)
    watch = [*callbacks(), lambda *_: seen.append(resumed.num_timesteps) or True]
    resumed.learn(STEPS, watch, log_interval=1, checkpoint_dir=folder)
    assert seen[0] > 64, "it started over"
    assert fingerprint(resumed) == expected
    assert rows.rows == whole_rows.rows != []
    return resumed


@pytest.mark.parametrize("name", MODELS)
def test_every_algorithm_goes_on_bit_for_bit(name, tmp_path):
    check_exact(MODELS[name], tmp_path)


class Meddling(BaseCallback):
    """Changes what a user can, before the last checkpoint."""

    def __init__(self, history):
        super().__init__()
        self.history, self.chance = history, np.random.RandomState(0)

    def _on_step(self):
        self.history.append(self.num_timesteps)
        self.locals["rewards"] += self.chance.normal() * len(self.history)
        if self.num_timesteps == 20:
            model, policy = self.model, self.model.policy
            model.ent_coef, model.gamma, model.learning_rate, model.n_epochs = 0.1, 0.5, 0.02, 1
            policy.value_net.bias.requires_grad_(False)
            policy.optimizer = torch.optim.SGD(reversed(list(policy.parameters())), 0.1, momentum=0.9)
        return True


def test_what_a_callback_did_and_remembers_is_kept(tmp_path):
    histories = []

    def callbacks():
        histories.append([])
        return [Meddling(histories[-1])]

    resumed = check_exact(lambda: ppo(backend="auto"), tmp_path, callbacks)
    assert type(resumed.policy.optimizer) is torch.optim.SGD
    assert histories[-1] == histories[0] == list(range(2, STEPS + 1, 2))


def test_evaluations_go_on(tmp_path):
    def callbacks():
        return [
            EvalCallback(make_vec_env(lambda: drifts().envs[0], seed=1), eval_freq=7, deterministic=False, verbose=0)
        ]

    check_exact(ppo, tmp_path, callbacks)


class Counting(PPO):
    def _setup_model(self):
        super()._setup_model()
        self.lock, self.bonus = threading.Lock(), torch.zeros(())

    def train(self):
        self.bonus = self.bonus + 1
        self.ent_coef = self.bonus.item() / 10
        super().train()


def test_a_subclass_keeps_its_attributes_though_one_cannot_be_saved(tmp_path):
    assert check_exact(lambda: small(Counting), tmp_path).bonus == STEPS / 16


def test_a_run_without_a_seed_goes_on_as_it_would_have(tmp_path):
    first = ppo(seed=None)
    crashing(first, STEPS, tmp_path / "a", 50)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    ends = [fingerprint(ppo(seed=None).learn(STEPS, checkpoint_dir=tmp_path / name)) for name in "ab"]
    assert ends[0] == ends[1]


def test_a_finished_run_is_not_trained_again(tmp_path):
    expected = fingerprint(off_policy().learn(STEPS, checkpoint_dir=tmp_path))
    again = off_policy().learn(STEPS, lambda *_: pytest.fail("it took a step"), checkpoint_dir=tmp_path)
    assert fingerprint(again) == expected
    assert again.replay_buffer.full


def test_a_stop_by_a_callback_can_be_gone_on_from(tmp_path):
    expected = fingerprint(ppo().learn(STEPS))
    assert ppo().learn(STEPS, At(54, lambda: False), checkpoint_dir=tmp_path, checkpoint_every=16).num_timesteps == 54
    assert fingerprint(ppo().learn(STEPS, At(10**6, lambda: False), checkpoint_dir=tmp_path)) == expected


def test_the_same_model_goes_on_after_a_crash(tmp_path):
    expected = fingerprint(off_policy().learn(STEPS))
    model = crashing(off_policy(), STEPS, tmp_path, 61)
    assert fingerprint(model.learn(STEPS, checkpoint_dir=tmp_path)) == expected


@pytest.mark.parametrize("make", [ppo, off_policy])
def test_each_call_in_a_loop_ends_as_it_did(make, tmp_path):
    def script(callback=None, **resuming):
        model, seen = make(), []
        for rate in (0.01, 0.02, 0.03):
            model.learning_rate = rate
            model.learn(32, callback, reset_num_timesteps=False, **resuming)
            seen.append((model.num_timesteps, weights(model).tobytes()))
        return seen

    expected = script()
    for step in (40, 90):
        with pytest.raises(Crash):
            script(At(step), checkpoint_dir=tmp_path, checkpoint_every=16)
    assert script(checkpoint_dir=tmp_path) == expected
    assert script(lambda *_: pytest.fail("it took a step"), checkpoint_dir=tmp_path) == expected


def test_a_checkpoint_is_a_model_file(tmp_path):
    model = off_policy().learn(STEPS, checkpoint_dir=tmp_path)
    assert np.array_equal(weights(DQN.load(newest_checkpoint(tmp_path))), weights(model))


def test_an_environment_that_a_callback_brought_is_reported(tmp_path):
    model = off_policy()
    crashing(model, STEPS, tmp_path, 70, [At(20, lambda: model.set_env(drifts()))])
    with pytest.warns(ResumeWarning, match="set_env.*new episodes"):
        assert off_policy().learn(STEPS, checkpoint_dir=tmp_path).num_timesteps >= STEPS


def test_a_function_that_a_callback_assigned_is_reported(tmp_path):
    model = ppo(ent_coef=0.0)
    crashing(model, STEPS, tmp_path, 70, [At(20, lambda: setattr(model, "ent_coef", lambda left: left))])
    with pytest.warns(ResumeWarning, match="ent_coef had become .*lambda"):
        ppo().learn(STEPS, checkpoint_dir=tmp_path)


class Grasping(BaseCallback):
    """Takes hold of parts of the run only once that is under way, and keeps a history with a row for each step."""

    def __init__(self):
        super().__init__()
        self.optimizer = self.opponent = self.env = self.live = None
        self.rows = [{"step": step, "seen": np.ones(2), "kind": "old"} for step in range(300)]
        self.visits, self.days = defaultdict(lambda: defaultdict(int)), []

    def _on_step(self):
        policy = self.model.policy
        if self.optimizer is None:
            self.optimizer = torch.optim.Adam(policy.value_net.parameters(), 0.1)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
            self.opponent, self.env, self.live = copy.deepcopy(policy), self.training_env.envs[0], policy.state_dict()
        self.rows.append({"step": self.num_timesteps, "seen": np.zeros(2), "kind": "new"})
        self.visits[self.n_calls % 2][self.n_calls % 3] += 1
        self.days.append((self.n_calls, datetime.date(2020, 1, 1)))
        action = self.opponent.predict(self.locals["new_obs"], deterministic=True)[0]
        known = self.env.episodes + self.live["value_net.bias"].item() + self.visits[0][0] + len(self.days)
        self.locals["rewards"] += action + known + sum(row["step"] for row in self.rows) / 1e5
        return True

    def _on_rollout_end(self):
        self.optimizer.zero_grad()
        self.model.policy.value_net.weight.square().sum().backward()
        self.optimizer.step()
        self.scheduler.step()


def test_what_a_callback_took_hold_of_is_the_real_thing_again(tmp_path):
    check_exact(lambda: ppo(**EAGER), tmp_path, lambda: [Grasping()])


class Decay:
    def __init__(self):
        self.calls = []

    def rate(self, progress):
        self.calls.append(progress)
        return 0.01 / len(self.calls)


def test_a_schedule_that_counts_its_calls_is_not_moved_on_by_saving(tmp_path):
    check_exact(lambda: ppo(learning_rate=Decay().rate), tmp_path)


def test_the_same_model_stops_where_the_call_would_have(tmp_path):
    model = crashing(ppo(), 96, tmp_path, 55, reset_num_timesteps=False)
    assert model.learn(96, reset_num_timesteps=False, checkpoint_dir=tmp_path).num_timesteps == 96


def test_a_deadline_is_each_job_s_own(tmp_path):
    clock = itertools.count(0.5)

    class Deadline(BaseCallback):
        def _on_training_start(self):
            self.began = next(clock)

        def _on_step(self):
            return next(clock) - self.began < 20

    jobs = [ppo().learn(STEPS, Deadline(), checkpoint_dir=tmp_path, checkpoint_every=16) for _ in range(3)]
    assert [job.num_timesteps for job in jobs] == [40, 72, 104]


def test_stages_keep_their_environments_callbacks_draws_and_files(tmp_path):
    def script(*crash, **resuming):
        model, envs, counter = off_policy(**EAGER), [drifts(), drifts()], At(10**6)
        for seed, env in enumerate(envs):
            env.seed(seed)
        for stage in range(3):
            model.set_env(envs[stage % 2])
            model.gamma = random.random() / (1 + counter.n_calls)
            model.learn(32, [*crash] if stage == 1 else [counter], reset_num_timesteps=False, **resuming)
            model.save_replay_buffer(tmp_path / f"{stage}.zip")
        return fingerprint(model)

    expected = script()
    with pytest.raises(Crash):
        script(At(50), checkpoint_dir=tmp_path / "run", checkpoint_every=8)
    with pytest.warns(ResumeWarning, match="not saved again"):
        assert script(checkpoint_dir=tmp_path / "run") == expected
    (first := off_policy()).load_replay_buffer(tmp_path / "0.zip")
    assert first.replay_buffer.pos == 16


def test_what_a_callback_cannot_get_back_is_reported(tmp_path):
    def holder():
        callback = At(10, lambda: setattr(callback, "lock", threading.Lock()))
        return [callback]

    crashing(ppo(), STEPS, tmp_path, 40, holder())
    with pytest.warns(ResumeWarning, match=r"At\.lock had become a lock"):
        ppo().learn(STEPS, holder(), checkpoint_dir=tmp_path)


def test_a_callback_that_outgrows_a_checkpoint_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_JSON_ITEMS", 30_000)
    hoarder = At(10**6)
    hoarder.things = [{number: None} for number in range(10_000)]
    with pytest.warns(ResumeWarning, match="At holds too many"):
        assert ppo().learn(32, hoarder, checkpoint_dir=tmp_path).num_timesteps == 32
