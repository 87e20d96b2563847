"""TD3+BC (Fujimoto and Gu 2021)."""

from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor

from canter.data.samples import Transitions
from canter.envs.structure import leaf_at, leaves, nest
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule
from canter.td3 import TD3
from canter.td3.policies import TD3Policy
from canter.td3_bc.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, TD3BCPolicy
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.resume import Folder
from canter.training.updates import Updater

Self = TypeVar("Self", bound="TD3BC")
_SMALLEST_VALUE = 1e-12
"""A critic that says 0 everywhere would otherwise make the loss NaN."""


class TD3BC(TD3):
    """TD3 whose actor also stays near the stored actions, so that it can learn from a dataset alone.

    The other arguments are those of `TD3`. Train it with an `OfflineTrainer`.

    :param alpha: the weight of the critic's value, relative to its own mean size, against cloning. 0 only clones.
    :param normalize_observations: standardise them by the replay buffer's, as those are at the first update. The
        statistics become part of the policy, so `predict` and exported files take observations as they come.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    coefficients = ("alpha",)  # type: ignore[assignment]

    def __init__(
        self,
        policy: str | type[TD3Policy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        *,
        alpha: float | Schedule = 2.5,
        normalize_observations: bool = True,
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        if not callable(alpha) and not alpha >= 0:
            raise ValueError(f"alpha must be at least 0, not {alpha!r}.")
        super().__init__(policy, env, learning_rate, _init_setup_model=False, **options)
        self.alpha, self.normalize_observations = alpha, normalize_observations
        if _init_setup_model:
            self._setup_model()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("policy", "normalize_observations") and "policy" in vars(self):
            if isinstance(self.policy, TD3BCPolicy):
                self.policy.wants_statistics = bool(self.normalize_observations)
            elif self.normalize_observations:
                raise TypeError(
                    f"{type(self.policy).__name__} has no place for the statistics of observations. Derive it from "
                    "TD3BCPolicy, or pass normalize_observations=False."
                )

    def _plan_update(self) -> Updater:
        if self.normalize_observations and self.policy.awaits_statistics:
            self.policy.standardize(self._stored_observations())
        return super()._plan_update()

    def _stored_observations(self) -> Any:
        """[step, ...], on the scale of a batch. Of images there is only the first."""
        buffer = self.replay_buffer
        whole = {each.path for each in self.actor.standardizers}

        def rows(path: Any) -> np.ndarray:
            stored = np.asarray(leaf_at(buffer.observations, path)[: buffer.size() if path in whole else 1])
            return stored.reshape(-1, *stored.shape[2:])

        seen = nest(self.observation_space, [rows(path) for path, _ in leaves(self.observation_space)])
        return buffer._normalize_obs(seen, self._vec_normalize_env)

    def actor_loss(self, batch: Transitions, actions: Tensor, hyper: Hyper) -> Tensor:
        """The loss of each sample, [batch, 1]. As in the authors' code, an action's entries are averaged."""
        values = -super().actor_loss(batch, actions, hyper)
        weight = hyper.alpha / values.detach().abs().mean().clamp_min(_SMALLEST_VALUE)
        return (actions - batch.actions).square().mean(1, keepdim=True) - weight * values

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "TD3BC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        """Learns online, where what the actor stays near is its own earlier behaviour."""
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
