"""Activations, rounding, special values and memory, on every instruction set."""

import contextlib
import ctypes
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import CELL_TYPES, DTYPES, Case, flatten, make_module
from torch.testing import assert_close

import seqext
from seqext._runtime.native import native

HALVES = DTYPES[2:]
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


def zeroed(module):
    for parameter in module.parameters():
        parameter.data.zero_()
    return module


def activate(name, values):
    """The kernels' own activation, fed through a bias since a product would turn inf into NaN.

    A GRU whose candidate is 0 turns h = 1 into z.
    """
    size, like = 127, {"dtype": values.dtype}
    cell = zeroed((seqext.RNNCell if name == "tanh" else seqext.GRUCell)(1, size, **like))
    bias = cell.bias_ih.data[size * (name == "sigmoid") :]
    x, h, results = torch.zeros(1, 1, **like), torch.ones(1, size, **like), []
    with torch.no_grad():
        for part in values.split(size):
            bias[: len(part)] = part
            results.append(cell(x, h)[0, : len(part)])
    return torch.cat(results)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def sweep(dtype):
    """Every finite value of a half type; else all magnitudes, most densely where curves bend."""
    if dtype in HALVES:
        return every_value(dtype)[every_value(dtype).isfinite()]
    info = torch.finfo(dtype)
    ends = np.log2([info.tiny, info.max / 2, 1e-4, -1.1 * np.log(info.tiny)])
    sizes = torch.cat(
        [
            torch.logspace(*ends[:2], 4000, base=2, dtype=torch.float64),
            torch.logspace(*ends[2:], 20_000, base=2, dtype=torch.float64),
            torch.rand(20_000, dtype=torch.float64) * 20,
        ]
    )
    return torch.cat([sizes, -sizes]).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_activation(name, dtype, isa):
    x = sweep(dtype)
    y = activate(name, x).double().numpy()
    wide = x.double().numpy().astype(np.longdouble)
    with np.errstate(over="ignore"):
        exact_value = np.tanh(wide) if name == "tanh" else 1 / (1 + np.exp(-wide))
    info = torch.finfo(dtype)
    ulp = np.ldexp(info.eps / 2, np.frexp(np.maximum(abs(exact_value), info.tiny).astype(float))[1])
    # What is too small for a normal number of the arithmetic type is flushed to zero.
    flushed = torch.finfo(torch.promote_types(dtype, torch.float32)).tiny
    error = np.where(
        (abs(exact_value) <= flushed * 1.001) & (y == 0), 0, abs(y - exact_value) / ulp
    )
    assert error.max() <= (0.51 if dtype in HALVES else 4), f"at {x[error.argmax()]}"
    low = -1 if name == "tanh" else 0
    assert (y.min(), y.max()) == (low, 1)

    special = torch.tensor(
        [torch.nan, torch.inf, info.max, 40, 0, -800, -info.max, -torch.inf] * 17, dtype=dtype
    )
    expected = torch.tensor([torch.nan, 1, 1, 1, (low + 1) / 2, low, low, low] * 17)
    assert_close(activate(name, special), expected.to(dtype), **EXACT)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_open_gate_holds_its_state_for_100_000_steps(cell_type, dtype, device):
    module = zeroed(make_module(seqext, cell_type, 1, 5, dtype=dtype, device=device))
    module.bias_ih_l0.data[5:10] = 40  # the forget gate, or the update gate
    state = torch.randn(1, 5).to(device, dtype)
    x = torch.zeros(100_000, 1, dtype=dtype, device=device)
    with torch.no_grad():
        final = flatten(module(x, (state, state) if cell_type == "LSTM" else state))[-1]
    assert torch.equal(final, state)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_value_survives(dtype, isa):
    cell = zeroed(seqext.LSTMCell(1, 19, dtype=dtype))
    cell.bias_ih.data[19:38] = 100
    c = every_value(dtype).repeat(2)[: 3450 * 19].view(-1, 19)
    actual = cell(c.new_zeros(len(c), 1), (torch.zeros_like(c), c))[1]
    assert_close(actual, c.masked_fill(c.float().abs() < 2.0**-126, 0), **EXACT)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_results_round_as_torch_does(dtype, isa):
    """Every tie between neighbouring values, and just either side of it, as an exact sum."""
    values = every_value(dtype)
    values = values[values.isfinite() & (values.float().abs() > 2.0**-100)]
    gaps = values - (values.view(torch.int16) - 1).view(dtype)
    terms = torch.cat([torch.stack([values, gaps, gaps * side], 1) for side in (-1, 0, 1)])
    factors = torch.tensor([[1], [0.5], [2.0**-9]])
    # The gradient of the input takes either sign, which relu's output can't.
    cell = zeroed(seqext.RNNCell(1, 3, nonlinearity="relu", dtype=dtype))
    cell.weight_ih.data[:], cell.bias_ih.data[:] = factors, 1
    x = torch.zeros(len(terms), 1, dtype=dtype, requires_grad=True)
    (actual,) = torch.autograd.grad(cell(x), x, terms)
    assert_close(actual, (terms.double() @ factors.double()).float().to(dtype), **EXACT)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("shape", [(3, 2, 37, 3), (21, 37, 9, 3)], ids=str)
def test_nan_stays_in_its_row(shape, layer_norm, dtype, isa):
    arguments = {"num_layers": 2, "bidirectional": True, "layer_norm": layer_norm}
    for cell_type in CELL_TYPES:
        case = Case(cell_type, *shape, dtype=dtype, arguments=arguments)
        module, others = case.module(), torch.arange(case.rows) != 4
        runs = []
        for value in (0.0, torch.nan):
            leaves = case.tensors()
            leaves[0][1, 4, 2] = value
            results = case.apply(module, *(leaf.requires_grad_() for leaf in leaves))
            grads = torch.autograd.grad(results, leaves, [y.detach() for y in results])
            runs.append([tensor[:, others] for tensor in (*results, *grads)])
        assert all(tensor[:, 4].isnan().all() for tensor in (*results, grads[0]))
        assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1e30, torch.inf])
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_huge_input_saturates_the_gates(cell_type, size, isa):
    case = Case(cell_type, 1, 19)
    x = case.tensors()[0].sign() * size
    expected = case.module(torch.nn).double()(x.double())
    assert_close(case.module()(x), expected, check_dtype=False, rtol=0, atol=1e-6)


DENORMAL = 1 << 20  # the bits of a float32


def denormals(*shape):
    return torch.full(shape, DENORMAL, dtype=torch.int32).view(torch.float32)


def keeps_denormals():
    """For each element of a product that all of torch's threads share."""
    return (denormals(1 << 19) * 2).view(torch.int32) == 2 * DENORMAL


@pytest.mark.parametrize("threads", [1, 4])
def test_denormals_are_flushed_only_inside_the_kernels(threads, isa):
    torch.set_num_threads(threads)
    assert keeps_denormals().all()
    native.force_plan(native.Plan(1, threads, 1, 8, 1, *[native.Strategy.packed] * 2))
    module = zeroed(seqext.RNN(1, 1, nonlinearity="relu"))
    module.weight_ih_l0.data[:] = 1
    assert not module(denormals(2, 16, 1))[0].view(torch.int32).any()
    x = torch.ones(2, 16, 1, requires_grad=True)
    module(x)[0].backward(denormals(2, 16, 1))
    assert native.get_last_plan().row_groups == threads
    assert not x.grad.view(torch.int32).any()
    assert keeps_denormals().all()


def test_serial_workers_flush_denormals_and_restore_the_mode():
    native.force_plan(native.Plan(1, 1, 3, 8, 1, *[native.Strategy.packed] * 2))
    module = zeroed(seqext.RNN(1, 200, nonlinearity="relu"))
    module.weight_ih_l0.data[:] = 1
    native.force_threads(native.ExecutionMode.serial)
    with torch.no_grad():
        output = module(denormals(3, 2, 1))[0]
    assert (native.get_last_plan().threads_per_group, native.get_last_execution_mode().name) == (
        3,
        "serial",
    )
    assert not output.view(torch.int32).any() and keeps_denormals().all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_callers_own_flags_are_ignored_and_kept():
    torch.set_num_threads(1)  # a thread that started now would inherit the flags
    case = Case("LSTM", 9, 19)
    module, x = case.module(), case.tensors()[0]
    expected = module(x)
    libm, upward = ctypes.CDLL("libm.so.6"), {"x86_64": 0x800, "aarch64": 0x400000}
    with contextlib.ExitStack() as restore:
        restore.callback(libm.fesetround, 0)
        restore.callback(torch.set_flush_denormal, False)
        assert torch.set_flush_denormal(True) and not libm.fesetround(upward[platform.machine()])
        actual = module(x)
        assert torch.tensor(1.0) + 1e-20 > 1
        assert not keeps_denormals().any()
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_backward_keeps_at_most_six_floats_a_unit_and_token(cell_type, bidirectional, device):
    module = make_module(seqext, cell_type, 10, 24, bidirectional=bidirectional, device=device)
    x = torch.randn(50, 7, 10, device=device, requires_grad=True)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(x)
    for given in (x, *module.parameters()):
        saved.pop(given.data_ptr(), None)
    assert 0 < sum(saved.values()) <= 6 * 4 * 24 * 50 * 7 * (1 + bidirectional)


# Prints, for each call, the megabytes by which it raised the process's peak, less its output.
PEAK_MEMORY = """
import re, torch, seqext
def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
x, reset = torch.ones(40_000, 8, 32), torch.zeros(40_000, 8, dtype=torch.bool)
for module, options in [
    (seqext.LSTM(32, 32), {}),
    (seqext.GRU(32, 32, bidirectional=True, batch_first=True), {}),
    (seqext.LSTM(32, 48, proj_size=32, layer_norm=True, zoneout=0.1), {"reset": reset}),
    (seqext.RNN(32, 32), {"lengths": [40_000] * 7 + [9]}),
]:
    with torch.no_grad():
        module.eval()(x[:500])
        open("/proc/self/clear_refs", "w").write("5")
        before = megabytes("VmRSS")
        output = module(x.transpose(0, 1) if module.batch_first else x, **options)[0]
    print(megabytes("VmHWM") - before - output.nbytes / 2**20)
    del output
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_inference_needs_only_its_output_and_a_bounded_workspace():
    """One more float for each unit and token would be 39 MB."""
    printed = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY], text=True)
    growth = [float(line) for line in printed.split()]
    assert len(growth) == 4 and all(abs(megabytes) < 10 for megabytes in growth), growth
