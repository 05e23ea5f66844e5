"""How C++ is compiled on each system. setup.py runs this file too, so it imports no package."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

# Never -march=native or -ffast-math: one build must serve every CPU, and NaN must propagate.
FLAGS = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast"]
FLAGS += ["-fno-math-errno", "-Wall", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mbmi2", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class CompilerNotFoundError(Exception):
    """The message gives the cause and the fix."""


class Target(NamedTuple):
    system: str  # linux, macos or windows
    machine: str  # x86_64 or aarch64

    @classmethod
    def from_platform(cls, name: str) -> "Target":
        """From one of sysconfig's names, such as win-amd64 or macosx-11.0-arm64."""
        system, *_, machine = name.split("-") if "-" in name else ("win", "x86")
        machine = platform.machine() if machine == "universal2" else machine
        return cls(
            {"win": "windows", "macosx": "macos"}.get(system, system),
            {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine),
        )

    @property
    def suffix(self) -> str:
        """The file extension of a shared library."""
        return {"windows": ".dll", "macos": ".dylib"}.get(self.system, ".so")

    @property
    def install_hint(self) -> str:
        """How to get a compiler."""
        tools = {"windows": "Run: pip install ziglang.", "macos": "Run: xcode-select --install."}
        linux = "Debian or Ubuntu: apt install g++; Fedora: dnf install gcc-c++."
        return f"{tools.get(self.system, linux)} Set CXX to choose a compiler."

    def find_compiler(self) -> list[str]:
        """The command in CXX, or else the system's, which for Windows is Zig's."""
        command = get_cxx_command() or (
            self.get_zig_command() if self.system == "windows" else ["c++"]
        )
        if not shutil.which(command[0]):
            raise CompilerNotFoundError(
                f"seqext needs a C++20 compiler, and '{command[0]}' was not found. "
                f"{self.install_hint}"
            )
        return command

    def get_zig_command(self) -> list[str]:
        spec = importlib.util.find_spec("ziglang")
        name = "zig.exe" if os.name == "nt" else "zig"
        program = str(Path(spec.origin).with_name(name)) if spec and spec.origin else name
        # Without a target, Zig builds for the CPU that it runs on. Its default is -g.
        return [program, "c++", "-target", f"{self.machine}-{self.system}-gnu", "-g0"]

    def get_small_library_commands(
        self, flags: list[str], source: str, library: str
    ) -> list[list[str]]:
        """The commands that make a library of code which needs no runtime but C's."""
        command = [*self.find_compiler(), *flags, source]
        if self.system != "windows" or get_cxx_command():
            return [[*command, "-shared", "-o", library]]
        # Zig would spend over a minute on building its own runtimes, so link to those of Windows.
        directory, compiled = Path(os.environ["SYSTEMROOT"], "System32"), f"{library}.o"
        link = [command[0], "lld-link", "/lldmingw", "/dll", "/noentry", f"/out:{library}"]
        link += [compiled, str(directory / "ucrtbase.dll"), str(directory / "ntdll.dll")]
        link += ["/alternatename:___chkstk_ms=__chkstk"]  # called by functions with large frames
        return [[*command, "-c", "-o", compiled], link]


def get_cxx_command() -> list[str]:
    """What CXX names, unless that takes MSVC's options. conda and Inductor's users set it to cl."""
    command = split_command(os.environ.get("CXX", ""))
    msvc = command and PureWindowsPath(command[0]).stem.lower() in ("cl", "clang-cl")
    return [] if msvc else command


def split_command(command: str) -> list[str]:
    """A backslash is part of a path on Windows, not an escape."""
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def compute_source_digest(directory: Path) -> str:
    """Hashes the C++ and CUDA sources in `directory`."""
    files = sorted(
        file for file in directory.rglob("[!.]*") if file.suffix in (".h", ".cpp", ".cu")
    )
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:32]


# _PYTHON_HOST_PLATFORM makes it another system's, to cross-compile.
HOST = Target.from_platform(sysconfig.get_platform())
