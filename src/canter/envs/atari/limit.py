"""The number of frames after which the emulator cuts a game short."""

from typing import Any

import gymnasium as gym

from canter.envs.choices import is_number

USUAL_LIMIT = 108_000
"""Half an hour of play. Every id that ale-py registers has it, and its bare `AtariEnv` has none."""
LARGEST_LIMIT = 2**31 - 1
ALE_NAME = "max_num_frames_per_episode"


def checked_limit(frames: Any) -> int:
    if not (is_number(frames) and 0 <= frames <= LARGEST_LIMIT and frames == int(frames)):
        raise ValueError(f"max_episode_frames must be a whole number up to 2**31 - 1, or 0 for none, not {frames!r}.")
    return int(frames)


def limit_frames(env: gym.Env, frames: int | None) -> None:
    """With None, a game keeps the limit that it was made with, and one that was told nothing gets the usual."""
    game: Any = env.unwrapped
    if not (hasattr(game, "load_game") and hasattr(getattr(game, "ale", None), "setInt")):
        if frames is not None:
            raise ValueError(f"max_episode_frames is for ale-py's games, and {type(game).__name__} is not one.")
        return
    made_with, present = vars(game).get("_ezpickle_kwargs", {}), game.ale.getInt(ALE_NAME)
    is_chosen = present or made_with.get(ALE_NAME) is not None or ALE_NAME in getattr(game.spec, "kwargs", ())
    wanted = checked_limit(frames) if frames is not None else present if is_chosen else USUAL_LIMIT
    if wanted != present:
        game.ale.setInt(ALE_NAME, wanted)
        game.load_game()  # the emulator reads its settings only then
        if ALE_NAME in made_with:  # from which a copy is made
            made_with[ALE_NAME] = wanted
