"""The usual preprocessing of Atari games (Mnih et al. 2015; Machado et al. 2018), one step to a wrapper."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.envs.atari.screens import blind, unseen, unwatched_game
from canter.envs.atari.shrinking import Shrinker
from canter.legacy import Guided
from canter.log.optional import require

AtariResetReturn = tuple[np.ndarray, dict[str, Any]]
AtariStepReturn = tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]

_NOOP, _FIRE = 0, 1


def _buttons(env: Any) -> list[str]:
    return env.unwrapped.get_action_meanings()


def _require_button(wrapper: gym.Wrapper, action: int, meaning: str) -> None:
    if (buttons := _buttons(wrapper))[action : action + 1] != [meaning]:
        raise AssertionError(f"{type(wrapper).__name__} needs action {action} to be {meaning}; the game has {buttons}.")


@blind
class StickyActionEnv(gym.Wrapper):
    """Now and then ignores the action that it is given, and goes on with the one before.

    :param action_repeat_probability: how often, from 0 to 1.
    """

    def __init__(self, env: gym.Env, action_repeat_probability: float) -> None:
        super().__init__(env)
        _require_button(self, _NOOP, "NOOP")
        self.action_repeat_probability = action_repeat_probability
        self._sticky_action = _NOOP

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        self._sticky_action = _NOOP
        return self.env.reset(**kwargs)

    def step(self, action: int) -> AtariStepReturn:
        sticks = self.np_random.random() < self.action_repeat_probability
        self._sticky_action = held = self._sticky_action if sticks else action
        return self.env.step(held)


@blind
class NoopResetEnv(gym.Wrapper):
    """Lets 1 to `noop_max` frames pass after each reset, so that games do not all start alike.

    Set `override_num_noops` to wait for a fixed number.
    """

    def __init__(self, env: gym.Env, noop_max: int = 30) -> None:
        super().__init__(env)
        _require_button(self, _NOOP, "NOOP")
        self.noop_max = noop_max
        self.noop_action = _NOOP
        self.override_num_noops: int | None = None

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        unseen(unwatched_game(self.env, "reset"), self.env.reset, **kwargs)
        wait: Any = self.override_num_noops
        if wait is None:
            wait = self.unwrapped.np_random.integers(1, self.noop_max + 1)
        if wait <= 0:
            raise AssertionError(f"override_num_noops must be at least 1, not {wait}.")
        for left in reversed(range(wait)):
            game = unwatched_game(self.env, "step") if left else None
            screen, _, *ends, info = unseen(game, self.env.step, self.noop_action)
            if any(ends):
                screen, info = self.env.reset(**kwargs)
        return screen, info


class FireResetEnv(gym.Wrapper):
    """Starts a game that waits for its player: after each reset, presses FIRE and then action 2."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        _require_button(self, _FIRE, "FIRE")
        if len(buttons := _buttons(env)) < 3:
            raise AssertionError(f"FireResetEnv needs a game with at least three actions, and not {buttons}.")

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        self.env.reset(**kwargs)
        for button in (_FIRE, 2):
            screen, _, *ends, _ = self.env.step(button)
            if any(ends):
                self.env.reset(**kwargs)
        return screen, {}


class EpisodicLifeEnv(gym.Wrapper):
    """Ends the episode when a life is lost. The `reset` that follows goes on with the same game, unless it is over."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.lives = 0
        self.was_real_done = True

    def _count_lives(self) -> bool:
        """Whether one has gone. The last does not count: some games play on for a few frames before they end."""
        game: Any = self.env.unwrapped
        before, self.lives = self.lives, game.ale.lives()
        return 0 < self.lives < before

    def step(self, action: int) -> AtariStepReturn:
        screen, reward, game_over, cut_short, info = self.env.step(action)
        self.was_real_done = game_over or cut_short
        return screen, reward, self._count_lives() or game_over, cut_short, info

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        ends = [self.was_real_done]
        if not self.was_real_done:
            screen, _, *ends, info = self.env.step(_NOOP)
        if any(ends):
            screen, info = self.env.reset(**kwargs)
        self._count_lives()
        return screen, info


class MaxAndSkipEnv(gym.Wrapper):
    """Holds each action for `skip` frames and adds up their rewards.

    The observation is the brighter of the last two frames, in each pixel, since games draw some objects on every other
    frame. Where an episode ends before those frames, the ones from the step before stand in for them.
    """

    def __init__(self, env: gym.Env, skip: int = 4) -> None:
        super().__init__(env)
        space = env.observation_space
        if space.shape is None or space.dtype is None:
            raise AssertionError(f"MaxAndSkipEnv needs observations of one shape and dtype, unlike those of {space}.")
        if skip < 1:
            raise ValueError(f"skip must be at least 1, not {skip}.")
        self._skip = skip
        self._obs_buffer = [np.zeros(space.shape, space.dtype) for _ in range(2)]

    def step(self, action: int) -> AtariStepReturn:
        game, pair, total = unwatched_game(self.env, "step"), self._obs_buffer, 0.0
        for place in range(2 - self._skip, 2):
            screen, reward, game_over, cut_short, info = unseen(game if place < 0 else None, self.env.step, action)
            total += float(reward)
            if place >= 0 and game is not None:
                pair[place] = screen  # a new array, which nobody else has seen
            elif place >= 0:
                pair[place][...] = screen
            if game_over or cut_short:
                break
        return np.maximum(*pair), total, game_over, cut_short, info


class ClipRewardEnv(gym.RewardWrapper):
    """Replaces each reward by its sign: -1, 0 or 1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)

    def reward(self, reward: SupportsFloat) -> float:
        return np.sign(float(reward))


class WarpFrame(gym.ObservationWrapper):
    """Makes colour frames grey and small, [height, width, 1]. Each new pixel is the mean of the area that it covers."""

    def __init__(self, env: gym.Env, width: int = 84, height: int = 84) -> None:
        super().__init__(env)
        require("cv2", "atari", purpose="shrinking Atari frames")
        source: Any = env.observation_space
        if not isinstance(source, spaces.Box):
            raise AssertionError(f"WarpFrame needs a Box of colour frames, and not {source}.")
        self.width, self.height = width, height
        self._shrink = Shrinker()
        self.observation_space = spaces.Box(0, 255, (height, width, 1), np.dtype(source.dtype).type)

    def observation(self, frame: np.ndarray) -> np.ndarray:
        return self._shrink(frame, self.width, self.height)[..., None]


class AtariWrapper(gym.Wrapper, Guided):
    """All of the wrappers in this module, in their usual order. FIRE is pressed in the games that have it.

    :param noop_max: the most frames to wait at the start of a game; 0 for none.
    :param frame_skip: frames to hold each action for. Any skipping that `env` does itself multiplies this.
    :param screen_size: the side of the square observation.
    :param terminal_on_life_loss: make each life an episode.
    :param clip_reward: keep only the sign of each reward.
    :param action_repeat_probability: the chance, on each frame, that the action before is kept.
    """

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        stages: list[tuple[bool, Any, tuple[float, ...]]] = [
            (action_repeat_probability > 0, StickyActionEnv, (action_repeat_probability,)),
            (noop_max > 0, NoopResetEnv, (noop_max,)),
            (frame_skip > 1, MaxAndSkipEnv, (frame_skip,)),
            (terminal_on_life_loss, EpisodicLifeEnv, ()),
            ("FIRE" in _buttons(env), FireResetEnv, ()),
            (True, WarpFrame, (screen_size, screen_size)),
            (clip_reward, ClipRewardEnv, ()),
        ]
        for wanted, wrapper, arguments in stages:
            env = wrapper(env, *arguments) if wanted else env
        super().__init__(env)


WRAPPERS = frozenset(
    {
        AtariWrapper,
        ClipRewardEnv,
        EpisodicLifeEnv,
        FireResetEnv,
        MaxAndSkipEnv,
        NoopResetEnv,
        StickyActionEnv,
        WarpFrame,
    }
)
