"""The ways in which `enable` runs a call.

Each returns the outputs, or a string that says why the call is left to the code that `enable`
replaced. None selects the ATen backend, which would lead straight back here.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._backends import amx, fused, reference, transforms
from .._backends.aten import bypass_aten_override
from .._core.autocast import apply_autocast, is_autocast_active
from .._core.inputs import RNNInputs, RNNOutputs, Runner
from .._core.validation import check_inputs
from .._dispatch.masks import apply_options
from .._runtime.native import native
from .._runtime.torch_private import is_functorch_active, is_tracing

_DEFAULT_DISPATCH = Tensor.__torch_dispatch__
_MAX_BFLOAT16_PRODUCTS = 1 << 25


def try_eager(inputs: RNNInputs, dropout: float, has_python_key: bool) -> RNNOutputs | str:
    """Runs the kernels outside any transform. `has_python_key` may be false only if no dispatch
    mode is active and no tensor has its own dispatch."""
    if is_compiling() or is_tracing() or is_functorch_active():
        return "a compiler or a torch.func transform is at work"
    if bypass_aten_override.depth:
        return "seqext chose cuDNN, or is timing it"
    if has_python_key and (reason := _get_python_dispatch_reason(inputs)):
        return reason
    input = inputs.input
    is_autocast = is_autocast_active(input) and input.dtype != torch.float64
    try:
        if (is_autocast or input.dtype is torch.bfloat16) and _is_torch_faster(inputs, is_autocast):
            return "its bfloat16 products are faster for one large step"
        inputs, dtypes = apply_autocast(inputs) if is_autocast else (inputs, None)
        # On the CPU the kernels' own checks do. No masks are drawn for a call that torch will get.
        needs_check = dropout or not input.is_cpu or amx.is_torch_preferred(inputs)
        if needs_check and (reason := fused.get_unsupported_reason(inputs)):
            return reason
        if dropout:
            inputs = apply_options(inputs, dropout, {})
        outputs = fused.run(inputs)
    except Exception as error:
        # torch's kernel accepts a little more, and has the errors that users know.
        if reason := fused.explain_failure(inputs, error):
            return reason
        raise
    return dtypes.cast(outputs) if dtypes else outputs


def try_transformed(inputs: RNNInputs, dropout: float, has_python_key: bool) -> RNNOutputs | str:
    """Runs the kernels under `torch.func`'s `grad`, `vjp` and `vmap`."""
    if has_python_key and (reason := _get_python_dispatch_reason(inputs)):
        return reason
    return transforms.get_unsupported_reason(inputs) or _try_valid(transforms.run, inputs, dropout)


def try_reference(inputs: RNNInputs, dropout: float, has_python_key: bool) -> RNNOutputs | str:
    """Runs elementary ops, which have the batching rules that torch's recurrent ops lack."""
    if is_exporting() or not any(map(is_batched, (inputs.input, *inputs.states, *inputs.weights))):
        return "no tensor is batched, or the call is being exported"
    return _try_valid(reference.run, inputs, dropout)


def is_batched(tensor: Tensor) -> bool:
    """Whether any enclosing `vmap` has added a dimension to this tensor."""
    return torch.func.debug_unwrap(tensor).dim() != tensor.dim()


def try_fused(inputs: RNNInputs, dropout: float = 0.0) -> RNNOutputs | str:
    """Runs the kernels for a caller outside torch's dispatcher."""
    return (try_transformed if is_functorch_active() else try_eager)(inputs, dropout, True)


def _try_valid(run: Runner, inputs: RNNInputs, dropout: float) -> RNNOutputs | str:
    inputs, dtypes = apply_autocast(inputs)
    try:
        check_inputs(inputs)
    except ValueError as error:
        return str(error).removeprefix("seqext: ")
    outputs = run(apply_options(inputs, dropout, {}) if dropout else inputs)
    return dtypes.cast(outputs) if dtypes else outputs


def _is_torch_faster(inputs: RNNInputs, is_autocast: bool) -> bool:
    """One step can't repay packing large weights. An LSTM layer's go to oneDNN, which packs too."""
    config, input = inputs.config, inputs.input
    if not input.is_cpu or (is_autocast and torch.get_autocast_dtype("cpu") != torch.bfloat16):
        return False
    is_one_step = config.cell.name != "LSTM" and input.dim() == 3 and len(input) == 1
    if not (config.is_single_step or is_one_step):
        return False
    is_large = input.shape[-2] * inputs.weights[1].numel() > _MAX_BFLOAT16_PRODUCTS
    return is_large and native.get_instruction_set() == "avx512_bf16"


def _get_python_dispatch_reason(inputs: RNNInputs) -> str | None:
    """Such tensors know only torch's ops. Other modes, as for counting, may see seqext's."""
    for tensor in (inputs.input, *inputs.states, *inputs.weights):
        if type(tensor).__torch_dispatch__ is not _DEFAULT_DISPATCH:
            return f"a tensor is a {type(tensor).__name__}"
    return "a graph is being recorded" if get_proxy_mode() else None
