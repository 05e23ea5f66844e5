"""AOTInductor packages run in a C++ program that has loaded seqext's CPU library, and no Python."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from cells_support import Peephole
from torch import nn

import seqext

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the program's build is written for Linux"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
# Large enough that the op would read oneDNN's precision flag, which only Python has.
INPUT_SIZE, HIDDEN_SIZE, BATCH_SIZE = 128, 256, 8
SIZES = INPUT_SIZE, HIDDEN_SIZE
MODELS = {
    "converted": lambda: seqext.convert(nn.Sequential(nn.Linear(128, 128), nn.LSTM(*SIZES, 2))),
    "options": lambda: seqext.SLSTM(*SIZES, heads=2, layer_norm=True, zoneout=0.1),
    "frozen": lambda: seqext.freeze(nn.GRU(*SIZES), precision="int16"),
    "custom": lambda: Peephole(*SIZES),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, root = tmp_path_factory.mktemp("aoti") / "run_package", Path(torch.__file__).parent
    source = Path(__file__).with_name("run_package.cpp")
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-Wl,--no-as-needed"]
    libraries += ["-ltorch", "-ltorch_cpu", "-lc10", "-ldl"]
    command = ["c++", "-std=c++20", f"-I{root}/include", source, "-o", path, *libraries]
    subprocess.run(command, check=True)
    return path


@pytest.mark.parametrize(
    ("name", "has_dynamic_length"), [("converted", False), *[(name, True) for name in MODELS]]
)
def test_package_runs_without_python(name, has_dynamic_length, program, tmp_path):
    model, x = MODELS[name]().eval(), torch.randn(20, BATCH_SIZE, INPUT_SIZE)
    shapes = [{0: torch.export.Dim("seq_len")} if has_dynamic_length else None]
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (x,), dynamic_shapes=shapes),
        package_path=str(tmp_path / "model.pt2"),
    )
    with zipfile.ZipFile(package) as archive:
        calls = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".json"))
    assert (b"seqext::" in calls) == (name != "custom")
    x = torch.randn(31, *x.shape[1:]) if has_dynamic_length else x
    x.numpy().tofile(tmp_path / "input")
    arguments = seqext.build_info()["cpu_library"], package, tmp_path / "input", *map(str, x.shape)
    output = bytearray(subprocess.check_output([program, *arguments]))
    expected = model(x)[0].flatten()
    torch.testing.assert_close(torch.frombuffer(output, dtype=torch.float32), expected)
