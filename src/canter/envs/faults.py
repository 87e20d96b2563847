"""Numbers that must not be learned from: how to notice them quickly, and the error that says where they came from."""

from typing import Any

import numpy as np

from canter.envs.structure import Path, describe

_LARGEST = np.finfo(np.float32).max
_LONGEST_SCANNED = 1024
"""Elements. Up to about here, looking at bytes is quicker than calling NumPy."""
_TOP_BYTES = {
    np.dtype(code): (slice(size - 1, None, size), bytes(128 * (byte & 127 >= least) for byte in range(256)))
    for code, size, least in (("<f4", 4, 0x7F), ("<f8", 8, 0x47))
}
"""Where the bytes with a float's exponent lie, and a table that takes them out of ASCII if it may be too large."""


class BadStepError(ValueError):
    """An observation or a reward is not finite, or has the wrong shape. Each layer fills in what it knows.

    :ivar env: the index of the environment, or None if the whole batch is at fault.
    :ivar step: the model's `num_timesteps` with that step counted, or None outside training.
    :ivar key: the keys and indices that lead to the part of a Dict or Tuple observation.
    """

    def __init__(self, problem: str, env: int | None = None, key: Path = (), detail: str = "", who: str = "") -> None:
        super().__init__(problem)
        self.problem, self.env, self.key, self.detail, self.who = problem, env, key, detail, who
        self.step: int | None = None
        self.verb, self.when = "returned", "at"
        self.advice = "check the environment with canter.common.env_checker.check_env."

    def __str__(self) -> str:
        who = self.who or ("the vector environment" if self.env is None else f"env {self.env}")
        when = "" if self.step is None else f" {self.when} step {self.step:,}"
        advice = self.advice[0].upper() + self.advice[1:]
        if self.step is not None:
            advice = f"The weights are untouched; {self.advice}"
        return f"{who} {self.verb} {self.problem}{when}{self.detail and ': '}{self.detail}. {advice}"


def is_finite(array: np.ndarray) -> bool:
    """Whether it holds only real numbers that are finite, and stay so as the float32 that networks work in."""
    top = _TOP_BYTES.get(array.dtype)
    if top and array.size <= _LONGEST_SCANNED and array.tobytes()[top[0]].translate(top[1]).isascii():
        return True
    if array.dtype.kind != "f":
        return array.dtype.kind in "biu"
    return not array.size or bool(array.min() >= -_LARGEST and array.max() <= _LARGEST)


def not_finite(batch: np.ndarray, noun: str, key: Path = (), env: int | None = None, root: str = "obs") -> BadStepError:
    """The error for the first bad number in a batch, [env, ...], or in the one value of `env`."""
    place = tuple(np.argwhere(~(np.abs(batch) <= _LARGEST))[0].tolist())
    value = float(batch[place])
    if env is None:
        env, place = place[0], place[1:]
    kind = "a NaN" if value != value else "an infinite" if np.isinf(value) else "an overflowing"
    name = describe(key, root) + (str(list(place)) if place else "")
    detail = f"{'it' if name == 'obs' else name} is {value:g}" + ("" if value != value else ", beyond float32's range")
    is_telling = name != "obs" or np.isfinite(value)
    return BadStepError(f"{kind} {noun}", env, key, detail if is_telling else "")


def not_numbers(batch: np.ndarray, noun: str, key: Path = (), env: int | None = None) -> BadStepError | None:
    """The error for the first item that is no number, such as None, in a batch or in the one value of `env`."""
    for place, item in np.ndenumerate(batch):
        if not isinstance(item, int | float | np.number | np.bool_):
            detail = f"{describe(key) if key else 'it'} holds {item!r:.80}, which is not a number"
            return BadStepError(f"an unusable {noun}", place[0] if env is None and place else env, key, detail)
    return None


def misshapen(noun: str, found: Any, wanted: tuple[int, ...], key: Path = (), env: int | None = None) -> BadStepError:
    problem = f"{'an' if noun[0] in 'aeiou' else 'a'} {noun} of the wrong shape"
    return BadStepError(problem, env, key, f"{describe(key) if key else 'it'} is {found}, and should be {wanted}")


def as_reward(reward: Any, env: int | None = None) -> float:
    """A reward that `float` has refused, if it is one number all the same."""
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError, OverflowError, RuntimeError):
        shape = getattr(reward, "shape", None)
        detail = f"it has shape {tuple(shape)}" if shape else f"it is {reward!r:.80}"
        raise BadStepError("an unusable reward", env, detail=f"{detail}, and should be one number") from None


def check_cast(value: Any, dtype: Any, key: Path = (), env: int | None = None) -> None:
    """Call before a batch, or the observation of `env`, is cast to `dtype`: as an integer, a NaN looks like data."""
    if dtype.kind in "biu" and type(value) is not int:
        array = np.asarray(value)
        if array.dtype.kind == "f" and not is_finite(array):
            raise not_finite(array, "observation", key, env)


def for_statistics(batch: Any, shape: tuple[int, ...], stand_in: Any, noun: str, key: Path = ()) -> Any:
    """`batch` with `stand_in` for each number that would ruin a running mean for good. A wrong shape is an error."""
    array = batch if type(batch) is np.ndarray else np.asarray(batch)
    if array.shape != shape:
        if not same_shape(array.shape, shape):
            raise misshapen(noun, array.shape, shape, key)
        array = array.reshape(shape)
    if array.dtype.hasobject:
        if fault := not_numbers(array, noun, key):
            raise fault
        array = array.astype(np.float64)
    return array if is_finite(array) else np.where(np.abs(array) <= _LARGEST, array, stand_in)


def same_shape(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes agree but for leading axes of length one, so that nothing is broadcast."""
    rank = max(len(found), len(wanted))
    return (1,) * (rank - len(found)) + found == (1,) * (rank - len(wanted)) + wanted
