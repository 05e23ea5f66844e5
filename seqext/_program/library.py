"""Writes a compiled step as a C library: its header, its sources, and their build for this system.

Of a user's text the sources hold only the library's name, which is a C identifier.
"""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from .._codegen.cache import run_compiler
from .._codegen.graph import CellCompileError
from .._runtime.native import HEADER_DIRECTORY
from .._runtime.toolchain import AVX2, AVX512, FLAGS, HOST, CompilerNotFoundError
from .emit import C_TYPES, emit_passes
from .kernel import get_chunk_tokens
from .schedule import EPILOGUE, PROLOGUE
from .snapshot import Port, Snapshot

# Without exceptions the objects need no C++ runtime, so a C compiler can link them.
_FLAGS = [*FLAGS, "-fno-exceptions", "-fno-rtti"]
_X86_KERNELS = {"avx2": AVX2, "avx512": AVX512}
# Where no stage gains from a long chunk, its states would only evict weights from the cache.
_CYCLE_ONLY_CHUNK_STEPS = 16
_BYTES_PER_LINE = 32
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def _get_parameters(snapshot: Snapshot) -> list[tuple[str, str, Port]]:
    """Returns the type, the name and the port of each pointer that `run` takes."""
    return [
        (f"{qualifier}{C_TYPES[port.dtype]}*", f"{name}_{i}" if len(ports) > 1 else name, port)
        for qualifier, name, ports in (
            ("const ", "inputs", snapshot.inputs),
            ("", "outputs", snapshot.outputs),
        )
        for i, port in enumerate(ports)
    ]


def _format_run_signature(snapshot: Snapshot, name: str) -> str:
    pointers = "".join(f"{c_type} {label}, " for c_type, label, _ in _get_parameters(snapshot))
    return f"void {name}_run(void* state, {pointers}size_t step_count)"


def _format_header(snapshot: Snapshot, name: str) -> str:
    shapes = "".join(
        f"\n     {label}: (step_count{''.join(f', {size}' for size in port.shape)})"
        for _, label, port in _get_parameters(snapshot)
    )
    return f"""/* A recurrent step, with its weights. Written by seqext. */
#ifndef SEQEXT_LIBRARY_{name}_H
#define SEQEXT_LIBRARY_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* In bytes, scratch included. The caller allocates them, aligned as malloc does. */
size_t {name}_get_state_size(void);

/* Sets the state to the example's. */
void {name}_reset_state(void* state);

/* Runs step_count steps, with no allocation, lock or system call. Separate states may run on
   separate threads. An index out of an embedding's range gives NaN. The arrays are row-major, and
   must not overlap:{shapes} */
{_format_run_signature(snapshot, name)};

#ifdef __cplusplus
}}
#endif

#endif
"""


def _format_array(label: str, tensor: Tensor) -> str:
    """A string compiles many times faster than a list of numbers."""
    data = tensor.flatten().view(torch.uint8).tolist()
    lines = (
        "".join(map(_ESCAPES.__getitem__, data[start : start + _BYTES_PER_LINE]))
        for start in range(0, len(data), _BYTES_PER_LINE)
    )
    return f"alignas(64) const char {label}[] =\n" + "\n".join(f'"{x}"' for x in lines) + ";\n"


def _format_api(snapshot: Snapshot, name: str) -> str:
    """The states come first in the caller's memory, and then the scratch."""
    operands, scheduled = snapshot.get_operands(), snapshot.schedule()
    arrays, addresses, resets, offset = [], ["nullptr"] * len(operands), [], 0
    for index, operand in enumerate(operands):
        if operand.data is not None:
            arrays.append(_format_array(f"kOperand{index}", operand.data))
            addresses[index] = f"const_cast<char*>(kOperand{index})"
    for _, label, port in _get_parameters(snapshot):
        addresses[port.operand] = f"const_cast<{C_TYPES[port.dtype]}*>({label})"
    for index, state in enumerate(snapshot.initial_states):
        arrays.append(_format_array(f"kState{index}", state))
        address = f"static_cast<char*>(state) + {offset}"
        addresses[snapshot.states[index].operand] = address
        addresses[snapshot.next_states[index].operand] = address
        resets.append(f"  std::memcpy({address}, kState{index}, {state.nbytes});")
        offset += math.ceil(state.nbytes / 16) * 16
    entries = [
        f"      {{{address}, {operand.strides[0]}, {operand.strides[1]}}},"
        for address, operand in zip(addresses, operands, strict=True)
    ]
    chunk_steps = max(1, get_chunk_tokens(scheduled, torch.float32) // snapshot.row_count)
    if not (scheduled.phases[PROLOGUE] or scheduled.phases[EPILOGUE]):
        chunk_steps = min(chunk_steps, _CYCLE_ONLY_CHUNK_STEPS)
    newline = "\n"
    return f"""// The library's functions and its weights. Written by seqext.
#include <cstring>

#define SEQEXT_LIBRARY {name}_kernels
#include "program/library.h"
#pragma GCC visibility push(default)
#include "../{name}.h"
#pragma GCC visibility pop

namespace {{

constexpr seqext::program::Library kLibrary = {{{offset}, {snapshot.row_count}, {chunk_steps}}};

{newline.join(arrays)}
}}  // namespace

size_t {name}_get_state_size(void) {{ return kLibrary.get_state_size(); }}

void {name}_reset_state(void* state) {{
{newline.join(resets)}
}}

{_format_run_signature(snapshot, name)} {{
  const seqext::program::Operand operands[] = {{
{newline.join(entries)}
  }};
  kLibrary.run(state, operands, step_count);
}}
"""


def _format_kernels(snapshot: Snapshot, name: str) -> str:
    precisions = snapshot.get_precisions()
    source = emit_passes([snapshot.schedule()], torch.float32, snapshot.row_count == 1, precisions)
    # Each takes seconds to compile, so only those in use are named.
    floats = "multiply<float>" if "c.multiply(" in source else "nullptr"
    integers = "multiply_integers" if precisions else "nullptr"
    return f"""// The step, for the instruction set that SEQEXT_ISA names. Written by seqext.
#define SEQEXT_LIBRARY {name}_kernels
#include "program/library.h"
#include "program/products.h"
{source}
namespace seqext::program {{
const LibraryKernels SEQEXT_LIBRARY::SEQEXT_ISA = {{
    kPasses[0], {{{{{floats}}}, {{}}, {integers}}}}};
}}
"""


def _format_cmake(name: str) -> str:
    wider = "".join(
        f"""
  add_kernels({isa} {" ".join(flags)})"""
        for isa, flags in _X86_KERNELS.items()
    )
    return f"""# Builds {name}_shared and {name}_static, with GCC 11 or Clang 14 or later.
cmake_minimum_required(VERSION 3.16)
project({name}_library LANGUAGES CXX)

set(SEQEXT_EXTRA_FLAGS "" CACHE STRING "Compiler flags that follow the defaults")
set(flags {" ".join(_FLAGS)} ${{SEQEXT_EXTRA_FLAGS}})
add_library({name}_api OBJECT src/api.cpp)
target_include_directories({name}_api PRIVATE src)
target_compile_options({name}_api PRIVATE ${{flags}})
set(objects $<TARGET_OBJECTS:{name}_api>)

macro(add_kernels isa)
  add_library({name}_${{isa}} OBJECT src/kernels.cpp)
  target_include_directories({name}_${{isa}} PRIVATE src)
  target_compile_options({name}_${{isa}} PRIVATE ${{flags}} -DSEQEXT_ISA=${{isa}} ${{ARGN}})
  list(APPEND objects $<TARGET_OBJECTS:{name}_${{isa}}>)
endmacro()

add_kernels(baseline)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" SEQEXT_IS_X86_64)
if(SEQEXT_IS_X86_64){wider}
endif()

add_library({name}_shared SHARED ${{objects}})
add_library({name}_static STATIC ${{objects}})
foreach(target {name}_shared {name}_static)
  set_target_properties(${{target}} PROPERTIES OUTPUT_NAME "{name}")
  target_include_directories(${{target}} INTERFACE ${{CMAKE_CURRENT_SOURCE_DIR}})
endforeach()
"""


def _copy_headers(source: str, directory: Path) -> None:
    """Copies those of seqext that `source` includes, directly or not."""
    for header in re.findall(r'^#include "(\w[\w/]*\.h)"', source, re.MULTILINE):
        if not (target := directory / header).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(HEADER_DIRECTORY / header, target)
            _copy_headers(target.read_text(encoding="utf-8"), directory)


def _build(directory: Path, name: str) -> None:
    compiler = HOST.find_compiler()
    instruction_sets: dict[str, Sequence[str]] = {"baseline": []}
    instruction_sets |= _X86_KERNELS if HOST.machine == "x86_64" else {}
    objects = {"api.o": ["src/api.cpp"]} | {
        f"{isa}.o": [*flags, f"-DSEQEXT_ISA={isa}", "src/kernels.cpp"]
        for isa, flags in instruction_sets.items()
    }
    commands = [
        [*compiler, *_FLAGS, "-Isrc", "-c", *x, "-o", output] for output, x in objects.items()
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda command: run_compiler(command, str(directory)), commands))
    shared = f"lib{name}{HOST.suffix}"
    link_flags = {
        "linux": ["-Wl,--as-needed", f"-Wl,-soname,{shared}"],
        "macos": [f"-Wl,-install_name,@rpath/{shared}"],
    }.get(HOST.system, [])
    run_compiler([*compiler, "-shared", *link_flags, *objects, "-o", shared], str(directory))
    archiver = (
        [compiler[0], "ar"] if Path(compiler[0]).stem == "zig" else [os.environ.get("AR", "ar")]
    )
    run_compiler([*archiver, "rcs", f"lib{name}.a", *objects], str(directory))
    for output in objects:
        (directory / output).unlink()


def write_sources(snapshot: Snapshot, directory: Path, name: str) -> None:
    kernels = _format_kernels(snapshot, name)
    _copy_headers(kernels, directory / "src")
    files = {
        f"{name}.h": _format_header(snapshot, name),
        "CMakeLists.txt": _format_cmake(name),
        "src/api.cpp": _format_api(snapshot, name),
        "src/kernels.cpp": kernels,
    }
    for path, text in files.items():
        (directory / path).write_text(text, encoding="utf-8")


def write_library(snapshot: Snapshot, output_directory: str | os.PathLike[str], name: str) -> None:
    """It builds in a temporary directory, so a failure leaves `output_directory` as it was."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"seqext: name should be a C identifier, got {name!r}")
    if snapshot.noise:
        raise ValueError(
            "seqext: a C library can't draw from torch's generator. Call eval() if the step has "
            "dropout, or pass it the random numbers as an input."
        )
    with tempfile.TemporaryDirectory() as work:
        write_sources(snapshot, Path(work), name)
        try:
            _build(Path(work), name)
        except (CompilerNotFoundError, CellCompileError) as error:
            raise RuntimeError(f"seqext: can't build the library: {error}") from None
        Path(output_directory).mkdir(parents=True, exist_ok=True)
        for source in Path(work).rglob("*.*"):
            target = Path(output_directory, source.relative_to(work))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a running program may have mapped it
            shutil.copy(source, target)
