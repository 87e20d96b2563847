"""A small writer of LLVM's text form, in which a value is a scalar or a vector of any length.

Loops are vectorised here and not by LLVM. That makes its optimisation passes unnecessary, and they would be most of
the compile time. Nothing written here becomes a call into a C library, so the code has no symbols to resolve.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

Number = bool | int | float
_SCALARS = {
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}
_UNSIGNED = (torch.bool, torch.uint8)


def type_name(dtype: torch.dtype, lanes: int = 1) -> str:
    return _SCALARS[dtype] if lanes == 1 else f"<{lanes} x {_SCALARS[dtype]}>"


def _literal(value: Number, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return str(int(value))
    if dtype == torch.float32:
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    return "0x" + struct.pack(">d", value).hex()


class Value:
    """A register or a constant. Python's operators write the matching instruction."""

    __slots__ = ("code", "dtype", "lanes", "text")

    def __init__(self, code: Function, text: str, dtype: torch.dtype, lanes: int = 1) -> None:
        self.code, self.text, self.dtype, self.lanes = code, text, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __add__(self, other: Operand) -> Value:
        return self.code.binary("add", self, other)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Value:
        return self.code.binary("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return self.code.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.code.binary("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.code.binary("div", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.code.compare("lt", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.code.compare("lt", other, self)


Operand = Value | Number
Index = Value | int


class Function:
    """The text of one function's body."""

    def __init__(self, can_round: bool = False) -> None:
        self.can_round = can_round
        """Whether the processor rounds to whole numbers itself. Otherwise LLVM would call a library for that."""
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self._block = "entry"
        self._count = 0
        self._known: dict[str, Value] = {}

    # Plumbing

    def name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, text: str, dtype: torch.dtype, lanes: int = 1, *, pure: bool = True) -> Value:
        if pure and text in self._known:
            return self._known[text]
        value = Value(self, self.name("%v"), dtype, lanes)
        self.lines.append(f"{value.text} = {text}")
        if pure:
            self._known[text] = value
        return value

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def const(self, value: Number, dtype: torch.dtype = torch.int64) -> Value:
        return Value(self, _literal(value, dtype), dtype)

    def widen(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Value(self, f"splat ({value})", value.dtype, lanes)
        vector = type_name(value.dtype, lanes)
        first = self.emit(f"insertelement {vector} poison, {value}, i32 0", value.dtype, lanes)
        return self.shuffle(first, first, [0] * lanes)

    def _alike(self, *operands: Operand) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.const(x, dtype) for x in operands]
        lanes = max(value.lanes for value in values)
        return [self.widen(value, lanes) for value in values]

    # Arithmetic

    def binary(self, code: str, left: Operand, right: Operand) -> Value:
        a, b = self._alike(left, right)
        return self.emit(f"{'f' if a.dtype.is_floating_point else ''}{code} {a}, {b.text}", a.dtype, a.lanes)

    def compare(self, code: str, left: Operand, right: Operand) -> Value:
        a, b = self._alike(left, right)
        if a.dtype.is_floating_point:
            test = f"fcmp {'u' if code == 'ne' else 'o'}{code}"
        else:
            test = f"icmp {'' if code in ('eq', 'ne') else 'u' if a.dtype in _UNSIGNED else 's'}{code}"
        return self.emit(f"{test} {a}, {b.text}", torch.bool, a.lanes)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        a, b = self._alike(if_true, if_false)
        lanes = max(a.lanes, condition.lanes)
        operands = ", ".join(str(self.widen(value, lanes)) for value in (condition, a, b))
        return self.emit(f"select {operands}", a.dtype, lanes)

    def extreme(self, code: str, a: Value, b: Operand) -> Value:
        """The "max" or "min" of two numbers; NaN if either is."""
        chosen = self.select(a < b if code == "max" else a > b, b, a)
        if not a.dtype.is_floating_point or not isinstance(b, Value):
            return chosen
        return self.select(self.compare("ne", b, b), b, chosen)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        values = self._alike(*operands)
        first = values[0]
        symbol = f"@llvm.{name}.{'' if first.lanes == 1 else f'v{first.lanes}'}f{8 * first.dtype.itemsize}"
        self.declarations.add(f"declare {first.type} {symbol}({', '.join([first.type] * len(values))})")
        return self.emit(f"call {first.type} {symbol}({', '.join(map(str, values))})", first.dtype, first.lanes)

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder."""
        if isinstance(index, int):
            return divmod(index, divisor)
        return self.binary("udiv", index, divisor), self.binary("urem", index, divisor)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.intrinsic("fmuladd", a, b, c)

    def convert(self, instruction: str, value: Value, dtype: torch.dtype) -> Value:
        return self.emit(f"{instruction} {value} to {type_name(dtype, value.lanes)}", dtype, value.lanes)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        source = value.dtype
        if _SCALARS[source] == _SCALARS[dtype]:
            return Value(self, value.text, dtype, value.lanes)
        wider = dtype.itemsize > source.itemsize or source == torch.bool
        if source.is_floating_point and dtype.is_floating_point:
            return self.convert("fpext" if wider else "fptrunc", value, dtype)
        if source.is_floating_point:  # out of range, the result is unspecified as in C; freezing keeps it a number
            whole = self.convert("fptosi", value, torch.int64 if dtype == torch.int64 else torch.int32)
            return self.cast(self.emit(f"freeze {whole}", whole.dtype, whole.lanes), dtype)
        if dtype.is_floating_point:
            return self.convert("uitofp" if source in _UNSIGNED else "sitofp", value, dtype)
        return self.convert(("zext" if source in _UNSIGNED else "sext") if wider else "trunc", value, dtype)

    # Vectors

    def lane(self, vector: Value, position: int) -> Value:
        return vector if vector.lanes == 1 else self.emit(f"extractelement {vector}, i32 {position}", vector.dtype)

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = Value(self, "poison", scalars[0].dtype, len(scalars))
        for position, scalar in enumerate(scalars):
            result = self.emit(f"insertelement {result}, {scalar}, i32 {position}", result.dtype, result.lanes)
        return result

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Lanes of `a` followed by `b`, by position."""
        if a.lanes == 1 or len(picks) == 1:
            return self.vector([self.lane((a, b)[pick // a.lanes], pick % a.lanes) for pick in picks])
        mask = ", ".join([f"i32 {pick}" for pick in picks])
        return self.emit(f"shufflevector {a}, {b}, <{len(picks)} x i32> <{mask}>", a.dtype, len(picks))

    def resize(self, vector: Value, lanes: int, filler: Number = 0) -> Value:
        if vector.lanes == lanes:
            return vector
        padding = self.widen(self.const(filler, vector.dtype), vector.lanes)
        return self.shuffle(vector, padding, [min(position, vector.lanes) for position in range(lanes)])

    # Memory. Pointers are typed as 64-bit integers here, and only their text is used.

    def allocate(self, nbytes: int) -> str:
        """Memory on the stack. Only for the start of a function."""
        return self.emit(f"alloca i8, i32 {nbytes}, align 64", torch.int64, pure=False).text

    def prefetch(self, pointer: str, *, to_write: bool = False, soon: bool = True) -> None:
        """Any address will do. What is not needed `soon` stops at the second-level cache."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 {int(to_write)}, i32 {2 + soon}, i32 1)")

    def address(self, base: str, dtype: torch.dtype, offset: Operand) -> str:
        if not isinstance(offset, Value) and offset == 0:
            return base
        element = "i8" if dtype == torch.bool else _SCALARS[dtype]
        text = offset.text if isinstance(offset, Value) else offset
        return self.emit(f"getelementptr {element}, ptr {base}, i64 {text}", torch.int64).text

    def load(self, pointer: str, dtype: torch.dtype, lanes: int = 1) -> Value:
        if dtype == torch.bool:
            return self.compare("ne", self.load(pointer, torch.uint8, lanes), 0)
        return self.emit(f"load {type_name(dtype, lanes)}, ptr {pointer}, align 1", dtype, lanes, pure=False)

    def load_every(self, step: int, pointer: str, dtype: torch.dtype, lanes: int) -> Value:
        """Numbers that are `step` apart. Reads what lies between them too, and nothing beyond the last."""
        last = (lanes - 1) * step
        result, picks = self.load(pointer, dtype, lanes), [min(lane * step, lanes - 1) for lane in range(lanes)]
        for wanted in range(lanes, last + 1, lanes):
            start = min(wanted, last + 1 - lanes)
            for lane in range(lanes):
                if wanted <= lane * step < wanted + lanes:
                    picks[lane] = lanes + lane * step - start
            part = self.load(self.address(pointer, dtype, start), dtype, lanes)
            result, picks = self.shuffle(result, part, picks), list(range(lanes))
        return result

    def store(self, value: Value, pointer: str) -> None:
        value = self.cast(value, torch.uint8) if value.dtype == torch.bool else value
        self.lines.append(f"store {value}, ptr {pointer}, align 1")

    # Control

    def loop(
        self, start: Index, stop: Index, step: int, body: Callable[[Any, list[Value]], list[Value]], state: list[Value]
    ) -> list[Value]:
        """Runs `state = body(index, state)` over a range. The index is a plain int if there is only one.

        A range that is only known while running must not be empty.
        """
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            return body(start, state) if start < stop else state
        lanes, state = [value.lanes for value in state], [*map(self._in_registers, state)]
        head, before, known = self.name("loop"), self._block, dict(self._known)
        self.lines.append(f"br label %{head}")
        self.start_block(head)
        initial = [start if isinstance(start, Value) else self.const(start), *state]
        index, *carried = phis = [Value(self, self.name("%v"), value.dtype, value.lanes) for value in initial]
        position = len(self.lines)
        state = [*map(self._in_registers, body(index, [*map(self.resize, carried, lanes)]))]
        following = index + step
        self.lines[position:position] = [
            f"{phi.text} = phi {phi.type} [{first.text}, %{before}], [{later.text}, %{self._block}]"
            for phi, first, later in zip(phis, initial, [following, *state])
        ]
        self.lines.append(f"br {following < stop}, label %{head}, label %{head}.end")
        self.start_block(f"{head}.end")
        self._known = known
        return [*map(self.resize, state, lanes)]

    def _in_registers(self, vector: Value) -> Value:
        """Padded to a power of two. LLVM passes any other vector from block to block as separate scalars."""
        lanes = 1 << (vector.lanes - 1).bit_length()
        if lanes == vector.lanes:
            return vector
        unused = Value(self, "poison", vector.dtype, vector.lanes)
        return self.shuffle(vector, unused, [min(position, vector.lanes) for position in range(lanes)])

    def repeat(self, start: Index, stop: Index, step: int, body: Callable[[Any], object]) -> None:
        """Runs `body(index)` over a range, which may be empty."""

        def stateless(index: Index, _: list[Value]) -> list[Value]:
            body(index)
            return []

        if isinstance(start, int) and isinstance(stop, int):
            self.loop(start, stop, step, stateless, [])
        else:
            self.when(self.compare("lt", start, stop), lambda: self.loop(start, stop, step, stateless, []))

    def when(self, condition: Value, body: Callable[[], object]) -> None:
        label, known = self.name("when"), dict(self._known)
        self.lines.append(f"br {condition}, label %{label}, label %{label}.end")
        self.start_block(label)
        body()
        self.lines.append(f"br label %{label}.end")
        self.start_block(f"{label}.end")
        self._known = known

    def when_equal(self, index: Index, number: int, body: Callable[[], object]) -> None:
        if isinstance(index, Value):
            self.when(self.compare("eq", index, number), body)
        elif index == number:
            body()

    def return_unless(self, condition: Value, status: int) -> None:
        if condition.lanes > 1:
            bits = self.emit(f"bitcast {condition} to i{condition.lanes}", torch.int64)
            condition = self.emit(f"icmp eq i{condition.lanes} {bits.text}, -1", torch.bool)
        label = self.name("check")
        self.lines += [
            f"br {condition}, label %{label}, label %{label}.failed",
            f"{label}.failed:",
            f"ret i32 {status}",
        ]
        self.start_block(label)
