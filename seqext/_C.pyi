"""The types of csrc/python/module.cpp."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from torch import Tensor

COMPILER: str
BUILT_WITH_TORCH: str
SOURCE_DIGEST: str
CELL_NAMES: list[str]
FLAGS: dict[str, int]

class Op(IntEnum):
    forward = 0
    frozen = 1
    backward = 2

def configure_direct_entry(
    *,
    tensor_type: type,
    parameter_type: type,
    op_guards: Sequence[Callable[[], object]],
    module_guards: Sequence[Callable[[], object]],
    error_types: Sequence[type[Exception]],
    forward_ad: object,
) -> None: ...
def try_run_op(
    op: Op,
    tensors: list[Tensor],
    flags: int,
    zoneout: float,
    state_grad_clip: float,
    hidden_size: int,
    output_size: int,
    /,
) -> list[Tensor] | None: ...
def try_run_module(
    family: tuple[object, ...], module: object, input: object, hx: object, /
) -> Any: ...
def set_direct_entry_enabled(value: bool) -> bool: ...  # for tests; returns the previous value
def get_call_count(op: Op, *, is_direct: bool = False) -> int: ...
def take_error_code() -> int: ...
def get_saved_size(flags: int, hidden_size: int, output_size: int) -> int: ...
def quantize_int16(panels: int, scales: int, weight: int, rows: int, columns: int) -> bool: ...
def register_cell(flags: int, address: int) -> None: ...
def prefer_large_pages(address: int, byte_count: int) -> None: ...
def list_instruction_sets() -> list[str]: ...
def get_instruction_set() -> str: ...
def set_instruction_set(name: str) -> None: ...

# For tests and tuning, on the calling thread: see csrc/cpu/plan.h and csrc/cpu/threads.h.
class Strategy(IntEnum):
    unpacked = 0
    multi_row_dot = 1
    pack_on_the_fly = 2
    packed = 3
    bf16_packed = 4
    batch_vectorized = 5
    frozen = 6
    int16 = 7
    int8 = 8

class ExecutionMode(IntEnum):
    automatic = 0
    parallel = 1
    serial = 2

class Plan:
    direction_groups: int
    row_groups: int
    threads_per_group: int
    block_rows: int
    chunk_steps: int
    input: Strategy
    recurrent: Strategy
    def __init__(
        self,
        direction_groups: int,
        row_groups: int,
        threads_per_group: int,
        block_rows: int,
        chunk_steps: int,
        input: Strategy,
        recurrent: Strategy,
    ) -> None: ...

class StackPlan:
    chunk_steps: int
    pipeline_threads: int
    def __init__(self, chunk_steps: int, pipeline_threads: int) -> None: ...

def force_plan(plan: Plan | None, stack_plan: StackPlan | None = None) -> None: ...
def get_last_plan() -> Plan: ...
def get_last_stack_plan() -> StackPlan: ...
def force_threads(mode: ExecutionMode = ..., core_count: int = 0) -> None: ...
def get_last_execution_mode() -> ExecutionMode: ...
