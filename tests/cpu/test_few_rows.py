"""Inference on a few rows, whose steps have loops of their own."""

import copy

import pytest
import torch
from support import CELL_TYPES, assert_uses_fused_op, flatten, make_module
from test_plans import force
from torch import nn

import seqext


@pytest.mark.parametrize("hidden_size", [16, 20, 32])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
@torch.no_grad()
def test_few_rows_equal_torch(cell_type, hidden_size, isa):
    # The second batch of 3 gives each block one row of a wider tensor.
    for input_size, row_count, block_rows in [(1, 1, 1), (8, 3, 1), (9, 1, 1), (5, 3, 8)]:
        force((1, 1, 1, block_rows, 4, "packed", "packed"))
        sizes = input_size, hidden_size
        module = make_module(seqext, cell_type, *sizes, num_layers=2, bidirectional=True)
        reference = make_module(nn, cell_type, *sizes, num_layers=2, bidirectional=True)
        reference.load_state_dict(module.state_dict())
        x = torch.randn(row_count, 11, 2 * input_size).transpose(0, 1)
        state = reference(x[..., ::2])[1]
        for view in (x[..., :input_size], x[..., ::2], x[:1, :, :input_size].expand(5, -1, -1)):
            expected = flatten(reference(view, copy.deepcopy(state)))
            with assert_uses_fused_op():
                torch.testing.assert_close(flatten(module(view, state)), expected)
            torch.testing.assert_close(flatten(seqext.freeze(module)(view, state)), expected)


@pytest.mark.parametrize("cell_type", CELL_TYPES)
@pytest.mark.parametrize("hidden_size", [56, 128])
def test_frozen_row_is_independent_of_its_batch(cell_type, hidden_size, isa):
    frozen, x = seqext.freeze(make_module(seqext, cell_type, 7, hidden_size)), torch.randn(6, 13, 7)
    assert torch.equal(frozen(x[:, 3:4])[0], frozen(x)[0][:, 3:4])
