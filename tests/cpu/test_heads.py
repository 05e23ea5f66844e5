"""The block-diagonal recurrent product, against the dense reference."""

import pytest
import torch
from cells_support import LayerCase
from support import DTYPES
from test_plans import BOTH, MASKS, PLANS, call_options, force

import seqext
from seqext._runtime.native import native


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_heads_under_each_plan(plan, isa):
    force(plan)
    for layer_class, hidden, heads in [(seqext.SLSTM, 96, 3), (seqext.LiGRU, 64, 4)]:
        arguments = {"heads": heads, "num_layers": 2, **BOTH}
        case = LayerCase(layer_class, 9, hidden, 11, 5, arguments=arguments, call=call_options(5))
        case.check_against_reference()
        LayerCase(layer_class, 9, hidden, 11, 1, arguments=arguments).check_against_reference()
    arguments = {"heads": 2, **MASKS}
    for dtype in DTYPES:
        LayerCase(
            seqext.LiGRU, 9, 96, 11, 4, dtype=dtype, arguments=arguments
        ).check_against_reference()


def test_heads_with_layer_norm_and_a_large_batch():
    arguments = {"heads": 2, "layer_norm": True}
    LayerCase(seqext.LiGRU, 9, 32, 70, 4, arguments=arguments).check_against_reference()


@pytest.mark.parametrize("strategy", ["multi_row_dot", "int16", "batch_vectorized"])
def test_heads_take_a_strategy_that_reads_only_the_blocks(strategy):
    force((1, 1, 1, 16, 2, strategy, strategy))
    with torch.no_grad():
        seqext.LiGRU(4, 32, heads=2)(torch.randn(2, 16, 4))
    assert native.get_last_plan().recurrent == native.Strategy.packed
