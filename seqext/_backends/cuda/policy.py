"""Decides what runs on a GPU: the kernels, in which precision and by which plan, or cuDNN."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.compiler import is_compiling

from ..._core.autocast import is_autocast_active
from ..._core.config import RNNConfig
from ..._core.inputs import RNNInputs
from ..._core.validation import check_inputs
from ..._ops import encoding
from ..._ops.encoding import KERNEL_VARIANTS
from ..._runtime import cuda_library, precision
from ..._runtime.cuda_library import CudaUnavailableError
from ..._runtime.native import KernelError
from ..._runtime.threads import run_in_new_thread
from ..._runtime.torch_private import constant_when_compiled, is_fake, is_functorch_active
from .. import aten
from . import self_test, tuning
from .tuning import CUDNN

_CUDNN_MAX_STEPS = 65_535  # it rejects more: github.com/pytorch/pytorch/issues/133751
_NOT_WARMED_UP = (
    "seqext is using PyTorch's path in this CUDA graph, since its kernels can't be checked during "
    "capture. Call the module once before you capture it."
)
_HOST_TENSORS_IN_GRAPH = (
    "seqext: a CUDA graph can't hold a call with lengths or packed input, since it would keep "
    "these lengths for every replay"
)

forced_variant = "any"  # for tests: one of KERNEL_VARIANTS

_self_test_results: dict[tuple[torch.device, torch.dtype, int, bool], bool] = {}
_tuned_choices: dict[tuple[object, ...], int] = {}
_lock = threading.Lock()
_has_warned = False


class _Problem(NamedTuple):
    is_training: bool
    itemsize: int
    input_size: int
    hidden_size: int
    batch_size: int
    seq_len: int


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    config, input, tf32 = inputs.config, inputs.input, _allows_tf32(inputs)
    key = input.device, input.dtype, encoding.encode_cuda_kernel(config), tf32
    if not _passes_self_test(*key):
        has_host_tensors = inputs.batch_sizes is not None or inputs.lengths is not None
        if (
            has_host_tensors
            and _is_eager(inputs)
            and key not in _self_test_results
            and _is_capturing()
        ):
            raise KernelError(_HOST_TENSORS_IN_GRAPH)  # as the kernels would, after a warm-up
        return "the CUDA kernels can't be used"
    if forced_variant != "any" or not _is_eager(inputs) or not (problem := _get_problem(inputs)):
        return None
    choice = _get_tuned_choice(inputs, tf32, problem) if torch.backends.cudnn.benchmark else None
    if choice is None and not config.is_single_step:
        is_per_step = _launches_every_step(input.get_device(), config, tf32, problem)
        choice = CUDNN if is_per_step or _is_persistent_in_cudnn(inputs, problem) else 0
    return "cuDNN is faster" if choice == CUDNN and _is_accepted_by_cudnn(inputs, problem) else None


def get_cuda_flags(inputs: RNNInputs) -> int:
    """Returns the flags that a GPU adds to the op's."""
    tf32 = _allows_tf32(inputs)
    flags = encoding.encode_cuda_flags(tf32=tf32, variant=forced_variant)
    if _is_eager(inputs) and _tuned_choices and torch.backends.cudnn.benchmark:
        problem = _get_problem(inputs) if forced_variant == "any" else None
        if problem:
            flags |= max(_tuned_choices.get(_get_tuning_key(inputs, tf32, problem), 0), 0)
    return flags


def _is_eager(inputs: RNNInputs) -> bool:
    """In torch 2.11, only its fake tensors show that a compiler is tracing through an op."""
    input = inputs.input
    return not (
        is_compiling()
        or is_functorch_active()
        or (type(input) is not torch.Tensor and is_fake(input))
    )


def _allows_tf32(inputs: RNNInputs) -> bool:
    if inputs.input.dtype != torch.float32:
        return False
    if is_autocast_active(inputs.input):  # which asks for even fewer bits
        return True
    return precision.gpu_cells if inputs.config.is_single_step else precision.gpu_layers


def _get_problem(inputs: RNNInputs) -> _Problem | None:
    """Returns None for malformed inputs, and for a cell that has only one kernel to choose from."""
    config, input, sizes = inputs.config, inputs.input, inputs.batch_sizes
    if config.cell.torch_op is None or inputs.weights[1].dim() != 2:
        return None
    if input.dim() != (2 if config.is_single_step or sizes is not None else 3):
        return None
    seq_len, batch_size = (
        (1, *input.shape[:-1])[-2:] if sizes is None else (len(sizes), int(sizes[:1].sum()))
    )
    hidden_size = config.infer_sizes(inputs.weights).hidden_size
    return _Problem(
        inputs.requires_grad(), input.itemsize, input.shape[-1], hidden_size, batch_size, seq_len
    )


@functools.lru_cache(maxsize=4096)
def _launches_every_step(device: int, config: RNNConfig, tf32: bool, problem: _Problem) -> bool:
    """cuDNN does that with less work on the host."""
    get_variant = cuda_library.get_library().seqext_get_kernel_variant
    with torch.cuda.device(device):
        for is_backward in (False, True)[: 1 + problem.is_training]:
            flags = encoding.encode_cuda_plan_query(config, tf32=tf32, is_backward=is_backward)
            if get_variant(flags, *problem[1:]) == KERNEL_VARIANTS.index("per_step"):
                return True
    return False


def _is_persistent_in_cudnn(inputs: RNNInputs, problem: _Problem) -> bool:
    """Whether torch picks CUDNN_RNN_ALGO_PERSIST_STATIC, by `get_algo` in its cudnn/RNN.cpp.
    Published timings put that kernel ahead of the plan's estimate for seqext's."""
    config, hidden_size, batch_size = inputs.config, problem.hidden_size, problem.batch_size
    is_lstm = config.cell.name == "LSTM"
    if (
        inputs.input.dtype != torch.float16
        or config.cell.name == "GRU"
        or config.num_layers > 1
        or config.bidirectional
        or config.has_projection
        or inputs.batch_sizes is not None
        or not (192 if is_lstm else 384) < hidden_size <= 1024  # smaller layers get another kernel
        or hidden_size % 128 + problem.input_size % 128 + batch_size % 8
        or batch_size > (128 if is_lstm or hidden_size < 896 else 88)
    ):
        return False
    device = torch.cuda.get_device_properties(inputs.input.get_device())
    return device.major >= 8 and device.minor != 6 and device.multi_processor_count >= 98


def _is_accepted_by_cudnn(inputs: RNNInputs, problem: _Problem) -> bool:
    if not (2 <= problem.seq_len <= _CUDNN_MAX_STEPS and problem.batch_size):
        return False
    if aten.get_unsupported_reason(inputs):
        return False
    # The kernels reject a capture with lengths that a replay would keep.
    if inputs.batch_sizes is not None and _is_capturing():
        return False
    input = inputs.input
    if input.dtype == torch.bfloat16:  # which torch gives to cuDNN from sm_80, but doesn't list
        return _has_bfloat16(input.device) and torch.backends.cudnn.is_acceptable(input[:0].float())
    return torch.backends.cudnn.is_acceptable(input)


def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _get_tuning_key(inputs: RNNInputs, tf32: bool, problem: _Problem) -> tuple[object, ...]:
    """Lengths share a choice unless they are so short that a call's fixed time decides it."""
    *sizes, batch_size, seq_len = problem
    flags = encoding.encode_inputs(inputs)[0].get_layout_flags()
    buckets = (batch_size - 1).bit_length(), seq_len > 1, seq_len > 8
    return inputs.input.device, inputs.input.dtype, flags, tf32, *sizes, *buckets


def _get_tuned_choice(inputs: RNNInputs, tf32: bool, problem: _Problem) -> int | None:
    key = _get_tuning_key(inputs, tf32, problem)
    if key not in _tuned_choices and not _is_capturing():
        check_inputs(inputs)
        arguments = inputs, tf32, problem.is_training, _is_accepted_by_cudnn(inputs, problem)
        with _lock, _suspend_sync_debug_mode():
            _tuned_choices[key] = run_in_new_thread(tuning.select_fastest, *arguments)
    return _tuned_choices.get(key)


@constant_when_compiled
def _passes_self_test(device: torch.device, dtype: torch.dtype, kernel: int, tf32: bool) -> bool:
    """`kernel` is from `encode_cuda_kernel`."""
    key = device, dtype, kernel, tf32
    if key not in _self_test_results:
        with _lock:
            if key not in _self_test_results and (result := _run_self_test(*key)) is not None:
                _self_test_results[key] = result
    return _self_test_results.get(key, False)


def _run_self_test(
    device: torch.device, dtype: torch.dtype, kernel: int, tf32: bool
) -> bool | None:
    """Returns None if the test can't run now, so that the next call tries again."""
    global _has_warned
    if dtype not in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        return False
    try:
        cuda_library.get_library()
        if _is_capturing():  # the test waits for the device
            warnings.warn(_NOT_WARMED_UP, stacklevel=1)
            return None
        config = encoding.decode_config(kernel)
        with _suspend_sync_debug_mode():
            run_in_new_thread(self_test.compare_with_reference, device, dtype, config, tf32)
    except CudaUnavailableError as reason:
        if not _has_warned:
            _has_warned = True
            message = f"seqext is using PyTorch's path in place of its CUDA kernels: {reason}."
            warnings.warn(message, stacklevel=1)
        return False
    except torch.OutOfMemoryError:
        return None
    return True


@contextlib.contextmanager
def _suspend_sync_debug_mode() -> Iterator[None]:
    debug_mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_available() else 0
    if debug_mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if debug_mode:
            torch.cuda.set_sync_debug_mode(debug_mode)


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def get_call_counts() -> dict[tuple[str, str], int]:
    """Returns how many calls each kernel variant has run in this process, by variant and pass."""
    return {
        (variant, name): cuda_library.get_library().seqext_get_call_count(index, is_backward)
        for index, variant in enumerate(KERNEL_VARIANTS)
        for is_backward, name in enumerate(("forward", "backward"))
    }
