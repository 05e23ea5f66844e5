"""What the benchmarks share: the workloads, the command line, and tables."""

import argparse
import contextlib
import platform
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import seqext
from seqext._cli.suite import read_rows
from seqext._cli.workload import Workload, time_calls

DOCS = Path(__file__).resolve().parent.parent / "docs"


def parser(
    description: str | None, workloads: bool = True, writes: bool = True, only: str = ""
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if workloads:
        parser.add_argument("--threads", type=int, default=2)
        parser.add_argument(
            "--only", default=only, help="a regular expression for workloads' names"
        )
    if writes:
        parser.add_argument("--write", action="store_true", help="update the docs")
    return parser


def workloads(only: str = "", table: str = "workloads") -> dict[str, tuple[Workload, list[str]]]:
    """Each workload, and which of "infer" and "train" it is used for."""
    rows = read_rows(Path(__file__).with_name(f"{table}.csv"), torch.float32, "cpu")
    return {name: (workload, modes) for name, workload, modes in rows if re.search(only, name)}


def all_workloads(only: str = "") -> dict[str, tuple[Workload, list[str]]]:
    return workloads(only) | workloads(only, "streaming_workloads")


def mm_rate(device: str, dtype: torch.dtype) -> float:
    """torch.mm's FLOP/s on large square matrices."""
    a, b, c = torch.randn(3, 8192, 8192, device=device, dtype=dtype)
    return 2 * 8192**3 / time_calls({"mm": lambda: [torch.mm(a, b, out=c)]}, device, 5)["mm"]


@contextlib.contextmanager
def allowing_tf32() -> Iterator[None]:
    switch: Any = torch.backends.mkldnn.rnn  # type: ignore[attr-defined]
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        yield
    finally:
        switch.fp32_precision = before


def machine(device: str = "cpu") -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    isa, threads = seqext.build_info()["cpu_isa"], torch.get_num_threads()
    return f"{platform.machine()} ({isa}), {threads} threads, torch {torch.__version__}"


def geometric_mean(values: Iterable[float]) -> float:
    values = list(values)
    return statistics.geometric_mean(values) if values else float("nan")


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f}"


class Report:
    """Markdown that is printed as it grows, and can replace its section of the docs."""

    def __init__(self, section: str) -> None:
        self.section = section
        self.lines: list[str] = []

    def say(self, line: str = "") -> None:
        self.lines.append(line)
        print(line, flush=True)

    def table(self, *headings: str) -> None:
        self.widths = [max(len(heading), 14 if i == 0 else 7) for i, heading in enumerate(headings)]
        self.row(*headings)
        self.row("---", *["--:"] * (len(headings) - 1))

    def row(self, *cells: str) -> None:
        padded = [cell.rjust(width) for cell, width in zip(cells, self.widths, strict=True)]
        padded[0] = cells[0].ljust(self.widths[0])
        self.say("| " + " | ".join(padded) + " |")

    def write(self, name: str = "performance.md") -> None:
        page = DOCS / name
        start, end = f"<!-- {self.section} -->\n", f"<!-- end of {self.section} -->"
        before, rest = page.read_text(encoding="utf-8").split(start)
        text = before + start + "\n".join(self.lines) + "\n" + rest[rest.index(end) :]
        page.write_text(text, encoding="utf-8")
