"""torch's ops on a GPU, with what cuDNN lacks: a double backward, and editable results.

oneDNN's LSTM needs the second too, so the calls that `amx.py` leaves to torch also come here.
"""

import warnings

import torch
from torch import Tensor

from .._autograd import gradients
from .._autograd.saving import Context
from .._core.inputs import RNNInputs, RNNOutputs
from .._core.validation import check_inputs
from .._ops.encoding import Grads, OpSettings, decode_outputs, encode_inputs, encode_outputs
from .._runtime.torch_private import is_functorch_active
from . import amx, aten

_NONCONTIGUOUS_WARNING = "RNN module weights are not part of single contiguous"


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    if amx.is_torch_preferred(inputs):
        return None
    if inputs.config.is_single_step or not inputs.input.is_cuda or torch.compiler.is_compiling():
        return "it runs only eager calls of layers on a GPU"
    return aten.get_unsupported_reason(inputs)


def run(inputs: RNNInputs) -> RNNOutputs:
    check_inputs(inputs)
    outputs = run_checked(inputs)
    if not outputs.get_output().requires_grad:
        return outputs
    results, (settings, tensors) = encode_outputs(outputs), encode_inputs(inputs)
    return decode_outputs(
        inputs.config, _CudnnDoubleBackward.apply(settings, len(results), *results, *tensors)
    )


def run_checked(inputs: RNNInputs) -> RNNOutputs:
    """The inputs have autocast's dtype already, and cuDNN's autocast would make that float16."""
    inputs = inputs._replace(states=[state.contiguous() for state in inputs.states])
    # cuDNN copies weights that lie apart. Moving them would break any graph that has captured them.
    # Each change to the filters makes users' warnings repeat, so this one is added only if needed.
    if not any(f[1] and f[1].pattern == _NONCONTIGUOUS_WARNING for f in warnings.filters[:1]):
        warnings.filterwarnings("ignore", _NONCONTIGUOUS_WARNING, module="seqext")
    with aten.bypass_aten_override, torch.autocast(inputs.input.device.type, enabled=False):
        return aten.run_checked(inputs, inputs.requires_grad())


class _CudnnDoubleBackward(torch.autograd.Function):
    """Follows cuDNN's results. It passes a first-order gradient on to them, and computes any other
    through the reference."""

    @staticmethod
    def forward(
        ctx: Context, settings: OpSettings, result_count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[result_count:])
        return tuple(result.clone() for result in tensors[:result_count])

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Grads:
        needs_grad = ctx.needs_input_grad[2 + len(grads) :]
        if not (
            gradients.is_any_batched(grads) or torch.is_grad_enabled() or is_functorch_active()
        ):
            return None, None, *grads, *[None] * len(needs_grad)
        input_grads = gradients.compute_reference_grads(
            ctx.settings, ctx.saved_tensors, needs_grad, grads
        )
        return None, None, *[None] * len(grads), *input_grads
