"""What the examples share: options, batches, the training loop and the table of results."""

import argparse
import io
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from tqdm import tqdm

import seqext

# Set by torchrun.
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

# Windows gives redirected output a code page that can't hold most languages' text.
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(encoding="utf-8")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def temperature(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def output_file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing directory")
    return Path(text)


def options(doc: str, steps: int, out: str = "", compare: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=positive, default=steps, help=f"training steps (default: {steps})")
    add("--seed", type=int, default=0, help="of the weights, the batches and the samples")
    add(
        "--compare",
        action=argparse.BooleanOptionalAction,
        default=compare,
        help="also train on torch.nn, from the same seed",
    )
    if out:
        add("--out", type=output_file, default=out, help=f"file to write (default: {out})")
    return parser


def libraries(args: argparse.Namespace) -> Iterator[tuple[str, ModuleType]]:
    """Where a model takes its recurrent layers from. Nothing else differs, not even the seed."""
    for library in (seqext, nn) if args.compare else (seqext,):
        torch.manual_seed(args.seed)
        yield library.__name__, library


def hold_out(count: int) -> tuple[Tensor, Tensor]:
    """Indices to train on, and a fifth to score on. The split is the same for every seed."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order[count // 5 :], order[: count // 5]


def batches(indices: Tensor, size: int) -> Iterator[Tensor]:
    """Full batches of `indices` without end, shuffled again for each epoch."""
    size = min(size, len(indices))
    while True:
        yield from indices[torch.randperm(len(indices))].unfold(0, size, size)


def train(
    model: nn.Module,
    losses: Iterator[Tensor],
    steps: int,
    title: str,
    rate: float,
    max_norm: float | None = None,
) -> float:
    """Takes one Adam step on each of the first `steps` losses, and returns the seconds taken."""
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    start = time.perf_counter()
    for step in (bar := tqdm(range(steps), title, unit="step", disable=RANK > 0)):
        loss = next(losses)
        optimizer.zero_grad()
        loss.backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        schedule.step()
        if step % 10 == 0:
            bar.set_postfix(loss=loss.item(), refresh=False)
    model.eval()
    return time.perf_counter() - start


def draw(logits: Tensor, temperature: float) -> Tensor:
    """One token from the predicted distribution. A low temperature favours the likeliest."""
    return torch.multinomial(((logits.double() - logits.max()) / temperature).softmax(0), 1)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in (header, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
