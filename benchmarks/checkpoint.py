"""Measures the peak memory and the time of training on a long sequence with `checkpoint_steps`."""

import multiprocessing
import re
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

import seqext
from seqext._cli.workload import Call, relative_error, time_calls

from . import common
from .derivatives import read_megabytes

STEPS, BATCH_SIZE, INPUT_SIZE, HIDDEN_SIZE, CHECKPOINT_STEPS = 200_000, 4, 8, 64, 4000


READOUT = nn.Linear(HIDDEN_SIZE, 1)
LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "Sum of the output": Tensor.sum,
    "Linear on every step": lambda output: READOUT(output).square().mean(),
}


def make_training_call(name: str, checkpoint_steps: int | None, steps: int = STEPS) -> Call:
    torch.manual_seed(0)
    layer = seqext.LSTM(INPUT_SIZE, HIDDEN_SIZE, checkpoint_steps=checkpoint_steps)
    x = torch.randn(steps, BATCH_SIZE, INPUT_SIZE)
    return lambda: list(torch.autograd.grad(LOSSES[name](layer(x)[0]), list(layer.parameters())))


def measure_peak_megabytes(name: str, checkpoint_steps: int | None, threads: int) -> float:
    """Returns the rise in this process's peak, after a short call has loaded the libraries."""
    torch.set_num_threads(threads)
    make_training_call(name, checkpoint_steps and 2, steps=8)()
    call = make_training_call(name, checkpoint_steps)
    before = read_megabytes("VmRSS")
    call()
    return read_megabytes("VmHWM") - before


def main() -> None:
    args = common.parser(__doc__).parse_args()
    torch.set_num_threads(args.threads)
    report = common.Report("checkpoint")
    report.say(f"float32, {common.machine()}.\n")
    report.table("Loss", "MB without", "MB with", "share", "s without", "s with", "time")
    for name in filter(re.compile(args.only).search, LOSSES):
        settings = {"without": None, "with": CHECKPOINT_STEPS}
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = [
                pool.apply(measure_peak_megabytes, (name, value, args.threads))
                for value in settings.values()
            ]
        calls = {key: make_training_call(name, value) for key, value in settings.items()}
        if (error := relative_error(calls["with"](), calls["without"]())) > 1e-3:
            sys.exit(f"the gradients differ by {error:.1e} for {name}")
        seconds = list(time_calls(calls, rounds=3).values())
        report.row(
            name,
            *(f"{peak:.0f}" for peak in peaks),
            f"{peaks[1] / peaks[0]:.2f}",
            *(f"{value:.2f}" for value in seconds),
            f"{seconds[1] / seconds[0]:.2f}×",
        )
    if args.write:
        report.write("api.md")


if __name__ == "__main__":
    main()
