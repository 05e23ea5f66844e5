"""The one representation of a step, from its recording to its source.

A value is a row of `width` numbers for each sequence of the batch. An operand of width 1 is
broadcast. `Graph` keeps a normal form in which elementwise operations can be fused: a slice is
taken only of an argument or of a whole-row operation, and no elementwise operation reads a
concatenation.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

FUNCTIONS = (
    *("abs", "atan", "cos", "erf", "exp", "exp2", "expm1", "floor", "log", "log1p", "round"),
    *("round_to_float32", "sigmoid", "sin", "sqrt", "tanh"),
)
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
REDUCTIONS = ("sum", "max")
# These read whole rows, so their operands are computed by an earlier loop.
ROW_OPERATIONS = (*REDUCTIONS, "argmax", "matmul", "lookup", "materialize")
# Each part of a row gets its own copy of the code. A row of more parts, or of unequal ones, is
# first written to a buffer.
_MAX_FUSED_PARTS = 4
_BOOLEAN_OPERATIONS = (*COMPARISONS, "and", "or", "not")


class CellCompileError(Exception):
    """A valid step has to do without kernels. The message gives the cause and the fix."""


class UnsupportedError(Exception):
    """A step can't be compiled. The message continues a sentence whose subject is the step."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    graph: "Graph"
    index: int
    op: str
    operands: tuple["Value", ...]
    attributes: tuple[Any, ...]
    width: int

    def __repr__(self) -> str:
        return f"v{self.index}"

    @property
    def is_boolean(self) -> bool:
        """Whether it is a comparison's mask, which is never stored."""
        return self.op in _BOOLEAN_OPERATIONS

    def is_constant(self, number: float) -> bool:
        if self.op == "broadcast":
            return self.operands[0].is_constant(number)
        return self.op == "constant" and self.attributes[0] == number

    def __add__(self, other: "Operand") -> "Value":
        return self.graph.apply("add", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.graph.apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Operand") -> "Value":
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.graph.apply("sub", other, self)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.graph.apply("div", other, self)

    def __neg__(self) -> "Value":
        return self.graph.apply("neg", self)

    def __lt__(self, other: "Operand") -> "Value":
        return self.graph.apply("lt", self, other)

    def __le__(self, other: "Operand") -> "Value":
        return self.graph.apply("le", self, other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.graph.apply("gt", self, other)

    def __ge__(self, other: "Operand") -> "Value":
        return self.graph.apply("ge", self, other)

    def __and__(self, other: "Value") -> "Value":
        return self.graph.apply("and", self, other)

    def __or__(self, other: "Value") -> "Value":
        return self.graph.apply("or", self, other)

    # With these three, the steps of _core/cells.py take values in place of tensors.
    def sigmoid(self) -> "Value":
        return self.graph.apply("sigmoid", self)

    def tanh(self) -> "Value":
        return self.graph.apply("tanh", self)

    def relu(self) -> "Value":
        return self.graph.where(self <= 0, 0, self)


type Operand = Value | float


@dataclass(frozen=True, eq=False)
class CustomGradient:
    """The backward of an `autograd.Function`, as the attribute of a "custom" value.

    That value's operands are its result, the Function's differentiable inputs, and the other values
    that backward reads. `grads` has an entry for each input. They are values of a separate graph,
    whose arguments are ("operand", i) and ("grad", 0); operand 0 stands for the custom value.
    """

    grads: tuple[Value | None, ...]


class Graph:
    """Equal expressions are one value, and each comes after those that it reads."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}
        self._slices: dict[tuple[Value, int, int], Value] = {}

    def add(
        self, op: str, operands: Sequence[Value], attributes: tuple[Any, ...], width: int
    ) -> Value:
        """Adds the value as it is given, with no normalization."""
        # repr distinguishes -0.0 from 0.0, and makes NaN equal to itself.
        key = op, *operands, repr(attributes) if op == "constant" else attributes, width
        if key not in self._values:
            index = len(self._values)
            self._values[key] = Value(self, index, op, tuple(operands), attributes, width)
        return self._values[key]

    def argument(self, group: str, index: int, width: int = 1) -> Value:
        return self.add("argument", (), (group, index), width)

    def constant(self, number: float) -> Value:
        return self.add("constant", (), (float(number),), 1)

    def column_indices(self, width: int, start: int = 0) -> Value:
        return self.add("column_indices", (), (start,), width)

    def to_number(self, operand: Operand) -> Value:
        if not isinstance(operand, Value):
            return self.constant(operand)
        if operand.op == "concat":
            return self.concat([self.to_number(part) for part in operand.operands])
        if operand.op == "broadcast":
            return self.broadcast(self.to_number(operand.operands[0]), operand.width)
        return self.where(operand, 1, 0) if operand.is_boolean else operand

    def _to_mask(self, value: Value) -> Value:
        if value.op == "where" and value.operands[1:] == (self.constant(1), self.constant(0)):
            return value.operands[0]
        return value if value.is_boolean else self.apply("ne", value, 0)

    def where(self, condition: Operand, if_true: Operand, if_false: Operand) -> Value:
        return self.apply("where", condition, if_true, if_false)

    def apply(self, op: str, *operands: Operand, attributes: tuple[Any, ...] = ()) -> Value:
        """Adds an elementwise operation. Masks and numbers are converted to each other."""
        values = [x if isinstance(x, Value) else self.constant(x) for x in operands]
        width = max(value.width for value in values)
        if any(value.op == "concat" for value in values):
            ends = {end for value in values for end in _get_part_ends(value, width)}
            if len(ends) > _MAX_FUSED_PARTS or any(end % min(ends) for end in ends):
                values = [self.materialize(x) if x.op == "concat" else x for x in values]
                return self.apply(op, *values, attributes=attributes)
            parts = [
                [self.slice(self.broadcast(value, width), start, end - start) for value in values]
                for start, end in itertools.pairwise([0, *sorted(ends)])
            ]
            return self.concat([self.apply(op, *part, attributes=attributes) for part in parts])
        values = [value.operands[0] if value.op == "broadcast" else value for value in values]
        mask_count = len(values) if op in ("and", "or", "not") else int(op == "where")
        values[:mask_count] = map(self._to_mask, values[:mask_count])
        values[mask_count:] = map(self.to_number, values[mask_count:])
        if op in ("add", "mul"):  # in one order, so that equal expressions are found
            values.sort(key=lambda value: value.index)
        if op == "mul" and (one := self.constant(1)) in values:
            return self.broadcast(values[values[0] is one], width)
        result_width = max(value.width for value in values)
        return self.broadcast(self.add(op, values, attributes, result_width), width)

    def broadcast(self, value: Value, width: int) -> Value:
        return value if value.width == width else self.add("broadcast", [value], (), width)

    def slice(self, value: Value, start: int, width: int) -> Value:
        if width == value.width:
            return value
        if (value, start, width) not in self._slices:
            self._slices[value, start, width] = self._make_slice(value, start, width)
        return self._slices[value, start, width]

    def _make_slice(self, value: Value, start: int, width: int) -> Value:
        if value.op == "argument" or value.op in ROW_OPERATIONS:
            return self.add("slice", [value], (start,), width)
        if value.op == "slice":
            return self.slice(value.operands[0], value.attributes[0] + start, width)
        if value.op == "column_indices":
            return self.column_indices(width, value.attributes[0] + start)
        if value.op == "broadcast":
            return self.broadcast(value.operands[0], width)
        if value.op == "concat":
            parts = []
            for offset, part in get_parts(value):
                first, end = max(start, offset), min(start + width, offset + part.width)
                parts += [self.slice(part, first - offset, end - first)] if first < end else []
            return self.concat(parts)
        operands = [x if x.width == 1 else self.slice(x, start, width) for x in value.operands]
        return self.apply(value.op, *operands, attributes=value.attributes)

    def concat(self, values: Iterable[Value]) -> Value:
        parts = [part for value in values for _, part in get_parts(value)]
        if len(parts) == 1:
            return parts[0]
        return self.add("concat", parts, (), sum(part.width for part in parts))

    def reduce(self, op: str, value: Value) -> Value:
        """`op` is "sum", or "max", which has no derivative."""
        value = self.to_number(value)
        if value.width == 1:
            return value if op == "sum" else self.apply("detach", value)
        if value.op == "concat":
            combine = functools.partial(self.apply, "add" if op == "sum" else "maximum")
            return functools.reduce(combine, [self.reduce(op, part) for part in value.operands])
        return self.add(op, [value], (), 1)

    def materialize(self, value: Value) -> Value:
        return self.add("materialize", [self.to_number(value)], (), value.width)

    def argmax(self, value: Value) -> Value:
        return self.add("argmax", [self.to_number(value)], (), 1)

    def matmul(self, value: Value, matrix: int, width: int, is_transposed: bool = False) -> Value:
        """`value @ matrix.T` as in `F.linear`, or with `is_transposed`, `value @ matrix`."""
        return self.add("matmul", [self.to_number(value)], (matrix, is_transposed), width)

    def lookup(self, index: Value, table: int, row_count: int, width: int) -> Value:
        return self.add("lookup", [index], (table, row_count), width)

    def is_nan(self, value: Operand) -> Value:
        return self.apply("ne", value, value)

    def is_infinite(self, value: Operand) -> Value:
        return self.apply("eq", self.apply("abs", value), math.inf)


def get_parts(value: Value) -> list[tuple[int, Value]]:
    """Returns the offset and the value of each part of a concatenation, or else of the whole."""
    parts = value.operands if value.op == "concat" else (value,)
    offsets = itertools.accumulate((part.width for part in parts), initial=0)
    return list(zip(offsets, parts, strict=False))


def _get_part_ends(value: Value, width: int) -> list[int]:
    return [width] if value.width == 1 else [start + x.width for start, x in get_parts(value)]


def get_ancestors(results: Iterable[Value], given: Iterable[Value] = ()) -> list[Value]:
    """The results and all that they come from, in order, looking no further than `given`."""
    found, stops, pending = set(), set(given), list(results)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += [] if value in stops else value.operands
    return sorted(found, key=lambda value: value.index)


def get_arguments(results: Iterable[Value]) -> set[tuple[Any, ...]]:
    """Returns the group and the index of each argument that the results depend on."""
    return {value.attributes for value in get_ancestors(results) if value.op == "argument"}
