"""The stored form of a frozen matrix, which is also what the kernels read on every CPU.

Rows are padded with zeros to a multiple of 16 and cut into panels of 16. With `row = 16 p + i`:

- float32: `panels[p, k, i]` is `weight[row, k]`.
- int16: `(panels[p, k // 2, i, k % 2] + residual[p, k, i]) * scale[band(k), row] * factor[k]` is
  `weight[row, k]`. One tensor holds the scales and then the columns' factors. The kernels multiply
  each feature by its factor before they quantize it. A band has up to 512 columns. The float16
  residuals are read only for input rows that are multiplied in float32. Only the first layer's
  weight_ih has them, since only its input has an arbitrary range.
- int8: as int16, with `panels[p, k // 4 + k // 32 + 1, i, k % 4]` for the integer, and columns
  padded to groups of 32. `panels[p, 9 * g, i]` is two int16: minus the sum of group g's integers
  with `k % 4 < 2`, and of its others. Each of those two sets has an L2 norm of at most 181, and no
  pair `k // 2` sums to over 128; csrc/cpu/matmul/int8.h says why. After the factors comes a row's
  typical norm in a band, without the factors, from which the kernels tell outliers.

Format version 2 had one band and no residuals, and version 1 also had no factors. Changing these
layouts or `_select_precision` changes `state_dict`s, and needs a new format version.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.native import native

FORMAT_VERSION = 3
_PANEL = 16
_MAX_BAND = 512  # kMaxBand in csrc/layer.h
_GROUP = 32  # kInt8Group there


class PackedMatrix(NamedTuple):
    """Each field's name replaces "weight" in the name of its buffer."""

    panels: Tensor
    scale: Tensor | None = None
    residual: Tensor | None = None


def _select_precision(precision: str, rows: int, columns: int) -> str:
    """Below these sizes, quantizing each row of activations costs more than the product saves."""
    if columns < 16 or rows * columns < 8192:
        return "float32"
    return "int16" if precision == "int8" and columns < 2 * _GROUP else precision


def _count_bands(columns: int) -> int:
    return -(-columns // _MAX_BAND)


def _get_band_size(columns: int) -> int:
    return -(-columns // (_GROUP * _count_bands(columns))) * _GROUP


def pack(weight: Tensor, precision: str, with_residual: bool = False) -> PackedMatrix:
    """Packs a `(rows, columns)` matrix on the CPU."""
    rows, columns = weight.shape
    weight = weight.float().contiguous()
    padded = F.pad(weight, (0, 0, 0, -rows % _PANEL))
    float_panels = padded.view(-1, _PANEL, columns).transpose(1, 2)
    precision = _select_precision(precision, rows, columns)
    if precision == "float32":
        return PackedMatrix(float_panels.contiguous())
    panels, scale = _quantize_int16(weight)
    if precision == "int8":
        panels, scale = _quantize_int8(padded, scale[-columns:])
    if not with_residual:
        return PackedMatrix(panels, scale)
    integers, units = _split_integers(panels, scale, columns)
    residual = (float_panels / units - integers).nan_to_num(0, 0, 0)
    return PackedMatrix(panels, scale, residual.half().contiguous())


def _quantize_int16(weight: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    panels = weight.new_empty(-(-rows // _PANEL), (columns + 1) // 2, _PANEL, 2, dtype=torch.int16)
    scale = weight.new_empty(_count_bands(columns) * len(panels) * _PANEL + columns)
    addresses = [tensor.data_ptr() for tensor in (panels, scale, weight)]
    if not all(addresses) or not weight.is_cpu:
        raise ValueError("seqext: weights must hold values on the CPU to be frozen in integers")
    if not native.quantize_int16(addresses[0], addresses[1], addresses[2], rows, columns):
        raise MemoryError(f"seqext: out of memory while quantizing a ({rows}, {columns}) weight")
    return panels, scale


def _quantize_int8(weight: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` has whole panels of rows. A band that isn't finite gets a scale of NaN."""
    rows, columns = weight.shape
    bands, band_size = _count_bands(columns), _get_band_size(columns)
    values = F.pad(weight.double() / factors, (0, bands * band_size - columns))
    values = values.view(rows, bands, -1, _GROUP // 4, 2, 2)  # group, word, half, pair
    peaks = torch.maximum(values.abs().amax(-1), values.sum(-1).abs()).amax((2, 3, 4))
    squares = values.square().sum((3, 5))
    # Rounding adds up to 1 to the sum of a pair, and up to 2 to the norm of 16 values.
    scales = torch.maximum(peaks / 126.99, squares.amax((2, 3)).sqrt() / 178.9)
    scales = scales.float().clamp(min=2.0**-126).nan_to_num(torch.nan, torch.nan)
    integers = (values / scales[:, :, None, None, None, None]).nan_to_num(0).round().to(torch.int8)
    integers = integers.flatten(1, 2)[:, : -(-columns // _GROUP)]
    sums = -integers.sum((2, 4), dtype=torch.int16)
    words = torch.cat([sums.view(torch.int8)[:, :, None], integers.flatten(3)], 2)
    panels = words.view(rows // _PANEL, _PANEL, -1, 4).transpose(1, 2).contiguous()
    row_norm = squares.sum((2, 3)).nan_to_num(0, 0).mean(0).max().sqrt().float()
    return panels, torch.cat([scales.T.flatten(), factors, row_norm[None]])


def unpack(packed: PackedMatrix, rows: int, columns: int) -> Tensor:
    """Returns the `(rows, columns)` matrix in float32."""
    values = packed.panels
    if packed.scale is not None:
        values, units = _split_integers(values, packed.scale, columns)
        values = ((values if packed.residual is None else values + packed.residual) * units).float()
    return values.transpose(1, 2).reshape(-1, columns)[:rows].clone()


def _split_integers(panels: Tensor, scale: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Returns the integers and the value of each one's unit, as float64 `(panels, columns, 16)`."""
    if panels.dtype == torch.int8:
        panels, scale = (
            panels.unflatten(1, (-1, _GROUP // 4 + 1))[:, :, 1:].flatten(1, 2),
            scale[:-1],
        )
    row_scales = scale[:-columns].view(_count_bands(columns), -1, _PANEL).transpose(0, 1).double()
    units = row_scales.repeat_interleave(_get_band_size(columns), 1)[:, :columns]
    integers = panels.transpose(2, 3).flatten(1, 2)[:, :columns]
    return integers.double(), units * scale[-columns:, None]


def upgrade(packed: PackedMatrix, version: int, columns: int, with_residual: bool) -> PackedMatrix:
    """Converts an int16 matrix of an earlier format version, with this many `columns`."""
    panels, scale, _ = packed
    assert scale is not None
    rows = len(panels) * _PANEL
    if version == 1:  # it didn't record an odd column count, but left zeros beyond it
        stored_columns = 2 * panels.shape[1] - int(columns % 2 and not panels[:, -1, :, 1].any())
        scale = torch.cat([scale, scale.new_ones(stored_columns)])
    scale = torch.cat([scale[:rows].repeat(_count_bands(columns)), scale[rows:]])
    residual = panels.new_zeros(len(panels), columns, _PANEL, dtype=torch.float16)
    return PackedMatrix(panels, scale, residual if with_residual else None)
