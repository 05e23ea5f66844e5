"""seqext.enable(): torch.nn's own modules on the kernels, and what stays torch's."""

import inspect
import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import (
    CELL_TYPES,
    Case,
    OpLog,
    assert_uses_fused_op,
    count_cpu_calls,
    each_module,
    flatten,
    make_module,
    needs_torchscript,
)
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import seqext
from seqext._backends import fused
from seqext._backends.aten import bypass_aten_override
from seqext._patch import fused_call

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:LSTM with projections"
)


@pytest.fixture
def get_call_count():
    """Counts forward calls in any thread, with no dispatch mode to change the path."""
    with count_cpu_calls() as get_count:
        yield get_count


def is_enabled():
    with OpLog() as log:
        nn.GRU(2, 2)(torch.randn(3, 2))
    return log.names == ["forward"]


def assert_falls_back_to_torch(compute):
    """The same bits as without `enable`, from no op of ours."""
    expected = compute()
    with seqext.enable(), OpLog() as log:
        actual = compute()
    assert not log.names
    assert_close(actual, expected, rtol=0, atol=0)


def test_switching_and_nesting():
    assert not is_enabled()
    seqext.enable()
    seqext.enable()
    with seqext.enable():
        with seqext.disable():
            assert not is_enabled()
        assert is_enabled()
    assert is_enabled()
    seqext.disable()
    seqext.disable()
    with pytest.raises(KeyError), seqext.enable():
        assert is_enabled()
        raise KeyError
    assert not is_enabled()


@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTMCell])
def test_forward_override_runs_fused_and_is_removed_by_disable(cls, get_call_count):
    torch_module, layer, x = cls.forward, cls(2, 2), torch.randn(3, 1, 2)
    x = x[0] if cls is nn.LSTMCell else x
    with (
        seqext.enable(),
        mock.patch.object(fused_call, "is_compiling", side_effect=AssertionError),
    ):
        kept = layer.forward  # as libraries that wrap a module do
        assert inspect.signature(cls.forward) == inspect.signature(torch_module)
        assert_close(kept(input=x, hx=None), layer(x))
    assert cls.forward is torch_module
    assert_close(kept(x), layer(x), rtol=0, atol=0)
    assert get_call_count() == 2


def test_function_mode_and_a_subclass_still_see_their_calls():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Strict(nn.GRU):
        def check_input(self, *args):
            seen.append(Strict)

    seen, layer, x = [], nn.GRU(2, 2), torch.randn(3, 1, 2)
    with seqext.enable():
        Strict(2, 2)(x)
        with Mode():
            layer(x)
    assert Strict in seen and torch.gru in seen


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@each_module()
def test_every_grad_mode_in_another_thread(case, mode, get_call_count):
    module, tensors = case.module(nn), case.tensors()
    run = mode()(lambda: case.apply(module, *tensors))
    expected = run()
    with seqext.enable(), ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(run).result(), expected)
    assert get_call_count() == 1


def test_switching_while_another_thread_runs():
    module, x, done = nn.LSTMCell(3, 4), torch.randn(2, 3), threading.Event()
    expected = module(x)

    def loop():
        while not done.is_set():
            assert_close(module(x), expected)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        for _ in range(20):
            with seqext.enable():
                done.wait(0.002)
        done.set()
        running.result()


@each_module()
def test_types_and_pickles_stay_torchs(case):
    with seqext.enable(), assert_uses_fused_op():
        module = case.module(nn)
        case.run(module)
        assert b"seqext" not in pickle.dumps(module)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "fields", [{}, {"steps": 1}, {"packed": True}, {"cell": True}, {"arguments": {"proj_size": 3}}]
)
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_autocast_gives_torchs_dtypes(cell_type, fields, state_dtype):
    if "arguments" in fields and cell_type != "LSTM":
        return pytest.skip("only an LSTM has a projection")
    if cell_type == "LSTM" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return pytest.skip("torch's LSTM needs oneDNN's bfloat16")
    case = Case(cell_type, **fields)
    module, (x, *states) = case.module(nn), case.tensors()
    states = [state.to(state_dtype) for state in states]
    with torch.autocast("cpu", torch.bfloat16):
        expected = case.apply(module, x, *states)
        with seqext.enable(), assert_uses_fused_op():
            actual = case.apply(module, x, *states)
    assert_close(actual, expected, atol=0.03, rtol=0.02)
    actual[0].sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in module.parameters())


@pytest.mark.parametrize("autocast", [False, True])
def test_one_large_bfloat16_step_is_left_to_torch(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    cell, x = nn.RNNCell(8, 512, dtype=dtype), torch.randn(129, 8, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        if seqext.build_info()["cpu_isa"] == "avx512_bf16":
            assert_falls_back_to_torch(lambda: cell(x))
        with seqext.enable(), assert_uses_fused_op():
            cell(x[:128])


@each_module(dtype=torch.complex64)
def test_complex_numbers_are_left_to_torch(case):
    expected = case.apply(case.module(nn), *case.tensors())
    with seqext.enable():
        assert_close(case.apply(case.module(nn), *case.tensors()), expected, rtol=0, atol=0)


def test_odd_arguments_that_torch_takes():
    cell, x = nn.GRUCell(3, 4), torch.randn(2, 3)
    broadcast_bias = [torch.randn(4, 3), torch.randn(4, 4), torch.randn(1), torch.randn(1)]
    settings = True, 1, 0.0, False, False, False
    calls = [
        lambda: cell(x.to_sparse()),
        lambda: torch.gru_cell(x, torch.ones(2, 4), cell.weight_ih, cell.weight_hh, cell.bias_ih),
        lambda: torch.rnn_tanh(x[None], torch.ones(1, 2, 4), broadcast_bias, *settings),
    ]
    for call in calls:
        expected = call()
        with seqext.enable():
            assert_close(call(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        {"hx": [torch.zeros(1, 2, 4)]},
        {"input": torch.zeros(5, 2, 3).long()},
        {"input": torch.zeros(0, 2, 3).double()},
        {"input": torch.zeros(5, 2, 9).double()},
        {"params": [torch.zeros(16, 3).double()]},
        {"num_layers": 2},
    ],
    ids=lambda spoil: next(iter(spoil)),
)
def test_errors_are_torchs(spoil):
    arguments = {
        "input": torch.zeros(5, 2, 3).double(),
        "hx": [torch.zeros(1, 2, 4).double()] * 2,
        "params": list(nn.LSTM(3, 4).double().parameters()),
        **dict(has_biases=True, num_layers=1, dropout=0.0, train=False),
        **dict(bidirectional=False, batch_first=False),
    }
    arguments |= spoil
    with pytest.raises((RuntimeError, IndexError)) as expected:
        torch.lstm(**arguments)
    with seqext.enable(), pytest.raises(expected.type) as actual:
        torch.lstm(**arguments)
    assert str(actual.value) == str(expected.value)


@each_module()
def test_modules_errors_are_torchs(case):
    module, (x, *states) = case.module(nn), case.tensors()
    for wrong in [x[..., 1:], *states], [x.float(), *states], [x, *(s[..., 1:] for s in states)]:
        with pytest.raises((RuntimeError, ValueError)) as expected:
            case.apply(module, *wrong)
        with seqext.enable(), pytest.raises(expected.type) as actual:
            case.apply(module, *wrong)
        assert str(actual.value) == str(expected.value)


@each_module()
def test_forward_mode_is_left_to_torch(case):
    module, (x, *states) = case.module(nn), case.tensors()

    def total(x):
        return case.apply(module, x, *states)[0].sum()

    assert_falls_back_to_torch(lambda: func.jvp(total, (x,), (x,)))


def test_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    cell, x, h = nn.RNNCell(3, 4), torch.randn(2, 3), torch.randn(2, 4)
    assert_falls_back_to_torch(lambda: cell(TwoTensor(x, 2 * x), TwoTensor(h, 2 * h)).b)
    with seqext.enable(), assert_uses_fused_op():
        y = cell(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_close(y.as_subclass(torch.Tensor), cell(x))


def test_meta_device():
    with seqext.enable():
        assert nn.GRU(3, 4, device="meta")(torch.empty(5, 2, 3, device="meta"))[0].is_meta


@pytest.mark.parametrize("library", [nn, seqext])
def test_unsupported_call_reaches_torchs_kernel_once(library):
    """As on a GPU where cuDNN is faster, which seqext's modules reach through the same ops."""
    case = Case(arguments={"num_layers": 2, "dropout": 0.5}, dtype=torch.float64)
    module = case.module(library)
    with mock.patch.multiple(
        fused, get_unsupported_reason=lambda _: "no", run=mock.Mock(side_effect=ValueError)
    ):
        assert_falls_back_to_torch(lambda: case.run(module))


def test_bypass_aten_override_reaches_torchs_kernel():
    arguments = torch.randn(2, 3), torch.randn(2, 4), *nn.GRUCell(3, 4).parameters()
    with bypass_aten_override:
        assert_falls_back_to_torch(lambda: torch.gru_cell(*arguments))
    with seqext.enable(), assert_uses_fused_op():
        torch.gru_cell(*arguments)


def targets(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_recorded_graphs_stay_torchs(name):
    module, x = getattr(nn, name)(3, 4), torch.randn(2, 3)

    def record():
        program = torch.export.export(module, (x,))
        graphs = program, program.run_decompositions({}), program.run_decompositions()
        return [targets(each.graph) for each in (*graphs, make_fx(module)(x))], program

    with seqext.enable():
        actual, program = record()
        with assert_uses_fused_op():
            results = program.module()(x)
    assert actual == record()[0]
    assert_close(results, module(x))


@pytest.mark.parametrize("name", ["GRU", "LSTMCell"])
def test_compiled_models_during_and_after(name, get_call_count):
    module, x = getattr(nn, name)(3, 4), torch.randn(2, 3)

    def model(x):
        return flatten(module(x.sin()))[0].cos().sum()

    expected = torch.autograd.grad(model(x), list(module.parameters()))
    for switch in (seqext.enable, seqext.disable):
        torch.compiler.reset()
        with switch():
            loss = torch.compile(model, backend="aot_eager")(x)
            assert_close(torch.autograd.grad(loss, list(module.parameters())), expected)
            with torch.inference_mode():
                assert_close(torch.compile(model, backend="aot_eager")(x), loss.detach())
    assert get_call_count() == 2 * (name == "GRU")  # Dynamo leaves layers out, and compiles cells


@needs_torchscript
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_scripting_a_layer_while_it_is_on(cell_type, get_call_count):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make_module(nn, cell_type, 3, 4)

        def forward(self, x):
            return self.layer(x)[0]

    model, x = Model(), torch.randn(2, 3)
    with seqext.enable():
        scripted = torch.jit.script(model)
        result = scripted(x)
    assert_close(result, model(x))
    assert get_call_count() == 1 and "seqext::" not in str(scripted.inlined_graph)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["GRU", "LSTMCell"])
def test_torchscript_runs_fused_and_stays_torchs(name, get_call_count):
    module, x, file = getattr(nn, name)(3, 4), torch.randn(2, 3), io.BytesIO()
    with seqext.enable():
        made = torch.jit.trace(module, x) if name == "GRU" else torch.jit.script(module)
        torch.jit.save(made, file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        before = get_call_count()
        results = [loaded(x) for _ in range(3)]  # the executor optimises after the first
        flatten(results[-1])[0].sum().backward()
    assert get_call_count() - before == 3 and "seqext::" not in str(loaded.inlined_graph)
    flatten(module(x))[0].sum().backward()
    assert_close(results[-1], module(x))
    assert_close(*([p.grad for p in m.parameters()] for m in (loaded, module)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantize_dynamic():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, x = nn.Sequential(nn.GRUCell(4, 4), nn.LSTM(4, 4)), torch.randn(3, 4)
    model[0].register_forward_hook(lambda module, args, y: y[None])
    assert_falls_back_to_torch(lambda: quantization.quantize_dynamic(model)(x))


def test_importing_changes_nothing_and_exit_is_clean():
    code = """
import torch, seqext
layer, x = torch.nn.GRU(2, 2), torch.randn(3, 1, 2)
print(type(layer(x)[0].grad_fn).__name__)
seqext.enable()
print(type(layer(x)[0].grad_fn).__name__)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert ["Fused" in name for name in done.stdout.split()] == [False, True]
