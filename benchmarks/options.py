"""Times training with the options that torch.nn lacks, beside plain layers and a PyTorch loop."""

import dataclasses
import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import seqext
from seqext._cli.workload import Call, Workload, relative_error, time_calls, tolerance
from seqext._dispatch.layouts import run_layers

from . import common
from .common import milliseconds

ALL_ON = {"layer_norm": True, "zoneout": 0.1, "recurrent_dropout": 0.2}
EXTRA_TIMES = [("lengths", "plain"), ("lengths", "packed"), ("reset", "plain")]


def as_loop(module: Any, x: torch.Tensor, hx: Any, reset: torch.Tensor) -> Any:
    """The same math and masks as a loop of PyTorch operations."""
    weights = list(module.parameters())
    return run_layers(
        module._get_config(),
        weights,
        x,
        hx,
        batch_first=module.batch_first,
        training=module.training,
        dropout=module.dropout,
        options=ALL_ON,
        lengths=None,
        reset=reset,
        return_all_states=False,
        has_kernels=False,
    )


def make_benchmarks(workload: Workload) -> dict[str, Call]:
    plain, all_on = workload.build(seqext), workload.build(seqext, **ALL_ON)
    reset = torch.rand(workload.steps, workload.batch) < 0.05
    # Rows of 1/3 to all of a longer padded length, with as many tokens in all as the dense batch.
    half = torch.randint(workload.steps // 2 + 1, (workload.batch // 2,))
    lengths = workload.steps + torch.cat([half, -half, half.new_zeros(workload.batch % 2)])
    padded = dataclasses.replace(workload, steps=int(lengths.max()))
    packed = pack_padded_sequence(padded.padded_input(), lengths, enforce_sorted=False)
    calls = {
        "plain": workload.training(plain),
        "lengths": padded.training(plain, functools.partial(plain, lengths=lengths)),
        "packed": padded.training(plain, inputs=[packed]),
        "reset": workload.training(plain, functools.partial(plain, reset=reset)),
        "all": workload.training(all_on, functools.partial(all_on, reset=reset)),
        "loop": workload.training(all_on, functools.partial(as_loop, all_on, reset=reset)),
        "torch": workload.training(workload.build(nn)),
    }
    results = []
    for name in ("all", "loop"):
        torch.manual_seed(0)
        results.append(calls[name]())
    # Layer norm over a state that was just reset amplifies rounding by 1 / sqrt(eps).
    if (error := relative_error(*results)) > 300 * tolerance(workload):
        sys.exit(f"the kernels differ from the loop by {error:.1e} on {workload}")
    return calls


def main() -> None:
    args = common.parser(
        __doc__, only="band-gru|forecast|hydrology|image-rows|speaker"
    ).parse_args()
    torch.set_num_threads(args.threads)
    report = common.Report("options")
    report.table(
        "Training",
        "hidden",
        "plain ms",
        "`lengths`",
        "over packed",
        "`reset`",
        "all on ms",
        "vs plain torch.nn",
        "vs a loop",
    )
    for name, (workload, modes) in common.workloads(args.only).items():
        if "train" not in modes or workload.feed == "stepwise":
            continue
        t = time_calls(make_benchmarks(dataclasses.replace(workload, feed="dense")), rounds=5)
        report.row(
            name,
            str(workload.hidden),
            milliseconds(t["plain"]),
            *(f"{t[option] / t[base] - 1:+.0%}" for option, base in EXTRA_TIMES),
            milliseconds(t["all"]),
            *(f"{t[baseline] / t['all']:.2f}×" for baseline in ("torch", "loop")),
        )
    if args.write:
        report.write()


if __name__ == "__main__":
    main()
