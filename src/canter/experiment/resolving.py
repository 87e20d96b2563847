"""Settling a run's settings: options over a config file, over a variant or tuned settings, over the defaults."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium import spaces
from gymnasium.wrappers import AtariPreprocessing, NormalizeObservation

from canter import replay
from canter.envs.atari.wrappers import WRAPPERS, AtariWrapper
from canter.envs.spaces import is_image_space
from canter.envs.structure import is_nested
from canter.experiment import building
from canter.experiment.algorithms import algorithm_class, algorithm_name
from canter.experiment.config.entries import Entry, merged, with_action_noise, with_dicts_unpacked
from canter.experiment.config.files import read_config
from canter.experiment.config.names import Scope, built
from canter.experiment.config.overrides import overridden, warn_of_misfits
from canter.experiment.config.parts import parts_of
from canter.experiment.config.scripts import objects_of
from canter.experiment.config.writing import full_entry_of
from canter.experiment.env_options import ENV_KEYS, Normalizing
from canter.experiment.environments import import_modules, is_atari, resolve_env
from canter.experiment.errors import RunError, at
from canter.experiment.options import as_data, defaults_of, model_arguments, normalize_arguments, with_none_as_choice
from canter.experiment.provenance import git_state
from canter.experiment.seeds import drawn_seed
from canter.experiment.settings import PART_KEYS, USUAL_ENV_OPTIONS, Settings, as_frames
from canter.experiment.tuned import is_tuned, tuned_entry
from canter.experiment.values import as_count, as_seed, as_switch, is_none
from canter.experiment.variants import Asked, Task, laid_over_variant, take_variant, task_of
from canter.experiment.wrapping import env_arguments, monitor_arguments, scope_of
from canter.ops.schedules import value_at
from canter.store.system import get_system_info

DEFAULT_STEPS = 100_000
_SMALLEST_CNN_IMAGE = 36
_FOR_GAMES = WRAPPERS | {AtariPreprocessing}


def resolve_settings(
    algorithm: str,
    env: str,
    steps: int | None,
    options: Mapping[str, Any],
    *,
    config: Path | None = None,
    tuned: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
    default_seed: int | None = None,
) -> Settings:
    """Checks what was asked for and fills in the rest. Nothing is written.

    :param steps: None for those of the config file or the tuned settings, or else `DEFAULT_STEPS`.
    :param options: as plain data, any of the constructor's arguments and any other key of a config file.
    :param config: a file in the RL Zoo's format, whose entry takes the place of the tuned settings.
    :param tuned: start from the tuned settings for this algorithm and environment, if there are any and no variant
        is chosen.
    :param imports: modules to import first, whose classes may then be named.
    :param trust: let `config` be Python, and let any class be named.
    :param default_seed: used if neither `options` nor `config` has a seed. Otherwise one is drawn.
    """
    algorithm = algorithm_name(algorithm)
    env, entry, overrides, scope = _sources(algorithm, env, options, config, tuned, env_kwargs, imports, trust)
    if default_seed is not None and is_none((entry.options | overrides).get("seed")):
        overrides["seed"] = default_seed
    settings = _settle(algorithm, env, steps, entry, overrides, scope)
    warn_of_misfits(entry, overrides, settings)
    commit, is_dirty = git_state()
    module, typed = env.rpartition(":")[0], import_modules(imports)
    modules = [name for name in scope.modules if name != module or name in typed]
    return dataclasses.replace(settings, imports=modules, git_commit=commit, git_dirty=is_dirty)


def resolve_task(
    env: str, options: Mapping[str, Any], *, env_kwargs: Mapping[str, Any] | None, imports: Sequence[str], trust: bool
) -> Task:
    """What a variant would be fitted to. Of `options`, only those that make and wrap the environment count."""
    env, entry, overrides, scope = _sources("ppo", env, options, None, False, env_kwargs, imports, trust)
    return task_of(_outline("ppo", env, overrides, entry, scope, has_variant=True), scope)


def _sources(
    algorithm: str,
    env: str,
    options: Mapping[str, Any],
    config: Path | None,
    tuned: bool,
    env_kwargs: Mapping[str, Any] | None,
    imports: Sequence[str],
    trust: bool,
) -> tuple[str, Entry, dict[str, Any], Scope]:
    """The whole id, the settings to start from, those to lay over them, and what names in either may stand for."""
    modules = import_modules(imports)
    file = None if config is None else read_config(config, trust=trust)  # Python may register the environment
    env, overrides = resolve_env(env), with_dicts_unpacked(options)
    if "n_timesteps" in overrides:
        raise RunError("n_timesteps is not an option to set. Did you mean --steps?")
    if env_kwargs:
        overrides = merged(overrides, {"env_kwargs": dict(env_kwargs)})
    of_the_id = [module] if (module := env.rpartition(":")[0]) and module not in modules else []
    scope = Scope(trust=trust).letting_in([*of_the_id, *modules])
    tuned = tuned and is_none(overrides.get("variant"))
    if file is not None:
        entry = file.entry(algorithm, env)
        scope.objects = objects_of(entry.script)
    elif tuned and (not is_atari(env) or as_switch("atari", overrides.get("atari", True))):
        entry = tuned_entry(algorithm, env, built(env_arguments(env, overrides.get("env_kwargs"), scope)))
    else:
        entry = Entry()
    return env, entry, overrides, scope


def revised(settings: Settings, options: Mapping[str, Any], *, trust: bool = False) -> Settings:
    """`settings`, with more options on top. No file is read again. A variant takes the place of tuned settings."""
    scope, overrides = scope_of(settings, trust=trust), with_dicts_unpacked(options)
    known = len(scope.modules)
    start = full_entry_of(settings) | {"seed": settings.seed}
    if not is_none(overrides.get("variant")) and is_tuned(settings.source):
        replaced = tuned_entry(settings.algorithm, settings.env, built(settings.env_kwargs)).options
        start = {key: value for key, value in start.items() if key == "n_timesteps" or key not in replaced}
    if not is_none(overrides.get("variant")) and not settings.variant and start.get("n_envs") == 1:
        del start["n_envs"]  # which is a default, and no choice
    entry = Entry(start, settings.source or "the earlier settings", is_complete=True, script=settings.script)
    new = _settle(settings.algorithm, settings.env, None, entry, overrides, scope)
    kept = ("checkpoints", "checkpoint_every", "eval_every", "eval_episodes", "git_commit", "git_dirty")
    source = settings.source if new.variant == settings.variant else new.variant and f"the {new.variant} variant"
    imports = [*settings.imports, *scope.modules[known:]]
    return dataclasses.replace(new, imports=imports, source=source, **{name: getattr(settings, name) for name in kept})


def _settle(
    algorithm: str, env: str, steps: int | None, entry: Entry, overrides: Mapping[str, Any], scope: Scope
) -> Settings:
    cls = algorithm_class(algorithm)
    with entry.blamed(overrides):
        options = with_action_noise(overridden(entry, overrides), "action_noise" in defaults_of(cls))
        variant, counts = take_variant(cls, options), _counts(options, steps)
        outline = dataclasses.replace(_outline(algorithm, env, options, entry, scope, variant is not None), **counts)
        given = {key: options.pop(key) for key in ("normalize", *ENV_KEYS) if key in options}
        options = with_none_as_choice(cls, options)
        arguments = model_arguments(cls, options, scope, steps_key="n_timesteps" if entry.document else "--steps")
        asked = Asked(
            learner={key: as_data(arguments[key]) for key in options},
            n_envs=counts.get("n_envs"),
            wrappers={key: value for key, value in given.items() if key in USUAL_ENV_OPTIONS},
            normalizing=Normalizing.asked_in(entry.options, overrides),
        )
        settings = laid_over_variant(asked, variant, outline, scope)
        arguments = model_arguments(cls, settings.options | options, scope)
        try:
            arguments["backend"] = replay.resolve_backend(arguments["backend"])
        except ValueError as error:
            raise RunError(str(error)) from error
        gamma = float(value_at(built(arguments["gamma"]), 1.0)) if "gamma" in arguments else None
        settings = dataclasses.replace(
            settings,
            normalize=normalize_arguments(settings.normalize, gamma) or False,
            options=as_data(arguments),
            versions=get_system_info(print_info=False)[0],
            source=", over ".join(filter(None, [entry.source, settings.source])) or None,
            script=entry.script,
        )
        return _tried(settings, scope)


def _counts(options: dict[str, Any], steps: int | None) -> dict[str, Any]:
    """Takes them out of `options`. `n_envs` is among them only if it is given."""
    with at("n_timesteps"):
        own_steps = as_count("n_timesteps", options.pop("n_timesteps", DEFAULT_STEPS))
    with at("n_envs"):
        n_envs = {"n_envs": as_count("n_envs", options.pop("n_envs"))} if "n_envs" in options else {}
    with at("seed"):
        seed = drawn_seed() if is_none(seed := options.pop("seed", None)) else as_seed("seed", seed)
    return {"steps": own_steps if steps is None else steps, "seed": seed, **n_envs}


def _outline(
    algorithm: str, env: str, options: dict[str, Any], entry: Entry, scope: Scope, has_variant: bool
) -> Settings:
    """Settings of only the environment and the callbacks, which are taken out of `options`."""
    env_kwargs = env_arguments(env, options.pop("env_kwargs", None), scope)
    parts = {key: parts_of(key, options.pop(key, None), scope) for key in PART_KEYS}
    if any(part.maker is NormalizeObservation for part in parts["env_wrapper"]):
        lost = "The statistics of NormalizeObservation are not saved, so tests and `canter eval` start without them."
        warnings.warn(f"{lost} Use `normalize: true` in its place.", stacklevel=2)
    with at("frame_stack"):
        frames = options.pop("frame_stack", None)
        frames = None if is_none(frames) else as_frames("frame_stack", frames)
    is_game = is_atari(env, built(env_kwargs))
    is_listed = is_game and any(part.maker is AtariWrapper for part in parts["env_wrapper"])
    has_own_wrappers = any(part.maker in _FOR_GAMES for part in parts["env_wrapper"] if isinstance(part.maker, type))
    is_implied = not entry.is_complete or (has_variant and (is_listed or not has_own_wrappers))
    with at("atari"):
        switch = options.pop("atari", None)
        atari = is_game and is_implied if switch is None else as_switch("atari", switch)
        if atari and not is_game:
            raise RunError(f"{env} is not an Atari game, so it cannot have atari=true.")
        if is_listed and switch is not None and not atari:
            raise RunError("atari=false and an env_wrapper with AtariWrapper do not go together. Keep one.")
    with at("tensor_env"):
        is_tensors = as_switch("tensor_env", options.pop("tensor_env", False))
    wrapping: dict[str, Any] = {
        "tensor_env": is_tensors,
        "atari": atari or is_listed,
        "frame_stack": frames or (1 if is_listed and not atari else None),
        "env_kwargs": as_data(env_kwargs),
        "monitor_kwargs": as_data(monitor_arguments(env, options.pop("monitor_kwargs", None), scope)),
        **{key: [{part.name: as_data(part.arguments)} for part in parts[key]] for key in PART_KEYS},
    }
    return Settings(algorithm, env, DEFAULT_STEPS, 0, 1, False, {}, {}, **wrapping)


def _tried(settings: Settings, scope: Scope) -> Settings:
    """Only the constructors know which options go together, and with which spaces, so a model is built to find out."""
    cls = algorithm_class(settings.algorithm)
    with contextlib.closing(building.training_envs(settings, scope)) as envs:
        policy = settings.options["policy"] or policy_for(envs.observation_space, cls)
        options = as_data(model_arguments(cls, settings.options | {"policy": policy}, scope))
        building.construct(dataclasses.replace(settings, options=options | {"verbose": 0}), scope, envs)
    building.callbacks(settings, scope)
    return dataclasses.replace(settings, options=options)


def policy_for(space: spaces.Space, algorithm: Any) -> str:
    """The algorithm's first policy for such observations, as in `CnnLstmPolicy`, or else its first of all."""
    has_room_for_kernels = is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_IMAGE
    family = "MultiInput" if is_nested(space) else "Cnn" if has_room_for_kernels else "Mlp"
    return min(algorithm.policy_aliases, key=lambda name: not name.startswith(family))
