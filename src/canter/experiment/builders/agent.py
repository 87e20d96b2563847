"""An experiment's algorithm with its networks, and the model that is made from them."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymnasium import spaces
from torch import nn
from torch.optim import Adam

from canter.envs.base import VecEnv
from canter.envs.spaces import get_action_dim
from canter.experiment.builders.config import ExperimentConfig, SamplingConfig
from canter.experiment.builders.description import fingerprint
from canter.experiment.builders.factories import OptimizerFactory
from canter.experiment.builders.params import Params, Translation, TRPOParams
from canter.experiment.builders.parts import NotSupportedError, Part, require_defaults
from canter.experiment.errors import RunError, suggestion
from canter.experiment.resolving import policy_for
from canter.nets.actor_and_critic import ActorAndCritic
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.extractors import LayeredExtractor
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.resume.settings import as_text

HIDDEN_SIZES = (64, 64)
_SET_ELSEWHERE = {
    "env": "the EnvFactory",
    "seed": "ExperimentConfig.seed",
    "device": "ExperimentConfig.device",
    "tensorboard_log": "the logger factory",
    "batch_size": "SamplingConfig.batch_size",
    "n_epochs": "SamplingConfig.repeat_per_collect",
    "train_freq": "SamplingConfig.step_per_collect",
    "gradient_steps": "SamplingConfig.update_per_step",
    "buffer_size": "SamplingConfig.buffer_size",
    "optimize_memory_usage": "SamplingConfig.replay_buffer_ignore_obs_next",
}


@dataclass
class Networks(Part):
    """What the builder was told. None leaves a choice open."""

    actor_sizes: list[int] | None = None
    critic_sizes: list[int] | None = None
    actor_activation: type[nn.Module] | None = None
    critic_activation: type[nn.Module] | None = None
    critic_uses_actor: bool = False
    unbounded: bool | None = None
    conditioned_sigma: bool | None = None

    def activation(self) -> type[nn.Module] | None:
        if self.actor_activation and self.critic_activation not in (None, self.actor_activation):
            advice = f"Actor and critic have one kind of activation, and the actor's is {self.actor_activation}."
            raise NotSupportedError.of("the critic's hidden_activation", self.critic_activation, advice)
        return self.actor_activation or self.critic_activation

    def policy_kwargs(self, policy: type, space: spaces.Space, given: dict[str, Any]) -> dict[str, Any]:
        """`given`, with these choices added in the terms of that kind of policy."""
        critic = "vf" if issubclass(policy, ActorCriticPolicy) else "qf" if issubclass(policy, ActorAndCritic) else None
        if critic is None and (self.critic_sizes is not None or self.critic_uses_actor):
            raise RunError(f"{policy.__name__} has no critic. Give its network's sizes as the actor's.")
        self._check_gaussian(space, has_conditioned_sigma=critic == "qf")
        made: dict[str, Any] = {} if self.activation() is None else {"activation_fn": self.activation()}
        actor, other = (list(HIDDEN_SIZES) if one is None else one for one in (self.actor_sizes, self.critic_sizes))
        if self.critic_uses_actor:
            # An action joins after the shared layers, and a value that was linear in it would teach the actor nothing.
            own = other if self.critic_sizes is not None or (critic == "qf" and isinstance(space, spaces.Box)) else []
            made |= {"net_arch": {"pi": [], critic: own}, "share_features_extractor": True}
            return _with_shared_layers(merged(made, given, "policy_kwargs"), policy, actor)
        if self.actor_sizes is not None or self.critic_sizes is not None:
            made["net_arch"] = actor if critic is None else {"pi": actor, critic: other}
        return merged(made, given, "policy_kwargs")

    def _check_gaussian(self, space: spaces.Space, has_conditioned_sigma: bool) -> None:
        if not isinstance(space, spaces.Box):
            return
        if self.unbounded is False:
            advice = "The mean is not bounded. With PPO, A2C or TRPO, a dist_fn can put it through tanh."
            raise NotSupportedError.of("continuous_unbounded", False, advice)
        if self.conditioned_sigma not in (None, has_conditioned_sigma):
            advice = "The deviation depends on the observation in SAC and its relatives, and in no other algorithm."
            raise NotSupportedError.of("continuous_conditioned_sigma", self.conditioned_sigma, advice)


def _with_shared_layers(kwargs: dict[str, Any], policy: type, sizes: list[int]) -> dict[str, Any]:
    """The actor's hidden layers become the end of the features extractor, which the critic reads too."""
    known = inspect.signature(policy).parameters
    names = ("activation_fn", "layer_norm", "features_extractor_class", "features_extractor_kwargs")
    inner = {name: known[name].default for name in names if name in known}
    inner |= {name: kwargs[name] for name in names if name in kwargs} | {"net_arch": sizes}
    return kwargs | {"features_extractor_class": LayeredExtractor, "features_extractor_kwargs": inner}


def merged(ours: Mapping[str, Any], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Neither may overrule the other."""
    for name in ours.keys() & given.keys():
        if fingerprint(ours[name]) != fingerprint(given[name]):
            values = f"as {as_text(ours[name])} by the builder, and as {as_text(given[name])} in {where}"
            raise RunError(f"{name} is set twice: {values}. Keep one of them.")
    return {**ours, **given}


@dataclass
class Agent(Part):
    """`params` has Tianshou's names and defaults, and `options` are arguments of the algorithm's constructor."""

    algorithm: Any = None
    policy: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    params: Params | None = None
    networks: Networks = field(default_factory=Networks)
    optim_factory: OptimizerFactory | None = None
    dist_fn: Any = None
    normalize: dict[str, Any] | None = None

    @property
    def is_off_policy(self) -> bool:
        return issubclass(self.algorithm, OffPolicyAlgorithm)

    def check(self, sampling: SamplingConfig) -> None:
        """All that can be checked without an environment."""
        if self.algorithm is None:
            raise RunError('The experiment has no algorithm. Name one, as in with_algorithm("ppo").')
        known = inspect.signature(self.algorithm).parameters
        elsewhere = _SET_ELSEWHERE | ({} if self.is_off_policy else {"n_steps": "SamplingConfig.step_per_collect"})
        for name in self.options:
            if name in elsewhere:
                raise RunError(f"In an experiment, {name} is set by {elsewhere[name]}.")
            if name not in known and not any(one.kind is one.VAR_KEYWORD for one in known.values()):
                choices = [one for one in known if one not in elsewhere and one[0] != "_"]
                raise RunError(f"{self.algorithm.__name__} has no option {name!r}. {suggestion(name, choices)}")
        if self.params is not None:
            self.params.check()
        if not self.is_off_policy:
            require_defaults(sampling, start_timesteps=f"{self.algorithm.__name__} has no replay buffer to fill.")
        self.networks.activation()

    def create_model(self, envs: VecEnv, config: ExperimentConfig, sampling: SamplingConfig) -> Any:
        """The model seeds its environments with `config.seed`, for their next reset: the caller seeds them again."""
        policy = self.policy or policy_for(envs.observation_space, self.algorithm)
        if isinstance(policy, str) and policy not in (aliases := self.algorithm.policy_aliases):
            raise RunError(f"{self.algorithm.__name__} has no policy {policy!r}. {suggestion(policy, aliases)}")
        space, given = envs.action_space, dict(self.options)
        if "action_noise" in given:  # it has state
            given["action_noise"] = copy.deepcopy(given["action_noise"])
        policy_class = self.algorithm.policy_aliases[policy] if isinstance(policy, str) else policy
        policy_kwargs = self._policy_kwargs(policy_class, space, given.pop("policy_kwargs", None) or {})

        made, usual = self._translations(space, sampling)
        options = _overlaid(made.options, usual.options, given)
        for option, argument in (("log_std_init", "log_std_init"), ("action_bounds", "scale_actions")):
            if given.get(option) is not None and made.policy_kwargs.get(argument) == usual.policy_kwargs.get(argument):
                made.policy_kwargs.pop(argument, None)  # a default, which would overrule PPO's own option
        policy_kwargs = _overlaid(made.policy_kwargs, usual.policy_kwargs, policy_kwargs)
        if self.params is not None:
            policy_kwargs = self._with_tianshous_defaults(policy_kwargs)
        if isinstance(self.params, TRPOParams) and "dist_fn" not in policy_kwargs and "target_kl" not in given:
            # max_kl limits a sum over an action's entries, and TRPO averages over those of its own distributions.
            options["target_kl"] /= get_action_dim(space) if isinstance(space, spaces.Box | spaces.MultiBinary) else 1
        if self.is_off_policy:
            options = {"learning_starts": 0} | options | {"buffer_size": sampling.buffer_size}
            options |= {"optimize_memory_usage": True} if sampling.replay_buffer_ignore_obs_next else {}

        model = self.algorithm(
            policy, envs, policy_kwargs=policy_kwargs, seed=config.seed, device=config.device, **options
        )
        if "target_update_interval" in given and made.attributes.pop("target_update_freq", 1) != 1:
            raise RunError("target_update_freq and target_update_interval each say when the target follows. Keep one.")
        for name, value in made.attributes.items():
            setattr(model, name, value)
        if not made.deterministic_eval:
            model.policy.deterministic_eval = False
        return model

    def load_model(self, file: Path, like: Any) -> Any:
        """The saved model, on the environments of `like`, which supplies whatever a file holds only as code."""
        names = ["policy_class", "policy_kwargs", *(name for name in self.options if name in vars(like))]
        supplied = {name: getattr(like, name) for name in names}
        model = self.algorithm.load(file, like.env, like.device, supplied, backend=like.backend)
        model.policy.deterministic_eval = getattr(like.policy, "deterministic_eval", True)
        return model

    def _translations(self, space: spaces.Space, sampling: SamplingConfig) -> tuple[Translation, Translation]:
        """That of the parameters, and that of their defaults."""
        if self.params is None:
            return Translation(), Translation()
        return self.params.translate(space, sampling), type(self.params)().translate(space, sampling)

    def _policy_kwargs(self, policy: type, space: spaces.Space, given: Mapping[str, Any]) -> dict[str, Any]:
        ours = {} if self.optim_factory is None else self.optim_factory.policy_kwargs()
        if self.dist_fn is not None:
            if "dist_fn" not in inspect.signature(policy).parameters:
                raise RunError(f"{policy.__name__} takes no dist_fn. The policies of PPO, A2C and TRPO do.")
            ours["dist_fn"] = self.dist_fn
        return self.networks.policy_kwargs(policy, space, merged(ours, given, "policy_kwargs"))

    def _with_tianshous_defaults(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Two layers of 64 with ReLU, and PyTorch's own Adam."""
        defaults = {"net_arch": list(HIDDEN_SIZES), "activation_fn": nn.ReLU, "optimizer_kwargs": {}}
        if kwargs.get("features_extractor_class") is LayeredExtractor and "activation_fn" not in kwargs:
            kwargs["features_extractor_kwargs"] = kwargs["features_extractor_kwargs"] | {"activation_fn": nn.ReLU}
        takes_adam = self.options.keys().isdisjoint(("use_rms_prop", "rms_prop_eps"))
        return defaults | ({"optimizer_class": Adam} if takes_adam else {}) | kwargs


def _overlaid(translated: Mapping[str, Any], usual: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """An option replaces a parameter's default, but not a value that was chosen for it."""
    chosen = {name: value for name, value in translated.items() if as_text(value) != as_text(usual.get(name))}
    return {**translated, **merged(chosen, given, "the options")}
