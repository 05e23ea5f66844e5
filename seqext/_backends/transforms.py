"""The kernels under `torch.func`'s `grad`, `vjp` and `vmap`."""

from torch.compiler import is_compiling

from .._autograd.transforms import run_transformed
from .._core.inputs import RNNInputs, RNNOutputs
from .._core.validation import check_inputs
from .._ops.encoding import decode_outputs
from .._runtime.torch_private import has_only_transforms, is_functorch_active
from . import fused


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    if is_compiling() or not is_functorch_active() or not has_only_transforms("Grad", "Vmap"):
        return "the call is not eager, under grad and vmap alone"
    if inputs.config.is_single_step:
        return "one step takes less time than a transform takes to enter a custom node"
    return fused.get_kernel_limit(inputs)


def run(inputs: RNNInputs) -> RNNOutputs:
    check_inputs(inputs)
    settings, tensors = fused.encode_for_device(inputs)
    return decode_outputs(inputs.config, run_transformed(settings, *tensors))
