"""Finds and loads the CUDA kernels, which are a library of their own that may not exist."""

import ctypes
import functools
import json
from collections.abc import Callable
from ctypes import c_int, c_int64
from pathlib import Path
from typing import NotRequired, TypedDict

import torch

PACKAGE_DIRECTORY = Path(__file__).parent.parent

# For each loaded library, the function that returns and clears this thread's error code.
error_code_readers: list[Callable[[], int]] = []


class CudaUnavailableError(Exception):
    """The kernels can't be used. The message gives the cause and the fix."""


class BuildRecord(TypedDict):
    """What csrc/cuda/build.py built, or why it built nothing."""

    archs: list[str]
    cuda: NotRequired[str]
    cause: NotRequired[str]
    install_hint: NotRequired[str]


def read_build_record() -> BuildRecord:
    try:
        return json.loads((PACKAGE_DIRECTORY / "cuda.json").read_text())
    except FileNotFoundError:
        return {"archs": [], "cause": "the build was incomplete", "install_hint": "let it finish"}


def declare_functions(library: ctypes.CDLL) -> ctypes.CDLL:
    """Gives the functions of csrc/binding/cuda_ops.cpp their types."""
    library.seqext_register_cell.argtypes = [c_int64, ctypes.c_void_p]
    library.seqext_get_call_count.restype = c_int64
    library.seqext_get_kernel_variant.argtypes = [c_int64, c_int, *[c_int64] * 4]
    error_code_readers.append(library.seqext_take_error_code)
    return library


@functools.cache
def get_library() -> ctypes.CDLL:
    """Loads it once, which registers the ops for CUDA tensors."""
    if torch.version.hip:
        raise CudaUnavailableError("they are for NVIDIA's GPUs, and seqext has none for ROCm")
    record = read_build_record()
    if not record["archs"]:
        hint = record.get("install_hint")
        fix = f". To get them, {hint}, then reinstall seqext" if hint else ""
        raise CudaUnavailableError(f"they weren't built, since {record['cause']}{fix}")
    if torch.version.cuda is None:
        raise CudaUnavailableError(
            "this torch isn't built for CUDA. To get them, install one that is"
        )
    major = torch.version.cuda.split(".")[0]
    if record["cuda"].split(".")[0] != major:
        # The build fetches a later nvcc itself.
        toolkit = "set CUDA_HOME to a CUDA 12 toolkit, then " if major == "12" else ""
        raise CudaUnavailableError(
            f"they were built with CUDA {record['cuda']}, and torch with {torch.version.cuda}. "
            f"To get them, {toolkit}reinstall seqext from source"
        )
    try:
        return declare_functions(ctypes.CDLL(str(PACKAGE_DIRECTORY / "libseqext_cuda.so")))
    except OSError as error:
        message = f"they can't be loaded ({error}). To get them, reinstall seqext"
        raise CudaUnavailableError(message) from None
