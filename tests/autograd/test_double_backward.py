"""Gradient penalties: the first derivative is from the kernels, the second from closed forms."""

from unittest import mock

import pytest
import torch
from support import CELL_TYPES, Case, OpLog, assert_as_accurate, flatten, make_module
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import seqext
from seqext._autograd import double_backward
from seqext._core import reference
from seqext._runtime.native import native

BOTH = {"num_layers": 3, "bidirectional": True, "batch_first": True}
FORMS = {
    "cell": {"cell": True},
    "bare cell": {"cell": True, "state": False, "arguments": {"bias": False}},
    "one step": {"steps": 1, "arguments": BOTH},
    "bare layer": {"state": False, "unbatched": True, "arguments": {"bias": False}},
    "stack": {"strided": True, "arguments": BOTH},
    "packed": {"packed": True, "rows": 5, "arguments": BOTH},
}
CASES = {
    f"{cell_type} {name}": Case(cell_type, **form)
    for cell_type in CELL_TYPES
    for name, form in FORMS.items()
}
CASES["projected"] = Case(packed=True, arguments={**BOTH, "proj_size": 3})
CASES["projected step"] = Case(steps=1, arguments={"proj_size": 3})
PENALISED = {"input": slice(1), "one weight": slice(-2, -1), "everything": slice(None)}


def penalty_gradients(case, module, penalised=slice(None), used=slice(None)):
    like = next(module.parameters())
    inputs = [tensor.to(like).requires_grad_() for tensor in case.tensors()]
    leaves = [*inputs, *module.parameters()]
    total = sum(result.sin().sum() for result in case.apply(module, *inputs)[used])
    slopes = grad(total, leaves[penalised], create_graph=True, materialize_grads=True)
    actual = grad(sum(slope.sin().sum() for slope in slopes), leaves, materialize_grads=True)
    return {str(i): value.detach() for i, value in enumerate((*slopes, *actual))}


def without_the_reference():
    return mock.patch.object(reference, "_run_layer", side_effect=AssertionError)


@pytest.mark.parametrize("reads_records", [True, False], ids=["records", "as on a GPU"])
@pytest.mark.parametrize("penalised", PENALISED.values(), ids=PENALISED)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_penalties_match_torch(case, penalised, reads_records, monkeypatch):
    monkeypatch.setattr(double_backward, "READS_SAVED_ACTIVATIONS", reads_records)
    fused_module, torch_module = case.module().double(), case.module(nn).double()
    for used in (slice(None), slice(1), slice(-1, None)):
        with without_the_reference():
            actual = penalty_gradients(case, fused_module, penalised, used)
        assert_close(
            actual, penalty_gradients(case, torch_module, penalised, used), rtol=1e-9, atol=1e-11
        )


@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_dropout_between_layers(cell_type):
    case = Case(cell_type, dtype=torch.float64, arguments={**BOTH, "dropout": 0.4})
    with without_the_reference():
        actual = penalty_gradients(case, case.module())
    with mock.patch("seqext._autograd.double_backward.is_supported", return_value=False):
        assert_close(actual, penalty_gradients(case, case.module()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cell", [False, True])
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_accuracy(cell_type, cell, dtype):
    case = Case(cell_type, cell=cell, dtype=dtype)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        baseline = penalty_gradients(case, case.module(nn))
    exact = penalty_gradients(case, case.module(nn).double())
    with without_the_reference():
        assert_as_accurate(penalty_gradients(case, case.module()), baseline, exact)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_loop_has_three_derivatives(cell_type, layer_norm):
    cell = make_module(
        seqext, cell_type, 2, 3, cell=True, layer_norm=layer_norm, dtype=torch.float64
    )

    def slopes(xs, weight):
        state = None
        for x in xs:
            state = torch.func.functional_call(cell, {"weight_hh": weight}, (x, state))
        return grad(flatten(state)[0].square().sum(), (xs, weight), create_graph=True)

    leaves = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True), cell.weight_hh
    assert torch.autograd.gradcheck(slopes, leaves, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(slopes, leaves, fast_mode=True)


def test_penalty_on_the_input_takes_no_weight_gradient_in_its_first_pass():
    modes = []

    class Modes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.seqext.backward.default:
                modes.append(args[1] & native.FLAGS["weight_grad"])
            return op(*args, **(kwargs or {}))

    layer, x = seqext.GRU(5, 7), torch.randn(4, 3, 5, requires_grad=True)
    with Modes():
        for leaf in (x, layer.bias_hh_l0):
            grad(layer(x)[0].sum(), leaf, create_graph=True)
    assert modes == [0, native.FLAGS["weight_grad"]]


def test_loop_starts_no_backward_within_its_backward():
    """Each would search the graph of all the steps before."""
    cell, xs, state = seqext.LSTMCell(5, 7), torch.randn(4, 3, 5, requires_grad=True), None
    for x in xs:
        state = cell(x, state)
    with mock.patch("torch.autograd.grad", side_effect=AssertionError), OpLog() as log:
        grad(state[0].sum(), xs, create_graph=True)[0].square().sum().backward()
    assert log.names[:4] == ["backward"] * 4
