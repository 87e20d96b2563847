"""Stopping at records that must not be learned from, before any part of them is stored or acted on."""

from collections import Counter
from typing import Any

import numpy as np

from canter.academy.records import BrainRecord, BrainSpec, Decisions, Endings
from canter.envs.faults import BadStepError, is_finite, misshapen, not_finite
from canter.experiment.errors import RunError, shown


class BadRecordError(BadStepError, RunError):
    """An observation or a reward is not finite, or has the wrong shape.

    :ivar agent: the id of the agent, or of the first if all are at fault.
    """

    brain: str
    agent: int


class RecordCheck:
    def __init__(self, brain: str, spec: BrainSpec) -> None:
        self._brain, self._options = brain, sum(spec.branches)
        self._sensors = [(tuple(sensor.shape), np.dtype(sensor.dtype)) for sensor in spec.observations]
        self._names = [sensor.name or f"obs_{index}" for index, sensor in enumerate(spec.observations)]
        self._distinct_ids = b""

    def __call__(self, record: BrainRecord, step: int) -> None:
        decisions, endings = record.decisions, record.endings
        if len(endings.ids) and (fault := self._fault_in(endings)):
            raise self._error(fault, endings.ids, step)
        if len(decisions.ids) and (fault := self._fault_in(decisions) or self._fault_in_asking(decisions)):
            raise self._error(fault, decisions.ids, step)

    def _fault_in(self, rows: Decisions | Endings) -> BadStepError | None:
        count = len(rows.ids)
        if len(rows.observations) != len(self._sensors):
            return BadStepError(f"{len(rows.observations)} observations in place of {len(self._sensors)}")
        for (shape, dtype), name, batch in zip(self._sensors, self._names, rows.observations):
            if not isinstance(batch, np.ndarray) or batch.dtype != dtype:
                found = getattr(batch, "dtype", type(batch).__name__)
                return BadStepError("an unusable observation", detail=f"{name} is {found}, and should be {dtype}")
            if batch.shape != (count, *shape):
                detail = f"{name} is {batch.shape}, and should be {(count, *shape)}, with a row for each agent"
                return BadStepError("an observation of the wrong shape", detail=detail)
            if not is_finite(batch):
                return not_finite(batch, "observation", root=name)
        fault = _fault_in_rewards(rows.rewards, count, "reward")
        if fault is None and rows.group_rewards is not None:
            return _fault_in_rewards(rows.group_rewards, count, "group reward")
        return fault

    def _fault_in_asking(self, decisions: Decisions) -> BadStepError | None:
        wanted = len(decisions.ids), self._options
        if decisions.masks is not None and decisions.masks.shape != wanted:
            return misshapen("action mask", decisions.masks.shape, wanted)
        if (ids := decisions.ids.tobytes()) != self._distinct_ids:
            if len(set(agents := decisions.ids.tolist())) < len(agents):
                return BadStepError("two requests for a decision", agents.index(Counter(agents).most_common(1)[0][0]))
            self._distinct_ids = ids
        return None

    def _error(self, fault: BadStepError, ids: np.ndarray, step: int) -> BadRecordError:
        agent = int(ids[fault.env or 0])
        error = BadRecordError(fault.problem, detail=fault.detail, who=f"Agent {agent} of brain {shown(self._brain)}")
        error.brain, error.agent, error.step, error.verb = self._brain, agent, step, "gave"
        error.advice = "mend the agent, and go on with --resume."
        return error


def _fault_in_rewards(rewards: Any, count: int, noun: str) -> BadStepError | None:
    if not isinstance(rewards, np.ndarray) or rewards.dtype.kind not in "fiu":
        return BadStepError(f"an unusable {noun}", detail=f"it is {shown(rewards)}, and should be an array of numbers")
    if rewards.shape != (count,):
        return misshapen(noun, rewards.shape, (count,))
    return None if is_finite(rewards) else not_finite(rewards, noun)
