"""How an off-policy model makes, saves and loads its replay buffer."""

import warnings
from abc import ABC
from typing import Any

from canter.data.replay import ReplayBuffer, WindowReplayBuffer, load_buffer, make_replay_buffer, save_buffer
from canter.envs.spaces import check_for_correct_spaces
from canter.ops.schedules import Schedule
from canter.store.errors import building
from canter.store.paths import PathOrFile, path_for_loading
from canter.training.base import BaseAlgorithm
from canter.training.hyper import discount_value
from canter.training.off_policy_engine import OffPolicyEngine
from canter.training.resume import ResumeWarning


class BufferKeeping(BaseAlgorithm, ABC):
    """A part of `OffPolicyAlgorithm`, which describes these options."""

    _runtime: OffPolicyEngine
    replay_buffer: Any
    replay_buffer_class: type[ReplayBuffer] | None
    _default_buffer_class: type[ReplayBuffer] | None
    replay_buffer_kwargs: dict[str, Any]
    buffer_size: int
    optimize_memory_usage: bool
    n_steps: int
    gamma: float | Schedule
    prioritized_replay: bool
    use_masking: bool

    def _make_buffer(self) -> Any:
        buffer = make_replay_buffer(
            self._given_buffer_class(),
            self.buffer_size,
            self.observation_space,
            self.action_space,
            env=self.env,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            n_steps=self.n_steps,
            gamma=discount_value("gamma", self.gamma, self._current_progress_remaining),
            prioritized=self.prioritized_replay,
            masked=self.use_masking,
            kwargs=self.replay_buffer_kwargs,
            memory_size=self._stored_memory_size(),
        )
        if self._given_buffer_class() is None:
            self.replay_buffer_class = self._default_buffer_class = type(buffer)
        return buffer

    def _stored_memory_size(self) -> int:
        """The width of what a policy with memory has stored with each step."""
        return 0

    def _given_buffer_class(self) -> type[ReplayBuffer] | None:
        """None for one that the options chose, so that other options, as `load` may be given, choose again."""
        return None if self.replay_buffer_class is self._default_buffer_class else self.replay_buffer_class

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Writes the stored transitions, which `save` leaves out. A file that is there is replaced atomically."""
        if self.replay_buffer is None:
            raise AssertionError("The model has no replay buffer to save.")
        if self._runtime.awaits_buffer:
            message = "The replay buffer is not saved again: this script is catching up with its checkpoint folder."
            warnings.warn(message, ResumeWarning, stacklevel=2)
            return
        save_buffer(self.replay_buffer, path)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True, *, trust: bool = False) -> None:
        """Replaces the replay buffer by a saved one, which takes over the present one's `n_steps` and `gamma`.

        :param truncate_last_traj: count the episodes that were in progress as cut short. Pass False only if the
            environments go on exactly where those stopped.
        :param trust: allow the file to run code, which only a buffer of an unknown class can need.
        """
        if (present := getattr(self, "replay_buffer", None)) is None:  # deleted, to make room
            present = self._make_buffer()  # whose pages are never touched
        buffer = load_buffer(path, device=self.device, trust=trust)
        with building(path_for_loading(path, "pkl"), "this model's replay buffer"):
            self._take_buffer(buffer, present, truncate_last_traj)

    def _take_buffer(self, buffer: Any, present: Any, truncate_last_traj: bool) -> None:
        check_for_correct_spaces(buffer, self.observation_space, self.action_space)
        if (wanted := self._stored_memory_size()) != (found := getattr(buffer, "memory_size", 0)) and (
            wanted or isinstance(buffer, WindowReplayBuffer)
        ):
            raise ValueError(f"it has memories of {found} entries for each step, and this policy's have {wanted}")
        if wanted:
            buffer.sequence_length = present.sequence_length
        if truncate_last_traj and hasattr(buffer, "truncate_last_trajectory"):
            buffer.truncate_last_trajectory()
        self._runtime.ends_episodes = truncate_last_traj  # not yet, so that the arrays are the ones that were saved
        if isinstance(buffer, ReplayBuffer) and isinstance(present, ReplayBuffer):
            if not (buffer._n_steps_is_the_users or present._n_steps_is_the_users):
                buffer.n_steps, buffer.gamma = present.n_steps, present.gamma
            if present.prioritized and not buffer.prioritized:
                warnings.warn("The saved buffer has prioritized=False, so it is sampled uniformly.", stacklevel=3)
        self.replay_buffer, self._runtime.awaits_buffer = buffer, False
        self._fit_buffer_to_env()

    def _fit_buffer_to_env(self) -> None:
        if self.env is None or self.replay_buffer is None:
            return
        if self.replay_buffer.n_envs != self.n_envs:
            self.replay_buffer = self.replay_buffer.regrouped(self.n_envs)
        if hasattr(self.replay_buffer, "set_env") and self.replay_buffer.env is not self.env:
            self.replay_buffer.env = None
            self.replay_buffer.set_env(self.env)
