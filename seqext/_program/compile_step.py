"""`seqext.compile_step`: a whole step for inference, with packed weights, as one native call."""

import array
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, empty_like

from .._codegen.graph import CellCompileError
from .._codegen.pytree import Tree, flatten_like, get_leaf_names, unflatten
from .._runtime.torch_private import inline_or_eager
from .emit import emit_passes
from .kernel import get_library, load_kernels, raise_status
from .layout import from_rows, to_rows
from .library import write_library
from .loop import Step
from .snapshot import Port, Snapshot, take_snapshot


def compile_step(
    step: Step, input: Tree, state: Tree, precision: str = "float32"
) -> "CompiledStep":
    """Compiles `output, state = step(input, state)` for inference on the CPU.

    The result has its own copy of the weights, and takes only the example's shapes and dtypes.

    Args:
        step: A pure function or module, as for `seqext.unroll`.
        input: An example: `(batch, ...)` tensors, alone or in tuples, lists and dicts; or None.
        state: An example, which is also the initial state of an exported library.
        precision: "float32", "int16" or "int8", for the matrix products, as in `seqext.freeze`.
    """
    return CompiledStep(take_snapshot(step, input, state, precision))


class _Argument(NamedTuple):
    """A port, with the position of its address in a native call."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    axis: int | None
    position: int
    template: Tensor  # for `empty_like`, which is the quickest way to allocate a result


class CompiledStep:
    """What `seqext.compile_step` returns. Any number of threads may call it, and it pickles."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.precision = snapshot, snapshot.precision
        passes, dtype = [snapshot.schedule()], snapshot.program.dtype
        source = emit_passes(passes, dtype, snapshot.row_count == 1, snapshot.get_precisions())
        try:
            (self._kernel,) = load_kernels(source, passes, dtype)
        except CellCompileError as error:
            raise RuntimeError(f"seqext: compile_step needs a compiler: {error}") from None
        self._run_pass = get_library().seqext_run_pass
        operands = snapshot.get_operands()
        self._fields = [
            field
            for operand in operands
            for field in (
                operand.data.data_ptr() if operand.data is not None else 0,
                *operand.strides,
            )
        ]
        self._operand_count = len(operands)
        self._single_call = self._encode_call(1)
        self._header_size = len(self._single_call) - len(self._fields)
        self._arguments = self._describe(snapshot.inputs, snapshot.input_structure, "input")
        self._arguments += self._describe(snapshot.states, snapshot.state_structure, "state")
        self._results = self._describe(snapshot.outputs, snapshot.output_structure, "output")
        self._results += self._describe(snapshot.next_states, snapshot.state_structure, "state")

    def _describe(self, ports: Sequence[Port], structure: object, name: str) -> list[_Argument]:
        return [
            _Argument(
                leaf,
                torch.Size(x.shape),
                x.dtype,
                x.axis,
                self._header_size + 3 * x.operand,
                torch.empty(x.shape, dtype=x.dtype, device="cpu"),
            )
            for x, leaf in zip(ports, get_leaf_names(structure, name), strict=True)
        ]

    def _encode_call(self, step_count: int) -> "array.array[int]":
        row_count = self._snapshot.row_count
        partition = self._kernel.partition_rows(step_count, row_count)
        header = self._kernel.encode_header(
            step_count, row_count, partition, 0, self._operand_count
        )
        return array.array("q", [*header, *self._fields])

    @inline_or_eager
    def __call__(self, input: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Returns the output and the next state, which need no gradient."""
        inputs = flatten_like(input, self._snapshot.input_structure, "input")
        call = self._single_call[:] if self._snapshot.row_count == 1 else self._encode_call(1)
        return self._run(call, inputs, state, self._arguments, self._results)

    @inline_or_eager
    def unroll(self, inputs: Tree, state: Tree, length: int | None = None) -> tuple[Tree, Tree]:
        """Runs many steps in one call. Inputs and outputs have a leading dimension for the steps.
        A step without inputs takes None and a `length`."""
        sequences = flatten_like(inputs, self._snapshot.input_structure, "inputs")
        if length is None and sequences and sequences[0].dim():
            length = len(sequences[0])
        if type(length) is not int or length < 1:
            raise ValueError(
                f"seqext: expected at least 1 step, in inputs or length, got {length!r}"
            )
        arguments, results = list(self._arguments), list(self._results)
        for index, x in enumerate(arguments[: len(sequences)]):
            arguments[index] = x._replace(shape=torch.Size([length, *x.shape]))
        for index, x in enumerate(results[: len(self._snapshot.outputs)]):
            results[index] = x._replace(template=x.template.new_empty(length, *x.shape))
        return self._run(self._encode_call(length), sequences, state, arguments, results, length)

    def _run(
        self,
        call: "array.array[int]",
        inputs: list[Tensor],
        state: Tree,
        arguments: list[_Argument],
        results: list[_Argument],
        step_count: int = 1,
    ) -> tuple[Tree, Tree]:
        snapshot, copies = self._snapshot, []  # which must outlive the native call
        inputs += flatten_like(state, snapshot.state_structure, "state")
        for tensor, (name, shape, dtype, axis, position, _) in zip(inputs, arguments):  # noqa: B905
            if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
                raise ValueError(
                    f"seqext: {name} should be {dtype} of shape {tuple(shape)} on the CPU, got "
                    f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
                )
            if axis or not tensor.is_contiguous() or tensor.is_neg():
                tensor = (to_rows(tensor, axis) if axis else tensor).resolve_neg().contiguous()
                copies.append(tensor)
            call[position] = tensor.data_ptr() or _reject_fake_tensor(tensor)
        if snapshot.noise:
            for index, source in snapshot.noise.items():
                copies.append(source.draw(step_count, snapshot.row_count, torch.float32))
                call[self._header_size + 3 * index] = copies[-1].data_ptr()
        tensors = []
        for result in results:
            tensors.append(tensor := empty_like(result.template))
            call[result.position] = tensor.data_ptr() or _reject_fake_tensor(tensor)
        if status := self._run_pass(call.tobytes()):
            raise_status(status)
        if snapshot.row_count > 1:
            tensors = [
                from_rows(x.view(snapshot.row_count, -1), port.shape, port.axis) if port.axis else x
                for x, port in zip(tensors, results, strict=True)
            ]
        next_state = unflatten(snapshot.state_structure, tensors[len(snapshot.outputs) :])
        return unflatten(snapshot.output_structure, tensors), next_state

    def export_library(self, output_directory: str | os.PathLike[str], name: str) -> None:
        """Writes the step as a C library that needs neither Python nor torch: `name.h`, a shared
        and a static library for this system, and sources with a `CMakeLists.txt` for others."""
        write_library(self._snapshot, output_directory, name)

    def __getstate__(self) -> dict[str, Any]:
        return self._snapshot.serialize()

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledStep.__init__(self, Snapshot.deserialize(state))


def _reject_fake_tensor(tensor: Tensor) -> NoReturn:
    raise ValueError(f"seqext: a compiled step needs tensors that hold values, got {type(tensor)}")


CompiledStep.__module__ = "seqext"  # which pickles hold
