"""The kernels, called eagerly: one op, and one autograd node, for a whole stack."""

import torch
from torch import Tensor

from .._autograd.node import run_with_autograd
from .._core.inputs import RNNInputs, RNNOutputs
from .._core.validation import check_inputs
from .._ops.encoding import OpSettings, decode_outputs, encode_inputs
from .._runtime.native import InvalidArgumentError
from .._runtime.torch_private import is_functorch_active
from . import amx
from .cuda import policy


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    if is_functorch_active():
        return "a transform is in progress"
    if amx.is_torch_preferred(inputs):
        return "torch's kernel uses AMX for a large bfloat16 layer"
    return get_kernel_limit(inputs)


def get_kernel_limit(inputs: RNNInputs) -> str | None:
    """Returns why no kernel takes these tensors, however it is called."""
    input = inputs.input
    if input.is_complex() or 0 in inputs.weights[0].shape:
        return "the kernels take no complex numbers and no sizes of 0"
    for tensor in (input, *inputs.states, *inputs.weights):
        if tensor.layout != torch.strided or hasattr(tensor, "device_mesh"):
            return "the kernels take no sparse or distributed tensors"
    if input.is_cuda:
        return policy.get_unsupported_reason(inputs)
    return None if input.is_cpu else f"there are no kernels for {input.device.type}"


def encode_for_device(inputs: RNNInputs) -> tuple[OpSettings, list[Tensor]]:
    return encode_inputs(inputs, policy.get_cuda_flags(inputs) if inputs.input.is_cuda else 0)


def run(inputs: RNNInputs) -> RNNOutputs:
    return decode_outputs(inputs.config, run_with_autograd(*encode_for_device(inputs)))


def explain_failure(inputs: RNNInputs, error: Exception) -> str | None:
    """Returns what is wrong with the arguments of a call that raised `error`, or None if nothing
    is. The error is then seqext's own or a signal handler's, and must reach the caller."""
    tensors = inputs.input, *inputs.states, *inputs.weights
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return "an argument is not a tensor"
    if reason := get_unsupported_reason(inputs):
        return reason
    if torch.is_grad_enabled() and any(tensor.is_inference() for tensor in tensors):
        return "an inference tensor can't be saved for backward"
    if not isinstance(error, InvalidArgumentError):
        try:
            check_inputs(inputs)
            return None
        except ValueError as invalid:
            error = invalid
    return str(error).partition("\n")[0].removeprefix("seqext: ")
