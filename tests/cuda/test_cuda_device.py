"""What only a GPU can show: streams, graphs, no waiting for the device, and repeatable bits."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from cuda_support import BOTH, assert_kernel_variant, on_gpu, set_tf32_flags
from support import CELL_TYPES, DTYPES, Case, OpLog, flatten, needs_cuda
from torch import nn

import seqext
from seqext._backends.cuda import policy
from seqext._backends.cuda.self_test import compare_with_reference
from seqext._ops.encoding import KERNEL_VARIANTS, decode_config
from seqext._runtime import cuda_library
from seqext._runtime.native import native

pytestmark = needs_cuda


@pytest.fixture(params=KERNEL_VARIANTS)
def step(request):
    """A function of a static input that runs forward and backward, and that input.

    A named variant gets 8 processors. Under "any" a large layer has the whole chip, where faults of
    memory ordering are likeliest to show.
    """
    variant, single = request.param, request.param == "single_step"
    if variant == "cluster" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("the GPU has no clusters")
    case = Case("LSTM", 24, 512 if variant == "any" else 72, 19, 1 if single else 50, device="cuda")
    case.arguments = {} if single else BOTH
    module, x = case.module(), case.tensors()[0].requires_grad_()
    # A graph can't hold lengths.
    lengths = None if single or "graph" in request.node.name else torch.arange(19) * 7 % 51

    def run():
        results = flatten(module(x, lengths=lengths))
        loss = sum(result.square().sum() for result in results)
        grads = torch.autograd.grad(loss, [x, *module.parameters()])
        return [tensor.detach() for tensor in (*results, *grads)]

    with (
        on_gpu(variant, tf32=True),
        nullcontext() if variant == "any" else assert_kernel_variant(variant),
    ):
        yield run, x


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype, tf32",
    [*((dtype, False) for dtype in DTYPES), (torch.float32, True)],
    ids=str,
)
def test_first_use_comparison_passes(dtype, tf32):
    cuda_library.get_library()
    for variant in (
        *range(len(CELL_TYPES)),
        native.FLAGS["layer_norm"] | native.FLAGS["projection"],
    ):
        compare_with_reference(torch.device("cuda", 0), dtype, decode_config(variant), tf32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hidden, rows", [(256, 16), (512, 64), (1024, 16)])
def test_layer_that_fills_the_chip(hidden, rows, dtype):
    with on_gpu():
        Case("LSTM", 32, hidden, rows, 20, dtype=dtype, device="cuda").check_against_torch()


def test_repeats_bit_for_bit(step):
    run, _ = step
    first = run()
    for _ in range(50):
        assert_same_bits(run(), first)


def test_uses_the_current_stream_and_never_waits(step):
    run, x = step
    values = x.detach().clone()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        expected = run()
        run()  # leaves the allocator with all that another run needs
        x.data.fill_(torch.nan)
        torch.cuda._sleep(2_000_000_000)
        x.data.copy_(values)
        (slept := torch.cuda.Event()).record()
        actual = run()
        assert not slept.query()
        assert_same_bits(actual, expected)


def test_graph_replays_with_new_values(step):
    run, x = step
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        static = run()
    for _ in range(3):
        x.data.normal_()
        graph.replay()
        assert_same_bits(static, run())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current():
    with on_gpu():
        Case(hidden=40, device="cuda:1").check_against_torch()
    assert torch.cuda.current_device() == 0


def test_capture_without_a_warm_up_runs_no_unchecked_kernel():
    module, x = nn.GRU(8, 32, device="cuda"), torch.randn(5, 3, 8, device="cuda")
    fused, graph = seqext.convert(copy.deepcopy(module)), torch.cuda.CUDAGraph()
    with torch.no_grad(), mock.patch.object(policy, "_self_test_results", {}):
        expected, before = module(x)[0], policy.get_call_counts()
        with pytest.warns(UserWarning, match="before you capture"), torch.cuda.graph(graph):
            actual = fused(x)[0]
    graph.replay()
    assert policy.get_call_counts() == before
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cell", [False, True])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
def test_autocast_dtypes_are_torchs(cell_type, cell, dtype):
    case = Case(cell_type, cell=cell, device="cuda")
    with torch.autocast("cuda", dtype):
        expected = case.apply(case.module(nn), *case.tensors())
        for library in (seqext, nn):
            with seqext.enable(), OpLog() as log:
                actual = case.apply(case.module(library), *case.tensors())
            assert log.names == ["forward"]
            torch.testing.assert_close(actual, expected, rtol=0, atol=0.05)


def test_tf32_override_set_after_import_gives_float32(monkeypatch):
    case = Case(hidden=64, device="cuda")
    with on_gpu():
        expected = case.run(case.module())
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        with set_tf32_flags(True):
            assert_same_bits(case.run(case.module()), expected)


def test_layer_of_cudnns_persistent_kernel_goes_to_cudnn():
    device = torch.cuda.get_device_properties()
    if device.major < 8 or device.minor == 6 or device.multi_processor_count < 98:
        pytest.skip("torch doesn't pick that kernel on this GPU")
    case = Case("LSTM", 128, 256, 16, 20, dtype=torch.float16, device="cuda")
    with OpLog() as log:
        actual = case.run(case.module())
    assert not log.names
    torch.testing.assert_close(actual, case.run(case.module(nn)))
