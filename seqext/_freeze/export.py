"""Implements `seqext::frozen.exported`, the op that exporters record for a frozen module.

It runs the kernels. For ONNX and for `run_decompositions` it unpacks the weights, and is then what
the unfrozen module would be, in float32.
"""

from torch import Tensor

from .._backends import onnx, reference
from .._core.config import LayerSizes
from .._core.inputs import RNNInputs
from .._dispatch.stack_op import can_unroll, is_decomposing
from .._ops import encoding
from .._ops.library import frozen_op, library
from .panels import PackedMatrix, unpack


def _decode_unpacked(tensors: list[Tensor], flags: int, zoneout: float, *sizes: int) -> RNNInputs:
    settings, input_size = (
        encoding.decode_settings(flags, zoneout),
        tensors[encoding.INPUT].size(-1),
    )
    shapes = settings.config.get_weight_shapes(input_size, LayerSizes(*sizes))
    weights = [
        unpack(PackedMatrix(*group), *shape) if len(shape) == 2 else group[0]
        for group, shape in zip(
            encoding.group_frozen_weights(settings, tensors), shapes, strict=True
        )
    ]
    return encoding.decode_inputs(
        settings, encoding.replace_frozen_weights(settings, tensors, weights)
    )


def _run(tensors: list[Tensor], flags: int, zoneout: float, *sizes: int) -> list[Tensor]:
    input = tensors[encoding.INPUT]
    if onnx.is_capturing(input):
        return encoding.encode_outputs(onnx.run(_decode_unpacked(tensors, flags, zoneout, *sizes)))
    if is_decomposing(input) and can_unroll(encoding.decode_settings(flags), input):
        inputs = _decode_unpacked(tensors, flags, zoneout, *sizes)
        return encoding.encode_outputs(reference.run(inputs))
    return frozen_op(tensors, flags, zoneout, *sizes)


library.impl("frozen.exported", _run, "Autograd")
library.impl("frozen.exported", frozen_op, "CompositeExplicitAutograd")
