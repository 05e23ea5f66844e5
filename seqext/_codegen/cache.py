"""Compiles generated source into a library of its own, and keeps that on disk by content.

An entry is named by a hash of all that it is made from, then a hash of its own bytes. It appears
by a rename, so processes need no lock. One that is damaged, or doesn't load, is built again.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import torch

from .._runtime.native import HEADER_DIRECTORY, native
from .._runtime.toolchain import AVX2, AVX512, FLAGS, HOST, CompilerNotFoundError
from .graph import CellCompileError

SOURCE, LIBRARY = "cell.cpp", f"cell{HOST.suffix}"  # in the directory where the commands run

MAX_CACHE_BYTES = 256 << 20
_MAX_FINGERPRINTS = 256

Commands = list[list[str]]

_warnings: set[str] = set()


class Verified(set[Hashable]):
    """The latest fingerprints with which a second recording found a step to be pure."""

    def add(self, fingerprint: Hashable) -> None:
        if len(self) >= _MAX_FINGERPRINTS:
            self.clear()
        super().add(fingerprint)


def warn_once(message: str) -> None:
    if message not in _warnings:
        _warnings.add(message)
        warnings.warn(message, stacklevel=1)


def describe_subnormal(scalar: float) -> str:
    return f"uses the subnormal number {scalar}, which the kernels would flush to zero."


def format_cell_source(cell: str, header: str, namespace: str, dtype: torch.dtype) -> str:
    """`header` defines `kCustomCell` in that namespace."""
    scalar_type = "double" if dtype == torch.float64 else "float"
    return f"""#include "cpu/platform.h"
#include "{header}"

namespace seqext {{
{cell}
}}

SEQEXT_EXPORT const seqext::CustomCellEntry* seqext_get_entry() {{
  return &seqext::{namespace}::kCustomCell<seqext::CustomCell, {scalar_type}>;
}}
"""


def load_for_cpu(cell_flags: int, source: str) -> None:
    native.register_cell(cell_flags, load_cpu_source(source))


def load_cpu_source(source: str) -> int:
    """Compiles it for the instruction set in use."""
    isa = native.get_instruction_set()
    flags = [*FLAGS, *(AVX512 if isa.startswith("avx512") else AVX2 if isa == "avx2" else ())]
    commands = functools.partial(
        HOST.get_small_library_commands, [*flags, f"-I{HEADER_DIRECTORY}"], SOURCE, LIBRARY
    )
    return load(source, flags, commands)


def load(source: str, target: object, commands: Callable[[], Commands]) -> int:
    """Returns what the source's `seqext_get_entry` does. The commands make LIBRARY of SOURCE, for
    `target`."""
    name = _hash(repr((source, target, native.SOURCE_DIGEST, HOST)).encode())
    try:
        with _open_cache_directory() as directory:
            address = _load_cached(directory, name)
            return address or _load_entry(_compile(directory, name, commands(), source))
    except CompilerNotFoundError as error:
        raise CellCompileError(str(error)) from None
    except OSError as error:
        raise CellCompileError(f"{error}. Set SEQEXT_CACHE_DIR or CXX to one that works.") from None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _load_entry(library: Path) -> int:
    get_entry = ctypes.CDLL(str(library)).seqext_get_entry
    get_entry.restype = ctypes.c_void_p
    return get_entry()


@contextlib.contextmanager
def _open_cache_directory() -> Iterator[Path]:
    """Yields the cache, if nobody else can have put code in it. Otherwise a temporary directory."""
    try:
        root = os.environ.get("SEQEXT_CACHE_DIR")
        home = None if root else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        directory = Path(root or Path(home or "", "seqext")).absolute() / "cells"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
            raise OSError(f"{directory} should be yours alone, with mode 700")
    except (OSError, RuntimeError) as error:  # the second if there is no home
        install_hint = "Remove that directory, or set SEQEXT_CACHE_DIR."
        warnings.warn(f"seqext can't cache compiled cells: {error}. {install_hint}", stacklevel=1)
    else:
        yield directory
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        yield Path(temporary)


def _load_cached(directory: Path, name: str) -> int | None:
    for entry in directory.glob(f"{name}-*{HOST.suffix}"):
        with contextlib.suppress(OSError, AttributeError):
            if entry.stem == f"{name}-{_hash(entry.read_bytes())}":
                address = _load_entry(entry)
                with contextlib.suppress(OSError):
                    entry.touch()  # for `_evict`
                return address
        with contextlib.suppress(OSError):
            entry.unlink()
    return None


def _evict(directory: Path) -> None:
    """Removes the least recently loaded entries beyond MAX_CACHE_BYTES."""
    entries = []
    for entry in directory.glob(f"*-*{HOST.suffix}"):
        with contextlib.suppress(OSError):  # another process may be removing it
            status = entry.stat()
            entries.append((status.st_mtime_ns, status.st_size, entry))
    total_bytes = 0
    for _, size, entry in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            with contextlib.suppress(OSError):
                entry.unlink()


def run_compiler(command: list[str], directory: str) -> None:
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        nvcc = Path(command[0]).name == "nvcc"
        install_hint = "Set CUDA_HOME to choose another." if nvcc else HOST.install_hint
        raise CellCompileError(
            f"{command[0]} failed. {install_hint} It said:\n{process.stderr[-2000:]}"
        )


def _compile(directory: Path, name: str, commands: Commands, source: str) -> Path:
    with tempfile.TemporaryDirectory(dir=directory, ignore_cleanup_errors=True) as work:
        Path(work, SOURCE).write_text(source)
        for command in commands:
            run_compiler(command, work)
        built = Path(work, LIBRARY)
        _evict(directory)
        entry = directory / f"{name}-{_hash(built.read_bytes())}{HOST.suffix}"
        with contextlib.suppress(PermissionError):  # on Windows, another process is using it
            built.replace(entry)
    return entry
