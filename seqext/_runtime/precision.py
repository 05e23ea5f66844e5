"""torch's flags that let float32 products on a GPU round their operands to TF32's 11 bits.

A CUDA graph would keep a stale value, so the value is one of a compiled graph's guards.
"""

import os
from typing import Any

import torch


def allows_tf32(is_cell: bool) -> bool:
    """Reads the flag that torch.nn obeys: cuDNN's for layers, and matmul's for cells."""
    backends: Any = torch.backends
    flag = backends.cuda.matmul if is_cell or not backends.cudnn.enabled else backends.cudnn.rnn
    return flag.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def __getattr__(name: str) -> bool:
    """`gpu_layers` and `gpu_cells`. Dynamo guards on a module's attributes, but not on a call."""
    if name not in ("gpu_layers", "gpu_cells"):
        raise AttributeError(name)
    return allows_tf32(name == "gpu_cells")
