"""Unedited programs of the real libraries under `python -m seqext run --report`, and profilers."""

import re
import subprocess
import sys

import pytest
import torch
from support import count_cpu_calls

import seqext

pytestmark = pytest.mark.slow

# Each imports its library first, so the library is what imports torch.
PROGRAMS = {
    "keras": """
import keras, numpy
class Cell(keras.layers.SimpleRNNCell): pass
layers = [keras.layers.GRU(4, return_sequences=True), keras.layers.RNN(Cell(2), name="custom")]
layers.insert(0, keras.layers.SimpleRNN(3, "sparsemax", return_sequences=True))
keras.Sequential(layers).predict(numpy.ones((2, 5, 3)), verbose=0)
""",
    "torchrl": """
from torchrl.modules import GRUModule
import tensordict, torch
data = {"x": torch.ones(2, 5, 3), "is_init": torch.eye(2, 5).bool()[..., None]}
options = {"default_recurrent_mode": True, "python_based": True}
GRUModule(3, 4, in_key="x", out_key="y", **options)(tensordict.TensorDict(data, [2, 5]))
""",
    "sb3_contrib": """
from sb3_contrib import RecurrentPPO
RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=8, batch_size=8, device="cpu").learn(8)
""",
}
EXPECTED_ENDINGS = {
    "keras": r"(Keras (GRU 3->4 .* fused|SimpleRNN .* Keras: the step uses `sort`.*)\n){2}"
    r"seqext: these .*\nSequential.custom: its Keras cell Cell .*unroll.*",
    "torchrl": r"TorchRL GRUModule 3->4 +2 +5 +1 .* fused",
    "sb3_contrib": r"sb3-contrib LSTM 4->256 .* fused",
}


@pytest.mark.parametrize("package", PROGRAMS)
def test_report_of_an_unedited_program(package):
    pytest.importorskip(package)
    command = [sys.executable, "-m", "seqext", "run", "--report", "-c", PROGRAMS[package]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"path\n{EXPECTED_ENDINGS[package]}\n$", done.stderr), done.stderr


def count_with_thop(model):
    return pytest.importorskip("thop").profile(model, (torch.ones(1, 5, 3),), verbose=False)[0]


def count_with_ptflops(model):
    options = {"as_strings": False, "print_per_layer_stat": False, "backend": "pytorch"}
    return pytest.importorskip("ptflops").get_model_complexity_info(model, (5, 3), **options)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count_operations", [count_with_thop, count_with_ptflops])
def test_exact_type_profiler_counts_under_enable_and_omits_converted_layers(count_operations):
    def make_model():
        return torch.nn.Sequential(torch.nn.GRU(3, 4))

    expected = count_operations(make_model())
    with seqext.enable(), count_cpu_calls() as get_call_count:
        assert count_operations(make_model()) == expected > 0
        assert get_call_count() == 1
    assert count_operations(seqext.convert(make_model())) == 0
