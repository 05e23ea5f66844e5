"""Compiles a program's passes, and calls them through csrc/program/run.cpp."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._codegen.cache import load_cpu_source
from .._runtime.cuda_library import PACKAGE_DIRECTORY
from .._runtime.native import native
from .._runtime.toolchain import HOST
from .emit import PassLayout
from .schedule import Pass, RowStage

_ENTRY = """
#include "cpu/platform.h"

SEQEXT_EXPORT const void* seqext_get_entry() { return seqext::program::kPasses; }
"""
_MAX_BLOCK_ROWS = 48
_MIN_WORKER_ROWS = 2
_MIN_WORKER_COST = 200_000  # multiply-adds, which take about as long as waking a thread
_ELEMENT_COST = 16  # of an element of a buffer, in multiply-adds
# A chunk's buffers should stay in the second-level cache, unless the weights don't either. Its
# tokens are also the depth of the products that give the weights' gradients.
_CHUNK_BYTES = 128 << 10
_MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 64, 384


class IntegerRangeError(ValueError):
    """The kernels hold integers as floats."""


@functools.cache
def get_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(PACKAGE_DIRECTORY / f"libseqext_cpu{HOST.suffix}"))
    library.seqext_get_products.restype = ctypes.c_void_p
    return library


def raise_status(status: int) -> None:
    """For a `Status` of csrc/program/abi.h other than kOk."""
    if status == 1:
        raise IndexError("seqext: an index is out of range in the step's embedding or one_hot")
    if status == 2:
        raise IntegerRangeError("seqext: a compiled step takes integers up to 2**24 in magnitude")
    raise torch.OutOfMemoryError("seqext: out of memory for the workspace of a compiled step")


class Partition(NamedTuple):
    """How the rows are divided. Backward must do that as forward did."""

    worker_count: int
    block_rows: int


class Kernel:
    """One loaded pass."""

    def __init__(self, address: int, scheduled: Pass, dtype: torch.dtype) -> None:
        isa = native.get_instruction_set()
        vector_bytes = 64 if isa.startswith("avx512") else 32 if isa == "avx2" else 16
        has_vnni = isa in ("avx512_vnni", "avx512_bf16")
        self._target = address, get_library().seqext_get_products(vector_bytes), has_vnni
        widths = PassLayout(scheduled, dtype).widths
        self.saved_width = widths["saved"]
        self._chunk_tokens = get_chunk_tokens(scheduled, dtype)
        self._token_cost = _count_weights(scheduled) + _ELEMENT_COST * sum(widths.values())

    def partition_rows(self, step_count: int, row_count: int) -> Partition:
        cost = self._token_cost * step_count * row_count
        limits = torch.get_num_threads(), row_count // _MIN_WORKER_ROWS, cost // _MIN_WORKER_COST
        worker_count = max(1, min(limits))
        block_count = -(-row_count // (worker_count * _MAX_BLOCK_ROWS)) * worker_count
        return Partition(worker_count, -(-row_count // block_count))

    def encode_header(
        self, step_count: int, row_count: int, partition: Partition, saved: int, operand_count: int
    ) -> tuple[int, ...]:
        """Returns the fields of a `Call`."""
        worker_count, block_rows = partition
        chunk_steps = max(1, min(step_count, self._chunk_tokens // block_rows))
        sizes = step_count, row_count, worker_count, torch.get_num_threads(), block_rows
        return *self._target, *sizes, chunk_steps, saved, operand_count

    def run(
        self, step_count: int, row_count: int, partition: Partition, saved: int, fields: list[int]
    ) -> None:
        """`fields` has each operand's address and its two strides."""
        header = self.encode_header(step_count, row_count, partition, saved, len(fields) // 3)
        call = struct.pack(f"{len(header) + len(fields)}q", *header, *fields)
        if status := get_library().seqext_run_pass(call):
            raise_status(status)


def _count_weights(scheduled: Pass) -> int:
    return sum(
        stage.value.width * stage.value.operands[0].width
        for stages in scheduled.phases
        for stage in stages
        if isinstance(stage, RowStage) and stage.value.op == "matmul"
    )


def get_chunk_tokens(scheduled: Pass, dtype: torch.dtype) -> int:
    chunk_bytes = max(_CHUNK_BYTES, _count_weights(scheduled) * dtype.itemsize)
    token_bytes = PassLayout(scheduled, dtype).widths["chunk"] * dtype.itemsize
    return min(max(chunk_bytes // max(token_bytes, 1), _MIN_CHUNK_TOKENS), _MAX_CHUNK_TOKENS)


def load_kernels(source: str, passes: Sequence[Pass], dtype: torch.dtype) -> list[Kernel]:
    """`source` is what `emit_passes` returns for them. Raises CellCompileError."""
    addresses = (ctypes.c_void_p * len(passes)).from_address(load_cpu_source(source + _ENTRY))
    return [Kernel(*pair, dtype) for pair in zip(addresses, passes, strict=True)]
