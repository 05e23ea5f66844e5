"""A small comparison of every CUDA kernel variant with the reference, on the user's own GPU."""

import math

import torch
from torch import Tensor

from ..._autograd import gradients
from ..._core.config import LayerSizes, RNNConfig, Shape
from ..._core.inputs import RNNInputs
from ..._core.reference import run_reference
from ..._ops.encoding import KERNEL_VARIANTS, encode_cuda_flags, encode_inputs, encode_outputs
from ..._runtime.cuda_library import CudaUnavailableError, read_build_record
from ..._runtime.native import KernelError

_INPUT_SIZE, _HIDDEN_SIZE, _PROJ_SIZE, _BATCH_SIZE, _SEQ_LEN = 9, 37, 21, 23, 3


def compare_with_reference(
    device: torch.device, dtype: torch.dtype, config: RNNConfig, tf32: bool
) -> None:
    """Raises CudaUnavailableError unless results and gradients agree."""
    epsilon = torch.finfo(torch.float16 if tf32 else dtype).eps
    tolerance = epsilon * (8 if dtype.itemsize == 2 or tf32 else 512)
    is_general = config.layer_norm or config.has_projection or not config.cell.torch_op
    for variant in ("per_step",) if is_general else KERNEL_VARIANTS[1:]:
        seq_len = 1 if variant == "single_step" else _SEQ_LEN
        config = config.replace(bias=True, bidirectional=seq_len > 1)
        flags = encode_cuda_flags(tf32=tf32, variant=variant)
        try:
            error = _measure_largest_error(device, dtype, config, flags, seq_len)
        except KernelError as failure:  # not a lack of memory, which may pass
            raise CudaUnavailableError(
                f"they were built for {', '.join(read_build_record()['archs'])} and failed on "
                f"{device} ({failure}). To get them, set TORCH_CUDA_ARCH_LIST to this GPU's "
                "compute capability, then reinstall seqext"
            ) from None
        if not error <= tolerance:
            raise CudaUnavailableError(
                f"the {variant} kernel for {config.cell.name} in {dtype} differs from "
                f"the reference by {error:.1e} on {device}. Please report this, with the output of "
                "`python -m seqext check`"
            )


def _measure_largest_error(
    device: torch.device, dtype: torch.dtype, config: RNNConfig, cuda_flags: int, seq_len: int
) -> float:
    """Returns the largest error of any result or gradient, relative to its norm."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * scale).to(dtype)

    def draw_weight(role: str, shape: Shape) -> Tensor:
        # Large biases keep every sum away from relu's kink, where rounding flips the derivative.
        if role == "bias_ih":
            return draw(*shape).sign() * 1.5
        return draw(*shape, scale=0.15 / math.sqrt(math.prod(shape[1:])))

    sizes = LayerSizes(_HIDDEN_SIZE, _PROJ_SIZE if config.has_projection else _HIDDEN_SIZE)
    states = [draw(*shape) for shape in config.get_state_shapes(_BATCH_SIZE, sizes)]
    if not config.cell.torch_op:  # such a cell may divide by a state, or take its root
        states = [state.abs() + 0.5 for state in states]
    projection_size = config.num_directions * config.cell.gates * _HIDDEN_SIZE
    input = draw(
        seq_len, _BATCH_SIZE, projection_size if config.has_precomputed_input else _INPUT_SIZE
    )
    roles = [key.role for key in config.weight_keys]
    weights = list(map(draw_weight, roles, config.get_weight_shapes(_INPUT_SIZE, sizes)))
    lengths = torch.arange(_BATCH_SIZE, device="cpu") * 3 % (seq_len + 1) if seq_len > 1 else None
    inputs = RNNInputs(config, input, states, weights, lengths=lengths)

    exact = inputs.map_operands(lambda x: x.to(torch.float64, copy=True).requires_grad_())
    leaves = [exact.input, *exact.states, *exact.weights]
    expected = encode_outputs(run_reference(exact))
    grads = [draw(*result.shape) for result in expected]
    total = torch.stack([(y * grad).sum() for y, grad in zip(expected, grads, strict=True)]).sum()
    expected += torch.autograd.grad(total, leaves, materialize_grads=True)

    settings, tensors = encode_inputs(inputs.map_operands(lambda x: x.to(device)), cuda_flags)
    actual, saved = gradients.run_forward_and_save(settings, tensors)
    grads = [grad.to(device) for grad in grads]
    input_grads = gradients.compute_kernel_grads(
        settings, tensors + saved, [True] * len(leaves), grads
    )
    actual += [grad for grad in input_grads if grad is not None]
    errors = []
    for a, b in zip(actual, expected, strict=True):
        is_defined = b.isfinite()  # a user's step may not be defined on these numbers
        errors.append((a.cpu() - b)[is_defined].norm() / b[is_defined].norm().clamp(min=1e-30))
    return torch.stack(errors).max().item()
