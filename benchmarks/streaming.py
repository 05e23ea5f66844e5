"""Times modules that are called once a step, with other ops between the calls as in a real loop."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import seqext
from seqext._cli.workload import Call, Workload, relative_error, time_calls

from . import baselines, common
from .common import geometric_mean

SMALL_CELLS = [Workload(name, 24, 48, 1, 32) for name in ("LSTMCell", "GRUCell", "RNNCell")]


class InterleavedTimer:
    """Runs a sampler's other ops before each call, which evicts the call's code from the caches."""

    def __init__(self) -> None:
        self.embedding, self.head = nn.Embedding(100, 48), nn.Linear(48, 100)
        self.token = torch.zeros(1, dtype=torch.int64)
        self.call_seconds: list[float] = []
        self.other_seconds = 0.0

    def wrap[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        def call(*arguments: object) -> Result:
            other_start = time.perf_counter()
            self.token = self.head(self.embedding(self.token)).argmax(-1)
            start = time.perf_counter()
            result = function(*arguments)
            self.call_seconds.append(time.perf_counter() - start)
            self.other_seconds += start - other_start
            return result

        return call


def with_enable(call: Call) -> Call:
    def run() -> list[Tensor]:
        with seqext.enable():
            return [call() for _ in range(10)][-1]  # `enable` itself evicts much more

    return run


def measure_inference(workload: Workload) -> dict[str, list[float]]:
    """Returns the seconds of every call, for each engine."""
    module, torch_module = workload.build(seqext), workload.build(nn)
    modules = {"seqext": module, "int16": seqext.freeze(module, "int16")}
    modules |= {"enable": torch_module, "torch": torch_module}
    timers = {name: InterleavedTimer() for name in (*modules, "onnxruntime")}
    calls = {name: workload.inference(timers[name].wrap(modules[name])) for name in modules}
    calls["enable"] = with_enable(calls["enable"])
    engine = baselines.onnxruntime_engine(baselines.onnx_model(workload, torch_module))
    calls["onnxruntime"] = torch.no_grad()(
        baselines.engine_call(workload, timers["onnxruntime"].wrap(engine))
    )
    expected = baselines.padded_output(workload, torch_module)
    for name, call in calls.items():
        if (error := relative_error(call()[:1], expected)) > 1e-3:
            sys.exit(f"{name} differs from torch.nn by {error:.1e} on {workload}")
    time_calls(calls)
    return {name: timer.call_seconds for name, timer in timers.items()}


def measure_training_ratio(workload: Workload) -> float:
    """Compares whole loops, forward and backward, without the time of the other ops."""
    seconds: dict[str, list[float]] = {"seqext": [], "torch": []}

    def make_call(name: str, module: nn.Module) -> Call:
        timer = InterleavedTimer()
        train = workload.training(module, timer.wrap(module))

        def call() -> list[Tensor]:
            timer.other_seconds, start = 0.0, time.perf_counter()
            grads = train()
            seconds[name].append(time.perf_counter() - start - timer.other_seconds)
            return grads

        return call

    modules = {"seqext": workload.build(seqext), "torch": workload.build(nn)}
    time_calls({name: make_call(name, module) for name, module in modules.items()})
    return statistics.median(seconds["torch"]) / statistics.median(seconds["seqext"])


def report_table(
    report: common.Report, title: str, rows: dict[str, tuple[Workload, list[str]]]
) -> None:
    report.table(
        title,
        *("median µs", "99th percentile µs", "vs torch.nn", "`enable()` vs torch.nn"),
        *("vs ONNX Runtime", "frozen int16 vs ONNX Runtime", "training vs torch.nn"),
    )
    all_ratios = []
    for name, (workload, modes) in rows.items():
        seconds = measure_inference(workload)
        t = {engine: statistics.median(values) for engine, values in seconds.items()}
        latencies = t["seqext"], statistics.quantiles(seconds["seqext"], n=100)[98]
        ratios = [t["torch"] / t["seqext"], t["torch"] / t["enable"]]
        ratios += [t["onnxruntime"] / t["seqext"], t["onnxruntime"] / t["int16"]]
        training = f"{measure_training_ratio(workload):.2f}×" if "train" in modes else ""
        report.row(
            name, *(f"{x * 1e6:.1f}" for x in latencies), *(f"{x:.2f}×" for x in ratios), training
        )
        all_ratios.append(ratios)
    means = [f"**{geometric_mean(column):.2f}×**" for column in zip(*all_ratios, strict=True)]
    report.row("geometric mean", "", "", *means, "")


def main() -> None:
    args = common.parser(__doc__).parse_args()
    torch.set_num_threads(args.threads)
    report = common.Report("streaming")
    report.say(f"float32, {common.machine()}.\n")
    report_table(report, "24→48, batch 1", {w.module: (w, ["train"]) for w in SMALL_CELLS})
    rows = common.all_workloads(args.only)
    if rows := {name: row for name, row in rows.items() if row[0].feed == "stepwise"}:
        report.say()
        report_table(report, "Workload", rows)
    if args.write:
        report.write()


if __name__ == "__main__":
    main()
