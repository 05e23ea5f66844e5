"""Selects the backend that runs a call: the first that supports it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch.compiler import is_dynamo_compiling

from .._backends import (
    aten,
    compile,
    cudnn,
    frozen,
    fused,
    onnx,
    reference,
    scan,
    tracing,
    transforms,
)
from .._core.inputs import RNNInputs, RNNOutputs
from .._runtime.recording import recording_state


class Backend(Protocol):
    def get_unsupported_reason(self, inputs: RNNInputs) -> str | None: ...
    def run(self, inputs: RNNInputs) -> RNNOutputs: ...


BACKENDS: Sequence[Backend] = (
    frozen,
    tracing,
    onnx,
    compile,
    fused,
    transforms,
    cudnn,
    aten,
    reference,
)
# Those that take a custom cell's step in Python.
_PYTHON_STEP_BACKENDS: Sequence[Backend] = tracing, onnx, scan


def select_backend(inputs: RNNInputs, candidates: Sequence[Backend] = BACKENDS) -> Backend:
    if is_dynamo_compiling() or not recording_state.is_active:
        for backend in candidates if inputs.has_kernels else _PYTHON_STEP_BACKENDS:
            if not backend.get_unsupported_reason(inputs):
                return backend
    return reference


def dispatch(inputs: RNNInputs) -> RNNOutputs:
    if inputs.config.is_single_step and inputs.input.layout != torch.strided:
        inputs = _adapt_sparse_input(inputs)
    return select_backend(inputs).run(inputs)


def _adapt_sparse_input(inputs: RNNInputs) -> RNNInputs:
    """torch's cells multiply it as it is, given dense states. The other backends take none."""
    input = inputs.input
    if inputs.frozen_sizes or aten.get_unsupported_reason(inputs):
        return inputs._replace(input=input.to_dense())
    states = inputs._replace(input=inputs.weights[0]).get_initial_states(input.shape[0])
    return inputs._replace(states=states)
