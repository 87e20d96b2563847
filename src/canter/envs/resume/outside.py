"""Finding the state that an environment's code can reach and its attributes do not hold.

That is variables of modules, classes and closures, and extension modules. It is watched and never written: it may as
well be the script's own. What this misses is left to the comparison of results.
"""

import contextlib
import functools
import pickle
import sys
import types
import zlib
from typing import Any

from canter.envs.resume.survey import TABLES, Survey, is_inert
from canter.store.state.kinds import IMMUTABLE, is_code, package_of

STOCK = frozenset({"canter", "gymnasium", "ale_py", "stable_baselines3", "sb3_contrib"})
_STATELESS = (
    {"numpy", "torch", "cv2", "numba", "gym", "shimmy", "mujoco", "Box2D", "pygame", "matplotlib", "tqdm", "rich"}
    | STOCK
    | TABLES
    | sys.stdlib_module_names
) - {"__main__"}
_MAX_FUNCTIONS = 2000


def is_stock(survey: Survey) -> bool:
    """Whether all of its code comes from libraries that are known to keep their state in attributes."""
    homes = {*map(package_of, survey.classes), *map(_home, survey.functions)}
    return homes <= STOCK | {"builtins", "numpy"}


def _home(code: Any) -> str:
    name = code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", None)
    if isinstance(code, functools.partial) or not isinstance(name, str):
        return "" if not isinstance(code, types.BuiltinFunctionType) else "builtins"
    return name.partition(".")[0]


def fingerprints(survey: Survey) -> dict[str, int | None]:
    """A checksum of each variable in reach, good within this process. None for one that cannot be read."""
    reach = _Reach()
    reach.pending += [(cls.__name__, cls) for cls in survey.classes]
    reach.pending += [("a function", function) for function in survey.functions]
    while reach.pending and len(reach.seen) < _MAX_FUNCTIONS:
        reach.visit(*reach.pending.pop())
    for cls in {type(table) for table in survey.tables}:
        reach.found[f"a {cls.__name__}"] = _fingerprint([table for table in survey.tables if type(table) is cls])
    return reach.found


def _fingerprint(value: Any) -> int | None:
    if hasattr(type(value), "__next__"):
        return None
    try:
        return zlib.crc32(pickle.dumps(value))  # which is never loaded
    except Exception:
        return None


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(code.co_names).union(*inner)


class _Reach:
    def __init__(self) -> None:
        self.found: dict[str, int | None] = {}
        self.seen: dict[int, Any] = {}
        self.pending: list[tuple[str, Any]] = []

    def visit(self, name: str, value: Any) -> None:
        if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            value = getattr(value, "__func__", None) or getattr(value, "fget", None) or getattr(value, "func", None)
        value = getattr(value, "__wrapped__", value) if type(value).__name__ == "_lru_cache_wrapper" else value
        if type(value) in IMMUTABLE or not is_code(value):
            is_descriptor = hasattr(type(value), "__get__") or package_of(type(value)) in ("numpy", "numba")
            if not is_inert(value) and not (is_descriptor and (callable(value) or hasattr(type(value), "__set__"))):
                self._note(name, _fingerprint(value))
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            self._visit_code(name, value)

    def _note(self, name: str, fingerprint: int | None) -> None:
        """Closures of one function have variables of one name, and so share an entry."""
        earlier = self.found.get(name, fingerprint)
        self.found[name] = None if earlier is None or fingerprint is None else max(earlier, fingerprint)

    def _visit_code(self, name: str, code: Any) -> None:
        if isinstance(code, functools.partial):
            self.pending += [(name, part) for part in (code.func, *code.args, *code.keywords.values())]
        elif isinstance(code, types.MethodType):
            self.pending.append((name, code.__func__))
            if not hasattr(code.__self__, "action_space") and code.__self__ is not _global_owner(code):
                self.pending.append((f"the owner of {code.__qualname__}", code.__self__))
        elif isinstance(code, types.BuiltinFunctionType) and hasattr(type(code.__self__), "__next__"):
            self.found[name] = None
        elif isinstance(code, type):
            for base in code.__mro__:
                if package_of(base) not in _STATELESS:
                    members = [(key, value) for key, value in vars(base).items() if _is_own_member(key, value)]
                    self.pending += [(f"{base.__name__}.{key}", value) for key, value in members]
        elif _home(code) in _STATELESS:
            return
        elif isinstance(code, types.FunctionType):
            self._visit_function(code)
        elif not isinstance(code, types.ModuleType) or not str(vars(code).get("__file__") or ".py").endswith(".py"):
            self.found[f"the extension module {_home(code)}"] = None

    def _visit_function(self, function: types.FunctionType) -> None:
        names, spaces = _names(function.__code__), [function.__globals__]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is empty
                if not hasattr(type(cell.cell_contents), "step"):  # an environment, whose attributes are seen to
                    self.pending.append((f"{name} in {function.__qualname__}", cell.cell_contents))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.pending += [(f"a default of {function.__qualname__}", v) for v in defaults if type(v) not in IMMUTABLE]
        self.pending += [(f"{function.__qualname__}.{key}", value) for key, value in vars(function).items()]
        for space in spaces:  # `module.variable` is two names
            for name in names & space.keys():
                value = space[name]
                self.pending.append((f"{space.get('__name__')}.{name}", value))
                is_followed = isinstance(value, types.ModuleType) and _home(value) not in _STATELESS
                if is_followed and not any(vars(value) is known for known in spaces):
                    spaces.append(vars(value))


def _global_owner(method: types.MethodType) -> Any:
    """The hidden generator behind `from random import choice`, if that is what this is."""
    return getattr(sys.modules.get(_home(method.__func__)), "_inst", None)


def _is_own_member(name: str, value: Any) -> bool:
    return isinstance(value, types.FunctionType) or not (name.startswith(("__", "_abc_")) or name in _DESCRIPTIONS)


_DESCRIPTIONS = ("metadata", "spec", "observation_space", "action_space")
