"""Times the workloads through the public modules, beside torch.nn and any installed baselines."""

import copy
import dataclasses
import sys
from collections import defaultdict

import torch
from torch import nn

import seqext
from seqext._cli.workload import Call, Workload, relative_error, time_calls, tolerance

from . import baselines, common
from .common import geometric_mean, milliseconds
from .peak import peak_rate

Ratios = dict[str, float]
BASELINE_ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
ROUNDS = 5


def make_benchmarks(workload: Workload, mode: str, with_baselines: bool) -> dict[str, Call]:
    """The calls to time, once their results have been seen to agree."""
    modules = {"seqext": workload.build(seqext), "torch": workload.build(nn)}
    prepare = workload.training if mode == "train" else workload.inference
    calls = {name: prepare(module.train(mode == "train")) for name, module in modules.items()}
    actual, baseline = calls["seqext"](), calls["torch"]()
    errors = {"seqext": relative_error(actual, baseline)}
    if workload.dtype.itemsize == 2:  # torch.nn's results drift, and any may underflow
        wide = dataclasses.replace(workload, dtype=torch.float32)
        module = copy.deepcopy(modules["torch"]).float()
        expected_values = (wide.training if mode == "train" else wide.inference)(module)()
        errors["seqext"] = max(
            relative_error([x], [exact_value]) - relative_error([y], [exact_value])
            for x, y, exact_value in zip(actual, baseline, expected_values, strict=True)
        )
    if with_baselines:
        expected = baselines.padded_output(workload, modules["torch"])
        for name, call in baselines.make_baseline_calls(workload, modules["torch"]).items():
            calls[name], errors[name] = call, relative_error(call(), expected)
    for name, error in errors.items():
        if error > tolerance(workload):
            sys.exit(f"{name} differs from torch.nn by {error:.1e} on {workload}")
    return calls


def peak_memory(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def with_switch(workload: Workload, calls: dict[str, Call]) -> dict[str, float]:
    """seqext's and torch.nn's times when torch allows them TF32's precision."""
    expected = calls["seqext"]()
    with common.allowing_tf32():
        if (error := relative_error(calls["seqext"](), expected)) > 1e-3:
            sys.exit(f"the switch changes the results by {error:.1e} on {workload}")
        return time_calls({name: calls[name] for name in ("seqext", "torch")}, rounds=ROUNDS)


def run_mode(
    report: common.Report,
    mode: str,
    workloads: dict[str, Workload],
    rate: float,
    with_baselines: bool,
) -> dict[str, Ratios]:
    """Returns the speed-ups for the chart."""
    on_gpu = any(workload.device != "cpu" for workload in workloads.values())
    switched = not on_gpu and all(w.dtype == torch.float32 for w in workloads.values())
    title = "Training" if mode == "train" else "Inference"
    labels = {"torch": "torch.nn"} | (BASELINE_ENGINES if with_baselines else {})
    headings = [title, "seqext ms", *(f"vs {baseline}" for baseline in labels.values())]
    headings += ["of torch.mm", "peak memory vs torch.nn"] if on_gpu else ["of float32's peak"]
    headings += ["tf32 ms", "tf32 vs torch.nn"] * switched
    report.say()
    report.table(*headings)
    ratios: dict[str, Ratios] = defaultdict(dict)
    for name, workload in workloads.items():
        calls = make_benchmarks(workload, mode, with_baselines)
        times = time_calls(calls, workload.device, ROUNDS)
        actual = times.pop("seqext")
        cells = {"seqext ms": milliseconds(actual)}
        share = f"{workload.flops(mode == 'train') / actual / rate:.0%}"
        cells["of torch.mm" if on_gpu else "of float32's peak"] = share
        for baseline, seconds in times.items():
            ratios[f"vs {labels[baseline]}"][name] = seconds / actual
        if with_baselines:
            ratios["vs the fastest other engine"][name] = min(times.values()) / actual
        if on_gpu:
            memory = peak_memory(calls["seqext"]) / peak_memory(calls["torch"])
            ratios["peak memory vs torch.nn"][name] = memory
        if switched:
            times = with_switch(workload, calls)
            cells["tf32 ms"] = milliseconds(times["seqext"])
            ratios["tf32 vs torch.nn"][name] = times["torch"] / times["seqext"]
        cells |= {
            key: f"{results[name]:.2f}×" for key, results in ratios.items() if name in results
        }
        report.row(name, *(cells.get(heading, "") for heading in headings[1:]))
    means = {key: f"**{geometric_mean(results.values()):.2f}×**" for key, results in ratios.items()}
    report.row("geometric mean", *(means.get(heading, "") for heading in headings[1:]))
    charted = ("vs torch.nn", "vs the fastest other engine")
    return {f"{title} {key}": ratios[key] for key in charted if key in ratios}


def draw_chart(series: dict[str, Ratios], caption: str) -> None:
    from matplotlib.figure import Figure

    names = list(next(iter(series.values())))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(series)
    for i, (label, ratios) in enumerate(series.items()):
        places = [names.index(name) + (i + 0.5) * width - 0.4 for name in ratios]
        label += f" (mean {geometric_mean(ratios.values()):.1f}×)"
        axes.bar(places, [ratio - 1 for ratio in ratios.values()], width, bottom=1, label=label)
    ticks = [1, 2, 4, 8, 16, 32]
    axes.set_yscale("log")
    axes.set_yticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
    axes.set_title(f"seqext's speed-up: {caption}")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(ncols=len(series), loc="outside lower center", fontsize="small")
    figure.savefig(common.DOCS / "speed.png", dpi=100)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument(
        "--modes", nargs="+", default=["infer", "train"], choices=["infer", "train"]
    )
    parser.add_argument("--no-baselines", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dtype, chosen = getattr(torch, args.dtype), common.workloads(args.only)
    if args.device != "cpu" and not args.only:
        for hidden, batch in [(h, b) for h in (256, 512, 1024) for b in (16, 64)]:
            chosen[f"lstm-{hidden}x{batch}"] = (
                Workload("LSTM", hidden, hidden, batch, 256),
                args.modes,
            )

    report, series = common.Report("workloads"), {}
    caption, on_cpu = f"{args.dtype}, {common.machine(args.device)}", args.device == "cpu"
    rate = peak_rate() if on_cpu else common.mm_rate(args.device, dtype)
    roof = "A loop of float32 multiply-adds" if on_cpu else "`torch.mm`"
    report.say(f"{caption}. {roof} reaches {rate / 1e9:.0f} GFLOP/s.")
    for mode in args.modes:
        workloads = {
            name: dataclasses.replace(workload, dtype=dtype, device=args.device)
            for name, (workload, modes) in chosen.items()
            if mode in modes
        }
        with_baselines = (mode, args.device, dtype, args.no_baselines) == (
            "infer",
            "cpu",
            torch.float32,
            False,
        )
        series |= run_mode(report, mode, workloads, rate, with_baselines)
    if args.write:
        report.write()
        draw_chart(series, caption)


if __name__ == "__main__":
    main()
