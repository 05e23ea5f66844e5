"""Compiles a cell into the general CUDA kernel, for the GPUs that seqext itself was built for."""

import runpy
from pathlib import Path

from .._runtime import cuda_library
from .._runtime.cuda_library import read_build_record
from .._runtime.native import HEADER_DIRECTORY
from . import cache
from .graph import CellCompileError


def get_compiler_command() -> list[str]:
    build = runpy.run_path(str(HEADER_DIRECTORY / "cuda" / "build.py"))
    try:
        nvcc = build["find_nvcc"]().path
    except build["CudaBuildError"] as reason:
        raise CellCompileError("{}. To compile it, {}.".format(*reason.args)) from None
    numbers = [arch.removeprefix("sm_") for arch in read_build_record()["archs"]]
    command = [nvcc, *(f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in numbers)]
    if Path(nvcc).is_absolute():  # the wheels' runtime is in lib, and nvcc looks in lib64
        command.append(f"-L{Path(nvcc).parents[1] / 'lib'}")
    command += ["-std=c++20", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-x", "cu"]
    return [*command, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]


def get_commands() -> cache.Commands:
    return [[*get_compiler_command(), f"-I{HEADER_DIRECTORY}", cache.SOURCE, "-o", cache.LIBRARY]]


def load(flags: int, source: str) -> None:
    """Raises CudaUnavailableError if seqext's own CUDA library is."""
    library = cuda_library.get_library()
    library.seqext_register_cell(flags, cache.load(source, read_build_record(), get_commands))
