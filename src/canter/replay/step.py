"""One function of tensors, run by whichever back end can: recorded on first use, replayed while its guards hold."""

from __future__ import annotations

import functools
import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from canter.replay.aten import with_grad_mode
from canter.replay.calling import CPU as CPU
from canter.replay.calling import make_matcher, signature
from canter.replay.cuda.check import checked_replayer
from canter.replay.cuda.driver import has_graphs
from canter.replay.cuda.recording import DeviceRecording
from canter.replay.current import current, unseal
from canter.replay.disturbances import HeldSignals, garbage_collection
from canter.replay.history import StepHistory, name_of, refusal_key, standing_refusal
from canter.replay.noise import Noise
from canter.replay.record import Abandoned, Recording, Refusal
from canter.replay.replayer import Replayer, aligned, as_tensor
from canter.replay.safety.guards import Guards
from canter.replay.safety.probes import load_prober
from canter.replay.tree import map_leaves

if TYPE_CHECKING:
    from canter.replay.runtime import Runtime

SMALLEST_BORROWED = 1 << 14
"""Bytes. Copying a smaller input takes less time than finding its address."""

# When to stop recording again. The rule counts and never times, so a run makes the same choices each time.
MOST_CREDIT = 12.0
"""Recordings that a step may make in a row."""
CREDIT_PER_REPLAYED_PASS = 1 / 2_000
CREDIT_PER_EAGER_PASS = 1 / 50_000
MOST_SIGNATURES = 32
MOST_VARIANTS = 4
"""Programs kept for one signature, so that going back and forth between two modes records nothing."""
MOST_IDLE_BYTES = 1 << 28


class ReplayError(RuntimeError):
    """`backend="replay"` was asked for, and a step would have to run eagerly."""


@dataclass
class _Refused:
    """A recording that is not worth repeating until `guards` fail."""

    refusal: Refusal
    guards: Guards
    key: str


_EAGER_ONLY = {
    torch._C._len_torch_dispatch_stack: "a PyTorch dispatch mode is on",
    torch._C._len_torch_function_stack: "a PyTorch function mode, or a default device, is on",
    torch._C._is_any_autocast_enabled: "autocast is on",
    torch.is_anomaly_enabled: "anomaly detection is on",
}
"""Settings of the calling thread that only eager PyTorch can honour, by the function that tells."""


@functools.cache
def _compiler_problem() -> str | None:
    with HeldSignals().holding():
        try:
            load_prober()
        except Exception as error:
            return f"llvmlite cannot compile here ({type(error).__name__}: {error})"
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"canter runs eagerly, and so more slowly, because {problem}", RuntimeWarning, stacklevel=2)


_steps: weakref.WeakSet[Step] = weakref.WeakSet()


def _after_fork() -> None:
    """A thread that was in the middle of a step is gone."""
    for step in _steps:
        step._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Step:
    """Takes NumPy arrays, alone or in tuples and dicts, and gives the function tensors; returns new arrays likewise.

    Any other argument must be hashable, and is a constant of the program. Several threads may call one step.
    """

    def __init__(
        self, runtime: Runtime, name: str, function: Callable[..., Any], grad: bool, noise: Noise | None, borrow: bool
    ) -> None:
        self.runtime, self.name, self.function, self.grad, self.noise = runtime, name, function, grad, noise
        self._largest_copied = SMALLEST_BORROWED if borrow else math.inf
        self.recordings = 0
        self.outcome: Replayer | str | None = None
        """How the last call ran: by this program, or eagerly for this reason."""
        self._variants: dict[Any, list[Replayer | _Refused]] = {}
        self._usual: Replayer | None = None
        """The program that ran last, if no other of its signature would come before it. Trying it spares the key."""
        self._credit, self._passes = MOST_CREDIT, 1
        self._retried = False
        self._inherited: dict[Any, list[str]] = {}
        """Keys of programs that an earlier process had: by signature or, until that is met here, by its name."""
        self._lock = threading.RLock()
        _steps.add(self)

    def __call__(self, *args: Any, device: torch.device = CPU) -> Any:
        return self.run(args, device)

    def run(self, args: tuple[Any, ...], device: torch.device) -> Any:
        """The same as a call, which takes 0.3 µs longer to pass its arguments on."""
        if self.runtime.backend == "eager":
            self.outcome = 'backend="eager"'
            return self._run_eagerly(args, device)
        if device is not CPU and device != CPU:
            return self._call_on(device, args)
        with self._lock:
            variant: Any = self._usual
            if variant is None or (arrays := variant.match(args)) is None or not variant.guards.hold():
                key, arrays = signature(args)
                if (variant := self._find(key, args)) is None:
                    return self._record(key, args, arrays)
            if type(variant) is Replayer:
                self.outcome = variant
                self._credit += variant.passes * CREDIT_PER_REPLAYED_PASS
                return variant.call(*arrays)
        return self._fall_back(str(variant.refusal), args, device)

    def _call_on(self, device: torch.device, args: tuple[Any, ...]) -> Any:
        if not has_graphs(device):
            return self._fall_back(f"{device.type} runs eagerly", args, device)
        form, arrays = signature(args, device)
        with self._lock:
            variant: Any = next((each for each in self._variants.get((device, form), ()) if each.guards.hold()), None)
            if variant is None:
                return self._record((device, form), args, arrays, device)
            if type(variant) is Replayer:
                self.outcome = variant
                self._credit += variant.passes * CREDIT_PER_REPLAYED_PASS
                return variant.call(*arrays)
        return self._fall_back(str(variant.refusal), args, device)

    def _find(self, key: Any, args: tuple[Any, ...]) -> Replayer | _Refused | None:
        """The newest variant whose guards hold."""
        self._usual = None
        for age, variant in enumerate(self._variants.get(key, ())):
            if variant.guards.hold():
                if age == 0 and type(variant) is Replayer:
                    self._usual, variant.match = variant, variant.match or make_matcher(args)
                return variant
        return None

    def eagerly(self, reason: str, *args: Any, device: torch.device = CPU) -> Any:
        """A call that the caller knows cannot be recorded, for this reason."""
        return self(*args, device=device) if self.runtime.backend == "eager" else self._fall_back(reason, args, device)

    def _fall_back(self, reason: str, args: tuple[Any, ...], device: torch.device) -> Any:
        self.outcome = reason
        self.runtime.allow_fallback(self.name, reason)
        self._credit += self._passes * CREDIT_PER_EAGER_PASS
        return self._run_eagerly(args, device)

    def _run_eagerly(self, args: tuple[Any, ...], device: torch.device) -> Any:
        return map_leaves(_to_array, self._invoke(self.function, *self._to_tensors(args, device)))

    def _to_tensors(self, args: tuple[Any, ...], device: torch.device) -> Any:
        def convert(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return aligned(value) if type(value) is Tensor and value.layout == torch.strided else value
            tensor = as_tensor(value, copy=value.nbytes <= self._largest_copied)
            return tensor if device == CPU else tensor.to(device)

        return map_leaves(convert, args)

    def _invoke(self, function: Callable[..., Any], *args: Any) -> Any:
        unseal()
        outer = current.noise
        try:  # and not `supplying`, which Ctrl-C could leave half done
            current.noise = self.noise
            return with_grad_mode(self.grad, function, *args)
        finally:
            current.noise = outer

    def _record(self, key: Any, args: tuple[Any, ...], arrays: Sequence[Any], device: torch.device = CPU) -> Any:
        if setting := next((reason for is_on, reason in _EAGER_ONLY.items() if is_on()), None):
            return self._fall_back(setting, args, device)
        if problem := _compiler_problem():
            self.runtime.allow_fallback(self.name, problem)
            _warn_once(problem)
            return self._fall_back(problem, args, device)
        inherited = self._inherit(key)
        if not inherited and not self._pay_for_recording(key):
            return self._settle(key, args, device)
        self.recordings += 1
        self.runtime.recordings += 1

        start, strict = time.perf_counter(), self.runtime.backend == "replay"
        recording = Recording(strict) if device == CPU else DeviceRecording(strict, device)
        with recording.signals.holding(), garbage_collection.stopped(), torch.inference_mode(False):
            result = self._trace(recording, args)
            is_whole = not (recording.refusal or recording.was_restored)
            replayer = self._compile(recording, result, args, arrays) if is_whole else None
        self.runtime.compile_seconds += time.perf_counter() - start
        if replayer is None:
            return self._finish_refused(key, recording, result, args)

        if refused := standing_refusal(inherited, recording.inspector.reach):
            refusal = Refusal("it could not be recorded before the run was resumed")
            self._keep_refusal(key, refusal, recording, refused)
            return self._fall_back(str(refusal), args, device)
        if replayer.program.key in inherited:
            inherited.remove(replayer.program.key)
            self._credit += replayer.passes * CREDIT_PER_REPLAYED_PASS
        elif inherited:
            inherited.clear()
            if not self._pay_for_recording(key):
                return self._settle(key, args, device)
        for setting_now in (*_EAGER_ONLY, torch.get_default_dtype):
            replayer.guards.result(setting_now)
        self._keep(key, replayer)
        self.outcome, self._passes = replayer, replayer.passes
        return replayer.call(*arrays)

    def _pay_for_recording(self, key: Any) -> bool:
        """False if there is too little credit. The first recording of a signature is free."""
        self._credit = min(self._credit, MOST_CREDIT)
        if key in self._variants or len(self._variants) >= MOST_SIGNATURES:
            if self._credit < 1:
                return False
            self._credit -= 1
        return True

    def _settle(self, key: Any, args: tuple[Any, ...], device: torch.device) -> Any:
        stale = "something" if key in self._variants else "the shape of its input"
        if variants := self._variants.get(key):
            stale = variants[0].guards.last_change()
        return self._fall_back(f"{stale} changes too often for recording again to pay", args, device)

    def _finish_refused(self, key: Any, recording: Recording, result: Any, args: tuple[Any, ...]) -> Any:
        if recording.refusal is None:  # it raised, perhaps only because iterations were skipped: eager code will tell
            self.outcome = "it raised an error while it was being recorded"
            result = self._run_eagerly(args, recording.device)
            self._keep_refusal(key, Refusal(self.outcome), recording)
            return result

        if recording.refusal.may_pass and not self._retried:
            self._retried = True
        else:
            self._keep_refusal(key, recording.refusal, recording)
        if recording.was_restored:
            return self._fall_back(str(recording.refusal), args, recording.device)
        self.outcome = str(recording.refusal)
        return map_leaves(_to_array, result)

    def _keep_refusal(self, key: Any, refusal: Refusal, recording: Recording, known_as: str | None = None) -> None:
        reach = recording.inspector.reach
        variant = _Refused(refusal, reach.structure(), known_as or refusal_key(reach))
        self._keep(key, variant)
        if inherited := self._inherited.get(key):
            inherited.remove(variant.key) if variant.key in inherited else inherited.clear()

    def history(self) -> StepHistory:
        programs: dict[str, list[str]] = {}
        with self._lock:
            for key, variants in reversed(self._variants.items()):
                name = key if type(key) is str else name_of(key)
                while name in programs:  # an older signature with other objects of the same classes
                    name += "'"
                alive = [variant for variant in variants if variant.guards.may_hold_again()]
                keys = [variant.program.key if isinstance(variant, Replayer) else variant.key for variant in alive]
                programs[name] = [*keys, *self._inherited.get(key, ())][:MOST_VARIANTS]
            return {"credit": self._credit, "passes": self._passes, "programs": dict(reversed(programs.items()))}

    def continue_from(self, history: StepHistory) -> None:
        self._credit, self._passes = history["credit"], history["passes"]
        self._usual, self._variants = None, {name: [] for name in history["programs"]}
        self._inherited = {name: list(keys) for name, keys in history["programs"].items() if keys}

    def _inherit(self, key: Any) -> list[str]:
        """The keys of the programs for this signature that were lost with an earlier process."""
        is_awaited = key not in self._variants and any(type(other) is str for other in self._variants)
        if is_awaited and (name := name_of(key)) in self._variants:
            self._variants[key], self._inherited[key] = self._variants.pop(name), self._inherited.pop(name, [])
        return self._inherited.get(key, [])

    def _trace(self, recording: Recording, args: tuple[Any, ...]) -> Any:
        """Runs the function under `recording`. If that cannot finish as eager code would, all that it did is undone."""
        arrays = map_leaves(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, args)
        tensors = self._to_tensors(arrays, recording.device)
        try:
            return self._invoke(recording.run, self.function, tensors, self._largest_copied)
        except BaseException as error:
            if recording.finishes_eagerly or (isinstance(error, Exception) and not recording.ahead):
                raise
            recording.restore()
            recording.inspector.reach.guards.roll_back()
            if not isinstance(error, Abandoned | Exception):
                raise
            return None

    def _compile(
        self, recording: Recording, result: Any, args: tuple[Any, ...], arrays: Sequence[Any]
    ) -> Replayer | None:
        recording.restore()
        if isinstance(recording, DeviceRecording):
            return checked_replayer(recording, result, arrays, lambda: self._run_eagerly(args, recording.device))
        try:
            return Replayer(recording, result)
        except Exception as error:
            recording.refusal = Refusal(f"a step could not be compiled ({type(error).__name__}: {error})")
            if self.runtime.backend == "replay":
                raise ReplayError(f"{self.name}: {recording.refusal}") from error
            _warn_once(str(recording.refusal))
            return None

    def _keep(self, key: Any, variant: Replayer | _Refused) -> None:
        """Stores `variant`, and drops the oldest others that exceed a limit."""
        self._usual = None
        self._variants[key] = [variant, *self._variants.pop(key, [])[: MOST_VARIANTS - 1]]
        if len(self._variants) > MOST_SIGNATURES:
            oldest = next(iter(self._variants))
            del self._variants[oldest]
            self._inherited.pop(oldest, None)
        idle = 0
        for variants in reversed(self._variants.values()):
            for other in [old for old in variants if type(old) is Replayer and old is not variant]:
                idle += other.program.nbytes
                if idle > MOST_IDLE_BYTES:
                    variants.remove(other)


class Shortcut:
    """`step(*constants, array)`, for arrays of one form. While a seal lasts, it goes straight to the program."""

    def __init__(self, step: Step, *constants: Any) -> None:
        self.step, self._constants = step, constants
        self._seal: object = self
        self._program: Callable[[np.ndarray], Any]
        self._earns = 0.0

    def __call__(self, array: Any, device: torch.device) -> Any:
        step = self.step
        if self._seal is current.seal:
            step._credit += self._earns
            return self._program(array)
        result = step.run((*self._constants, array), device)
        if current.seal is not None and type(step.outcome) is Replayer and type(array) is np.ndarray:
            self._seal, self._program = current.seal, step.outcome.call
            self._earns = step.outcome.passes * CREDIT_PER_REPLAYED_PASS
        return result


def _to_array(value: Any) -> Any:
    return value.numpy(force=True).copy() if isinstance(value, Tensor) else value
