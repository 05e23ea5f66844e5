"""What an autograd node saves of its arguments, so that backward sees what forward saw."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.config import RNNConfig
from .._ops.encoding import INPUT, OpSettings
from .._runtime.torch_private import will_backward_reach

# `ctx` of an autograd.Function: a graph node, which takes any attribute.
type Context = Any

_EXACT_TENSOR_TYPES = nn.Parameter, Tensor


def detach_weights(weights: Sequence[Tensor]) -> list[Tensor]:
    """Autograd saves a leaf itself, and so would follow `weight.data = other`. An alias stays."""
    return [w.detach() if w.is_leaf and type(w) in _EXACT_TENSOR_TYPES else w for w in weights]


def reattach_to_graph(
    ctx: Context, tensors: Sequence[Tensor], needs_grad: Sequence[bool]
) -> list[Tensor]:
    """Returns a node's first tensor arguments, with the detached ones back in the graph."""
    result, edges = list(tensors), ctx.next_functions
    for i, is_needed in enumerate(needs_grad):
        if is_needed and not (value := result[i]).requires_grad:
            leaf = edges[i][0].variable
            result[i] = leaf if leaf.is_set_to(value) else value + (leaf - leaf.detach())
    return result


def will_reach_weights(ctx: Context) -> bool:
    """False if this backward uses no weight's gradient, as for a penalty on the input's."""
    edges = ctx.next_functions[ctx.settings.weights]
    return any([node and will_backward_reach(node) for node, _ in edges])


def clone_mutable_inputs(settings: OpSettings, tensors: list[Tensor]) -> None:
    """Users edit in place what torch.nn happens not to save, as in `x += layer(x)[0]`: an input
    that it must make contiguous on the CPU, and whatever meets weights that need no gradient."""
    input, first_weight = tensors[INPUT], settings.weights.start
    if not tensors[first_weight].requires_grad:
        tensors[INPUT] = input.clone()
    elif input.dim() == 3 and not input.is_contiguous() and input.is_cpu:
        tensors[INPUT] = input.contiguous()
    if not tensors[min(first_weight + 1, len(tensors) - 1)].requires_grad:  # weight_hh, if any
        tensors[settings.states] = [state.clone() for state in tensors[settings.states]]


def get_saved_dtype(config: RNNConfig, input: Tensor, activations: Tensor) -> torch.dtype | None:
    """Returns the 16-bit dtype in which a single step saves its activations, as torch.nn saves its
    gates, or None. The CPU writes them in float32, and a loop would take twice torch's memory."""
    if input.itemsize <= 2:
        dtype = input.dtype
    elif torch.is_autocast_enabled("cpu") and input.is_cpu:
        dtype = torch.get_autocast_dtype("cpu")
    else:
        return None
    is_one_step = config.is_single_step or (input.dim() == 3 and input.shape[0] == 1)
    return dtype if is_one_step and not config.layer_norm and activations.itemsize == 4 else None


def hold_grad_accumulators(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Under anomaly mode, keep the result until `Function.apply` has returned.

    torch creates a leaf's accumulator under the leaf's mutex, and anomaly mode takes the GIL there.
    `Function.apply` waits for that mutex with the GIL held, so two threads could deadlock. An op
    releases the GIL first, and its result keeps the accumulator alive.
    """
    if not torch.is_anomaly_enabled():
        return []
    return [tensor.view_as(tensor) for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
