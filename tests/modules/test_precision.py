"""Autocast, special values, floating-point flags and repeatability."""

import pytest
import torch
from support import DTYPES, Case, OpLog, assert_as_accurate, assert_uses_fused_op, each_module
from torch import nn
from torch.testing import assert_close

import seqext

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("state_dtype", ["float32", "half", "mixed"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("cell_type", ["LSTM", "RNN"])
def test_autocast_of_a_long_sequence_is_the_half_module_with_float32_gradients(
    cell_type, dtype, state_dtype
):
    case = Case(cell_type, rows=16, steps=16)

    def apply(module, x, *states):
        count = {"float32": 0, "half": 2, "mixed": 1}[state_dtype]
        with torch.autocast("cpu", dtype):
            return case.apply(module, x, *(s.to(dtype) for s in states[:count]), *states[count:])

    with OpLog() as log:
        values = case.run(case.module(), apply)
    assert log.names == ["forward", "backward"]
    for name, half in case.run(case.module().to(dtype)).items():
        assert_close(values[name], half.float() if name.startswith("d_") else half, rtol=0, atol=0)


def test_autocast_with_options_transforms_and_double_backward():
    case = Case(arguments={"num_layers": 2, "layer_norm": True}, call={"lengths": [4, 0, 2]})
    module, x = case.module(), case.tensors()[0].requires_grad_()

    def total(x):
        return case.apply(module, x)[0].float().square().sum()

    exact = {"slope": torch.autograd.grad(total(x), x)[0].double()}
    with torch.autocast("cpu"):
        fused = {"slope": torch.autograd.grad(total(x), x)[0]}
        slopes = [torch.func.grad(total)(x), torch.autograd.grad(total(x), x, create_graph=True)[0]]
        slopes[1].square().sum().backward()
    for slope in slopes:
        assert_as_accurate({"slope": slope}, fused, exact)
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in module.parameters()
    )


@each_module()
def test_autocast_leaves_float64_alone(case):
    with torch.autocast("cpu"):
        values = case.run(case.module())
    assert_close(values, case.run(case.module()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("hidden", [3, 40])
@pytest.mark.parametrize("cell", [False, True])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN", "RNN_RELU"])
def test_nan_stays_in_its_row(cell_type, cell, hidden, dtype):
    case = Case(cell_type, hidden=hidden, rows=37, cell=cell, dtype=dtype)
    module, others = case.module(), torch.arange(37) != 9

    def poisoned(module, x, *states):
        poison = torch.zeros_like(x)
        poison[(9, 2) if cell else (0, 9, 2)] = torch.nan
        return case.apply(module, x + poison, *states)

    clean = case.run(module)
    with assert_uses_fused_op():
        values = case.run(module, poisoned)
    for name, value in values.items():
        if not name.startswith(("d_weight", "d_bias")):
            assert torch.equal(value[..., others, :], clean[name][..., others, :]), name
            assert value[..., 9, :].isnan().all() or name.startswith("d_"), name


@pytest.mark.parametrize("scale", [1e4, 1e30, torch.inf])
@each_module(dtype=torch.float32, input=1, hidden=19)
def test_huge_inputs_saturate_the_gates(case, scale):
    x, *states = case.tensors()
    with assert_uses_fused_op():
        results = case.apply(case.module(), x.sign() * scale, *states)
    exact = case.apply(
        case.module(nn).double(), (x.sign() * scale).double(), *(s.double() for s in states)
    )
    assert_close(results, [y.float() for y in exact])


def denormals_survive():
    """On each of torch's threads."""
    tiny = torch.full((1 << 17,), 1 << 20, dtype=torch.int32).view(torch.float32)
    return (tiny * 0.5).view(torch.int32) != 0


@pytest.mark.parametrize("flush", [False, True])
def test_floating_point_flags_are_left_alone(flush):
    torch.set_num_threads(2)
    case = Case(input=64, hidden=128, rows=64, steps=20)
    denormals_survive()  # starts the threads before the flag changes
    try:
        torch.set_flush_denormal(flush)
        before = denormals_survive()
        case.run_fused(case.module())
        assert torch.equal(denormals_survive(), before) and bool(before[0]) != flush
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
def test_vanishing_gradients_never_become_denormals(cell_type):
    """Arithmetic on them is what makes speed depend on the values."""
    x = torch.randn(600, 3, 5, requires_grad=True)
    Case(cell_type).module()(x)[0][-1].sum().backward()
    sizes = x.grad.abs()
    assert (sizes[0] == 0).all() and 0 < sizes[sizes > 0].min() < 1e-30
    assert sizes[sizes > 0].min() >= torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", [(24, 96, 40, 12), (200, 300, 1, 5), (3, 4, 200, 30)], ids=str)
def test_same_seed_and_threads_are_bitwise_identical(shape, threads):
    torch.set_num_threads(threads)
    rates = dict.fromkeys(["dropout", "zoneout", "recurrent_dropout", "weight_dropout"], 0.2)
    for arguments in ({}, {"num_layers": 2, "bidirectional": True, **rates}):
        case = Case("LSTM", *shape, arguments=arguments)
        first = case.run_fused(case.module())
        for _ in range(3):
            assert_close(case.run_fused(case.module()), first, rtol=0, atol=0)


@pytest.mark.parametrize("option", ["dropout", "zoneout", "recurrent_dropout", "weight_dropout"])
def test_masks_come_from_torchs_generator(option):
    module, x = seqext.GRU(5, 7, 2, **{option: 0.5}), torch.randn(4, 3, 5)
    state, first, second = torch.get_rng_state(), module(x)[0], module(x)[0]
    torch.set_rng_state(state)
    assert torch.equal(module(x)[0], first) and not torch.equal(first, second)
