"""Times sLSTM layers of 512 inputs and units with four heads, beside one."""

import torch

import seqext
from seqext._cli.workload import Workload, time_calls

from . import common


def main() -> None:
    args = common.parser(__doc__, workloads=False).parse_args()
    torch.set_num_threads(2)
    report = common.Report("heads")
    report.table("Time of 4 heads over 1", "inference", "training")
    for batch, steps in [(1, 100), (32, 50)]:
        workload = Workload("SLSTM", 512, 512, batch, steps)
        modules = {str(heads): workload.build(seqext, heads=heads) for heads in (1, 4)}
        cells = []
        for make_call in (workload.inference, workload.training):
            times = time_calls({name: make_call(module) for name, module in modules.items()})
            cells.append(f"{times['4'] / times['1']:.2f}")
        report.row(f"batch {batch}, {steps} steps", *cells)
    if args.write:
        report.write()


if __name__ == "__main__":
    main()
