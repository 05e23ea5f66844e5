"""What `enable` reports to `python -m seqext run --report`."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._core.validation import has_values


class CallDescription(NamedTuple):
    layer: str
    batch_size: int
    seq_len: int


class Profiler(Protocol):
    def record_call(self, call: CallDescription, path: str, seconds: float) -> None: ...
    def record_note(self, note: str) -> None: ...


profiler: Profiler | None = None


def profile_call(
    input: Tensor,
    describe_call: Callable[[], CallDescription],
    try_call: Callable[[], object],
    run_original: Callable[[], object],
    fallback_path: str | None,
    path: str = "fused",
) -> object:
    """Returns the results of `try_call`, or those of `run_original` if it returns a reason.

    Records the call under `path`, or under `fallback_path` and the reason unless that is None.
    """
    start = _read_clock(input)
    results = try_call()
    if type(results) is str:
        path, results = f"{fallback_path}: {results}", run_original()
        if fallback_path is None:
            return results
    if profiler and has_values(input):  # otherwise a compiler is inferring shapes
        seconds = _read_clock(input) - start
        profiler.record_call(describe_call(), path, seconds)
    return results


def describe_layer(name: str, input: Tensor, hidden_size: int, notes: Sequence[str] = ()) -> str:
    parts = [f"{name} {input.shape[-1]}->{hidden_size}", *notes]
    parts += [str(input.dtype).removeprefix("torch.")] * (input.dtype != torch.float32)
    return ", ".join(parts + [input.device.type] * (not input.is_cpu))


def _read_clock(input: Tensor) -> float:
    if input.is_cuda and has_values(input) and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(input.device).synchronize()
    return time.perf_counter()
