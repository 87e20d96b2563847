"""ARS's side of the collection loop: play whole episodes with each candidate's weights, and keep only their returns."""

import itertools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor

from canter import replay
from canter.data.checks import Watch
from canter.data.collector import Variables, collect
from canter.envs.sealed import runs_no_user_code
from canter.envs.vec_monitor import is_monitored
from canter.ops.natural_gradient import split_like
from canter.training.evaluation import Tally
from canter.training.sealing import is_stock_method


class Episodes(NamedTuple):
    returns: list[float]
    lengths: list[int]


class Trials:
    """Tries weights in the policy itself, so that one program serves them all, and then puts its own back.

    :param counters: where `num_timesteps` is counted.
    :param observer: sees each step, and returns whether to go on.
    :param observer_is_blind: it neither uses the policy nor runs the user's code. Any other observer finds the policy
        with its own weights.
    :param check_finite: stop at an observation or a reward that is not finite, or has the wrong shape.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        n_episodes: int,
        counters: Variables,
        observer: Callable[[Variables], bool] | None = None,
        observer_is_blind: bool = True,
        *,
        check_finite: bool = True,
    ) -> None:
        self.watch = Watch(env, counters, lambda: check_finite)
        self.policy, self.env, self.n_episodes, self.counters = policy, env, n_episodes, counters
        self.observer, self.observer_is_blind = observer, observer_is_blind
        self.n_envs, self.device, self.monitored = env.num_envs, policy.device, is_monitored(env)
        self.parameters = list(policy.parameters())
        self.own = _memory([parameter.clone() for parameter in self.parameters])
        self.live, self.addresses = _memory(self.parameters), [*map(Tensor.data_ptr, self.parameters)]
        self.act = None
        if all(map(is_stock_method, (policy.predict, policy.obs_to_tensor))):
            self.act = replay.Shortcut(policy._runtime.step("act", MethodType(_act, policy)))

    def run(self, candidates: Iterable[Tensor]) -> list[Episodes]:
        """The episodes of each vector of weights, as far as the observer allowed."""
        policy, played = self.policy, []
        policy.set_training_mode(False)
        is_plain = self.act is not None and all(map(is_stock_method, (policy.to_env_actions, policy.unscale_action)))
        observer = self.observer if self.observer_is_blind else self._observe
        try:
            for weights in candidates:
                self.candidate = _memory(split_like(weights.to(self.device), self.parameters))
                _overwrite(self.live, self.candidate)
                self.tally = Tally(self.n_envs, self.n_episodes, self.monitored)
                self.obs, self.waiting = self.watch.reset(), self.tally.waiting()
                if is_plain and self.observer_is_blind and not replay.is_sealed() and runs_no_user_code(self.env):
                    replay.seal()
                if not collect(self.env, self, itertools.takewhile(self._is_unfinished, itertools.count()), observer):
                    break
                played.append(Episodes(self.tally.episode_rewards, self.tally.episode_lengths))
        finally:
            replay.unseal()
            _overwrite(self.live, self.own)
        return played

    def _is_unfinished(self, _: int) -> bool:
        return bool(self.waiting)

    def decide(self, index: int) -> tuple[Any, Variables]:
        if self.act is not None:
            actions = self.policy.to_env_actions(self.act(self.obs, self.device))
        else:
            actions = self.policy.predict(self.obs, deterministic=True)[0]
        return actions, {"actions": actions}

    def count(self) -> None:
        self.counters["num_timesteps"] += self.n_envs

    def _observe(self, step: Variables) -> bool:
        """A callback that evaluates or saves the model means the policy, and not this candidate."""
        assert self.observer is not None
        _overwrite(self.live, self.own)
        try:
            return self.observer(step)
        finally:
            if (addresses := [*map(Tensor.data_ptr, self.parameters)]) != self.addresses:  # it has assigned `.data`
                self.live, self.addresses = _memory(self.parameters), addresses
            _overwrite(self.own, self.live)
            _overwrite(self.live, self.candidate)

    def store(self, step: Variables) -> None:
        tally, rewards, dones, self.obs = self.tally, step["rewards"], step["dones"], step["new_obs"]
        for i in self.waiting:
            tally.add_step(i, rewards[i])
            if dones[i]:
                tally.end_episode(i, step["infos"][i])
                self.waiting = tally.waiting()


def _act(policy: Any, obs: Any) -> Tensor:
    return policy._predict(obs, deterministic=True)


def _memory(tensors: list[Tensor]) -> list[Any]:
    """Arrays on the same memory where there can be: PyTorch's copies would take longer than the step."""
    return [tensor.detach().numpy() if tensor.is_cpu else tensor.detach() for tensor in tensors]


def _overwrite(targets: list[Any], sources: list[Any]) -> None:
    for target, source in zip(targets, sources):
        target[...] = source
