"""A snapshot of everything that a recording depended on, which can be compared with the present in microseconds."""

from __future__ import annotations

import collections
import contextlib
import gc
import pathlib
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.replay.current import current
from canter.replay.safety.probes import (
    Ask,
    Probe,
    compile_probes,
    emptiness_probe,
    load_prober,
    tensor_probes,
    unless_untouched,
)


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()
IMMUTABLE = (
    *(type(None), type(...), type(NotImplemented), _Missing, bool, int, float, complex, str, bytes, range, slice),
    *(pathlib.PurePath, np.number, np.bool_, np.character, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
)
_AUTOGRAD = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, IMMUTABLE) and repr(old) == repr(new)


def _same_objects(old: Any, new: Any) -> bool:
    """Whether the two differ at most in numbers, flags and the like."""
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_same_objects, old, new))
    return old is new or (isinstance(old, IMMUTABLE) and isinstance(new, IMMUTABLE))


def _behind(proxy: Any) -> Any:
    """The mapping of which this is a read-only view, such as the one that holds a class's attributes."""
    return gc.get_referents(proxy)[0]


class _Watch(ABC):
    """One thing that must stay as it was: the same object or, if it is immutable, an equal one."""

    def __init__(self, subject: Any, key: Any = None) -> None:
        self.subject, self.key = subject, key
        self.old = self.read()

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def undo(self) -> None: ...

    def holds(self) -> bool:
        return _same(self.old, self.read())

    def probes(self) -> list[Probe] | None:
        """Native probes that pass only if it holds, or None if only Python can tell."""
        return None

    def home(self) -> Any:
        """The dict or class, if there is one, that has to be changed for the probes to give another answer."""
        return self.subject if type(self.subject) is dict else None

    def change(self) -> tuple[str | None, str]:
        """The attribute that has changed, if it is one, and a description."""
        return str(self.key), f"`{self.key}`"


class _Entry(_Watch):
    def read(self) -> Any:
        return dict.get(self.subject, self.key, MISSING)

    def undo(self) -> None:
        if self.old is MISSING:
            del self.subject[self.key]
        else:
            self.subject[self.key] = self.old

    def probes(self) -> list[Probe]:
        return [(Ask.ENTRY, id(self.subject), id(self.key), 0 if self.old is MISSING else id(self.old))]


class _Attribute(_Watch):
    def read(self) -> Any:
        try:
            return getattr(self.subject, self.key, MISSING)
        except ValueError:  # an empty cell
            return MISSING

    def undo(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            delattr(self.subject, self.key) if self.old is MISSING else setattr(self.subject, self.key, self.old)

    def probes(self) -> list[Probe] | None:
        if self.old is not MISSING:
            return [(Ask.ATTRIBUTE, id(self.subject), id(self.key), id(self.old))]
        if isinstance(self.subject, type):
            tables = [_behind(vars(base)) for base in self.subject.__mro__]
            order = (Ask.ATTRIBUTE, id(self.subject), id("__mro__"), id(self.subject.__mro__))
            return [order, *((Ask.ENTRY, id(table), id(self.key), 0) for table in tables)]
        return None

    def home(self) -> Any:
        if not isinstance(self.subject, type):
            return None
        stored = next((vars(base)[self.key] for base in self.subject.__mro__ if self.key in vars(base)), MISSING)
        return self.subject if stored is self.old else None  # and not if a descriptor or the metaclass gave it

    def change(self) -> tuple[str | None, str]:
        return (None, "a variable of an enclosing function") if self.key == "cell_contents" else super().change()


class _Result(_Watch):
    """What a built-in function of no arguments returns."""

    def read(self) -> Any:
        return self.subject()

    def undo(self) -> None:
        pass

    def probes(self) -> list[Probe]:
        return [(Ask.RESULT, id(self.subject), 0, id(self.old))]

    def change(self) -> tuple[str | None, str]:
        return None, f"`{self.subject.__name__}()`"


class _Length(_Watch):
    def read(self) -> int:
        return len(self.subject)

    def undo(self) -> None:
        pass

    def probes(self) -> list[Probe]:
        return [(Ask.LENGTH, id(self.subject), 0, self.old)]

    def change(self) -> tuple[str | None, str]:
        return None, "which attributes an object has"


class _Contents(_Watch):
    def read(self) -> tuple[Any, ...]:
        return tuple(self.subject.items() if hasattr(self.subject, "items") else self.subject)

    def undo(self) -> None:
        if hasattr(self.subject, "clear"):
            self.subject.clear()
            (self.subject.update if hasattr(self.subject, "update") else self.subject.extend)(self.old)

    def probes(self) -> list[Probe] | None:
        held = _behind(self.subject) if type(self.subject) is types.MappingProxyType else self.subject
        subject, kind = id(held), type(held)
        if not self.old and (probe := emptiness_probe(held)):  # as are most of a module's tables
            return [probe]
        length = (Ask.LENGTH, subject, 0, len(self.old))
        if kind is list:
            return [length, *((Ask.LIST_ITEM, subject, index, id(item)) for index, item in enumerate(self.old))]
        if kind in (dict, collections.defaultdict):  # an OrderedDict keeps its order apart from its entries
            return [length, *((Ask.NEXT_ITEM, subject, id(key), id(value)) for key, value in self.old)]
        return None if self.old else [length]

    def home(self) -> Any:
        held = _behind(self.subject) if type(self.subject) is types.MappingProxyType else self.subject
        return held if type(held) is dict and self.old else None

    def change(self) -> tuple[str | None, str]:
        if hasattr(self.subject, "items"):
            before = dict(self.old)
            for key in (*before, *self.subject):
                if isinstance(key, str) and not _same(before.get(key, MISSING), self.subject.get(key, MISSING)):
                    return key, f"`{key}`"
        return None, f"the contents of a {type(self.subject).__name__}"


class _Memory(_Watch):
    """Where a tensor's elements are. `key` is an alias: while it keeps the old memory, no other gets that address."""

    def read(self) -> tuple[Any, ...]:
        return self.subject.data_ptr(), self.subject.dtype, tuple(self.subject.shape), self.subject.stride()

    def undo(self) -> None:
        self.subject.data = self.key

    def probes(self) -> list[Probe] | None:
        return tensor_probes(self.subject) if self.subject.is_set_to(self.key) else None

    def change(self) -> tuple[str | None, str]:
        return "data", "a tensor's `.data`"


class _Elements(_Watch):
    def read(self) -> tuple[Any, ...]:
        return self.subject.shape, self.subject.dtype, self.subject.tobytes()

    def holds(self) -> bool:
        return self.old == self.read()

    def undo(self) -> None:
        shape, dtype, data = self.old
        if self.subject.shape == shape:
            self.subject[...] = np.frombuffer(data, dtype).reshape(shape)

    def change(self) -> tuple[str | None, str]:
        return None, "the contents of a NumPy array"


class _FastCheck(NamedTuple):
    first_failure: Callable[[], int]
    probed: list[_Watch]
    """The watch that each probe is for."""
    unprobed: list[_Watch]


class Guards:
    def __init__(self) -> None:
        self._watches: dict[tuple[type, int, Any], _Watch] = {}
        self._fast: _FastCheck | None = None
        self._held_under: object | None = None
        self._broken: _Watch | None = None
        self.are_of_user_code = False
        """Such code may read what a sealed loop changes or puts off, as a step count. So its program ends a seal."""

    def _add(self, kind: type[_Watch], subject: Any, key: Any = None) -> Any:
        if (kind, id(subject), key) not in self._watches:
            self._watches[kind, id(subject), key] = kind(subject, subject.detach() if kind is _Memory else key)
        return self._watches[kind, id(subject), key].read()

    def entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        """Watches one key of a dict, there or not, and returns its value."""
        return self._add(_Entry, mapping, key)

    def attribute(self, owner: Any, name: str) -> Any:
        """Watches an attribute that no code has to compute, and returns its value."""
        return self._add(_Attribute, owner, sys.intern(name))

    def result(self, function: Callable[[], Any]) -> None:
        self._add(_Result, function)

    def length(self, container: Any) -> None:
        self._add(_Length, container)

    def contents(self, container: Any) -> None:
        """Watches all that a dict, list, set or deque holds, in order."""
        self._add(_Contents, container)

    def tensor(self, tensor: Tensor) -> None:
        self._add(_Memory, tensor)
        for name in _AUTOGRAD if tensor.requires_grad else _AUTOGRAD[:1]:
            self.attribute(tensor, name)

    def array(self, array: np.ndarray) -> None:
        self._add(_Elements, array)

    def ignore_autograd(self) -> None:
        """Drops what matters only to a step that computes gradients."""
        for key, watch in list(self._watches.items()):
            if type(watch) is _Attribute and isinstance(watch.subject, Tensor):
                del self._watches[key]

    def first_watched(self, names: Collection[str]) -> str | None:
        """One of these names that is watched as an attribute or a key of anything."""
        return next((key for kind, _, key in self._watches if kind is _Entry and key in names), None)

    def first_change(self) -> tuple[str | None, str] | None:
        """The attribute that has changed, if it is one, and a description; None if nothing has."""
        changed = [watch for watch in self._watches.values() if not watch.holds()]
        return min(changed, key=lambda watch: type(watch) is _Length).change() if changed else None

    def may_hold_again(self) -> bool:
        """Whether all that has changed, if anything, is values that could be set back, such as training flags."""
        return all(
            watch.holds() if type(watch) is _Memory else _same_objects(watch.old, watch.read())
            for watch in self._watches.values()
        )

    def last_change(self) -> str:
        """What made `hold` return False."""
        return self._broken.change()[1] if self._broken else "something"

    def hold(self) -> bool:
        """Whether nothing has changed, quickly. Nothing may be added once this has been called."""
        seal = current.seal
        if seal is not None and seal is self._held_under:
            return True
        holds = self._check()
        if holds and self.are_of_user_code:
            current.seal = seal = None
        self._held_under = seal if holds else None
        return holds

    def _check(self) -> bool:
        if self._fast is None:
            return self._probe_afresh()
        first_failure, probed, unprobed = self._fast
        if number := first_failure():
            return self._all_hold([probed[number - 1]]) and self._probe_afresh()
        return not unprobed or self._all_hold(unprobed)

    def _all_hold(self, watches: Iterable[_Watch]) -> bool:
        self._broken = next((watch for watch in watches if not watch.holds()), None)
        return self._broken is None

    def _probe_afresh(self) -> bool:
        """Probes go by identity, so they are made again when a number or a string gives way to an equal one."""
        if not self._all_hold(self._watches.values()):
            return False
        if not load_prober.cache_info().currsize:  # nothing has been compiled, and perhaps nothing can be
            return True
        self._fast, unprobed = None, []
        groups: dict[int, tuple[Any, list[Probe], list[_Watch]]] = {}
        for watch in self._watches.values():
            if _same(watch.old, present := watch.read()):
                watch.old = present
            if (probes := watch.probes()) is None:
                unprobed.append(watch)
            else:
                home = watch.home()
                _, together, owners = groups.setdefault(id(watch if home is None else home), (home, [], []))
                together += probes
                owners += [watch] * len(probes)
        table = []
        for home, together, owners in groups.values():
            if len(probes := unless_untouched(home, together)) > len(together):
                owners = [owners[0], *owners, owners[0]]  # for the two that never fail
            table.append((probes, owners))
        table.sort(key=lambda group: (group[0][0][0], len(group[0])))  # so that the loop's branches can be predicted
        first_failure = compile_probes([probe for probes, _ in table for probe in probes])
        self._fast = _FastCheck(first_failure, [watch for _, owners in table for watch in owners], unprobed)
        return True

    def roll_back(self) -> None:
        """Undoes what a recording did to Python state, before the step is run again from its start."""
        for watch in self._watches.values():
            if not watch.holds():
                watch.undo()
