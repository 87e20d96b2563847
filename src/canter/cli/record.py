"""`canter record`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from canter.cli.demonstrations import DataFormat, Overwrite, checked_target, save_options, say_summary
from canter.cli.environment import EnvKwargs, Imports
from canter.cli.output import counted, for_shell, number, say
from canter.cli.parameters import Best, Deterministic, Seed, Statistics, Trust, optional_count
from canter.experiment.errors import RunError, described, shown
from canter.experiment.values import as_count, as_seed, parse_env_kwargs, parse_value

_ENV = "A Gymnasium or PettingZoo id, module:Class, file.py:Class or a Unity build. A run folder has its own."


def record(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .demo file, or a folder for a Minari dataset.")],
    env: Annotated[str | None, typer.Option("--env", metavar="ENV", help=_ENV)] = None,
    model: Annotated[
        str | None, typer.Option(metavar="AGENT", help="A run folder, a model file, an ONNX file, or `random`.")
    ] = None,
    heuristic: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="A function from an observation to its action.")
    ] = None,
    key: Annotated[
        list[str] | None, typer.Option(metavar="KEY=ACTION", help="Play yourself: left=0, up+left=[1,-1]. Repeat it.")
    ] = None,
    keyboard: Annotated[bool, typer.Option("--keyboard", help="Play with the environment's own keys.")] = False,
    idle: Annotated[str | None, typer.Option(metavar="ACTION", help="The action when no key is held.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Take a step only when a key is pressed.")] = False,
    fps: Annotated[float | None, typer.Option(metavar="RATE", help="Steps a second, when you play.")] = None,
    episodes: Annotated[str, typer.Option(metavar="N", help="How many episodes to record.")] = "10",
    steps: Annotated[str | None, typer.Option(metavar="N", help="Stop sooner, after so many steps in all.")] = None,
    brain: Annotated[str | None, typer.Option(metavar="NAME", help="The brain to record, of several.")] = None,
    other: Annotated[
        list[str] | None, typer.Option(metavar="BRAIN=AGENT", help="A model, or `random`, for another brain.")
    ] = None,
    deterministic: Deterministic = True,
    seed: Seed = "0",
    data_format: DataFormat = None,
    overwrite: Overwrite = False,
    no_graphics: Annotated[bool, typer.Option("--no-graphics", help="Run a Unity build unseen.")] = False,
    statistics: Statistics = None,
    best: Best = False,
    trust: Trust = False,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
) -> None:
    """Record demonstrations by a person, a heuristic or a trained model."""
    plays = bool(key) or keyboard
    if sum((model is not None, heuristic is not None, plays)) > 1:
        raise RunError("Choose one of --model, --heuristic and the keyboard.")
    is_saved = model not in (None, "random") and not str(model).lower().endswith(".onnx")
    _only_with("--key or --keyboard", plays, idle=idle, wait=wait, fps=fps)
    _only_with("a saved --model", is_saved, statistics=statistics, best=best, trust=trust)
    _only_with("--model or --other", model is not None or bool(other), stochastic=not deterministic)
    others = _pairs("--other", other)
    options: dict[str, Any] = {"deterministic": deterministic, "seed": as_seed("--seed", seed), "on_episode": _Tally()}
    options |= {"n_episodes": as_count("--episodes", episodes), "max_steps": optional_count("--steps", steps)}
    saving = save_options(data_format, overwrite)
    checked_target(out, saving)
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

    from canter import academy
    from canter.experiment.environments import import_modules, is_atari
    from canter.experiment.saved import find_saved

    import_modules(imports or ())
    actor: Any = model
    with contextlib.ExitStack() as opened:
        played = None
        if model is not None and is_saved:
            from canter.experiment.playing import load_model, open_player

            env_id, kwargs = _gymnasium_id(env), parse_env_kwargs(env_kwargs)
            saved = find_saved(model, env_id, statistics, best=best, env_kwargs=kwargs, imports=imports)
            if (saved.run is not None and (env is None or env_id)) or (env_id and is_atari(env_id)):
                _only_with("a Unity build", False, no_graphics=no_graphics)
                player = opened.enter_context(open_player(saved, options["seed"], trust=trust))
                actor, played = player.model, player.env
            else:
                actor = load_model(saved, trust=trust)
                actor.set_random_seed(options["seed"])
        elif heuristic is not None:
            actor = _function(heuristic)
        elif plays:
            keys = {name: _action("--key", text) for name, text in _pairs("--key", key).items()}
            actor = academy.Keyboard(keys, idle=None if idle is None else _action("--idle", idle), fps=fps, wait=wait)
        if played is None:
            played = _open(env, env_kwargs or [], options["seed"], no_graphics, opened)
            if getattr(played, "spec", None) is not None and out.suffix.lower() != ".demo":
                with contextlib.suppress(ValueError, TypeError):  # as when it was registered with a class
                    played.spec.to_json()
                    saving["env_spec"] = played.spec
        try:
            recorded = academy.record(actor, played, brain=brain, others=others, **options)
        except KeyboardInterrupt:
            raise RunError("The recording was stopped before any episode had ended, so nothing is written.") from None
        except Exception as error:
            if (finished := getattr(error, "demonstrations", None)) is not None:
                _save(finished, out, saving)
                say(
                    f"Wrote {for_shell(out)}, with the {counted(finished.n_episodes, 'episode')} from before the error."
                )
            raise
        _save(recorded, out, saving)
    say(f"Wrote {for_shell(out)}.")
    say_summary(recorded)


def _only_with(what: str, is_there: bool, **options: Any) -> None:
    for name, value in options.items():
        if not is_there and value is not None and value is not False:
            raise RunError(f"--{name.replace('_', '-')} is for {what}.")


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text[1:].partition("=")  # the first character may be the key `=`
        if not (equals and value) or (name := text[0] + name) in pairs:
            raise RunError(f"{flag} takes NAME=VALUE, once for each name, and not {shown(text)}.")
        pairs[name] = value
    return pairs


def _action(flag: str, text: str) -> Any:
    try:
        return parse_value(text)
    except ValueError as error:
        raise RunError(f"{flag} takes an action such as 1 or [0.5,-1], and not {shown(text)}.") from error


def _function(typed: str) -> Any:
    from canter.academy.opening import named_module

    module, colon, name = typed.rpartition(":")
    if not (colon and module):
        raise RunError(f"--heuristic takes module:function or file.py:function, and not {shown(typed)}.")
    if not callable(function := getattr(named_module(module, typed, "--heuristic"), name, None)):
        raise RunError(f"{module} has no function {shown(name)}.")
    return function


def _gymnasium_id(typed: str | None) -> str | None:
    from canter.experiment.environments import resolve_env

    with contextlib.suppress(RunError):
        return None if typed is None or ".py:" in typed else resolve_env(typed)
    return None


def _open(typed: str | None, kwargs: list[str], seed: int, no_graphics: bool, opened: contextlib.ExitStack) -> Any:
    """A Gymnasium environment as it is, and anything else as a world."""
    from canter.academy.adapters.gymnasium import GymnasiumWorld
    from canter.academy.opening import open_world
    from canter.academy.settings.schema import EngineSettings, EnvSettings, RunSettings
    from canter.academy.unity import is_build
    from canter.envs.make import make_env
    from canter.experiment.environments import bare_id

    if typed is None:
        raise RunError("Add --env, as in: --env CartPole-v1")
    _only_with("a Unity build", is_build(typed), no_graphics=no_graphics)
    _only_with("a Python environment", not is_build(typed), env_kwargs=kwargs or None)
    if not is_build(typed) and (env_id := _gymnasium_id(typed)):
        arguments = parse_env_kwargs(kwargs)
        try:
            return opened.enter_context(make_env(bare_id(env_id), **arguments))
        except Exception as error:
            raise RunError(f"Cannot make {env_id}: {described(error)}.") from error
    port = 0 if is_build(typed) else EnvSettings.base_port
    settings = EnvSettings(typed, tuple(kwargs), port, seed=seed)
    engine = EngineSettings(no_graphics=no_graphics)
    world = opened.enter_context(open_world(RunSettings(env_settings=settings, engine_settings=engine)))
    return world.envs[0] if isinstance(world, GymnasiumWorld) else world


class _Tally:
    def __init__(self) -> None:
        self._count = 0

    def __call__(self, episode: Any) -> None:
        self._count += 1
        length, earned = counted(len(episode.rewards), "step"), number(float(episode.rewards.sum()))
        say(f"Episode {self._count}: {length}, with a return of {earned}.")


def _save(recorded: Any, out: Path, saving: dict[str, Any]) -> None:
    """A person's play cannot be had again, so what cannot go to `out` goes somewhere."""
    try:
        recorded.save(out, **saving)
    except (RunError, OSError, ImportError) as error:
        folder = Path(tempfile.mkdtemp(prefix="canter-recording-"))
        for spare in (folder / "recording-v0", folder / "recording.demo"):
            with contextlib.suppress(RunError, OSError, ImportError):
                recorded.save(spare)
                break
        else:
            raise
        raise RunError(f"{described(error)}. The recording is in {spare} instead.") from error
