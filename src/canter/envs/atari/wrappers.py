"""The usual preprocessing of Atari games (Mnih et al. 2015; Machado et al. 2018), one step to a wrapper."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.envs.atari.limit import limit_frames
from canter.envs.atari.screens import blind, unseen, unwatched_game
from canter.envs.atari.shrinking import Shrinker
from canter.envs.choices import check_choice, check_switch
from canter.legacy import Guided
from canter.log.optional import require

AtariResetReturn = tuple[np.ndarray, dict[str, Any]]
AtariStepReturn = tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]
ResizeOrder = Literal["gray_first", "resize_first"]
FinalFramePool = Literal["stale", "last_two"]

_NOOP, _FIRE = 0, 1
USUAL_WAYS: dict[str, Any] = {
    "fire_reset_actions": (_FIRE, 2),
    "resize_order": "gray_first",
    "life_reset_checks_done": True,
    "final_frame_pool": "stale",
}
"""The defaults of the arguments in which libraries differ, but for the game's own limit."""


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


def _checked_actions(actions: Any, count: int) -> tuple[int, ...]:
    is_list = isinstance(actions, Sequence | np.ndarray) and not isinstance(actions, str)
    if not (is_list and all(type(one) is not bool and hasattr(one, "__index__") for one in actions)):
        raise ValueError(f"fire_reset_actions must be a sequence of actions, such as (1, 2) or (1,), not {actions!r}.")
    if not all(0 <= action < count for action in actions):
        raise ValueError(f"fire_reset_actions is {actions!r}, but the game's actions go from 0 to {count - 1}.")
    return tuple(map(int, actions))


class FireResetEnv(gym.Wrapper):
    """Starts a game that waits for its player.

    :param fire_reset_actions: those to take after each reset; by default FIRE and then action 2.
    """

    def __init__(self, env: gym.Env, *, fire_reset_actions: Sequence[int] = (_FIRE, 2)) -> None:
        super().__init__(env)
        _require_button(self, _FIRE, "FIRE")
        if len(buttons := _buttons(env)) < 3:
            raise AssertionError(f"FireResetEnv needs a game with at least three actions, and not {buttons}.")
        self.fire_reset_actions = _checked_actions(fire_reset_actions, len(buttons))

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        screen, _ = self.env.reset(**kwargs)
        for button in self.fire_reset_actions:
            screen, _, *ends, _ = self.env.step(button)
            if any(ends):
                self.env.reset(**kwargs)
        return screen, {}


class EpisodicLifeEnv(gym.Wrapper):
    """Ends the episode when a life is lost. The `reset` that follows goes on with the same game, unless it is over.

    :param life_reset_checks_done: start a new game if the no-op of that `reset` ends the old one. Otherwise the next
        step finds it over, with no reward.
    """

    def __init__(self, env: gym.Env, *, life_reset_checks_done: bool = True) -> None:
        super().__init__(env)
        check_switch("life_reset_checks_done", life_reset_checks_done)
        self.life_reset_checks_done = life_reset_checks_done
        self.lives = 0
        self.was_real_done = True
        self._unreported_end: AtariStepReturn | None = None

    def _count_lives(self) -> bool:
        """Whether one has gone. The last does not count: some games play on for a few frames before they end."""
        game: Any = self.env.unwrapped
        before, self.lives = self.lives, game.ale.lives()
        return 0 < self.lives < before

    def step(self, action: int) -> AtariStepReturn:
        if self._unreported_end is not None:  # the emulator would stand still, and a Monitor would refuse the step
            end, self._unreported_end = self._unreported_end, None
            return end
        screen, reward, game_over, cut_short, info = self.env.step(action)
        self.was_real_done = game_over or cut_short
        return screen, reward, self._count_lives() or game_over, cut_short, info

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        is_over, self._unreported_end = self.was_real_done, None
        if not is_over:
            screen, _, game_over, cut_short, info = self.env.step(_NOOP)
            is_over = game_over or cut_short
            if is_over and not self.life_reset_checks_done:
                self._unreported_end = np.array(screen), 0.0, game_over, cut_short, dict(info)
                is_over, self.was_real_done = False, True
        if is_over:
            screen, info = self.env.reset(**kwargs)
        self._count_lives()
        return screen, info


class MaxAndSkipEnv(gym.Wrapper):
    """Holds each action for `skip` frames and adds up their rewards.

    The observation is the brighter of the last two frames, in each pixel, since games draw some objects on every other
    frame.

    :param final_frame_pool: where an episode ends before those frames, "stale" lets the ones from the step before stand
        in for them. "last_two" takes the last two that this step has played, or its only one.
    """

    def __init__(self, env: gym.Env, skip: int = 4, *, final_frame_pool: FinalFramePool = "stale") -> None:
        super().__init__(env)
        space = env.observation_space
        if space.shape is None or space.dtype is None:
            raise AssertionError(f"MaxAndSkipEnv needs observations of one shape and dtype, unlike those of {space}.")
        if skip < 1:
            raise ValueError(f"skip must be at least 1, not {skip}.")
        check_choice("final_frame_pool", final_frame_pool, FinalFramePool)
        self._skip, self.final_frame_pool = skip, final_frame_pool
        self._obs_buffer = [np.zeros(space.shape, space.dtype) for _ in range(2)]

    def step(self, action: int) -> AtariStepReturn:
        game, pair, total = unwatched_game(self.env, "step"), self._obs_buffer, 0.0
        keeps_all = self.final_frame_pool == "last_two"  # since any frame may prove to be the last but one
        for played, place in enumerate(range(2 - self._skip, 2), 1):
            slot = played % 2 if keeps_all else place
            screen, reward, game_over, cut_short, info = unseen(game if slot < 0 else None, self.env.step, action)
            total += float(reward)
            if slot >= 0 and game is not None:
                pair[slot] = screen  # a new array, which nobody else has seen
            elif slot >= 0:
                pair[slot][...] = screen
            if game_over or cut_short:
                break
        pooled = pair[1].copy() if keeps_all and played == 1 else np.maximum(*pair)
        return pooled, total, game_over, cut_short, info


class ClipRewardEnv(gym.RewardWrapper):
    """Replaces each reward by its sign: -1, 0 or 1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)

    def reward(self, reward: SupportsFloat) -> float:
        return np.sign(float(reward))


class WarpFrame(gym.ObservationWrapper):
    """Makes colour frames grey and small, [height, width, 1]. Each new pixel is the mean of the area that it covers.

    :param resize_order: "gray_first" or "resize_first". Each of the two steps rounds, so some pixels differ by one.
    """

    def __init__(
        self, env: gym.Env, width: int = 84, height: int = 84, *, resize_order: ResizeOrder = "gray_first"
    ) -> None:
        super().__init__(env)
        require("cv2", "atari", purpose="shrinking Atari frames")
        source: Any = env.observation_space
        if not isinstance(source, spaces.Box):
            raise AssertionError(f"WarpFrame needs a Box of colour frames, and not {source}.")
        check_choice("resize_order", resize_order, ResizeOrder)
        self.width, self.height, self.resize_order = width, height, resize_order
        self._shrink = Shrinker()
        self.observation_space = spaces.Box(0, 255, (height, width, 1), np.dtype(source.dtype).type)

    def observation(self, frame: np.ndarray) -> np.ndarray:
        import cv2

        if self.resize_order == "resize_first":
            return cv2.cvtColor(self._shrink(frame.copy(), self.width, self.height), cv2.COLOR_RGB2GRAY)[..., None]
        return self._shrink(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), self.width, self.height)[..., None]


class AtariWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs, Guided):
    """All of the wrappers in this module, in their usual order. FIRE is pressed in the games that have it.

    The keyword-only arguments that are not listed here are those of the single wrappers.

    :param noop_max: the most frames to wait at the start of a game; 0 for none.
    :param frame_skip: frames to hold each action for. Any skipping that `env` does itself multiplies this.
    :param screen_size: the side of the square observation.
    :param terminal_on_life_loss: make each life an episode.
    :param clip_reward: keep only the sign of each reward.
    :param action_repeat_probability: the chance, on each frame, that the action before is kept.
    :param max_episode_frames: the emulator's frames after which a game is cut short; 0 for no limit. By default it is
        the limit that the game was made with, or else 108,000.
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
        *,
        max_episode_frames: int | None = None,
        fire_reset_actions: Sequence[int] = (_FIRE, 2),
        resize_order: ResizeOrder = "gray_first",
        life_reset_checks_done: bool = True,
        final_frame_pool: FinalFramePool = "stale",
    ) -> None:
        has_fire = "FIRE" in (buttons := _buttons(env))
        fire_reset_actions = _checked_actions(fire_reset_actions, max(len(buttons), 3))
        check_switch("life_reset_checks_done", life_reset_checks_done)
        check_choice("final_frame_pool", final_frame_pool, FinalFramePool)
        limit_frames(env, max_episode_frames)
        if action_repeat_probability > 0:
            env = StickyActionEnv(env, action_repeat_probability)
        if noop_max > 0:
            env = NoopResetEnv(env, noop_max)
        if frame_skip > 1:
            env = MaxAndSkipEnv(env, frame_skip, final_frame_pool=final_frame_pool)
        if terminal_on_life_loss:
            env = EpisodicLifeEnv(env, life_reset_checks_done=life_reset_checks_done)
        if has_fire and fire_reset_actions:
            env = FireResetEnv(env, fire_reset_actions=fire_reset_actions)
        env = WarpFrame(env, screen_size, screen_size, resize_order=resize_order)
        super().__init__(ClipRewardEnv(env) if clip_reward else env)
        # A resumed run compares what is recorded here with its checkpoint's, in which a default is no entry at all.
        given: dict[str, Any] = {"max_episode_frames": max_episode_frames, "fire_reset_actions": fire_reset_actions}
        given |= {"resize_order": resize_order, "final_frame_pool": final_frame_pool}
        given["life_reset_checks_done"] = life_reset_checks_done
        chosen = {name: value for name, value in given.items() if value != USUAL_WAYS.get(name)}
        gym.utils.RecordConstructorArgs.__init__(self, **chosen)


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
