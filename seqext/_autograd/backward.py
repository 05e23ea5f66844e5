"""The backward of a node that ran the kernels: deferred, direct, or with a derivative."""

from collections.abc import Sequence

from torch import Tensor, is_grad_enabled
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from .._ops.encoding import INPUT, Grads, OpSettings
from .._runtime.torch_private import is_functorch_active
from . import deferred, gradients, saving
from .gradients import compute_kernel_grads
from .saving import Context


def compute_node_grads(ctx: Context, tensors: Sequence[Tensor], grads: Grads) -> Grads:
    """Returns a gradient for each of the op's `tensors`, which end with what forward saved."""
    settings, needs_grad = ctx.settings, ctx.needs_input_grad[1:]
    is_traced = is_dynamo_compiling()  # compiled autograd traces this method
    # It passes a stand-in for ctx even where it doesn't trace, so it links no steps at all.
    is_linked = not is_traced and isinstance(ctx, FunctionCtx)
    link = ctx.seqext_link if is_linked else None
    weights = settings.weights
    is_transformed = is_functorch_active() or (not is_traced and gradients.is_any_batched(grads))
    if is_transformed or is_grad_enabled():
        input_grads = _compute_differentiable_grads(ctx, tensors, grads, is_transformed)
        if link and (steps := link.take_pending_steps()):
            pending_grads = _compute_weight_grads(settings, tensors[weights], steps)
            pairs = zip(input_grads[weights], pending_grads, strict=True)
            input_grads[weights] = [a if a is None or b is None else a + b for a, b in pairs]
    elif link and (link.predecessor_id or link.has_successor):
        input_grads = compute_kernel_grads(settings, tensors, needs_grad[: weights.start], grads)
        if steps := link.enqueue_step((tensors[INPUT], *tensors[weights.stop :], *grads)):
            input_grads += _compute_weight_grads(settings, tensors[weights], steps)
        else:
            input_grads += [None] * (weights.stop - weights.start)
    else:
        input_grads = compute_kernel_grads(settings, tensors, needs_grad, grads)
    return input_grads


def _compute_differentiable_grads(
    ctx: Context, saved_tensors: Sequence[Tensor], grads: Grads, is_transformed: bool
) -> list[Tensor | None]:
    settings, needs_grad = ctx.settings, ctx.needs_input_grad[1:]
    tensors, saved = saved_tensors[: len(needs_grad)], saved_tensors[len(needs_grad) :]
    if is_grad_enabled():
        tensors = saving.reattach_to_graph(ctx, tensors, needs_grad)
    if is_transformed:
        return gradients.compute_reference_grads(settings, tensors, needs_grad, grads)
    if not saving.will_reach_weights(ctx):
        first_weight = settings.weights.start
        needs_grad = needs_grad[:first_weight] + (False,) * (len(needs_grad) - first_weight)
    context = gradients.BackwardContext(settings, needs_grad, saved)
    return list(gradients.Gradients.apply(context, *tensors, *grads))


def _compute_weight_grads(
    settings: OpSettings, weights: Sequence[Tensor], steps: list[deferred.Step]
) -> list[Tensor | None]:
    batch, saved_count = deferred.concatenate_steps(steps), 2 * settings.config.num_layers
    input, *saved = [tensor for tensor in batch[:saved_count] if tensor is not None]
    needs_grad = False, *[True] * len(weights)
    tensors = input, *weights, *saved
    return compute_kernel_grads(
        settings.with_states(False), tensors, needs_grad, batch[saved_count:]
    )[1:]
