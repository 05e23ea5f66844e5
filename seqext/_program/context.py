"""What the rules of rules.py work with: the recorded tensors, as values of the program's graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._codegen.graph import Graph, UnsupportedError, Value, get_arguments, get_parts
from .._codegen.recorder import Recorder
from .layout import Axis, Layout
from .sources import NoiseSource, ScalarsSource, Source, TensorSource, WeightSource


class Recorded(NamedTuple):
    """A tensor among the arguments of a call."""

    tensor_index: int
    tensor: Tensor


class Context:
    """A tensor that varies has codes, or else it is `hoisted`: torch computes it for all steps."""

    def __init__(self, recorder: Recorder, row_count: int) -> None:
        self.recorder, self.row_count, self.graph = recorder, row_count, Graph()
        self.layout = Layout(self.graph, row_count)
        self.codes: dict[int, Tensor] = {}
        self.hoisted: set[int] = set()
        self.sources: dict[Source, int] = {}  # with their operands' indices
        self.widths: list[int] = []

    def get_recorded(self, index: int) -> Recorded:
        return Recorded(index, self.recorder.tensors[index])

    def add_source(self, source: Source, width: int) -> int:
        if source not in self.sources:
            if isinstance(source, TensorSource | WeightSource) and source.tensor_index >= 0:
                _check_tensor(self.recorder.tensors[source.tensor_index])
            self.sources[source] = len(self.widths)
            self.widths.append(width)
        return self.sources[source]

    def get_argument(self, source: Source, width: int) -> Value:
        return self.graph.argument(source.group, self.add_source(source, width), width)

    def get_scalar(self, index: int) -> Value:
        scalars = self.get_argument(ScalarsSource(), len(self.recorder.scalars))
        return self.graph.slice(scalars, index, 1)

    def draw_noise(self, distribution: str, width: int) -> Value:
        return self.get_argument(NoiseSource(distribution, width, len(self.widths)), width)

    def get_leading_axis(self, shape: Sequence[int]) -> Axis:
        """For a tensor without codes, any dimension of the batch's size would serve."""
        if self.row_count == 1:
            return None
        if self.row_count not in shape:
            raise UnsupportedError("on a tensor that has no dimension for the batch")
        return shape.index(self.row_count)

    def find_axis(self, indices: Sequence[int], shape: Sequence[int]) -> Axis:
        """Of the result of broadcasting these tensors to `shape`."""
        for index in indices:
            codes = self.codes.get(index)
            if codes is not None and codes.dim() <= len(shape):
                axis = self.layout.find_axis(codes)
                return None if axis is None else axis + len(shape) - codes.dim()
        return self.get_leading_axis(shape)

    def get_value(self, index: int, shape: Sequence[int], axis: Axis) -> Value:
        """Returns a tensor as it broadcasts to `shape`. The width is 1 if that suffices."""
        tensor = self.recorder.tensors[index]
        sizes = [1] * (len(shape) - tensor.dim()) + list(tensor.shape)
        if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes, shape)):  # noqa: B905
            raise UnsupportedError(f"on shapes {tuple(tensor.shape)} and {tuple(shape)}")
        row_count = 1 if axis is None else sizes[axis]
        target = list(sizes if tensor.numel() == row_count else shape)
        if index in self.codes:
            return self.layout.decode(self.codes[index].expand(target), axis)
        group = "input" if index in self.hoisted else "row" if row_count > 1 else "vector"
        if axis is not None:
            target[axis] = 1 if group == "vector" else self.row_count
        width = torch.Size(target).numel() // (1 if group == "vector" else self.row_count)
        if group == "vector" and width == tensor.numel():
            target = list(tensor.shape)
        source = TensorSource(group, index, tuple(target), None if group == "vector" else axis)
        return self.get_argument(source, width)

    def get_codes(self, x: Recorded, axis: Axis = None) -> Tensor:
        """Gives codes to a tensor that has none. `axis` is then its dimension for the batch."""
        if x.tensor_index in self.codes:
            return self.codes[x.tensor_index]
        shape = x.tensor.shape
        if axis is None or axis >= len(shape) or shape[axis] != self.row_count:
            axis = self.get_leading_axis(shape)
        return self.layout.encode(self.get_value(x.tensor_index, shape, axis), shape, axis)

    def get_vector(self, x: Recorded) -> Value:
        """Returns all the elements of a tensor that is the same at every step."""
        self.check_invariant(x)
        source = TensorSource("vector", x.tensor_index, tuple(x.tensor.shape), None)
        return self.get_argument(source, x.tensor.numel())

    def check_invariant(self, x: Recorded) -> None:
        if x.tensor_index in self.recorder.varying:
            raise UnsupportedError("with weights that change from step to step")

    def apply_linear(
        self, x: Value, weight: Recorded, bias: Recorded | None = None, is_transposed: bool = False
    ) -> Value:
        """The columns of `x` that don't depend on the state get a product of their own, which runs
        for many steps at once."""
        self.check_invariant(weight)
        if weight.tensor.dim() > 2 or not weight.tensor.is_floating_point():
            raise UnsupportedError("with a weight that isn't one matrix of floats")
        runs: list[tuple[int, bool, list[Value]]] = []
        for offset, part in get_parts(x):
            reads_state = any(group == "state" for group, _ in get_arguments([part]))
            if not runs or runs[-1][1] != reads_state:
                runs.append((offset, reads_state, []))
            runs[-1][2].append(part)
        width, terms = weight.tensor.numel() // x.width, []
        for offset, _, parts in runs:
            operand = self.graph.concat(parts)
            columns = (offset, offset + operand.width) if len(runs) > 1 else None
            source = WeightSource("matrix", weight.tensor_index, is_transposed, columns)
            if operand.width == 1 or width == 1:  # which a loop does in passing
                vector = self.get_argument(source._replace(group="vector"), operand.width * width)
                terms.append(
                    operand * vector if width > 1 else self.graph.reduce("sum", operand * vector)
                )
            else:
                terms.append(
                    self.graph.matmul(operand, self.add_source(source, operand.width), width)
                )
        result = sum(terms[1:], terms[0])
        return result if bias is None else result + self.get_vector(bias)


def _check_tensor(tensor: Tensor) -> None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not (is_plain and tensor.is_cpu and tensor.numel()) or tensor.is_complex():
        raise UnsupportedError("on a tensor that isn't a dense, real, non-empty one on the CPU")
