"""Every way of cutting up a CPU call, on every instruction set and several thread counts."""

import pytest
import torch
from support import CELL_TYPES, DTYPES, Case

import seqext
from seqext._runtime.native import native

# direction groups, row groups, team, block rows, chunk steps, and the two products' strategies
PLANS = [
    (1, 1, 1, 100, 100, "pack_on_the_fly", "packed"),
    (1, 1, 1, 4, 1, "unpacked", "unpacked"),
    (2, 1, 1, 7, 2, "bf16_packed", "multi_row_dot"),
    (1, 3, 1, 2, 3, "multi_row_dot", "bf16_packed"),
    (1, 1, 2, 5, 2, "packed", "pack_on_the_fly"),
    (1, 1, 3, 100, 4, "multi_row_dot", "multi_row_dot"),
    (2, 2, 2, 3, 2, "bf16_packed", "bf16_packed"),
    (1, 1, 8, 6, 3, "packed", "unpacked"),
    (1, 8, 1, 1, 2, "packed", "packed"),
]
Strategy = native.Strategy
BOTH = {"bidirectional": True}
MASKS = {"zoneout": 0.3, "recurrent_dropout": 0.5, "state_grad_clip": 1.0}


def call_options(steps, rows=11):
    reset = torch.rand(steps, rows, generator=torch.Generator().manual_seed(0)) < 0.3
    return {
        "lengths": torch.arange(rows) * 7 % (steps + 1),
        "reset": reset,
        "return_all_states": True,
    }


def force(plan):
    native.force_plan(native.Plan(*plan[:5], *(getattr(Strategy, name) for name in plan[5:])))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_plain_layers(plan, isa):
    force(plan)
    for cell_type in CELL_TYPES:
        Case(
            cell_type, 21, 37, 11, 5, packed=cell_type == "GRU", arguments=BOTH
        ).check_against_torch()
        ran = native.get_last_plan()
        assert (
            ran.direction_groups,
            ran.row_groups,
            ran.threads_per_group,
            ran.block_rows,
        ) == plan[:4]
    Case("LSTM", 32, 48, 11, 5, arguments={"proj_size": 32}).check_against_torch()
    Case("GRU", 3, 5, 11, 5).check_against_torch()
    for dtype in DTYPES:
        Case("GRU", 33, 35, 11, cell=True, dtype=dtype).check_against_torch()
        Case("LSTM", 9, 35, 11, 3, dtype=dtype, arguments=BOTH).check_against_torch()


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_options(plan, steps, isa):
    force(plan)
    for cell_type, extra in [
        ("LSTM", {"proj_size": 19}),
        ("LSTM", {"proj_size": 19, "layer_norm": True}),
        ("GRU", {}),
    ]:
        arguments = {**BOTH, **MASKS, **extra}
        case = Case(cell_type, 21, 37, 11, steps, arguments=arguments, call=call_options(steps))
        case.check_against_reference()


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("shape", [(16, 32, 64, 20), (200, 300, 2, 6)], ids=str)
def test_thread_counts_are_right_and_repeat(shape, threads):
    torch.set_num_threads(threads)
    case = Case("LSTM", *shape, arguments=BOTH)
    case.check_against_torch()
    ran = native.get_last_plan()
    assert ran.direction_groups * ran.row_groups * ran.threads_per_group <= threads
    module = case.module()
    first = case.run(module)
    for _ in range(3):
        torch.testing.assert_close(case.run(module), first, rtol=0, atol=0)


@pytest.mark.parametrize("plan", [(1, 1, 1, 64, 3), (2, 1, 1, 16, 1), (1, 3, 1, 32, 2)], ids=str)
def test_rows_in_lanes(plan, isa):
    force((*plan, "batch_vectorized", "batch_vectorized"))
    for cell_type, hidden, dtype in zip(
        CELL_TYPES * 2, [20, 4, 16, 3, 10, 37, 1, 14], DTYPES + DTYPES[::-1], strict=True
    ):
        Case(
            cell_type, 40 - hidden, hidden, 75, 5, dtype=dtype, arguments=BOTH
        ).check_against_torch()
        assert native.get_last_plan().recurrent == Strategy.batch_vectorized
        Case(cell_type, 3, hidden, 48, 5, packed=True, arguments=BOTH).check_against_torch()
        Case(cell_type, 9, hidden, 35, cell=True, strided=True).check_against_torch()
        arguments = {**BOTH, "state_grad_clip": 1.0}
        Case(
            cell_type, 6, hidden, 43, 5, arguments=arguments, call=call_options(5, 43)
        ).check_against_reference()
        assert native.get_last_plan().recurrent == Strategy.batch_vectorized


@pytest.mark.parametrize("strategy", ["unpacked", "multi_row_dot"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_unpacked_weights_with_each_number_of_rows(dtype, strategy, isa):
    force((1, 1, 1, 100, 1, strategy, strategy))
    for rows in range(1, 30):
        Case("GRU", rows + 1, 31 - rows, rows, 2, dtype=dtype).check_against_torch()
        assert native.get_last_plan().recurrent.name == (
            "unpacked" if isa in ("sse2", "neon") else strategy
        )


def test_large_step_of_inference_puts_rows_in_lanes(isa):
    case = Case("LSTM", 70, 128, 64, cell=True)
    torch.set_num_threads(1)
    case.check_against_torch()  # ends with inference
    assert native.get_last_plan().recurrent == Strategy.batch_vectorized


@pytest.mark.parametrize(
    ("width", "layers", "lanes"), [(40, 1, True), (300, 1, False), (300, 2, True)]
)
def test_deep_input_keeps_only_its_own_layer_out_of_the_lanes(width, layers, lanes):
    torch.set_num_threads(1)
    Case("LSTM", width, 12, 64, 3, arguments={"num_layers": layers}).check_against_torch()
    assert (native.get_last_plan().recurrent == Strategy.batch_vectorized) == lanes


@pytest.mark.parametrize("threads", [1, 2])
def test_short_rows_take_one_pass_through_the_steps(threads):
    torch.set_num_threads(threads)
    lengths = torch.tensor([200] * 2 + [40] * 10)
    Case("GRU", 16, 32, 12, 200, call={"lengths": lengths}).check_against_reference()
    plan = native.get_last_plan()
    assert plan.block_rows == {1: 12, 2: 10}[plan.row_groups]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_bfloat16_large_enough_for_pairs(plan):
    force(plan)
    for case in [
        Case("LSTM", 67, 129, 9, 3, arguments={"proj_size": 65, **BOTH}),
        Case("GRU", 20, 192, 11, 5, packed=True),
        Case("GRU", 130, 75, 7, cell=True),
    ]:
        case.dtype = torch.bfloat16
        case.check_against_torch()


@pytest.mark.parametrize("features", [129, 130])
@pytest.mark.parametrize("steps", [1, 5])
@torch.no_grad()  # training would make the input contiguous
def test_pairs_copied_from_the_input_equal_those_rounded_from_it(features, steps):
    """Only an input whose features are adjacent is copied."""
    if native.get_instruction_set() != "avx512_bf16":
        pytest.skip("this CPU has no bfloat16 products")
    force((1, 2, 1, 4, 2, "bf16_packed", "bf16_packed"))
    layer = seqext.GRU(features, 32, bidirectional=True).bfloat16()
    wide = torch.randn(steps, 11, features, 2).bfloat16()
    wide[..., 1] = torch.nan
    padded = torch.full((steps, 11, features + 3), torch.nan).bfloat16()
    padded[..., 1:-2] = wide[..., 0]
    lengths = torch.arange(11) * 7 % (steps + 1)
    expected = layer(wide[..., 0], lengths=lengths)
    layer(wide[..., 1])  # leaves NaN in the workspace
    torch.testing.assert_close(layer(padded[..., 1:-2], lengths=lengths), expected, rtol=0, atol=0)
    assert native.get_last_plan().input == Strategy.bf16_packed


class TransposedCase(Case):
    def module(self, *library):
        module = super().module(*library)
        for name, weight in module.named_parameters():
            if name != "weight_ih_l0_reverse":
                weight.data = weight.data.t().contiguous().t()
        return module


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "plan", [*PLANS[:6], (1, 1, 1, 16, 2, "batch_vectorized", "batch_vectorized")], ids=str
)
def test_weights_that_are_transposed_views(plan, isa):
    force(plan)
    for case in [
        TransposedCase("GRU", 70, 37, 11, 3, arguments=BOTH),
        TransposedCase("LSTM", 2, 48, 3, 2, arguments={"proj_size": 19}),
        TransposedCase("RNN", 19, 3, 2, cell=True, dtype=torch.float64),
        TransposedCase("LSTM", 130, 75, 7, cell=True, dtype=torch.bfloat16),
    ]:
        case.check_against_torch()
        if case.dtype == torch.float32:  # a copy could have been stacked
            assert native.get_last_plan().recurrent.name in (
                "unpacked",
                "packed",
                "batch_vectorized",
            )
