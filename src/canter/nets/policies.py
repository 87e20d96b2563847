"""What every policy has, whatever the algorithm: spaces, preprocessing, files and `predict`."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.envs.batching import is_vectorized_observation
from canter.envs.masks import checked_masks
from canter.envs.spaces import maybe_transpose
from canter.legacy import Guided
from canter.nets.actions import centre_and_radius, clip_to_box, fit_to_space
from canter.nets.device import get_device
from canter.nets.distributions import Distribution, StateDependentNoiseDistribution
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.module_tree import TrainingSwitch, first_device
from canter.nets.observations import as_batch, refuse_reset_result
from canter.nets.padding import is_padded_size, rows_are_independent, run_padded
from canter.nets.preprocessing import encoding_of, preprocess_obs
from canter.nets.probability import describe, log_likelihood
from canter.ops.schedules import ConstantSchedule, Schedule
from canter.replay.tree import leaves_of, map_leaves
from canter.store.archive import load_archive, save_archive
from canter.store.paths import PathOrFile

Model = TypeVar("Model", bound="BaseModel")

_CPU = torch.device("cpu")
_AS_ARRAY = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_EXPECTED_BASES = {
    "features_extractor_class": nn.Module,
    "activation_fn": nn.Module,
    "optimizer_class": torch.optim.Optimizer,
}


def is_stock_extractor(cls: object, ours: type) -> bool:
    """Whether `cls` is our extractor or Stable-Baselines3's of that name, which third-party code builds on."""
    name = getattr(cls, "__module__", None), getattr(cls, "__name__", None)
    return cls is ours or name == ("stable_baselines3.common.torch_layers", ours.__name__)


def default_extractor(extractor: type[BaseFeaturesExtractor]) -> Callable[[type[Model]], type[Model]]:
    """Gives a policy class its base's constructor, with another default for `features_extractor_class`."""

    def decorate(cls: Any) -> Any:
        signature, name = inspect.signature(cls.__init__), "features_extractor_class"
        position = list(signature.parameters).index(name) - 1

        @functools.wraps(cls.__init__)
        def construct(self: BaseModel, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs if len(args) > position else {name: extractor} | kwargs)

        parameters = [p.replace(default=extractor) if p.name == name else p for p in signature.parameters.values()]
        vars(construct)["__signature__"] = signature.replace(parameters=parameters)
        cls.__init__ = construct
        return cls

    return decorate


def masking(masks: Any) -> dict[str, Any]:
    """The keyword that passes masks on, if there are any: an override that was written without it still works."""
    return {} if masks is None else {"action_masks": masks}


def first_rate(optimizer: torch.optim.Optimizer | None) -> Schedule:
    """A schedule from which a policy would make this optimizer again."""
    return ConstantSchedule(float(getattr(optimizer, "defaults", {}).get("lr", 0.0)))


class BaseModel(nn.Module, Guided):
    """A network that reads observations: a policy, or a part of one such as a critic.

    :param features_extractor_class: what `make_features_extractor` builds, from the observation space and
        `features_extractor_kwargs`.
    :param features_extractor: one that exists already, to share with another network.
    :param normalize_images: divide uint8 images by 255.
    :param optimizer_class: what a subclass builds its optimizer from, with `optimizer_kwargs`.
    """

    optimizer: torch.optim.Optimizer
    _kept_arguments: ClassVar[tuple[str, ...]] = ()
    """The constructor's further arguments, which are attributes of the same names."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        features_extractor: BaseFeaturesExtractor | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.action_space = action_space
        self.features_extractor = features_extractor
        self.features_extractor_class = features_extractor_class
        self.features_extractor_kwargs = dict(features_extractor_kwargs or {})
        self.normalize_images = normalize_images
        self.optimizer_class = optimizer_class
        self.optimizer_kwargs = dict(optimizer_kwargs or {})
        self._encoded_space, self._encoding = observation_space, encoding_of(observation_space)
        self._runtime = replay.Runtime()
        self._training_switch = TrainingSwitch()

        bases = getattr(features_extractor_class, "__mro__", ())
        reads_images = any(is_stock_extractor(base, ours) for base in bases for ours in (NatureCNN, CombinedExtractor))
        if reads_images and not normalize_images:
            self.features_extractor_kwargs["normalized_image"] = True

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """A new extractor with new weights."""
        return self.features_extractor_class(self.observation_space, **self.features_extractor_kwargs)

    def _update_features_extractor(
        self, net_kwargs: dict[str, Any], features_extractor: BaseFeaturesExtractor | None = None
    ) -> dict[str, Any]:
        """A copy of a sub-network's arguments, with the given extractor (or a new one) and its width added."""
        extractor = self.make_features_extractor() if features_extractor is None else features_extractor
        return {**net_kwargs, "features_extractor": extractor, "features_dim": extractor.features_dim}

    def _make_part(self, cls: Callable[..., Model], arguments: dict[str, Any], extractor: Any = None) -> Model:
        """A sub-network on the given extractor, or a new one. It remembers how that was made, to be saved alone."""
        part = cls(**self._update_features_extractor(arguments, extractor))
        part.features_extractor_class = self.features_extractor_class
        part.features_extractor_kwargs = self.features_extractor_kwargs
        return part.to(self.device)

    def _make_optimizer(self, parameters: Iterable[Tensor], lr_schedule: Schedule) -> torch.optim.Optimizer:
        if "lr" in self.optimizer_kwargs:
            raise TypeError("optimizer_kwargs cannot hold 'lr': the schedule sets it. Pass learning_rate to the model.")
        options: dict[str, Any] = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        return self.optimizer_class(parameters, **options)

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor) -> Tensor:
        """Preprocess a batch of observations and pass it through the extractor."""
        if self.observation_space is not self._encoded_space:
            return features_extractor(preprocess_obs(obs, self.observation_space, self.normalize_images))
        return features_extractor(self._encoding.apply(obs, self.normalize_images))

    @property
    def device(self) -> torch.device:
        """Where the first parameter is; the CPU if there is none."""
        return first_device(self) or _CPU

    def _apply(self: Model, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Model:
        for value in vars(self).values():
            if isinstance(value, StateDependentNoiseDistribution):
                value.convert_weights(fn)
        return super()._apply(fn, recurse)

    def set_training_mode(self, mode: bool) -> None:
        """`self.train(mode)`, for dropout and batch normalisation, at a small part of the cost."""
        if mode is True or mode is False:
            self._training_switch.set(self, mode)
        else:
            self.train(mode)

    def is_vectorized_observation(self, observation: Any) -> bool:
        """Whether this is a batch of observations and not a single one. Images may have their channels last."""
        return is_vectorized_observation(maybe_transpose(observation, self.observation_space), self.observation_space)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """One observation or several as new tensors with a batch axis, and whether they came with that axis."""
        batch, _, vectorized = as_batch(observation, self.observation_space)
        device = self.device
        return map_leaves(lambda leaf: torch.tensor(leaf, device=device), batch), vectorized

    def parameters_to_vector(self) -> np.ndarray:
        """A copy of all the parameters, end to end."""
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters()]).cpu().numpy()

    def load_from_vector(self, vector: np.ndarray) -> None:
        """Copy in a vector that is laid out as `parameters_to_vector` lays it out."""
        parameters = list(self.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        values = torch.as_tensor(np.array(vector) if isinstance(vector, np.ndarray) else vector)
        if values.shape != (sum(sizes),):
            raise ValueError(f"Expected a vector of {sum(sizes)} numbers, not one of shape {tuple(values.shape)}.")
        with torch.no_grad():
            for parameter, part in zip(parameters, values.split(sizes)):
                parameter.copy_(part.reshape(parameter.shape))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        """The arguments with which `load` builds this network again. A subclass adds its own."""
        names = ("observation_space", "action_space", "normalize_images", *self._kept_arguments)
        return {name: getattr(self, name) for name in names}

    def save(self, path: PathOrFile) -> None:
        """Write the constructor's arguments and the weights to a binary file, or atomically to exactly this path."""
        arguments = self._get_constructor_parameters()
        values = {"arguments": arguments, "state_dict": self.state_dict()}
        if type(arguments.get("features_extractor")) is self.features_extractor_class:  # as data, and not as a pickle
            arguments["features_extractor"] = None
            values["extractor"] = {name: getattr(self, f"features_extractor_{name}") for name in ("class", "kwargs")}
        save_archive(path, "policy", values)

    @classmethod
    def load(
        cls: type[Model],
        path: PathOrFile,
        device: torch.device | str = "auto",
        *,
        custom_objects: Mapping[str, Any] | None = None,
        trust: bool = False,
    ) -> Model:
        """Build a network of this class from what `save` wrote.

        :param custom_objects: constructor arguments to use in place of the file's, by name.
        :param trust: let the file run code, which is needed only if it holds pickles.
        """
        saved = load_archive(path, "policy", trust=trust, custom_objects=custom_objects, expected=_EXPECTED_BASES)
        arguments = saved["arguments"]
        if (made := saved.get("extractor")) and arguments["features_extractor"] is None:
            arguments["features_extractor"] = made["class"](arguments["observation_space"], **made["kwargs"])
        model = cls(**arguments)
        if made:
            model.features_extractor_class, model.features_extractor_kwargs = made["class"], made["kwargs"]
        model.load_state_dict(saved["state_dict"])
        return model.to(get_device(device))


class BasePolicy(BaseModel, ABC):
    """A network that chooses actions. A subclass writes `_predict`; the other arguments are `BaseModel`'s.

    :param squash_output: the network's Box actions lie in [-1, 1], to be stretched to the space's bounds.
    """

    features_extractor: BaseFeaturesExtractor
    is_recurrent: ClassVar[bool] = False

    def __init__(self, *args: Any, squash_output: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._squash_output = squash_output

    @property
    def squash_output(self) -> bool:
        return self._squash_output

    @staticmethod
    def _dummy_schedule(progress_remaining: float) -> float:
        """A learning rate for a policy that will not be trained."""
        return 0.0

    @staticmethod
    def init_weights(module: nn.Module, gain: float = 1) -> None:
        """Give a linear or 2-D convolutional layer orthogonal weights and no bias, unless it is frozen."""
        if isinstance(module, nn.Linear | nn.Conv2d) and module.weight.requires_grad:
            nn.init.orthogonal_(module.weight, gain)  # type: ignore[arg-type]
            if module.bias is not None and module.bias.requires_grad:
                nn.init.zeros_(module.bias)

    @abstractmethod
    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        """The actions for a batch of observation tensors, before clipping or stretching."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for an observation, or a batch of actions for a batch. Safe to call from several threads.

        :param state: a recurrent policy's memory, as the last call returned it. Other policies hand it back.
        :param episode_start: for a recurrent policy, the rows whose memory to clear.
        :param deterministic: take the likeliest action and not a sample.
        :param action_masks: which actions are allowed, for a policy that can honour that.
        :return: actions that the action space contains, and the state.
        """
        self.set_training_mode(False)
        if isinstance(observation, tuple):
            refuse_reset_result(observation, self.observation_space)
        deterministic = bool(deterministic)

        converts = type(self).obs_to_tensor is not _OBS_TO_TENSOR or "obs_to_tensor" in self.__dict__
        if converts:
            batch, vectorized = self.obs_to_tensor(observation)
            rows = len(leaves_of(batch)[0]) if self.is_recurrent else 0
        else:
            batch, rows, vectorized = as_batch(observation, self.observation_space)
        masks = None if action_masks is None else checked_masks(action_masks, self.action_space, rows)
        run: Any = self._predict_converted if converts else self._run_predict
        memory = self._recall(state, episode_start, rows)
        if converts or rows == 1 or is_padded_size(rows) or not self._can_pad(deterministic):
            chosen = run(batch, deterministic, masks, *memory)
        else:
            given = batch, masks, *memory[:1]
            chosen = run_padded(lambda of, *parts: run(of[0], deterministic, *of[1:], *parts), given, rows, memory[1:])
        if memory:
            chosen, state = chosen

        actions = self.to_env_actions(chosen)
        if vectorized:
            return actions, state
        return (actions[0, ...] if type(actions) is np.ndarray else map_leaves(lambda a: a[0, ...], actions)), state

    def initial_state(self, rows: int) -> tuple[Tensor, ...]:
        """The memory of a new episode, each part `[layers, rows, hidden]`. Only a recurrent policy has any parts."""
        return ()

    def _recall(self, state: Any, episode_start: Any, rows: int) -> tuple[Any, ...]:
        """The arguments of `predict` that a recurrent policy's `_predict_step` takes as well, as arrays."""
        return ()

    def choose(
        self,
        obs: Any,
        deterministic: bool = False,
        masks: Tensor | None = None,
        state: tuple[Tensor, ...] = (),
        episode_starts: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`predict` on a batch of tensors: the actions before clipping or stretching, and the next state."""
        return self._predict_step(obs, deterministic, masks), state

    def _run_predict(self, *args: Any) -> Any:
        return self._runtime.step("predict", self._predict_step)(*args, device=self.device)

    def _predict_step(self, observation: Any, deterministic: bool, masks: Tensor | None, *memory: Any) -> Any:
        return self._predict(observation, deterministic=deterministic, **masking(masks))

    def _predict_converted(self, converted: Any, *args: Any) -> Any:
        """Act on what a user's `obs_to_tensor` returned, eagerly if that is anything that arrays cannot stand for."""
        device = self.device
        if all(
            type(leaf) is Tensor and leaf.device == device and leaf.layout == torch.strided and leaf.dtype in _AS_ARRAY
            for leaf in leaves_of(converted)
        ):
            return self._run_predict(map_leaves(lambda leaf: leaf.contiguous().numpy(force=True), converted), *args)
        with torch.no_grad():
            results = self._predict_step(converted, *self._as_tensors(args))
        return map_leaves(lambda result: result.numpy(force=True).copy(), results)

    def _as_tensors(self, args: Any) -> Any:
        return map_leaves(lambda x: torch.tensor(x, device=self.device) if isinstance(x, np.ndarray) else x, args)

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        """What `action_probability` reports on, for a batch of tensors."""
        raise ValueError(f"{type(self).__name__} is deterministic, so its actions have no probabilities: use predict.")

    def action_probability(
        self,
        observation: Any,
        actions: Any = None,
        logp: bool = False,
        *,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        action_masks: Any = None,
    ) -> Any:
        """How likely actions are, for an observation or a batch. The keywords are those of `predict`.

        :param actions: one for each observation, as the environment takes them.
        :param logp: give logarithms of probabilities.
        :return: the probability of each of `actions`, or its density if it is continuous, `[batch, 1]`. Without
            them: every option's probability for Discrete, a list of those for MultiDiscrete, each switch's of being
            on for MultiBinary, and the Gaussian's `[mean, standard deviation]`, before any squashing, for Box.
            The result for a single observation has no batch axis.
        """
        self.set_training_mode(False)
        batch, vectorized = self.obs_to_tensor(observation)
        rows = len(leaves_of(batch)[0])
        masks = None if action_masks is None else checked_masks(action_masks, self.action_space, rows)
        with torch.no_grad():
            given = self._as_tensors((masks, *self._recall(state, episode_start, rows)))
            distribution = self.action_distribution(batch, *given)
            if actions is None:
                result = describe(distribution, self.action_space, logp)
            else:
                result = log_likelihood(distribution, self.action_space, actions, rows, self.squash_output, self.device)
                result = result if logp else result.exp()
        return map_leaves(lambda part: part.numpy(force=True)[slice(None) if vectorized else 0].copy(), result)

    def _can_pad(self, deterministic: bool) -> bool:
        """Whether `predict` may add rows to a batch, or split it, without anyone being able to tell."""
        return rows_are_independent(self)

    def to_env_actions(self, actions: np.ndarray) -> Any:
        """A batch of this policy's actions as `VecEnv.step` takes them, each one contained in the action space.

        The argument is never changed, and is itself returned if it needs no work.
        """
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            if actions.ndim == 1 and actions.dtype == space.dtype:
                return actions
        elif isinstance(space, spaces.Box):
            if self.squash_output:
                actions = self.unscale_action(actions.reshape(len(actions), *space.shape))
            return clip_to_box(actions, space)
        return fit_to_space(actions, space)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map Box actions from the space's bounds to [-1, 1]."""
        centre, radius = centre_and_radius(self._box())
        return (action - centre) / np.where(radius > 0, radius, 1)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Map Box actions from [-1, 1] to the space's bounds."""
        centre, radius = centre_and_radius(self._box())
        return centre + radius * scaled_action

    def _box(self) -> spaces.Box:
        if not isinstance(self.action_space, spaces.Box):
            raise AssertionError(f"Only Box actions can be scaled, and the action space is {self.action_space}.")
        return self.action_space


_OBS_TO_TENSOR = BaseModel.obs_to_tensor
