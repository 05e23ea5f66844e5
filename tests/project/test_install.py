"""Each way of installing, and the messages when something is missing."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from install_support import ROOT, copy_source, run

import seqext
from seqext._runtime.native import native
from seqext._runtime.toolchain import CompilerNotFoundError, Target

PYTHON = "venv/Scripts/python.exe" if sys.platform == "win32" else "venv/bin/python"

# Run outside the source directory. Prints where the package is, if the fused kernels train a layer.
USE = """
import pathlib, torch, seqext
ours, torch_module, x = seqext.GRU(3, 20), torch.nn.GRU(3, 20), torch.randn(5, 2, 3)
ours.load_state_dict(torch_module.state_dict())
with torch.profiler.profile() as profile:
    for module in (ours, torch_module):
        module(x)[0].sum().backward()
assert {"seqext::forward", "seqext::backward"} <= {event.name for event in profile.events()}
torch.testing.assert_close(ours.weight_hh_l0.grad, torch_module.weight_hh_l0.grad)
assert pathlib.Path(seqext.__file__).with_name("py.typed").exists()
print(seqext.__file__)
"""


def new_python(directory):
    """An environment without seqext. It borrows this one's packages, to spare a copy of torch."""
    venv.create(directory / "venv")
    (packages,) = directory.glob("venv/[Ll]ib/**/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return directory / PYTHON


def test_missing_build_says_how_to_build(tmp_path):
    source = copy_source(tmp_path)
    message = run(new_python(tmp_path), "-c", "import seqext", cwd=source, fails=True)
    assert "ImportError: seqext's compiled kernels" in message and "pip install" in message


def test_stale_build_is_rejected(tmp_path):
    source, python = copy_source(tmp_path), new_python(tmp_path)
    for library in [native.__file__, *Path(seqext.__file__).parent.glob("libseqext_cpu.*")]:
        shutil.copy(library, source / "seqext")
    (source / "csrc/layer.h.orig").write_text("what an editor or a merge leaves")
    run(python, "-c", "import seqext", cwd=source)
    with (source / "csrc/layer.h").open("a") as header:
        header.write("// a change")
    message = run(python, "-c", "import seqext", cwd=source, fails=True)
    assert "kernels are out of date" in message and "pip install" in message


def test_version_is_reported_and_has_a_changelog_entry():
    assert seqext.build_info()["version"] == seqext.__version__
    assert f"\n## {seqext.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_missing_build_tool_is_named():
    script = "import runpy, sys; sys.modules['ninja'] = None; runpy.run_path('setup.py')"
    message = run(sys.executable, "-c", script, cwd=ROOT, fails=True)
    assert "seqext needs ninja to build" in message and "pip install" in message


@pytest.mark.skipif(sys.platform != "linux", reason="the cure differs")
@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-c++", "'no-such-c++' was not found"), ("false", "GCC 11")]
)
def test_missing_or_broken_compiler_says_what_to_install(compiler, cause, tmp_path):
    command = sys.executable, "setup.py", "build_ext"
    message = run(*command, cwd=copy_source(tmp_path), fails=True, CXX=compiler)
    assert cause in message and "apt install g++" in message and "Traceback" not in message


@pytest.mark.parametrize(
    "name, system, machine, suffix",
    [
        ("linux-aarch64", "linux", "aarch64", ".so"),
        ("win-amd64", "windows", "x86_64", ".dll"),
        ("macosx-11.0-arm64", "macos", "aarch64", ".dylib"),
        ("macosx-10.13-universal2", "macos", "aarch64", ".dylib"),
    ],
)
def test_each_platform_is_recognized(name, system, machine, suffix, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    target = Target.from_platform(name)
    assert (*target, target.suffix) == (system, machine, suffix)


@pytest.mark.parametrize("chosen", ["", "cl", "'C:/Program Files/MSVC/CL.exe' /nologo"])
def test_windows_takes_zig_and_never_builds_for_this_cpu_alone(chosen, tmp_path, monkeypatch):
    windows = Target("windows", "x86_64")
    monkeypatch.setenv("CXX", chosen)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(CompilerNotFoundError, match="pip install ziglang"):
        windows.find_compiler()
    (tmp_path / "ziglang").mkdir()
    for name in ("__init__.py", "zig", "zig.exe"):
        (tmp_path / "ziglang" / name).touch(0o755)
    sys.path.append(str(tmp_path))
    program, *arguments = windows.find_compiler()
    assert Path(program).parent == tmp_path / "ziglang"
    assert arguments[:3] == ["c++", "-target", "x86_64-windows-gnu"]


def test_environment_variable_forces_an_instruction_set():
    known = seqext.build_info()["cpu_isas"]
    command = sys.executable, "-c", "import seqext; print(seqext.build_info()['cpu_isa'])"
    assert run(*command, cwd=ROOT, SEQEXT_CPU_ISA=known[0]) == known[0]
    message = run(*command, cwd=ROOT, fails=True, SEQEXT_CPU_ISA="mmx")
    assert "SEQEXT_CPU_ISA: 'mmx'" in message and ", ".join(known) in message


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Shared, so that the installs from it compile the kernels once."""
    return copy_source(tmp_path_factory.mktemp("install"))


def install(directory, *arguments, cwd, **variables):
    """Returns where seqext is then imported from."""
    python = new_python(directory)
    run(python, "-m", "pip", "install", *arguments, cwd=cwd, **variables)
    return Path(run(python, "-c", USE, cwd=directory))


@pytest.mark.slow
def test_install_from_a_directory(source, tmp_path):
    assert install(tmp_path, "--no-build-isolation", ".", cwd=source).is_relative_to(tmp_path)
    assert Path(run(tmp_path / PYTHON, "-c", USE, cwd=source)).is_relative_to(source)


@pytest.mark.slow
def test_isolated(source, tmp_path):
    pin = tmp_path / "constraints.txt"  # or pip fetches the newest torch, with CUDA, for the build
    pin.write_text(f"torch=={torch.__version__.split('+')[0]}")
    variables = {"PIP_CONSTRAINT": str(pin), "PIP_BUILD_CONSTRAINT": str(pin), "PIP_COMPILE": "0"}
    assert install(tmp_path, ".", cwd=source, **variables).is_relative_to(tmp_path)


@pytest.mark.slow
def test_editable(source, tmp_path):
    assert install(tmp_path, "--no-build-isolation", "-e", ".", cwd=source).is_relative_to(source)


@pytest.mark.slow
def test_from_an_sdist(tmp_path):
    backend = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    run(sys.executable, "-c", backend, cwd=copy_source(tmp_path))
    (sdist,) = tmp_path.glob("*.tar.gz")
    assert install(tmp_path, "--no-build-isolation", sdist, cwd=tmp_path).is_relative_to(tmp_path)


@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    """What is committed, not what is in the working tree."""
    url = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT)}"
    assert install(tmp_path, "--no-build-isolation", url, cwd=tmp_path).is_relative_to(tmp_path)
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert "seqext" in run(tmp_path / PYTHON, "forecast.py", cwd=examples)
