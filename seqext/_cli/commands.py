"""`python -m seqext`: run a program fused, or show what was built, its parity and its speed."""

import argparse
import dataclasses
import sys
import warnings
from typing import Any

import torch
from torch import nn

import seqext

from .._backends import fused
from .._core.inputs import RNNInputs
from . import run, suite
from .workload import Workload, relative_error, time_calls, tolerance

MODULES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]
DTYPES = ["float32", "float64", "bfloat16", "float16"]


def info(args: argparse.Namespace) -> None:
    for name, value in seqext.build_info().items():
        print(f"{name}: {(', '.join(value) or 'none') if isinstance(value, list) else value}")


def measure_error_against_float64(workload: Workload) -> float:
    """Compares the results and gradients, with torch.nn's on the CPU for the same values."""
    fused_module, torch_module = workload.build(seqext), workload.build(nn).to("cpu", torch.float64)

    def exact(x: torch.Tensor, state: object) -> object:
        return torch_module(x.to("cpu", torch.float64), state)

    actual = workload.inference(fused_module)() + workload.training(fused_module)()
    expected = workload.inference(exact)() + workload.training(torch_module, exact)()
    return relative_error(actual, expected)


def runs_on_kernels(workload: Workload) -> bool:
    """False where a GPU's kernels are missing, or have failed their comparison on first use."""
    module: Any = workload.build(seqext)
    inputs = RNNInputs(module._get_config(), workload.padded_input(), (), list(module.parameters()))
    return not fused.get_unsupported_reason(inputs)


def check(args: argparse.Namespace) -> None:
    """Each module, in shapes that reach the different kernels."""
    layouts = [
        Workload("", 5, 10, 40, 6, layers=2, bidirectional=True),
        Workload("", 33, 100, 7, 9, feed="packed"),
        Workload("", 64, 320, 3, 5),
    ]
    cases = [dataclasses.replace(w, module=name) for name in MODULES[:3] for w in layouts]
    cases += [Workload(name, 40, 70, 5, 3) for name in MODULES[3:]]
    cases.append(Workload("LSTM", 9, 50, 4, 5, proj_size=20))
    failed = False
    for device in args.device or ["cpu", *["cuda"] * torch.cuda.is_available()]:
        for name in DTYPES:
            dtype = getattr(torch, name)
            workloads = [dataclasses.replace(w, dtype=dtype, device=device) for w in cases]
            error, worst = max(
                ((measure_error_against_float64(w), w) for w in workloads), key=lambda e: e[0]
            )
            if not all(map(runs_on_kernels, workloads)):
                status = "FAILED: seqext's kernels are not in use there"
            else:
                status = "ok" if error <= tolerance(worst) else f"FAILED on {worst}"
            failed |= status != "ok"
            print(f"{device} {name}: largest relative error {error:.1e}, {status}")
    sys.exit(int(failed))


def bench(args: argparse.Namespace) -> None:
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.suite:
        return suite.run(args.device, getattr(torch, args.dtype))
    sizes = {name: getattr(args, name) for name in ("module", "input", "hidden", "batch", "steps")}
    base = Workload(**sizes, dtype=getattr(torch, args.dtype), device=args.device)
    layout = ("layers", "bidirectional", "feed", "batch_first", "proj_size")
    workload = dataclasses.replace(base, **{name: getattr(args, name) for name in layout})
    if workload.is_cell and workload != base:
        raise ValueError(f"{args.module} takes none of the options for layers")
    modules = {"seqext": workload.build(seqext), "torch": workload.build(nn)}
    print(f"{workload}, {torch.get_num_threads()} threads")
    for mode, prepare in (("inference", workload.inference), ("training", workload.training)):
        calls = {name: prepare(module) for name, module in modules.items()}
        error = relative_error(calls["seqext"](), calls["torch"]())
        times = time_calls(calls, args.device)
        print(
            f"{mode:>9}: seqext {times['seqext'] * 1e3:.3f} ms, "
            f"torch.nn {times['torch'] * 1e3:.3f} ms, "
            f"{times['torch'] / times['seqext']:.2f}x; results differ by {error:.0e}"
        )


def parse_positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be at least 1, got {text}")
    return int(text)


def parse_device(text: str) -> str:
    try:
        torch.ones(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(
            f"can't use {text}: {str(error).splitlines()[0]}"
        ) from None
    return text


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m seqext", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run.add_to(commands)
    commands.add_parser("info", help="show what was built").set_defaults(run=info)

    command = commands.add_parser("check", help="compare with float64 torch.nn on this machine")
    command.set_defaults(run=check)
    command.add_argument("--device", type=parse_device, action="append", help="default: all")

    command = commands.add_parser("bench", help="time one shape beside torch.nn")
    command.set_defaults(run=bench)
    command.add_argument(
        "--suite", action="store_true", help="time real models' shapes beside cuDNN"
    )
    command.add_argument("--module", choices=MODULES, default="LSTM")
    for name, size in {"input": 32, "hidden": 64, "batch": 16, "steps": 100, "layers": 1}.items():
        command.add_argument(
            f"--{name}", type=parse_positive, default=size, help=f"default: {size}"
        )
    command.add_argument("--proj-size", type=int, default=0)
    command.add_argument("--bidirectional", action="store_true")
    command.add_argument("--batch-first", action="store_true")
    command.add_argument("--feed", choices=["dense", "packed", "stepwise"], default="dense")
    command.add_argument("--dtype", choices=DTYPES, default="float32")
    command.add_argument("--device", type=parse_device, default="cpu")
    command.add_argument("--threads", type=parse_positive, help="default: torch's")

    arguments, program = run.split(sys.argv[1:] if arguments is None else arguments)
    args = parser.parse_args(arguments, argparse.Namespace(program=program))
    warnings.filterwarnings("ignore", "LSTM with projections")
    try:
        args.run(args)
    except ValueError as error:
        parser.error(str(error))
