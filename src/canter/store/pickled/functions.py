"""What a pickled function computes, if that is a straight line in its one argument.

Its bytecode is read and never run. Anything but numbers, the argument and the four operations of arithmetic makes the
function unknown, so that the answer is either certain or none.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from canter.ops.schedules import ConstantSchedule, LinearSchedule, Schedule
from canter.store.pickled.parse import Call, called, fields

Line = tuple[float, float]
"""The value at 0, and the slope."""
Version = tuple[int, int]

_PLAIN_FLAGS = 0x1 | 0x2 | 0x10 | 0x40 | 0x1000000 | 0x4000000  # which rules out generators and starred arguments
_OPERATORS = {0: "+", 5: "*", 10: "-", 11: "/", 13: "+", 18: "*", 23: "-", 24: "/"}
_LONGEST = 1000

_UP_TO_3_10 = {9: "skip", 20: "*", 23: "+", 24: "-", 27: "/", 83: "return", 100: "constant", 116: "global"}
_UP_TO_3_10 |= {124: "local", 136: "free"}
_3_11 = {0: "skip", 9: "skip", 83: "return", 100: "constant", 116: "global", 122: "operator", 124: "local"}
_3_11 |= {137: "free", 149: "skip", 151: "skip"}
_3_13 = {0: "skip", 30: "skip", 36: "return", 45: "operator", 62: "skip", 83: "constant", 84: "free", 85: "local"}
_3_13 |= {91: "global", 103: "return constant", 149: "skip"}
_3_14 = {0: "skip", 27: "skip", 35: "return", 44: "operator", 60: "skip", 82: "constant", 83: "free", 84: "local"}
_3_14 |= {86: "local", 92: "global", 94: "integer", 128: "skip"}
_OPCODES = {(3, 11): _3_11, (3, 12): _3_11 | {121: "return constant"}, (3, 13): _3_13, (3, 14): _3_14}


@dataclass(frozen=True)
class Function:
    """The nodes of a function that cloudpickle has written out.

    :ivar code: the arguments of its code object.
    :ivar free: the values that it closes over, by name and in order.
    """

    module: Any
    name: Any
    code: tuple[Any, ...]
    free: dict[str, Any]
    globals: dict[str, Any]


def read_function(node: Any) -> Function | None:
    """None for any other node."""
    if called(node) == "cloudpickle._fill_function":  # up to cloudpickle 1.4
        code, state = node.args[0].args[0].args, fields(node.args[1])
        cells = state["closure_values"].items if state["closure_values"] else []
        module, name, known = state["module"], state.get("qualname"), state["globals"]
    elif isinstance(node, Call) and node.setter and node.setter.name == "_function_setstate":
        code, state = node.args[0].args, fields(node.state[1])
        cells = [cell.args[0] if cell.args else None for cell in state["__closure__"] or ()]
        module, name, known = state["__module__"], state["__qualname__"], state["__globals__"]
    else:
        return None
    if len(cells) > _LONGEST:
        return None
    return Function(module, name, code, dict(zip(map(str.__str__, code[-2]), cells, strict=True)), fields(known))


def as_line(function: Function, python: Version | None, value_of: Callable[[Any], Any]) -> Schedule | None:
    """The function as a constant or linear schedule, or None.

    :param python: the release that wrote the bytecode. Up to 3.10 the code object's layout says enough.
    :param value_of: gives a node's value, or None.
    """
    code = function.code
    is_recent = len(code) == 18
    opcodes = _OPCODES.get(python or (0, 0)) if is_recent else _UP_TO_3_10 if len(code) in (15, 16) else None
    if opcodes is None:
        return None
    flags, instructions, constants, names, local_names = code[-11 if len(code) < 18 else -13 :][:5]
    instructions, first_free = value_of(instructions), len(local_names) if is_recent else 0
    if code[0] != 1 or flags & ~_PLAIN_FLAGS or code[-1] != () or len(instructions) > _LONGEST:
        return None

    def number(node: Any) -> Line:
        value = value_of(node)
        return (float(value) if isinstance(value, numbers.Real) else math.nan, 0.0)

    stack: list[Line] = []
    for opcode, argument in zip(instructions[::2], instructions[1::2]):
        action = opcodes.get(opcode)
        match _OPERATORS.get(argument) if action == "operator" else action:
            case "skip":
                pass
            case "local" if argument == 0:
                stack.append((0.0, 1.0))
            case "integer":
                stack.append((float(argument), 0.0))
            case "constant":
                stack.append(number(constants[argument]))
            case "free":
                stack.append(number([*function.free.values()][argument - first_free]))
            case "global":
                stack.append(number(function.globals.get(str.__str__(names[argument >> is_recent]))))
            case "+" | "-" | "*" | "/" as operator:
                stack[-2:] = [_combined(operator, *stack[-2:])]
            case "return":
                return _schedule(*stack.pop())
            case "return constant":
                return _schedule(*number(constants[argument]))
            case _:
                break
    return None


def _combined(operator: str, left: Line, right: Line) -> Line:
    """NaN, which spreads to the result, stands for whatever is not a line."""
    (a, b), (c, d) = left, right
    if operator in "+-":
        return (a + c, b + d) if operator == "+" else (a - c, b - d)
    if operator == "*" and 0 in (b, d):
        return a * c, a * d + b * c
    return (a / c, b / c) if operator == "/" and d == 0 and c != 0 else (math.nan, math.nan)


def _schedule(end: float, slope: float) -> Schedule | None:
    if not math.isfinite(end + slope):
        return None
    return LinearSchedule(end + slope, end, 1.0) if slope else ConstantSchedule(end)
