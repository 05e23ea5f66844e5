"""Times fresh random shapes beside torch.nn, to find those that the plan serves worst."""

import math
import random
import warnings

import torch

from seqext._cli.workload import Workload, time_calls

from . import common
from .run import make_benchmarks

MOST_FLOPS, MOST_BYTES = 20e9, 1e9
SLOWER = 0.95


def draw(generator: random.Random) -> tuple[Workload, str, int]:
    """A workload within the caps, its mode, and a thread count."""

    def size(low: int, high: int) -> int:
        value = math.exp(generator.uniform(math.log(low), math.log(high)))
        return 2 ** round(math.log2(value)) if generator.random() < 0.5 else round(value)

    while True:
        module = generator.choice(
            ["LSTM"] * 4 + ["GRU"] * 2 + ["RNN", "LSTMCell", "GRUCell", "RNNCell"]
        )
        hidden, layout = size(4, 2048), {}
        if not module.endswith("Cell"):
            layout = {
                "layers": generator.choice([1, 1, 2, 3]),
                "bidirectional": generator.random() < 0.3,
                "batch_first": generator.random() < 0.3,
                "feed": "packed" if generator.random() < 0.2 else "dense",
                "proj_size": size(1, hidden // 2)
                if module == "LSTM" and generator.random() < 0.15
                else 0,
            }
            if not layout["bidirectional"] and generator.random() < 0.25:
                layout["feed"] = "stepwise"
        dtype = generator.choice(
            [torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16]
        )
        steps = size(1, 4096 if layout and layout["feed"] != "stepwise" else 64)
        features = size(2048, 65536) if generator.random() < 0.1 else size(1, 2048)
        layout["transposed"] = generator.random() < 0.1
        workload = Workload(module, features, hidden, size(1, 1024), steps, dtype=dtype, **layout)
        mode = generator.choice(["infer", "train"])
        # torch.nn keeps up to 16 values per unit and token, and has two copies of the weights.
        units = hidden * workload.layers * (1 + workload.bidirectional)
        values = workload.batch * steps * (workload.input + 16 * units)
        values += 16 * hidden * (workload.input + 2 * units)
        if (
            workload.flops(mode == "train") <= MOST_FLOPS
            and values * max(dtype.itemsize, 4) <= MOST_BYTES
        ):
            return workload, mode, generator.choice([1, 2])


def speed_up(workload: Workload, mode: str, rounds: int) -> float:
    times = time_calls(
        make_benchmarks(workload, mode, with_baselines=False), rounds=rounds, seconds=0.01
    )
    return times["torch"] / times["seqext"]


def main() -> None:
    parser = common.parser(__doc__, workloads=False)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "LSTM with projections")
    generator, results = random.Random(args.seed), []
    for _ in range(args.count):
        workload, mode, threads = draw(generator)
        torch.set_num_threads(threads)
        ratio = speed_up(workload, mode, rounds=1)
        if ratio < 1.2:
            ratio = speed_up(workload, mode, rounds=7)
        results.append((ratio, f"{workload}, {mode}, {threads} thread{'s' * (threads > 1)}"))
        print(f"{ratio:6.2f}× {results[-1][1]}", flush=True)

    results.sort()
    ratios, report = [ratio for ratio, _ in results], common.Report("sweep")
    report.say(
        f"Seed {args.seed}, {args.count} shapes: "
        f"geometric mean {common.geometric_mean(ratios):.2f}×, "
        f"median {ratios[len(ratios) // 2]:.2f}×, and {sum(ratio < SLOWER for ratio in ratios)} "
        f"under {SLOWER}×."
    )
    report.say()
    report.table("The five worst", "vs torch.nn")
    for ratio, description in results[:5]:
        report.row(description, f"{ratio:.2f}×")
    if args.write:
        report.write()


if __name__ == "__main__":
    main()
