"""Saving and loading a model: which attributes go into the file, and the order in which they come back."""

import contextlib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim import Optimizer

from canter.data.replay.files import with_buffer_read
from canter.distributed.launch import saving_once
from canter.envs.spaces import check_for_correct_spaces
from canter.legacy import guided, hint
from canter.ops.dynamo import without_dynamo
from canter.store.archive import Archive, open_archive, save_archive
from canter.store.attributes import recursive_getattr
from canter.store.errors import ArchiveError, building
from canter.store.lost import find_lost
from canter.store.optimizers import describe_optimizer
from canter.store.paths import PathOrFile, path_for_loading, path_for_saving
from canter.store.state import global_generators_kept
from canter.store.system import format_system_info, get_system_info
from canter.training.load_limits import within_limits
from canter.training.parameters import (
    check_names,
    load_state,
    named_tensors,
    part_of,
    parts_of,
    restore_states,
    restore_tensors,
)
from canter.training.statistics import CarriesStatistics

SelfPersistent = TypeVar("SelfPersistent", bound="Persistent")

_KIND = "model"
_RUNNING = ("_runtime", "_logger", "_custom_logger", "env", "_vec_normalize_env", "rollout_buffer", "device", "backend")
_NEVER_SAVED = ("_runtime", "device", "_normalization", "_statistics_apart")


class Persistent(CarriesStatistics):
    """`save`, `load`, `get_parameters` and `set_parameters` for a model whose options are its attributes.

    In the file, each attribute is a top-level value. Everything else has a key that starts with a colon, and such
    keys that a release does not know are passed over.

    The model provides a constructor that takes ``policy``, ``env``, ``device`` and ``_init_setup_model``, and the
    methods `_setup_model`, `_wrap_env` and `_seed_own_generators`.
    """

    _schedule_names: ClassVar[tuple[str, ...]] = ("learning_rate", "lr_schedule")
    """The attributes in which a function is a schedule."""
    _expected_classes: ClassVar[Mapping[str, type]] = {}
    """The base that a stored class must derive from, by the attribute or key that holds it."""
    _assigned_after_loading: ClassVar[tuple[str, ...]] = ()
    """Options that bear on saved weights or optimizers. Given to `load`, they are assigned to the finished model."""

    def _before_learning(self) -> None:
        """Asks for the schedules that a file did not give up, and notes which statistics the weights will suit."""
        for name in self._schedule_names:
            if lost := find_lost(vars(self).get(name)):
                raise lost.error()
        self._note_statistics()

    def _excluded_save_params(self) -> list[str]:
        """The attributes that `save` leaves out. Extend it with any that `_setup_model` makes again."""
        return ["policy", *_RUNNING]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        """The dotted names of what is saved by its state dict, and of what is saved as a single tensor."""
        return ["policy", "policy.optimizer"], []

    def _as_data(self, values: dict[str, Any]) -> dict[str, Any]:
        """The attributes to save, with plain data in place of objects that would have to be pickled."""
        return values

    def _from_data(self) -> None:
        """Turns those attributes of a model that is being loaded into objects again."""

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """The state dict of each network and optimizer, by its dotted name. The tensors are the model's own."""
        with without_dynamo():
            return {name: part.state_dict() for name, part in parts_of(self).items()}

    def set_parameters(
        self,
        load_path_or_dict: PathOrFile | Mapping[str, Any],
        exact_match: bool = True,
        device: torch.device | str = "auto",
        *,
        trust: bool = False,
    ) -> None:
        """Copy weights and optimizer state into this model, leaving its options alone.

        :param load_path_or_dict: a saved model, or what `get_parameters` returned.
        :param exact_match: require every network and optimizer, and every tensor of each network.
        :param device: unused, since the values go to wherever the model's own tensors are.
        :param trust: allow the file to run code; only an optimizer of an unknown class can need it.
        """
        if isinstance(load_path_or_dict, Mapping):
            states = load_path_or_dict
            check_names(self, states, exact_match)
            for name, state in states.items():
                load_state(part_of(self, name), state, exact_match)
            return
        with (
            open_archive(path_for_loading(load_path_or_dict), _KIND, trust=trust) as archive,
            building(archive.name, f"this {type(self).__name__}'s parameters"),
        ):
            states = archive.read(":parameters")
            check_names(self, states, exact_match)
            restore_states(self, archive, states, exact_match, {})
            self._restore_statistics(archive)

    @guided
    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the options, weights and optimizer state. A file that is already there is replaced atomically.

        :param path: a binary file, or a name, to which ".zip" is added unless it has an extension.
        :param exclude: attributes to leave out, beside the usual ones.
        :param include: attributes to save even if they are excluded.
        """
        with saving_once(path) as writes:
            if writes:
                target = path_for_saving(path)
                save_archive(target, _KIND, self._saved_values(exclude, include), schedules=self._schedule_names)

    def _saved_values(self, exclude: Iterable[str] | None, include: Iterable[str] | None) -> dict[str, Any]:
        part_names, tensor_names = self._get_torch_save_params()
        left_out = {*self._excluded_save_params(), *(exclude or ())}.difference(include or ())
        left_out.update(_NEVER_SAVED, (name.partition(".")[0] for name in [*part_names, *tensor_names]))
        values = self._as_data({name: value for name, value in vars(self).items() if name not in left_out})

        parameters = named_tensors(self)
        optimizers = {name: part for name, part in parts_of(self).items() if isinstance(part, Optimizer)}
        values |= {
            ":algorithm": _lineage(type(self)),
            ":system": get_system_info(print_info=False)[0],
            ":parameters": self.get_parameters(),
            ":variables": {name: recursive_getattr(self, name) for name in tensor_names},
            ":requires_grad": {name: tensor.requires_grad for name, tensor in parameters.items()},
            ":optimizers": {name: describe_optimizer(part, parameters) for name, part in optimizers.items()},
        }
        if "normalization" not in left_out:
            values |= self._saved_statistics()
        for name, optimizer in optimizers.items():
            if type(optimizer) is not getattr(recursive_getattr(self, "policy", None), "optimizer_class", None):
                values[f":class of {name}"] = {"optimizer_class": type(optimizer)}
        return values

    @classmethod
    def load(
        cls: type[SelfPersistent],
        path: PathOrFile,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: Mapping[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> SelfPersistent:
        """Make a new model from a file, without running code from it or touching the global random generators.

        :param path: what was given to `save`, with or without ".zip".
        :param env: where to train on, with any number of environments; predicting needs none.
        :param device: where the networks go.
        :param custom_objects: values to use in place of the file's, by attribute or by a key inside one.
        :param print_system_info: print the versions here and those that saved the file.
        :param force_reset: start new episodes at the next `learn`, rather than go on from the saved observation.
        :param trust: allow the file to run code, which its pickled objects and unknown classes need.
        :param kwargs: options to change, such as ``learning_rate`` or ``backend``.
        """
        given, late = {**(custom_objects or {}), **kwargs}, cls._assigned_after_loading
        custom_objects = {name: value for name, value in (custom_objects or {}).items() if name not in late}
        kwargs = {name: value for name, value in kwargs.items() if name not in late}
        with (
            open_archive(path_for_loading(path), _KIND, trust=trust) as archive,
            building(archive.name, f"a {cls.__name__}"),
            global_generators_kept(),
        ):
            if print_system_info:
                print(f"This system:\n{get_system_info(print_info=False)[1]}")
                print(f"The system that saved the model:\n{format_system_info(archive.read(':system'))}")
            _check_algorithm(cls, archive)
            saved = _read_attributes(cls, archive, custom_objects, kwargs, trust)
            model = _construct(cls, saved, env, device, force_reset)
            _override(model, kwargs)
            model._from_data()

            # `_setup_model` would seed the whole process, and make the schedule anew from `learning_rate`.
            attributes = vars(model)
            seed, attributes["seed"] = attributes.get("seed"), None
            with _stand_in_for_lost_rate(attributes), within_limits(archive, model, {*custom_objects, *kwargs}):
                model._setup_model()
            attributes["seed"] = seed
            if "lr_schedule" in saved and "learning_rate" not in {*custom_objects, *kwargs}:
                attributes["lr_schedule"] = saved["lr_schedule"]

            restore_tensors(model, archive, custom_objects)
            model._restore_statistics(archive)
            model._seed_own_generators(seed)
            if attributes.get("use_sde"):
                model.policy.reset_noise()
        for name in given.keys() & late:
            setattr(model, name, given[name])
        return model


def _lineage(cls: type) -> list[str]:
    """The names of ``cls`` and of the algorithms it derives from, without the bases that all algorithms share."""
    return [base.__name__ for base in cls.__mro__ if issubclass(base, Persistent) and not _is_shared_base(base)]


def _is_shared_base(cls: type) -> bool:
    package = cls.__module__.split(".")[:2]
    if vars(cls).get("_saves_as_its_base"):
        return True
    return package == ["canter", "training"] or (package[0] == "canter" and cls.__name__.startswith("Base"))


def _check_algorithm(cls: type, archive: Archive) -> None:
    saved = archive.read(":algorithm")
    if saved and set(saved).isdisjoint(_lineage(cls)):
        raise ArchiveError(
            f"Cannot load {archive.name}: it was saved by {saved[0]}, and {cls.__name__} is another algorithm. "
            f"Use {saved[0]}.load, or set_parameters to take only the weights."
        )


def _read_attributes(
    cls: type[Persistent], archive: Archive, custom_objects: Mapping[str, Any], kwargs: Mapping[str, Any], trust: bool
) -> dict[str, Any]:
    """The saved attributes, with the caller's in their place. ``policy_kwargs`` may be repeated but not changed."""
    replacements = {**custom_objects, **{name: value for name, value in kwargs.items() if name != "policy_kwargs"}}
    if "learning_rate" in replacements:
        replacements["lr_schedule"] = None  # it is made again, so it need not be readable
    names = [name for name in archive.names if not name.startswith(":") and name not in _NEVER_SAVED]
    saved = {
        name: replacements[name] if name in replacements else archive.read(name, custom_objects, cls._expected_classes)
        for name in names
    }
    saved = with_buffer_read(saved, trust)
    for name in ("policy_class", "observation_space", "action_space"):
        if name not in saved and name not in replacements:
            raise KeyError(f"{archive.name} was saved without its {name}: give it in custom_objects")
        saved.setdefault(name, replacements.get(name))

    if not trust:
        for name in saved.keys() - replacements.keys():
            # Making an environment from its id can import a module, and a method must stay a method.
            if (name == "env" and saved[name] is not None) or inspect.isroutine(getattr(cls, name, None)):
                raise ArchiveError(f"Cannot load {archive.name}: it sets the model's {name}, which needs trust=True")

    stored = saved.get("policy_kwargs") or {}
    given = kwargs.get("policy_kwargs") or {}
    if differing := [key for key, value in given.items() if key not in stored or stored[key] != value]:
        raise ValueError(
            f"The policy_kwargs given differ from the stored ones in {differing}: {given} against {stored}. "
            "To replace them all the same, use custom_objects."
        )
    return saved


def _construct(cls: Any, saved: dict[str, Any], env: Any, device: torch.device | str, force_reset: bool) -> Any:
    """A model with the saved attributes and no networks yet."""
    saved_env = saved.pop("env", None)
    if env is None:
        env = saved_env
    else:
        env = cls._wrap_env(env, saved.get("verbose", 0))
        check_for_correct_spaces(env, saved["observation_space"], saved["action_space"])
        if force_reset or env.num_envs != saved.get("n_envs"):
            saved["_last_obs"] = None
        saved["n_envs"] = env.num_envs
    model = cls(policy=saved["policy_class"], env=env, device=device, _init_setup_model=False)
    vars(model).update(saved)  # assigning one by one would rebuild what depends on each
    return model


def _override(model: Any, kwargs: Mapping[str, Any]) -> None:
    attributes = vars(model)
    for name, value in kwargs.items():
        if name == "policy_kwargs":
            continue
        if name not in attributes and f"_{name}" in attributes and not hasattr(type(model), name):
            name = f"_{name}"  # such as the argument `stats_window_size`
        if name not in attributes and not hasattr(type(model), name):
            known = [*attributes, "trust", "custom_objects", "force_reset"]
            advice = hint([f"{base.__name__}()" for base in type(model).__mro__], name, known, kwargs)
            warnings.warn(f"{type(model).__name__} has no option {name!r}, so it has no effect.{advice}", stacklevel=3)
        if inspect.isdatadescriptor(getattr(type(model), name, None)):
            setattr(model, name, value)
        else:
            attributes[name] = value


@contextlib.contextmanager
def _stand_in_for_lost_rate(attributes: dict[str, Any]) -> Iterator[None]:
    """Optimizers need a rate to be made with. Their saved state then replaces it."""
    if lost := find_lost(attributes.get("learning_rate")):
        attributes["learning_rate"] = 0.0
    yield
    if lost:
        attributes["learning_rate"] = attributes["lr_schedule"] = lost
