"""A PettingZoo environment, parallel or turn-based, as a world. It goes by behaviour, and never imports PettingZoo."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from canter.academy.adapters.base import Adapter, Seat, checked_reward
from canter.academy.subclassing import whole_number
from canter.envs.translation import SMALLEST_IMAGE, Translator
from canter.experiment.errors import RunError, shown, suggestion

_MOST_IDLE_TURNS = 10_000


class PettingZooWorld(Adapter):
    """The environment is reset when its last agent is gone. A mask is "action_mask" in an observation or an info.

    :param env: parallel or turn-based (AEC), or a function that makes one.
    :param brains: the name of each agent's brain: one for all, a dict by agent, or a function of the agent.
        By default "archer_0" and "archer_1" share "archer", if their spaces let them.
    :param teams: the number of each agent's team, in the same forms. By default each player of a turn-based game is
        a team, and otherwise those whose names differ only in a number are one.
    :param groups: the number of each agent's group, in the same forms, or 0 for none. MA-POCA has the agents of a group
        learn from each other's rewards. By default each team is a group, unless each player is a team.
    :param is_contest: make each player a team if by their names they would all be one. `self_play` sets this.
    :param smallest_image: the height and width below which an array is flattened, and is not a camera.
    """

    def __init__(
        self,
        env: Any,
        *,
        brains: str | Mapping[Any, str] | Callable[[Any], str] | None = None,
        teams: int | Mapping[Any, int] | Callable[[Any], int] | None = None,
        groups: int | Mapping[Any, int] | Callable[[Any], int] | None = None,
        is_contest: bool = False,
        smallest_image: int = SMALLEST_IMAGE,
    ) -> None:
        env = env() if callable(env) else env
        if not all(callable(getattr(env, name, None)) for name in ("reset", "step", "observation_space")):
            raise RunError(f"PettingZooWorld takes a PettingZoo environment, and not {shown(env)}.")
        super().__init__([env])
        self.env = env
        self.is_turn_based = callable(getattr(type(env), "agent_iter", None))
        self._has_rivals = self.is_turn_based and not getattr(env, "metadata", {}).get("is_parallelizable")
        self._brains, self._teams, self._smallest_image = brains, teams, smallest_image
        self._groups = groups
        self._seats: dict[Any, Seat] = {}
        self._sides: dict[Any, int] = {}
        self._next_id = 0
        self._last_seen: dict[Any, Any] = {}
        """The last observation of each agent that has decided in this episode, and so is owed an ending."""
        self._owed: dict[Any, float] = {}
        """Rewards of a parallel environment for agents that were not asked."""
        self._departed: dict[Any, Any] = {}
        """The last observation of each that has left this episode."""
        possible = list(getattr(env, "possible_agents", ()))
        for option, given in ("brains", brains), ("teams", teams), ("groups", groups):
            for agent in given if isinstance(given, Mapping) and possible else ():
                if agent not in possible:
                    advice = suggestion(str(agent), map(str, possible))
                    raise RunError(f"{option} names {shown(agent)}, which is no agent of the environment. {advice}")
        self._has_rivals = self._has_rivals or (is_contest and len(set(map(_kind_of, possible))) < 2)
        for agent in possible:
            self._seat(agent)
        self._is_listed = bool(possible)

    def id_of(self, agent: Any) -> int:
        """The id in the records of the agent with this name."""
        return self._seats[agent].id

    def _seat(self, agent: Any) -> Seat:
        if (seat := self._seats.get(agent)) is not None:
            return seat
        translator = Translator(self.env.observation_space(agent), self.env.action_space(agent), self._smallest_image)
        kind = _kind_of(agent)
        brain = _chosen(self._brains, agent)
        if brain is None:
            names = (f"{kind}_{count}" if count > 1 else kind for count in range(1, len(self._specs) + 2))
            brain = next(name for name in names if self._specs.get(name, translator.spec) == translator.spec)
        elif not isinstance(brain, str) or not brain:
            raise RunError(f"brains must give a name for {shown(agent)}, and not {shown(brain)}.")
        if brain not in self._specs:
            self._add_brain(brain, translator)
        elif self._specs[brain] != translator.spec:
            raise RunError(f"{agent} cannot share the brain {brain}, whose other agents have different spaces.")
        team = _chosen(self._teams, agent)
        if team is None:
            team = self._sides.setdefault(agent if self._has_rivals else kind, len(self._sides))
        team = whole_number(team, f"The team of {agent}")
        if self._groups is None:
            group = 0 if self._has_rivals and self._teams is None else team + 1
        else:
            group = _chosen(self._groups, agent)
            group = 0 if group is None else whole_number(group, f"The group of {agent}")
        seat = Seat(agent, self._next_id, brain, team, translator, str(agent), group)
        self._seats[agent] = seat
        self._next_id += 1
        return seat

    def _start(self, seed: int | None) -> None:
        self._begin(seed)
        if self.is_turn_based:
            self._find_turn()

    def _begin(self, seed: int | None) -> None:
        self._last_seen, self._owed, self._departed = {}, {}, {}
        result = self._reset_env(self.env, seed)
        if not self.env.agents:
            raise RunError("The PettingZoo environment has no agents after its reset.")
        if not self._is_listed:  # it makes agents up, and a name may now stand for other spaces
            self._seats = {}
        if not self.is_turn_based:
            if not isinstance(result, tuple) or len(result) != 2:
                raise RunError(
                    f"A parallel environment's reset must return (observations, infos), not {shown(result)}."
                )
            self._ask_all(self.env.agents, *result)

    def _advance(self, actions: list[tuple[Seat, Any]]) -> None:
        if self.is_turn_based:
            self.env.step(actions[0][1])
            self._find_turn()
        else:
            self._step_all({seat.key: action for seat, action in actions})

    def _ask_all(self, agents: list[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        for agent in agents:
            if agent not in observations:
                raise RunError(f"{agent} is in the environment's agents, but has no observation.")
            self._ask(self._seat(agent), observations[agent], self._owed.pop(agent, 0.0), (infos or {}).get(agent))
            self._last_seen[agent] = observations[agent]

    def _step_all(self, actions: dict[Any, Any]) -> None:
        result = self.env.step(actions)
        if len(result) != 5:
            raise RunError("A parallel step must return (observations, rewards, terminations, truncations, infos).")
        observations, rewards, terminations, truncations, infos = result
        for agent, reward in rewards.items():
            self._owed[agent] = self._owed.get(agent, 0.0) + checked_reward(reward, agent)
        living = [agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))]
        alive = set(living)
        for agent in [agent for agent in {**self._last_seen, **self._owed} if agent not in alive]:
            observation = observations.get(agent, self._last_seen.get(agent, self._departed.get(agent)))
            # One that is not playing may still be rewarded, and may yet play: that waits for it, or for the end.
            if agent in self._last_seen or (not living and self._owed[agent] and observation is not None):
                terminated = terminations.get(agent) or not truncations.get(agent)
                self._end(self._seat(agent), observation, self._owed.pop(agent, 0.0), terminated)
                self._departed[agent] = observation
                self._last_seen.pop(agent, None)
        if living:
            self._ask_all(living, observations, infos)
        else:
            self._begin(None)

    def _find_turn(self) -> None:
        """Retires the agents whose episodes are over, until it is the turn of one whose is not."""
        env = self.env
        for _ in range(_MOST_IDLE_TURNS):
            present = env.agents
            for agent in [agent for agent in self._last_seen if agent not in present]:
                self._retire_vanished(agent)
            if not present:
                self._begin(None)
                continue
            agent = env.agent_selection
            seat = self._seat(agent)
            observation, reward, terminated, truncated, info = env.last()  # the reward is all since its last turn
            if not (terminated or truncated):
                self._ask(seat, observation, reward, info)
                self._last_seen[agent] = observation
                return
            if agent in self._last_seen or reward:
                self._end(seat, self._last_seen.get(agent) if observation is None else observation, reward, terminated)
                self._last_seen.pop(agent, None)
            env.step(None)
        raise RunError(
            f"No agent had a move in {_MOST_IDLE_TURNS:,} turns. When an agent's episode is over, the environment's "
            "step must remove it, by calling self._was_dead_step(action)."
        )

    def _retire_vanished(self, agent: Any) -> None:
        """Some environments empty `agents` at the end of a game, and give nobody the last turn that is due."""
        env, seat = self.env.unwrapped, self._seats[agent]
        observation = self._last_seen.pop(agent)
        if agent not in env._cumulative_rewards:
            self._lost.setdefault(seat.brain, []).append(seat.id)
            return
        terminated = env.terminations.get(agent) or not env.truncations.get(agent)
        try:
            observation = self.env.observe(agent)
        except (LookupError, ValueError, AssertionError):
            terminated = True  # there is no state to go on from
        self._end(seat, observation, env._cumulative_rewards[agent], terminated)


def _kind_of(agent: Any) -> str:
    return re.sub(r"[\W_]*\d+$", "", str(agent[0] if isinstance(agent, tuple) else agent)) or "agent"


def _chosen(given: Any, agent: Any) -> Any:
    return given.get(agent) if isinstance(given, Mapping) else given(agent) if callable(given) else given
