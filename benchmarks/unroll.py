"""Times `seqext.unroll` beside the Python loop, that loop under torch.compile, and built-in layers.

Each call is forward and backward over 100 steps of 32 rows, with as many inputs as units.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import seqext
from seqext._cli.workload import Call

from . import common
from .cells import timed
from .common import milliseconds

STEP_COUNT, BATCH_SIZE = 100, 32
State = tuple[Tensor, ...]
Runner = Callable[[Any, Tensor, State], tuple[Tensor, State]]


class OriginalGRU(nn.Module):
    """Cho et al., 2014: the reset gate applies before the product."""

    state_count = 1

    def __init__(self, size: int) -> None:
        super().__init__()
        self.input = nn.Linear(size, 3 * size)
        self.gates, self.candidate = nn.Linear(size, 2 * size, False), nn.Linear(size, size, False)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        (h,), (x_r, x_z, x_n) = state, self.input(x).chunk(3, -1)
        h_r, h_z = self.gates(h).chunk(2, -1)
        r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
        h = z * h + (1 - z) * torch.tanh(x_n + self.candidate(r * h))
        return h, (h,)


class CoRNN(nn.Module):
    """Rusch and Mishra, 2021."""

    state_count = 2

    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear, self.dt, self.gamma, self.epsilon = nn.Linear(3 * size, size), 0.04, 2.7, 4.7

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, z = state
        force = torch.tanh(self.linear(torch.cat((x, z, y), 1)))
        z = z + self.dt * (force - self.gamma * y - self.epsilon * z)
        y = y + self.dt * z
        return y, (y, z)


class LEM(nn.Module):
    """Rusch et al., 2022."""

    state_count = 2

    def __init__(self, size: int) -> None:
        super().__init__()
        self.input, self.hidden = nn.Linear(size, 4 * size), nn.Linear(size, 3 * size)
        self.transform, self.dt = nn.Linear(size, size), 0.5

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, z = state
        x_1, x_2, x_z, x_y = self.input(x).chunk(4, 1)
        y_1, y_2, y_z = self.hidden(y).chunk(3, 1)
        dt_y, dt_z = self.dt * torch.sigmoid(x_1 + y_1), self.dt * torch.sigmoid(x_2 + y_2)
        z = (1.0 - dt_z) * z + dt_z * torch.tanh(x_z + y_z)
        y = (1.0 - dt_y) * y + dt_y * torch.tanh(self.transform(z) + x_y)
        return y, (y, z)


class CfC(nn.Module):
    """Hasani et al., 2022, with one backbone layer as wide as the state."""

    state_count = 1

    def __init__(self, size: int) -> None:
        super().__init__()
        self.backbone, self.elapsed_time = nn.Linear(2 * size, size), 1.0
        self.heads = nn.ModuleList(nn.Linear(size, size) for _ in range(4))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        features = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat([x, state[0]], 1)))
        first, second, rate, offset = (head(features) for head in self.heads)
        gate = torch.sigmoid(rate * self.elapsed_time + offset)
        h = torch.tanh(first) * (1.0 - gate) + gate * torch.tanh(second)
        return h, (h,)


class LayerNormLSTM(nn.Module):
    """Ba et al., 2016, with the normalized cell state carried to the next step."""

    state_count = 2

    def __init__(self, size: int) -> None:
        super().__init__()
        self.input = nn.Sequential(nn.Linear(size, 4 * size, False), nn.LayerNorm(4 * size))
        self.hidden = nn.Sequential(nn.Linear(size, 4 * size, False), nn.LayerNorm(4 * size))
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        i, f, g, o = (self.input(x) + self.hidden(state[0])).chunk(4, 1)
        c = self.norm(torch.sigmoid(f + 1) * state[1] + torch.sigmoid(i) * torch.tanh(g))
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, (h, c)


CELLS: list[Any] = [OriginalGRU, CoRNN, LEM, CfC, LayerNormLSTM]
FIRST_USE = """
import sys, time, torch, seqext
from benchmarks import unroll
cell = getattr(unroll, sys.argv[1])(64)
train = unroll.make_training_call(cell, seqext.unroll, 64, cell.state_count)
start = time.perf_counter()
train()
print(time.perf_counter() - start)
"""


def run_loop(step: Any, inputs: Tensor, state: State) -> tuple[Tensor, State]:
    outputs = []
    for input in inputs.unbind():
        output, state = step(input, state)
        outputs.append(output)
    return torch.stack(outputs), state


def make_training_call(module: nn.Module, run: Runner, size: int, state_count: int) -> Call:
    generator, parameters = torch.Generator().manual_seed(0), list(module.parameters())
    inputs, grad = torch.randn(2, STEP_COUNT, BATCH_SIZE, size, generator=generator)
    state = (torch.zeros(BATCH_SIZE, size),) * state_count

    def train() -> list[Tensor]:
        output = run(module, inputs, state)[0]
        return [output, *torch.autograd.grad(output, parameters, grad)]

    return train


def compare_with_loops(report: common.Report, sizes: list[int], compiles: str) -> None:
    report.table(
        "Cell", "Units", "unroll, ms", "Python loop", *["Compiled loop"] * (compiles != "none")
    )
    speedups: dict[int, list[float]] = {size: [] for size in sizes}
    for cell_class in CELLS:
        for size in sizes:
            cell, runners = cell_class(size), {"unroll": seqext.unroll, "loop": run_loop}
            if compiles == "step":
                step = torch.compile(cell, dynamic=False)
                runners["compiled"] = lambda _, *args, step=step: run_loop(step, *args)
            elif compiles == "loop":
                runners["compiled"] = torch.compile(run_loop, dynamic=False)
            torch.compiler.reset()
            calls = {
                k: make_training_call(cell, run, size, cell.state_count)
                for k, run in runners.items()
            }
            first, *others = timed(calls).values()
            speedups[size].append(others[0] / first)
            ratios = [f"{seconds / first:.1f}×" for seconds in others]
            report.row(cell_class.__name__, str(size), milliseconds(first), *ratios)
    for size, values in speedups.items():
        report.say(f"\nGeometric mean at {size} units: {statistics.geometric_mean(values):.1f}×")


def _unroll_cell(cell: nn.Module, inputs: Tensor, state: State) -> tuple[Tensor, State]:
    def step(x: Tensor, state: State) -> tuple[Tensor, State]:
        state = cell(x, state) if len(state) > 1 else (cell(x, state[0]),)
        return state[0], state

    return seqext.unroll(step, inputs, state)


def compare_with_layers(report: common.Report, sizes: list[int]) -> None:
    report.table("Cell", "Units", "unroll, ms", "Over the built-in layer")
    for name, state_count in (("GRU", 1), ("LSTM", 2)):
        for size in sizes:
            cell, layer = getattr(nn, f"{name}Cell")(size, size), getattr(seqext, name)(size, size)
            layer.load_state_dict({f"{key}_l0": x for key, x in cell.state_dict().items()})
            times = timed(
                {
                    "unroll": make_training_call(cell, _unroll_cell, size, state_count),
                    "layer": make_training_call(layer, lambda f, x, _: f(x), size, 0),
                }
            )
            ratio = f"{times['unroll'] / times['layer']:.2f}"
            report.row(f"nn.{name}Cell", str(size), milliseconds(times["unroll"]), ratio)


def time_first_use(report: common.Report) -> None:
    report.table("Cell", "First call, s", "From the cache, s")
    for cell_class in CELLS:
        with tempfile.TemporaryDirectory() as cache:
            options: Any = {
                "env": os.environ | {"SEQEXT_CACHE_DIR": cache},
                "cwd": common.DOCS.parent,
            }
            command = [sys.executable, "-c", FIRST_USE, cell_class.__name__]
            seconds = [float(subprocess.check_output(command, **options)) for _ in range(2)]
        report.row(cell_class.__name__, *(f"{x:.2f}" for x in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--units", type=int, nargs="+", default=[32, 64, 256])
    parts = ["loops", "layers", "first-use"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--compile",
        choices=["none", "step", "loop"],
        default="step",
        help="what torch.compile is given; the whole loop takes minutes for each row",
    )
    args = parser.parse_args()
    warnings.filterwarnings("error", "seqext.unroll is running a Python loop")
    torch.set_num_threads(args.threads)
    report = common.Report("unroll")
    report.say(f"{common.machine()}, float32.\n")
    if "loops" in args.parts:
        compare_with_loops(report, args.units, args.compile)
    if "layers" in args.parts:
        compare_with_layers(report, args.units)
    if "first-use" in args.parts:
        time_first_use(report)


if __name__ == "__main__":
    main()
