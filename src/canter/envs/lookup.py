"""Finding a wrapper in a stack of them. Stable-Baselines3's classes count as canter's of the same name."""

import sys
from typing import Any, TypeVar

import gymnasium as gym

Wrapper = TypeVar("Wrapper")
_LIBRARIES = ("canter.", "stable_baselines3.")


def is_kind(value: Any, kind: type) -> bool:
    """`isinstance`, extended to a class's namesake in the other library, which need not be imported."""
    if isinstance(value, kind):
        return True
    return kind.__module__.startswith(_LIBRARIES) and any(
        base.__name__ == kind.__name__ and base.__module__.startswith(_LIBRARIES) for base in type(value).__mro__
    )


def introduce_to_peer(env: Any) -> None:
    """Has Stable-Baselines3, if it is imported, take a VecEnv of canter's for its own class of the same name.

    Code that is built on it asks `isinstance`: its `EvalCallback` would pass over our `VecNormalize` without a word.
    """
    theirs = getattr(sys.modules.get("stable_baselines3.common.vec_env"), "__dict__", {})
    for ours in (base for layer in vec_layers(env) for base in type(layer).__mro__):
        if ours.__module__.startswith("canter.") and ours.__name__ in theirs:
            theirs[ours.__name__].register(ours)


def unwrap_wrapper(env: gym.Env, wrapper_class: type[Wrapper]) -> Wrapper | None:
    """The outermost Gymnasium wrapper of this class around `env`, or None."""
    layer: Any = env
    while isinstance(layer, gym.Wrapper) and not is_kind(layer, wrapper_class):
        layer = layer.env
    return layer if isinstance(layer, gym.Wrapper) else None  # type: ignore[return-value]


def is_wrapped(env: gym.Env, wrapper_class: type[gym.Wrapper]) -> bool:
    """Whether `env` has a Gymnasium wrapper of this class."""
    return unwrap_wrapper(env, wrapper_class) is not None


def vec_layers(env: Any) -> list[Any]:
    """A vector environment's wrappers from the outside in, then the environment under them."""
    layers = [env]
    while (inner := getattr(layers[-1], "__dict__", {}).get("venv")) is not None:
        layers.append(inner)
    return layers


def unwrap_vec_wrapper(env: Any, vec_wrapper_class: type[Wrapper]) -> Wrapper | None:
    """The outermost VecEnv wrapper of this class, or None."""
    return next((layer for layer in vec_layers(env) if is_kind(layer, vec_wrapper_class)), None)


def is_vecenv_wrapped(env: Any, vec_wrapper_class: type) -> bool:
    """Whether a vector environment has a wrapper of this class."""
    return unwrap_vec_wrapper(env, vec_wrapper_class) is not None
