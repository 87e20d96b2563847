"""What every network that reads observations has: spaces, preprocessing, a features extractor and files."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.distributed.launch import saving_once
from canter.envs.batching import is_vectorized_observation
from canter.envs.spaces import maybe_transpose
from canter.legacy import Guided
from canter.nets.device import get_device
from canter.nets.distributions import StateDependentNoiseDistribution
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.module_tree import TrainingSwitch, first_device
from canter.nets.observations import as_batch
from canter.nets.preprocessing import PIXEL_DIVISOR, encoding_of
from canter.ops.dynamo import without_dynamo
from canter.ops.schedules import ConstantSchedule, Schedule
from canter.replay.tree import map_leaves
from canter.store.archive import open_archive, save_archive
from canter.store.errors import building
from canter.store.limits import networks_limited
from canter.store.paths import PathOrFile
from canter.store.pickled.models import current_actor_critic

Model = TypeVar("Model", bound="BaseModel")

_CPU = torch.device("cpu")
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


def first_rate(optimizer: torch.optim.Optimizer | None) -> Schedule:
    """A schedule from which a policy would make this optimizer again."""
    return ConstantSchedule(float(getattr(optimizer, "defaults", {}).get("lr", 0.0)))


def _refuse_default_dtype(*classes: object) -> None:
    """Observations become float32. A class of the user's may convert them again, and canter's own do not."""
    if all(getattr(cls, "__module__", "").startswith("canter.") for cls in classes):
        raise RuntimeError(
            f"canter's policies compute in float32, and PyTorch's default dtype is {torch.get_default_dtype()}. Make "
            "or load the model before calling torch.set_default_dtype; it then works under any default."
        )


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

    _not_state = ("_runtime", "_training_switch")
    _pixel_divisor = PIXEL_DIVISOR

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
        if torch.get_default_dtype() is not torch.float32 and features_extractor is None:
            _refuse_default_dtype(type(self), features_extractor_class)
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

    @property
    def pixel_divisor(self) -> float:
        """What `normalize_images` divides by, in this network and not in any parts that read observations too."""
        return self._pixel_divisor

    @pixel_divisor.setter
    def pixel_divisor(self, value: float) -> None:
        self._pixel_divisor, self._encoding = value, encoding_of(self._encoded_space, pixel_divisor=value)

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
        with without_dynamo():
            return self.optimizer_class(parameters, **options)

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor) -> Tensor:
        """Preprocess a batch of observations and pass it through the extractor."""
        if self.observation_space is not self._encoded_space:
            encoding = encoding_of(self.observation_space, pixel_divisor=self._pixel_divisor)
            return features_extractor(encoding.apply(obs, self.normalize_images))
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
        values: dict[str, Any] = {"arguments": arguments, "state_dict": self.state_dict()}
        if self.pixel_divisor != PIXEL_DIVISOR:
            values["pixel_divisor"] = self.pixel_divisor
        if "action_limit" in vars(self):
            values["action_limit"] = self.action_limit
        if type(arguments.get("features_extractor")) is self.features_extractor_class:  # as data, and not as a pickle
            arguments["features_extractor"] = None
            values["extractor"] = {name: getattr(self, f"features_extractor_{name}") for name in ("class", "kwargs")}
        with saving_once(path) as writes:
            if writes:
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
        with open_archive(path, "policy", trust=trust) as archive, building(archive.name, f"a {cls.__name__}"):
            saved = {key: archive.read(key, custom_objects, _EXPECTED_BASES) for key in archive.names}
            arguments = saved["arguments"]
            with networks_limited(archive.allowance):
                if (made := saved.get("extractor")) and arguments["features_extractor"] is None:
                    arguments["features_extractor"] = made["class"](arguments["observation_space"], **made["kwargs"])
                model = cls(**arguments)
            if made:
                model.features_extractor_class, model.features_extractor_kwargs = made["class"], made["kwargs"]
            if "pixel_divisor" in saved:
                model.pixel_divisor = float(saved["pixel_divisor"])
            if "action_limit" in saved:
                vars(model)["action_limit"] = saved["action_limit"] and float(saved["action_limit"])
            weights = saved["state_dict"]
            is_peers = "is_peers_actor_critic" in saved
            model.load_state_dict(current_actor_critic(weights, model) if is_peers else weights)
        return model.to(get_device(device))
