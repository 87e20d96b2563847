"""The state of random generators of every kind, the process's own among them."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from canter.store.decode import check_generator_position
from canter.store.encode import BIT_GENERATORS

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def is_generator(value: Any) -> bool:
    if type(value) is np.random.Generator:
        return type(value.bit_generator) in BIT_GENERATORS.values()
    return type(value) in GENERATORS


def generator_state(generator: Any) -> Any:
    """Also of the modules `random` and `numpy.random`."""
    if type(generator) is np.random.Generator:
        return copy.deepcopy(generator)
    if type(generator) is torch.Generator:
        return generator.clone_state()
    if generator is random or type(generator) is random.Random:
        version, words, gauss = generator.getstate()
        return version, np.array(words, np.uint32), gauss
    return generator.get_state(legacy=False)


def restored_generator(state: Any, live: Any) -> Any:
    """`live` in that state or, if it is not a generator of that kind, a new one."""
    if type(state) is np.random.Generator:
        if type(live) is not type(state) or type(live.bit_generator) is not type(state.bit_generator):
            return copy.deepcopy(state)
        live.bit_generator.state = state.bit_generator.state
    elif type(state) is torch.Generator:
        if type(live) is not type(state) or live.device != state.device:
            return state.clone_state()
        live.set_state(state.get_state())
    elif type(state) is tuple:
        live = live if live is random or type(live) is random.Random else random.Random()
        live.setstate((state[0], tuple(state[1].tolist()), state[2]))
    else:
        check_generator_position(state)
        if live is not np.random and type(live) is not np.random.RandomState:
            live = np.random.RandomState(BIT_GENERATORS[state["bit_generator"]]())
        live.set_state(state)
    return live


def capture_global_generators() -> dict[str, Any]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = {"python": generator_state(random), "numpy": generator_state(np.random)}
    return states | {"torch": torch.get_rng_state(), "cuda": gpus}


def restore_global_generators(states: dict[str, Any]) -> None:
    restored_generator(states["python"], random)
    restored_generator(states["numpy"], np.random)
    torch.set_rng_state(states["torch"])
    if states["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


@contextlib.contextmanager
def global_generators_kept() -> Iterator[dict[str, Any]]:
    """Undoes whatever the block draws, and gives it the states from before."""
    states = capture_global_generators()
    try:
        yield states
    finally:
        restore_global_generators(states)
