"""The table of `python -m seqext run --report`.

Each process keeps its totals in a file, and updates it at every call: workers are often killed, and
get no chance to write at their end.
"""

import contextlib
import json
import os
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._modules.discovery import find_unknown_recurrent, iterate_modules
from .._patch.profiling import CallDescription
from .._runtime.torch_private import inline_or_eager

_RECORD_BYTES = 512  # a line of JSON, padded so that it can be rewritten in place
_MAX_ROWS = 20
_MAX_PATH_LENGTH = 200


class Totals(NamedTuple):
    calls: int
    seconds: float
    batch: tuple[int, int]  # the minimum and the maximum
    steps: tuple[int, int]

    def merge(self, other: "Totals") -> "Totals":
        spans: Any = [(min(*a, *b), max(*a, *b)) for a, b in zip(self[2:], other[2:], strict=True)]
        return Totals(self.calls + other.calls, self.seconds + other.seconds, *spans)


class FileProfiler:
    """A `Profiler` for `enable`. It also notes the recurrent modules that `enable` can't reach."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._seen_modules = WeakIdKeyDictionary()
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)
        register_module_forward_pre_hook(self._inspect_module)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._file: int | None = None
        self._rows: dict[tuple[str, str], tuple[int, Totals]] = {}
        self._notes: set[str] = set()

    def record_call(self, call: CallDescription, path: str, seconds: float) -> None:
        key = call.layer, path.partition("\n")[0][:_MAX_PATH_LENGTH]
        totals = Totals(1, seconds, (call.batch_size,) * 2, (call.seq_len,) * 2)
        with self._lock, contextlib.suppress(OSError):  # a worker may outlive the directory
            index, earlier = self._rows.get(key, (len(self._rows), None))
            totals = earlier.merge(totals) if earlier else totals
            self._rows[key] = index, totals
            if self._file is None:
                self._file = tempfile.mkstemp(".calls", dir=self._directory)[0]
            os.lseek(self._file, index * _RECORD_BYTES, os.SEEK_SET)
            os.write(self._file, f"{json.dumps([key, totals]):{_RECORD_BYTES - 1}}\n".encode())

    def record_note(self, note: str) -> None:
        if note in self._notes:
            return
        self._notes.add(note)
        with contextlib.suppress(OSError):
            descriptor = tempfile.mkstemp(".note", dir=self._directory)[0]
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(note)

    @inline_or_eager
    def _inspect_module(self, model: nn.Module, args: tuple[object, ...]) -> None:
        """Inspects a model once, at the first call of its outermost module."""
        if is_dynamo_compiling() or model in self._seen_modules:
            return
        if any(map(_is_symbolic, args)):
            return  # a layer is being built, perhaps before the model that will hold it
        self._seen_modules.update((module, None) for _, module in iterate_modules(model))
        for name, module in find_unknown_recurrent(model).items():
            if not module.has_adapter:
                path = ".".join(filter(None, [type(model).__name__, name]))
                self.record_note(f"{path}: {module.reason}")


def _is_symbolic(value: object) -> bool:
    return type(value).__name__ == "KerasTensor" or (isinstance(value, Tensor) and value.is_meta)


def format_report(directory: str) -> str:
    notes = {path.read_text("utf-8", "replace") for path in Path(directory).glob("*.note")} - {""}
    heading = ["seqext: these run their own code"] * bool(notes)
    return "\n".join([_format_table(directory), *heading, *sorted(notes)])


def _format_table(directory: str) -> str:
    rows: dict[tuple[str, ...], Totals] = {}
    for path in Path(directory).glob("*.calls"):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a worker that lives on may be writing it
                key, values = json.loads(line)
                key, totals = tuple(key), Totals(*values)
                rows[key] = rows[key].merge(totals) if key in rows else totals
    if not rows:
        return "seqext: none of torch.nn's recurrent layers or cells ran."

    def span(minimum: int, maximum: int) -> str:
        return str(minimum) if minimum == maximum else f"{minimum}-{maximum}"

    lines = [("layer", "batch", "steps", "calls", "forward ms", "path")]
    for (layer, backend), row in sorted(rows.items(), key=lambda r: -r[1].seconds)[:_MAX_ROWS]:
        numbers = span(*row.batch), span(*row.steps), str(row.calls), f"{row.seconds * 1e3:.1f}"
        lines.append((layer, *numbers, backend))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["seqext: recurrent calls, in all processes"]
    for first, *middle, last in lines:
        text.append("  ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]))
    if len(rows) > _MAX_ROWS:
        text.append(f"and {len(rows) - _MAX_ROWS} more that took less time")
    return "\n".join(text)
