"""Keras 3's `LSTM`, `GRU` and `SimpleRNN` on its torch backend, which loops over steps in Python.

It replaces `inner_loop`, so states, dropout masks and `Bidirectional` stay Keras's own code.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.cells import CELLS
from ..._core.config import get_config
from ..._core.inputs import RNNInputs
from ..._modules.discovery import has_builtin_keras_cell
from ..._program.unroll import try_unroll
from ..._runtime.torch_private import get_forward_hooks
from ..fused_call import try_fused
from ..profiling import CallDescription, describe_layer
from .base import Adapter, Override, get_missing_attribute_reason, make_fused_call

_LAYER_ATTRIBUTES = "go_backwards", "return_sequences", "stateful", "zero_output_for_mask"
_COMMON_ATTRIBUTES = (
    *("units", "kernel", "recurrent_kernel", "bias", "activation", "activity_regularizer"),
    *("dropout", "recurrent_dropout", "get_dropout_mask", "get_recurrent_dropout_mask"),
)
_CELL_ATTRIBUTES = {
    "LSTMCell": (*_COMMON_ATTRIBUTES, "recurrent_activation"),
    "GRUCell": (*_COMMON_ATTRIBUTES, "recurrent_activation", "reset_after"),
    "SimpleRNNCell": _COMMON_ATTRIBUTES,
}


def _get_input(layer: Any, sequences: object, *args: object, **kwargs: object) -> Tensor | None:
    """Leaves out nested inputs, and custom cells, which a report lists as `convert` does."""
    is_sequence = isinstance(sequences, Tensor) and sequences.dim() == 3
    return sequences if is_sequence and has_builtin_keras_cell(layer) else None  # type: ignore


def _get_base_input(
    layer: Any, sequences: object, *args: object, **kwargs: object
) -> Tensor | None:
    """An `LSTM` or a `GRU` reaches `RNN.inner_loop` after the adapter has declined its call."""
    layers = sys.modules["keras"].layers
    return None if isinstance(layer, layers.LSTM | layers.GRU) else _get_input(layer, sequences)


def _get_unsupported_reason(layer: Any, sequences: Tensor, mask: object) -> str | None:
    cell = layer.cell
    if reason := get_missing_attribute_reason(
        layer, _LAYER_ATTRIBUTES
    ) or get_missing_attribute_reason(cell, _CELL_ATTRIBUTES[type(cell).__name__]):
        return reason
    if get_forward_hooks(cell) or cell.activity_regularizer is not None:
        return "its cell has hooks or an activity_regularizer"
    if cell.compute_dtype != layer.compute_dtype:
        return "the layer and its cell have different compute dtypes"
    if max(cell.dropout, cell.recurrent_dropout) >= 1:
        return "a dropout rate is 1"
    if mask is not None and getattr(mask, "shape", None) != sequences.shape[:2]:
        return "the mask's shape is not (batch, steps)"
    return None


def _try_inner_loop(
    layer: Any, sequences: Tensor, initial_state: Any, mask: Any, training: bool = False
) -> tuple[Tensor, Tensor, list[Tensor]] | str:
    """Returns the last output, the outputs in the order of processing, and the final states."""
    mask = mask[0] if isinstance(mask, list | tuple) else mask
    if reason := _get_unsupported_reason(layer, sequences, mask):
        return reason
    states = list(initial_state) if isinstance(initial_state, list | tuple) else [initial_state]
    if len(states) != 1 + (type(layer.cell).__name__ == "LSTMCell"):
        return f"the cell doesn't have {len(states)} states"
    if layer.stateful:  # Keras overwrites them before backward
        states = [state.clone() for state in states]
    input, lengths = sequences.flip(1) if layer.go_backwards else sequences, None
    if mask is not None:
        # A masked step leaves the states as they are, so each row's other steps move to its front.
        mask = (mask.flip(1) if layer.go_backwards else mask).to(input.device, torch.bool)
        input = _gather_steps(input, mask.argsort(dim=1, descending=True, stable=True))
        step_counts = mask.cumsum(1)
        lengths = mask.sum(1).cpu()

    results = _try_cell(layer.cell, input.transpose(0, 1), states, lengths, training)
    if isinstance(results, str):
        return results
    outputs, states = results
    # Without return_sequences, h stands for the last step, and the outputs need no gradient.
    outputs = outputs.transpose(0, 1) if layer.return_sequences else states[0][:, None]
    if mask is not None:
        # A masked step repeats the previous output, which is zero before the first unmasked step.
        is_output = mask if layer.zero_output_for_mask else step_counts > 0
        if layer.return_sequences:
            outputs = _gather_steps(outputs, (step_counts - 1).clamp(min=0))
        outputs = outputs.masked_fill(~is_output[:, -outputs.shape[1] :, None], 0)
    return outputs[:, -1], outputs, states


def _gather_steps(sequences: Tensor, steps: Tensor) -> Tensor:
    """Takes `(batch, seq_len, features)` and `(batch, seq_len)`. Copies whole feature vectors."""
    batch_size, seq_len = steps.shape
    tokens = steps + seq_len * torch.arange(batch_size, device=steps.device)[:, None]
    return sequences.flatten(0, 1).index_select(0, tokens.flatten()).unflatten(0, steps.shape)


def _get_kernel_cell_name(cell: Any) -> str | None:
    """Returns the key in `CELLS` of the cell with the same equations, if there is one."""
    activations, name = sys.modules["keras"].activations, type(cell).__name__
    if name == "SimpleRNNCell":
        is_tanh, is_relu = cell.activation is activations.tanh, cell.activation is activations.relu
        return "RNN_TANH" if is_tanh else "RNN_RELU" if is_relu else None
    is_standard = (
        cell.activation is activations.tanh
        and cell.recurrent_activation is activations.sigmoid
        and (name == "LSTMCell" or cell.reset_after)
    )
    return name.removesuffix("Cell") if is_standard else None


def _try_cell(
    cell: Any, input: Tensor, states: list[Tensor], lengths: Tensor | None, training: bool
) -> tuple[Tensor, list[Tensor]] | str:
    """Runs a time-major `input`. Returns the outputs and the final states."""
    # `RNN.call` has drawn the masks. A list has one for each gate.
    input_mask = cell.get_dropout_mask(input[0]) if training and cell.dropout else None
    has_recurrent_mask = training and cell.recurrent_dropout
    recurrent_mask = cell.get_recurrent_dropout_mask(states[0]) if has_recurrent_mask else None
    # `value` applies Keras's autocast and stateless scopes.
    kernel, recurrent_kernel, bias = (
        getattr(weight, "value", weight)
        for weight in (cell.kernel, cell.recurrent_kernel, cell.bias)
    )
    name = _get_kernel_cell_name(cell)
    # How an LSTM or a GRU applies its recurrent masks differs between releases.
    has_gate_masks = isinstance(input_mask, list) or (
        has_recurrent_mask and name in ("LSTM", "GRU")
    )
    if name is None or has_gate_masks:
        return _try_compiled_cell(cell, input, states, lengths, training)

    weights = [kernel.T, recurrent_kernel.T]
    if bias is not None:
        weights += bias.unbind() if name == "GRU" else [bias, torch.zeros_like(bias)]
    if name == "GRU":  # Keras has the update gate before the reset gate
        weights = [torch.cat([r, z, n]) for z, r, n in (weight.chunk(3) for weight in weights)]
    outputs = try_fused(
        RNNInputs(
            get_config(CELLS[name], bias=bias is not None),
            input if input_mask is None else input * input_mask,
            [state[None] for state in states],
            weights,
            lengths=lengths,
            recurrent_masks=() if recurrent_mask is None else [recurrent_mask[None]],
        )
    )
    if isinstance(outputs, str):
        return outputs
    return outputs.get_output(), [state.squeeze(0) for state in outputs.final_states]


def _try_compiled_cell(
    cell: Any, input: Tensor, states: list[Tensor], lengths: Tensor | None, training: bool
) -> tuple[Tensor, list[Tensor]] | str:
    """Compiles Keras's own step, for equations that the built-in kernels lack."""
    for activation in (cell.activation, getattr(cell, "recurrent_activation", None)):
        if getattr(activation, "non_trainable_variables", None):  # which each step would update
            return "its activation is a layer with a state"
    return try_unroll(partial(cell.call, training=training), input, states, lengths=lengths)


def _call_layer(
    fused_call: Callable[..., Any],
    original: Callable[..., Any],
    layer: Any,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: bool = False,
) -> object:
    """`fit` first infers shapes, by a loop over meta tensors that takes as long as several batches.
    One step gives the same shapes."""
    is_meta = _get_input(layer, sequences) is not None and sequences.is_meta
    scope = sys.modules.get("keras.src.backend.common.symbolic_scope")
    if (
        not is_meta
        or isinstance(mask, list | tuple)
        or not getattr(scope, "in_symbolic_scope", bool)()
    ):
        return fused_call(original, layer, sequences, initial_state, mask, training)
    mask = None if mask is None else mask[:, :1]
    last_output, outputs, states = original(layer, sequences[:, :1], initial_state, mask, training)
    seq_len = sequences.shape[1] if layer.return_sequences else 1
    return last_output, outputs.repeat(1, seq_len, 1), states


def _describe_call(
    layer: Any, sequences: Tensor, *args: object, **kwargs: object
) -> CallDescription:
    name = describe_layer(f"Keras {type(layer).__name__}", sequences, layer.cell.output_size)
    return CallDescription(name, *sequences.shape[:2])


def _get_backend_unsupported_reason(keras: Any) -> str | None:
    backend = keras.backend.backend()
    return None if backend == "torch" else f"its backend is {backend}, not torch"


_PARAMETER_NAMES = "self", "sequences", "initial_state", "mask", "training"
_fused_layer_call = make_fused_call("Keras", _get_input, _try_inner_loop, _describe_call)
_fused_base_call = make_fused_call("Keras", _get_base_input, _try_inner_loop, _describe_call)
ADAPTER = Adapter(
    library="Keras",
    package="keras",
    min_version=(3, 8),
    overrides=(
        Override(
            "layers.LSTM.inner_loop", _PARAMETER_NAMES, partial(_call_layer, _fused_layer_call)
        ),
        Override(
            "layers.GRU.inner_loop", _PARAMETER_NAMES, partial(_call_layer, _fused_layer_call)
        ),
        Override("layers.RNN.inner_loop", _PARAMETER_NAMES, partial(_call_layer, _fused_base_call)),
    ),
    get_unsupported_reason=_get_backend_unsupported_reason,
)
