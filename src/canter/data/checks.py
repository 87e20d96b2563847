"""Stopping at a step that must not be learned from, before it is stored or acted on."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.base import finished
from canter.envs.dummy import DummyVecEnv
from canter.envs.faults import BadStepError, is_finite, misshapen, not_finite, not_numbers, same_shape
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.normalize import VecNormalize
from canter.envs.structure import Path, describe, leaf_at, leaves
from canter.ops.gradients import is_invalid_distribution

_FLOAT32 = np.dtype("<f4")
_MOST_BYTES = 4096
_FINAL = "terminal_observation"
_OFF_SWITCH = " If you mean to use values that are not finite, set model.check_finite = False."
_POLICY_ADVICE = "look for weights that have diverged, and at any features extractor or action noise of your own."
Parts = list[tuple[Path, tuple[int, ...]]]


def _parts_of(space: spaces.Space) -> Parts:
    return [(path, leaf.shape) for path, leaf in leaves(space) if leaf.shape is not None]


def _quick_test(parts: Parts, n_envs: int, certain_dtype: Any = None) -> Callable[[Any, Any, Any], bool]:
    """A test of (observations, rewards, dones) that is true only if all is well and no episode has ended.

    :param certain_dtype: that of the observations, if all shapes and dtypes are sure to be right.
    """
    each, none_done = (n_envs,), bytes(n_envs)
    batches = [(path, (n_envs, *shape)) for path, shape in parts]

    def nested(obs: Any, rewards: Any, dones: Any) -> bool:
        try:
            for path, shape in batches:
                if not ((leaf := leaf_at(obs, path)).shape == shape and is_finite(leaf)):
                    return False
            return rewards.shape == each and dones.tobytes() == none_done and is_finite(rewards)
        except (AttributeError, LookupError, TypeError):
            return False

    if [path for path, _ in parts] != [()]:
        return nested
    shape = batches[0][1]
    scanned = _FLOAT32 if 4 * np.prod(shape) <= _MOST_BYTES else None

    def plain(obs: Any, rewards: Any, dones: Any) -> bool:
        try:
            if obs.shape != shape or rewards.shape != each or dones.tobytes() != none_done:
                return False
            if obs.dtype is rewards.dtype is scanned:
                top = (obs.tobytes() + rewards.tobytes())[3::4]  # as `is_finite` does, for both at once
                return not (0x7F in top or 0xFF in top)
            return is_finite(obs) and is_finite(rewards)
        except AttributeError:
            return False

    def certain(obs: np.ndarray, rewards: np.ndarray, dones: np.ndarray) -> bool:
        top = (obs.tobytes() + rewards.tobytes())[3::4]
        return dones.tobytes() == none_done and not (0x7F in top or 0xFF in top)

    return certain if scanned is not None and certain_dtype is scanned else plain


def _fault_in(
    value: Any, shape: tuple[int, ...], noun: str, rows: int | None, key: Path = (), root: str = "obs", env: Any = None
) -> BadStepError | None:
    """In a batch of this many `rows`, or else in the one value of `env`."""
    wanted = shape if rows is None else (rows, *shape)
    try:
        array = value if type(value) is np.ndarray else np.asarray(value)
    except (TypeError, ValueError) as error:
        return misshapen(noun, f"not an array ({error})", wanted, key, env)
    if array.dtype.kind not in "biufc":
        if fault := not_numbers(array, noun, key, env):
            return fault
        array = array.astype(np.float64)
    if array.shape != wanted:
        if rows is not None and noun == "observation":  # which a policy takes only with its axis of environments
            fits = array.shape[:1] == (rows,) and same_shape(array.shape[1:], shape)
        else:
            fits = same_shape(array.shape, wanted)
        if not fits:
            return misshapen(noun, array.shape, wanted, key, 0 if rows == 1 else env)
        array = array.reshape(wanted)
    return None if array.dtype.kind != "f" or is_finite(array) else not_finite(array, noun, key, env, root)


def _fault_in_observation(parts: Parts, obs: Any, rows: int | None, env: int | None = None) -> BadStepError | None:
    root = "obs" if env is None else f"info[{_FINAL!r}]"
    for path, shape in parts:
        try:
            value = leaf_at(obs, path)
        except (LookupError, TypeError):
            return BadStepError(f"an observation without {describe(path, root)}, which its space has", env, path)
        if fault := _fault_in(value, shape, "observation", rows, path, root, env):
            return fault
    return None


class _PeersStatistics:
    """Those of Stable-Baselines3's `VecNormalize`, which takes a bad step in. Each update gives them new arrays."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._before: list[tuple[Any, Any]] = []
        self._now = self._before
        self.note()

    def note(self) -> None:
        held = [vars(layer).get(name) for layer in self.layers for name in ("obs_rms", "ret_rms")]
        tracked = [part for one in held if one for part in (one.values() if isinstance(one, dict) else [one])]
        self._before, self._now = self._now, [(vars(part), vars(part).copy()) for part in tracked]

    def around(self, passes: Callable[..., bool]) -> Any:
        def noting(*step: Any) -> bool:
            self.note()
            return passes(*step)

        return noting

    def restore(self) -> None:
        for attributes, old in self._before:
            attributes.update(old)


class Watch:
    """Checks what one vector environment returns. A step goes through `passes`, and only if that fails, `examine`.

    Under a `VecNormalize` it looks at the unscaled values first, since clipping hides an infinity.

    :param state: the model's attributes. A fault sets its `_last_obs` to None, so that new episodes follow.
    :param is_on: whether the user wants the checks. It is asked only when one has failed.
    """

    def __init__(self, env: Any, state: dict[str, Any], is_on: Callable[[], bool]) -> None:
        self.env, self.n_envs, self._state, self._is_on = env, env.num_envs, state, is_on
        self._parts = _parts_of(env.observation_space)
        normalizers = [layer for layer in vec_layers(env)[-2::-1] if is_kind(layer, VecNormalize)]
        self._normalizers = [
            (vars(layer), _parts_of(layer.venv.observation_space))
            for layer in normalizers
            if layer.num_envs == self.n_envs
        ]
        self.passes = self.passes_after_edits = _quick_test(self._parts, self.n_envs)
        self._none_done = np.zeros(self.n_envs, bool)
        self._is_plain = not normalizers and [path for path, _ in self._parts] == [()]
        for unscaled, parts in self._normalizers:
            self.passes = _with_unscaled(self.passes, _quick_test(parts, self.n_envs), unscaled)
        self._undo = _PeersStatistics([layer for layer in normalizers if VecNormalize not in type(layer).__mro__])
        if self._undo.layers:
            self.passes = self._undo.around(self.passes)
        self.passes_sealed = self.passes
        """The same, for as long as no user code runs, and so nobody can have changed what a `DummyVecEnv` returns."""
        if type(env) is DummyVecEnv:
            self.passes_sealed = _quick_test(self._parts, self.n_envs, env.observation_space.dtype)

    def reset(self) -> Any:
        """The environment's first observations, checked."""
        try:
            self._undo.note()
            obs = self.env.reset()
            self._undo.note()
        except BaseException as error:
            if isinstance(error, BadStepError):
                error.when = "from reset() at"
            self.stop(error)
            raise
        seen = [(parts, unscaled["old_obs"]) for unscaled, parts in self._normalizers if "old_obs" in unscaled]
        for parts, batch in [*seen, (self._parts, obs)] if self._is_on() else ():
            if fault := _fault_in_observation(parts, batch, self.n_envs):
                fault.when = "from reset() at"
                raise self._refusal(fault)
        return obs

    def find(self, obs: Any, rewards: Any, dones: Any, infos: Any) -> BadStepError | None:
        """The first thing that is wrong with a step."""
        if self._only_ends_episodes(obs, rewards, dones, infos) or not self._is_on():
            return None
        if fault := _fault_in(dones, (), "done flag", self.n_envs):
            return fault
        if len(infos) != self.n_envs:
            return BadStepError(f"{len(infos)} infos for {self.n_envs} environments")
        ended = finished(dones)
        for unscaled, parts in self._normalizers:
            finals = {index: unscaled.get("_old_terminals", {}).get(index) for index in ended}
            if "old_obs" in unscaled and (
                fault := self._find(parts, unscaled["old_obs"], unscaled["old_reward"], finals)
            ):
                return fault
        return self._find(self._parts, obs, rewards, {index: infos[index].get(_FINAL) for index in ended})

    def _only_ends_episodes(self, obs: Any, rewards: Any, dones: Any, infos: Any) -> bool:
        """The usual reason for a step not to pass. Episodes can be short, so this has to be quick too."""
        if not (self._is_plain and type(dones) is np.ndarray and dones.shape == (len(infos),) == (self.n_envs,)):
            return False
        for info in infos:
            final = info.get(_FINAL)
            if not (
                final is None or (type(final) is np.ndarray and final.shape == self._parts[0][1] and is_finite(final))
            ):
                return False
        return self.passes(obs, rewards, self._none_done)

    def _find(self, parts: Parts, obs: Any, rewards: Any, finals: dict[int, Any]) -> BadStepError | None:
        for index, final in finals.items():
            if final is not None and (fault := _fault_in_observation(parts, final, None, index)):
                return fault
        return _fault_in_observation(parts, obs, self.n_envs) or _fault_in(rewards, (), "reward", self.n_envs)

    def examine(self, step: dict[str, Any], came_sound: bool = False) -> None:
        """Raises if anything is wrong with a step that has been counted. If it `came_sound`, a callback is at fault."""
        if fault := self.find(step["new_obs"], step["rewards"], step["dones"], step["infos"]):
            if came_sound:
                raise self._refusal(_of_callback(fault))
            actions = step.get("actions")
            if type(actions) is np.ndarray and actions.dtype.kind == "f" and not is_finite(actions):
                fault.advice = f"it had been given actions that are not finite, so {_POLICY_ADVICE}"
            raise self._refusal(fault)

    def examine_present(self) -> None:
        """Raises if a callback has spoilt the observations that the model keeps."""
        obs = self._state.get("_last_obs")
        if obs is not None and self._is_on() and (fault := _fault_in_observation(self._parts, obs, self.n_envs)):
            raise self._refusal(_of_callback(fault))

    def examine_actions(self, actions: Any, edited: bool = False) -> None:
        """Raises for Box actions that are not finite: before their step, or once a callback may have `edited` them."""
        actions = np.asarray(actions)
        if actions.dtype.kind == "f" and not is_finite(actions) and self._is_on():
            fault = not_finite(actions.reshape(self.n_envs, -1), "action", root="action")
            if edited:
                raise self.stop(_of_callback(fault))
            fault.who, fault.verb, fault.advice = "the policy", f"gave env {fault.env}", _POLICY_ADVICE
            raise self.stop(fault, is_counted=False)

    def explain_acting(self, error: ValueError) -> None:
        """Raises a clearer error in place of a distribution's complaint about its parameters."""
        if is_invalid_distribution(error) and self._is_on():
            self.examine_present()
            fault = BadStepError("an action distribution that is not finite", who="the policy")
            fault.advice = f"its observations are finite, so {_POLICY_ADVICE}"
            raise self.stop(fault, is_counted=False) from error

    def stop(self, error: Any, is_counted: bool = True) -> Any:
        """Gives up the episodes in progress, whose last step the model has not taken in. Returns `error`."""
        self._state["_last_obs"] = None
        if isinstance(error, BadStepError) and error.step is None:
            error.step = self._state["num_timesteps"] + (0 if is_counted else self.n_envs)
        return error

    def _refusal(self, fault: BadStepError) -> BadStepError:
        if fault.problem.startswith(("a NaN", "an infinite", "an overflowing")):
            fault.advice += _OFF_SWITCH
        self._undo.restore()
        return self.stop(fault)


def _of_callback(fault: BadStepError) -> BadStepError:
    fault.who, fault.verb = "a callback", "left" if fault.env is None else f"left env {fault.env} with"
    fault.advice = "look at what it writes to `self.locals` and to the model."
    return fault


def _with_unscaled(outer: Callable[..., bool], inner: Callable[..., bool], unscaled: dict[str, Any]) -> Any:
    def both(obs: Any, rewards: Any, dones: Any) -> bool:
        return outer(obs, rewards, dones) and inner(unscaled.get("old_obs"), unscaled.get("old_reward"), dones)

    return both
