"""Times cells written in Python: beside the built-in ones, beside a loop, and at first use.

The column for xlstm needs that package.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

import seqext
from seqext._cli.workload import Call, Workload, relative_error, time_calls
from seqext._codegen.registry import get_static_cell
from seqext._codegen.resolve import ResolvedCell
from seqext._modules import custom

from . import common
from .common import milliseconds


class LSTM(seqext.Layer):
    gates, states = 4, ("h", "c")

    @staticmethod
    def step(x: Any, r: Any, state: Any) -> Any:
        i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class GRU(seqext.Layer):
    gates = 3

    @staticmethod
    def step(x: Any, r: Any, state: Any) -> Any:
        z = (x[1] + r[1]).sigmoid()
        return (z * state[0] + (1 - z) * (x[2] + (x[0] + r[0]).sigmoid() * r[2]).tanh(),)


OWN = SimpleNamespace(LSTM=LSTM, GRU=GRU, SLSTM=seqext.SLSTM)
FIRST_USE = """
import time, torch
from benchmarks.cells import LSTM
x, start = torch.randn(4, 3, 8), time.perf_counter()
LSTM(8, 16)(x)
print(time.perf_counter() - start)
"""


def timed(calls: dict[str, Call], rounds: int = 5) -> dict[str, float]:
    first, *others = (call() for call in calls.values())
    if any(relative_error(values, first) > 1e-3 for values in others):
        sys.exit(f"{', '.join(calls)} don't compute the same thing")
    return time_calls(calls, rounds=rounds, seconds=0.015)


def beside_built_in(report: common.Report, only: str) -> None:
    report.table("Workload", "Inference", "Training")
    for name, (workload, modes) in common.workloads(only).items():
        if workload.module.startswith("RNN"):
            continue
        if workload.is_cell:  # a Layer takes a single step as a sequence of one
            workload = dataclasses.replace(workload, module="LSTM", feed="stepwise")
        ratios = []
        for mode, call in (("infer", workload.inference), ("train", workload.training)):
            libraries = {"own": OWN, "built in": seqext} if mode in modes else {}
            calls = {key: call(workload.build(library)) for key, library in libraries.items()}
            times = timed(calls) if calls else {}
            ratios.append(f"{times['own'] / times['built in']:.2f}" if times else "")
        report.row(name, *ratios)


def as_xlstm(layer: Any) -> Any:
    from xlstm.blocks.slstm.src.vanilla import slstm_forward, slstm_pointwise_function_registry

    def run(x: torch.Tensor, _: None) -> Any:
        size = layer.hidden_size // layer.heads
        blocks = layer.weight_hh_l0.view(4, -1, size, size).transpose(0, 1).flatten(1, 2)
        zeros, bias = (
            x.new_zeros(4, x.shape[1], layer.hidden_size),
            layer.bias_ih_l0 + layer.bias_hh_l0,
        )
        step = slstm_pointwise_function_registry["slstm"]
        history, state, _ = slstm_forward(x @ layer.weight_ih_l0.T, zeros, blocks, bias, step)
        return history[0, 1:], state

    return run


def beside_loops(report: common.Report, compiled: bool) -> None:
    report.table("Units", "LSTM, ms", "Loop", "Compiled loop", "SLSTM, ms", "xlstm")
    for units in (16, 64, 512):
        workload = Workload("LSTM", units, units, 32, 30)
        layer = workload.build(OWN)
        forwards = {"own": layer, "loop": make_loop_forward(layer)}
        if compiled and units <= 64:
            forwards["compiled"] = torch.compile(make_loop_forward(layer), dynamic=False)
        lstm = timed({key: workload.training(layer, f) for key, f in forwards.items()})
        layer = dataclasses.replace(workload, module="SLSTM").build(OWN, heads=4)
        try:
            forwards = {"own": layer, "xlstm": as_xlstm(layer)}
        except ImportError:
            forwards = {"own": layer}
        slstm = timed({key: workload.training(layer, f) for key, f in forwards.items()})
        cells = [str(units)]
        for times, baselines in ((lstm, ("loop", "compiled")), (slstm, ("xlstm",))):
            cells.append(milliseconds(times["own"]))
            cells += [
                f"{times[key] / times['own']:.1f}×" if key in times else "" for key in baselines
            ]
        report.row(*cells)


class Leaky(seqext.Layer):
    """It reads three floats, which its kernels take as vectors."""

    @staticmethod
    def step(x: Any, r: Any, state: Any) -> Any:
        return (0.9 * state[0] + 0.1 * (1.5 * (x[0] + r[0])).tanh(),)


def make_static_forward(layer: Any) -> Any:
    """The layer with its constants compiled in, and no recording."""
    resolved = ResolvedCell(*get_static_cell(type(layer)))

    def forward(*args: Any) -> Any:
        original, custom.resolve_cell = custom.resolve_cell, lambda *_: resolved  # type: ignore[assignment]
        try:
            return layer(*args)
        finally:
            custom.resolve_cell = original

    return forward


def make_loop_forward(layer: Any) -> Any:
    def loop(x: torch.Tensor, _: None) -> Any:
        state, outputs = [x.new_zeros(x.shape[1], layer.hidden_size)] * len(layer.states), []
        for product in F.linear(x, layer.weight_ih_l0, layer.bias_ih_l0).unbind():
            r = F.linear(state[0], layer.weight_hh_l0, layer.bias_hh_l0)
            state = layer.step(product.chunk(layer.gates, -1), r.chunk(layer.gates, -1), state)
            outputs.append(state[0])
        return torch.stack(outputs), state

    return loop


def measure_recording(report: common.Report) -> None:
    report.table("Cell", "Units", "Mode", "100 steps, ms", "Recording, ms", "5 steps: loop")
    for layer_class, units, mode in itertools.product((LSTM, Leaky), (32, 256), ("infer", "train")):
        layer, times = layer_class(units, units), []
        for steps, other in ((100, make_static_forward(layer)), (5, make_loop_forward(layer))):
            x = torch.randn(steps, 32, units)

            def run(forward: Any, x: Any = x, layer: Any = layer, mode: str = mode) -> Any:
                with torch.set_grad_enabled(mode == "train"):
                    y = forward(x, None)[0]
                return torch.autograd.grad(y, [*layer.parameters()], y) if y.requires_grad else [y]

            calls = {"own": functools.partial(run, layer), "other": functools.partial(run, other)}
            times += timed(calls).values()
        figures = milliseconds(times[0]), f"{(times[0] - times[1]) * 1e3:.2f}"
        report.row(layer_class.__name__, str(units), mode, *figures, f"{times[3] / times[2]:.1f}×")


def first_use(report: common.Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        options: Any = {"env": os.environ | {"SEQEXT_CACHE_DIR": cache}, "cwd": common.DOCS.parent}
        command = [sys.executable, "-c", FIRST_USE]
        cold, warm = (float(subprocess.check_output(command, **options)) for _ in range(2))
    report.say(f"Construction and first call: {cold:.1f} s, or {warm:.2f} s from the cache.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="a regular expression for workloads' names")
    parts = ["built-in", "loops", "recording", "first-use"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--no-compile", action="store_true", help="compiling loops takes minutes")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    report = common.Report("cells")
    report.say(f"{common.machine()}, float32.\n")
    if "built-in" in args.parts:
        beside_built_in(report, args.only)
    if "loops" in args.parts:
        beside_loops(report, not args.no_compile)
    if "recording" in args.parts:
        measure_recording(report)
    if "first-use" in args.parts:
        first_use(report)


if __name__ == "__main__":
    main()
