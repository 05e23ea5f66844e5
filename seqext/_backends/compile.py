"""For `torch.compile` and `torch.export`, which record `seqext::stack`."""

import math

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from .._core.inputs import RNNInputs, RNNOutputs
from .._ops.encoding import decode_outputs, encode_inputs
from . import fused


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    if not (is_dynamo_compiling() or is_exporting()):
        return "nothing is compiling the call"
    return fused.get_unsupported_reason(inputs)


def run(inputs: RNNInputs) -> RNNOutputs:
    if not (torch.is_grad_enabled() or is_exporting()):
        return fused.run(inputs)
    # A compiled graph is cached for its CUDA flags. An exported one reads them when it runs.
    settings, tensors = encode_inputs(inputs) if is_exporting() else fused.encode_for_device(inputs)
    # No infinity, which AOTInductor's packages can't hold.
    clip = None if inputs.state_grad_clip == math.inf else inputs.state_grad_clip
    results = torch.ops.seqext.stack.default(tensors, settings.flags, inputs.zoneout, clip)
    return decode_outputs(inputs.config, results)
