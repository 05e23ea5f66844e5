"""Builds seqext's libraries with ninja, against PyTorch's stable ABI, and its Python module."""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

try:
    import ninja
    import pybind11
    from setuptools import Extension, setup
    from setuptools.command.bdist_wheel import bdist_wheel
    from setuptools.command.build_ext import build_ext
    from setuptools.command.build_py import build_py

    # torch is read and never imported, so it may be another system's.
    if not (torch_spec := importlib.util.find_spec("torch")):
        raise ModuleNotFoundError(name="torch")
except ModuleNotFoundError as error:
    sys.exit(
        f"seqext needs {error.name} to build. Leave out --no-build-isolation, or first run: "
        "pip install torch ninja pybind11 'setuptools>=77'"
    )

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
TORCH = Path(torch_spec.origin).parent
toolchain = SimpleNamespace(**runpy.run_path(str(ROOT / "seqext" / "_runtime" / "toolchain.py")))
cuda = SimpleNamespace(**runpy.run_path(str(CSRC / "cuda" / "build.py")))
HOST = toolchain.HOST

LIBRARY = f"libseqext_cpu{HOST.suffix}"
# Not setuptools' build_temp, which is new for each editable install and so compiles everything.
OBJECTS = ROOT / "build" / f"temp.{HOST.system}-{HOST.machine}"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"  # torch 2.11
DIGEST_FLAG = f'-DSEQEXT_SOURCE_DIGEST="{toolchain.compute_source_digest(CSRC)}"'
OLDEST_MACOS = "11.0"
SYSTEM_FLAGS = {"macos": [f"-mmacosx-version-min={OLDEST_MACOS}"]}.get(HOST.system, [])
# Zig builds its C and C++ runtimes at the first link, and would make them debug builds.
LINK_FLAGS = ["-O2", "-s"] if HOST.system == "windows" else []


def read_flags(variable: str) -> list[str]:
    return toolchain.split_command(os.environ.get(variable, ""))


class Build:
    """One ninja file, to which each library adds its steps."""

    def __init__(self, directory: Path) -> None:
        self.torch_version = runpy.run_path(str(TORCH / "version.py"))["__version__"]
        if [int(n) for n in re.findall(r"\d+", self.torch_version)[:2]] < [2, 11]:
            sys.exit(f"seqext needs torch 2.11 or later, and found {self.torch_version}.")
        try:
            self.compiler = [*HOST.find_compiler(), *SYSTEM_FLAGS]
        except toolchain.CompilerNotFoundError as error:
            sys.exit(str(error))
        self.directory = directory
        self.torch_root = TORCH
        self.binding_flags = [STABLE_ABI, "-isystem", str(TORCH / "include")]
        directory.mkdir(parents=True, exist_ok=True)
        self.writer = ninja.Writer((directory / "build.ninja").open("w", encoding="utf-8"), 10_000)
        self.writer.rule("compile", "$run -MMD -MF $out.d -c $in -o $out", "$out", depfile="$out.d")
        self.writer.rule("link", "$run $in -o $out $libraries", "$out")

    def step(self, rule: str, output: str, inputs: list[str], **variables: list[str]) -> str:
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        quoted = {name: ninja.escape(join(words)) for name, words in variables.items()}
        self.writer.build(output, rule, inputs, variables=quoted)
        return output

    def compile(self, source: str, flags: list[str], suffix: str = ".o") -> str:
        run = [*self.compiler, *toolchain.FLAGS, f"-I{CSRC}", *flags, *read_flags("CXXFLAGS")]
        return self.step("compile", source + suffix, [str(CSRC / source)], run=run)

    def link(self, output: str, objects: list[str], libraries: list[str]) -> str:
        run, libraries = [*self.compiler, "-shared", *LINK_FLAGS], libraries + read_flags("LDFLAGS")
        return self.step("link", output, objects, run=run, libraries=libraries)

    def run(self, *targets: str) -> None:
        self.writer.close()
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, *jobs, *targets], cwd=self.directory, check=True)


def get_torch_libraries() -> list[str]:
    """Importing torch loads the user's copy of each first. For OpenMP, see cpu/platform.cpp."""
    directory = TORCH / "lib"
    if HOST.system == "windows":
        return [str(directory / "torch_cpu.lib"), str(directory / "libiomp5md.dll")]
    return [f"-L{directory}", "-ltorch_cpu", "-pthread", "-ldl"]


def add_cpu_library(build: Build) -> str:
    # -Xclang keeps the driver from looking for a runtime of its own.
    openmp = ["-Xclang", "-fopenmp"] if HOST.system == "windows" else []
    directories = {"cpu": openmp, "binding": build.binding_flags}
    x86 = {"isa_avx2.cpp": toolchain.AVX2, "isa_avx512.cpp": toolchain.AVX512}
    files = x86 | {"api.cpp": [DIGEST_FLAG, f'-DSEQEXT_BUILT_WITH_TORCH="{build.torch_version}"']}
    excluded = ["cuda_ops.cpp", *(x86 if HOST.machine != "x86_64" else [])]
    objects = [
        build.compile(source.relative_to(CSRC).as_posix(), flags + files.get(source.name, []))
        for directory, flags in directories.items()
        for source in sorted((CSRC / directory).glob("*.cpp"))
        if source.name not in excluded
    ]
    objects.append(build.compile("program/run.cpp", []))
    wider = {"Avx2": toolchain.AVX2, "Avx512": toolchain.AVX512} if HOST.machine == "x86_64" else {}
    for isa, flags in ({"Baseline": []} | wider).items():
        table = f"-DSEQEXT_PRODUCTS=k{isa}Products"
        objects.append(build.compile("program/products.cpp", [*flags, table], f".{isa}.o"))
    name = {"linux": [f"-Wl,-soname,{LIBRARY}"], "macos": [f"-Wl,-install_name,@rpath/{LIBRARY}"]}
    return build.link(LIBRARY, objects, name.get(HOST.system, []) + get_torch_libraries())


def add_python_module(build: Build, name: str, library: str) -> str:
    """It is the only part that is built for one version of Python."""
    paths = sysconfig.get_paths()
    flags = [
        f"-isystem{path}"
        for path in (pybind11.get_include(), paths["include"], paths["platinclude"])
    ]
    is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    flags += ["-DPy_GIL_DISABLED=1"] * is_free_threaded  # which Windows' pyconfig.h leaves out
    objects = [
        build.compile("python/direct_entry.cpp", flags, f".{name}.o"),
        build.compile("python/module.cpp", [*flags, DIGEST_FLAG], f".{name}.o"),
    ]
    python_library = "python{}{}{}.lib".format(*sys.version_info[:2], "t" * is_free_threaded)
    libraries = {
        "windows": [str(Path(sys.base_prefix, "libs", python_library))],
        "macos": ["-Wl,-rpath,@loader_path", "-Wl,-undefined,dynamic_lookup"],
    }.get(HOST.system, ["-Wl,-rpath,$ORIGIN"])
    return build.link(name, [*objects, library], libraries)


class NinjaBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith("_C"):
            return super().get_ext_filename(fullname)
        return os.path.join(*fullname.split(".")) + HOST.suffix

    def build_extensions(self) -> None:
        targets = [Path(self.get_ext_fullpath(extension.name)) for extension in self.extensions]
        build = Build(OBJECTS)
        try:
            build.run(add_python_module(build, targets[0].name, add_cpu_library(build)))
        except subprocess.CalledProcessError:
            sys.exit(
                "seqext's kernels didn't compile; the compiler's message is above. They need "
                f"C++20, from GCC 11 or Clang 14 or later. {HOST.install_hint}"
            )
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(build.directory / target.name, target)

    def run(self) -> None:
        super().run()
        module = Path(self.get_ext_fullpath("seqext._C"))
        package = module.parent
        cuda.install(Build(OBJECTS / "cuda"), package)
        # Python started in the checkout imports the source package, which gets the libraries too.
        if "bdist_wheel" in self.distribution.commands:
            for built in [*package.glob("libseqext_*"), module, package / "cuda.json"]:
                (ROOT / "seqext" / built.name).unlink(missing_ok=True)  # it may be in use
                shutil.copy(built, ROOT / "seqext")


class BuildWithHeaders(build_py):
    """A custom cell is compiled against these at its first use. A checkout has them in csrc."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        include = Path(self.build_lib, "seqext", "include")
        shutil.rmtree(include, ignore_errors=True)
        for source in [*CSRC.rglob("*.h"), CSRC / "cuda" / "build.py"]:
            if source.parent.name not in ("binding", "python"):
                target = include / source.relative_to(CSRC)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        python, abi, system = super().get_tag()
        if HOST.system == "macos":  # Python's own name may claim two architectures
            machine = HOST.machine.replace("aarch64", "arm64")
            system = f"macosx_{OLDEST_MACOS.replace('.', '_')}_{machine}"
        return python, abi, system


setup(
    ext_modules=[Extension(f"seqext.{name}", sources=[]) for name in ("_C", "libseqext_cpu")],
    # An isolated build asks egg_info what to install. Other commands would fetch it themselves.
    setup_requires=cuda.requirements() if "egg_info" in sys.argv else [],
    cmdclass={"build_ext": NinjaBuild, "build_py": BuildWithHeaders, "bdist_wheel": PlatformWheel},
)
