"""Times tiny layers with one input at batch 1, on one thread, as in audio effects."""

import torch

from seqext._cli.workload import Workload, time_calls

from . import common
from .run import BASELINE_ENGINES, make_benchmarks

STEPS = 4096


def main() -> None:
    args = common.parser(__doc__, workloads=False).parse_args()
    torch.set_num_threads(1)
    report = common.Report("tiny")
    labels = {"torch": "torch.nn"} | BASELINE_ENGINES
    report.table("Layer", "ns a step", *(f"vs {label}" for label in labels.values()))
    for module, hidden in [("LSTM", 16), ("LSTM", 20), ("LSTM", 32), ("GRU", 16), ("GRU", 40)]:
        calls = make_benchmarks(Workload(module, 1, hidden, 1, STEPS), "infer", True)
        times = time_calls(calls, rounds=5)
        ratios = [f"{times[key] / times['seqext']:.1f}×" if key in times else "" for key in labels]
        report.row(f"{module} 1→{hidden}", f"{times['seqext'] / STEPS * 1e9:.0f}", *ratios)
    if args.write:
        report.write()


if __name__ == "__main__":
    main()
