"""Pickles that bring along what they need of the user's script, so that no worker has to run it."""

import io
import pickle
import sys
from functools import partial
from types import FunctionType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from canter.experiment.errors import described

_SCRIPT = "__main__"


class _Pickler(cloudpickle.Pickler):
    """Notes which of the script's classes and functions it copies."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.named: dict[str, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        is_definition = issubclass(type(obj), type | FunctionType) and getattr(obj, "__module__", None) == _SCRIPT
        if is_definition and vars(sys.modules[_SCRIPT]).get(name := obj.__name__) is obj:
            self.named[name] = obj
        return super().reducer_override(obj)


def pack(value: Any) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    pickler.dump(dict(pickler.named))
    return file.getvalue()


def unpack(parcel: bytes) -> Any:
    """The script's definitions get their names in this process too: checkpoints and pickles find classes by name."""
    unpickler = pickle.Unpickler(io.BytesIO(parcel))
    value = unpickler.load()
    vars(sys.modules[_SCRIPT]).update(unpickler.load())
    return value


def pack_registry() -> dict[str, bytes]:
    """Each of Gymnasium's environments alone, so that one which cannot travel spoils only the jobs that make it."""
    parcels = {}
    for env_id, spec in gym.registry.items():
        entries = spec.entry_point, spec.vector_entry_point, *(each.entry_point for each in spec.additional_wrappers)
        names = [each.partition(":")[2] for each in entries if isinstance(each, str) and each.startswith("__main__:")]
        try:
            parcels[env_id] = pack((spec, [getattr(sys.modules[_SCRIPT], name) for name in names]))
        except Exception as error:
            parcels[env_id] = pack((_unusable(env_id, f"pickled ({described(error)})"), []))
    return parcels


def unpack_registry(parcels: dict[str, bytes]) -> None:
    for env_id, parcel in parcels.items():
        try:
            gym.registry[env_id] = unpack(parcel)[0]
        except Exception as error:
            gym.registry[env_id] = _unusable(env_id, f"loaded in the worker ({described(error)})")


def _unusable(env_id: str, reason: str) -> EnvSpec:
    return EnvSpec(env_id, partial(_refuse, f"The registration of {env_id} could not be {reason}."))


def _refuse(message: str, /, **_: Any) -> Any:
    raise RuntimeError(message)
