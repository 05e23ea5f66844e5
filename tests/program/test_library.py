"""`export_library`, from a C program that links two models."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from step_support import Enhancer, Sampler

import seqext

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the driver is for Linux")
DRIVER, NAMES = Path(__file__).with_name("library_driver.c"), ("enhancer", "sampler")


class Exported:
    def __init__(self, directory):
        self.directories = [directory / "a directory" / name for name in NAMES]
        sampler_state = {"token": torch.tensor([3]), "h": torch.zeros(1, 24)}
        sampler = seqext.compile_step(Sampler().eval(), None, sampler_state)
        self.frames, state = torch.randn(150, 1, 37), torch.randn(2, 1, 70)
        enhancer = seqext.compile_step(Enhancer().eval(), self.frames[0], state, "int16")
        self.masks = enhancer.unroll(self.frames, state)[0].flatten()
        self.tokens = sampler.unroll(None, sampler_state, 150)[0][0].flatten()
        for compiled, path in zip((enhancer, sampler), self.directories, strict=True):
            compiled.export_library(path, path.name)

    def link(self, program, libraries, *flags, compiler="cc"):
        includes = [f"-I{path}" for path in self.directories]
        command = [compiler, "-std=c99", "-Wall", "-Werror", *flags, *includes, DRIVER, *libraries]
        subprocess.run([*command, "-pthread", "-lm", "-o", program], check=True)
        return program

    def get_libraries(self, suffix):
        return [path / f"lib{path.name}{suffix}" for path in self.directories]

    def build_with_cmake(self, directory, *options):
        for path in self.directories:
            build = directory / path.name
            subprocess.run(["cmake", "-S", path, "-B", build, *options], check=True)
            subprocess.run(["cmake", "--build", build, "-j2"], check=True)
        return [directory / name / f"lib{name}.a" for name in NAMES]

    def check(self, *command):
        frames = self.frames.numpy().tobytes()
        process = subprocess.run(list(map(str, command)), input=frames, capture_output=True)
        if process.returncode == 77:
            pytest.skip("this process can't enter seccomp's strict mode")
        assert (process.returncode, process.stderr) == (0, b"")
        output, size = bytearray(process.stdout), self.masks.nbytes
        masks = torch.frombuffer(output[:size], dtype=torch.float32)
        # Another instruction set may round an activation to the next int16.
        torch.testing.assert_close(masks, self.masks, rtol=0, atol=1e-4)
        assert torch.equal(torch.frombuffer(output[size:], dtype=torch.int64), self.tokens)
        return masks


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("libraries"))


def test_any_block_size_gives_the_numbers_of_python(exported, tmp_path):
    program = exported.link(tmp_path / "driver", exported.get_libraries(".a"))
    for block_size in (1, 7, 64, 150):
        torch.testing.assert_close(exported.check(program, block_size), exported.masks)


def test_shared_libraries_import_no_allocator_or_lock(exported, tmp_path):
    libraries, paths = exported.get_libraries(".so"), ":".join(map(str, exported.directories))
    exported.check(exported.link(tmp_path / "driver", libraries, f"-Wl,-rpath,{paths}"), 64)
    for library in libraries:
        table = subprocess.check_output(["nm", "-D", library], text=True).splitlines()
        symbols = [line.split()[-2:] for line in table]
        imports = {name.partition("@")[0] for kind, name in symbols if kind == "U"}
        assert imports <= {"memcpy", "memset", "memmove", "__stack_chk_fail"}
        functions = {name.partition("_")[2] for kind, name in symbols if kind == "T"}
        assert functions == {"get_state_size", "reset_state", "run"}


def test_run_makes_no_system_call(exported, tmp_path):
    exported.check(exported.link(tmp_path / "driver", exported.get_libraries(".a"), "-DSTRICT"), 64)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ("cmake", "clang++"))), reason="needs cmake and Clang"
)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_cmake_build_is_clean_under_sanitizers(exported, tmp_path, sanitizers):
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    # With optimization, instrumenting the products takes minutes.
    options = f"-DCMAKE_CXX_FLAGS={' '.join(flags)}", "-DSEQEXT_EXTRA_FLAGS=-O0"
    libraries = exported.build_with_cmake(tmp_path, "-DCMAKE_CXX_COMPILER=clang++", *options)
    libraries += ["-fsanitize-link-c++-runtime", "-lstdc++"]  # for the checks of function types
    program = exported.link(tmp_path / "driver", libraries, *flags, compiler="clang")
    for block_size in (1, 150):  # ThreadSanitizer needs addresses that aren't randomized
        exported.check("setarch", platform.machine(), "-R", program, block_size)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64"))),
    reason="needs cmake, a cross-compiler and qemu",
)
def test_aarch64_under_qemu(exported, tmp_path):
    options = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    libraries = exported.build_with_cmake(tmp_path, *options)
    program = exported.link(
        tmp_path / "driver", libraries, "-static", compiler="aarch64-linux-gnu-gcc"
    )
    exported.check("qemu-aarch64", program, 64)
