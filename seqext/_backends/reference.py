"""A loop of elementary torch ops, which runs whatever no other backend does."""

from .._core.inputs import RNNInputs, RNNOutputs
from .._core.reference import run_reference
from .._core.validation import check_inputs


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    return None


def run(inputs: RNNInputs) -> RNNOutputs:
    check_inputs(inputs)
    return run_reference(inputs)
