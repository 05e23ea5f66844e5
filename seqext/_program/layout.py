"""Which element of which value each element of a recorded tensor is.

A tensor of *codes* has the shape of the tensor that it describes, and holds each element's row of
the batch and its column among all the values. Views, slices, concatenations and assignments are
lowered by running the user's own call on the codes, which also reproduces their aliasing.
"""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._codegen.graph import Graph, UnsupportedError, Value

_ROW_SHIFT = 40
MAX_PARTS = 64  # of a row; each gets code of its own

# The dimension of the batch. A batch of one row has none: all its elements are columns.
type Axis = int | None


def to_rows(tensor: Tensor, axis: Axis, start: int = 0) -> Tensor:
    """Returns `(..., batch, width)`, keeping the dimensions before `start`."""
    leading = tensor.shape[:start]
    if axis is None:
        return tensor.reshape(*leading, 1, -1)
    tensor = tensor.movedim(start + axis, start) if axis else tensor
    return tensor if tensor.dim() == start + 2 else tensor.reshape(*tensor.shape[: start + 1], -1)


def from_rows(rows: Tensor, shape: Sequence[int], axis: Axis) -> Tensor:
    """The inverse of `to_rows`."""
    leading = rows.shape[:-2]
    if not axis:
        return rows if rows.shape[-2:] == shape else rows.reshape((*leading, *shape))
    moved = rows.reshape(*leading, shape[axis], *shape[:axis], *shape[axis + 1 :])
    return moved.movedim(len(leading), len(leading) + axis).contiguous()


class Layout:
    def __init__(self, graph: Graph, row_count: int) -> None:
        self.graph, self.row_count = graph, row_count
        self._values: list[Value] = []
        self._starts = [0]  # each value's first column, and then the next one's

    def encode(self, value: Value, shape: Sequence[int], axis: Axis) -> Tensor:
        width = torch.Size(shape).numel() // self.row_count
        if not width:
            raise UnsupportedError("on an empty tensor")
        self._values.append(self.graph.broadcast(value, width))
        self._starts.append(self._starts[-1] + width)
        columns = torch.arange(*self._starts[-2:], device="cpu")
        return from_rows(self._get_rows()[:, None] << _ROW_SHIFT | columns, shape, axis)

    def _get_rows(self) -> Tensor:
        return torch.arange(self.row_count, device="cpu")

    def find_axis(self, codes: Tensor) -> Axis:
        if not codes.numel():
            raise UnsupportedError("on an empty tensor")
        if self.row_count == 1:
            return None
        for axis, size in enumerate(codes.shape):
            if size == self.row_count and self._is_axis(codes, axis):
                return axis
        raise UnsupportedError("across the rows of the batch")

    def _is_axis(self, codes: Tensor, axis: Axis) -> bool:
        rows = to_rows(codes, axis)
        columns = rows - (self._get_rows()[:, None] << _ROW_SHIFT)
        return bool((columns == columns[0]).all() and (columns >> _ROW_SHIFT == 0).all())

    def decode(self, codes: Tensor, axis: Axis) -> Value:
        if self.find_axis(codes) != axis:
            raise UnsupportedError("across the rows of the batch")
        columns, parts, first = to_rows(codes, axis)[0].tolist(), [], 0
        while first < len(columns):
            # A run of consecutive columns of one value, or of one column repeated.
            start, end = columns[first], first + 1
            index = bisect.bisect_right(self._starts, start) - 1
            stride = int(columns[end : end + 1] != [start])
            limit = self._starts[index + 1]
            while end < len(columns) and columns[end] == start + stride * (end - first) < limit:
                end += 1
            width = end - first if stride else 1
            part = self.graph.slice(self._values[index], start - self._starts[index], width)
            parts.append(self.graph.broadcast(part, end - first))
            first = end
            _check_part_count(len(parts))
        value = self.graph.concat(parts)
        _check_part_count(len(value.operands))
        return value

    def split_groups(self, codes: Tensor, dims: Sequence[int]) -> tuple[list[Value], Axis]:
        """Returns a value that spans `dims` for each index of the other dimensions, and the
        batch's axis among those."""
        count = codes.dim() - len(dims)
        codes = codes.movedim(tuple(dims), tuple(range(count, codes.dim())))
        axis = self.find_axis(codes)
        if axis is not None and axis >= count:
            raise UnsupportedError("across the rows of the batch")
        groups = to_rows(codes, axis).unflatten(1, (-1, codes.shape[count:].numel())).unbind(1)
        _check_part_count(len(groups))
        return [self.decode(group, None if axis is None else 0) for group in groups], axis

    def map_groups(
        self, codes: Tensor, dims: Sequence[int], function: Callable[[Value], Value]
    ) -> Tensor:
        """The result has the other dimensions, and then one for `function`'s width."""
        groups, axis = self.split_groups(codes, dims)
        results = [function(group) for group in groups]
        return self.join_groups(results, get_other_sizes(codes, dims), axis)

    def join_groups(self, values: Sequence[Value], sizes: Sequence[int], axis: Axis) -> Tensor:
        return self.encode(self.graph.concat(values), (*sizes, values[0].width), axis)


def get_other_sizes(tensor: Tensor, dims: Sequence[int]) -> list[int]:
    excluded = {dim % tensor.dim() for dim in dims}
    return [size for dim, size in enumerate(tensor.shape) if dim not in excluded]


def _check_part_count(count: int) -> None:
    if count > MAX_PARTS:
        raise UnsupportedError(f"on a row that is made of more than {MAX_PARTS} separate parts")
