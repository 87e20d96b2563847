"""Walks from what a step is given to everything that it could read, and guards each thing on the way."""

from __future__ import annotations

import collections
import enum
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.replay.safety.guards import IMMUTABLE, MISSING, Guards
from canter.replay.safety.origins import IMPURE_NAMES, LIBRARIES, Site, library_of
from canter.replay.scratch import Scratch

MOST_ITEMS = 10_000
"""A container with more items, or an array with more elements, would take too long to compare before each run."""
CONTAINERS = (dict, list, set, collections.deque)
COMPUTED: Any = object()
"""An attribute's value when code has to run to get it. That code is inspected when it does."""

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = frozenset(vars(nn.Module()))
_C_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType)
_SEE_THROUGH = (
    *(object, tuple, frozenset, types.SimpleNamespace),
    *(*CONTAINERS, collections.OrderedDict, collections.defaultdict),
)
_LEAVES: tuple[type, ...] = (
    *(np.ufunc, type(np.sum), torch._ops.OpOverloadPacket, torch._ops.OpOverload, torch._ops._OpNamespace),
    *(Scratch, types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(*_C_METHODS, type(vars(Site)["line"])),
)
"""Things with no state of their own. The last is the descriptor of a named tuple's field."""


class Unsafe(Exception):
    """The code reads something that cannot be guarded. The message completes "It ..."."""


@functools.lru_cache(maxsize=1024)
def _hides_state(cls: type) -> bool:
    """Whether instances keep state in C, where no attribute shows it."""
    for base in cls.__mro__:
        if base not in _SEE_THROUGH and base.__module__ not in ("typing", "abc"):
            for name, member in vars(base).items():
                if isinstance(member, _C_METHODS) and member.__objclass__ is base:
                    return True
                if name == "__new__" and isinstance(member, types.BuiltinFunctionType):
                    return True
    return False


def _library_reads_attributes(cls: type) -> bool:
    """Whether trusted methods, which nobody inspects, may read any attribute of an instance."""
    if issubclass(cls, torch.optim.Optimizer):  # its step reads tensors' values, so it is refused in any case
        return False
    return any(b is not nn.Module and (library_of(b) == "torch" or b.__module__ == "collections") for b in cls.__mro__)


def _on_class(cls: type, name: str) -> tuple[Any, type | None]:
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name], base
    return MISSING, None


def _functions_in(member: Any) -> Iterator[types.FunctionType]:
    if isinstance(member, types.FunctionType):
        yield member
    for holder in ("__func__", "fget", "fset", "func", "__wrapped__"):
        if isinstance(member, types.FunctionType | staticmethod | classmethod | property | functools.cached_property):
            inner = getattr(member, holder, None)
            if inner is not None:
                yield from _functions_in(inner)


class Reach:
    """The objects that were there before the recording and that its code can get at.

    An object *escapes* when it goes where the bytecode no longer identifies it: into a local variable, a call or a
    container. From then on, any loose attribute name may be read from it.
    """

    def __init__(self) -> None:
        self.guards = Guards()
        self.device = torch.device("cpu")
        self.known: dict[int, Any] = {}
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.storages: set[int] = set()
        self.functions: dict[types.CodeType, dict[types.FunctionType, None]] = collections.defaultdict(dict)
        self.depends_on_autograd = False
        self._escaped: dict[int, Any] = {}
        self._loose_reads: set[str] = set()
        self._loose_writes: set[str] = set()
        for name in HOOKS:
            self.add(getattr(torch.nn.modules.module, f"_global{name}"))
        self.guards.attribute(torch.distributions.Distribution, "_validate_args")

    @property
    def place(self) -> str:
        return "the CPU" if self.device.type == "cpu" else str(self.device)

    def escape(self, thing: Any) -> None:
        if isinstance(thing, IMMUTABLE) or id(thing) in self._escaped or thing is COMPUTED:
            return
        self.add(thing)
        self._escaped[id(thing)] = thing
        if isinstance(thing, types.SimpleNamespace):  # its `repr` and `==` read every attribute from C
            self.read_everything(thing)
        if not isinstance(thing, types.FunctionType | types.ModuleType) and not library_of(type(thing)):
            self.guards.length(getattr(thing, "__dict__", ()))  # code may catch the error for a name that is absent now
        self._try_names(thing, set(self._loose_reads), set(self._loose_writes))

    def loosen(self, name: str, *, write: bool = False) -> None:
        names = self._loose_writes if write else self._loose_reads
        if name not in names:
            names.add(name)
            self.tensor_attribute(name)
            for thing in list(self._escaped.values()):
                self._try_names(thing, *((set(), {name}) if write else ({name}, set())))

    def _try_names(self, thing: Any, reads: set[str], writes: set[str]) -> None:
        cls = thing if isinstance(thing, type) else type(thing)
        if cls in CONTAINERS or cls in (tuple, collections.OrderedDict, np.ndarray):
            return
        own = getattr(thing, "__dict__", {})
        from_library = isinstance(thing, Tensor) or (library_of(cls) and not own)
        if from_library or (library_of(cls) and thing is cls):
            return
        holders = [own, *(vars(base) for base in cls.__mro__ if not library_of(base))]
        holders += [own[kind] for kind in _MEMBERS] if isinstance(thing, nn.Module) else []
        for name in sorted(name for holder in holders for name in reads.intersection(holder)):
            self.escape(self.attribute(thing, name))
        for name in writes if not isinstance(thing, types.FunctionType) else ():
            self.attribute(thing, name)

    def read_everything(self, thing: Any, leave_out: frozenset[str] = frozenset({"_scratch"})) -> None:
        attributes = getattr(thing, "__dict__", None)
        if isinstance(attributes, dict):
            self.guards.contents(attributes)
            for name, value in list(attributes.items()):
                if name not in leave_out:
                    self.escape(value)
        elif attributes is not None or _has_slots(thing):
            raise Unsafe(f"may read any attribute of {getattr(thing, '__name__', type(thing).__name__)}")

    def attribute(self, owner: Any, name: str) -> Any:
        """Guards what `owner.name` is, without running any code, and returns it."""
        if isinstance(owner, types.ModuleType):
            library = owner.__name__.partition(".")[0]
            if name in IMPURE_NAMES.get(library, ()):
                raise Unsafe(f"uses {owner.__name__}.{name}")
            return getattr(owner, name, MISSING) if library in LIBRARIES else self.guards.entry(vars(owner), name)
        if isinstance(owner, Tensor):
            self.tensor_attribute(name)
            if not hasattr(type(owner), name):
                return self.guards.entry(vars(owner), name)
        if isinstance(owner, (*IMMUTABLE, Tensor, np.ndarray, *_LEAVES)):
            return COMPUTED
        if isinstance(owner, type):
            return self.class_attribute(owner, name)
        member = _on_class(type(owner), name)[0]
        if member is not MISSING:
            self.class_attribute(type(owner), name)
        if isinstance(member, types.MemberDescriptorType):
            return self.guards.attribute(owner, name)
        if name in ("__dict__", "__class__"):
            return getattr(owner, name, MISSING)
        if hasattr(type(member), "__set__") and hasattr(type(member), "__get__"):
            if not library_of(type(member)) or isinstance(member, property):
                self.add(member)
            return COMPUTED
        own = getattr(owner, "__dict__", None)
        if isinstance(own, dict) and (value := self.guards.entry(own, name)) is not MISSING:
            return value
        if member is MISSING and isinstance(owner, nn.Module):
            for kind in _MEMBERS:
                if name in vars(owner)[kind]:
                    return vars(owner)[kind][name]
        return self.class_attribute(type(owner), name)

    def tensor_attribute(self, name: str) -> None:
        """Notes that code may read this attribute from a tensor."""
        if name in ("grad", "_version"):
            raise Unsafe(f"reads a tensor's .{name}")
        self.depends_on_autograd |= name == "requires_grad"

    def class_attribute(self, cls: type, name: str) -> Any:
        member, base = _on_class(cls, name)
        if not library_of(cls) or name == "forward":
            if getattr(cls, name, MISSING) is getattr(cls, name, MISSING):
                self.guards.attribute(cls, name)
            elif base is not None and not library_of(base):  # a class method is bound anew on each read
                self.guards.contents(vars(base))
        return member

    def add(self, thing: Any) -> None:
        """Guards what can be read from `thing` without naming an attribute."""
        if isinstance(thing, IMMUTABLE) or id(thing) in self.known or thing is COMPUTED:
            return
        self.known[id(thing)] = thing
        if isinstance(thing, Tensor):
            self._add_tensor(thing)
        elif isinstance(thing, np.ndarray):
            if thing.size > MOST_ITEMS or thing.dtype.hasobject:
                raise Unsafe("reads a NumPy array that is too large to watch; register it as a buffer instead")
            self.guards.array(thing)
        elif isinstance(thing, type):
            self._add_class(thing)
        elif isinstance(thing, enum.Enum):  # its name and value are fixed, but it may have other attributes
            self.add(type(thing))
        elif not isinstance(thing, (types.ModuleType, *_LEAVES)) and not self._add_callable(thing):
            self._add_instance(thing)

    def _add_tensor(self, tensor: Tensor) -> None:
        is_near = tensor.is_cpu or tensor.device == self.device
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or not is_near:
            raise Unsafe(f"uses a {type(tensor).__name__} that is not a dense tensor on {self.place}")
        if tensor.grad_fn is not None and torch.is_grad_enabled():
            raise Unsafe("keeps a tensor that belongs to an earlier forward pass")
        self.guards.tensor(tensor)
        self.tensors.append(tensor)
        self.storages.add(tensor.untyped_storage()._cdata)
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            self.add(hooks)
        if vars(tensor):
            self.read_everything(tensor)

    def _add_class(self, cls: type) -> None:
        if library_of(cls):
            return
        if _hides_state(cls) and not issubclass(cls, (BaseException, enum.Enum, torch.autograd.Function, *IMMUTABLE)):
            raise Unsafe(f"uses {cls.__module__}.{cls.__qualname__}, whose state cannot be watched")
        for base in cls.__mro__:
            for member in vars(base).values() if not library_of(base) else ():
                for function in _functions_in(member):
                    self.functions[function.__code__][function] = None

    def _add_callable(self, thing: Any) -> bool:
        if isinstance(thing, types.FunctionType | staticmethod | classmethod | property | functools.cached_property):
            for function in _functions_in(thing):
                self.functions[function.__code__][function] = None
        elif isinstance(thing, types.MethodType):
            self.add(thing.__func__)
            self.add(thing.__self__)
        elif isinstance(thing, types.BuiltinFunctionType | types.MethodWrapperType):
            if not isinstance(thing.__self__, types.ModuleType | None) and not library_of(thing):
                self.escape(thing.__self__)
        elif isinstance(thing, functools.partial):
            if isinstance(thing.func, types.BuiltinFunctionType) and library_of(thing.func) in (None, "builtins"):
                raise Unsafe(f"calls {thing.func.__name__}() through functools.partial")
            for part in (thing.func, thing.args, thing.keywords):
                self.escape(part)
        elif isinstance(thing, weakref.ref):
            self.escape(thing())
        else:
            return False
        return True

    def _add_instance(self, thing: Any) -> None:
        cls: type = type(thing)
        if cls.__module__ == "typing":
            return
        if _hides_state(cls):
            raise Unsafe(f"uses a {cls.__module__}.{cls.__qualname__}, whose state cannot be watched")
        self.add(cls)
        if isinstance(thing, (*CONTAINERS, tuple, frozenset)):
            if len(thing) > MOST_ITEMS:
                raise Unsafe(f"reads a {cls.__name__} that is too large to watch")
            if isinstance(thing, CONTAINERS):
                self.guards.contents(thing)
            for item in [*thing, *(thing.values() if isinstance(thing, dict) else ())]:
                self.escape(item)
        elif isinstance(thing, nn.Module):
            self._add_module(thing)
        elif _library_reads_attributes(cls):
            self.read_everything(thing)
        if not library_of(cls) or isinstance(thing, nn.Module):
            self.guards.attribute(thing, "__class__")

    def _add_module(self, module: nn.Module) -> None:
        own = vars(module)
        if isinstance(module, torch.jit.ScriptModule) or own.get("_compiled_call_impl") or "dynamo_ctx" in own:
            raise Unsafe(f"calls {type(module).__name__}, which TorchScript or torch.compile runs")
        self.modules.append(module)
        if _library_reads_attributes(type(module)):
            self.read_everything(module, _BOOKKEEPING)
            self.add(self.class_attribute(type(module), "forward"))
        else:
            for name in ("training", "_compiled_call_impl", *_MEMBERS, *HOOKS):
                self.guards.entry(own, name)
            self.escape(self.attribute(module, "forward"))
        for name in (*_MEMBERS, *HOOKS):
            self.known[id(own[name])] = own[name]
            self.guards.contents(own[name])
            for member in list(own[name].values()):
                self.escape(member)

    def structure(self) -> Guards:
        """Guards on the module tree, its modes and its hooks alone: the changes that may lift a refusal."""
        guards = Guards()
        for module in self.modules:
            guards.entry(vars(module), "training")
            for name in ("_modules", *HOOKS):
                guards.contents(vars(module)[name])
        hooks = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]
        for tensor in self.tensors:
            hooks += [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
        for table in filter(None, hooks):
            guards.contents(table)
        return guards


def _has_slots(thing: Any) -> bool:
    return any(vars(base).get("__slots__") for base in type(thing).__mro__)
