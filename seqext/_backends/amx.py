"""On CPUs with AMX, which the kernels don't use, large bfloat16 layers go to torch's own ops.

The limits follow from the size of AMX's tiles. They have not been timed on such a CPU.
"""

import torch

from .._core.inputs import RNNInputs
from . import aten

HAS_AMX = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("amx_bf16")
_MIN_BATCH_SIZE = 16  # the rows of one tile
_MIN_HIDDEN_SIZE = 256  # so that the products outweigh the ops that torch runs between them


def is_torch_preferred(inputs: RNNInputs) -> bool:
    """Only for an eager call on dense input, with no option."""
    input, config = inputs.input, inputs.config
    if not (HAS_AMX and input.dtype is torch.bfloat16 and input.is_cpu and input.dim() == 3):
        return False
    if torch.compiler.is_compiling() or type(input) is not torch.Tensor:
        return False
    return (
        bool(torch.backends.mkldnn.enabled)
        and not aten.get_unsupported_reason(inputs)
        and input.shape[1] >= _MIN_BATCH_SIZE
        and config.infer_sizes(inputs.weights).hidden_size >= _MIN_HIDDEN_SIZE
    )
