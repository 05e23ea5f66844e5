"""A program with its own packed weights and fixed shapes, and the form in which that is stored."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._codegen.cache import describe_subnormal
from .._codegen.graph import Graph, UnsupportedError, Value, get_ancestors
from .._codegen.pytree import Structure, Tree, flatten, get_leaf_names, map_leaves
from .._codegen.recorder import Recorder
from .._freeze import panels
from .layout import Axis, to_rows
from .loop import Loop, Step
from .lower import LoweredStep, StepSignature, lower_step
from .program import Program
from .schedule import Pass, schedule_forward
from .sources import CallTensors, NoiseSource, TensorSource
from .unroll import record_next_step

FORMAT_VERSION = 1  # of `serialize`, which includes the graph's operations
PRECISIONS = "float32", "int16", "int8"
_PORT_DTYPES = torch.float32, torch.int64, torch.int32, torch.bool


class Port(NamedTuple):
    """A tensor that a call takes or returns."""

    operand: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: Axis


class Operand(NamedTuple):
    """As in csrc/program/abi.h. A port or noise has no data until a call."""

    data: Tensor | None
    strides: tuple[int, int] = 0, 0


@dataclasses.dataclass
class Snapshot:
    program: Program
    precision: str
    row_count: int
    # By operand index: a tensor, or a matrix's panels and any scales and residuals.
    constants: dict[int, tuple[Tensor, ...]]
    noise: dict[int, NoiseSource]
    initial_states: list[Tensor]  # as rows
    inputs: list[Port]
    states: list[Port]
    outputs: list[Port]
    next_states: list[Port]
    input_structure: Structure
    state_structure: Structure
    output_structure: Structure

    def schedule(self) -> Pass:
        ports = *self.inputs, *self.states, *self.outputs, *self.next_states
        dtypes = {x.operand: x.dtype for x in ports if x.dtype is not torch.float32}
        return schedule_forward(self.program, dtypes=dtypes)

    def get_precisions(self) -> dict[int, tuple[int, int]]:
        """For each matrix in integers: their bits, and the operand that holds its scales. The next
        one holds its residuals."""
        quantized = [(i, parts[0]) for i, parts in self.constants.items() if len(parts) > 1]
        first = self.next_states[-1].operand + 1
        return {i: (8 * x.itemsize, first + 2 * n) for n, (i, x) in enumerate(quantized)}

    def get_operands(self) -> list[Operand]:
        program, operands = self.program, []
        groups = (
            *program.groups,
            *["input"] * len(program.outputs),
            *["state"] * len(program.states),
        )
        widths = *program.widths, *(x.width for x in (*program.outputs, *program.states))
        for index, (group, width) in enumerate(zip(groups, widths, strict=True)):
            strides = width * self.row_count * (group == "input"), width
            operands.append(Operand(self.constants.get(index, [None])[0], strides))
        for index in self.get_precisions():
            operands += map(Operand, (*self.constants[index], None)[1:3])
        return operands

    def serialize(self) -> dict[str, Any]:
        """Returns tensors and built-in containers alone, besides the user's own container types."""
        program = self.program
        roots = program.states, program.next_states, program.outputs
        values = get_ancestors(value for group in roots for value in group)
        indices = {value: index for index, value in enumerate(values)}
        fields: dict[str, Any] = vars(self) | {
            "format_version": FORMAT_VERSION,
            "panels_version": panels.FORMAT_VERSION,
            "program": (
                program.groups,
                program.widths,
                *([indices[x] for x in group] for group in roots),
            ),
            "values": [
                (x.op, [indices[y] for y in x.operands], x.attributes, x.width) for x in values
            ],
            "noise": {index: tuple(source) for index, source in self.noise.items()},
        }
        return fields | {name: [tuple(port) for port in fields[name]] for name in _PORT_FIELDS}

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> "Snapshot":
        fields = dict(stored)
        versions = fields.pop("format_version"), fields.pop("panels_version")
        if versions[0] > FORMAT_VERSION or versions[1] > panels.FORMAT_VERSION:
            raise RuntimeError(
                f"seqext: this compiled step has format versions {versions}, and this release "
                f"reads versions up to {(FORMAT_VERSION, panels.FORMAT_VERSION)}. Upgrade seqext."
            )
        graph, values = Graph(), list[Value]()
        for op, operands, attributes, width in fields.pop("values"):
            values.append(graph.add(op, [values[index] for index in operands], attributes, width))
        groups, widths, *roots = fields["program"]
        roots = [tuple(values[index] for index in group) for group in roots]
        fields["program"] = Program(torch.float32, groups, widths, *roots)
        fields["noise"] = {index: NoiseSource(*x) for index, x in fields["noise"].items()}
        # The kernels read these by address, and `map_location` may have moved them.
        fields["constants"] = {
            index: tuple(x.cpu().contiguous() for x in parts)
            for index, parts in fields["constants"].items()
        }
        fields |= {name: [Port(*x) for x in fields[name]] for name in _PORT_FIELDS}
        return cls(**fields)


_PORT_FIELDS = "inputs", "states", "outputs", "next_states"


def _check_ports(tensors: Sequence[Tensor], structure: Structure, name: str) -> None:
    for tensor, leaf in zip(tensors, get_leaf_names(structure, name), strict=True):
        if tensor.dtype not in _PORT_DTYPES or not tensor.is_cpu or not tensor.numel():
            raise ValueError(
                f"seqext: {leaf} should be a non-empty tensor of float32, int64, int32 or bool on "
                f"the CPU, got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )


def _record(step: Step, loop: Loop) -> tuple[Recorder, StepSignature, LoweredStep]:
    first, first_signature = record_next_step(step, loop, None, is_verifying=True)
    try:
        if first.failure:
            raise UnsupportedError(first.failure)
        second, signature = record_next_step(step, loop, None, is_verifying=True)
        if reason := second.failure or first.find_difference(second, signature == first_signature):
            raise UnsupportedError(reason)
        if scalar := first.find_subnormal_scalar(torch.float32):
            raise UnsupportedError(describe_subnormal(scalar))
        return first, signature, lower_step(first, signature, can_hoist=False)
    except UnsupportedError as error:
        problem, newline, location = str(error).partition("\n")
        raise TypeError(
            f"seqext.compile_step: the step {problem} To deploy such a model, export it with "
            f"torch.onnx.export.{newline}{location}"
        ) from None


def take_snapshot(step: Step, input: Tree, state: Tree, precision: str) -> Snapshot:
    if precision not in PRECISIONS:
        raise ValueError(f"seqext: precision should be one of {PRECISIONS}, got {precision!r}")
    if not callable(step):
        raise TypeError(f"seqext: step should be callable, got {type(step).__name__}")
    inputs, input_structure = flatten(input, "input")
    _check_ports(inputs, input_structure, "input")
    _check_ports(*flatten(state, "state"), "state")
    for tensor, name in zip(inputs, get_leaf_names(input_structure, "input"), strict=True):
        if not tensor.dim() or len(tensor) != len(inputs[0]):
            raise ValueError(
                f"seqext: {name} should have the batch as its first dimension, got shape "
                f"{tuple(tensor.shape)}"
            )
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        loop = Loop(
            map_leaves(lambda x: torch.stack([x, x]), input, "input"), state, 2, False, None, None
        )
        recorder, signature, lowered = _record(step, loop)
        _check_ports(loop.history[0], loop.output_structure, "output")
        return _pack_operands(loop, recorder, signature, lowered, precision)


def _pack_operands(
    loop: Loop, recorder: Recorder, signature: StepSignature, lowered: LoweredStep, precision: str
) -> Snapshot:
    program, call = lowered.program, CallTensors(recorder, {}, 1, loop.row_count, torch.float32)
    # An output gets a port each time that the step returns it.
    by_tensor = {x.tensor_index: (x, y) for x, y in zip(lowered.results, program.outputs)}  # noqa: B905
    results = [by_tensor[index][0] for index in signature.output_indices]
    if any(result.axis for result in results):
        raise ValueError("seqext: each output should have the batch as its first dimension")
    values = tuple(by_tensor[index][1] for index in signature.output_indices)
    results += lowered.results[len(program.outputs) :]
    program = dataclasses.replace(program, outputs=values)
    result_ports = [
        Port(i, tuple(x.shape), x.dtype, x.axis) for i, x in enumerate(results, len(program.groups))
    ]

    # States are taken to be bounded, as in `freeze`. Other operands of products may have outliers.
    states = {*program.states, *program.next_states}
    unbounded = {
        x.attributes[0]
        for x in get_ancestors([*values, *program.next_states])
        if x.op == "matmul" and x.operands[0] not in states
    }
    constants, noise, ports = dict[int, tuple[Tensor, ...]](), {}, []
    for index, source in enumerate(lowered.sources):
        if isinstance(source, NoiseSource):
            noise[index] = source
        elif isinstance(source, TensorSource) and source.group in ("state", "input"):
            dtype = recorder.tensors[source.tensor_index].dtype
            ports.append(Port(index, tuple(source.shape), dtype, source.axis))
        elif source.group == "matrix":
            packed = panels.pack(source.make_operand(call).detach(), precision, index in unbounded)
            constants[index] = tuple(part.clone() for part in packed if part is not None)
        else:
            tensor = source.make_operand(call).detach()
            constants[index] = (tensor.clone(memory_format=torch.contiguous_format),)
    state_count = len(program.states)
    initial_states = [
        to_rows(state, port.axis).detach().clone(memory_format=torch.contiguous_format)
        for state, port in zip(loop.initial_states, ports, strict=False)
    ]
    return Snapshot(
        program,
        precision,
        loop.row_count,
        constants,
        noise,
        initial_states,
        inputs=ports[state_count:],
        states=ports[:state_count],
        outputs=result_ports[: len(values)],
        next_states=result_ports[len(values) :],
        input_structure=loop.input_structure,
        state_structure=loop.state_structure,
        output_structure=loop.output_structure,
    )
