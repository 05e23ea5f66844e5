"""Runs a program on tensors, as one autograd node if a gradient is needed."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.gradients import compute_vjp, is_any_batched
from .._runtime.native import native
from .._runtime.torch_private import inline_or_eager, is_functorch_active
from .emit import emit_passes
from .kernel import Kernel, Partition, load_kernels
from .program import Program
from .schedule import schedule_forward, schedule_training

_PER_ROW_GROUPS = "state", "input", "row"


class _Kernels(NamedTuple):
    forward: Kernel
    backward: Kernel | None = None
    grad_indices: Sequence[int] = ()  # the operands whose gradients backward computes


class _Call(NamedTuple):
    program: Program
    kernels: _Kernels
    step_count: int
    row_count: int
    reverse: bool
    partition: Partition

    def encode(self, tensors: Sequence[Tensor], groups: Sequence[str]) -> list[int]:
        """Returns the fields of an `Operand` for each tensor. The kernels always run forward in
        time, so `reverse` gives them the sequences from their ends."""
        fields: list[int] = []
        for tensor, group in zip(tensors, groups, strict=True):
            address, strides = tensor.data_ptr(), tensor.stride()
            if len(strides) == 1:
                fields += address, 0, 0
            elif group == "input" and self.reverse:
                address += (self.step_count - 1) * strides[0] * tensor.element_size()
                fields += address, -strides[0], strides[1]
            elif group in ("input", "matrix"):
                fields += address, strides[0], strides[1]
            else:
                fields += address, 0, strides[0]
        return fields

    def get_groups(self) -> tuple[str, ...]:
        """Of the operands, and then of the results."""
        program = self.program
        return program.groups + ("input",) * len(program.outputs) + ("state",) * len(program.states)

    def run_forward(self, operands: Sequence[Tensor], saved_address: int = 0) -> list[Tensor]:
        program, like, rows = self.program, operands[0], self.row_count
        results = [like.new_empty(self.step_count, rows, x.width) for x in program.outputs]
        results += [like.new_empty(rows, x.width) for x in program.states]
        fields = self.encode([*operands, *results], self.get_groups())
        self.kernels.forward.run(self.step_count, rows, self.partition, saved_address, fields)
        return results

    def run_backward(
        self, operands: Sequence[Tensor], saved: Tensor, result_grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        program, like, worker_count = self.program, operands[0], self.partition.worker_count
        results = *program.outputs, *program.states
        # One row of zeros, with strides of 0, stands for any missing gradient.
        zeros = like.new_zeros(max(result.width for result in results))
        given = [zeros if x is None else _make_rows_contiguous(x) for x in result_grads]
        fields = self.encode([*operands, *given], self.get_groups())
        grads: list[Any] = [None] * len(operands)
        groups, indices = program.groups, self.kernels.grad_indices
        # All rows add to these gradients, so each worker has a copy of them.
        sizes = {i: operands[i].numel() for i in indices if groups[i] not in _PER_ROW_GROUPS}
        copies = like.new_zeros(worker_count, sum(sizes.values()))
        address = copies.data_ptr()
        for index in indices:
            if index in sizes:
                fields += address, copies.shape[1], 0
                address += sizes[index] * copies.itemsize
            else:
                allocate = like.new_zeros if groups[index] == "row" else like.new_empty
                grads[index] = allocate(operands[index].shape)
                fields += self.encode([grads[index]], [groups[index]])
        assert self.kernels.backward
        self.kernels.backward.run(
            self.step_count, self.row_count, self.partition, saved.data_ptr(), fields
        )
        first, *others = copies.unbind()
        totals = sum(others, first).split_with_sizes(list(sizes.values())) if sizes else ()
        for index, total in zip(sizes, totals, strict=True):
            grads[index] = total if groups[index] == "vector" else total.view_as(operands[index])
        return grads


def _make_rows_contiguous(tensor: Tensor) -> Tensor:
    """It stays expanded in its other dimensions."""
    if tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor.resolve_neg()
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])
    return (tensor if tensor.requires_grad else tensor[distinct]).contiguous().expand_as(tensor)


def _prepare_operand(tensor: Tensor, group: str) -> Tensor:
    if tensor.is_contiguous() or (group == "matrix" and 1 in tensor.stride()):
        return tensor.resolve_neg()
    return tensor.contiguous() if group in ("matrix", "table") else _make_rows_contiguous(tensor)


class Unrolled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Tensor) -> tuple[Tensor, ...]:
        # A product may read to the end of a cache line.
        size = (call.step_count + 1) * call.row_count * call.kernels.forward.saved_width + 16
        saved = operands[0].new_empty(size)
        results = call.run_forward(operands, saved.data_ptr())
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, saved)
        return tuple(results)

    @staticmethod
    @inline_or_eager
    def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        *operands, saved = ctx.saved_tensors
        if torch.is_grad_enabled() or is_functorch_active() or is_any_batched(result_grads):

            def run(*operands: Tensor) -> list[Tensor]:
                return call.program.run_reference(operands, call.step_count, call.reverse)

            with torch.autocast("cpu", enabled=False):
                return None, *compute_vjp(run, operands, ctx.needs_input_grad[1:], result_grads)
        # Saved-tensor hooks may have changed the strides.
        operands = list(map(_prepare_operand, operands, call.program.groups))
        return None, *call.run_backward(operands, saved.contiguous(), result_grads)


class Runner:
    """A program, with kernels for each set of operands that has needed gradients."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._kernels: dict[object, _Kernels] = {}
        self._lock = threading.Lock()  # differentiating adds to the program's graph

    def _compile(self, needs_grad: tuple[bool, ...]) -> _Kernels:
        program, dtype = self.program, self.program.dtype
        if not any(needs_grad):
            passes = [schedule_forward(program)]
            return _Kernels(load_kernels(emit_passes(passes, dtype), passes, dtype)[0])
        *passes, grad_indices = schedule_training(program, needs_grad)
        forward, backward = load_kernels(emit_passes(passes, dtype), passes, dtype)
        return _Kernels(forward, backward, grad_indices)

    def run(self, operands: Sequence[Tensor], step_count: int, reverse: bool) -> Sequence[Tensor]:
        """Returns the outputs and then the final states. Raises CellCompileError."""
        groups = self.program.groups
        operands = list(map(_prepare_operand, operands, groups))
        needs_grad = tuple([x.requires_grad for x in operands]) if torch.is_grad_enabled() else ()
        if is_training := any(needs_grad):  # gradients pass through every state
            needs_grad = (True,) * len(self.program.states) + needs_grad[len(self.program.states) :]
        key = is_training and needs_grad, native.get_instruction_set()
        if key not in self._kernels:
            with self._lock:
                self._kernels[key] = self._kernels.get(key) or self._compile(needs_grad)
        kernels, row_count = self._kernels[key], operands[0].shape[0]
        partition = kernels.forward.partition_rows(step_count, row_count)
        call = _Call(self.program, kernels, step_count, row_count, reverse, partition)
        return Unrolled.apply(call, *operands) if is_training else call.run_forward(operands)
