"""For the dynamo ONNX exporter, which would fix the length of torch's ops.

A call becomes ONNX's recurrent nodes where they can express it, and otherwise a Scan over its step.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from .._core.chunks import reverse_rows, select_steps
from .._core.inputs import RNNInputs, RNNOutputs, Runner, run_layer_by_layer
from .._core.reference import get_valid_mask, run_python_loop, run_reference
from .._core.validation import check_inputs
from .._runtime.torch_private import constant_when_compiled, is_fake
from . import aten, scan

_SATURATING_INPUT = 1e4  # of a gate; float16 can hold it


def is_capturing(input: Tensor) -> bool:
    """Whether the exporter is capturing this call. Its flags are set for every thread."""
    if is_dynamo_compiling() or not is_exporting():
        return False
    return torch.onnx.is_in_onnx_export() and is_fake(input)


@constant_when_compiled
def is_in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()  # which Dynamo, asked directly, takes to be false


def reject_options(target: str, options: Sequence[str], fix: str) -> None:
    if options:
        raise NotImplementedError(f"seqext: {target} can't express {', '.join(options)}. {fix}")


def _reject_random_masks(options: Sequence[str]) -> None:
    reject_options("ONNX", options, "Call model.eval() first, so that it draws no random masks.")


def reject_option_in_export(option: str, input: Tensor) -> None:
    """The exporter tries again through Dynamo when its first capture raises."""
    if (is_dynamo_compiling() or is_fake(input)) and is_in_onnx_export():
        _reject_random_masks([option])


def list_unsupported_options(inputs: RNNInputs) -> list[str]:
    """Returns what the recurrent nodes can't express. An ONNX model has no gradients to clip."""
    options = [name for name in aten.list_unsupported_options(inputs) if name != "state_grad_clip"]
    return options + ["proj_size"] * inputs.config.has_projection


def run_as_sequence(inputs: RNNInputs, run_sequence: Runner) -> RNNOutputs:
    """Makes a call one that recurrent nodes take. A cell's is a sequence of one step. bfloat16,
    which they lack before opset 22, is stored as it is and computed in float32, as in the kernels.
    """
    if inputs.input.dtype == torch.bfloat16:
        outputs = run_as_sequence(inputs.map_operands(Tensor.float), run_sequence)
        return outputs.map_tensors(Tensor.bfloat16)
    if not inputs.config.is_single_step:
        return run_sequence(inputs)
    config, states = inputs.config.replace(is_single_step=False), [x[None] for x in inputs.states]
    outputs = run_sequence(RNNInputs(config, inputs.input[None], states, inputs.weights))
    return RNNOutputs([state.squeeze(0) for state in outputs.final_states])


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    return None if is_capturing(inputs.input) else "nothing is exporting the call to ONNX"


def run(inputs: RNNInputs) -> RNNOutputs:
    check_inputs(inputs)
    if inputs.batch_sizes is not None:
        reject_options("ONNX", ["a PackedSequence"], "Pass padded input and lengths instead.")
    masks = {"recurrent_dropout": inputs.recurrent_masks, "zoneout": inputs.zoneout_masks}
    _reject_random_masks([name for name, values in masks.items() if values])
    if any(option != "lengths" for option in list_unsupported_options(inputs)):
        loop = run_python_loop if inputs.config.is_single_step else scan.run_scan_loop
        return run_reference(
            inputs.map_operands(Tensor.detach)._replace(state_grad_clip=math.inf), loop
        )
    emit_layer = _emit_node if inputs.lengths is None else _emit_padded_layer
    return run_as_sequence(inputs, lambda sequence: run_layer_by_layer(sequence, emit_layer))


def _emit_padded_layer(inputs: RNNInputs) -> RNNOutputs:
    """Relies on no node's `sequence_lens`, which only spares work here. OpenVINO ignores it when
    a size is dynamic, and ONNX specifies neither the padding nor an empty row's final states.

    So each direction is a forward node, with the padding after each row's last step.
    """
    config, valid = inputs.config, get_valid_mask(inputs)
    assert inputs.lengths is not None and valid is not None
    lengths, is_padding = inputs.lengths.to(valid.device), ~valid[..., None]
    input = inputs.input.masked_fill(is_padding, 0)
    states, outputs, final_states = inputs.get_initial_states(input.shape[1]), [], []
    for d in range(config.num_directions):
        x = reverse_rows(input, lengths) if d else input
        weights = config.select_weights(inputs.weights, d)
        if config.state_count > 1:  # one more feature holds c, by i = 0 and f = 1 in the padding
            column = x.new_tensor([-_SATURATING_INPUT, _SATURATING_INPUT, 0, 0])
            column = column[:, None].expand(4, states[1].shape[2]).reshape(-1, 1)
            weights["weight_ih"] = torch.cat([weights["weight_ih"], column], 1)
            x = torch.cat([x, is_padding.to(x.dtype)], 2)
        initial = [state[d : d + 1] for state in states]
        direction = config.replace(bidirectional=False)
        results = _emit_node(RNNInputs(direction, x, initial, [*weights.values()], lengths=lengths))
        output = results.get_output().masked_fill(is_padding, 0)
        finals = select_steps(output, (lengths - 1).clamp(min=0)[None]), *results.final_states[1:]
        pairs = zip(initial, finals, strict=True)
        final_states.append([torch.where((lengths == 0)[:, None], a, b) for a, b in pairs])
        outputs.append(reverse_rows(output, lengths) if d else output)
    joined = [torch.cat(parts) for parts in zip(*final_states, strict=True)]
    return RNNOutputs(joined, [[torch.cat(outputs, 2)]])


def _emit_node(inputs: RNNInputs) -> RNNOutputs:
    config, input, lengths = inputs.config, inputs.input, inputs.lengths
    assert config.cell.onnx_node is not None
    operator, gate_order, activations = config.cell.onnx_node
    states = inputs.get_initial_states(input.shape[1])
    hidden_size = int(states[0].shape[2])

    def stack_directions(role: str) -> Tensor:
        # Slices, since the exporter doesn't fold a Split into the stored weights.
        directions = range(config.num_directions)
        weight = torch.stack([config.select_weights(inputs.weights, d)[role] for d in directions])
        return torch.cat(
            [weight[:, i * hidden_size : (i + 1) * hidden_size] for i in gate_order], 1
        )

    direction = "bidirectional" if config.bidirectional else "forward"
    attributes: dict[str, Any] = {"hidden_size": hidden_size, "direction": direction}
    if activations:
        attributes["activations"] = list(activations) * config.num_directions
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    bias = None
    if config.bias:
        bias = torch.cat([stack_directions("bias_ih"), stack_directions("bias_hh")], 1)
    lengths = None if lengths is None else lengths.to(input.device, torch.int32)
    shapes = [(input.shape[0], *states[0].shape), *(state.shape for state in states)]
    output, *final_states = torch.onnx.ops.symbolic_multi_out(
        operator,
        [
            input,
            stack_directions("weight_ih"),
            stack_directions("weight_hh"),
            bias,
            lengths,
            *states,
        ],
        attributes,
        dtypes=[input.dtype] * len(shapes),
        shapes=shapes,
    )
    return RNNOutputs(final_states, [[torch.cat(output.unbind(1), 2)]])
