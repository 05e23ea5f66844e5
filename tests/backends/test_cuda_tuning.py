"""When cuDNN runs, timed plans, and what compilers and graphs may keep.

In the emulator, CPU tensors are mocked as CUDA ones and torch's CPU kernels stand in for cuDNN.
"""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from cuda_support import BOTH, assert_kernel_variant, mock_cuda_tensors, set_tf32_flags
from emulator import TURING, emulating
from support import Case, OpLog, flatten, needs_cuda, on_reference
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqext
from seqext._backends.cuda import policy, tuning
from seqext._core.inputs import RNNInputs
from seqext._ops import library as op_library
from seqext._runtime.native import native


@pytest.fixture(
    params=[
        pytest.param("cpu", id="emulated", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=needs_cuda),
    ]
)
def cuda_device(request):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(policy, _self_test_results={}, _tuned_choices={}))
        stack.enter_context(set_tf32_flags(False))
        if request.param == "cpu":
            stack.enter_context(mock_cuda_tensors())
            stack.enter_context(emulating())
        yield request.param


@contextlib.contextmanager
def on_cudnn():
    with OpLog() as log, warnings.catch_warnings():
        warnings.simplefilter("error")
        yield
    assert not log.names


def per_step_case(cuda_device, cell_type="LSTM", **fields):
    """float64 has no persistent kernel."""
    arguments = {"num_layers": 2, **BOTH, **fields.pop("arguments", {})}
    return Case(cell_type, dtype=torch.float64, device=cuda_device, arguments=arguments, **fields)


@pytest.mark.parametrize(
    "fields",
    [{}, {"strided": True}, {"packed": True}, {"arguments": {"dropout": 0.5, "bias": False}}],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_cudnn_trains_what_would_launch_at_every_step(cell_type, training, fields, cuda_device):
    case = per_step_case(cuda_device, cell_type, **fields)
    module = case.module().train(training)
    module.load_state_dict(
        {name: x.clone() for name, x in module.state_dict().items()}, assign=True
    )
    addresses = [weight.data_ptr() for weight in module.parameters()]
    with on_reference():
        expected = case.run(module)
    with on_cudnn():
        assert_close(case.run(module, lambda *a: [y.mul_(1) for y in case.apply(*a)]), expected)
    assert [weight.data_ptr() for weight in module.parameters()] == addresses


def test_double_and_batched_backward_bypass_cudnn(cuda_device):
    case = per_step_case(cuda_device)
    module, x = case.module(), case.tensors()[0].requires_grad_()

    def derivatives():
        output = module(x)[0]
        seeds = torch.ones(2, *output.shape).to(output).cumsum(0)
        batched = torch.autograd.grad(output, x, seeds, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return batched, torch.autograd.grad(slope.square().sum(), list(module.parameters()))

    with on_reference():
        expected = derivatives()
    # Under a dispatch mode, as in `on_cudnn`, cuDNN's backward can't take undefined gradients.
    assert module(x)[0].grad_fn.name() == "_CudnnDoubleBackwardBackward"
    assert_close(derivatives(), expected)


def test_checkpoint_repeats_dropout_on_cudnn(cuda_device):
    case = per_step_case(cuda_device, arguments={"dropout": 0.5})
    module, x, actual = case.module(), case.tensors()[0].requires_grad_(), []
    for run in (module, lambda x: checkpoint(module, x, use_reentrant=False)):
        torch.manual_seed(0)
        with on_cudnn():
            actual.append(torch.autograd.grad(run(x)[0].sum(), x))
    assert_close(*actual)


@pytest.mark.parametrize("winner", [tuning.CUDNN, *tuning.CANDIDATES[-2:], tuning.CANDIDATES[1]])
def test_fastest_candidate_is_kept_for_every_length(winner, cuda_device, monkeypatch):
    timed = []

    def seconds(call, choice, device):
        call(choice)
        timed.append(choice)
        return float(choice != winner)

    monkeypatch.setattr(tuning, "measure_seconds", seconds)
    cases = [
        Case("GRU", 5, 40, 3, steps, device=cuda_device, arguments={"num_layers": 2})
        for steps in (9, 14)
    ]
    module = cases[0].module()
    default = cases[0].run(module)
    assert not timed
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert_close(cases[0].run(module), default, rtol=1e-4, atol=1e-5)
    with mock.patch.object(op_library, "forward_op", wraps=op_library.forward_op) as forward:
        cases[1].run(module)
    assert timed == [*tuning.CANDIDATES, tuning.CUDNN]
    choice_bits = native.FLAGS["ranked"] | 7 << native.FLAGS["variant_shift"]
    assert [call.args[1] & choice_bits for call in forward.call_args_list] == [winner] * (
        winner >= 0
    )


def test_timing_cudnn_under_enable_reaches_torchs_kernel(cuda_device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(tuning, "measure_seconds", lambda call, choice, device: call(choice) or 1.0)
    module, x = nn.GRU(5, 40, device=cuda_device), torch.randn(9, 3, 5, device=cuda_device)
    expected = module(x)
    with seqext.enable():
        assert_close(module(x), expected)
    assert list(policy._tuned_choices.values()) == [0]


@needs_cuda
def test_real_timing_gives_right_results(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    case = Case("LSTM", 32, 200, 16, 30, device="cuda", arguments={"num_layers": 2})
    with mock.patch.object(policy, "_tuned_choices", {}), set_tf32_flags(False):
        assert_close(case.run(case.module()), case.run(case.module(nn)), rtol=1e-3, atol=1e-4)
        assert len(policy._tuned_choices) == 1


@needs_cuda
def test_timing_inside_a_reentrant_checkpoint(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    module, x = seqext.GRU(8, 64, device="cuda"), torch.randn(20, 4, 8, device="cuda")
    with mock.patch.object(policy, "_tuned_choices", {}):
        checkpoint(lambda x: module(x)[0], x.requires_grad_(), use_reentrant=True).sum().backward()
        assert len(policy._tuned_choices) == 2


def test_fake_tensors_skip_tuning_and_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(policy, "_passes_self_test", lambda *_: True)
    module = seqext.GRU(3, 9, dtype=torch.float64)
    with FakeTensorMode():
        x = torch.empty(4, 2, 3, dtype=torch.float64, device="cuda")
        weights = [x.new_empty(weight.shape) for weight in module.parameters()]
        assert (
            policy.get_unsupported_reason(RNNInputs(module._get_config(), x, (), weights)) is None
        )


def test_warning_is_not_repeated_after_each_call_of_cudnn(cuda_device):
    case = per_step_case(cuda_device)
    module, x = case.module(), case.tensors()[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        module(x)
        for _ in range(3):
            warnings.warn("the user's", stacklevel=1)
            module(x)
    assert len(caught) == 1


def test_self_test_is_retried_after_out_of_memory(cuda_device):
    module, x = seqext.GRU(3, 9, device=cuda_device), torch.ones(4, 2, 3, device=cuda_device)
    with (
        mock.patch.object(op_library, "backward_op", side_effect=torch.OutOfMemoryError),
        on_cudnn(),
    ):
        expected = module(x)
    module(x)
    with assert_kernel_variant("block", ["forward"]):
        assert_close(module(x), expected)


def test_self_test_suspends_sync_debug_mode(cuda_device):
    module, x = seqext.GRU(3, 9, device=cuda_device), torch.ones(4, 2, 3, device=cuda_device)
    with contextlib.ExitStack() as stack:
        if cuda_device == "cpu":
            modes = [0]
            getter = {"get_sync_debug_mode": lambda: modes[-1], "is_available": lambda: True}
            getter["is_current_stream_capturing"] = lambda: False
            stack.enter_context(
                mock.patch.multiple(torch.cuda, set_sync_debug_mode=modes.append, **getter)
            )
        stack.callback(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode(2)
        module(x)
        assert torch.cuda.get_sync_debug_mode() == 2
        assert cuda_device == "cuda" or modes == [0, 2, 0, 2]
    assert list(policy._self_test_results.values()) == [True]


def test_dynamo_guards_on_the_tf32_switch():
    module = seqext.GRU(3, 4)

    @torch.compile(backend="eager", fullgraph=True)
    def switches(x):
        return x + policy.get_cuda_flags(RNNInputs(module._get_config(), x, (), []))

    with torch._dynamo.config.patch(allow_rnn=True):
        for allowed in (True, False, True):
            with set_tf32_flags(allowed):
                assert switches(torch.zeros(())) == native.FLAGS["tf32"] * allowed


@needs_cuda
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_layer_follows_the_tf32_switch(mode):
    module, x = seqext.GRU(40, 40, device="cuda"), torch.randn(4, 3, 40, device="cuda")
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled, actual = torch.compile(module, mode=mode, fullgraph=True), []
        for allowed in (True, False, True):
            with set_tf32_flags(allowed):
                actual.append(module(x)[0])
                assert torch.equal(compiled(x)[0], actual[-1])
    assert not torch.equal(*actual[:2])


@pytest.mark.parametrize(
    "fields", [{"packed": True}, {"call": {"lengths": [4, 2, 1]}}, {}], ids=str
)
def test_calls_with_lengths_on_the_host_stay_out_of_inductors_graphs(fields, cuda_device):
    class Tags(OpLog):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace.startswith("seqext"):
                self.names.append(torch.Tag.cudagraph_unsafe in op.tags)
            return op(*args, **(kwargs or {}))

    case = Case(device=cuda_device, **fields)
    with Tags() as tags:
        case.run(case.module())
    assert tags.names == [bool(fields)] * 2


@needs_cuda
@pytest.mark.parametrize("training", [False, True])
def test_reduce_overhead_uses_each_batchs_lengths(training):
    module, x = seqext.LSTM(5, 20, device="cuda"), torch.randn(6, 3, 5, device="cuda")

    def function(x, lengths):
        return module(x.sin(), lengths=lengths)[0].cos()

    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True), torch.set_grad_enabled(training):
        compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
        for i in range(6):
            actual = []
            for f in (compiled, function):
                y = f(x, torch.tensor([6, i, 6 - i]))
                actual.append(
                    [
                        y.clone(),
                        *(torch.autograd.grad(y.sum(), module.weight_hh_l0) if training else ()),
                    ]
                )
            assert_close(*actual)


@pytest.mark.parametrize("fields", [{"packed": True}, {"call": {"lengths": [4, 4, 4]}}], ids=str)
def test_graph_capture_rejects_lengths(fields, cuda_device):
    case = Case(device=cuda_device, state=False, **fields)
    module, x = case.module(), case.tensors()[0]
    if case.packed:
        x = nn.utils.rnn.pack_padded_sequence(x, [4, 2, 1])
    flatten(module(x, **case.call))
    capture = (
        torch.cuda.graph(torch.cuda.CUDAGraph())
        if cuda_device == "cuda"
        else emulating(replay=True)
    )
    with capture, pytest.raises(RuntimeError, match="CUDA graph can't hold"):
        module(x, **case.call)


@pytest.mark.emulated
@pytest.mark.parametrize("arguments", [{"proj_size": 6}, {"layer_norm": True}], ids=str)
def test_bfloat16_asks_turing_for_no_float32_results(arguments):
    with emulating("per_step", **TURING), assert_kernel_variant("per_step"):
        Case("LSTM", 5, 19, dtype=torch.bfloat16, arguments=arguments).check_against_reference()
