"""Demonstrations in memory."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash
from gymnasium import spaces

from canter.demonstrations import fitting
from canter.demonstrations.episodes import Episode, check_space, checked_episode
from canter.demonstrations.errors import DemonstrationError
from canter.envs.brain_spec import BrainSpec
from canter.envs.masks import mask_size
from canter.envs.structure import leaf_at, leaves, map_space


class Steps(NamedTuple):
    """Every step of every episode, in order. All arrays are `[step, ...]`."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    next_observations: Any
    terminations: np.ndarray
    truncations: np.ndarray
    episode_starts: np.ndarray
    action_masks: np.ndarray | None
    next_action_masks: np.ndarray | None


class Demonstrations:
    """Whole episodes, with raw observations and with actions as the environment takes them.

    :param episodes: they are checked against the spaces. Their arrays are not copied, and must not be changed later.
    :param name: what messages call them, such as their file.
    :param layout: what the spaces stand for. "gymnasium": an environment's own. "brain": a `BrainSpec`'s, with actions
        from -1 to 1 and channels first. "guessed": the source had none, so only shapes and values can be compared.
    :param notes: what a reader had to decide, in sentences.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        episodes: Iterable[Episode],
        *,
        name: str = "the demonstrations",
        layout: fitting.Layout = "gymnasium",
        notes: Iterable[str] = (),
    ) -> None:
        if layout not in fitting.LAYOUTS:
            raise ValueError(f"layout is one of {', '.join(fitting.LAYOUTS)}, not {layout!r}.")
        self.observation_space, self.action_space = observation_space, action_space
        self.name, self.layout, self.notes = name, layout, tuple(notes)
        try:
            check_space(observation_space, "observations")
            check_space(action_space, "actions")
        except DemonstrationError as error:
            raise DemonstrationError(f"In {name}, {error}.") from None
        self.episodes = tuple(self._checked(episode, index) for index, episode in enumerate(episodes))
        if not self.episodes:
            raise DemonstrationError(f"There is no episode in {name}.")

    def _checked(self, episode: Episode, index: int) -> Episode:
        try:
            return checked_episode(episode, self.observation_space, self.action_space)
        except DemonstrationError as error:
            raise DemonstrationError(f"In episode {index} of {self.name}, {error}.") from None

    def __repr__(self) -> str:
        return f"<Demonstrations: {self.n_episodes:,} episodes and {self.n_steps:,} steps, from {self.name}>"

    @property
    def n_episodes(self) -> int:
        return len(self.episodes)

    @property
    def n_steps(self) -> int:
        return int(self.lengths.sum())

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(episode.rewards) for episode in self.episodes])

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.rewards.sum(dtype=np.float64) for episode in self.episodes])

    @property
    def has_masks(self) -> bool:
        return any(episode.action_masks is not None for episode in self.episodes)

    def transitions(self) -> Steps:
        """New arrays. An episode without masks, among some that have them, allows everything."""
        episodes, lengths, but_last, but_first = self.episodes, self.lengths, slice(-1), slice(1, None)
        ends = lengths.cumsum()
        starts, terminations, truncations = np.zeros((3, ends[-1]), bool)
        starts[ends - lengths] = True
        terminations[ends - 1] = [episode.terminated for episode in episodes]
        truncations[ends - 1] = ~terminations[ends - 1]

        def joined(space: spaces.Space, values: list[Any], rows: slice) -> Any:
            return map_space(lambda _, *parts: np.concatenate([part[rows] for part in parts]), space, *values)

        masks = next_masks = None
        if self.has_masks:
            size = mask_size(self.action_space)
            allowed = [
                np.ones((length + 1, size), bool) if episode.action_masks is None else episode.action_masks
                for episode, length in zip(episodes, lengths)
            ]
            masks, next_masks = (np.concatenate([each[rows] for each in allowed]) for rows in (but_last, but_first))
        seen = [episode.observations for episode in episodes]
        return Steps(
            joined(self.observation_space, seen, but_last),
            joined(self.action_space, [episode.actions for episode in episodes], slice(None)),
            np.concatenate([episode.rewards for episode in episodes]),
            joined(self.observation_space, seen, but_first),
            terminations,
            truncations,
            starts,
            masks,
            next_masks,
        )

    def select(self, episodes: Iterable[int]) -> "Demonstrations":
        """Those with these indices."""
        chosen = [self.episodes[index] for index in episodes]
        return self._with(self.observation_space, self.action_space, chosen, self.layout)

    def fitted(
        self, observation_space: spaces.Space, action_space: spaces.Space, *, owner: str = "this model"
    ) -> "Demonstrations":
        """The same steps in a model's spaces. If they cannot mean the same there, the error says where they differ.

        :param owner: what that error calls the one whose spaces they are.
        """
        plan = fitting.plan(self, observation_space, action_space, owner)
        return self._with(observation_space, action_space, map(plan.convert, self.episodes), plan.layout)

    def fitted_to_brain(self, spec: BrainSpec | None = None) -> "Demonstrations":
        """The same steps as a brain has them: the one with `spec`, or the one that these spaces would get."""
        spec, plan = fitting.plan_for_brain(self, spec)
        return self._with(spec.observation_space, spec.action_space, map(plan.convert, self.episodes), plan.layout)

    def _with(self, seen: Any, done: Any, episodes: Iterable[Episode], layout: fitting.Layout) -> "Demonstrations":
        return Demonstrations(seen, done, episodes, name=self.name, layout=layout, notes=self.notes)

    def digest(self) -> str:
        """The same for the same steps, wherever they came from."""
        state = xxhash.xxh3_128()
        for episode in self.episodes:
            arrays = [leaf_at(episode.observations, path) for path, _ in leaves(self.observation_space)]
            arrays += [leaf_at(episode.actions, path) for path, _ in leaves(self.action_space)]
            arrays += [episode.rewards, np.array([episode.terminated])]
            for array in arrays if episode.action_masks is None else [*arrays, episode.action_masks]:
                state.update(f"{array.dtype.str}{array.shape}".encode())
                state.update(array.tobytes())
        return state.hexdigest()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> None:
        """Writes a Unity file if `path` ends in `.demo`, and otherwise a Minari dataset in that folder.

        :param options: for a `.demo`, `brain_name`. For Minari, `data_format` ("hdf5", "arrow" or "parquet"), and
            `env_spec`, an `EnvSpec` or an id for its `recover_environment`.
        """
        from canter.demonstrations.files import save  # which imports this module

        save(self, path, overwrite=overwrite, **options)
