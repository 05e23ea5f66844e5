"""The autograd node of the kernels: one for a whole stack."""

from collections.abc import Sequence

import torch
from torch import Tensor, is_anomaly_enabled, is_grad_enabled

from .._ops.encoding import INPUT, OpSettings
from .._ops.library import run_forward
from .._runtime.torch_private import inline_or_eager
from . import deferred, gradients, saving, ungated
from .backward import compute_node_grads
from .saving import Context


def run_with_autograd(settings: OpSettings, tensors: list[Tensor]) -> Sequence[Tensor]:
    """Runs the forward op, as a node if a gradient is needed."""
    if not is_grad_enabled() or not (
        tensors[-1].requires_grad or any([x.requires_grad for x in tensors])
    ):
        return run_forward(tensors, settings.flags, settings.zoneout)
    saving.clone_mutable_inputs(settings, tensors)
    _accumulators = is_anomaly_enabled() and saving.hold_grad_accumulators(tensors)
    config = settings.config
    if config.is_single_step and config.cell.gates == 1 and ungated.is_supported(settings, tensors):
        return ungated.UngatedStep.apply(settings, *tensors)[:1]
    return Fused.apply(settings, *tensors)


class Fused(torch.autograd.Function):
    """Takes the settings, then the op's tensors."""

    @staticmethod
    def forward(ctx: Context, settings: OpSettings, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments = list(tensors)
        results, saved = gradients.run_forward_and_save(settings, arguments)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        link = ctx.seqext_link = deferred.link_step(
            settings, tensors, saved[-1], ctx.needs_input_grad
        )
        detached = link and link.detached_weights
        arguments[settings.weights] = detached or saving.detach_weights(tensors[settings.weights])
        ctx.saved_dtype = saving.get_saved_dtype(settings.config, tensors[INPUT], saved[-1])
        if ctx.saved_dtype:
            layers = settings.config.num_layers
            saved[-layers:] = [activations.to(ctx.saved_dtype) for activations in saved[-layers:]]
        ctx.save_for_backward(*arguments, *saved)
        return tuple(results)

    @staticmethod
    @inline_or_eager
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        settings, tensors = ctx.settings, ctx.saved_tensors
        if ctx.saved_dtype:
            layers = settings.config.num_layers
            tensors = (
                *tensors[:-layers],
                *[activations.float() for activations in tensors[-layers:]],
            )
        return None, *compute_node_grads(ctx, tensors, grads)
