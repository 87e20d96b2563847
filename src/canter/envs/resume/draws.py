"""The process's own random generators as arrays of words.

Others draw from them between an environment's steps, so playing its steps again needs their state before each.
"""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = ("numpy", "python", "torch")
_TWISTER = 624


def read_words(name: str) -> np.ndarray:
    if name == "torch":
        return torch.get_rng_state().numpy().view(np.uint32)
    if name == "python":
        _, words, gauss = random.getstate()
        return _joined(words[:_TWISTER], words[_TWISTER], gauss)
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return np.zeros(0, np.uint32)
    return _joined(state["state"]["key"], state["state"]["pos"], state["gauss"] if state["has_gauss"] else None)


def _joined(key: Any, position: int, gauss: float | None) -> np.ndarray:
    words = np.empty(_TWISTER + 4, np.uint32)
    words[:_TWISTER], words[_TWISTER], words[_TWISTER + 1] = key, position, gauss is not None
    words[-2:].view(np.float64)[0] = gauss or 0.0
    return words


def write_words(name: str, words: np.ndarray) -> None:
    if name == "torch":
        torch.set_rng_state(torch.from_numpy(words.view(np.uint8).copy()))
        return
    position, has_gauss = min(int(words[_TWISTER]), _TWISTER), int(words[_TWISTER + 1])
    gauss = float(words[-2:].view(np.float64)[0])
    if name == "python":
        random.setstate((random.Random.VERSION, (*words[:_TWISTER].tolist(), position), gauss if has_gauss else None))
    else:
        np.random.set_state(("MT19937", words[:_TWISTER], position, has_gauss, gauss))


def difference(words: np.ndarray, earlier: np.ndarray | None) -> tuple[Any, np.ndarray]:
    """(places, words) of the few that have changed, or (None, all words). A draw mostly moves only the position."""
    if earlier is not None and len(places := np.flatnonzero(words != earlier)) <= 8:
        return places.astype(np.uint16), words[places]
    return None, words
