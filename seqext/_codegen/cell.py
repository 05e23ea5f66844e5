"""Records the step of a `Layer`, and lowers it to a cell with its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.cells import Cell, Tensors
from .derivative import Differentiator
from .evaluate import evaluate
from .graph import Graph, Operand, UnsupportedError, Value, get_arguments
from .lower import CallLowering
from .recorder import Recorder

_ARGUMENT_SHAPE = 2, 3


class StepError(TypeError):
    """A step that can't be compiled."""


def make_step_error(cell: Cell, reason: object) -> StepError:
    problem, newline, location = str(reason).partition("\n")
    hint = " seqext.unroll compiles steps that aren't elementwise."
    needs_hint = "elementwise" in problem or "units alike" in problem or "of shape" in problem
    return StepError(f"seqext: {cell.name}.step {problem}{hint * needs_hint}{newline}{location}")


class _ArgumentGroup(tuple[Tensor, ...]):
    """One of a step's arguments, which names itself in an IndexError."""

    description = ""

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        try:
            return super().__getitem__(index)
        except IndexError:
            raise UnsupportedError(self.description.format(index, len(self))) from None


_GROUP_TYPES = [
    type(name, (_ArgumentGroup,), {"description": f"reads {name}[{{}}], but {bound} is {{}}."})
    for name, bound in (
        ("x", "gates"),
        ("r", "gates"),
        ("state", "len(states)"),
        ("p", "len(vectors)"),
    )
]


def _get_group_sizes(cell: Cell) -> dict[str, int]:
    return {"x": cell.gates, "r": cell.gates, "state": len(cell.states), "p": len(cell.vectors)}


def make_step_arguments(cell: Cell, dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
    sizes = _get_group_sizes(cell).values()
    ones = torch.ones(sum(sizes), *_ARGUMENT_SHAPE, dtype=dtype, device="cpu")
    tensors, groups = ones.unbind(), []
    for size in sizes:
        groups.append(tensors[:size])
        tensors = tensors[size:]
    return groups


def record_cell(
    cell: Cell, dtype: torch.dtype, is_verifying: bool = False, requires_grad: bool = False
) -> tuple[Recorder, tuple[int, ...]]:
    """Returns the recording, and the indices of the next states in it."""
    recorder = Recorder(is_elementwise_only=True, is_verifying=is_verifying)
    gates, state_end = cell.gates, 2 * cell.gates + len(cell.states)
    shape = state_end + len(cell.vectors), *_ARGUMENT_SHAPE
    tensors = torch.ones(shape, dtype=dtype, device="cpu", requires_grad=requires_grad).unbind()
    recorder.add_arguments(tensors)
    x, r, state = tensors[:gates], tensors[gates : 2 * gates], tensors[2 * gates : state_end]
    groups = x, r, state, tensors[state_end:]
    try:
        try:
            states = recorder.run(cell.step, *groups)
        except IndexError:  # again, with tuples that are slower and explain it
            cell.step(*[group_type(x) for group_type, x in zip(_GROUP_TYPES, groups, strict=True)])
            raise
        if recorder.failure:  # the step caught the exception
            raise UnsupportedError(recorder.failure)
    except UnsupportedError as error:
        raise make_step_error(cell, error) from None
    # Autograd takes a third of the time, and matters only to a step that may use a Function.
    if recorder.has_detached_calls and not requires_grad:
        return record_cell(cell, dtype, is_verifying, requires_grad=True)
    is_sequence = isinstance(states, tuple | list)
    if not (
        is_sequence
        and len(states) == len(cell.states)
        and all([isinstance(state, Tensor) for state in states])
    ):
        got = f"({', '.join(type(x).__name__ for x in states)})" if is_sequence else "no tuple"
        raise make_step_error(
            cell, f"should return a tuple with a tensor for each of {cell.states}, got {got}"
        )
    return recorder, tuple([recorder.get_index(state) for state in states])


@dataclass
class LoweredCell:
    """Its arguments are the step's x, r, state and p, and d for a next state's gradient. The floats
    and the one-element tensors that the step reads follow the declared vectors in p."""

    states: list[Value]
    grads: dict[tuple[str, int], Value]  # of each argument but d
    scalar_indices: list[int]  # in a recording
    tensor_indices: list[int]
    is_recurrent: bool

    def count(self, group: str) -> int:
        return sum(name == group for name, _ in self.grads)

    def run_step(self, x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
        groups = {"x": x, "r": r, "state": state, "p": p}
        arguments = {(name, i): t for name, group in groups.items() for i, t in enumerate(group)}
        return evaluate(self.states, arguments, x[0])


def lower_cell(
    cell: Cell,
    recorder: Recorder,
    state_indices: Sequence[int],
    dtype: torch.dtype,
    has_static_constants: bool = False,
) -> LoweredCell:
    """With `has_static_constants`, the present floats and tensors are compiled in."""
    graph, sizes = Graph(), _get_group_sizes(cell)
    names = [(group, index) for group, size in sizes.items() for index in range(size)]
    values = {index: graph.argument(*name) for index, name in enumerate(names)}
    scalar_indices = [] if has_static_constants else list(range(len(recorder.scalars)))
    tensor_indices: list[int] = []

    def get_scalar(index: int) -> Operand:
        if has_static_constants:
            return graph.constant(recorder.scalars[index])
        return graph.argument("p", sizes["p"] + index)

    def get_captured(index: int) -> Value:
        tensor = recorder.tensors[index]
        if tensor.numel() != 1:
            raise UnsupportedError(
                f"on a tensor of shape {tuple(tensor.shape)} that is neither an argument nor a "
                "scalar. Name values for each unit in `vectors`"
            )
        if has_static_constants:
            return graph.constant(tensor.item())
        if index not in tensor_indices:
            tensor_indices.append(index)
        return graph.argument("p", sizes["p"] + len(scalar_indices) + tensor_indices.index(index))

    try:
        lowering = CallLowering(recorder, graph, dtype)
        get_value = lowering.lower_sequence(recorder.calls, values, get_captured, get_scalar)
        states = [get_value(index) for index in state_indices]
    except UnsupportedError as error:
        raise make_step_error(cell, error) from None

    constant_count = len(scalar_indices) + len(tensor_indices)
    names += [("p", sizes["p"] + index) for index in range(constant_count)]
    scalars = {("p", sizes["p"] + index) for index in scalar_indices}
    differentiator = Differentiator(graph, lambda value: value.attributes not in scalars)
    grads = differentiator.run((x, graph.argument("d", i)) for i, x in enumerate(states))
    by_name = {name: grads.get(graph.argument(*name), graph.constant(0)) for name in names}
    is_recurrent = any(group == "r" for group, _ in get_arguments(states))
    return LoweredCell(states, by_name, scalar_indices, tensor_indices, is_recurrent)
