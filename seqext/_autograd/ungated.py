"""The autograd node of an RNNCell's step on the CPU.

torch.nn's step is six small ops, which take less time than the general node spends in Python. This
node makes fewer decisions. Under `create_graph` its gradients are three of torch's ops, so their
derivative needs no Python either.
"""

import functools

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._ops import encoding
from .._ops.encoding import INPUT, Grads, OpSettings
from .._ops.library import run_forward, try_run_backward
from .._runtime.torch_private import inline_or_eager, is_functorch_active
from . import deferred, double_backward, saving
from .backward import compute_node_grads
from .saving import Context

# With more, 16-bit input takes the general node, which halves the saved activations.
_MAX_16_BIT_VALUES = 1 << 10
_tanh_backward = torch.ops.aten.tanh_backward.default
_threshold_backward = torch.ops.aten.threshold_backward.default


def is_supported(settings: OpSettings, tensors: list[Tensor]) -> bool:
    """Takes a single step of a cell with one gate."""
    input = tensors[INPUT]
    if is_dynamo_compiling() or type(input) is not Tensor or not input.is_cpu:
        return False
    if settings.config.layer_norm or not double_backward.READS_SAVED_ACTIVATIONS:
        return False
    if input.itemsize > 2:
        return not is_autocast_enabled("cpu")
    weight_ih = tensors[settings.weights.start]
    return input.shape[:1].numel() * weight_ih.shape[:1].numel() <= _MAX_16_BIT_VALUES


class UngatedStep(torch.autograd.Function):
    """Takes the settings, then the op's tensors. Returns the next state twice: the second is the
    saved one, which no user can edit, and through which `create_graph` reaches this node."""

    @staticmethod
    def forward(ctx: Context, settings: OpSettings, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        arguments, index = [*tensors], settings.weights.start
        state, activations = run_forward(arguments, settings.get_save_flags(), 0.0)
        shape, weight_ih, weight_hh = state.shape, tensors[index], tensors[index + 1]
        saved_state = activations.as_strided(shape, (activations.stride(1), 1))
        link = None
        if weight_ih.numel() + shape[1] ** 2 >= deferred.MIN_UNGATED_WEIGHTS:
            link = deferred.link_step(settings, tensors, activations, ctx.needs_input_grad)
        # Backward reads no bias.
        arguments[index : index + 2] = saving.detach_weights((weight_ih, weight_hh))
        ctx.settings, ctx.seqext_link = settings, link
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments, activations, saved_state)
        return state, saved_state

    @staticmethod
    @inline_or_eager
    def backward(ctx: Context, grad: Tensor | None, saved_grad: Tensor | None) -> Grads:
        *tensors, saved_state = ctx.saved_tensors
        if saved_grad is not None:
            grad = saved_grad if grad is None else grad + saved_grad
            grad = grad if grad.dtype is tensors[INPUT].dtype else grad.to(tensors[INPUT].dtype)
        if grad is not None and not (is_dynamo_compiling() or is_functorch_active()):
            if is_grad_enabled():
                return None, *_compute_differentiable_grads(ctx, tensors, saved_state, grad)
            if not ctx.seqext_link:
                flags, indices = _plan_backward(ctx.settings.flags, ctx.needs_input_grad)
                if results := try_run_backward([*tensors, grad], flags):
                    return tuple([None if i is None else results[i] for i in indices])
        return None, *compute_node_grads(ctx, tensors, (grad,))


@functools.cache
def _plan_backward(flags: int, needs_grad: tuple[bool, ...]) -> tuple[int, list[int | None]]:
    """Returns backward's flags, and for each argument of the node, its index among the results."""
    settings = encoding.decode_settings(flags)
    flags = encoding.encode_backward(settings, (), needs_grad[1:], [torch.empty(0)])[1]
    for_input, for_states, for_weights = encoding.decode_grad_groups(flags)
    is_returned = [False, for_input, *[for_states] * (settings.weights.start - 1)]
    is_returned += [for_weights] * len(settings.config.weight_keys)
    return flags, [sum(is_returned[:i]) if x else None for i, x in enumerate(is_returned)]


def _compute_differentiable_grads(
    ctx: Context, saved: list[Tensor], state: Tensor, grad: Tensor
) -> list[Tensor | None]:
    settings, needs_grad = ctx.settings, ctx.needs_input_grad[1:]
    first_weight = settings.weights.start
    tensors = saving.reattach_to_graph(ctx, saved, needs_grad[: first_weight + 2])
    operands, matrices = tensors[:first_weight], tensors[first_weight : first_weight + 2]
    if state.dtype != grad.dtype:
        state = state.to(grad.dtype)
    if settings.config.cell.torch_op == "rnn_tanh":
        sum_grad = _tanh_backward(grad, state)
    else:
        sum_grad = _threshold_backward(grad, state, 0)
    grads: list[Tensor | None] = [None] * len(needs_grad)
    for i in range(first_weight):
        grads[i] = sum_grad.mm(matrices[i]) if needs_grad[i] else None
    if saving.will_reach_weights(ctx):
        for i, matrix in enumerate(matrices):  # without an initial state, weight_hh has no effect
            grads[first_weight + i] = (
                sum_grad.T.mm(operands[i]) if i < first_weight else torch.zeros_like(matrix)
            )
        grads[first_weight + 2 :] = [sum_grad.sum(0)] * (len(grads) - first_weight - 2)
    return grads
