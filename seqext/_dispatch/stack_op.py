"""Implements `seqext::stack`, the op that `torch.compile` and `torch.export` record.

It is `seqext::forward` with a derivative. `torch.compile` traces through it to the native ops, so a
compiled graph runs none of seqext's Python; an exported program keeps it, and so stays
differentiable.
"""

import torch
from torch import Tensor
from torch.compiler import is_exporting

from .._backends import aten, cudnn, fused, onnx, reference, tracing
from .._core.validation import is_static
from .._ops.encoding import INPUT, OpSettings, decode_inputs, decode_settings, encode_outputs
from .._ops.library import library
from .._runtime.torch_private import below_autograd, is_aot_inductor_compiling
from .selection import select_backend


def _run(tensors: list[Tensor], flags: int, zoneout: float, clip: float | None) -> list[Tensor]:
    inputs = decode_inputs(decode_settings(flags, zoneout, clip), tensors)
    return encode_outputs(select_backend(inputs, (tracing, onnx, fused, cudnn, aten)).run(inputs))


def is_decomposing(input: Tensor) -> bool:
    """Whether `run_decompositions`, which turns gradients off, may be tracing through an op."""
    return is_exporting() and not torch.is_grad_enabled() and not onnx.is_capturing(input)


def can_unroll(settings: OpSettings, input: Tensor) -> bool:
    """ATen ops suit any runtime, but would fix a dynamic length. AOTInductor, which can call the
    kernels, would take minutes over them."""
    has_static_length = settings.config.is_single_step or is_static(input.shape[:1])
    return has_static_length and not settings.is_packed() and not is_aot_inductor_compiling()


def _run_with_autograd(
    tensors: list[Tensor], flags: int, zoneout: float, clip: float | None
) -> list[Tensor]:
    if not is_decomposing(tensors[INPUT]):
        return _run(tensors, flags, zoneout, clip)
    # No ATen op clips a gradient, so this leaves `clip` out.
    if can_unroll(settings := decode_settings(flags, zoneout), tensors[INPUT]):
        inputs = decode_inputs(settings, tensors)
        return encode_outputs(reference.run(inputs))  # torch 2.11 decomposes its LSTM wrongly
    # A package for the CPU calls the native op, so that it needs no Python. One for a GPU keeps
    # this op, which loads the CUDA kernels.
    if not below_autograd or (tensors[INPUT].is_cpu and is_aot_inductor_compiling()):
        return _run(tensors, flags, zoneout, clip)
    with below_autograd():  # which keeps this op
        return torch.ops.seqext.stack.default(tensors, flags, zoneout, clip)


library.impl("stack", _run_with_autograd, "Autograd")
library.impl("stack", _run_with_autograd, "FuncTorchBatchedDecomposition")
library.impl("stack", torch.no_grad()(_run), "CompositeExplicitAutograd")
