"""From LLVM text to a function that can be called, through the disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
import weakref
from typing import Any

from canter.replay import cache
from canter.replay.emit import ENTRY, THREADS
from canter.replay.target import Target

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32)  # such calls release the GIL
_lock = threading.RLock()


@functools.cache
def _llvm() -> Any:
    with _lock:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    return llvm


def _before_fork() -> None:
    """Waits until no thread is inside LLVM, compiling or freeing code: the child would find its locks held for ever."""
    _lock.acquire()
    _held_for_fork.callback(_lock.release)
    if _llvm.cache_info().currsize:
        _held_for_fork.enter_context(_llvm().ffi.lib._lock)


def _after_fork() -> None:
    _held_for_fork.pop_all().close()


_held_for_fork = contextlib.ExitStack()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def llvm_version() -> tuple[int, ...]:
    return _llvm().llvm_version_info


@functools.cache
def host_target() -> Target:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform; the processor's name still implies most
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _machine(target: Target) -> Any:
    """Code for Windows is compiled as for Linux, and only its entry point follows the rules of Windows.

    llvmlite loads ELF there in any case. Under Windows' own name, a large stack frame would call `__chkstk`, and on
    arm64 LLVM would abort the process.
    """
    triple, features = target.triple, target.features
    if target.is_windows:
        triple = f"{triple.partition('-')[0]}-unknown-linux-gnu"
        if target.is_arm:
            features = f"{features},+reserve-x18".lstrip(",")  # Windows keeps its thread's data there
    kind = _llvm().Target.from_triple(triple)
    return kind.create_target_machine(cpu=target.cpu, features=features, opt=2, jit=True)


def object_code(text: str, target: Target) -> bytes:
    """Compiles a module for any target that LLVM has been initialised for."""
    llvm, machine = _llvm(), _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


class MachineCode:
    """A loaded module. Its memory is released with this object."""

    def __init__(self, key: str, code: bytes, target: Target) -> None:
        self.key = key
        llvm = _llvm()
        llvm.check_jit_execution()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address = self.address(ENTRY)
        if not address:
            raise RuntimeError("the compiled module has no entry point")
        self.run = _SIGNATURE(address)
        address = self.address(THREADS)
        self.most_threads: int = ctypes.CFUNCTYPE(ctypes.c_int32)(address)() if address else 1

    def address(self, function: str) -> int:
        """0 if the module has no such function."""
        return self._engine.get_function_address(function)


_loaded: weakref.WeakValueDictionary[str, MachineCode] = weakref.WeakValueDictionary()


def find(key: str, target: Target) -> MachineCode | None:
    """The code that has this key, if this process or the cache has it."""
    with _lock:
        machine_code = _loaded.get(key)
        if machine_code is None and (code := cache.read_entry(key)) is not None:
            machine_code = _loaded[key] = MachineCode(key, code, target)
        return machine_code


def load(text: str, target: Target) -> tuple[MachineCode, bool]:
    """The module's code, and whether it had been compiled before, in this process or another."""
    key = hashlib.sha256(f"{llvm_version()} {target}\n{text}".encode()).hexdigest()
    with _lock:
        if machine_code := find(key, target):
            return machine_code, True
        code = object_code(text, target)
        cache.write_entry(key, code)
        machine_code = _loaded[key] = MachineCode(key, code, target)
        return machine_code, False
