"""A second device made of host memory, with the rules of a CUDA one. Importing this changes PyTorch for the process.

- Its tensors are plain ones, of PyTorch's spare device type. An operator refuses to mix them with the CPU's, and NumPy
  cannot read them.
- New memory holds rubbish, and freed memory is soon used again. What is allocated under capture stays in that pool.
- A capture runs nothing. A launch runs the captured operators on the same addresses, and owns none of them.
- Under capture, reading a value or copying to or from the host raises.
- Launches and copies of pinned memory happen late: when something waits for them.
"""

import collections
import ctypes
import functools
import math
import weakref

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack

from canter import replay
from canter.replay.cuda import driver
from canter.replay.tree import leaves_of, map_leaves

backend_registration._setup_privateuseone_for_python_backend("standin")
DEVICE, CPU = torch.device("standin", 0), torch.device("cpu")
aten = torch.ops.aten
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Machine:
    def __init__(self):
        self.pool = self.ordinary = collections.defaultdict(list)
        self.blocks, self.lent, self.returned = [], {}, []
        self.capturing = None
        self.stream, self.pinned = collections.deque(), []
        self.random_state = torch.Generator().manual_seed(0).get_state()
        self.counts = collections.Counter()
        self.tamper = None
        """Gets each captured list of (operator, work), and may spoil it."""

    def flush(self):
        while self.stream:
            self.stream.popleft()()

    def synchronise(self, what):
        if self.capturing is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {what}")
        self.counts["waits"] += 1
        self.flush()


machine = Machine()


def allocate(shape, strides, dtype):
    while machine.returned:
        _, pool, block = machine.lent.pop(id(machine.returned.pop()))
        pool[len(block)].append(block)
    nbytes = (1 + sum((n - 1) * step for n, step in zip(shape, strides))) * dtype.itemsize if math.prod(shape) else 0
    size = (nbytes // 64 + 1) * 64
    if free := machine.pool[size]:
        block = free.pop()
    else:
        machine.blocks.append(block := torch.empty(size, dtype=torch.uint8).numpy())
    if machine.capturing is None:
        machine.flush()
        block.fill(255)
    loan = block[:]
    reference = weakref.ref(loan, machine.returned.append)
    machine.lent[id(reference)] = reference, machine.pool, block
    capsule = dlpack.to_dlpack(torch.from_numpy(loan).view(dtype).as_strided(shape, strides))
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = dlpack.DLDeviceType.kDLExtDev
    tensor = torch._C._from_dlpack(capsule)
    return tensor if tensor.stride() == tuple(strides) else tensor.as_strided(shape, strides).data


def is_ours(value):
    return isinstance(value, Tensor) and not value.is_cpu


def on_host(value):
    """The same address, which it does not keep from being freed."""
    if not is_ours(value):
        return CPU if isinstance(value, torch.device) else value
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(alias, value.storage_offset(), value.shape, value.stride())


def execute(operator, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    with torch.random.fork_rng(devices=[], device_type="cuda"):
        torch.set_rng_state(machine.random_state)
        result = operator(*args, **kwargs)
        machine.random_state = torch.get_rng_state()
        return result


def check_placement(operator, args, kwargs):
    name = operator._schema.name
    for position, leaf in enumerate(leaves_of((args, kwargs))):
        if isinstance(leaf, Tensor) and leaf.is_cpu:
            is_scalar = not leaf.dim() and (torch.Tag.pointwise in operator.tags or "fill" in name)
            if position and name in ("aten::index", "aten::_index_put_impl_"):
                machine.synchronise("a copy of indices from the host")
            elif not is_scalar:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the CPU")
    has_mask = any(is_ours(leaf) and leaf.dtype is torch.bool for leaf in leaves_of(args[1:2]))
    is_indexing = name in ("aten::index", "aten::_index_put_impl_")
    if (
        has_mask
        if is_indexing
        else {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operator.tags}
    ):
        machine.synchronise(name)


def run_operator(operator, *args, **kwargs):
    check_placement(operator, args, kwargs)
    if not torch._C._should_allow_numbers_as_tensors(operator._schema.name.removeprefix("aten::")):
        kinds = [str(argument.type) for argument in operator._schema.arguments]
        args = [torch.as_tensor(arg) if kind == "Tensor" else arg for kind, arg in zip(kinds, args)]
    ours = [leaf for leaf in leaves_of((args, kwargs)) if is_ours(leaf)]
    outs = [leaf for leaf in leaves_of(kwargs) if is_ours(leaf) and operator._schema.is_mutable]
    hosts = {id(leaf): on_host(leaf) for leaf in ours}
    given = hosts | {id(out): torch.empty(0, dtype=out.dtype) for out in outs if not out.numel()}

    def operands(table):
        return map_leaves(lambda leaf: table[id(leaf)] if is_ours(leaf) else by_value(leaf), (args, kwargs))

    if machine.capturing is None:
        machine.flush()
        machine.counts["operators"] += 1
        returned = execute(operator, *operands(given))
    else:  # only to learn the shapes
        given = {key: torch.zeros_like(tensor) for key, tensor in given.items()}
        state, returned = machine.random_state, execute(operator, *operands(given))
        machine.random_state = state
    for out in outs:
        if (grown := given[id(out)]).shape != out.shape:
            out.set_(allocate(grown.shape, grown.stride(), grown.dtype))
            hosts[id(out)] = on_host(out).copy_(grown) if machine.capturing is None else on_host(out)
    originals, targets = {id(given[id(leaf)]): leaf for leaf in ours}, []

    def on_device(result):
        if not isinstance(result, Tensor) or id(result) in originals:
            targets.append(None)
            return originals.get(id(result), result)
        new = allocate(result.shape, result.stride(), result.dtype)
        targets.append(on_host(new))
        if machine.capturing is None:
            targets[-1].copy_(result)
        return new

    results = map_leaves(on_device, returned)
    if machine.capturing is not None:
        machine.capturing.append((operator, functools.partial(rerun, operator, *operands(hosts), targets)))
    return results


def by_value(leaf):
    return leaf.clone() if isinstance(leaf, Tensor) else on_host(leaf)


def rerun(operator, args, kwargs, targets):
    for target, result in zip(targets, leaves_of(execute(operator, args, kwargs))):
        if target is not None:
            target.copy_(result)


def copy(target, source, non_blocking=False):
    source = source if isinstance(source, Tensor) else torch.tensor(source)
    work = functools.partial(Tensor.copy_, on_host(target), on_host(source))
    host = next((tensor for tensor in (target, source) if tensor.is_cpu), None)
    if host is None and machine.capturing is not None:
        machine.capturing.append((aten.copy_.default, work))
    elif host is None:
        machine.flush()
        work()
    elif non_blocking and machine.capturing is None and any(host.data_ptr() in span for span in machine.pinned):
        machine.counts["pinned bytes"] += host.nbytes
        machine.stream.append(work)
    else:
        machine.synchronise("a copy to or from pageable memory")
        work()
    return target


def empty(size, dtype=None, memory_format=None, **_):
    model = torch.empty(size, dtype=dtype, memory_format=memory_format, device="meta")
    return allocate(model.shape, model.stride(), model.dtype)


def empty_strided(size, stride, dtype=None, **_):
    return allocate(size, stride, dtype or torch.get_default_dtype())


def resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == list(size) else tensor.set_(empty(size, tensor.dtype, memory_format))


def recurrent(operator, *args):
    """The fused cells that this would call exist for CUDA alone."""
    packing = args[1:2] if operator._overloadname == "data" else ()
    for leaf in leaves_of(args):
        if isinstance(leaf, Tensor) and leaf.is_cpu != any(leaf is sizes for sizes in packing):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got others")
    results = operator(*map_leaves(lambda leaf: leaf.cpu() if is_ours(leaf) else leaf, args))
    return tuple(result.to(DEVICE) for result in results)


@replay.trusted
def kernel(function):
    """A real kernel has no Python frames for a recording to inspect."""

    def hidden(*args, **kwargs):
        with replay.unrecorded():
            return function(*args, **kwargs)

    return hidden


_fallback, _library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(kernel(run_operator), "PrivateUse1")
_kernels = {aten.empty.memory_format: empty, aten.empty_strided.default: empty_strided}
_kernels |= {aten.copy_.default: copy, aten.resize_.default: resize}
_kernels[aten._has_compatible_shallow_copy_type.default] = lambda *_: True  # so `Module.to` keeps its parameters
for _operator in (aten.convolution.default, aten.convolution_backward.default, aten.native_layer_norm.default):
    _kernels[_operator] = functools.partial(run_operator, _operator)
for _operator in (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default),
):  # which touch no data
    _kernels[_operator] = functools.partial(_operator.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))
for _operator, _function in _kernels.items():
    _library.impl(_operator, kernel(_function), "PrivateUse1")
for _operator in (aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data):
    _library.impl(_operator, functools.partial(recurrent, _operator), "AutogradPrivateUse1")


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device != DEVICE:
        return clone(storage)
    return allocate((storage.nbytes(),), (1,), torch.uint8).untyped_storage().copy_(storage)


torch.UntypedStorage.clone = _clone_storage  # which would ask for an allocator in C++


class StandInDriver(driver.Driver):
    def pinned(self, nbytes):
        machine.blocks.append(block := torch.full((nbytes,), 255, dtype=torch.uint8))
        machine.pinned.append(range(block.data_ptr(), block.data_ptr() + nbytes))
        return block

    def wait(self):
        machine.synchronise("a wait")

    def free_bytes(self):
        return 1 << 30

    def random_state(self):
        return machine.random_state

    def set_random_state(self, state):
        machine.flush()  # a real launch reads the state at once
        machine.random_state = state

    def capture(self, works):
        machine.synchronise("another capture")
        machine.pool, launches = collections.defaultdict(list), []
        try:
            for work in works:
                machine.capturing = captured = []
                work()
                assert captured, "The CUDA Graph is empty."
                machine.counts["captured"] += len(captured)
                if machine.tamper:
                    machine.tamper(captured)
                launches.append(functools.partial(_launch, [work for _, work in captured]))
        finally:
            machine.pool, machine.capturing = machine.ordinary, None
        return launches


def _launch(works):
    machine.counts["launches"] += 1
    machine.stream.extend(works)


driver.DRIVERS[DEVICE.type] = StandInDriver
