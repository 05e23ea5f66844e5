"""Autocast for every entry point: torch.nn's result dtypes, with at least its accuracy.

No cast of a weight is cached, so every write to a weight is seen. A call that is too short to
repay a cast computes in float32 on the weights themselves, which also keeps a loop's weight
gradients from accumulating in 16 bits.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_compiling

from .inputs import RNNInputs, RNNOutputs
from .validation import is_static

# With fewer, a call's own copy of the weights would outweigh the activations that it saves.
_MIN_TOKENS_TO_CAST = 256
# torch 2.11 casts cuDNN's arguments to float16 whatever autocast's dtype is. 2.16 doesn't.
CUDNN_IS_ALWAYS_FLOAT16 = torch.__version__ < "2.12"


class ResultDtypes(NamedTuple):
    h: torch.dtype  # and so of the output
    other_states: torch.dtype

    def cast(self, outputs: RNNOutputs) -> RNNOutputs:
        dtypes = [self.h] + [self.other_states] * (len(outputs.final_states) - 1)
        return RNNOutputs(
            [state.to(dtypes[i]) for i, state in enumerate(outputs.final_states)],
            [[x.to(dtypes[i]) for x in layers] for i, layers in enumerate(outputs.histories)],
        )


def is_autocast_active(input: Tensor) -> bool:
    """Whether autocast is enabled for this tensor's device."""
    if input.is_cpu:
        return is_autocast_enabled("cpu")
    return not input.is_meta and is_autocast_enabled(input.device.type)


def disable_autocast(input: Tensor) -> AbstractContextManager[object]:
    """Returns a context in which autocast is off for this tensor's device."""
    if is_autocast_active(input):
        return torch.autocast(input.device.type, enabled=False)
    return nullcontext()


def apply_autocast(inputs: RNNInputs) -> tuple[RNNInputs, ResultDtypes | None]:
    """Returns the inputs in the dtype to compute in, and the dtypes to cast the outputs to."""
    if not (is_autocast_active(inputs.input) and _is_eligible(inputs.input)) or inputs.frozen_sizes:
        return inputs, None
    dtypes = _get_result_dtypes(inputs)
    dtype = dtypes.other_states  # the kernels read and write every tensor in one dtype
    if inputs.weights[0].dtype != dtype and not _should_cast_weights(inputs):
        dtype = torch.float32
    return inputs.map_operands(lambda x: _cast(x, dtype)), dtypes


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype is not dtype and _is_eligible(tensor) else tensor


def _get_result_dtypes(inputs: RNNInputs) -> ResultDtypes:
    """cuDNN, oneDNN and torch's fused GPU cells return 16 bits. A loop of torch's ops casts only
    its products, so a state that is updated by a sum keeps its dtype."""
    config, input = inputs.config, inputs.input
    low = torch.get_autocast_dtype(input.device.type)
    if config.cell.torch_op and not input.is_cpu:
        uses_cudnn = input.is_cuda and not config.is_single_step and torch.backends.cudnn.enabled
        low = torch.float16 if uses_cudnn and CUDNN_IS_ALWAYS_FLOAT16 else low
        return ResultDtypes(low, low)
    uses_onednn = (
        config.cell.name == "LSTM"
        and not (config.is_single_step or config.has_projection or inputs.batch_sizes is not None)
        and input.dtype is torch.float32
        and torch.backends.mkldnn.enabled
    )
    if uses_onednn or config.cell.name not in ("LSTM", "GRU"):
        return ResultDtypes(low, low)
    carried = (inputs.states[-1] if inputs.states else input).dtype
    carried = low if carried is low else torch.float32
    return ResultDtypes(low if config.has_projection else carried, carried)


def _should_cast_weights(inputs: RNNInputs) -> bool:
    input = inputs.input
    if inputs.config.is_single_step:
        return False
    # A compiled graph shouldn't depend on a dynamic token count.
    if not input.is_cpu or (is_compiling() and not is_static(input.shape)):
        return True
    is_one_step = input.dim() == 3 and input.shape[0] == 1
    return not is_one_step and input.shape[:-1].numel() >= _MIN_TOKENS_TO_CAST
