"""How the build chooses nvcc and the architectures, and that nothing about CUDA can fail it."""

import json
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

from seqext._runtime import cuda_library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA builds only on Linux")

BUILD = runpy.run_path(str(Path(__file__).parents[2] / "csrc" / "cuda" / "build.py"))
KNOWN = 70, 75, 80, 86, 87, 90, 100, 103, 110, 120


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up stand-ins for torch and the CUDA tools."""
    packages = tmp_path / "packages"

    def write(path, *lines):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines))
        path.chmod(0o755)

    def tool(path, *lines):
        write(path, "#!/bin/sh", *(f"echo {line}" for line in lines))

    def set_up(nvcc="12.6", wheel=None, gpus=(), cuda=None, hip=None, **environment):
        for directory, version in (tmp_path, nvcc), (packages / "nvidia/cu13", wheel):
            if version:
                tool(directory / "bin/nvcc", f"release {version}", *(f"compute_{n}" for n in KNOWN))
        if gpus:
            tool(tmp_path / "bin/nvidia-smi", *gpus)
        write(packages / "torch/version.py", f"cuda, hip = {cuda!r}, {hip!r}")
        monkeypatch.setattr(sysconfig, "get_path", lambda name: str(packages))
        monkeypatch.setattr(sys, "path", [str(packages)])
        monkeypatch.setattr(sys, "base_prefix", "")
        for name in ("TORCH_CUDA_ARCH_LIST", "SEQEXT_CUDA"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": tmp_path / "bin", "CUDA_HOME": tmp_path, **environment}.items():
            monkeypatch.setenv(name, str(value))

    return set_up


def install(package, fails=False):
    """Runs the build with a stand-in for ninja. Returns its record, and the code it asked for."""
    build = mock.Mock(directory=package / "packages", torch_root=package, compiler=[])
    build.binding_flags = []
    build.run.side_effect = subprocess.CalledProcessError(1, "ninja") if fails else None
    for directory in (build.directory, package):  # the new library, and one from an earlier build
        (directory / BUILD["LIBRARY"]).touch()
    BUILD["install"](build, package)
    record = json.loads((package / "cuda.json").read_text())
    assert (package / BUILD["LIBRARY"]).exists() == bool(record["archs"])
    command = build.step.call_args_list[0].kwargs["run"] if record["archs"] else []
    return record, [word.split("code=")[-1] for word in command if word.startswith("-gencode")]


@pytest.mark.parametrize(
    "gpus, listed, expected",
    [
        (["9.0", "9.0", "7.5"], "", "sm_75 sm_90 compute_90"),
        (["8.6"], "native", "sm_86 compute_86"),
        (["12.1"], "", "sm_120 compute_120"),  # newer than nvcc
        (["9.0"], "7.0;8.0 8.6+PTX", "sm_80 sm_86 compute_86"),
        ([], "8.0+PTX;12.0", "sm_80 sm_120 compute_80 compute_120"),
        ([], "8.9 12.0", "sm_87 sm_120 compute_87 compute_120"),  # one that nvcc lacks
        ([], "7.0+PTX", "sm_75 compute_75"),
        ([], "Turing;9.0a", "sm_75 sm_90 compute_75 compute_90"),
        ([], "Blackwell+Tegra", "sm_110 compute_110"),
        ([], "Ampere+Tegra Ampere", "sm_80 sm_86 sm_87 compute_86 compute_87"),
        ([], "Blackwell", "sm_100 sm_103 sm_120 compute_120"),
    ],
)
def test_architectures(gpus, listed, expected, machine, tmp_path):
    machine(gpus=gpus, TORCH_CUDA_ARCH_LIST=listed)
    record, code = install(tmp_path)
    assert code == expected.split()
    assert record == {"archs": [name for name in code if name.startswith("sm_")], "cuda": "12.6"}


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"nvcc": None}, "13.2"),
        ({"nvcc": "11.8"}, "13.2"),
        ({"nvcc": "12.6", "cuda": "13.2"}, "13.2"),
        ({"nvcc": "12.6", "cuda": "12.8"}, "12.6"),
        ({"nvcc": "13.0", "cuda": "13.2"}, "13.0"),
    ],
)
def test_wheels_serve_where_no_toolkit_suits(settings, expected, machine, tmp_path):
    machine(gpus=["9.0"], wheel="13.2", **settings)
    assert BUILD["requirements"]() == []
    assert install(tmp_path)[0]["cuda"] == expected


@pytest.mark.parametrize(
    "settings, cause, cure, fetched",
    [
        ({"SEQEXT_CUDA": "0", "nvcc": None}, "SEQEXT_CUDA", "unset", None),
        ({"nvcc": None}, "nvcc wasn't found", "pip install 'cuda-toolkit", "13.0"),
        ({"nvcc": "11.8"}, "CUDA 11.8", "pip install 'cuda-toolkit", "13.0"),
        ({"cuda": "13.2"}, "CUDA 12.6 and torch's is 13.2", "==13.2.*", "13.2"),
        ({"nvcc": "13.0", "cuda": "12.8"}, "torch's is 12.8", "a CUDA 12 toolkit", None),
        ({"nvcc": None, "gpus": ["7.0"]}, "7.5 or later", "TORCH_CUDA_ARCH_LIST", None),
        ({"nvcc": None, "gpus": []}, "no GPU", "TORCH_CUDA_ARCH_LIST", None),
        ({"TORCH_CUDA_ARCH_LIST": "9.0;Hoper"}, "'Hoper'", "TORCH_CUDA_ARCH_LIST", None),
        ({"nvcc": None, "hip": "7.1"}, "ROCm", None, None),
    ],
)
def test_cpu_alone(settings, cause, cure, fetched, machine, tmp_path):
    machine(**{"gpus": ["9.0"]} | settings)
    record = install(tmp_path)[0]
    assert record["archs"] == [] and cause in record["cause"]
    assert cure in record["install_hint"] if cure else "install_hint" not in record
    releases = [name.split("==")[1] for name in BUILD["requirements"]()]
    assert releases == ([f"{fetched}.*"] if fetched else [])


def test_failed_compilation_leaves_the_cpu_kernels(machine, tmp_path):
    machine(gpus=["9.0"])
    assert "nvcc failed" in install(tmp_path, fails=True)[0]["cause"]


def test_users_torch_counts_and_not_an_isolated_builds(machine, tmp_path):
    machine(nvcc=None, gpus=["9.0"], cuda="13.0")
    (tmp_path / "isolated/torch").mkdir(parents=True)
    (tmp_path / "isolated/torch/version.py").write_text("cuda = '13.2'")
    sys.path[:] = [str(tmp_path / "isolated")]
    assert BUILD["requirements"]()[0].endswith("==13.0.*")
    (tmp_path / "packages/torch/version.py").unlink()
    assert BUILD["requirements"]()[0].endswith("==13.2.*")


def test_rocm_error_has_no_install_hint(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    with pytest.raises(cuda_library.CudaUnavailableError, match=r"none for ROCm$"):
        cuda_library.get_library.__wrapped__()
