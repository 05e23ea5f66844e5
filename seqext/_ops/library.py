"""The ops' schemas, and the functions that call them, directly where the dispatcher has no work."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._core.config import LayerSizes
from .._runtime import torch_private
from .._runtime.native import ERROR_TYPES, native, translate_error
from .encoding import INPUT, OpSettings, has_host_tensors

library = torch.library.Library("seqext", "FRAGMENT")

# These ops are called only where autograd is off, so they skip its slow boxed fallback.
for _name in ("forward", "backward", "frozen.stack"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")

# `forward` with a derivative, which compilers record. See _dispatch/stack_op.py.
library.define(
    "stack(Tensor[] tensors, int mode, float zoneout, float? clip) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
# `frozen.stack` with a decomposition, which exporters record. See _freeze/export.py.
library.define(
    "frozen.exported(Tensor[] tensors, int mode, float zoneout, int hidden, int output) -> Tensor[]"
)

# For csrc/binding/precision.h. Both getters are native: Python code here would run pending signal
# handlers, whose exceptions can't pass through the op that called it.
library.define("get_fp32_precision(str backend, str op) -> str")
library.impl("get_fp32_precision", torch_private.get_fp32_precision, "CompositeExplicitAutograd")
library.define("is_onednn_enabled() -> bool")
library.impl("is_onednn_enabled", torch_private.is_onednn_enabled, "CompositeExplicitAutograd")

native.configure_direct_entry(
    tensor_type=Tensor,
    parameter_type=nn.Parameter,
    op_guards=torch_private.OP_GUARDS,
    module_guards=torch_private.MODULE_GUARDS,
    error_types=ERROR_TYPES,
    forward_ad=forward_ad,
)


def _define_uncaptured(name: str, scalars: str) -> Callable[..., list[Tensor]]:
    """Defines an overload that Inductor leaves out of CUDA graphs, which would keep the lengths."""
    schema = f"{name}.uncaptured(Tensor[] tensors, int mode, {scalars}) -> Tensor[]"
    library.define(schema, tags=[torch.Tag.cudagraph_unsafe])

    def call(*arguments: object) -> list[Tensor]:
        return globals()[f"{name}_op"](*arguments)

    library.impl(f"{name}.uncaptured", call, "CompositeExplicitAutograd")
    library.impl(f"{name}.uncaptured", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"seqext::{name}.uncaptured", call, lib=library)
    return getattr(torch.ops.seqext, name).uncaptured


# Without the overload's name, torch formats the tensors for an error that it then discards.
forward_op = torch.ops.seqext.forward.default
backward_op = torch.ops.seqext.backward.default
frozen_op = torch.ops.seqext.frozen.stack
_uncaptured_forward_op = _define_uncaptured("forward", "float zoneout")
_uncaptured_backward_op = _define_uncaptured("backward", "float zoneout, float clip")

_try_run_op = native.try_run_op
_FORWARD, _FROZEN, _BACKWARD = native.Op.forward, native.Op.frozen, native.Op.backward


def run_forward(tensors: list[Tensor], flags: int, zoneout: float) -> list[Tensor]:
    try:
        if not is_dynamo_compiling() and (
            results := _try_run_op(_FORWARD, tensors, flags, zoneout, 0.0, 0, 0)
        ):
            return results
        is_uncaptured = has_host_tensors(flags) and tensors[INPUT].is_cuda
        return (_uncaptured_forward_op if is_uncaptured else forward_op)(tensors, flags, zoneout)
    except RuntimeError as error:
        raise translate_error(error) from None


def try_run_backward(tensors: list[Tensor], flags: int) -> list[Tensor] | None:
    """For a call with no option. Returns None if the direct entry declines it."""
    return _try_run_op(_BACKWARD, tensors, flags, 0.0, math.inf, 0, 0)


def run_backward(tensors: list[Tensor], flags: int, settings: OpSettings) -> list[Tensor]:
    zoneout, clip = settings.zoneout, settings.state_grad_clip
    try:
        if not is_dynamo_compiling() and (
            results := _try_run_op(_BACKWARD, tensors, flags, zoneout, clip, 0, 0)
        ):
            return results
        is_uncaptured = has_host_tensors(flags) and tensors[INPUT].is_cuda
        op = _uncaptured_backward_op if is_uncaptured else backward_op
        return op(tensors, flags, zoneout, clip)
    except RuntimeError as error:
        raise translate_error(error) from None


def run_frozen(tensors: list[Tensor], settings: OpSettings, sizes: LayerSizes) -> list[Tensor]:
    flags, zoneout = settings.flags, settings.zoneout
    try:
        if not is_dynamo_compiling() and (
            results := _try_run_op(_FROZEN, tensors, flags, zoneout, 0.0, *sizes)
        ):
            return results
        return frozen_op(tensors, flags, zoneout, *sizes)
    except RuntimeError as error:
        raise translate_error(error) from None
