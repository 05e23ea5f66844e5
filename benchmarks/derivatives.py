"""Times gradient penalties and per-sample gradients, and weighs loops under autocast."""

import multiprocessing
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, func, nn

import seqext
from seqext._cli.workload import time_calls

from . import common

CELL_TYPES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]
PENALTY_SIZES = [(50, 4, 16), (50, 32, 64), (20, 32, 256)]
PER_SAMPLE_SIZE = 100, 32, 64
AUTOCAST_SIZES = [(200, 1, 1024), (200, 8, 1024), (200, 32, 1024)]


def outputs(module: nn.Module, xs: Tensor) -> list[Tensor]:
    if isinstance(module, nn.RNNBase):
        return [module(xs)[0]]
    state, actual = None, []
    for x in xs:
        state = module(x, state)
        actual.append(state[0] if isinstance(state, tuple) else state)
    return actual


def penalty(module: nn.Module, x: Tensor) -> Callable[[], list[Tensor]]:
    def call() -> list[Tensor]:
        total = torch.stack(outputs(module, x)).square().sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        return list(torch.autograd.grad(slope.square().sum(), list(module.parameters())))

    return call


def per_sample(cell_type: str, x: Tensor) -> dict[str, Callable[[], list[Tensor]]]:
    import opacus.layers

    fused_module, torch_module = (
        make_module(x.shape[2], x.shape[2])
        for make_module in (getattr(seqext, cell_type), getattr(opacus.layers, f"DP{cell_type}"))
    )
    torch_module.load_state_dict(weights := fused_module.state_dict())
    wrapped = opacus.GradSampleModule(torch_module, batch_first=False, loss_reduction="sum")

    def loss(weights: dict[str, Tensor], x: Tensor) -> Tensor:
        return func.functional_call(fused_module, weights, x)[0].square().sum()

    def by_opacus() -> list[Tensor]:
        wrapped.zero_grad(set_to_none=True)
        wrapped(x)[0].square().sum().backward()
        return [getattr(torch_module, name).grad_sample for name in weights]

    mapped = func.vmap(func.grad(loss), (None, 1))
    return {"ours": lambda: list(mapped(weights, x).values()), "theirs": by_opacus}


def compared(calls: dict[str, Callable[[], list[Tensor]]]) -> dict[str, float]:
    for actual, expected in zip(calls["ours"](), calls["theirs"](), strict=True):
        if (actual - expected).norm() > 1e-3 * expected.norm():
            sys.exit("the results differ")
    return time_calls(calls)


def peak_megabytes(ours: bool, cell_type: str, size: tuple[int, ...]) -> float:
    """Of one loop, after a tiny one has loaded the libraries."""
    torch.set_num_threads(1)
    for steps, rows, units in ((3, size[1], 8), size):
        module = getattr(seqext if ours else nn, cell_type)(units, units)
        xs = torch.randn(steps, rows, units)
        before = read_megabytes("VmRSS")
        with torch.autocast("cpu"):
            last = outputs(module, xs)[-1]
        last.sum().backward()
    return read_megabytes("VmHWM") - before


def read_megabytes(field: str) -> float:
    """Linux only: `getrusage` would count the parent's peak too."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def named(size: Any) -> str:
    return " × ".join(map(str, size))


def main() -> None:
    parser = common.parser(__doc__, workloads=False)
    parser.add_argument("--only", choices=["time", "memory"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.only != "memory":
        times(report := common.Report("derivatives"))
        if args.write:
            report.write("compatibility.md")
    if args.only != "time":
        memory(report := common.Report("autocast"))
        if args.write:
            report.write("compatibility.md")


def times(report: common.Report) -> None:
    report.say(f"float32, {common.machine()}.\n")
    report.table("Penalty, vs torch.nn", *map(named, PENALTY_SIZES))
    for cell_type in CELL_TYPES:
        ratios = []
        for size in PENALTY_SIZES:
            x, torch_module = (
                torch.randn(size, requires_grad=True),
                getattr(nn, cell_type)(size[2], size[2]),
            )
            fused_module = getattr(seqext, cell_type)(size[2], size[2])
            fused_module.load_state_dict(torch_module.state_dict())
            seconds = compared(
                {"ours": penalty(fused_module, x), "theirs": penalty(torch_module, x)}
            )
            ratios.append(f"{seconds['theirs'] / seconds['ours']:.2f}×")
        report.row(cell_type, *ratios)
    if not find_spec("opacus"):
        print("Install opacus to time per-sample gradients.")
        return
    report.say()
    report.table(f"Per sample, {named(PER_SAMPLE_SIZE)}", "seqext ms", "Opacus ms", "speed-up")
    for cell_type in CELL_TYPES[:3]:
        fused_module, original_module = compared(
            per_sample(cell_type, torch.randn(PER_SAMPLE_SIZE))
        ).values()
        report.row(
            cell_type,
            *map(common.milliseconds, (fused_module, original_module)),
            f"{original_module / fused_module:.1f}×",
        )


def memory(report: common.Report) -> None:
    report.table("Autocast, MB (torch.nn's)", *map(named, AUTOCAST_SIZES))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for cell_type in CELL_TYPES[3:]:
            pairs = [
                [pool.apply(peak_megabytes, (actual, cell_type, size)) for actual in (True, False)]
                for size in AUTOCAST_SIZES
            ]
            report.row(cell_type, *(f"{actual:.0f} ({expected:.0f})" for actual, expected in pairs))


if __name__ == "__main__":
    main()
