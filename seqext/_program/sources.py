"""How each operand of a program is made, at each call, from the tensors of that call."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._codegen.recorder import Recorder
from .kernel import IntegerRangeError
from .layout import Axis, to_rows

_MAX_EXACT_INTEGER = 2**24
# The indices of the masks among a call's sequences. Recorded tensors' indices aren't negative.
VALID, RESET = -1, -2


class CallTensors(NamedTuple):
    recorder: Recorder
    # In place of recorded tensors: the initial states, and the sequences that have all steps.
    replacements: Mapping[int, Tensor]
    step_count: int
    row_count: int
    dtype: torch.dtype

    def get_tensor(self, index: int) -> Tensor:
        replacements = self.replacements
        tensor = replacements[index] if index in replacements else self.recorder.tensors[index]
        if tensor.dtype is self.dtype:
            return tensor
        is_integer = not tensor.is_floating_point() and tensor.element_size() > 2
        if is_integer and max(map(abs, map(int, tensor.aminmax()))) > _MAX_EXACT_INTEGER:
            raise IntegerRangeError("reads an integer beyond 2**24 in magnitude.")
        return tensor.to(self.dtype)


class TensorSource(NamedTuple):
    """A tensor, broadcast to `shape`, as rows. `group` is as in `Program`."""

    group: str
    tensor_index: int
    shape: tuple[int, ...]
    axis: Axis

    def make_operand(self, call: CallTensors) -> Tensor:
        tensor, start = call.get_tensor(self.tensor_index), int(self.group == "input")
        if tensor.shape[start:] != self.shape:
            leading, sizes = tensor.shape[:start], tensor.shape[start:]
            tensor = tensor.reshape(*leading, *[1] * (len(self.shape) - len(sizes)), *sizes)
            tensor = tensor.expand(*leading, *self.shape)
        if self.group == "vector":
            return tensor if tensor.dim() == 1 else tensor.reshape(-1)
        return to_rows(tensor, self.axis, start)


class WeightSource(NamedTuple):
    """Some input columns of a matrix or a table. As a vector, they have one row or one column."""

    group: str
    tensor_index: int
    is_transposed: bool = False
    columns: tuple[int, int] | None = None

    def make_operand(self, call: CallTensors) -> Tensor:
        weight = call.get_tensor(self.tensor_index)
        weight = weight[None] if weight.dim() == 1 else weight.t() if self.is_transposed else weight
        weight = weight[:, slice(*self.columns)] if self.columns else weight
        return weight.flatten() if self.group == "vector" else weight


class ScalarsSource(NamedTuple):
    """The floats of the recording."""

    group: str = "vector"

    def make_operand(self, call: CallTensors) -> Tensor:
        return torch.tensor(call.recorder.scalars, dtype=call.dtype, device="cpu")


class RangeSource(NamedTuple):
    """A table whose entries are their indices, through which an index is checked."""

    size: int
    group: str = "table"

    def make_operand(self, call: CallTensors) -> Tensor:
        return torch.arange(self.size, dtype=call.dtype, device="cpu")[:, None]


class NoiseSource(NamedTuple):
    """Draws from torch's generator, for all steps at once."""

    distribution: str  # a method of tensors that fills them
    width: int
    serial_number: int  # no two are the same source
    group: str = "input"

    def make_operand(self, call: CallTensors) -> Tensor:
        return self.draw(call.step_count, call.row_count, call.dtype)

    def draw(self, step_count: int, row_count: int, dtype: torch.dtype) -> Tensor:
        noise = torch.empty(step_count, row_count, self.width, dtype=dtype, device="cpu")
        return getattr(noise, self.distribution)()


type Source = TensorSource | WeightSource | ScalarsSource | RangeSource | NoiseSource
