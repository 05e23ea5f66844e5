"""The CUDA part of the build, which setup.py calls. Nothing here may fail the install.

It leaves cuda.json in the package, for cuda_library.py: what was built, or why nothing was.
Run as a script, it prints the packages that would give this machine the nvcc that it lacks.
"""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

CSRC = Path(__file__).resolve().parent.parent
LIBRARY = "libseqext_cuda.so"
OLDEST = 75
TOOLKIT = "/usr/local/cuda"
FIRST_WITH_WHEELS = 13  # NVIDIA's earlier wheels hold only a part of nvcc
# The names that TORCH_CUDA_ARCH_LIST may hold, with the meanings that torch gives them.
NAMED = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}
SET_THE_LIST = "set TORCH_CUDA_ARCH_LIST (9.0 for an H100)"


class CudaBuildError(Exception):
    """Holds the cause and, if there is one, the install_hint."""


class Nvcc(NamedTuple):
    path: str
    version: str


def output_of(*command: str) -> str:
    """Empty if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def users_torch() -> dict[str, Any]:
    """Its version.py. pip's isolated build has another torch on the path, so that comes last."""
    directories = [sysconfig.get_path("platlib"), *sys.path]
    if sys.prefix == sys.base_prefix:  # a virtual environment doesn't see `pip install --user`
        directories.insert(0, site.getusersitepackages())
    for directory in directories:
        if (version := Path(directory, "torch", "version.py")).is_file():
            return runpy.run_path(str(version))
    return {}


def major(version: str) -> int:
    return int(version.split(".")[0])


def wheels(cuda: str | None) -> str:
    """NVIDIA's compiler, in the release that torch's own packages are pinned to."""
    return f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={cuda or f'{FIRST_WITH_WHEELS}.0'}.*"


def get_target_gpus() -> dict[int, bool]:
    """Each compute capability to build for, and whether its PTX is asked for too."""
    if os.environ.get("SEQEXT_CUDA") == "0":
        raise CudaBuildError("SEQEXT_CUDA was 0", "unset it")
    if not sysconfig.get_platform().startswith("linux"):
        raise CudaBuildError("the CUDA kernels build only on Linux")
    if users_torch().get("hip"):
        raise CudaBuildError("torch is built for ROCm, and the kernels are for NVIDIA's GPUs")
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if listed in ("", "native"):
        visible = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        listed = " ".join(re.findall(r"\d+\.\d", visible))
    if not listed:
        raise CudaBuildError("no GPU was visible", SET_THE_LIST)
    targets: dict[int, bool] = {}
    for word in re.findall(r"[^;,\s]+", listed):
        for entry in NAMED.get(word, word).split():
            # The kernels use nothing that is special to an "a" or "f" architecture.
            if not (parts := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
                raise CudaBuildError(f"'{word}' is no architecture that torch knows", SET_THE_LIST)
            gpu = int(parts[1] + parts[2])
            if gpu < OLDEST and not parts[3]:
                continue
            gpu = max(gpu, OLDEST)  # an old GPU's PTX is there for the later ones
            targets[gpu] = targets.get(gpu, False) or bool(parts[3])
    if not targets:
        raise CudaBuildError(f"'{listed}' has no compute capability of 7.5 or later", SET_THE_LIST)
    return targets


def find_nvcc() -> Nvcc:
    """The first that suits torch, from a toolkit or else from NVIDIA's wheels."""
    cuda, home = users_torch().get("cuda"), os.environ.get("CUDA_HOME")
    names = [f"{home}/bin/nvcc"] if home else ["nvcc", f"{TOOLKIT}/bin/nvcc"]
    names += [
        str(path) for directory in sys.path for path in Path(directory).glob("nvidia/*/bin/nvcc")
    ]
    cause = "nvcc wasn't found"
    for name in names:
        if found := re.search(r"release (\d+\.\d+)", output_of(name, "--version")):
            if major(found[1]) == major(cuda) if cuda else major(found[1]) >= 12:
                return Nvcc(name, found[1])
            cause = f"{name} is CUDA {found[1]}" + (f" and torch's is {cuda}" if cuda else "")
    if cuda and major(cuda) < FIRST_WITH_WHEELS:
        raise CudaBuildError(
            cause,
            f"set CUDA_HOME to a CUDA {major(cuda)} toolkit, or install a torch for CUDA "
            f"{FIRST_WITH_WHEELS}, which needs none",
        )
    raise CudaBuildError(cause, f"run `pip install '{wheels(cuda)}'`")


def requirements() -> list[str]:
    """What the build must fetch: nvcc, if a GPU is targeted and no toolkit suits."""
    try:
        get_target_gpus()
    except CudaBuildError:
        return []
    with contextlib.suppress(CudaBuildError):
        find_nvcc()
        return []
    cuda = users_torch().get("cuda")
    return [] if cuda and major(cuda) < FIRST_WITH_WHEELS else [wheels(cuda)]


def choose_code(targets: dict[int, bool], nvcc: Nvcc) -> tuple[list[int], list[int]]:
    """The architectures that get machine code, and those that get PTX.

    A GPU that nvcc doesn't know gets the PTX of the nearest before it. So do those after the last.
    """
    listed = output_of(nvcc.path, "--list-gpu-arch")
    known = [int(n) for n in re.findall(r"compute_(\d+)", listed)]
    nearest = {gpu: max((k for k in known if k <= gpu), default=OLDEST) for gpu in targets}
    code = sorted(set(nearest.values()))
    ptx = {arch for gpu, arch in nearest.items() if targets[gpu] or arch != gpu}
    return code, sorted(ptx | {code[-1]})


def compile_library(build: Any, nvcc: Nvcc, code: list[int], ptx: list[int]) -> Path:
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in code]
    targets += [f"-gencode=arch=compute_{n},code=compute_{n}" for n in ptx]
    driver = [nvcc.path, *targets, *shlex.split(os.environ.get("NVCCFLAGS", ""))]
    flags = ["-std=c++20", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{CSRC}"]
    objects = [
        build.step("compile", f"{source.name}.o", [str(source)], run=driver + flags)
        for pattern in ("*.cu", "*.cpp")
        for source in sorted((CSRC / "cuda").glob(pattern))
    ]
    for source in ("binding/call.cpp", "binding/passes.cpp", "binding/cuda_ops.cpp"):
        objects.append(build.compile(source, [*build.binding_flags, "-DUSE_CUDA"]))
    # The build's torch may have no CUDA. An empty library records the need for the user's, which
    # brings cuBLAS along. The CUDA runtime is linked statically, so torch's may be an older one.
    stub = [*build.compiler, "-shared", "-Wl,-soname,libtorch_cuda.so", "-xc++", os.devnull]
    torch_cuda = build.step("link", "libtorch_cuda.so", [], run=stub)
    libraries = ["-L.", f"-L{build.torch_root / 'lib'}", "-ltorch_cuda", "-ltorch_cpu", "-ldl"]
    if os.path.isabs(nvcc.path):  # the wheels' runtime is in lib, and nvcc looks in lib64
        libraries.append(f"-L{Path(nvcc.path).parents[1] / 'lib'}")
    link = [*driver, "-shared", "-cudart=static", "-Xlinker=--no-as-needed,--exclude-libs,ALL"]
    build.step("link", LIBRARY, [*objects, torch_cuda], run=link, libraries=libraries)
    try:
        build.run(LIBRARY)
    except subprocess.CalledProcessError:
        raise CudaBuildError(
            f"{nvcc.path} failed",
            "fix the error that `pip install -v` shows (NVCC_CCBIN chooses nvcc's host compiler)",
        ) from None
    return build.directory / LIBRARY


def install(build: Any, package: Path) -> None:
    """Builds with setup.py's `Build`, into the directory that has the CPU library."""
    (package / LIBRARY).unlink(missing_ok=True)
    record: dict[str, Any]
    try:
        targets, nvcc = get_target_gpus(), find_nvcc()
        code, ptx = choose_code(targets, nvcc)
        shutil.copy(compile_library(build, nvcc, code, ptx), package)
        record = {"archs": [f"sm_{n}" for n in code], "cuda": nvcc.version}
    except CudaBuildError as reason:
        record = {"archs": [], **dict(zip(("cause", "install_hint"), reason.args, strict=False))}
        print(f"seqext: building for the CPU alone, since {record['cause']}")
    (package / "cuda.json").write_text(json.dumps(record))


if __name__ == "__main__":
    print(*requirements())
