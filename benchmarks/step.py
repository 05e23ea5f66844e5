"""Times `seqext.compile_step` beside the same whole model in ONNX Runtime, on one thread, and an
exported library's blocks from C.
"""

import argparse
import os
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import seqext
from seqext._cli.workload import time_calls

from . import common
from .baselines import onnxruntime_engine

STEP_COUNT = 200  # in each timed call


class Sampler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.cell = nn.Embedding(100, 32), nn.GRUCell(32, 64)
        self.head = nn.Linear(64, 100)

    def forward(self, token: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(self.embedding(token), h)
        return self.head(h).argmax(-1), h

    def generate(self, _: None, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Any]:
        token, h = self(*state)
        return token, (token, h)


class Enhancer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.gru = nn.Linear(257, 256), nn.GRU(256, 256, 2)
        self.mask = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 257), nn.Sigmoid())

    def forward(self, frame: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        features, h = self.gru(self.encoder(frame).relu()[None], h)
        return self.mask(features[0]), h


class Effect(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTMCell(1, hidden_size), nn.Linear(hidden_size, 1)

    def forward(self, sample: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = self.cell(sample, state)
        return self.head(state[0]), state


def make_onnxruntime_step(model: nn.Module, input: Tensor, state: Tensor) -> Any:
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory, "step.onnx")
        options: Any = {"input_names": ["x", "h"], "external_data": False, "verbose": False}
        torch.onnx.export(model, (input, state), path, **options)
        engine = onnxruntime_engine(path.read_bytes())
    return lambda x, h: engine({"x": x, "h": h})


def make_loop(step: Any, input: Any, state: Any, feeds_back: bool) -> Any:
    def run() -> list[Tensor]:
        x, h = input, state
        for _ in range(STEP_COUNT):
            output, h = step(x, h)
            x = output if feeds_back else x
        return [torch.as_tensor(output).float(), torch.as_tensor(h)]

    return run


def compare_with_onnxruntime(report: common.Report, precisions: list[str]) -> None:
    report.table("Model", "Call", "µs for each step", "ONNX Runtime", "torch", "Largest error")
    sampler, token, h = Sampler().eval(), torch.tensor([1]), torch.zeros(1, 64)
    frame = torch.randn(1, 257)
    for model, x, state in (
        (sampler, token, h),
        (Enhancer().eval(), frame, torch.zeros(2, 1, 256)),
    ):
        is_sampler, engine = model is sampler, make_onnxruntime_step(model, x, state)
        calls = {
            "torch": make_loop(model, x, state, is_sampler),
            "onnx": make_loop(engine, x.numpy(), state.numpy(), is_sampler),
        }
        for precision in precisions[: 1 if is_sampler else None]:
            step = seqext.compile_step(model, x, state, precision)
            calls[precision] = make_loop(step, x, state, is_sampler)
        if is_sampler:
            generator = seqext.compile_step(sampler.generate, None, (token, h))
            calls["float32, one call"] = lambda f=generator: f.unroll(None, (token, h), STEP_COUNT)[
                1
            ]
        times, expected = time_calls(calls, rounds=5), calls["torch"]()
        for name in list(calls)[2:]:
            pairs = zip(calls[name](), expected, strict=True)
            error = max((a - b).abs().max().item() for a, b in pairs)
            ratios = [f"{times[other] / times[name]:.1f}×" for other in ("onnx", "torch")]
            microseconds = f"{times[name] / STEP_COUNT * 1e6:.1f}"
            report.row(type(model).__name__, name, microseconds, *ratios, f"{error:.0e}")


def time_library(report: common.Report) -> None:
    report.table("LSTM units", "Median block of 64, µs", "99.9th percentile, µs")
    for size in (16, 32):
        state = torch.zeros(1, size), torch.zeros(1, size)
        step = seqext.compile_step(Effect(size), torch.zeros(1, 1), state)
        with tempfile.TemporaryDirectory() as directory:
            step.export_library(directory, "effect")
            program, source = Path(directory, "blocks"), Path(__file__).with_name("blocks.c")
            command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", f"-I{directory}", source]
            subprocess.run([*command, Path(directory, "libeffect.a"), "-o", program], check=True)
            report.row(str(size), *subprocess.check_output([program], text=True).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["python", "c"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    report = common.Report("step")
    report.say(f"{common.machine()}.\n")
    if "python" in args.parts:
        compare_with_onnxruntime(report, ["float32", "int16", "int8"])
    if "c" in args.parts:
        time_library(report)


if __name__ == "__main__":
    main()
