"""Copies of a PettingZoo game as a VecEnv, in each of which a model has one seat."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.academy.actions import random_actions
from canter.academy.records import Actions, Decisions
from canter.academy.self_play.games import BRAIN, Game
from canter.academy.self_play.opponents import Opponent
from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn
from canter.envs.masks import EXPECTED_METHOD_NAME, FINAL_MASK
from canter.envs.resume.copies import put_copy, take_copy
from canter.envs.resume.survey import Survey
from canter.experiment.errors import RunError, shown
from canter.experiment.values import as_count
from canter.store.state import ResumeWarning, capture_attributes, restore_attributes

_MOST_IDLE_TURNS = 100_000


class SelfPlayVecEnv(VecEnv):
    """A step is the model's move, and all the others' until its next. It moves one seat along for each new game.

    Observations and actions are a brain's, as `PettingZooWorld` makes them, but that a single choice is a `Discrete`.
    The info of a game's last step has the model's "seat" in it.

    :param make_game: makes a PettingZoo environment, turn-based or parallel, whose players all have the same spaces.
    :param opponent: who has the other seats: a model, or "random". By default a `SelfPlayCallback` sees to them.

    :ivar results: the model's moves and final reward in each game that the last step played to its end.
    :ivar opposed: the opponents' moves in that step.
    """

    channels_first = True
    """So a model does not guess from an image's shape."""
    _not_state = ("games", "opponent", "lender", "observation_space", "action_space", "brain_spec")

    def __init__(
        self, make_game: Callable[[], Any], n_envs: int = 1, *, opponent: Any | Literal["random"] = None
    ) -> None:
        if not callable(make_game):
            raise RunError(f"SelfPlayVecEnv takes a function that makes a game, and not {shown(make_game)}.")
        with contextlib.ExitStack() as undo:
            self.games = [undo.enter_context(Game(make_game, seat)) for seat in range(as_count("n_envs", n_envs, 1))]
            if len({id(game.env) for game in self.games}) < len(self.games):
                raise RunError("SelfPlayVecEnv needs a new game from each call, and was given the same one.")
            self.brain_spec = spec = self.games[0].specs[BRAIN]
            is_one_choice = len(spec.branches) == 1 and not spec.continuous
            actions = spaces.Discrete(spec.branches[0]) if is_one_choice else spec.action_space
            super().__init__(len(self.games), spec.observation_space, actions)
            self.opponent = self._checked(opponent)
            undo.pop_all()
        self.lender: Callable[[], Opponent] | None = None
        self.results: list[tuple[int, float]] = []
        self._random, self._is_cut, self.opposed = np.random.default_rng(), False, 0
        self._actions: Any = None

    def _checked(self, opponent: Any) -> Any:
        if opponent is None or (isinstance(opponent, str) and opponent == "random"):
            return opponent
        if not hasattr(opponent, "policy"):
            raise RunError(f'opponent must be a model or "random", and not {shown(opponent)}.')
        theirs, ours = ((each.observation_space, each.action_space) for each in (opponent, self))
        if theirs != ours:
            raise RunError(f"The opponent has the spaces {theirs}, and the game has {ours}.")
        return opponent

    def reset(self) -> VecEnvObs:
        if any(self._options):
            raise RunError("A SelfPlayVecEnv takes no options at a reset. Give them to the function that makes a game.")
        if self._seeds[0] is not None:
            self._random = np.random.default_rng(self._seeds[0])
        for game, seed in zip(self.games, self._seeds):
            game.start(seed)
        self._reset_seeds()
        self._play_to_model(self.games)
        return self._observations()

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        if self.opponent is None and self.lender is None:
            raise RunError('Nobody has the other seats. Learn with a SelfPlayCallback, or give opponent="random".')
        seats, self.opposed = [game.seat for game in self.games], 0
        if self._is_cut:
            self._cut_games()
        else:
            self._play(self.games, self._own_moves())
        self._play_to_model(self.games)
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        infos: list[dict[str, Any]] = [{} for _ in self.games]
        self.results = []
        for slot, game in enumerate(self.games):
            if game.ending is None:
                rewards[slot] = game.asking.rewards[game.row]
                continue
            (last, rewards[slot], moves, is_cut), game.ending, dones[slot] = game.ending, None, True
            last = self.brain_spec.as_observation(tuple([sensor.copy() for sensor in last]))
            infos[slot] = {"terminal_observation": last, "TimeLimit.truncated": is_cut, "seat": seats[slot]}
            if not is_cut:
                self.results.append((moves, float(rewards[slot])))
            elif self.brain_spec.branches:  # a game has no mask for a state in which nobody moves
                infos[slot][FINAL_MASK] = np.ones(sum(self.brain_spec.branches), bool)
        return self._observations(), rewards, dones, infos

    def _observations(self) -> VecEnvObs:
        return self.brain_spec.as_observation(tuple(map(np.array, zip(*[game.seen for game in self.games]))))

    def action_masks(self) -> np.ndarray:
        """bool `[slot, option]`: true where allowed."""
        return np.array([game.asking.masks[game.row] for game in self.games])  # type: ignore[index]

    def _own_moves(self) -> Actions:
        moves, spec = self.brain_spec.as_actions(self._actions, self.num_envs), self.brain_spec
        if len(spec.branches) == 1 and moves.discrete is not None:
            chosen = moves.discrete == np.arange(spec.branches[0])
            if (forbidden := (chosen & ~self.action_masks()).any(1)).any():
                raise RunError(
                    f"The mask of game {forbidden.argmax()} forbids the move that was chosen. Use an algorithm that "
                    "reads masks, such as MaskablePPO."
                )
        return moves

    def _play_to_model(self, games: list[Game]) -> None:
        for _ in range(_MOST_IDLE_TURNS):
            if not (games := [game for game in games if game.row is None]):
                return
            self._play(games, None)
        raise RunError(f"The model's seat has had no move in {_MOST_IDLE_TURNS:,} turns.")

    def _play(self, games: list[Game], own: Actions | None) -> None:
        """One turn of each. `own` is the model's moves, if it is to move in them all."""
        others = [(game, row) for game in games for row in range(len(game.asking.ids)) if row != game.row]
        self.opposed += len(others)
        batches = [batch for batch in (own, self._others_moves(others) if others else None) if batch is not None]
        kinds = [None if parts[0] is None else np.concatenate(parts) for parts in list(zip(*batches))[:2]]
        spare = iter(range(0 if own is None else len(games), len(games) + len(others)))
        for slot, game in enumerate(games):
            rows = [slot if row == game.row else next(spare) for row in range(len(game.asking.ids))]
            continuous, discrete = (None if kind is None else kind[rows] for kind in kinds)
            game.play(Actions(continuous, discrete))

    def _others_moves(self, seats: list[tuple[Game, int]]) -> Actions:
        spec, agents = self.brain_spec, [int(game.asking.ids[row]) for game, row in seats]
        masks = np.array([game.asking.masks[row] for game, row in seats]) if spec.branches else None  # type: ignore[index]
        if self.lender is None and not hasattr(self.opponent, "policy"):  # as at the reset before a callback has begun
            return random_actions(spec, Decisions(np.array(agents), (), np.zeros(len(seats)), masks), self._random)
        seen = zip(*[[sensor[row] for sensor in game.asking.observations] for game, row in seats])
        memories = [game.memories.get(agent) for (game, _), agent in zip(seats, agents)]
        opponent = Opponent.fixed(self.opponent) if self.lender is None else self.lender()
        actions, memories = opponent.act(spec.as_observation(tuple(map(np.array, seen))), masks, memories)
        for (game, _), agent, memory in zip(seats, agents, memories):
            if memory is not None:
                game.memories[agent] = memory
        return self.brain_spec.as_actions(actions, len(seats))

    def translate(self, observation: Any, info: Any = None) -> tuple[Any, np.ndarray | None]:
        """One of the game's own observations as the model takes it, and its mask."""
        translator = next(iter(self.games[0]._seats.values())).translator
        sensors = tuple(translator.sensors(observation, "the player"))
        return self.brain_spec.as_observation(sensors), translator.mask(observation, info, "the player")

    def game_action(self, action: Any) -> Any:
        """One of the model's actions as the game takes it."""
        return next(iter(self.games[0]._seats.values())).translator.action(self.brain_spec.as_actions(action, 1), 0)

    # Checkpoints

    def _layers(self) -> list[Any]:
        parts = [part for game in self.games for part in (game, game.env, getattr(game.env, "unwrapped", game.env))]
        return list({id(part): part for part in parts}.values())

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        survey = Survey(layers := self._layers())
        return {
            "own": capture_attributes(self, folder),
            "games": None if survey.sealed else take_copy(layers, survey, folder),
            "sealed": type(survey.sealed[0]).__name__ if survey.sealed else None,
        }

    def _restore_state(self, data: dict[str, Any], folder: Path) -> None:
        restore_attributes(self, data["own"], folder)
        if data["games"] is None:
            problems = [f"a game holds a {data['sealed']}, which cannot be copied, so those under way are cut short"]
            self._is_cut = True
        else:
            problems = put_copy(self._layers(), data["games"], folder)
        for problem in problems:
            warnings.warn(problem, ResumeWarning, stacklevel=2)

    def _cut_games(self) -> None:
        self._is_cut = False
        for game in self.games:
            game.ending = game.seen, 0.0, game.moves, True
            game.start()

    # The rest of a VecEnv

    def close(self) -> None:
        for game in self.games:
            game.close()

    def _envs(self, indices: VecEnvIndices) -> list[Any]:
        return [self.games[index].env for index in self._get_indices(indices)]

    def _is_mask_method(self, name: str) -> bool:
        return name == EXPECTED_METHOD_NAME and bool(self.brain_spec.branches)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":
            return [getattr(env, attr_name, None) for env in self._envs(indices)]
        return [getattr(self if self._is_mask_method(attr_name) else env, attr_name) for env in self._envs(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for env in self._envs(indices):
            setattr(getattr(env, "unwrapped", env), attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if self._is_mask_method(method_name):
            return list(self.action_masks()[list(self._get_indices(indices))])
        return [getattr(env, method_name)(*method_args, **method_kwargs) for env in self._envs(indices)]

    def get_images(self) -> list[np.ndarray | None]:
        return self.env_method("render")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
