"""What reward signals add to a rollout. The policy's critic estimates the first, and a `SignalCritic` the others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.chunks import joined
from canter.envs.base import finished
from canter.envs.normalize import scaling_layers
from canter.envs.stepping import snapshot
from canter.envs.structure import leaf_at, leaves, map_space, nest
from canter.nets.mlagents import update_normalizers
from canter.nets.observations import as_batch
from canter.ops.gradients import BadLossError
from canter.ops.returns import generalized_advantage
from canter.ops.schedules import value_at
from canter.signals import Trail
from canter.signals.combined import CHUNK


class RawObservations:
    """Looks behind a `VecNormalize`: its statistics drift, and demonstrations have not been through it."""

    def __init__(self, env: Any, has_demonstrations: bool) -> None:
        self.space, self.paths = env.observation_space, set()
        self.wrapper: Any = None
        if not (layers := scaling_layers(env)):
            return
        inner = dict(leaves(layers[-1].venv.observation_space))
        keys = layers[-1].norm_obs_keys
        chosen = vars(layers[-1]).get("_paths") or {}  # which Stable-Baselines3's does not have
        scaled = [*chosen.values()] or [path for path in inner if keys is None or (path and path[0] in keys)]
        own = dict(leaves(self.space))
        if all(path in own and own[path].shape == inner[path].shape for path in scaled):
            self.wrapper, self.paths = layers[-1], set(scaled)
        elif has_demonstrations:
            raise ValueError(
                "GAIL compares observations from before VecNormalize with the demonstrations, and here another wrapper "
                "reshapes them afterwards. Make VecNormalize the outer one."
            )

    def latest(self, seen: Any) -> Any:
        """A copy of those of the last step or reset, which the policy has as `seen`."""
        return snapshot(seen) if self.wrapper is None else self._mixed(seen, self.wrapper.get_original_obs())

    def final(self, seen: Any, env: int) -> Any:
        """The last of an episode that has just ended, as a batch of one."""
        if self.wrapper is not None:
            try:
                seen = self._mixed(seen, self.wrapper.get_original_terminal_obs(env))
            except (AttributeError, KeyError):  # Stable-Baselines3's keeps none, and `set_env` ends episodes unseen
                seen = self._mixed(seen, self.wrapper.unnormalize_obs(seen))
        return snapshot(as_batch(seen, self.space)[0])

    def _mixed(self, seen: Any, raw: Any) -> Any:
        parts = [np.array(leaf_at(raw if path in self.paths else seen, path)) for path, _ in leaves(self.space)]
        return nest(self.space, parts)


class SignalRollout:
    """Keeps a rollout's steps, rewards them all at its end, and then has the signals learn from them."""

    def __init__(self, model: Any) -> None:
        self.model, self.signals, self.critic = model, model.signals, model.signal_critic
        self.gammas = self.signals.gammas(value_at(model.gamma, model._current_progress_remaining))
        first = self.signals.settings[self.signals.names[0]]
        self.gamma = first.gamma
        """That of the policy's critic, if it is not the model's."""
        self.strength = first.strength if first.name == "extrinsic" else 0.0
        self.endless = first.endless
        self.bootstraps = getattr(model, "truncation", "bootstrap") == "bootstrap"
        self.looks_ahead = getattr(model, "bootstrap_obs", "next") == "next"
        self.steps: list[tuple[Any, ...]] = []
        self.finals: list[Any] = []
        self.ends: list[tuple[int, int, bool]] = []
        """The step, the environment and whether it was cut short, for each of `finals`."""

    def enter(self, env: Any, obs: Any, anew: bool = False) -> None:
        """Goes on in `env`, which last gave `obs`. `anew` drops the steps so far."""
        if anew:
            self.steps, self.finals, self.ends = [], [], []
        self.raw = RawObservations(env, "gail" in self.signals.names)
        self.obs = self.raw.latest(obs)

    def add(self, step: dict[str, Any]) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """Returns the rewards and infos as the policy's critic is to take them. Learned rewards come later."""
        infos = step["infos"]
        for env in finished(step["dones"]):
            if (final := infos[env].get("terminal_observation")) is None:
                if not self.signals.learns:
                    continue
                raise ValueError(
                    f"Env {env} ended an episode without a terminal_observation in its info, which reward_signals need."
                )
            self.finals.append(self.raw.final(final, env))
            self.ends.append((len(self.steps), env, bool(infos[env].get("TimeLimit.truncated"))))
            if self.endless:
                infos = [*infos[:env], {"terminal_observation": final, "TimeLimit.truncated": True}, *infos[env + 1 :]]
        rewards = np.array(step["rewards"], np.float32)
        self.steps.append((self.obs, snapshot(step["clipped_actions"]), rewards))
        self.obs = self.raw.latest(step["new_obs"])
        return rewards * self.strength, infos

    def _trail(self, n_envs: int) -> tuple[Trail, np.ndarray]:
        """The steps, [time * env], and which of them were cut short."""
        (observations, actions, rewards), self.steps = zip(*self.steps), []
        table = map_space(
            lambda leaf, *parts: np.concatenate([np.reshape(part, (-1, *leaf.shape)) for part in parts]).astype(
                np.float32 if parts[0].dtype.kind == "f" else leaf.dtype, copy=False
            ),
            self.model.observation_space,
            *(*observations, self.obs, *self.finals),
        )
        rows = np.arange(len(rewards) * n_envs)
        next_rows, terminated, is_cut = rows + n_envs, np.zeros(len(rows), np.float32), np.zeros(len(rows), bool)
        for place, (step, env, cut) in enumerate(self.ends):
            row = step * n_envs + env
            next_rows[row], terminated[row], is_cut[row] = len(rows) + n_envs + place, not cut, cut
        actions = self.signals.unit_actions(joined(actions))
        return Trail(table, rows, next_rows, actions, terminated, np.concatenate(rewards)), is_cut

    def reward(self, buffer: Any) -> None:
        """Completes the buffer's rewards, which are the first signal's, and values the steps for the others."""
        model, signals, engine = self.model, self.signals, self.model._runtime
        self.trail, is_cut = trail, _ = self._trail(buffer.n_envs)
        chunk = min(CHUNK, len(trail.rows))
        signals.observe(seen := trail.seen(trail.rows))
        self.rewards = signals.rewards_along(engine, trail, model.device, chunk)
        if signals.names[0] != "extrinsic":
            buffer.rewards += self.rewards[:, 0].reshape(buffer.rewards.shape)
        if self.critic is None:
            return
        update_normalizers(self.critic, seen)
        values = self.critic.values_along(engine, trail, model.device, chunk)
        self.values, following = values[trail.rows], values[trail.next_rows]
        if not self.looks_ahead:
            is_last = trail.next_rows >= len(trail.rows)
            following[is_last] = self.values[is_last]
        is_over = (trail.terminated > 0) | (is_cut & (not self.bootstraps))
        following[is_over[:, None] & ~signals.endless[1:]] = 0
        self.errors = self.rewards[:, 1:] + self.gammas[1:] * following - self.values

    def estimate_advantages(self, buffer: Any, last_values: Any, dones: np.ndarray) -> None:
        """Leaves the buffer with the first signal's returns, and with the mean of all the signals' advantages."""
        usual, buffer.gamma = buffer.gamma, buffer.gamma if self.gamma is None else self.gamma
        try:
            buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
        finally:
            buffer.gamma = usual
        if self.critic is None:
            return
        errors = self.errors.reshape(*buffer.episode_starts.shape, -1)
        factors = self.gammas[1:], np.array(buffer.gae_lambda, np.float32)
        advantages = self.model._runtime.step("signal advantages", _accumulate)(errors, buffer.episode_starts, *factors)
        self.returns = advantages.reshape(self.values.shape) + self.values
        buffer.advantages[...] = (buffer.advantages + advantages.sum(2)) / len(self.signals.names)

    def learn(self) -> None:
        model, signals, trail, record = self.model, self.signals, self.trail, self.model.logger.record
        epochs, batch_size = model._signal_passes()
        manner = epochs, min(batch_size or len(trail.rows), len(trail.rows)), model.device
        for name, rewards in zip(signals.names, self.rewards.T):
            record(f"train/{name}_reward", float(rewards.mean()))
        try:
            if (statistics := signals.fit(model._runtime, trail, *manner)) is not None:
                for statistic, value in zip(signals.statistics, statistics.tolist()):
                    record(f"train/{statistic.key}", value)
            if self.critic is not None:
                self.critic.optimizer.param_groups[0]["lr"] = model.lr_schedule(model._current_progress_remaining)
                record("train/signal_value_loss", self.critic.fit(model._runtime, trail, self.returns, *manner))
                for name, values in zip(self.critic.names, self.values.T):
                    record(f"train/{name}_value", float(values.mean()))
        except BadLossError as error:
            raise BadLossError(
                f"{error} in the update at step {model.num_timesteps:,}. It has not reached the weights; lower the "
                'signals\' learning_rate, or give them network_settings={"normalize": True}.'
            ) from None


def _accumulate(errors: Tensor, starts: Tensor, gammas: Tensor, gae_lambda: Tensor) -> Tensor:
    """GAE from one-step errors, which are [time, env, signal]."""
    ends, nothing = torch.cat([starts[1:], starts[:1]]).float()[..., None], torch.zeros_like(errors)
    return generalized_advantage(errors, nothing, nothing[0], ends, gammas, gae_lambda)
