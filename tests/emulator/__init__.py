"""Runs seqext's modules on the CUDA back end's own source, with CPU tensors. See emulator.h."""

import contextlib
import ctypes
import functools
import os
import subprocess
import threading
from pathlib import Path
from unittest import mock

import torch
from support import without_direct_entry

from seqext._autograd import deferred, double_backward
from seqext._ops import library as op_library
from seqext._ops.encoding import encode_cuda_flags
from seqext._runtime import cuda_library

HERE = Path(__file__).resolve().parent
ONE_AT_A_TIME = threading.Lock()

# Few processors, so that small problems meet the limits that large ones do on a real chip.
HOPPER = {"architecture": 90, "processors": 12, "shared_bytes": 227 << 10}
AMPERE = {"architecture": 80, "processors": 12, "shared_bytes": 99 << 10}
TURING = {"architecture": 75, "processors": 12, "shared_bytes": 64 << 10}


class Settings(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in HOPPER),
        *((name, ctypes.c_int) for name in ("schedule", "refuse", "replay")),
        *((name, ctypes.c_int) for name in ("short_shared", "short_global")),
        ("dropped", ctypes.c_char * 64),
    ]


@functools.cache
def library():
    out = HERE.parent.parent / "build" / f"emulator-{torch.__version__}"
    variables = [f"OUT={os.path.relpath(out, HERE)}", f"TORCH={Path(torch.__file__).parent}"]
    jobs = os.environ.get("MAX_JOBS", os.cpu_count())
    make = ["make", "-s", f"-j{jobs}", "-C", HERE, *variables]
    subprocess.run(["flock", HERE, *make], check=True)  # pytest-xdist's workers share the build
    for op in (torch.ops.seqext.forward, torch.ops.seqext.backward):
        name, arguments = str(op.default._schema).removeprefix("seqext::").split("(", 1)
        torch.library.define(f"seqext_emulated::{name}", f"({arguments}")
    loaded = cuda_library.declare_functions(ctypes.CDLL(str(out / "emulator.so")))
    loaded.emulator_settings.restype = ctypes.POINTER(Settings)
    loaded.emulator_fault.restype = ctypes.c_char_p
    return loaded


def compiler():
    """Stands in for nvcc's command for a user's cell, whose memory accesses then go unchecked."""
    flags = ["-std=c++20", "-O1", "-fPIC", "-fno-strict-aliasing", f"-I{HERE / 'include'}"]
    return ["g++", *flags, "-shared", "-Wl,--no-as-needed", library()._name]


@contextlib.contextmanager
def emulating(variant="any", tf32=False, **settings):
    """Sends every op of CPU tensors to the emulator. `settings` are fields of Settings."""
    library().emulator_settings()[0] = Settings(**{**HOPPER, "schedule": 2, **settings})
    bits = encode_cuda_flags(tf32=tf32, variant=variant)

    def redirected(op):
        def call(tensors, mode, *rest):
            with ONE_AT_A_TIME:
                results = op(tensors, mode | bits, *rest)
                assert not library().emulator_fault()  # a replay has nobody else to tell
            return results

        return call

    forward = redirected(torch.ops.seqext_emulated.forward)
    backward = redirected(torch.ops.seqext_emulated.backward)
    with (
        mock.patch.object(deferred, "MAX_BATCH_SIZE", 0),  # as for tensors on a GPU
        mock.patch.object(double_backward, "READS_SAVED_ACTIVATIONS", False),
        without_direct_entry(),
        mock.patch.multiple(op_library, forward_op=forward, backward_op=backward),
        mock.patch.object(cuda_library, "get_library", library),
    ):
        yield
