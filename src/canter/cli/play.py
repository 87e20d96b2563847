"""`canter play`."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from canter.cli.environment import EnvKwargs, Imports
from canter.cli.evaluate import report
from canter.cli.output import for_shell, say
from canter.cli.parameters import (
    AgentArgument,
    Best,
    Deterministic,
    Env,
    Episodes,
    MaxSteps,
    Seed,
    Statistics,
    Trust,
    optional_count,
)
from canter.experiment.errors import RunError, described, suggestion
from canter.experiment.saved import Saved, find_saved
from canter.experiment.values import as_count, as_seed, parse_env_kwargs
from canter.log.optional import require, require_installed
from canter.store.atomic import atomic_write

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx", ".gif": "gif"}
LONGEST_EPISODE = 3_000
"""For an environment with no time limit."""
_UNSEEN_DRIVERS = ("dummy", "offscreen")

Screen = Callable[[Any], None]
"""Takes each frame in turn."""


def play(
    agent: AgentArgument,
    env: Env = None,
    statistics: Statistics = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Write a video, and open no window: {', '.join(CODECS)}.")
    ] = None,
    episodes: Episodes = "1",
    deterministic: Deterministic = True,
    seed: Seed = "0",
    max_steps: MaxSteps = None,
    trust: Trust = False,
    best: Best = False,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
) -> None:
    """Watch a trained agent, in a window or as a video."""
    count, first_seed = as_count("--episodes", episodes), as_seed("--seed", seed)
    limit = optional_count("--max-steps", max_steps)
    saved = find_saved(agent, env, statistics, best=best, env_kwargs=parse_env_kwargs(env_kwargs), imports=imports)
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # environments start pygame's sound, which complains on servers
    if video is None:
        _require_display(saved)
    else:
        _prepare_video(video := video.expanduser())

    from canter.experiment.playing import open_player

    with open_player(saved, first_seed, trust=trust, max_steps=limit, fallback_limit=LONGEST_EPISODE) as player:
        if player.env.render_mode != "rgb_array":
            raise RunError(f"{player.env_id} cannot be shown: it has no rgb_array render mode.")
        rate = player.env.metadata.get("render_fps") or 30
        with _window(player.env_id, rate) if video is None else _film(video, rate) as screen:
            played = player.play(count, deterministic, _Camera(player.env_id, player.env, screen))
        report(player, played, deterministic)
    if video is not None:
        say(f"The video is in {video}")


class _Camera:
    def __init__(self, env_id: str, env: Any, screen: Screen) -> None:
        self._env_id, self._env, self._screen, self._has_filmed = env_id, env, screen, False

    def __call__(self, episode_ended: bool) -> None:
        if episode_ended and self._has_filmed:  # the environment already shows the next episode
            return
        try:
            frame = self._env.render()
        except Exception as error:
            raise RunError(f"Cannot render {self._env_id}: {described(error)}.") from error
        self._screen(frame)
        self._has_filmed = True


def _is_headless() -> bool:
    return sys.platform == "linux" and not any(map(os.environ.get, ["DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"]))


def _require_display(saved: Saved) -> None:
    if not _is_headless():
        pygame = require("pygame", "video", purpose="showing a window")
        with contextlib.suppress(pygame.error):
            pygame.display.init()
            if pygame.display.get_driver() not in _UNSEEN_DRIVERS:
                return
    env = "" if saved.chosen_env is None else f" --env {for_shell(saved.chosen_env)}"
    command = f"canter play {for_shell(saved.place)}{env} --video agent.mp4"
    raise RunError(f"There is no display to open a window on. Write a video instead: {command}")


@contextlib.contextmanager
def _window(env_id: str, rate: float) -> Iterator[Screen]:
    from canter.envs.rendering import show

    pygame = require("pygame", "video")
    pygame.display.set_caption(f"canter: {env_id}")
    clock = pygame.time.Clock()

    def screen(frame: Any) -> None:
        show(frame)
        if pygame.event.get(pygame.QUIT):
            raise typer.Exit
        clock.tick(rate)

    try:
        yield screen
    finally:
        pygame.display.quit()


def _prepare_video(path: Path) -> None:
    if path.suffix.lower() not in CODECS:
        raise RunError(f"{path} needs the extension of a video. {suggestion(path.suffix, CODECS)}")
    require_installed("moviepy", "video", purpose="recording videos")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # its default needs a window
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


@contextlib.contextmanager
def _film(path: Path, rate: float) -> Iterator[Screen]:
    """The encoder writes to a file of its own, so that an earlier video is replaced only by a whole one."""
    from canter.envs.video import VideoFile

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as target, tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, f"video{path.suffix.lower()}")
            with contextlib.closing(VideoFile(draft, rate, CODECS[draft.suffix])) as file:
                yield file.write
            with draft.open("rb") as source:
                shutil.copyfileobj(source, target)
    except OSError as error:
        raise RunError(f"Cannot write {path} ({described(error)}).") from error
