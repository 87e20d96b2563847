"""Every public name of the peers, found by introspection, is at the same path here and is called in the same way."""

import ast
import enum
import importlib
import inspect
import pkgutil
import types
import typing
from pathlib import Path

import pytest

PEERS = ("stable_baselines3", "sb3_contrib")
MODULES = [
    name
    for peer in PEERS
    for name in (peer, *(m.name for m in pkgutil.walk_packages(importlib.import_module(peer).__path__, f"{peer}.")))
]
ADDED = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
ABSENT = object()
DIFFERENT = {"RecurrentRolloutBuffer._get_samples", "RecurrentDictRolloutBuffer._get_samples"}
"""Private, and with an argument for padding by episode, which canter does not do."""


def from_peer(thing):
    return (getattr(thing, "__module__", None) or "").startswith(PEERS)


def public_names(module):
    """What a module defines or lists in `__all__`. One that defines no class or function is there for its imports."""
    names = set(getattr(module, "__all__", ()))
    statements = ast.parse(Path(module.__file__).read_text()).body
    defined = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names.update(target.id for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith(PEERS) and not defined:
            names.update(alias.asname or alias.name for alias in node.names)
    return sorted(name for name in names | defined if name[0] != "_" and is_interface(getattr(module, name), name))


def is_interface(value, name):
    """Not a type variable, nor the path from which a peer reads its own version."""
    return not isinstance(value, typing.TypeVar) and name != "version_file"


def parameters(function):
    """Name, kind and default of each. A default that is a class is compared by its name."""
    found = inspect.signature(function).parameters.values()
    if inspect.isclass(function) and [each.name for each in found] == ["args", "kwargs"]:
        # Early releases of Python 3.11 show an inherited `__new__`, even where an `__init__` is nearer.
        found = list(inspect.signature(function.__init__).parameters.values())[1:]
    return [(each.name, each.kind, getattr(each.default, "__name__", each.default)) for each in found]


def call_gaps(ours, theirs, label):
    if not callable(ours):
        yield f"{label} cannot be called"
        return
    expected = parameters(theirs)
    kept = [each for each in parameters(ours) if each[1] not in ADDED or each in expected]
    if label.rpartition(".")[2].startswith("_"):  # a hook for subclasses may have more, if they are optional
        kept = kept[: len(expected)] + [each for each in kept[len(expected) :] if each[2] == "_empty"]
    if [kind for _, kind, _ in expected[1:2]] == [inspect.Parameter.VAR_POSITIONAL] and kept != expected:
        # The peer's method hands `*args` on to its base class, whose arguments ours may spell out.
        expected = [each for each in expected if each[1] is inspect.Parameter.KEYWORD_ONLY]
        kept = [each for each in kept if each in expected]
    if kept != expected and label not in DIFFERENT:
        yield f"{label} takes {describe(kept)}, not {describe(expected)}"


def describe(found):
    return "(" + ", ".join(name if default == "_empty" else f"{name}={default!r}" for name, _, default in found) + ")"


def class_gaps(ours, theirs, label):
    if not inspect.isclass(ours):
        yield f"{label} is not a class"
        return
    if issubclass(theirs, enum.Enum):
        if {each.name: each.value for each in ours} != {each.name: each.value for each in theirs}:
            yield f"{label} has other members"
        return
    if not issubclass(theirs, Exception) or from_peer(theirs.__init__):
        yield from call_gaps(ours, theirs, label)
    for name, member in inspect.getmembers(theirs):
        owner = next((base for base in theirs.__mro__ if name in vars(base)), None)
        mine = getattr(ours, name, ABSENT)
        if name.startswith("__") or not from_peer(owner) or (name.startswith("_") and mine is ABSENT):
            continue
        if mine is ABSENT:
            yield f"{label}.{name} is missing"
        elif inspect.isroutine(member) and from_peer(member):
            yield from call_gaps(mine, member, f"{label}.{name}")
        elif name == "policy_aliases" and set(member) - set(mine):
            yield f"{label} lacks the policies {set(member) - set(mine)}"


def gaps(peer, module):
    """A line for each way in which `module` falls short of `peer`."""
    for name in public_names(peer):
        ours, theirs = getattr(module, name, ABSENT), getattr(peer, name)
        if ours is ABSENT:
            yield f"{name} is missing"
        elif inspect.isclass(theirs) and from_peer(theirs):
            yield from class_gaps(ours, theirs, name)
        elif inspect.isfunction(theirs):
            yield from call_gaps(ours, theirs, name)
        elif isinstance(theirs, int | float | str | list) and ours != theirs:
            yield f"{name} is {ours!r}, not {theirs!r}"


@pytest.mark.parametrize("name", MODULES)
def test_a_peers_module_is_here_with_all_its_names_and_signatures(name):
    ours = importlib.import_module(".".join(["canter", *name.split(".")[1:]]))
    assert list(gaps(importlib.import_module(name), ours)) == []


def test_the_walk_finds_the_peers_names():
    assert len(MODULES) > 100
    assert sum(len(public_names(importlib.import_module(name))) for name in MODULES) > 400


def test_each_kind_of_gap_is_noticed():
    class Noise:
        def __init__(self, sigma, mean, dtype=None): ...

    noise = importlib.import_module("stable_baselines3.common.noise")
    found = "\n".join(gaps(noise, types.SimpleNamespace(NormalActionNoise=Noise)))
    for gap in ("ActionNoise is missing", "NormalActionNoise takes (sigma, mean", "NormalActionNoise.reset is missing"):
        assert gap in found
