"""`python -m seqext`, and that each benchmark runs and checks its results."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import import_onnxruntime, without_direct_entry

import seqext
from seqext._cli.commands import main
from seqext._cli.workload import Workload
from seqext._ops import library as op_library

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))


def python(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")


@pytest.fixture
def wrong_kernels(monkeypatch):
    forward = op_library.forward_op
    monkeypatch.setattr(op_library, "forward_op", lambda *args: [y * 1.01 for y in forward(*args)])
    with without_direct_entry():
        yield


def test_info():
    assert f"cpu_isa: {seqext.build_info()['cpu_isa']}\n" in python("seqext", "info")


def test_output_that_windows_redirects(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "LSTM 3→4" in python("seqext", "bench", "--input=3", "--hidden=4", "--steps=2")


def test_check_passes(device, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["check", "--device", device])
    assert capsys.readouterr().out.count(", ok") == 4


def test_check_fails_on_wrong_results(wrong_kernels, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--device", "cpu"])
    assert re.search("float32.*FAILED on", capsys.readouterr().out)


def test_bench(capsys):
    main(["bench", "--module", "GRU", "--hidden", "8", "--steps", "3", "--feed", "packed"])
    errors = re.findall(r"ms, [\d.]+x; results differ by (\S+)", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hidden 0", "at least 1"),
        ("--device nowhere", "can't use nowhere"),
        ("--module GRU --proj-size 2", "only supported for LSTM"),
        ("--module GRUCell --layers 2", "none of the options"),
    ],
)
def test_bench_explains_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err


def test_streaming_benchmark_prints_its_row():
    import_onnxruntime()
    assert re.search(r"stream-amp .*\d×", python("benchmarks.streaming", "--only", "stream-amp"))


@pytest.mark.parametrize("benchmark_name", ["run", "frozen", "options", "enabled"])
def test_benchmark_prints_its_row(benchmark_name):
    if benchmark_name == "frozen":
        import_onnxruntime()
    assert re.search(
        r"sine-lstm .*\d×", python(f"benchmarks.{benchmark_name}", "--only", "sine-lstm")
    )


def test_whole_programs_are_compared_with_and_without(wrong_kernels):
    from benchmarks.programs import TOLERANCE, measure

    def setup():
        layer, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3)
        return lambda: [layer(x)[0]]

    assert measure(setup, 1)[2] == pytest.approx(0.01, rel=1e-3) and TOLERANCE < 0.01


def test_suite_needs_a_gpu(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--suite"])
    assert "needs --device cuda" in capsys.readouterr().err


def test_benchmark_rejects_wrong_results(wrong_kernels):
    from benchmarks.run import make_benchmarks

    with pytest.raises(SystemExit, match="seqext differs"):
        make_benchmarks(Workload("GRU", 3, 4, 2, 5), "infer", with_baselines=False)


def test_sweep_draws_every_kind_within_its_cap():
    from benchmarks.sweep import MOST_FLOPS, draw

    generator = random.Random(0)
    drawn = [draw(generator) for _ in range(200)]
    assert all(workload.flops(mode == "train") <= MOST_FLOPS for workload, mode, _ in drawn)
    assert len({workload.module for workload, _, _ in drawn}) == 6
    assert {workload.dtype for workload, _, _ in drawn} >= {torch.float16, torch.float64}
