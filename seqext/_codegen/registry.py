"""From a `Layer`'s step, as it stands at this call, to its kernels and their constants."""

import dataclasses
import hashlib
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.cells import CUSTOM_CELLS, NO_SLOT, Cell
from .._ops.encoding import CUSTOM_CELL_SLOTS, encode_cell
from .._runtime.cuda_library import CudaUnavailableError
from . import cuda
from .cache import Verified, format_cell_source, load_for_cpu, warn_once
from .cell import LoweredCell, lower_cell, make_step_error, record_cell
from .declaration import Owner, get_declared_cell
from .emit import emit_cell
from .graph import CellCompileError
from .recorder import Recorder


class CompiledCell:
    """One sequence of operations, in one arithmetic type.

    The step's constants follow the declared vectors of `cell`, as vectors without a name.
    """

    def __init__(self, declared: Cell, lowered: LoweredCell, dtype: torch.dtype) -> None:
        self.lowered, self.dtype, self.source = lowered, dtype, emit_cell(lowered)
        vectors = declared.vectors + ("",) * (lowered.count("p") - len(declared.vectors))
        cell = dataclasses.replace(
            declared, step=lowered.run_step, vectors=vectors, recurrent=lowered.is_recurrent
        )
        digest = hashlib.sha256(f"{self.source}{dtype}".encode()).hexdigest()
        self.cell = _assign_slot(cell, int(digest, 16))
        self.verified = Verified()
        self._is_loaded: dict[str, bool] = {}

    def ensure_loaded(self, target: str) -> bool:
        """Returns whether there are kernels for "cpu" or "cuda". It tries once."""
        if target not in self._is_loaded:
            self._is_loaded[target] = self.load(target)
        return self._is_loaded[target]

    def load(self, target: str) -> bool:
        try:
            if self.cell.slot == NO_SLOT:
                raise CellCompileError(f"this process has compiled {CUSTOM_CELL_SLOTS} cells.")
            header = "cpu/loops/gates.h" if target == "cpu" else "cuda/per_step.h"
            source = format_cell_source(self.source, header, target, self.dtype)
            (load_for_cpu if target == "cpu" else cuda.load)(encode_cell(self.cell), source)
        except (CellCompileError, CudaUnavailableError) as reason:
            warn_once(f"seqext is running your cell as a Python loop on {target}: {reason}")
            return False
        return True

    def get_constants(self, recorder: Recorder, device: torch.device) -> Tensor | None:
        """Returns `(constant_count,)`, with the autograd graphs of the tensors among them."""
        parts = [
            recorder.tensors[index].reshape(1).to(device, self.dtype)
            for index in self.lowered.tensor_indices
        ]
        if recorder.scalars:
            parts.insert(0, torch.tensor(recorder.scalars, dtype=self.dtype, device=device))
        return torch.cat(parts) if len(parts) > 1 else parts[0] if parts else None


class RecordedCell(NamedTuple):
    compiled: CompiledCell
    recorder: Recorder


_compiled: weakref.WeakKeyDictionary[type, dict[Hashable, CompiledCell]]
_compiled = weakref.WeakKeyDictionary()


def record_layer(owner: Owner, declared: Cell, dtype: torch.dtype) -> RecordedCell:
    """Records the step of a cell that isn't built in, and once more if it may not be pure."""
    recorder, states = record_cell(declared, dtype)
    cells = _compiled.setdefault(owner if isinstance(owner, type) else type(owner), {})
    key = recorder.get_key(), states, dtype, declared.gates, declared.states, declared.vectors
    compiled, fingerprint = cells.get(key), recorder.get_fingerprint()
    if compiled is None or fingerprint not in compiled.verified:
        second, second_states = record_cell(declared, dtype, is_verifying=True)
        if difference := recorder.find_difference(second, states == second_states):
            raise make_step_error(declared, difference)
        if compiled is None:
            lowered = lower_cell(declared, second, states, dtype)
            compiled = cells.setdefault(key, CompiledCell(declared, lowered, dtype))
        compiled.verified.add(fingerprint)
    return RecordedCell(compiled, recorder)


def get_static_cell(owner: Owner) -> tuple[Cell, bool]:
    """Returns the float32 cell with its present constants compiled in, for a frozen layer, and
    whether it has kernels for the CPU."""
    declared = get_declared_cell(owner)
    if declared.slot is None:
        return declared, True
    with torch.no_grad():
        recorder, states = record_cell(declared, torch.float32)
    lowered = lower_cell(declared, recorder, states, torch.float32, has_static_constants=True)
    cells = _compiled.setdefault(owner if isinstance(owner, type) else type(owner), {})
    if (source := emit_cell(lowered)) not in cells:
        cells[source] = CompiledCell(declared, lowered, torch.float32)
    is_flushed = recorder.find_subnormal_scalar(torch.float32)
    return cells[source].cell, not is_flushed and cells[source].ensure_loaded("cpu")


def _assign_slot(cell: Cell, digest: int) -> Cell:
    """The slot comes from a hash, since torch.compile's caches hold it and outlive the process."""
    for offset in range(CUSTOM_CELL_SLOTS):
        slot = (digest + offset) % CUSTOM_CELL_SLOTS
        if slot not in CUSTOM_CELLS:
            assigned = dataclasses.replace(cell, slot=slot)
            if CUSTOM_CELLS.setdefault(slot, assigned) is assigned:  # or another thread was first
                return assigned
    return dataclasses.replace(cell, slot=NO_SLOT)
