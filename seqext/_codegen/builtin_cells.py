"""Writes csrc/cells/generated.h. Run: python -m seqext._codegen.builtin_cells"""

from pathlib import Path

import torch

from .._core.cells import CELLS
from .cell import lower_cell, record_cell
from .emit import emit_cell

TORCH = "2.16"  # whose derivative of clamp is in the header

_START = """\
// Written by `python -m seqext._codegen.builtin_cells` from the steps in seqext/_core/cells.py.
// clang-format off
#pragma once

#include "inline.h"

namespace seqext {
"""


def emit_header() -> str:
    structs = []
    for cell in CELLS.values():
        if cell.torch_op is None:
            recording = record_cell(cell, torch.float64)
            lowered = lower_cell(cell, *recording, torch.float64, has_static_constants=True)
            structs.append(emit_cell(lowered, cell.name))
    return "\n".join([_START, *structs, "}  // namespace seqext\n"])


if __name__ == "__main__":
    (Path(__file__).parents[2] / "csrc/cells/generated.h").write_text(emit_header())
