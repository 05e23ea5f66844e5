"""The most float32 multiply-adds that this CPU can do. `torch.mm` may reach only half of that."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from seqext._runtime import toolchain
from seqext._runtime.native import HEADER_DIRECTORY, native


def peak_rate() -> float:
    """FLOP/s on torch's number of threads, in the instruction set that the kernels use."""
    source, host = Path(__file__).with_suffix(".cpp"), toolchain.HOST
    sets = {"avx2": toolchain.AVX2, "avx512": toolchain.AVX512}
    flags = [*toolchain.FLAGS, *sets.get(native.get_instruction_set().partition("_")[0], [])]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        library = Path(directory, f"peak{host.suffix}")
        for command in host.get_small_library_commands(
            [*flags, f"-I{HEADER_DIRECTORY}"], str(source), str(library)
        ):
            subprocess.run(command, check=True)
        function = ctypes.CDLL(str(library)).multiply_add
    function.restype = ctypes.c_double

    def work(_: int) -> float:
        values, total = (ctypes.c_float * 2)(0.5, 1), ctypes.c_float()
        return function(ctypes.c_int64(10_000_000), values, ctypes.byref(total))

    rates, threads = [], torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)
