"""Total throughput beside torch.nn when there are more processes than cores."""

import multiprocessing
import time
from typing import Any

import torch
from torch import nn

import seqext
from seqext._cli.workload import Call

from . import common

SECONDS = 0.3


def rate(call: Call, barrier: Any, finished: Any) -> float:
    """Calls a second. Each process keeps its core busy until all have their figure."""
    barrier.wait()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        call()
        calls += 1
    with finished.get_lock():
        finished.value += 1
    while finished.value % barrier.parties:
        pass
    return calls / elapsed


def work(args: Any, barrier: Any, finished: Any, results: Any) -> None:
    for name, (workload, modes) in common.all_workloads(args.only).items():
        for mode in modes:
            torch.set_num_threads(1)
            prepare = workload.training if mode == "train" else workload.inference
            fused_module, torch_module = (
                prepare(workload.build(library)) for library in (seqext, nn)
            )
            fused_module(), torch_module()
            alone = rate(torch_module, barrier, finished)
            torch.set_num_threads(args.threads)
            rates = [rate(call, barrier, finished) for call in (fused_module, torch_module)]
            results.put((f"{name}, {mode}", [*rates, alone]))


def main() -> None:
    parser = common.parser(__doc__, writes=False)
    parser.add_argument("--processes", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(args.processes), context.Value("i", 0), context.Queue()
    for _ in range(args.processes):
        context.Process(target=work, args=(args, *shared), daemon=True).start()
    report = common.Report("busy")
    report.say(f"{args.processes} processes, each {common.machine()}.\n")
    report.table("All the processes", "calls a second", "vs torch.nn", "vs torch.nn on one thread")
    for _ in range(sum(len(modes) for _, modes in common.all_workloads(args.only).values())):
        results = [shared[2].get(timeout=600) for _ in range(args.processes)]
        actual, *baselines = map(sum, zip(*(rates for _, rates in results), strict=True))
        report.row(
            results[0][0], f"{actual:.1f}", *(f"{actual / baseline:.2f}×" for baseline in baselines)
        )


if __name__ == "__main__":
    main()
