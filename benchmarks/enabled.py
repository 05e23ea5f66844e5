"""What `seqext.enable()` costs a call beside seqext's own module, and gains over torch.nn."""

import sys

import torch
from torch import nn

import seqext
from seqext._cli.workload import relative_error, time_calls, tolerance

from .common import Report, machine, parser, workloads


def main() -> None:
    args = parser(__doc__).parse_args()
    torch.set_num_threads(args.threads)
    report = Report("enabled")
    report.say(f"{machine()}; µs a call.\n")
    report.table("Workload", "torch.nn", "seqext", "`enable()`", "Beyond seqext", "Speed-up")
    excess, gains = {}, {}
    for name, (workload, modes) in workloads(args.only).items():
        for mode in modes:
            prepare = workload.inference if mode == "infer" else workload.training
            torch_module, actual = (prepare(workload.build(library)) for library in (nn, seqext))
            expected, times = (
                torch_module(),
                time_calls({"torch": torch_module}, rounds=3, seconds=0.02),
            )
            with seqext.enable():
                if not relative_error(torch_module(), expected) <= tolerance(workload):
                    sys.exit(f"{name}: the results differ")
                times |= time_calls(
                    {"seqext": actual, "enabled": torch_module}, rounds=11, seconds=0.01
                )
            before, own, enabled = (t * 1e6 / len(workload.inputs()) for t in times.values())
            excess[name, mode], gains[name, mode] = (enabled - 5) / own - 1, before / enabled
            figures = [f"{t:,.0f}" for t in (before, own, enabled)]
            report.row(
                f"{name} ({mode})",
                *figures,
                f"{enabled / own - 1:+.0%}",
                f"{before / enabled:.1f}×",
            )
    print()
    summary, within = Report("enabled"), sum(share <= 0.1 for share in excess.values())
    name, mode = min(gains, key=gains.get)
    summary.say(f"{machine()}: {within} of {len(excess)} take at most 10% + 5 µs a call more than")
    least = f"{gains[name, mode]:.2f}×, on {name} ({mode})"
    summary.say(f"seqext's module. The least gain over torch.nn is {least}.")
    if args.write:
        summary.write("enable.md")


if __name__ == "__main__":
    main()
