"""The drop-in tests again, with torch.nn's modules under `enable()` in place of seqext's."""

import importlib.util
from pathlib import Path
from types import MethodType

import pytest
import torch
from torch import nn

import seqext
from seqext._core.options import OPTION_NAMES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Those about plain layers and cells. The rest use options, or what only seqext's modules promise.
BORROWED = {
    "modules/test_parity": [
        "projection",
        "feature",
        "gradcheck",
        "dropout_draws_what_torch_draws",
        "gradient_of_a_sum",
    ],
    "modules/test_current_weights": ["change", "functional_call", "tied_weights"],
    "modules/test_same_module": [
        "keywords_and_expanded_states",
        "empty_batch",
        "cells_of_size_zero",
        "packed_forms",
        "results_own_their_memory",
    ],
    "modules/test_precision": [
        "autocast_leaves_float64_alone",
        "nan_stays_in_its_row",
        "huge_inputs_saturate_the_gates",
    ],
    "autograd/test_node": [
        "any_subset_needs_gradients",
        "any_subset_of_results_with_a_retained_graph_in_eval",
        "checkpoint",
        "saved_tensor_hooks_hold_all_that_backward_reads",
        "results_edited_in_place",
        "weight_edited_before_backward_is_an_error",
        "double_backward_with_a_carried_state",
        "batched_gradients",
    ],
    "autograd/test_deferred": [
        "loop_takes_one_weight_gradient",
        "stacks_projections_and_masked_states",
        "detached_states_and_shrinking_batches",
        "partial_backward_leaves_no_pending_steps",
        "checkpointing",
    ],
}
for file, names in BORROWED.items():
    path = Path(__file__).parents[1] / f"{file}.py"
    spec = importlib.util.spec_from_file_location(f"borrowed_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names})


def under_enable(torch_module, subclass):
    """It is on only during these modules' calls, so that the tests' oracle is still torch's."""
    cls = type(torch_module.__name__, (torch_module,), {}) if subclass else torch_module

    def forward(module, *args, **kwargs):
        with seqext.enable():
            return cls.forward(module, *args, **kwargs)

    def construct(*args, **kwargs):
        module = cls(*args, **kwargs)
        module.forward = MethodType(forward, module)
        return module

    return construct


@pytest.fixture(autouse=True, params=["subclass", pytest.param("torch.nn", marks=pytest.mark.slow)])
def through_enable(monkeypatch, request):
    """A subclass's calls all reach the ops, where those of torch's layers may take the shortcut."""
    given = request.node.callspec.params
    case = given.get("case")
    if case and (case.call or case.arguments.keys() & set(OPTION_NAMES)):
        pytest.skip("torch.nn has no such option")
    if given.get("cell_type") == "RNN_RELU" and given.get("dtype") in (
        torch.bfloat16,
        torch.float16,
    ):
        pytest.skip("its oracle is the reference, which enable() never uses")
    for name in ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"):
        monkeypatch.setattr(
            seqext, name, under_enable(getattr(nn, name), request.param == "subclass")
        )
