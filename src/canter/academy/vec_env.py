"""A world with one brain, as a VecEnv."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from canter.academy.records import Actions, BrainRecord, Decisions, Records, total_rewards
from canter.academy.samplers import Sampler
from canter.academy.world import World
from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn
from canter.envs.masks import EXPECTED_METHOD_NAME, FINAL_MASK
from canter.experiment.errors import RunError, suggestion

_ADVICE = (
    "A VecEnv needs a fixed number of agents that all decide at the same time: give them one decision period and "
    "offset. `canter learn` trains agents that do not keep in step."
)
_MOST_IDLE_STEPS = 100_000


class WorldVecEnv(VecEnv):
    """A slot for each agent that asks for a decision at the first reset. It closes `world` when it is closed.

    An agent that takes the place of one that has ended takes its slot. The options of a reset are environment
    parameters. Rewards include the group's.

    :param brain: the one that is controlled. Any other must be only watched.
    :param seed: for the first reset, which is made here to count the agents.
    :param discrete: offer the brain's one branch as a Discrete space, which DQN needs, and not as a MultiDiscrete.
    """

    channels_first = True
    """So a model does not guess from an image's shape."""

    def __init__(
        self, world: World, brain: str | None = None, *, seed: int | None = None, discrete: bool = False
    ) -> None:
        self.world, self.render_mode = world, None
        if hasattr(world, "lockstep"):  # or several Unity players would each answer in their own time
            world.lockstep = True
        self._wanted, self._seed = brain, seed
        self.brain, decisions = self._first_decisions(world.reset(seed=seed))
        self.brain_spec = spec = world.specs[self.brain]
        if discrete and (spec.continuous or len(spec.branches) != 1):
            raise RunError(f"discrete=True needs one branch and no more, and {self.brain} acts in {spec.action_space}.")
        self._is_fresh = True
        self._actions: Any = None
        self._seat(decisions)
        action_space = gym.spaces.Discrete(spec.branches[0]) if discrete else spec.action_space
        super().__init__(len(decisions.ids), spec.observation_space, action_space)

    def reset(self) -> VecEnvObs:
        seed, parameters = self._seeds[0], self._options[0]
        if any(options != parameters for options in self._options):
            raise ValueError("The agents share one world, so they need the same options.")
        self._reset_seeds()
        self._reset_options()
        if not self._is_fresh or parameters or seed not in (None, self._seed):
            _, decisions = self._first_decisions(self.world.reset(seed=seed, parameters=parameters or None))
            if len(decisions.ids) != self.num_envs:
                raise RunError(f"{self.brain} had {self.num_envs} agents, and has {len(decisions.ids)} now. {_ADVICE}")
            self._seat(decisions)
        self._is_fresh = False
        return self.brain_spec.as_observation(tuple(values.copy() for values in self._observations))

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        self._is_fresh = False
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        answer = {self.brain: self._as_actions(self._actions)}
        for _ in range(_MOST_IDLE_STEPS):  # Unity sends endings as they happen, in messages of their own
            record, answer = self._own_record(self.world.step(answer)), {}
            if record is not None:
                self._end_episodes(record, rewards, dones, infos)
                if len(record.decisions.ids):
                    break
        else:
            raise self._idle()
        earned = total_rewards(record.decisions)
        self._follow(record.decisions, dones)
        # What an agent earns before its first action belongs to no step.
        np.copyto(rewards, self._in_slots(earned), where=~dones)
        return self.brain_spec.as_observation(tuple(each.copy() for each in self._observations)), rewards, dones, infos

    def _idle(self) -> RunError:
        return RunError(f"No agent has asked for a decision in {_MOST_IDLE_STEPS:,} steps of the world.")

    def _first_decisions(self, records: Records) -> tuple[str, Decisions]:
        for _ in range(_MOST_IDLE_STEPS):
            if (record := self._own_record(records)) is not None and len(record.decisions.ids):
                return str(self._wanted), record.decisions
            records = self.world.step({})
        raise self._idle()

    def _own_record(self, records: Records) -> BrainRecord | None:
        for name in records:
            if name != self._wanted and self.world.is_controlled(name):
                if self._wanted is None:
                    self._wanted = name
                elif self._wanted not in self.world.specs:
                    raise RunError(f"No brain is named {self._wanted}. {suggestion(self._wanted, self.world.specs)}")
                else:
                    raise RunError(
                        f"A VecEnv serves one brain, and this world has {self._wanted} and {name}. `canter learn` "
                        "trains several. In Unity, a Behavior Type other than Default keeps a behavior from asking."
                    )
            elif name == self._wanted and not self.world.is_controlled(name):
                raise RunError(f"{name} is only watched, so it takes no actions from a model.")
        return records.get(self._wanted or "")

    def _seat(self, decisions: Decisions) -> None:
        self._ids = decisions.ids.tolist()
        self._slot_of = {agent: slot for slot, agent in enumerate(self._ids)}
        self._slots: np.ndarray | None = None
        """The slot of each row of the last decisions, unless that is the row's own number."""
        self._observations, self._masks = decisions.observations, decisions.masks

    def _follow(self, decisions: Decisions, dones: np.ndarray) -> None:
        if (ids := decisions.ids.tolist()) != self._ids:
            present = set(ids)
            absent = [slot for agent, slot in self._slot_of.items() if agent not in present]
            if len(ids) != self.num_envs or not dones[absent].all():
                newcomers = len(present - self._slot_of.keys())
                raise RunError(
                    f"{self.num_envs - len(absent)} of the {self.num_envs} agents of {self.brain} asked for a "
                    f"decision, along with {newcomers} new ones. {_ADVICE}"
                )
            vacant = iter(sorted(absent))
            slots = [self._slot_of[agent] if agent in self._slot_of else next(vacant) for agent in ids]
            self._ids, self._slot_of, self._slots = ids, dict(zip(ids, slots)), np.array(slots)
        self._observations = tuple(map(self._in_slots, decisions.observations))
        self._masks = None if decisions.masks is None else self._in_slots(decisions.masks)

    def _in_slots(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._slots is None else rows[np.argsort(self._slots)]

    def _end_episodes(self, record: BrainRecord, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]) -> None:
        def end(slot: int, observations: tuple[np.ndarray, ...], row: int, is_truncated: bool) -> None:
            dones[slot] = True
            last = self.brain_spec.as_observation(tuple(values[row].copy() for values in observations))
            infos[slot].update({"terminal_observation": last, "TimeLimit.truncated": is_truncated})
            if is_truncated and self.brain_spec.branches:  # a world has no mask for a state in which nobody acts
                infos[slot][FINAL_MASK] = np.ones(sum(self.brain_spec.branches), bool)

        endings = record.endings
        for row, agent in enumerate(endings.ids.tolist()):
            if (slot := self._slot_of.get(agent)) is not None and not dones[slot]:
                rewards[slot] = total_rewards(endings)[row]
                end(slot, endings.observations, row, bool(endings.truncated[row]))
        for agent in record.lost:
            if (slot := self._slot_of.get(agent)) is not None and not dones[slot]:
                end(slot, self._observations, slot, True)

    def _as_actions(self, actions: Any) -> Actions:
        """In the order of the last decisions."""
        by_slot, slots = self.brain_spec.as_actions(actions, self.num_envs), self._slots
        continuous, discrete = (part if part is None or slots is None else part[slots] for part in by_slot[:2])
        return Actions(continuous, discrete)

    def action_masks(self) -> np.ndarray:
        """bool `[slot, option]`: true where allowed."""
        if self._masks is None:
            return np.ones((self.num_envs, sum(self.brain_spec.branches)), bool)
        return self._masks.copy()

    def set_parameters(self, parameters: Mapping[str, Sampler | float]) -> None:
        self._is_fresh = False
        self.world.set_parameters(parameters)

    def close(self) -> None:
        self.world.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The world's attribute, once for each slot."""
        is_ours = attr_name in ("render_mode", "brain_spec") or self._is_mask_method(attr_name)
        return [getattr(self if is_ours else self.world, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets the world's attribute."""
        self._check_all(indices)
        setattr(self.world, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls the world's method once, and lists the result for each slot."""
        if self._is_mask_method(method_name):
            return list(self.action_masks()[list(self._get_indices(indices))])
        self._check_all(indices)
        self._is_fresh = False
        return [getattr(self.world, method_name)(*method_args, **method_kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _is_mask_method(self, name: str) -> bool:
        return name == EXPECTED_METHOD_NAME and bool(self.brain_spec.branches)

    def _check_all(self, indices: VecEnvIndices) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError("The agents share one world, which cannot be changed for some of them alone.")
