"""`python -m seqext run`: the program is unchanged, and it and its workers run fused."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import seqext
from seqext._cli.commands import main

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals or fork")
RUN = ["-m", "seqext", "run"]
FUSED = """
def fused(rows=2):
    import torch
    return "Fused" in type(torch.nn.GRU(3, 4)(torch.randn(5, rows, 3))[0].grad_fn).__name__
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in a directory that holds `source` as program.py."""

    def run(source, *arguments, path=(), **options):
        (tmp_path / "program.py").write_text(FUSED + source)
        paths = os.pathsep.join(map(str, [Path(seqext.__file__).parents[1], *path]))
        options |= {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": paths}}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_run_preserves_arguments_output_and_exit_code(python, program):
    source = """
import sys
print(__name__, sys.argv, sys.path, sys.flags, input(), "torch" in sys.modules)
raise KeyError("its own")
"""
    arguments = [*program, "--report", "-h", "--", "a b", "-m"]
    alone = python(source, "-B", *arguments, input="typed")
    assert alone[0] == 1 and "KeyError" in alone[2]
    assert python(source, "-Bm", *RUN[1:], *arguments, input="typed") == alone


def test_it_runs_fused_after_its_own_settings_and_sitecustomize(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mine = True")
    source = """
import os, sitecustomize, sys
os.environ["OMP_NUM_THREADS"] = "1"
import seqext, torch
print(fused(), torch.get_num_threads(), sitecustomize.mine)
sys.exit(7)
"""
    assert python(source, *RUN, "program.py", path=[tmp_path / "site"]) == (7, "True 1 True\n", "")


@posix
def test_report_covers_workers_and_gives_reasons(python):
    source = """
import multiprocessing, os, signal, torch
if __name__ == "__main__":
    assert fused(1)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:  # which kills its worker
            assert pool.map(fused, [2, 9]) == [True, True]
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(6, 3), torch.ones(2, 3)])
    torch.nn.LSTM(3, 5, 2, bidirectional=True)(packed)
    torch.nn.RNN(3, 5, batch_first=True).double()(torch.ones(7, 8, 3).double())
    torch.nn.GRUCell(3, 6)(torch.ones(2, 3).to_sparse())
    os.kill(os.getpid(), signal.SIGTERM)
"""
    code, out, err = python(source, *RUN, "--report", "program.py")
    assert (code, out) == (-signal.SIGTERM, "")
    rows = [re.split(r"  +", line) for line in err.splitlines() if "->" in line]
    assert all(float(row.pop(4)) >= 0 for row in rows)
    assert sorted(rows) == [
        ["GRU 3->4", "1-9", "5", "5", "fused"],
        ["GRUCell 3->6", "2", "1", "1", "torch: the kernels take no sparse or distributed tensors"],
        ["LSTM 3->5, 2 layers, bidirectional, packed", "2", "6", "1", "fused"],
        ["RNN 3->5, float64", "7", "8", "1", "fused"],
    ]


def test_report_names_the_recurrences_that_convert_names(python):
    source = """
import torch, seqext, warnings
from torch import nn
class MyLSTM(nn.Linear): pass
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.layer = MyLSTM(3, 3), nn.GRU(3, 4)
    def forward(self, x):
        return self.layer(self.cell(x))[0]
model, x = nn.Sequential(Encoder()), torch.ones(5, 2, 3)
model(x), model(x), torch.vmap(model)(torch.stack([x, x]))
with warnings.catch_warnings(record=True) as caught:
    seqext.convert(model)
print(*(warning.message for warning in caught))
"""
    code, out, err = python(source, *RUN, "--report", "program.py")
    reason = "MyLSTM seems to be a recurrence written in Python; seqext.unroll compiles such loops"
    assert (code, out) == (0, f"seqext.convert leaves '0.cell' as it is: {reason}\n")
    *_, row, heading, note = err.splitlines()
    assert re.fullmatch(r"GRU 3->4 +2 +5 +3 +\S+ +fused", row)
    assert (heading, note) == ("seqext: these run their own code", f"Sequential.0.cell: {reason}")


def test_report_gives_the_reason_for_an_unadapted_release(python, tmp_path):
    (tmp_path / "keras.py").write_text("import torch\n__version__ = '9.0'")
    code, _, err = python("import keras", *RUN, "--report", "program.py")
    assert code == 0 and err.splitlines()[-1] == "Keras 9.0: it has no layers.LSTM.inner_loop"


@pytest.mark.slow
def test_full_graph_compiles_under_report(python):
    source = """
import torch
torch._dynamo.config.allow_rnn = True
model = torch.compile(torch.nn.LSTM(3, 4), fullgraph=True, backend="aot_eager")
model(torch.ones(5, 2, 3))[0].sum().backward()
"""
    code, _, err = python(source, *RUN, "--report", "program.py")
    assert code == 0 and "Warning" not in err


def test_report_without_recurrent_calls(python):
    code, _, err = python("exit(3)", *RUN, "--report", "program.py")
    assert code == 3 and "none of torch.nn's recurrent layers or cells ran" in err


@pytest.mark.slow
@pytest.mark.parametrize("outside", [True, False])
def test_each_rank_under_torchrun(python, outside):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    source = "import os; os.write(1, f\"{os.environ['RANK']}{fused()} \".encode())"
    code, out, _ = python(source, *(RUN + torchrun if outside else torchrun + RUN), "program.py")
    assert (code, sorted(out.split())) == (0, ["0True", "1True"])


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--report"], ["--reprot", "program.py"]])
def test_bad_command_lines(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert re.search("needs a script|unrecognized arguments: --reprot", capsys.readouterr().err)


@posix
@pytest.mark.parametrize(
    "send", ["os.kill(os.getppid(), 2)", "os.killpg(0, 2)"], ids=["pid", "group"]
)
def test_sigint_reaches_the_program_once_under_report(python, send):
    source = f"""
import os, signal, time
received = []
signal.signal(signal.SIGINT, lambda *_: received.append(1))
time.sleep(0.2)
{send}
deadline = time.monotonic() + 60
while not received and time.monotonic() < deadline:
    time.sleep(0.01)
time.sleep(0.5)
print(len(received))
"""
    code, out, err = python(source, *RUN, "--report", "program.py", start_new_session=True)
    assert (code, out) == (0, "1\n") and "seqext: none" in err


@posix
def test_program_dies_with_a_killed_launcher(python):
    source = (
        "import os, time; time.sleep(0.2); os.kill(os.getppid(), 9); time.sleep(20); print('alive')"
    )
    assert python(source, *RUN, "--report", "program.py")[:2] == (-signal.SIGKILL, "")


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize("options", [[], ["--report"]], ids=str)
def test_program_keeps_its_affinity_under_openmp_binding(python, options, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    source = "import os; print(sorted(os.sched_getaffinity(0)))"
    assert python(source, *RUN, *options, "program.py")[1] == f"{sorted(os.sched_getaffinity(0))}\n"


def test_import_hook_passes_every_argument_to_later_finders(python):
    source = """
import sys
class Finder:
    def find_spec(self, name, path, target):
        return None
sys.meta_path.insert(1, Finder())
print(fused())
"""
    assert python(source, *RUN, "program.py") == (0, "True\n", "")


@posix
def test_console_script_on_the_path_runs_fused(python, tmp_path, monkeypatch):
    (script := tmp_path / "bin" / "train-model").parent.mkdir()
    script.write_text(f"#!{sys.executable}\nimport sys\n{FUSED}\nprint(fused(), sys.argv[1:])")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    assert python("", *RUN, "train-model", "-x") == (0, "True ['-x']\n", "")
