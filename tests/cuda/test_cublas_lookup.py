"""cuBLAS calls reach the library that torch links to, whatever else is loaded globally."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import needs_cuda, run_python

CSRC = Path(__file__).parents[2] / "csrc"
NAMES = ["GetMathMode", "SetMathMode", "SetStream_v2", "SetWorkspace_v2", "GemmEx"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA builds only on Linux")


def build_library(path, source, *arguments):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
    command += ["-xc++", "-", "-xnone", "-Wl,--no-as-needed", f"-Wl,-rpath,{path.parent}"]
    subprocess.run([*command, *arguments], input=source, text=True, check=True)
    return path


def build_mock_cublas(directory, version):
    """Each function returns the version."""
    source = "".join(f'extern "C" int cublas{name}() {{ return {version}; }}' for name in NAMES)
    return build_library(directory / f"libcublas.so.{version}", source)


def test_lookup_ignores_a_global_cublas(tmp_path):
    torch_cuda = build_library(tmp_path / "libtorch_cuda.so", "", build_mock_cublas(tmp_path, 13))
    source = """#include "cuda/cublas_abi.cpp"
extern "C" int get_version() { return seqext::cuda::cublas::set_stream(nullptr, nullptr); }"""
    library = build_library(tmp_path / "libours.so", source, f"-I{CSRC}", torch_cuda, "-ldl")
    code = """import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
print(ctypes.CDLL(sys.argv[2]).get_version())"""
    command = [sys.executable, "-c", code, build_mock_cublas(tmp_path, 12), library]
    assert subprocess.check_output(command, text=True) == "13\n"


@needs_cuda
def test_layer_runs_beside_a_global_cublas(tmp_path):
    run_python(f"""
import ctypes
torch.ones(9, 9, device="cuda").mm(torch.ones(9, 9, device="cuda"))
ctypes.CDLL({str(build_mock_cublas(tmp_path, 12))!r}, ctypes.RTLD_GLOBAL)
seqext.GRU(8, 32, device="cuda")(torch.randn(5, 3, 8, device="cuda"))
assert list(seqext._backends.cuda.policy._self_test_results.values()) == [True]
""")
