"""The ops' fake kernels, which give compilers the shapes of the results."""

import itertools
import math

import torch
from torch import Tensor

from .._core.config import LayerSizes, Shape
from .._core.inputs import RNNInputs, RNNOutputs
from .._core.reference import get_acc_dtype
from .._core.validation import check_inputs
from . import encoding
from .library import library


def _decode_checked(tensors: list[Tensor], flags: int) -> RNNInputs:
    inputs = encoding.decode_inputs(encoding.decode_settings(flags), tensors)
    check_inputs(inputs, read_values=False)
    # One meta tensor sends a whole call here, where a real input would get unwritten results.
    for tensor in tensors:
        is_on_host = tensor is inputs.batch_sizes or tensor is inputs.lengths
        if tensor.device != (
            expected := torch.device("cpu") if is_on_host else inputs.input.device
        ):
            raise ValueError(
                f"seqext: Expected a tensor's device to be {expected}, got {tensor.device}"
            )
    return inputs


def _get_state_shapes(inputs: RNNInputs) -> list[Shape]:
    batch_size = inputs.input.shape[-2]
    if inputs.batch_sizes is not None and inputs.states:
        batch_size = inputs.states[0].shape[1]
    elif inputs.batch_sizes is not None:  # it is then known only at run time
        batch_size = torch.library.get_ctx().new_dynamic_size()  # type: ignore[assignment]
    return inputs.config.get_state_shapes(batch_size, inputs.config.infer_sizes(inputs.weights))


def _fake_forward(tensors: list[Tensor], flags: int, *scalars: object) -> list[Tensor]:
    inputs = _decode_checked(tensors, flags)
    config, input = inputs.config, inputs.input
    sizes, layers = config.infer_sizes(inputs.weights), config.num_layers

    def new_sequences(size: int, count: int) -> list[Tensor]:
        shape = (*input.shape[:-1], config.num_directions * size)
        return [input.new_empty(shape) for _ in range(count)]

    histories = [] if config.is_single_step else [new_sequences(sizes.output_size, 1)]
    if inputs.return_all_states:
        histories = [new_sequences(sizes.output_size, layers)]
        histories += [new_sequences(sizes.hidden_size, layers) for _ in config.cell.states[1:]]
    outputs = RNNOutputs([input.new_empty(shape) for shape in _get_state_shapes(inputs)], histories)
    if not encoding.is_saving(flags):
        return encoding.encode_outputs(outputs)
    shape = (
        config.num_directions,
        math.prod(input.shape[:-1]),
        encoding.get_saved_size(config, sizes),
    )
    saves_low_precision = input.is_cuda and config.cell.torch_op and not config.layer_norm
    dtype = input.dtype if saves_low_precision else get_acc_dtype(input.dtype)  # see cuda/launch.h
    activations = [input.new_empty(shape, dtype=dtype) for _ in range(layers)]
    return encoding.join_saved(outputs, new_sequences(sizes.output_size, layers - 1), activations)


def _fake_frozen(tensors: list[Tensor], flags: int, zoneout: float, *sizes: int) -> list[Tensor]:
    settings, input = encoding.decode_settings(flags), tensors[encoding.INPUT]
    for weight in itertools.chain(*encoding.group_frozen_weights(settings, tensors)):
        if weight.device != input.device:
            raise ValueError(
                f"seqext: Expected a weight's device to be {input.device}, got {weight.device}"
            )
    input_size = input.shape[-1] if input.dim() else 0
    shapes = settings.config.get_weight_shapes(input_size, LayerSizes(*sizes))
    unpacked = encoding.replace_frozen_weights(settings, tensors, [*map(input.new_empty, shapes)])
    return _fake_forward(unpacked, flags)


def _fake_backward(tensors: list[Tensor], flags: int, *scalars: object) -> list[Tensor]:
    inputs = _decode_checked(tensors, flags)
    for_input, for_states, for_weights = encoding.decode_grad_groups(flags)
    shapes: list[Shape] = [inputs.input.shape] if for_input else []
    shapes += _get_state_shapes(inputs) if for_states else []
    shapes += [weight.shape for weight in inputs.weights] if for_weights else []
    return [inputs.input.new_empty(shape) for shape in shapes]


torch.library.register_fake("seqext::stack", _fake_forward, lib=library)
torch.library.register_fake("seqext::forward", _fake_forward, lib=library)
torch.library.register_fake("seqext::frozen.stack", _fake_frozen, lib=library)
torch.library.register_fake("seqext::frozen.exported", _fake_frozen, lib=library)
torch.library.register_fake("seqext::backward", _fake_backward, lib=library)
