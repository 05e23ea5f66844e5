"""RNNCell's own node gives torch.nn's first and higher derivatives."""

import copy

import pytest
import torch
from support import assert_as_accurate, count_cpu_calls, make_module
from torch import nn

import seqext
from seqext._runtime.native import native


def compute_derivatives(cell, xs, edits_output=False):
    """Returns the gradients, and those of a penalty on all of them, for a loop with no h0."""
    xs, state, total = xs.to(cell.weight_ih).requires_grad_(), None, 0
    for x in xs:
        state = cell(x, state)
        state = state.mul_(0.5) if edits_output else state * 0.5
        total = total + state.square().sum()
    leaves = [xs, *cell.parameters()]
    first = torch.autograd.grad(total, leaves, retain_graph=True)
    slopes = torch.autograd.grad(total, leaves, create_graph=True)
    second = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)
    return dict(enumerate([*first, *[slope.detach() for slope in slopes], *second]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hidden_size", [7, 130], ids=["direct", "deferred"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("cell_type", ["RNN", "RNN_RELU"])
def test_derivatives_match_torch_after_an_edit_in_place(cell_type, bias, hidden_size, dtype):
    torch_cell = make_module(nn, cell_type, 5, hidden_size, bias, cell=True).to(dtype)
    cell, xs = seqext.convert(copy.deepcopy(torch_cell)), torch.randn(4, 3, 5).to(dtype)
    assert cell(xs[0]).grad_fn.name() == "UngatedStepBackward"
    with count_cpu_calls(native.Op.backward) as get_count:
        actual = compute_derivatives(cell, xs.clone(), edits_output=True)
    assert get_count() == 2 * (4 + (hidden_size == 130))
    baseline = compute_derivatives(torch_cell, xs.clone())
    assert_as_accurate(actual, baseline, compute_derivatives(torch_cell.double(), xs.clone()))
