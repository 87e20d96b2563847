"""Putting an experiment together, for any algorithm."""

import copy
import inspect
from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, TypeVar

from torch import nn

from canter.envs.normalize import VecNormalize
from canter.experiment.algorithms import algorithm_class
from canter.experiment.builders.agent import HIDDEN_SIZES, Agent
from canter.experiment.builders.collection import ExperimentCollection
from canter.experiment.builders.config import ExperimentConfig, SamplingConfig
from canter.experiment.builders.environments import EnvFactory
from canter.experiment.builders.experiment import Experiment
from canter.experiment.builders.factories import OptimizerFactory, OptimizerFactoryAdam
from canter.experiment.builders.hooks import TrainerCallbacks
from canter.experiment.builders.loggers import LoggerFactory, LoggerFactoryDefault
from canter.experiment.builders.params import Params
from canter.experiment.builders.parts import NotSupportedError, require_kind
from canter.experiment.builders.seeding import run_offsets
from canter.experiment.errors import RunError, shown, suggestion
from canter.experiment.values import as_count
from canter.nets.distributions import DistFn
from canter.training.base import BaseAlgorithm

Self = TypeVar("Self", bound="ExperimentBuilder")

_OWN_NETWORK = "For a network of your own, give a policy class, or a features_extractor_class in policy_kwargs."
_LEFT_OUT = {
    **{f"with_{part}_factory": _OWN_NETWORK for part in ("actor", "critic", "common_critic", "model")},
    **{f"with_critic{number}_factory": _OWN_NETWORK for number in (1, 2)},
    **{
        f"with_critic{number}_factory_{kind}": f"The critics are alike: use with_common_critic_factory_{kind}."
        for number in (1, 2)
        for kind in ("default", "use_actor")
    },
    "with_policy_wrapper_factory": "Subclass the algorithm, and pass that to with_algorithm.",
}


class ExperimentBuilder:
    """Each `with_` method returns the builder. Whatever is not set is the algorithm's own default.

    :param algorithm: a name such as "ppo" or "tqc", or a class. `with_algorithm` sets it too.
    """

    _algorithm: ClassVar[str | None] = None
    _params_class: ClassVar[type[Params] | None] = None

    def __init__(
        self,
        env_factory: EnvFactory,
        experiment_config: ExperimentConfig | None = None,
        sampling_config: SamplingConfig | None = None,
        *,
        algorithm: str | type[BaseAlgorithm] | None = None,
    ) -> None:
        self.env_factory = require_kind("env_factory", env_factory, EnvFactory)
        self.experiment_config = ExperimentConfig() if experiment_config is None else experiment_config
        self.sampling_config = SamplingConfig() if sampling_config is None else sampling_config
        self._agent = Agent(params=None if self._params_class is None else self._params_class())
        self._callbacks = TrainerCallbacks()
        self._logger_factory: LoggerFactory = LoggerFactoryDefault("csv")
        self._name: str | None = None
        self._tag = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        if chosen := algorithm or self._algorithm:
            self.with_algorithm(chosen)

    def __getattr__(self, name: str) -> Any:
        advice = f" {_LEFT_OUT[name]}" if name in _LEFT_OUT else ""
        raise AttributeError(f"{type(self).__name__} has no {name}.{advice}")

    def copy(self: Self) -> Self:
        """A builder that shares nothing with this one."""
        return copy.deepcopy(self)

    def with_name(self: Self, name: str) -> Self:
        """The name is that of the run's folder. By default it has the time in it, so that each script has a new one."""
        self._name = require_kind("name", name, str)
        return self

    # The algorithm

    def with_algorithm(self: Self, algorithm: str | type[BaseAlgorithm], **options: Any) -> Self:
        """`options` are those of `with_options`."""
        cls = algorithm_class(algorithm) if isinstance(algorithm, str) else algorithm
        base = BaseAlgorithm if self._algorithm is None else algorithm_class(self._algorithm)
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise TypeError(f"{type(self).__name__} needs a kind of {base.__name__}, which {shown(algorithm)} is not.")
        self._agent.algorithm = cls
        return self.with_options(**options)

    def with_options(self: Self, policy: Any = None, **options: Any) -> Self:
        """Arguments of the algorithm's constructor. By default the policy is the one that suits the observations."""
        self._agent.policy, self._agent.options = policy or self._agent.policy, self._agent.options | options
        return self

    def with_normalization(self: Self, **options: Any) -> Self:
        """Trains in a `VecNormalize` with these options. Tests use its statistics, and report the true rewards."""
        known = [name for name in inspect.signature(VecNormalize).parameters if name != "venv"]
        if unknown := [name for name in options if name not in known]:
            raise RunError(f"VecNormalize has no option {unknown[0]!r}. {suggestion(unknown[0], known)}")
        self._agent.normalize = options
        return self

    def with_dist_fn(self: Self, dist_fn: DistFn) -> Self:
        """Makes the action distribution from the actor's output: the logits or, for Box actions, `(loc, scale)`."""
        if not callable(dist_fn):
            raise TypeError(f"dist_fn must be a function of the actor's output, not {shown(dist_fn)}.")
        self._agent.dist_fn = dist_fn
        return self

    def _with_params(self: Self, params: Any) -> Self:
        if type(params) is not self._params_class:
            name = getattr(self._params_class, "__name__", None)
            raise TypeError(f"{type(self).__name__} takes {name}(...), not {shown(params)}.")
        self._agent.params = params
        return self

    # Networks

    def with_actor_factory_default(
        self: Self,
        hidden_sizes: Sequence[int],
        hidden_activation: type[nn.Module] | None = None,
        continuous_unbounded: bool | None = None,
        continuous_conditioned_sigma: bool | None = None,
    ) -> Self:
        """The actor's hidden layers. Actor and critic have one kind of activation, which either of them may name.

        The last two can only be what the algorithm has: an unbounded mean, and a deviation that depends on the
        observation in SAC and its relatives alone.
        """
        networks = self._agent.networks
        networks.actor_sizes, networks.actor_activation = _sizes(hidden_sizes), _activation(hidden_activation)
        networks.unbounded, networks.conditioned_sigma = continuous_unbounded, continuous_conditioned_sigma
        return self

    def with_model_factory_default(
        self: Self, hidden_sizes: Sequence[int], hidden_activation: type[nn.Module] | None = None
    ) -> Self:
        """The hidden layers of a Q-network."""
        return self.with_actor_factory_default(hidden_sizes, hidden_activation)

    def with_critic_factory_default(
        self: Self, hidden_sizes: Sequence[int] = HIDDEN_SIZES, hidden_activation: type[nn.Module] | None = None
    ) -> Self:
        """Each critic's hidden layers. With `with_critic_factory_use_actor`, they come after the shared ones."""
        networks = self._agent.networks
        networks.critic_sizes, networks.critic_activation = _sizes(hidden_sizes), _activation(hidden_activation)
        return self

    def with_critic_factory_use_actor(self: Self) -> Self:
        """The critics read the actor's last hidden layer, which sees observations only. Any action joins after it."""
        self._agent.networks.critic_uses_actor = True
        return self

    with_common_critic_factory_default = with_critic_factory_default
    with_common_critic_factory_use_actor = with_critic_factory_use_actor

    def with_optim_factory(self: Self, optim_factory: OptimizerFactory) -> Self:
        self._agent.optim_factory = require_kind("optim_factory", optim_factory, OptimizerFactory)
        return self

    def with_optim_factory_default(
        self: Self, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0
    ) -> Self:
        """Adam, with these settings."""
        return self.with_optim_factory(OptimizerFactoryAdam(betas, eps, weight_decay))

    # Logs and callbacks

    def with_logger_factory(self: Self, logger_factory: LoggerFactory) -> Self:
        self._logger_factory = require_kind("logger_factory", logger_factory, LoggerFactory)
        return self

    def with_epoch_train_callback(self: Self, callback: Any) -> Self:
        """An `EpochTrainCallback`, or a function of `(epoch, env_step, context)`. It runs before each collection."""
        self._callbacks.epoch_train_callback = _hook(callback, "callback")
        return self

    def with_epoch_test_callback(self: Self, callback: Any) -> Self:
        """An `EpochTestCallback`, or a function of `(epoch, env_step, context)`. It runs before each test."""
        self._callbacks.epoch_test_callback = _hook(callback, "callback")
        return self

    def with_epoch_stop_callback(self: Self, callback: Any) -> Self:
        """An `EpochStopCallback`, or a function of `(mean_rewards, context)` that is true when training is to end."""
        self._callbacks.epoch_stop_callback = _hook(callback, "should_stop")
        return self

    # Building

    def build(self) -> Experiment:
        """Later changes to the builder leave it alone. The factories and callbacks are the builder's own objects."""
        agent = copy.copy(self._agent)
        agent.networks, agent.params = copy.copy(agent.networks), copy.copy(agent.params)
        kind = type(self).__name__.removesuffix("Builder")
        experiment = Experiment(
            copy.copy(self.experiment_config),
            self.env_factory,
            agent,
            copy.copy(self.sampling_config),
            f"{kind}_{self._tag}" if self._name is None else self._name,
            self._logger_factory,
            copy.copy(self._callbacks),
        )
        experiment.check()
        return experiment

    def build_seeded_collection(self, num_experiments: int) -> ExperimentCollection:
        """The experiment on that many sets of seeds, of which the first is its own. Each has its seeds in its name."""
        first = self.build()
        seeds, experiments = first.seeds, []
        for offset in run_offsets(seeds, first.config.seed, as_count("num_experiments", num_experiments)):
            experiment = copy.deepcopy(first)
            factory = experiment.env_factory
            experiment.config.seed += offset
            experiment.sampling_config.train_seed = seeds.train.start + offset
            if (factory.train_seed, factory.test_seed) != (None, None):
                factory.train_seed, factory.test_seed = seeds.train.start + offset, seeds.test.start + offset
            experiment.name += f"_{experiment.get_seeding_info_as_str()}"
            experiments.append(experiment)
        return ExperimentCollection(experiments)


def _sizes(hidden_sizes: Any) -> list[int]:
    if not isinstance(hidden_sizes, list | tuple):
        raise TypeError(f"hidden_sizes must be a list of widths, such as [64, 64], not {shown(hidden_sizes)}.")
    return [as_count("each of hidden_sizes", size) for size in hidden_sizes]


def _activation(activation: Any) -> Any:
    if isinstance(activation, list | tuple):
        raise NotSupportedError.of("hidden_activation", activation, "Give one class for all layers.")
    if not (activation is None or (callable(activation) and not isinstance(activation, nn.Module))):
        raise TypeError(f"hidden_activation must be a class, such as torch.nn.ReLU, not {shown(activation)}.")
    return activation


def _hook(hook: Any, method: str) -> Any:
    if isinstance(hook, type) or not callable(getattr(hook, method, hook)):
        raise TypeError(f"The callback must be a function, or an object with a method `{method}`, not {shown(hook)}.")
    return hook
