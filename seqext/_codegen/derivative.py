"""Reverse-mode differentiation of a graph, and the choice of the values that forward saves."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import cast

from .elementwise import lower_power, lower_sign
from .graph import CustomGradient, Graph, Value, get_ancestors, get_parts

_NOT_DIFFERENTIABLE = ("detach", "round", "floor", "max", "argmax")
_SINGULAR = ("sqrt", "log", "pow", "static_pow", "div")


class Differentiator:
    """Computes the gradient of every value from those of the results.

    Autograd skips a result that has no gradient, where a kernel reads zeros. So a derivative that
    may be infinite, such as that of `sqrt` at 0, gives 0 for a gradient of 0, and not NaN.
    """

    def __init__(self, graph: Graph, needs_grad: Callable[[Value], bool]) -> None:
        """`needs_grad` is asked of arguments, and of products and lookups about their weights."""
        self._graph, self._needs_grad = graph, needs_grad
        self._is_singular: dict[Value, bool] = {}
        self.grads: dict[Value, Value] = {}

    def run(self, result_grads: Iterable[tuple[Value, Value]]) -> dict[Value, Value]:
        pairs = list(result_grads)
        values, active = get_ancestors(result for result, _ in pairs), set[Value]()
        for value in values:
            is_source = value.op in ("argument", "matmul", "lookup") and self._needs_grad(value)
            is_blocked = value.is_boolean or value.op in (*_NOT_DIFFERENTIABLE, "lookup")
            if is_source or (not is_blocked and not active.isdisjoint(value.operands)):
                active.add(value)
        for result, grad in pairs:
            if result in active:
                self._accumulate(result, grad)
        for value in reversed(values):
            if value in self.grads and value.op != "lookup":
                for index, operand in enumerate(value.operands):
                    if operand in active and (term := self._differentiate(value, index)):
                        self._accumulate(operand, term)
        return self.grads

    def _accumulate(self, value: Value, term: Value) -> None:
        g = self._graph
        term = g.reduce("sum", term) if value.width == 1 else g.broadcast(term, value.width)
        if total := self.grads.get(value):
            # The gradients of slices are padded with zeros, which need no addition.
            ends = {start + part.width for x in (total, term) for start, part in get_parts(x)}
            parts = []
            for start, end in itertools.pairwise([0, *sorted(ends)]):
                a, b = g.slice(total, start, end - start), g.slice(term, start, end - start)
                parts.append(b if a.is_constant(0) else a if b.is_constant(0) else a + b)
            term = g.concat(parts)
        self.grads[value] = term

    def _may_be_infinite(self, value: Value) -> bool:
        """Whether finite arguments may make it infinite or NaN, other than by overflow."""
        if value not in self._is_singular:
            for x in get_ancestors([value], self._is_singular):
                self._is_singular[x] = self._is_singular.get(x) or (
                    _is_singular_operation(x)
                    or any(self._is_singular.get(operand) for operand in x.operands)
                )
        return self._is_singular[value]

    def _scale(self, grad: Value, factor: Value) -> Value:
        return self._guard(grad, grad * factor) if self._may_be_infinite(factor) else grad * factor

    def _guard(self, grad: Value, term: Value) -> Value:
        return self._graph.where(self._graph.apply("eq", grad, 0), 0, term)

    def _differentiate(self, value: Value, index: int) -> Value | None:
        """Returns the part of the gradient of `value.operands[index]` that comes from `value`."""
        g, grad, x = self._graph, self.grads[value], value.operands[index]
        other = value.operands[-1 - index]
        match value.op:
            case "add" | "broadcast" | "sum" | "materialize" | "round_to_float32":
                return grad
            case "sub":
                return -grad if index else grad
            case "neg":
                return -grad
            case "mul":
                return self._scale(grad, other)
            case "div" | "nonzero_div":
                term = grad / value.operands[1]
                term = -(term * value) if index else term
                return self._guard(grad, term) if _is_singular_operation(value) else term
            case "where":
                condition = value.operands[0]
                return g.where(condition, grad, 0) if index == 1 else g.where(condition, 0, grad)
            case "maximum" | "minimum":
                is_unused = x < other if value.op == "maximum" else x > other
                return g.where(is_unused, 0, g.where(g.apply("eq", x, other), grad * 0.5, grad))
            case "log":
                return self._guard(grad, grad / x)
            case "log1p":
                return self._guard(grad, grad / (x + 1))
            case "sqrt":
                return self._guard(grad, grad / (value + value))
            case "slice":
                start, zero = value.attributes[0], g.constant(0)
                before, after = start, x.width - start - value.width
                parts = [g.broadcast(zero, before), grad, g.broadcast(zero, after)]
                return g.concat(part for part in parts if part.width)
            case "concat":
                return g.slice(grad, get_parts(value)[index][0], x.width)
            case "matmul":
                return g.matmul(grad, value.attributes[0], x.width, is_transposed=True)
            case "custom":
                return _apply_custom_gradient(value, grad, index)
        return self._scale(grad, _get_derivative(value, index))


def _is_singular_operation(value: Value) -> bool:
    if value.op == "static_pow":
        return bool(value.attributes[0] < 0 or value.attributes[0] % 1)
    return value.op in _SINGULAR and not (value.op == "div" and value.operands[1].op == "constant")


def _get_derivative(value: Value, index: int) -> Value:
    g, x = value.graph, value.operands[0]
    match value.op:
        case "sigmoid":
            return value * (1 - value)
        case "tanh":
            return 1 - value * value
        case "exp":
            return value
        case "exp2":
            return value * math.log(2)
        case "expm1":
            return value + 1
        case "abs":
            return lower_sign(g, x)
        case "sin":
            return g.apply("cos", x)
        case "cos":
            return -g.apply("sin", x)
        case "atan":
            return g.apply("nonzero_div", 1, x * x + 1)
        case "erf":
            return g.apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))
        case "positive_rsqrt":
            return value * value * value * -0.5
        case "static_pow":
            exponent = value.attributes[0]
            return lower_power(g, x, exponent - 1) * float(exponent)
    assert value.op == "pow", value.op
    power = value.operands[1]
    if index:
        return g.where(g.apply("eq", x, 0) & (power >= 0), 0, value * g.apply("log", x))
    return g.where(g.apply("eq", power, 0), 0, power * g.apply("pow", x, power - 1))


def _apply_custom_gradient(value: Value, grad: Value, index: int) -> Value | None:
    custom: CustomGradient = value.attributes[0]
    if not 1 <= index <= len(custom.grads) or not (result := custom.grads[index - 1]):
        return None
    g, operands, copies = value.graph, (value, *value.operands[1:]), dict[Value, Value]()
    for x in get_ancestors([result]):
        if x.op == "argument":
            copies[x] = grad if x.attributes[0] == "grad" else operands[x.attributes[1]]
        elif x.op == "constant":
            copies[x] = g.constant(*x.attributes)
        else:
            copies[x] = g.apply(x.op, *map(copies.__getitem__, x.operands), attributes=x.attributes)
    return g.broadcast(g.to_number(copies[result]), value.width)


def select_values_to_save(
    results: Iterable[Value],
    grads: Iterable[Value],
    is_transient: Callable[[Value], bool],
    given: Collection[Value] = (),
) -> list[Value]:
    """Returns the narrowest set of forward's values from which backward can recompute the others;
    and of such sets, the one that leaves it the least to recompute. `is_transient` is true of the
    values of forward that backward can neither read nor recompute, and it can read those `given`.

    That is a minimum cut between the gradients and the transient values, by augmenting paths.
    """
    forward, grads = set(get_ancestors(results)), list(grads)
    transient = {value for value in forward if is_transient(value)}
    # Each value is an edge from (value, 0) to (value, 1), which leads on to what it reads.
    residual_capacity: dict[object, dict[object, float]] = {"source": {}, "sink": {}}

    def add_edge(start: object, end: object, capacity: float = math.inf) -> None:
        residual_capacity.setdefault(start, {})[end] = capacity
        residual_capacity.setdefault(end, {}).setdefault(start, 0)

    values = get_ancestors(grads, {*transient, *given})
    for value in values:
        if value in given:
            continue
        can_save = value in forward and not value.is_boolean
        add_edge((value, 0), (value, 1), value.width if can_save else math.inf)
        for operand in () if value in transient else value.operands:
            add_edge((value, 1), (operand, 0))
        if value in transient:
            add_edge((value, 1), "sink")
    for grad in grads:
        add_edge("source", (grad, 0))

    while "sink" in (parents := _search_breadth_first(residual_capacity)):
        path, node = [], cast(object, "sink")
        while (parent := parents[node]) is not None:
            path.append((parent, node))
            node = parent
        flow = min(residual_capacity[start][end] for start, end in path)
        for start, end in path:
            residual_capacity[start][end] -= flow
            residual_capacity[end][start] += flow
    return [x for x in values if x not in given and (x, 0) in parents and (x, 1) not in parents]


def _search_breadth_first(
    capacities: Mapping[object, Mapping[object, float]],
) -> dict[object, object]:
    """Returns the parent of each node that "source" reaches."""
    parents: dict[object, object] = {"source": None}
    for node in (queue := list(parents)):
        reached = [end for end, size in capacities[node].items() if size and end not in parents]
        parents |= dict.fromkeys(reached, node)
        queue += reached
    return parents
