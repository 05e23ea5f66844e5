"""The ops' checks on their inputs, for the backends that run no op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.torch_private import is_fake
from .config import Shape
from .inputs import RNNInputs


class InvalidOptionError(ValueError):
    """About an argument that torch.nn lacks, and so has no error for."""


def has_values(tensor: Tensor) -> bool:
    return not (torch.compiler.is_dynamo_compiling() or is_fake(tensor) or tensor.is_meta)


def is_static(sizes: Sequence[int]) -> bool:
    """Whether a compiler or an exporter takes each of these sizes as a constant."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports SymPy

    return all([has_static_value(size) for size in sizes])


def check_tensor(name: str, tensor: Tensor, shape: Shape, like: Tensor) -> None:
    """Checks that `tensor` has `shape`, and the dtype and device of `like`."""
    if tensor.shape != shape:
        raise ValueError(f"seqext: {name} must have shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype != like.dtype:
        raise ValueError(f"seqext: Expected {name}.dtype to be {like.dtype}, got {tensor.dtype}")
    if tensor.device != like.device:
        raise ValueError(f"seqext: Expected {name}.device to be {like.device}, got {tensor.device}")


def check_batch_sizes(batch_sizes: Tensor, token_count: int) -> int:
    """Checks a PackedSequence's `(seq_len,)` sizes, and returns the batch size."""
    sizes = batch_sizes.tolist() if batch_sizes.dim() == 1 else []
    is_descending = sizes and sizes == sorted(sizes, reverse=True) and sizes[-1] >= 0
    if batch_sizes.dtype != torch.int64 or not is_descending or sum(sizes) != token_count:
        raise ValueError(
            f"seqext: batch_sizes must be int64, not rise, and add up to {token_count}, "
            f"got {batch_sizes}"
        )
    return sizes[0]


def check_inputs(inputs: RNNInputs, read_values: bool = True) -> None:
    """Rejects what `seqext::forward` would; torch's own ops broadcast some of it, or crash."""
    config, input, weights = inputs.config, inputs.input, inputs.weights
    dims = 2 if config.is_single_step or inputs.batch_sizes is not None else 3
    if input.dim() != dims or not (input.is_floating_point() or input.is_complex()):
        actual = f"{input.dtype} of shape {tuple(input.shape)}"
        raise ValueError(
            f"seqext: input must be floating point with {dims} dimensions, got {actual}"
        )
    if dims == 3 and input.shape[0] == 0:
        raise ValueError(
            f"seqext: input must have at least one step, got shape {tuple(input.shape)}"
        )
    if len(weights) != len(config.weight_keys):
        raise ValueError(f"seqext: Expected {len(config.weight_keys)} weights, got {len(weights)}")
    if config.cell.torch_op and weights[1].dim() != 2:
        raise ValueError(f"seqext: weight_hh must be 2-D, got shape {tuple(weights[1].shape)}")
    sizes = config.infer_sizes(weights)
    width = config.num_directions * config.cell.gates * sizes.hidden_size
    if config.has_precomputed_input and input.shape[-1] != width:
        raise ValueError(
            f"seqext: the input's product must have {width} features, got {input.shape[-1]}"
        )
    shapes = config.get_weight_shapes(input.shape[-1], sizes)
    for key, weight, shape in zip(config.weight_keys, weights, shapes, strict=True):
        heads = config.count_heads(key.role, weight)
        check_tensor(key.role, weight, (*shape[:-1], shape[-1] // heads), input)

    batch_size = input.shape[-2]
    if inputs.batch_sizes is not None:
        if read_values and has_values(inputs.batch_sizes):
            batch_size = check_batch_sizes(inputs.batch_sizes, batch_size)
        elif inputs.states and inputs.states[0].dim() == 3:
            batch_size = inputs.states[0].shape[1]
    shapes = config.get_state_shapes(batch_size, sizes)
    for name, state, shape in zip(config.cell.states, inputs.states, shapes, strict=False):
        check_tensor(f"{name}0", state, shape, input)
    if read_values and inputs.lengths is not None and has_values(inputs.lengths):
        for length in torch.func.debug_unwrap(inputs.lengths).flatten().tolist():
            if not 0 <= length <= len(input):
                raise InvalidOptionError(
                    f"seqext: lengths must lie between 0 and {len(input)}, got {length}"
                )
