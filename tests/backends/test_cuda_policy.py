"""What runs for a CUDA tensor. The emulator runs CPU tensors that are mocked as CUDA ones."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from cuda_support import assert_kernel_variant, mock_cuda_tensors, set_tf32_flags
from emulator import emulating
from support import CELL_TYPES, DTYPES, Case, OpLog
from torch import nn
from torch._subclasses import FakeTensorMode

import seqext
from seqext._backends.cuda import policy
from seqext._backends.cuda.self_test import compare_with_reference
from seqext._core import autocast
from seqext._core.inputs import RNNInputs
from seqext._ops import library as op_library
from seqext._ops.encoding import KERNEL_VARIANTS, decode_config
from seqext._runtime import cuda_library, precision
from seqext._runtime.native import native

CPU = torch.device("cpu")
CELL_INDEX = {name: index for index, name in enumerate(native.CELL_NAMES[:4])}
LAYER_NORM, PROJECTION, STEP = (
    native.FLAGS["layer_norm"],
    native.FLAGS["projection"],
    native.FLAGS["step"],
)


@pytest.fixture
def mock_cuda():
    with mock_cuda_tensors():
        yield


@contextlib.contextmanager
def warns_once(match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(w.message) for w in caught if "seqext" in str(w.message))
    assert "PyTorch's path" in message and match in message


def assert_runs_as_torch(case):
    with OpLog() as log:
        fused_module = case.run(case.module())
    assert not log.names
    torch.testing.assert_close(fused_module, case.run(case.module(nn)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "record, cuda, match",
    [
        ({"archs": [], "cause": "A", "install_hint": "do B"}, "13.0", "since A. To get them, do B"),
        ({"archs": ["sm_90"], "cuda": "13.0"}, "12.8", "CUDA_HOME to a CUDA 12 toolkit"),
        ({"archs": ["sm_90"], "cuda": "13.0"}, None, "isn't built for CUDA"),
        ({"archs": ["sm_90"], "cuda": "13.0"}, "13.1", "can't be loaded"),
    ],
)
def test_without_the_library(record, cuda, match, mock_cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_library, "read_build_record", lambda: record)
    monkeypatch.setattr(cuda_library, "PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(cuda_library, "get_library", cuda_library.get_library.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with warns_once(match):
        for cell_type in CELL_TYPES:
            assert_runs_as_torch(Case(cell_type, packed=True, arguments={"num_layers": 2}))
            assert_runs_as_torch(Case(cell_type, cell=True))
            assert_runs_as_torch(Case(cell_type, cell=True, state=False, arguments={"bias": False}))
        # PyTorch has no options, so those take the reference.
        output = seqext.GRU(2, 3, layer_norm=True)(torch.ones(4, 2, 2), lengths=[4, 1])[0]
    assert output[:, 0].all() and not output[1:, 1].any()


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [*DTYPES, "tf32"], ids=str)
@pytest.mark.parametrize("cell", CELL_INDEX.values(), ids=list(CELL_INDEX))
def test_self_test_accepts_correct_kernels(cell, dtype):
    tf32, config = dtype == "tf32", decode_config(cell)
    dtype = torch.float32 if tf32 else dtype
    with emulating():
        before = policy.get_call_counts()
        compare_with_reference(CPU, dtype, config, tf32)
        ran = {key for key, count in policy.get_call_counts().items() if count > before[key]}
        config = config.replace(layer_norm=True, has_projection=cell == CELL_INDEX["LSTM"])
        compare_with_reference(CPU, dtype, config, tf32)
    assert len(ran) == 2 * (2 if dtype == torch.float64 else len(KERNEL_VARIANTS) - 1)


@pytest.mark.emulated
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_self_test_falls_back_on_wrong_results(factor, mock_cuda):
    with emulating():
        backward = op_library.backward_op

        def spoiled(*arguments):
            *right, last = backward(*arguments)
            return [*right, last * factor]

        with mock.patch.object(op_library, "backward_op", spoiled), warns_once("differs from"):
            assert_runs_as_torch(Case())
            assert_runs_as_torch(Case("GRU"))


@pytest.mark.emulated
def test_self_test_falls_back_on_launch_error(mock_cuda):
    with emulating(short_global=1), warns_once("TORCH_CUDA_ARCH_LIST"):
        assert_runs_as_torch(Case())


@pytest.mark.emulated
def test_self_test_runs_once_isolated_and_outside_capture(mock_cuda):
    module, x = seqext.GRU(3, 9), torch.ones(4, 2, 3)
    with emulating():
        with (
            mock.patch.object(policy, "_is_capturing", lambda: True),
            warns_once("before you capture"),
        ):
            assert_runs_as_torch(Case("GRU"))
        assert not policy._self_test_results
        random_state = torch.get_rng_state()
        with torch.inference_mode(), OpLog() as log:
            module(x)
        assert log.names == ["forward"] and list(policy._self_test_results.values()) == [True]
        assert torch.equal(torch.get_rng_state(), random_state)
        with assert_kernel_variant("block", ["forward"]):
            module(x)


@pytest.mark.emulated
def test_self_test_ignores_the_default_device():
    """`torch.set_default_tensor_type` changes it for every thread."""
    with emulating(), torch.device("meta"):
        compare_with_reference(CPU, torch.float32, decode_config(CELL_INDEX["LSTM"]), False)


@pytest.mark.emulated
def test_self_test_runs_after_the_main_thread_has_ended(mock_cuda):
    """As in a server whose threads outlive it. Executors then refuse work."""
    with emulating(), mock.patch("concurrent.futures.thread._shutdown", True):
        seqext.GRU(3, 9)(torch.ones(4, 2, 3))
    assert list(policy._self_test_results.values()) == [True]


@pytest.mark.emulated
def test_cudnn_gets_only_plain_calls_that_would_launch_at_every_step(mock_cuda):
    def ours(grad=False, steps=3, dtype=torch.float64, lengths=None, **arguments):
        module = seqext.LSTM(3, 9, dtype=dtype, **arguments)
        with torch.set_grad_enabled(grad), OpLog() as log:
            module(torch.ones(steps, 2, 3, dtype=dtype), lengths=lengths)
        return bool(log.names)

    with emulating():
        assert not ours()
        assert not ours(steps=1, batch_first=True)
        assert ours(dtype=torch.float32)
        assert not ours(grad=True)
        assert ours(steps=1)
        assert ours(lengths=[1, 2])
        assert ours(zoneout=0.1)


@pytest.mark.emulated
@pytest.mark.parametrize("steps, expected", [(65_535, True), (65_536, False)])
def test_cudnn_gets_no_more_steps_than_it_accepts(steps, expected, mock_cuda):
    module, x = seqext.LSTM(3, 9, dtype=torch.float64), torch.empty(steps, 3, dtype=torch.float64)
    with emulating(), torch.no_grad():
        request = RNNInputs(module._get_config(), x[:, None], (), list(module.parameters()))
        assert bool(policy.get_unsupported_reason(request)) == expected


@pytest.mark.parametrize("strict", [True, False])
def test_exported_program_leaves_the_precision_to_whoever_runs_it(strict, monkeypatch):
    monkeypatch.setattr(policy, "_run_self_test", lambda *key: True)
    module = seqext.GRUCell(3, 9, bias=False)
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda")
        for name, weight in module._parameters.items():
            if weight is not None:
                setattr(module, name, nn.Parameter(torch.empty(weight.shape, device="cuda"), False))
    with set_tf32_flags(True):
        graph = torch.export.export(module, (x,), strict=strict).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.seqext.stack.default)
    assert not node.args[1] & native.FLAGS["tf32"]


@pytest.mark.emulated
def test_stack_op_selects_a_backend_in_inference_mode(mock_cuda):
    weights, mode = list(seqext.GRUCell(3, 9, bias=False).parameters()), CELL_INDEX["GRU"] | STEP
    with emulating(), torch.inference_mode():
        torch.ops.seqext.stack([torch.ones(2, 3), *weights], mode | native.FLAGS["tf32"], 0.0, 1.0)
    assert policy._self_test_results == {(CPU, torch.float32, CELL_INDEX["GRU"], False): True}


def test_tf32_follows_torchs_flag():
    with set_tf32_flags(False):
        assert not precision.allows_tf32(False) and not precision.allows_tf32(True)
        torch.backends.cudnn.rnn.fp32_precision = "tf32"
        assert precision.allows_tf32(False) and not precision.allows_tf32(True)
        torch.backends.cudnn.rnn.fp32_precision = "ieee"
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert not precision.allows_tf32(False) and precision.allows_tf32(True)


def test_tf32_override_is_read_at_each_call(monkeypatch):
    with set_tf32_flags(True):
        assert precision.gpu_layers and precision.gpu_cells
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert not precision.gpu_layers and not precision.gpu_cells


@pytest.mark.emulated
@pytest.mark.parametrize("library", [seqext, nn], ids=["module", "enable"])
@pytest.mark.parametrize(
    "hidden, expected_log", [(9, ["forward"]), (2100, [])], ids=["fused", "cudnn"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layer_returns_cudnns_autocast_dtype(
    library, hidden, expected_log, dtype, mock_cuda, monkeypatch
):
    monkeypatch.setattr(autocast, "CUDNN_IS_ALWAYS_FLOAT16", dtype is torch.float16)
    monkeypatch.setattr(policy, "_has_bfloat16", lambda device: True)
    module = library.RNN(3, hidden)
    with emulating(), seqext.enable(), torch.autocast("cpu"), torch.no_grad(), OpLog() as log:
        results = module(torch.ones(2, 1, 3))
    assert log.names == expected_log
    if library is seqext or log.names:  # otherwise torch's CPU kernel stands in for cuDNN
        assert {y.dtype for y in results} == {dtype}


@pytest.mark.emulated
@pytest.mark.parametrize(
    "changes, expected",
    [
        ({}, True),
        ({"cell_type": "RNN", "hidden": 512}, True),
        ({"cell_type": "RNN", "hidden": 896, "rows": 96}, False),
        ({"cell_type": "GRU"}, False),
        ({"dtype": torch.bfloat16}, False),
        ({"hidden": 128}, False),
        ({"hidden": 264}, False),
        ({"input": 64}, False),
        ({"rows": 12}, False),
        ({"rows": 136}, False),
        ({"arguments": {"num_layers": 2}}, False),
        ({"arguments": {"bidirectional": True}}, False),
        ({"arguments": {"layer_norm": True}}, False),
        ({"gpu": (8, 6, 132)}, False),
        ({"gpu": (8, 9, 76)}, False),
    ],
    ids=str,
)
def test_cudnn_gets_the_layers_of_its_persistent_float16_kernel(changes, expected, mock_cuda):
    fields = {
        "input": 128,
        "hidden": 256,
        "rows": 16,
        "steps": 64,
        "dtype": torch.float16,
    } | changes
    major, minor, sm_count = fields.pop("gpu", (9, 0, 132))
    device = mock.Mock(major=major, minor=minor, multi_processor_count=sm_count)
    case = Case(**fields)
    module = case.module()
    request = RNNInputs(module._get_config(), case.tensors()[0], (), list(module.parameters()))
    with (
        emulating(processors=132),
        mock.patch.object(policy, "_passes_self_test", lambda *_: True),
        mock.patch.object(torch.cuda, "get_device_properties", lambda index: device),
    ):
        assert bool(policy.get_unsupported_reason(request)) == expected


@pytest.mark.emulated
def test_capture_without_a_warm_up_rejects_packed_input(mock_cuda):
    x = nn.utils.rnn.pack_sequence([torch.ones(2, 3)])
    with (
        emulating(),
        mock.patch.object(policy, "_is_capturing", lambda: True),
        pytest.warns(UserWarning, match="before you capture"),
        pytest.raises(RuntimeError, match="lengths or packed input"),
    ):
        seqext.GRU(3, 4)(x)
