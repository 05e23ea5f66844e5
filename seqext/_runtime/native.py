"""Loads the native module and the CPU kernels, and translates their errors."""

import importlib
import os
from typing import TYPE_CHECKING

import torch  # first: the kernels link against its libraries and share its threads

from .cuda_library import PACKAGE_DIRECTORY, error_code_readers, read_build_record
from .toolchain import HOST, compute_source_digest
from .version import __version__

_CHECKOUT_SOURCES = PACKAGE_DIRECTORY.parent / "csrc"
_IS_CHECKOUT = (_CHECKOUT_SOURCES / "cells/cells.h").exists()
HEADER_DIRECTORY = _CHECKOUT_SOURCES if _IS_CHECKOUT else PACKAGE_DIRECTORY / "include"

if TYPE_CHECKING:
    from .. import _C as native
else:
    try:
        native = importlib.import_module("seqext._C")
    except ImportError as error:
        raise ImportError(
            f"seqext's compiled kernels can't be loaded from {PACKAGE_DIRECTORY} ({error}). They "
            "need torch 2.11 or later, and a build for this version of Python. Build them with "
            "`pip install .` in seqext's source checkout."
        ) from error

# After a pull, old kernels could read new arguments in another way.
if _IS_CHECKOUT and compute_source_digest(HEADER_DIRECTORY) != getattr(native, "SOURCE_DIGEST", ""):
    raise ImportError(
        f"seqext's compiled kernels are out of date: {HEADER_DIRECTORY} has changed since they "
        "were built. Build them again with `pip install .` in seqext's source checkout."
    )

if _forced_isa := os.environ.get("SEQEXT_CPU_ISA"):
    try:
        native.set_instruction_set(_forced_isa)
    except ValueError as error:
        raise ValueError(f"SEQEXT_CPU_ISA: {error}") from None


class InvalidArgumentError(ValueError):
    """An op rejected its arguments."""


class KernelError(RuntimeError):
    """An op failed for a reason other than its arguments or a lack of memory."""


# By error code, from 1: see csrc/binding/error_code.h.
ERROR_TYPES = InvalidArgumentError, torch.OutOfMemoryError, KernelError


def translate_error(error: RuntimeError) -> Exception:
    """Returns what to raise in place of an op's error, which torch always makes a RuntimeError."""
    error_code = max(read() for read in (native.take_error_code, *error_code_readers))
    if not error_code:
        return error
    return ERROR_TYPES[error_code - 1](*error.args)


def build_info() -> dict[str, str | list[str]]:
    """Returns what was built and where, and which instruction set this machine uses."""
    return {
        "version": __version__,
        "cpu_isa": native.get_instruction_set(),
        "cpu_isas": native.list_instruction_sets(),
        "cpu_library": str(PACKAGE_DIRECTORY / f"libseqext_cpu{HOST.suffix}"),
        "cuda_archs": read_build_record()["archs"],
        "compiler": native.COMPILER,
        "built_with_torch": native.BUILT_WITH_TORCH,
        "torch": str(torch.__version__),
    }
