"""Guards are skipped only while none of the user's code can run."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from canter import A2C, DQN, replay
from canter.common.buffers import RolloutBuffer
from canter.common.env_util import make_vec_env
from canter.common.logger import KVWriter, Logger
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.vec_env import VecEnvWrapper
from canter.replay.safety.guards import Guards


def cartpole(**options):
    return A2C("MlpPolicy", make_vec_env("CartPole-v1"), seed=0, backend="auto", **options).learn(20)


class Swap:
    """On its twelfth call, gives the model a critic that says 7 whatever it sees."""

    def __init__(self, model):
        self.model, self.calls = model, 0

    def __call__(self, result=None):
        self.calls += 1
        if self.calls == 12:
            critic = nn.Linear(64, 1).requires_grad_(False)
            nn.init.zeros_(critic.weight)
            nn.init.constant_(critic.bias, 7)
            self.model.policy.value_net = critic
        return result


def from_a_wrapper(model, swap, patch):
    model.env.envs[0] = gym.wrappers.TransformReward(model.env.envs[0], swap)


def from_a_schedule(model, swap, patch):
    model.ent_coef = lambda _: swap(0.0)


def from_the_learning_rate(model, swap, patch):
    model.learning_rate = lambda _: swap(1e-3)


def from_a_log_writer(model, swap, patch):
    class Writer(KVWriter):
        def write(self, *args):
            swap()

    model.set_logger(Logger(None, [Writer()]))


def from_a_method_on_the_model(model, swap, patch):
    model.train = lambda: swap(A2C.train(model))


def from_a_patched_class(model, swap, patch):
    reset = RolloutBuffer.reset
    patch.setattr(RolloutBuffer, "reset", lambda self: swap(reset(self)))


def from_an_optimizer_hook(model, swap, patch):
    model.policy.optimizer.register_step_post_hook(lambda *args: swap())


def from_a_forward_hook(model, swap, patch):
    model.policy.action_net.register_forward_hook(lambda *args: swap())


@pytest.mark.parametrize("install", [value for name, value in list(globals().items()) if name.startswith("from_")])
def test_a_change_made_from_any_user_code_is_noticed(install, monkeypatch):
    model = cartpole()
    install(model, Swap(model), monkeypatch)
    model.learn(100, log_interval=1)
    assert (model.rollout_buffer.values == 7).all()
    assert model.logger.name_to_value["train/explained_variance"] == pytest.approx(0, abs=1e-4)
    assert not replay.is_sealed()


def test_with_no_user_code_guards_are_checked_a_few_times_and_not_on_each_step(monkeypatch):
    model, checks, check = cartpole(), [], Guards._check
    monkeypatch.setattr(Guards, "_check", lambda self: checks.append(1) or check(self))
    model.learn(500)
    assert 0 < len(checks) < 20


def test_a_vec_env_that_reuses_its_arrays_leaves_the_rollout_right():
    class Reusing(VecEnvWrapper):
        shared = np.zeros((1, 4), np.float32)

        def reset(self):
            self.shared[:] = self.venv.reset()
            return self.shared

        def step_wait(self):
            self.shared[:], *rest = self.venv.step_wait()
            return self.shared, *rest

    reusing, plain = (A2C("MlpPolicy", wrap(make_vec_env("CartPole-v1")), seed=0) for wrap in (Reusing, lambda e: e))
    np.testing.assert_array_equal(*(model.learn(5).rollout_buffer.observations for model in (reusing, plain)))


def test_what_is_logged_does_not_depend_on_whether_user_code_runs():
    def logged(callback):
        model, rows = cartpole(), []
        model.set_logger(Logger(None, []))
        dump = Logger.dump
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("canter.training.sealing._is_stock", lambda thing: True)
            patch.setattr(Logger, "dump", lambda self, step: rows.append(dict(self.name_to_value)) or dump(self, step))
            model.learn(115, callback, log_interval=7)
        return [{k: v for k, v in row.items() if "train/" in k} for row in [*rows, model.logger.name_to_value]]

    sealed = logged(None)
    assert [row["train/n_updates"] for row in sealed] == [10, 17, 24, 27]
    assert sealed == logged(lambda *_: True)


def test_under_one_seal_each_rollout_goes_to_the_buffer_that_it_was_given():
    model = cartpole()
    callback, own = model._init_callback(None), model.rollout_buffer
    other = RolloutBuffer(5, model.observation_space, model.action_space, "cpu")
    replay.seal()
    try:
        for buffer in (own, own, other):
            first = model._last_obs
            assert model.collect_rollouts(model.env, callback, buffer, 5) and replay.is_sealed()
            assert buffer.full and (buffer.observations[0] == first).all()
    finally:
        replay.unseal()


@pytest.mark.parametrize("n_envs", [1, 3])
def test_sealed_rollouts_give_the_same_bits_as_watched_ones(n_envs):
    def trained(callback):
        env = make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 7})
        model = A2C("MlpPolicy", env, seed=0, backend="replay").learn(60 * n_envs, callback)
        return [*map(np.asarray, model.policy.state_dict().values()), *model.rollout_buffer.flattened()]

    for sealed, watched in zip(trained(None), trained(lambda *_: True), strict=True):
        np.testing.assert_array_equal(sealed, watched, strict=True)


class Peeking(BaseFeaturesExtractor):
    """Its features depend on something that the training loop changes."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.peek = lambda: 0

    def forward(self, observations):
        return observations + self.peek()


def episodes_so_far(model):
    monitor = model.env.envs[0]
    return lambda: len(monitor.episode_lengths)


def steps_so_far(model):
    return lambda: model.num_timesteps / 10


@pytest.mark.parametrize(
    ("algorithm", "peek", "lengths"),
    [(A2C, episodes_so_far, [40]), (A2C, steps_so_far, [1, 1]), (DQN, episodes_so_far, [40])],
)
def test_a_forward_that_reads_what_the_loop_changes_gives_what_it_would_eagerly(algorithm, peek, lengths):
    def trained(backend):
        env = make_vec_env("CartPole-v1", env_kwargs={"max_episode_steps": 18}, seed=0)
        options = (
            {"n_steps": 3} if algorithm is A2C else {"learning_starts": 0, "buffer_size": 50, "learning_rate": 0.01}
        )
        network = {"features_extractor_class": Peeking, "net_arch": []}
        model = algorithm("MlpPolicy", env, policy_kwargs=network, seed=0, backend=backend, **options)
        for module in model.policy.modules():
            if isinstance(module, Peeking):
                module.peek = peek(model)
        for length in lengths:  # the count starts again, at a value for which there is a program
            model.learn(length)
        return model

    replayed, eager = trained("auto"), trained("eager")
    assert all(piece.backend == "replay" for piece in replayed.backend_report().pieces.values())
    torch.testing.assert_close(replayed.policy.state_dict(), eager.policy.state_dict(), atol=1e-4, rtol=1e-3)
