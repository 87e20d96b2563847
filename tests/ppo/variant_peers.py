"""Has the real CleanRL and Tianshou learn from a model's rollouts: its first weights, actions and minibatch order."""

import builtins
import contextlib
import copy
import io
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from canter import PPO
from tests import oracles
from tests.training.twins import drifts

N_ENVS = 2
SPACES = {
    "atari": (spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(3)),
    "mujoco": (spaces.Box(-1, 1, (3,), np.float32), spaces.Box(np.float32([0, -3]), np.float32([0.5, 1]))),
}


@dataclass
class Lesson:
    """What a model met in one call of `learn`, and what it was before and after."""

    model: PPO
    total: int
    first: nn.Module
    steps: list[SimpleNamespace] = field(default_factory=list)
    orders: list[np.ndarray] = field(default_factory=list)

    def gap_to(self, learned: nn.Module) -> float:
        """How far the model's weights are from those of `learned`, as a share of how far those have moved."""
        first, ours, theirs = (policy.parameters_to_vector() for policy in (self.first, self.model.policy, learned))
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - first))


def lesson(variant, family, total, observation_space=None, **options):
    env = drifts(observation_space or SPACES[family][0], SPACES[family][1], N_ENVS)
    policy = "CnnPolicy" if family == "atari" else "MlpPolicy"
    model = PPO(policy, env, variant=variant, seed=0, device="cpu", **options)
    taught, shuffle = Lesson(model, total, copy.deepcopy(model.policy)), model.rollout_buffer.shuffled_rows

    def note_step(variables, _):
        names = ("actions", "clipped_actions", "new_obs", "rewards", "dones", "infos")
        step = {name: copy.deepcopy(variables[name]) for name in names}
        cut = np.array([info.get("TimeLimit.truncated", False) for info in step["infos"]])
        taught.steps.append(SimpleNamespace(**step, obs=variables["obs_tensor"].numpy().copy(), truncated=cut))
        return True

    def note_orders(*args):
        taught.orders.extend(orders := shuffle(*args))
        return orders

    with mock.patch.object(model.rollout_buffer, "shuffled_rows", note_orders):
        model.learn(total, note_step)
    return taught


def _in_cleanrls_order(policy):
    if not hasattr(policy, "log_std"):
        parts = policy.features_extractor, policy.action_net, policy.value_net
        return [*nn.ModuleList(parts).parameters()]
    parts = policy.mlp_extractor.value_net, policy.value_net, policy.mlp_extractor.policy_net, policy.action_net
    return [policy.log_std, *nn.ModuleList(parts).parameters()]


def learned_by_cleanrl(taught, folder, **arguments):
    """Runs the whole script as it is, with its own defaults. Its environments, dice and logger are stand-ins."""
    model, steps, orders = taught.model, iter(taught.steps), iter(taught.orders)
    script = folder / (
        "ppo_atari.py" if isinstance(model.action_space, spaces.Discrete) else "ppo_continuous_action.py"
    )
    source, actions = script.read_text(encoding="utf-8"), (step.actions for step in taught.steps)
    is_old_gym, learned = "import gymnasium" not in source, copy.deepcopy(taught.first)
    arguments |= dict(num_envs=N_ENVS, num_steps=model.n_steps, total_timesteps=taught.total, cuda=False)

    class Envs:
        single_observation_space, single_action_space = model.observation_space, model.action_space

        def __init__(self, makers): ...

        def reset(self, seed=None):
            return taught.steps[0].obs if is_old_gym else (taught.steps[0].obs, {})

        def step(self, _):
            step = next(steps)
            ends = [step.dones] if is_old_gym else [step.dones & ~step.truncated, step.truncated]
            return step.new_obs, step.rewards, *ends, {}

        def close(self): ...

    def adam(parameters, **settings):
        parameters = list(parameters)
        for theirs, ours in zip(parameters, _in_cleanrls_order(learned), strict=True):
            theirs.data = ours.data.view(theirs.shape)
        return torch.optim.Adam(parameters, **settings)

    def acting_alike(cls):
        return type(cls.__name__, (cls,), {"sample": lambda self: torch.as_tensor(next(actions))})

    def shuffle(indices):  # its rows go by time first, and ours by environment
        env, time = np.divmod(next(orders), model.n_steps)
        indices[:] = time * N_ENVS + env

    gym = SimpleNamespace(vector=SimpleNamespace(SyncVectorEnv=Envs), spaces=spaces)
    stand_ins = {
        "gym": gym,
        "gymnasium": gym,
        "tyro": SimpleNamespace(cli=lambda cls: cls(**arguments)),
        "distutils.util": SimpleNamespace(strtobool=lambda text: text == "True"),
        "torch.optim": SimpleNamespace(optim=SimpleNamespace(Adam=adam)),
        "torch.distributions.normal": SimpleNamespace(Normal=acting_alike(torch.distributions.Normal)),
        "torch.distributions.categorical": SimpleNamespace(Categorical=acting_alike(torch.distributions.Categorical)),
        "torch.utils.tensorboard": mock.Mock(),
        "stable_baselines3.common.atari_wrappers": mock.Mock(),
        "cleanrl_utils.atari_wrappers": mock.Mock(),
    }
    own = {**vars(builtins), "__import__": lambda name, *rest: stand_ins.get(name) or __import__(name, *rest)}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.items()]
    with (
        mock.patch.object(sys, "argv", [script.name, *flags]),
        mock.patch.object(np.random, "shuffle", shuffle),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        was_deterministic = torch.backends.cudnn.deterministic
        try:
            exec(
                compile(source, script, "exec"), {"__name__": "__main__", "__file__": str(script), "__builtins__": own}
            )
        finally:
            torch.backends.cudnn.deterministic = was_deterministic
    assert next(steps, None) is None, "CleanRL took fewer steps"
    return learned


class _Tower(nn.Module):
    """An actor or a critic, as Tianshou calls them, on the layers of one of our policies."""

    max_action = 1.0

    def __init__(self, policy, is_actor):
        super().__init__()
        hidden = policy.mlp_extractor.policy_net if is_actor else policy.mlp_extractor.value_net
        self.layers = nn.Sequential(
            policy.features_extractor, hidden, policy.action_net if is_actor else policy.value_net
        )
        self.is_actor, self.log_std = is_actor, getattr(policy, "log_std", None) if is_actor else None

    def forward(self, obs, state=None, info=None):
        obs = torch.as_tensor(obs)
        out = self.layers(obs / 255 if obs.dtype == torch.uint8 else obs)
        if not self.is_actor:
            return out
        return (out if self.log_std is None else (out, self.log_std.exp().expand_as(out))), state


def _distribution(output):
    kinds = torch.distributions
    return (
        kinds.Independent(kinds.Normal(*output), 1) if isinstance(output, tuple) else kinds.Categorical(logits=output)
    )


TIANSHOUS_EXAMPLES = {
    "atari": dict(lr=2.5e-4, eps=1e-5, repeat=4, ent_coef=0.01, eps_clip=0.1, advantage_normalization=True),
    "mujoco": dict(lr=3e-4, eps=1e-8, repeat=10, ent_coef=0.0, eps_clip=0.2, advantage_normalization=False),
}
"""The arguments of its examples/atari/atari_ppo.py and examples/mujoco/mujoco_ppo.py, which its wheel leaves out."""


def _tianshou_1(ts, towers, acting, settings, total, rows):
    optimizer = torch.optim.Adam(nn.ModuleList(towers).parameters(), lr=settings.pop("lr"), eps=settings.pop("eps"))
    sampling = SimpleNamespace(num_epochs=1, step_per_epoch=total, step_per_collect=rows)
    scheduler = oracles.tianshou("highlevel.params.lr_scheduler").LRSchedulerFactoryLinear(sampling)
    settings["reward_normalization"] = settings.pop("return_scaling")
    policy = ts.policy.PPOPolicy(
        actor=towers[0],
        critic=towers[1],
        optim=optimizer,
        lr_scheduler=scheduler.create_scheduler(optimizer),
        **acting | settings,
    )
    return policy, lambda buffer, **sizes: policy.update(0, buffer, **sizes)


def _tianshou_2(ts, towers, acting, settings, total, rows):
    optim = ts.algorithm.optim
    factory = optim.AdamOptimizerFactory(lr=settings.pop("lr"), eps=settings.pop("eps"))
    factory.with_lr_scheduler_factory(optim.LRSchedulerFactoryLinear(1, total, rows))
    policy = ts.algorithm.modelfree.reinforce.ProbabilisticActorPolicy(actor=towers[0], **acting)
    return policy, ts.algorithm.PPO(policy=policy, critic=towers[1], optim=factory, **settings).update


def learned_by_tianshou(taught, **changes):
    """Release 1.1 or 2.0, whichever is on the path. It also checks the actions that the environment was given."""
    ts, model, learned, orders = oracles.tianshou(), taught.model, copy.deepcopy(taught.first), iter(taught.orders)
    is_box, rows = isinstance(model.action_space, spaces.Box), model.n_steps * N_ENVS
    settings = TIANSHOUS_EXAMPLES["mujoco" if is_box else "atari"] | dict(vf_coef=0.25, max_grad_norm=0.5)
    settings |= dict(value_clip=True, return_scaling=is_box, recompute_advantage=is_box) | changes
    acting = dict(dist_fn=_distribution, action_space=model.action_space, action_scaling=is_box)
    acting["action_bound_method"] = "clip" if is_box else None
    repeat, towers = settings.pop("repeat"), [_Tower(learned, True), _Tower(learned, False)]
    make = _tianshou_1 if ts.__version__.startswith("1.") else _tianshou_2
    policy, update = make(ts, towers, acting, settings, taught.total, rows)
    policy.is_within_training_step = True

    assert len(taught.steps) * N_ENVS == -(-taught.total // rows) * rows
    for first in range(0, len(taught.steps), model.n_steps):
        buffer = ts.data.VectorReplayBuffer(rows, N_ENVS, ignore_obs_next=not is_box)
        for step in taught.steps[first : first + model.n_steps]:
            np.testing.assert_allclose(step.clipped_actions, policy.map_action(step.actions), atol=1e-6)
            following = [info.get("terminal_observation", obs) for info, obs in zip(step.infos, step.new_obs)]
            ends = dict(terminated=step.dones & ~step.truncated, truncated=step.truncated)
            buffer.add(ts.data.Batch(obs=step.obs, act=step.actions, rew=step.rewards, obs_next=following, **ends))
        with mock.patch.object(np.random, "permutation", lambda _: next(orders)):
            update(buffer, batch_size=model.batch_size, repeat=repeat)
    assert next(orders, None) is None, "Tianshou made fewer passes"
    return learned
