"""Whole recurrences as native programs: `unroll`, `compile_step` and `export_library`."""
