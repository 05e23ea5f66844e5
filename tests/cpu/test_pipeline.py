"""Inference through a one-way stack, in chunks of steps and as a wavefront."""

import pytest
import torch
from cuda_support import call_options
from support import CELL_TYPES, Case, OpLog

from seqext._runtime.native import native

CALL = {name: call_options(11, 21)[name] for name in ("lengths", "reset")}
FEEDS = {
    "dense": {},
    "packed": {"packed": True},
    "options": {"call": CALL, "arguments": {"layer_norm": True, "zoneout": 0.2}},
    "strided": {"strided": True, "arguments": {"batch_first": True}},
    "bfloat16": {"dtype": torch.bfloat16, "state": False},
}


@pytest.mark.parametrize("plan", [(1, 1), (4, 1), (100, 1), (2, 2), (1, 3), (3, 5)], ids=str)
@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_chunks_change_nothing(cell_type, feed, plan):
    case = Case(cell_type, 5, 19, 21, 11, **FEEDS[feed])
    case.arguments = case.arguments | {"num_layers": 3}
    module = case.module().eval()
    whole = case.apply(module, *case.tensors())
    native.force_plan(None, native.StackPlan(*plan))
    with torch.no_grad(), OpLog() as log:
        torch.testing.assert_close(case.apply(module, *case.tensors()), whole)
    ran = native.get_last_stack_plan()
    assert log.names == ["forward"] and (ran.chunk_steps, ran.pipeline_threads) == plan


@torch.no_grad()
def test_small_batch_takes_a_wavefront():
    torch.set_num_threads(2)
    native.force_threads(native.ExecutionMode.automatic, 2)
    Case("LSTM", 1, 18, arguments={"num_layers": 3}).module()(torch.ones(4096, 1, 1))
    assert native.get_last_stack_plan().pipeline_threads == 2
    native.force_threads()


@torch.no_grad()
def test_chunks_do_not_grow_with_the_length():
    torch.set_num_threads(2)
    module, chunks = Case("GRU", 2, 128, arguments={"num_layers": 2}).module(), set()
    for steps in (300, 3000):
        module(torch.ones(steps, 32, 2))
        chunks.add(native.get_last_stack_plan().chunk_steps)
    assert len(chunks) == 1 and chunks.pop() < 300
