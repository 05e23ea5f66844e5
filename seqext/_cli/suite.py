"""`python -m seqext bench --device cuda --suite`: real models' shapes beside cuDNN, as a table."""

import csv
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import seqext

from .._backends.cuda import policy
from .._runtime import cuda_library
from .workload import Call, Workload

ROWS = Path(__file__).with_name("gpu_workloads.csv")
HEADINGS = (
    "variant",
    "error",
    "seqext ms",
    "in kernels",
    "on the host",
    "cuDNN ms",
    "vs cuDNN",
    "peak memory",
)


class Result(NamedTuple):
    variant: str
    error: float  # against torch.nn
    seconds: float
    kernel_seconds: float
    host_seconds: float
    torch_seconds: float
    memory: float  # as a share of torch.nn's

    @property
    def ratio(self) -> float:
        return self.torch_seconds / self.seconds

    def cells(self) -> list[str]:
        times = [f"{seconds * 1e3:.3f}" for seconds in self[2:6]]
        return [
            self.variant,
            f"{self.error:.0e}",
            *times,
            f"{self.ratio:.2f}×",
            f"{self.memory:.2f}×",
        ]


def read_rows(
    path: Path, dtype: torch.dtype, device: str
) -> Iterator[tuple[str, Workload, list[str]]]:
    """Each row's name, its workload, and which of "infer" and "train" it is used for."""
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            sizes = {
                name: int(row[name]) for name in ("input", "hidden", "batch", "steps", "layers")
            }
            layout = {
                "bidirectional": row["bidirectional"] == "1",
                "proj_size": int(row.get("proj", 0)),
            }
            fields: dict[str, Any] = {**sizes, **layout, "feed": row["feed"]}
            workload = Workload(row["module"], **fields, dtype=dtype, device=device)
            yield row["name"], workload, row["modes"].split()


def _measure_seconds(call: Call) -> tuple[float, float]:
    """The median seconds until the GPU has finished a call, and until the host has."""
    times: list[tuple[float, float]] = []
    while len(times) < 4 or sum(whole for whole, _ in times) < 0.05:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start, returned - start))
    whole, host = zip(*times[1:], strict=True)
    return statistics.median(whole), statistics.median(host)


def _measure_kernel_seconds(call: Call) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    return sum(kernel.time_range.elapsed_us() for kernel in kernels) / 1e6


def _measure_peak_memory(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure(workload: Workload, mode: str) -> Result:
    prepare = workload.training if mode == "train" else workload.inference
    fused_call, torch_call = (prepare(workload.build(library)) for library in (seqext, nn))
    fused_call()  # the first use compares every variant
    before = policy.get_call_counts()
    pairs = [(x.float(), y.float()) for x, y in zip(fused_call(), torch_call(), strict=True)]
    errors = torch.stack([(x - y).norm() / y.norm() for x, y in pairs])
    del pairs
    ran = [key[0] for key, count in policy.get_call_counts().items() if count > before[key]]
    variant = ", ".join(dict.fromkeys(ran)) or "cuDNN"
    error = float(errors.nan_to_num(torch.inf).max())
    (seconds, host_seconds), cudnn_seconds = (
        _measure_seconds(fused_call),
        _measure_seconds(torch_call)[0],
    )
    times = seconds, _measure_kernel_seconds(fused_call), host_seconds, cudnn_seconds
    return Result(
        variant, error, *times, _measure_peak_memory(fused_call) / _measure_peak_memory(torch_call)
    )


def run(device: str, dtype: torch.dtype, tables: tuple[Path, ...] = (ROWS,)) -> None:
    if torch.device(device).type != "cuda":
        raise ValueError("--suite compares with cuDNN, so it needs --device cuda")
    try:
        cuda_library.get_library()
    except cuda_library.CudaUnavailableError as reason:
        raise ValueError(f"--suite needs seqext's CUDA kernels, and {reason}") from None
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(
        f"{torch.cuda.get_device_name(device)}, {versions}, {str(dtype).removeprefix('torch.')}\n"
    )
    print(
        "| workload | mode |",
        " | ".join(HEADINGS),
        "|\n|---|---|---|" + "--:|" * (len(HEADINGS) - 1),
    )
    ratios: dict[str, list[float]] = {"infer": [], "train": []}
    for name, workload, modes in (
        row for table in tables for row in read_rows(table, dtype, device)
    ):
        for mode in modes:
            try:
                with torch.cuda.device(device):
                    result = measure(workload, mode)
                ratios[mode].append(result.ratio)
                cells = result.cells()
            except torch.OutOfMemoryError:
                cells = ["out of memory"] + [""] * (len(HEADINGS) - 1)
            print(f"| {name} | {mode} |", " | ".join(cells), "|", flush=True)
    means = (f"{statistics.geometric_mean(x):.2f}× to {mode}" for mode, x in ratios.items() if x)
    print("\nGeometric means:", ", ".join(means))
