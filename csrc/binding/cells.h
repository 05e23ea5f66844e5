// Finds the cell that a mode names. Each backend's library has its own table of custom cells.
//
// A custom cell is named by 14 bits, which seqext/_codegen takes from a hash of its step. They
// mean something only in a process that has loaded it, so nothing stored may hold them.
#pragma once

#include <atomic>

#include "binding/flags.h"
#include "layer.h"

namespace seqext::binding {

inline std::atomic<const CustomCellEntry*>& get_custom_cell_slot(int64_t op_flags) {
  static std::atomic<const CustomCellEntry*> table[1 << 14];
  return table[(op_flags & 0x7f) | (op_flags >> 56 & 0x7f) << 7];
}

// False if there is no such cell.
inline bool set_cell(LayerConfig& shape, int64_t op_flags) {
  const int64_t index = op_flags & flags::kCell;
  if (index < BuiltinCells::kCount) return shape.set_cell(int(index)), true;
  const CustomCellEntry* cell =
      op_flags & flags::kCustomCell ? get_custom_cell_slot(op_flags).load() : nullptr;
  if (cell) shape.set_cell(*cell);
  return cell;
}

}  // namespace seqext::binding
