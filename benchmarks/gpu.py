"""Times both tables of workloads on a GPU beside cuDNN, in each dtype that is named."""

import argparse
import warnings
from pathlib import Path

import torch

from seqext._cli import suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="+", choices=["float32", "float16", "bfloat16"])
    warnings.filterwarnings("ignore", "LSTM with projections")
    for name in parser.parse_args().dtypes:
        suite.run(
            "cuda", getattr(torch, name), (suite.ROWS, Path(__file__).with_name("workloads.csv"))
        )


if __name__ == "__main__":
    main()
