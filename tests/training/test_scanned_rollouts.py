"""A rollout that is taken in one call, against the same one taken step by step in eager PyTorch."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from canter import A2C, PPO, BadStepError, ReplayError
from canter.common.buffers import RolloutBuffer
from canter.common.callbacks import BaseCallback, CallbackList, EvalCallback, EveryNTimesteps
from canter.common.monitor import load_results
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.vec_env import VecMonitor, VecNormalize
from canter.envs import TensorEnv
from canter.envs.classic import Pendulum
from canter.replay.tree import leaves_of
from canter.training import scanned_rollouts
from canter.training.callbacks import CheckpointCallback, ProgressBarCallback
from canter.training.callbacks.skipping import idle_steps
from tests.envs.tensor_envs import Mixed, Walk
from tests.resume.runs import Crash, fingerprint

COLUMNS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "returns")


def made(env, backend="auto", algorithm=PPO, learns=False, n_steps=8, **options):
    """Unless it `learns`, only `rollout` is ever compiled."""
    options["policy_kwargs"] = {"net_arch": []} | options.get("policy_kwargs", {})
    sizes = {} if algorithm is A2C else {"batch_size": n_steps * env.num_envs, "n_epochs": 1}
    policy = "MultiInputPolicy" if isinstance(env, Mixed) else "MlpPolicy"
    model = algorithm(policy, env, n_steps=n_steps, seed=0, device="cpu", backend=backend, **sizes, **options)
    if not learns:
        model.train = lambda: None
    return model


def twins(make_env, **options):
    return [made(make_env(backend=backend), backend, **options) for backend in ("auto", "eager")]


def piece(model):
    return model.backend_report().pieces["rollout"]


def assert_alike(model, reference):
    def facts(each):
        episodes = [(episode["r"], episode["l"]) for episode in each.ep_info_buffer]
        columns = [getattr(each.rollout_buffer, name) for name in COLUMNS]
        weights = [weight.detach().numpy() for weight in each.policy.parameters()]
        return leaves_of([np.array(episodes), columns, weights, each._last_obs, each.num_timesteps])

    for ours, expected in zip(facts(model), facts(reference), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)
    assert model._runtime.noise.generator.random() == reference._runtime.noise.generator.random()
    assert model.env.unwrapped._noise.generator.random() == reference.env.unwrapped._noise.generator.random()


def test_buffer_episodes_and_weights_are_those_of_stepping_and_a_resumed_run_has_the_same_bits(tmp_path):
    def swing(backend):
        return Pendulum(2, max_episode_steps=5, backend=backend)

    options = dict(algorithm=A2C, learns=True, policy_kwargs={"log_std_init": 1.0})  # so that actions are clipped
    model, reference = (each.learn(64) for each in twins(swing, **options))
    assert np.abs(model.rollout_buffer.actions).max() > 2
    assert (piece(model).backend, piece(model).recordings) == ("replay", 1)
    assert "act" not in model.backend_report().pieces
    assert not model._runtime._steps["rollout"].outcome.program._pauses  # one native call
    assert_alike(model, reference)

    class Crashing(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_start(self):
            if self.model.num_timesteps == 48 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                raise Crash

    def run():
        return made(swing("auto"), **options).learn(
            64, Crashing(), checkpoint_dir=tmp_path / "run", checkpoint_every=16
        )

    with pytest.raises(Crash):
        run()
    whole = made(swing("auto"), **options).learn(64, Crashing())
    resumed = run()
    ours, expected = fingerprint(resumed), fingerprint(whole)
    assert all(ours[name] == expected[name] for name in ("parameters", "counts", "episodes"))


def test_nested_spaces_and_a_rollout_of_several_calls(monkeypatch):
    monkeypatch.setattr(scanned_rollouts, "_MOST_ROWS", 12)
    model, reference = (each.learn(48) for each in twins(Mixed))
    assert_alike(model, reference)
    assert model._runtime._steps["rollout"].outcome.passes == 4


class Centred(BaseFeaturesExtractor):
    """Its rows depend on each other, so a last observation has to be valued alone."""

    def __init__(self, space):
        super().__init__(space, 1)

    def forward(self, observations):
        return observations - 0.5 * observations.mean(0)


@pytest.mark.parametrize(
    "options",
    [{"policy_kwargs": {"features_extractor_class": Centred}}, {"bootstrap_obs": "current", "time_horizon": 2}],
)
def test_other_ways_to_value_a_cut_episode(options):
    model, reference = (each.learn(32) for each in twins(Walk, **options))
    assert piece(model).backend == "replay"
    assert_alike(model, reference)


class Cliff(TensorEnv):
    """Its last observation is outside the space, where one-hot coding would fail."""

    def __init__(self, backend):
        super().__init__(2, spaces.Discrete(3), spaces.MultiBinary(2), max_episode_steps=3, backend=backend)

    def reset_state(self):
        return self.integers(0, 2)

    def step_state(self, state, action):
        state = state + action[:, 0]
        return state, state, state > 2


SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True, "net_arch": [2]}}


@pytest.mark.parametrize(("make_env", "options"), [(Cliff, {}), (Pendulum, SQUASHED)])
def test_other_observations_and_actions(make_env, options):
    model, reference = (each.learn(32) for each in twins(make_env, **options))
    assert piece(model).backend == "replay"
    assert_alike(model, reference)


def test_a_monitor_writes_the_same_episodes_and_parameters_may_change(tmp_path):
    def monitored(backend):
        with pytest.warns(UserWarning, match="already wrapped"):
            return VecMonitor(Walk(backend=backend), tmp_path / backend / "monitor.csv")

    model, reference = twins(monitored)
    for each in (model, reference):
        each.learn(16)
        each.gamma = 0.5
        each.env.set_attr("stride", 1.5)
        each.learn(32, reset_num_timesteps=False)
    assert (piece(model).backend, piece(model).recordings) == ("replay", 2)
    assert_alike(model, reference)
    ours, expected = (load_results(tmp_path / backend)[["r", "l"]] for backend in ("auto", "eager"))
    assert len(ours) > 10
    assert ours.equals(expected)


@pytest.mark.parametrize("is_hashable", [False, True])
def test_an_environment_is_not_taken_for_an_equal_one(is_hashable):
    @dataclasses.dataclass(unsafe_hash=is_hashable)
    class Configured(Walk):
        backend: str

        def __post_init__(self):
            super().__init__(seed=0, backend=self.backend)

    model, reference = twins(Configured)
    for each in (model, reference):
        each.learn(16).set_env(Configured(each.backend))
        each.learn(16)
    assert piece(model).backend == "replay"
    assert_alike(model, reference)
    assert model.env.state.tolist() == reference.env.state.tolist()


class Notes(BaseCallback):
    def __init__(self):
        super().__init__()
        self.notes = []

    def _on_step(self):
        self.notes.append((self.num_timesteps, self.model.rollout_buffer.pos, self.locals["new_obs"].tolist()))
        return len(self.notes) < 3


class AtEnds(Notes):
    def _on_step(self):
        """Nothing."""
        return True

    def _on_rollout_end(self):
        self.notes.append((self.n_calls, self.num_timesteps, self.locals["new_obs"].tolist()))


def test_periodic_callbacks_see_what_they_would_have_and_keep_the_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(scanned_rollouts, "SHORT", 3)
    seen, models = [], twins(Walk, n_steps=16)
    for model in models:
        folder, notes, ends = tmp_path / model.backend, Notes(), AtEnds()
        evaluation = EvalCallback(Walk(backend="eager"), eval_freq=13, n_eval_episodes=2, log_path=folder, verbose=0)
        callbacks = [evaluation, CheckpointCallback(20, folder), EveryNTimesteps(35, notes), ends]
        model.learn(1000, callbacks, progress_bar=True)
        counts = [(each.n_calls, each.num_timesteps) for each in callbacks]
        files = sorted(path.name for path in folder.iterdir())
        seen.append((notes.notes, ends.notes, counts, files, evaluation.evaluations_timesteps))
    assert seen[0] == seen[1]
    assert models[0].num_timesteps == 108  # where the third note stops it
    assert piece(models[0]).backend == "replay"
    assert_alike(*models)


def test_only_callbacks_that_are_sure_to_do_nothing_are_skipped():
    class Stops(BaseCallback):
        def _on_step(self):
            return False

    class Listens(AtEnds):
        def update_locals(self, locals_):
            pass

    class Proxy:
        """Of a decorator, which shows the code that it wraps."""

        __code__ = AtEnds._on_step.__code__

    patched = AtEnds()
    patched._on_step = lambda: True
    for busy in (
        Notes(),
        Stops(),
        Listens(),
        patched,
        type("Decorated", (AtEnds,), {"_on_step": Proxy()})(),
        CallbackList([AtEnds(), Notes()]),
        EveryNTimesteps(9, Listens()),
    ):
        assert idle_steps(busy) == 0
    assert idle_steps(CallbackList([AtEnds(), ProgressBarCallback(), CheckpointCallback(7, "")])) == 6


class Counting(Walk):
    calls = 0

    def step_state(self, state, action):
        self.calls += 1
        return super().step_state(state + 0.01 * self.calls, action)


class Peeking(Walk):
    def step_state(self, state, action):
        return super().step_state(self.state, action)


class Clocked(Walk):
    def step_state(self, state, action):
        return super().step_state(state + 0.01 * self.model.num_timesteps, action)


class Ageing(Walk):
    def __init__(self, backend):
        super().__init__(backend=backend)
        self.age = torch.zeros(())

    def step_state(self, state, action):
        return super().step_state(state + self.age.add_(0.1), action)


class Doubled(Walk):
    def step_wait(self):
        obs, rewards, dones, infos = super().step_wait()
        return obs, 2 * rewards, dones, infos


class Adding(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, reward + 1, *rest)


class Tiring(Centred):
    def __init__(self, space):
        super().__init__(space)
        self.gain = nn.Buffer(torch.ones(()))

    def forward(self, observations):
        return observations * self.gain.mul_(0.9)


@pytest.mark.parametrize(
    ("make_env", "options", "reason"),
    [
        (Counting, {}, r"test_scanned_rollouts.py:\d+ changes Python state"),
        (Peeking, {}, "use the `state` argument"),
        (Clocked, {}, "reads `num_timesteps`"),
        (Ageing, {}, r"tests.*py:\d+ changes a tensor in place"),
        (Doubled, {}, "Doubled overrides `step_wait`"),
        (lambda backend: VecNormalize(Walk(backend=backend)), {}, "VecNormalize works on each step"),
        (Walk, {"gamma": lambda left: 0.5 + left / 4}, "gamma is a function"),
        (Walk, {"rollout_buffer_class": Adding}, "Adding has its own `add`"),
        (Walk, {"policy_kwargs": {"features_extractor_class": Tiring}}, "change a tensor in place"),
    ],
)
def test_what_needs_single_steps_gets_them(make_env, options, reason):
    models = twins(make_env, n_steps=2, **options)
    for model in models:
        model.env.unwrapped.model = model
        model.learn(4)
    assert piece(models[0]).backend == "eager"
    assert re.search(reason, piece(models[0]).detail)
    assert_alike(*models)


def test_the_strict_back_end_names_the_line_at_fault():
    with pytest.raises(ReplayError, match=r"rollout cannot be replayed: .*rollouts.py:\d+ changes Python state"):
        made(Counting(), "replay").learn(8)


def test_a_bad_step_is_named_as_when_stepping():
    class Breaking(Walk):
        def step_state(self, state, action):
            state = state + 1
            return state, 1 / (state[:, 0] - 12), state[:, 0] < 0

    errors = []
    for model in twins(lambda backend: Breaking(max_episode_steps=None, backend=backend)):
        with pytest.raises(BadStepError, match="env 1 returned an infinite reward at step 22") as error:
            model.learn(64)
        errors.append(str(error.value))
    assert errors[0] == errors[1]
