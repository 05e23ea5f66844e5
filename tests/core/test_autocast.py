"""Under CPU autocast every entry point has torch.nn's dtypes, and at least its accuracy."""

import contextlib
import copy
import itertools

import pytest
import torch
from support import Case, as_hx, assert_uses_fused_op, count_cpu_calls, each_module, flatten
from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqext
from seqext._cli.workload import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
each_case = each_module(dtype=torch.float32, steps=1, hidden=32, rows=2)
each_entry_point = pytest.mark.parametrize("library", [seqext, nn], ids=["module", "enable"])
CASES = [
    Case(cell_type, cell=cell) for cell_type in ("LSTM", "GRU", "RNN") for cell in (False, True)
]
CASES += [Case(packed=True), Case(arguments={"proj_size": 3}), Case("GRU", rows=30, steps=10)]


@contextlib.contextmanager
def run_fused(library):
    """Under inference mode a dispatch mode sees aten's op and not ours, so this counts calls."""
    switch = seqext.enable() if library is nn else contextlib.nullcontext()
    with switch, count_cpu_calls() as get_call_count:
        yield
    assert get_call_count()


def run_loop(case, module):
    (x, *states), total = case.tensors(), 0
    for _ in range(5):
        results = flatten(module(x, as_hx(states)))
        states, total = results[-len(states) :], total + results[0].float().sum()
    return total


@each_entry_point
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_result_dtypes_are_torchs(case, low, onednn, library):
    module, baseline = case.module(library), case.module(nn)
    tensors = case.tensors()
    for count in (1, len(tensors)):
        for dtypes in itertools.product([torch.float32, low], repeat=count):
            arguments = [x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=False)]
            with torch.autocast("cpu", low), torch.backends.mkldnn.flags(onednn, allow_tf32=None):
                with run_fused(library):
                    actual = case.apply(module, *arguments)
                try:
                    expected = case.apply(baseline, *arguments)
                except RuntimeError:  # oneDNN lacks this dtype on this CPU
                    assert onednn and {y.dtype for y in actual} == {low}
                    continue
            assert_close(actual, expected, rtol=0, atol=0.05)


@each_entry_point
@pytest.mark.parametrize("steps", [None, 1, 2, 400], ids="steps={}".format)
def test_cell_state_accumulates_small_increments(steps, library):
    module = library.LSTM(1, 1) if steps else library.LSTMCell(1, 1)
    for weight in module.parameters():
        nn.init.zeros_(weight)
    list(module.parameters())[2].data = torch.tensor([30, 30, 0.001, 0])
    x, state = torch.zeros((steps, 1, 1) if steps else (1, 1)), None
    onednn_off = torch.backends.mkldnn.flags(False, allow_tf32=None)
    with torch.no_grad(), torch.autocast("cpu"), onednn_off, run_fused(library):
        for _ in range(2000 // (steps or 1)):
            state = module(x, state)[1] if steps else module(x, state)
    assert state[1].item() == pytest.approx(2, rel=1e-3)


@each_entry_point
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
def test_loop_accumulates_weight_grads_in_float32(cell_type, library):
    module, x = Case(cell_type, 8, 16, cell=True).module(library), torch.randn(500, 40, 8) + 1

    def compute_grads():
        state, total = None, 0
        for step in x:
            state = module(step, state)
            total = total + flatten(state)[0].float().sum()
        return torch.autograd.grad(total, list(module.parameters()))

    expected = compute_grads()
    with torch.autocast("cpu"), run_fused(library):
        assert relative_error(compute_grads(), expected) < 2**-8


@each_case
def test_loop_saves_no_copy_of_a_weight_and_its_gates_in_16_bits(case):
    module, saved = case.module(), []
    hooks = saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x)
    with torch.autocast("cpu"), assert_uses_fused_op(), hooks:
        run_loop(case, module)
    weight_hh = list(module.parameters())[1]
    assert {x.data_ptr() for x in saved if x.shape == weight_hh.shape} == {weight_hh.data_ptr()}
    assert {x.dtype for x in saved if x.dim() == 3 and x.shape[-1] > 32} == {torch.bfloat16}


@each_case
def test_checkpoint_gives_the_same_gradients(case):
    module = case.module()
    with torch.autocast("cpu"):
        losses = run_loop(case, module), checkpoint(run_loop, case, module, use_reentrant=False)
    grads = [torch.autograd.grad(loss, list(module.parameters())) for loss in losses]
    assert_close(*grads, rtol=0, atol=0)


@each_entry_point
@pytest.mark.parametrize("grad_mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("case", [*CASES[:6], Case("RNN", rows=30, steps=10)], ids=range(7))
def test_write_through_data_is_seen(case, grad_mode, library):
    module, changed = case.module(library), copy.deepcopy(case.module(library))
    for weight in changed.parameters():
        weight.data.mul_(2)
    with torch.autocast("cpu"), grad_mode(), run_fused(library):
        before = run_loop(case, module)
        for weight in module.parameters():
            weight.data.mul_(2)
        assert before != run_loop(case, module) == run_loop(case, changed)


@each_case
def test_autocast_needs_no_saved_tensors_hooks(case):
    with torch.autocast("cpu"), disable_saved_tensors_hooks("disabled"), assert_uses_fused_op():
        run_loop(case, case.module()).backward()
