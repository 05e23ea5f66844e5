"""For `torch.jit.trace` and the ONNX exporter that is built on it, and for torch.fx."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import cast

import torch
from torch import nn
from torch.fx import Proxy, Tracer

from .._core.inputs import RNNInputs, RNNOutputs
from .._core.reference import run_reference
from .._core.validation import check_inputs
from .._runtime.torch_private import get_forward_hooks, is_tracing
from . import aten, onnx

_TracerWarning = getattr(torch.jit, "TracerWarning", Warning)  # it goes with TorchScript


@contextlib.contextmanager
def ignore_tracer_warnings() -> Iterator[None]:
    """For reading values that the trace rightly takes as constants."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", _TracerWarning)
        yield


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    return None if is_tracing() else "nothing is tracing the call"


def run(inputs: RNNInputs) -> RNNOutputs:
    """Records ops that need no seqext and no fixed length."""
    with ignore_tracer_warnings():
        check_inputs(inputs)
    if inputs.config.is_single_step and inputs.config.layer_norm:
        return run_reference(inputs)
    if torch.onnx.is_in_onnx_export():
        onnx.reject_options(
            "ONNX export with dynamo=False",
            onnx.list_unsupported_options(inputs),
            "Export with dynamo=True, which can.",
        )
        return onnx.run_as_sequence(inputs, lambda sequence: aten.run_checked(sequence, False))
    onnx.reject_options(
        "torch.jit.trace", aten.list_unsupported_options(inputs), "Use torch.export, which can."
    )
    return aten.run_checked(inputs, inputs.training)


def record_fx_node(module: nn.Module, input: Proxy, *rest: object) -> Proxy:
    """Records the whole call as one node, as `torch.fx.symbolic_trace` does for torch.nn alone."""
    if get_forward_hooks(module):  # they are being traced, and would run again
        raise NotImplementedError(
            "seqext: torch.fx can't trace a module with hooks. Trace the torch.nn model, and call "
            "seqext.convert on the result."
        )
    tracer = cast(Tracer, input.tracer)
    while rest and (rest[-1] is None or rest[-1] is False):  # the graph then suits torch.nn too
        rest = rest[:-1]
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, *rest), {})
