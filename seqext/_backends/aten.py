"""torch's own recurrent ops: for other devices and tensors, for cuDNN, and for tracing."""

import math
import threading

import torch

from .._core.inputs import RNNInputs, RNNOutputs, run_layer_by_layer
from .._core.validation import check_inputs
from .._runtime.torch_private import has_only_transforms, is_functorch_active


class _OverrideBypass(threading.local):
    """In a `with` block, this thread's calls reach torch's kernels while `enable` is on."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


bypass_aten_override = _OverrideBypass()


def list_unsupported_options(inputs: RNNInputs) -> list[str]:
    """Returns the names of what torch's ops can't express."""
    config = inputs.config
    is_used = {
        f"the cell {config.cell.name}": config.cell.torch_op is None,
        "layer_norm": config.layer_norm,
        "lengths": inputs.lengths is not None,
        "reset": inputs.reset is not None,
        "return_all_states": inputs.return_all_states and config.state_count > 1,
        "recurrent_dropout": inputs.recurrent_masks,
        "zoneout": inputs.zoneout_masks or inputs.zoneout,
        "state_grad_clip": inputs.state_grad_clip != math.inf,
    }
    return [name for name, value in is_used.items() if value]


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    if is_functorch_active() and not _is_step_under_grad(inputs):
        return "torch's ops lack batching rules and forward derivatives"
    options = list_unsupported_options(inputs)
    return f"torch's ops can't express {', '.join(options)}" if options else None


def _is_step_under_grad(inputs: RNNInputs) -> bool:
    """On the CPU torch's cells are a few elementary ops, and fewer than the reference's."""
    is_composite = (
        inputs.config.is_single_step and inputs.input.is_cpu and inputs.input.itemsize > 2
    )
    return is_composite and not torch.compiler.is_compiling() and has_only_transforms("Grad")


def run(inputs: RNNInputs) -> RNNOutputs:
    check_inputs(inputs)
    return run_checked(inputs, inputs.requires_grad())


def run_checked(inputs: RNNInputs, training: bool) -> RNNOutputs:
    """cuDNN saves what its backward needs only if `training`."""
    config, input, weights = inputs.config, inputs.input, inputs.weights
    if config.num_layers > 1 and (inputs.dropout_masks or inputs.return_all_states):
        if input.is_cuda and not config.bias:
            # In the stack's flat buffer, cuDNN would take the next layer's weights for the biases.
            inputs = inputs._replace(weights=[weights[0].clone(), *weights[1:]])
        return run_layer_by_layer(inputs, lambda layer: run_checked(layer, training))
    sizes = inputs.batch_sizes
    # A trace must record both as tensors.
    batch_size = input.size(input.dim() - 2) if sizes is None else sizes[0]
    states = inputs.get_initial_states(batch_size)  # type: ignore[arg-type]
    hx = states if config.state_count > 1 else states[0]
    op = getattr(torch, f"{config.cell.torch_op}{'_cell' * config.is_single_step}")
    if config.is_single_step:
        state = op(input, hx, *weights)
        return RNNOutputs(state if config.state_count > 1 else [state])
    settings = config.bias, config.num_layers, 0.0, training, config.bidirectional
    if sizes is None:
        output, *final_states = op(input, hx, list(weights), *settings, False)
    else:
        output, *final_states = op(input, sizes, hx, list(weights), *settings)
    return RNNOutputs(final_states, [[output]])
