"""Times seqext.freeze beside ONNX Runtime in float32 and the int8 of two engines, with errors."""

import copy
import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import seqext
from seqext._cli.workload import Call, Workload, relative_error, time_calls

from . import baselines, common
from .common import geometric_mean

INT8_BASELINES = ["ORT int8", "torch int8"]
PRECISIONS = ["int16", "int8"]


def torch_int8(module: nn.Module) -> nn.Module | None:
    """None for the modules that quantize_dynamic leaves as they are."""
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(module), dtype=torch.qint8)[0]
    return None if type(quantized) is type(module) else quantized


def make_benchmarks(workload: Workload) -> tuple[dict[str, Call], dict[str, float]]:
    """The calls, and the error of each one's output against float64."""
    torch_module = workload.build(nn).eval()
    modules = {name: seqext.freeze(torch_module, name) for name in PRECISIONS}
    if (quantized := torch_int8(torch_module)) is not None:
        modules["torch int8"] = quantized
    calls = {name: workload.inference(module) for name, module in modules.items()}
    outputs = {name: baselines.padded_output(workload, module) for name, module in modules.items()}

    engines: dict[str, Callable[[bytes], baselines.Engine]] = {
        "ORT float32": baselines.onnxruntime_engine
    }
    if workload.module.startswith("LSTM"):  # the only recurrent node that it quantizes
        engines["ORT int8"] = baselines.onnxruntime_int8_engine
    for name, engine in engines.items():
        calls[name] = baselines.engine_call(
            workload, engine(baselines.onnx_model(workload, torch_module))
        )
        outputs[name] = calls[name]()

    exact = copy.deepcopy(torch_module).double()

    def in_float64(x: Tensor, state: object = None) -> object:
        return exact(x.double(), state)

    expected = baselines.padded_output(workload, in_float64)
    return calls, {name: relative_error(output, expected) for name, output in outputs.items()}


def main() -> None:
    args = common.parser(__doc__).parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")  # both quantizers announce their successors
    logging.disable(logging.WARNING)
    report = common.Report("frozen")
    ratios: dict[str, list[float]] = {
        "int16 vs ORT float32": [],
        "int8 vs ORT float32": [],
        **{f"int8 vs {baseline}": [] for baseline in INT8_BASELINES},
        "int8 vs the faster": [],
    }
    report.table("Frozen", *ratios, "int16 error", "int8 error")
    for name, (workload, _) in common.workloads(args.only).items():
        calls, errors = make_benchmarks(workload)
        times = time_calls(calls, rounds=5)
        int8_times = [times.get(baseline) for baseline in INT8_BASELINES]
        fastest = min(filter(None, int8_times), default=None)
        row = [times["ORT float32"] / times["int16"]]
        row += [x and x / times["int8"] for x in (times["ORT float32"], *int8_times, fastest)]
        for column, ratio in zip(ratios.values(), row, strict=True):
            column += [ratio] if ratio else []
        cells = [f"{ratio:.2f}×" if ratio else "" for ratio in row]
        report.row(name, *cells, f"{errors['int16']:.0e}", f"{errors['int8']:.0e}")
    means = [f"**{geometric_mean(column):.2f}×**" for column in ratios.values()]
    report.row("geometric mean", *means, "", "")
    if args.write:
        report.write("freeze.md")


if __name__ == "__main__":
    main()
