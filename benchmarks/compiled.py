"""What torch.compile adds to a call of seqext's modules, and how long it takes to compile them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._dynamo.utils import calculate_time_spent, reset_frame_count

import seqext
from seqext._cli.workload import Workload, relative_error, time_calls

from .common import Report, machine, milliseconds, parser, workloads

# What torch.compile costs any module: here, one that is a single small product.
FLOOR = {"nn.Linear": (Workload("RNNCell", 8, 8, 1, 1), ["infer", "train"])}


class Product(nn.Linear):
    def forward(self, input: torch.Tensor, state: None = None) -> torch.Tensor:
        return super().forward(input)


def compiled(module: nn.Module) -> Callable[..., Any]:
    torch._dynamo.reset()
    reset_frame_count()  # and with it the compiler's clock
    return torch.compile(module, fullgraph=torch._dynamo.config.allow_rnn, dynamic=False).__call__


def call_times(workload: Workload, library: Any, training: bool, allow_rnn: bool) -> list[float]:
    """Seconds per call of the module, eager and compiled."""
    module = workload.build(library)
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        calls = {
            name: workload.training(module, forward) if training else workload.inference(forward)
            for name, forward in {"eager": module, "compiled": compiled(module)}.items()
        }
        if relative_error(calls["compiled"](), calls["eager"]()) > 1e-5:
            raise SystemExit(f"the compiled module disagrees on {workload}")
        return [seconds / len(workload.inputs()) for seconds in time_calls(calls).values()]


def compile_seconds(steps: int) -> float:
    """Of inference, forward and backward, with no cache, by Dynamo's own clock."""
    workload = Workload("LSTM", 8, 16, 4, steps, layers=2)
    module = workload.build(seqext)
    with (
        torch._dynamo.config.patch(allow_rnn=True),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        workload.training(module, compiled(module))()
        return calculate_time_spent()["total_wall_time"]


def main() -> None:
    args = parser(__doc__, only="sine-lstm|music-cell|image-rows").parse_args()
    torch.set_num_threads(args.threads)
    report = Report("compiled")
    report.say(f"{machine()}. Times are for one call of the module.")
    report.say()
    report.table("workload", "mode", "eager ms", "added µs", "added µs, allow_rnn")
    for name, (workload, modes) in (FLOOR | workloads(args.only)).items():
        library = SimpleNamespace(RNNCell=Product) if name in FLOOR else seqext
        for mode in modes:
            times = [call_times(workload, library, mode == "train", flag) for flag in (False, True)]
            added = [f"{(graph - eager) * 1e6:.0f}" for eager, graph in times]
            report.row(name, mode, milliseconds(times[0][0]), *added)
    report.say()
    report.table("steps", "seconds to compile")
    compile_seconds(5)  # the first one also loads the compiler
    for steps in (10, 1000, 100_000):
        report.row(str(steps), f"{compile_seconds(steps):.2f}")
    if args.write:
        report.write()


if __name__ == "__main__":
    main()
