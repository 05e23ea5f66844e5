"""Large saved tensors reuse memory, but never while a graph still needs it."""

import pytest
import torch

import seqext

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch_from_blob")


def forward(module, x):
    output = module(x)[0]
    return output, output.grad_fn.saved_tensors[-1].data_ptr()


@pytest.mark.parametrize("rows", [4, 64])
def test_block_is_reused_only_after_its_graph_is_freed(rows):
    module, xs = seqext.LSTM(4, 64), torch.randn(2, 100, rows, 4)
    weights = list(module.parameters())
    first, first_place = forward(module, xs[0])
    expected = torch.autograd.grad(first.sum(), weights, retain_graph=True)
    second, second_place = forward(module, xs[1])
    assert second_place != first_place
    second.sum().backward()
    assert forward(module, xs[1])[1] == second_place
    torch.testing.assert_close(torch.autograd.grad(first.sum(), weights), expected, rtol=0, atol=0)
    # This size rounds up to the same, so it fits any block that `first` took from earlier tests.
    assert forward(module, xs[1, :98])[1] == first_place
