"""Collecting from a `TensorEnv` many steps at once, wherever nobody could tell that from taking them one by one."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from canter import replay
from canter.data.collector import collect
from canter.data.rollout import RolloutBuffer, overridden
from canter.envs.lookup import vec_layers
from canter.envs.sealed import runs_no_user_code
from canter.envs.structure import leaves, map_space
from canter.envs.tensor import Outcome, TensorEnv, replaced_method, row_of
from canter.envs.vec_monitor import VecMonitor
from canter.nets.padding import rows_are_independent
from canter.training.callbacks.skipping import busiest, count_steps, idle_steps
from canter.training.informed_rollouts import InformedRollout
from canter.training.rollouts import Rollout
from canter.training.scanned_steps import Fitting, Manner, Steps, fitting_of, take_steps
from canter.training.sealing import is_plain_schedule, is_stock_method

PIECE = "rollout"
SHORT = 32
"""Steps in a call where the usual number would run past a callback's turn."""
_MOST_ROWS, _MOST_NUMBERS, _MOST_MULTIPLY_ADDS = 1 << 17, 1 << 22, 1 << 33
"""In one call, so that Ctrl-C is prompt and the program's memory is small. The numbers are those of observations."""


def is_tensor_env(env: Any) -> bool:
    """Whether there is one under any wrappers."""
    return isinstance(vec_layers(env)[-1], TensorEnv)


def _obstacle(rollout: Rollout, env: Any) -> str | None:
    """Why each step has to be taken alone, if the callback is not the reason."""
    model, buffer, (*wrappers, core) = rollout.model, rollout.buffer, vec_layers(env)
    policy = model.policy
    if not isinstance(core, TensorEnv):
        return "the environment is not a TensorEnv"
    if "eager" in (model.backend, core._runtime.backend):
        return 'backend="eager"'
    if method := replaced_method(core):
        return f"{type(core).__name__} overrides `{method}`"
    if wrappers and not (len(wrappers) == 1 and type(env) is VecMonitor and runs_no_user_code(env)):
        wrapper = next((layer for layer in wrappers if type(layer) is not VecMonitor), env)
        return f"{type(wrapper).__name__} works on each step"
    if wrappers and env.info_keywords:
        return "VecMonitor has info_keywords"
    if core.device.type != model.device.type or model.device.index not in (None, core.device.index):
        return f"the environment is on {core.device} and the model on {model.device}"
    if isinstance(rollout, InformedRollout):
        return "the policy is recurrent" if policy.is_recurrent else "action masks are read on each step"
    if rollout.signals is not None:
        return "reward signals take in each step"
    if model.use_sde and 0 < model.sde_sample_freq < rollout.steps:
        return "gSDE's noise is drawn anew within a rollout"
    if not is_plain_schedule(model.gamma):
        return "gamma is a function of yours"
    if overridden(buffer, "add") or type(buffer).add is not RolloutBuffer.add:
        return f"{type(buffer).__name__} has its own `add`"
    for owner, name in ((model, "_update_info_buffer"), (policy, "to_env_actions"), (policy, "unscale_action")):
        if not is_stock_method(getattr(owner, name)):
            return f"{type(owner).__name__} overrides `{name}`"
    if any(isinstance(leaf, spaces.Box) and leaf.dtype not in ("f4", "f8") for _, leaf in leaves(policy.action_space)):
        return "a Box of actions is neither float32 nor float64"
    if core.device.type != "cpu" and not rows_are_independent(policy):
        return "the policy runs code of yours, which is inspected only on the CPU"
    return None


class _Plan(NamedTuple):
    obstacle: str | None
    longest: int = 0
    """The most steps in one call."""
    bootstraps: bool = False
    fitting: Fitting = Fitting((), ())


_PLANS: weakref.WeakKeyDictionary[Any, replay.OncePerSeal[_Plan]] = weakref.WeakKeyDictionary()
"""By the engine of each model."""


def _plan(rollout: Rollout, env: Any) -> _Plan:
    if obstacle := _obstacle(rollout, env):
        return _Plan(obstacle)
    policy = rollout.model.policy
    width = sum(math.prod(leaf.shape or ()) for _, leaf in leaves(env.observation_space))
    weights = sum(weight.numel() for weight in policy.parameters() if not torch.nn.parameter.is_lazy(weight))
    rows = min(_MOST_ROWS, _MOST_NUMBERS // max(width, 1), _MOST_MULTIPLY_ADDS // max(weights, 1))
    # Otherwise the critic is shown each last observation alone, as it is when stepping.
    bootstraps = type(rollout)._with_bootstrap is Rollout._with_bootstrap and rows_are_independent(policy)
    return _Plan(None, max(rows // env.num_envs, 1), bootstraps, fitting_of(policy))


def _even_length(steps: int, longest: int) -> int:
    """Each length is a program to compile, so one that divides the steps is best."""
    calls = max(-(-steps // longest), 1)
    return steps // next((count for count in range(calls, 2 * calls + 1) if steps % count == 0), calls)


def collect_in_scans(env: Any, rollout: Rollout, steps: range, observer: Any) -> bool:
    """`collect`, with the same result. Steps that somebody looks at, or that cannot be replayed, are left to that."""
    engine, callback, index = rollout.model._runtime, rollout.callback, steps.start
    stop = steps.stop - (rollout.shows_steps and steps.stop == rollout.steps)  # `on_rollout_end` sees the last step
    reason, has_scanned, plan = None, False, None
    while index < steps.stop:
        plan = plan or _PLANS.setdefault(engine, replay.OncePerSeal())(_plan, rollout, env)
        if reason := plan.obstacle:
            break
        idle = min(stop - index, math.inf if observer is None else idle_steps(callback))
        usual = _even_length(stop - steps.start, plan.longest)
        length = usual if idle >= usual else SHORT if idle >= SHORT else 0
        if length:
            if not _scan(rollout, env, plan, length):
                break
            if observer is not None:
                count_steps(callback, length)
            index, has_scanned = index + length, True
            continue
        if not has_scanned:
            reason = f"{type(busiest(callback)).__name__} looks at single steps"
            engine.note(PIECE, f"step by step, since {reason}")
        alone = range(index, min(index + int(idle) + 1, steps.stop))
        if idle == 0 and observer is not None and not has_scanned and index > steps.start:
            alone = range(index, min(index + SHORT, steps.stop))  # asking takes longer than a step does
        if not collect(env, rollout, alone, observer):
            return False
        index, plan = alone.stop, None
    if reason:
        engine.note(PIECE, f"step by step, since {reason}")
    return index == steps.stop or collect(env, rollout, range(index, steps.stop), observer)


def _scan(rollout: Rollout, env: Any, plan: _Plan, length: int) -> bool:
    """Takes and stores this many steps. False, with all as it was, if they have to be taken one by one."""
    model, core = rollout.model, env.unwrapped
    engine, is_on_cpu = model._runtime, core.device.type == "cpu"
    if core._episodes is None or (env is not core and not _is_in_step(env, core)):
        engine.note(PIECE, "step by step, since the environment has been stepped or reset apart from its wrapper")
        return False
    engine.note(PIECE, None)
    step = engine.step(PIECE, take_steps, noise=engine.noise)
    manner = Manner(length, plan.bootstraps, bool(model.check_finite), is_on_cpu)
    sources = engine.noise.generator.bit_generator, core._noise.generator.bit_generator
    states, torchs = [source.state for source in sources], torch.default_generator.get_state()
    inputs = rollout.state["_last_obs"], np.array(rollout._gamma(), np.float32), plan.fitting
    try:
        try:
            functions = core._advance, rollout._act_step().function, model._estimate_values
            taken = step(*functions, manner, *inputs, device=core.device)
        except (ValueError, IndexError, RuntimeError) as error:  # stepping meets it again, and says where
            if isinstance(error, replay.ReplayError):
                raise
            taken = None
        if taken is None or (manner.checks and not taken[-1]):
            sources[0].state, sources[1].state = states
            torch.default_generator.set_state(torchs)
            return False
        steps = Steps(taken[0], taken[1], taken[2], Outcome(*taken[3]))
        _store(rollout, steps, plan.bootstraps)
        _report_episodes(model, env, core, steps)
    except BaseException as error:  # the environments may have moved on from what the model last saw
        rollout.watch.stop(error, is_counted=False)
        raise
    return True


def _is_in_step(monitor: VecMonitor, core: TensorEnv) -> bool:
    episodes = core._in_progress()
    return monitor.episode_lengths.tolist() == episodes.lengths.tolist() and (
        monitor.episode_returns.tolist() == episodes.returns.tolist()
    )


def _store(rollout: Rollout, steps: Steps, has_bootstrapped: bool) -> None:
    buffer, state, outcome = rollout.buffer, rollout.state, steps.outcome
    first, length = buffer.pos, len(outcome.dones)
    rows = slice(first, first + length)
    if rows.stop > buffer.buffer_size:
        raise IndexError(f"The rollout buffer holds {buffer.buffer_size} steps, and was given {rows.stop}.")
    for row in () if has_bootstrapped else outcome.cut_short.any(axis=1).nonzero()[0].tolist():
        buffer.pos, cut = first + row, outcome.cut_short[row].nonzero()[0].tolist()
        infos: Any = {
            env: {"terminal_observation": row_of(outcome.finals, (row, env)), "TimeLimit.truncated": True}
            for env in cut
        }
        outcome.rewards[row] = rollout._with_bootstrap(outcome.rewards[row], cut, infos)

    def shift(_: Any, column: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Stores what there was before each step, and returns what there is after the last."""
        target = column[rows, ..., 0] if column.ndim > after.ndim else column[rows]  # a Discrete has an axis there
        target[0], target[1:] = before, after[:-1]
        return after[-1].copy()

    space = buffer.observation_space
    state["_last_obs"] = map_space(shift, space, buffer.observations, state["_last_obs"], outcome.obs)
    state["_last_episode_starts"] = shift(None, buffer.episode_starts, state["_last_episode_starts"], outcome.dones)
    columns = buffer.actions, buffer.values, buffer.log_probs, buffer.rewards
    for column, part in zip(columns, (*steps[:3], outcome.rewards)):
        column[rows] = part.reshape(length, *column.shape[1:])
    buffer.pos, buffer.full = rows.stop, rows.stop == buffer.buffer_size
    state["num_timesteps"] += length * rollout.n_envs


def _report_episodes(model: Any, env: Any, core: TensorEnv, steps: Steps) -> None:
    outcome = steps.outcome
    places = outcome.dones.nonzero()
    if env is core and not len(places[0]):
        return
    ended = [*zip(outcome.returns[places].tolist(), outcome.lengths[places].tolist())]
    infos = [{"episode": core._episode_record(*episode)} for episode in ended]
    if env is not core:
        for number, index in enumerate(places[1].tolist()):
            env.episode_returns[index], env.episode_lengths[index] = ended[number]
            infos[number] = env._end_episode(index, infos[number])
        episodes = core._in_progress()
        env.episode_returns[:], env.episode_lengths[:] = episodes.returns.tolist(), episodes.lengths.tolist()
    model._update_info_buffer(infos)
