"""The CPU kernels on a frozen module's packed weights, for inference only."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .._autograd.saving import hold_grad_accumulators
from .._core.inputs import RNNInputs, RNNOutputs
from .._ops.encoding import decode_outputs, encode_inputs
from .._ops.library import run_frozen
from .._runtime.torch_private import is_export_active


class _NoBackward(torch.autograd.Function):
    """Ties results to the inputs that need gradients, so that asking for those is an error."""

    @staticmethod
    def forward(
        ctx: object, run_op: Callable[[], Sequence[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(run_op())

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "seqext: a frozen module has no backward. Train the original model and freeze it "
            "again, or detach this module's input to train only what follows it."
        )


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    return None if inputs.frozen_sizes else "the weights aren't frozen"


def run(inputs: RNNInputs) -> RNNOutputs:
    input, states, sizes = inputs.input, inputs.states, inputs.frozen_sizes
    assert sizes is not None
    if input.dtype is not torch.float32 and input.is_floating_point():
        upcast = inputs._replace(input=input.float(), states=[state.float() for state in states])
        return run(upcast).map_tensors(lambda result: result.to(input.dtype))
    settings, tensors = encode_inputs(inputs)
    if is_export_active():
        results = torch.ops.seqext.frozen.exported(tensors, settings.flags, inputs.zoneout, *sizes)
    elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (input, *states)):
        _accumulators = hold_grad_accumulators([input, *states])
        results = _NoBackward.apply(lambda: run_frozen(tensors, settings, sizes), input, *states)
    else:
        results = run_frozen(tensors, settings, sizes)
    return decode_outputs(inputs.config, results)
