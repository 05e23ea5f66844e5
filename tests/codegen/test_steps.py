"""What a step may hold: every operation at its kinks and limits, random steps, and the refusals."""

import math
import random

import pytest
import torch
from cells_support import OPERATIONS, TAME, Everything, Gru, LayerCase, get_compiled_cell, layer_of
from support import assert_uses_fused_op

import seqext
from seqext._codegen import builtin_cells
from seqext._core.cells import CELLS
from seqext._runtime.native import HEADER_DIRECTORY


def results_and_gradients(pairs, dtype):
    """For each operation: its name, what the kernels give, and what torch gives in float64."""
    count, pairs = len(OPERATIONS), pairs.to(dtype)
    product = pairs.repeat_interleave(count, -1)[None].requires_grad_()
    weights = [torch.arange(count, dtype=dtype)]
    with assert_uses_fused_op():
        output = seqext.functional.recur(Everything, product, None, weights, bias=False)[0][0]
    grads = torch.autograd.grad(output.sum(), product)[0].view(-1, 2, count)
    for index, (name, operation) in enumerate(OPERATIONS.items()):
        exact = pairs.double().requires_grad_()
        result = operation(*exact.unbind(-1))
        expected = torch.cat([result[:, None], *torch.autograd.grad(result.sum(), exact)], -1)
        yield name, torch.cat([output[:, index, None], grads[..., index]], -1).detach(), expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_operation_at_kinks_and_between(dtype):
    kinks = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 3, 6])
    pairs = torch.cat([torch.cartesian_prod(kinks, kinks), torch.randn(500, 2) * 2])
    eps = torch.finfo(dtype).eps
    for name, actual, expected in results_and_gradients(pairs, dtype):
        # torch's own hardsigmoid has a float32 sixth in its float64 derivative.
        tolerance = 1e-7 if name == "hardsigmoid" and dtype == torch.float64 else 16 * eps
        torch.testing.assert_close(
            actual.double(),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nan_passes_through_every_operation_as_in_torch(dtype):
    values = torch.tensor([math.nan, 0.75])
    for name, actual, expected in results_and_gradients(
        torch.cartesian_prod(values, values), dtype
    ):
        assert actual[:, 0].isnan().tolist() == expected[:, 0].isnan().tolist(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_are_good_to_a_few_ulp_over_their_range(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(-30, 30, 2000, dtype=torch.float64)
    edge = math.log(limits.max)
    exponents = torch.linspace(math.log(limits.tiny) + 1, edge - 1e-3, 2000, dtype=torch.float64)
    special = torch.tensor(
        [0, 1, -1, edge + 0.01, math.inf, -math.inf, limits.max / 2], dtype=torch.float64
    )
    values = torch.cat([sizes, -sizes, exponents, special, 1 + sizes[:1000]])
    for name, actual, expected in results_and_gradients(torch.stack([values] * 2, -1), dtype):
        if name in ("exp", "expm1", "log", "log1p", "sqrt", "erf", "exp2", "sin", "cos", "atan"):
            torch.testing.assert_close(
                actual[:, 0],
                expected[:, 0].to(dtype),
                rtol=4 * limits.eps,
                atol=limits.tiny,
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
            )


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))]
)
def test_random_steps(seed):
    draw = random.Random(seed)
    gates, states, vectors = draw.randint(1, 8), draw.randint(1, 4), draw.randint(0, 3)
    recurrent = seed % 3 != 2
    count = gates * (1 + recurrent) + states + vectors
    names = [name for name in TAME if name != "hardsigmoid"]  # see above
    program = [
        (TAME[draw.choice(names)], i % count if i % 2 else count + i - 1, draw.randrange(count + i))
        for i in range(16)
    ]

    def step(x, r, state, p):
        values = [*x, *(r if recurrent else ()), *state, *p]
        for operation, a, b in program:
            values.append(operation(values[a], values[b]))
        return tuple((sum(values[count + i :: states]) / 8 + x[0]).tanh() for i in range(states))

    cell_type = layer_of(step, gates, states, vectors)
    arguments = {"num_layers": 2, "dtype": torch.float64}
    LayerCase(cell_type, 3, 11, 5, 6, dtype=torch.float64, arguments=arguments).check_against_loop()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


def test_derivative_of_the_users_own():
    def step(x, r, state, p):
        v = 0.5 * state[1] * (1 - state[0]) + x[0] + r[0]
        return Spike.apply(v), v

    LayerCase(layer_of(step, states=2), dtype=torch.float64).check_against_loop()


def test_backward_keeps_as_little_as_the_handwritten_cells():
    lstm = layer_of(lambda *arguments: CELLS["LSTM"].step(*arguments), gates=4, states=2)
    assert "kSaved = 4" in get_compiled_cell(Gru).source
    assert "kSaved = 4" in (source := get_compiled_cell(lstm).source)
    assert "kReadsH = false, kSumsProducts = true" in source


def test_generated_header_is_up_to_date():
    if not torch.__version__.startswith(builtin_cells.TORCH):
        pytest.skip("the derivative of clamp differs between versions of torch")
    assert (HEADER_DIRECTORY / "cells/generated.h").read_text() == builtin_cells.emit_header()


MATRIX = torch.eye(3)
REFUSED = {
    "`softmax`.*seqext.unroll": lambda h: h.softmax(-1),
    "`mean`": lambda h: h - h.mean(-1, keepdim=True),
    "`matmul`": lambda h: h @ MATRIX,
    "`linear`.*seqext.unroll": lambda h: torch.nn.functional.linear(h, MATRIX),
    "`flip`": lambda h: h.flip(-1),
    "`getitem`": lambda h: h[:, :1],
    "`tan`": lambda h: h.tan(),
    "`rand_like`": lambda h: h * torch.rand_like(h),
    "`rand`": lambda h: h * torch.rand(()),
    "`any`": lambda h: h if (h > 0).any() else -h,
    "branches": lambda h: h if h > 0 else -h,
    "tolist": lambda h: h * h.tolist()[0][0],
    "`shape`": lambda h: h / h.shape[-1],
    r"shape \(3,\).*`vectors`": lambda h, row=MATRIX[0]: h * row,
    "torch.int64": lambda h: h.long() * h,
    "`double`.*torch.float64": lambda h: h.double(),
    "`invert` on integers": lambda h: h * ~(h > 0).long(),
    "`and` on integers": lambda h: h * ((h > 0).long() & 2),
    "`add_` on a tensor that shares": lambda h: h + h.detach().add_(1),
    "come from its arguments, with `mul_`": lambda h: h * MATRIX.mul_(2).sum(),
    "rounding_mode": lambda h: h.div(2, rounding_mode="floor"),
}


@pytest.mark.parametrize(("message", "function"), REFUSED.items(), ids=list(REFUSED))
def test_step_errors_name_the_operation_and_the_line(message, function):
    line = function.__code__.co_firstlineno
    with pytest.raises(TypeError, match=rf'(?s)Mine.step .*{message}.*steps.py", line {line}$'):
        layer_of(lambda x, r, state, p: (function(x[0] + r[0]),))(2, 3)


def test_other_step_errors():
    with pytest.raises(TypeError, match="each time it is called"):
        layer_of(lambda x, r, state, p: (x[0] * random.random(),))(2, 3)
    with pytest.raises(TypeError, match=r"a tensor for each of \('h',\), got no tuple"):
        layer_of(lambda x, r, state, p: x[0])(2, 3)
    with pytest.raises(TypeError, match=r"got \(Tensor, NoneType\)"):
        layer_of(lambda x, r, state, p: (x[0], None), states=2)(2, 3)
    with pytest.raises(TypeError, match=r"reads r\[2\], but gates is 2"):
        layer_of(lambda x, r, state, p: (r[2],), gates=2)(2, 3)
    with pytest.raises(TypeError, match="writes to one of its arguments with `add_`"):
        layer_of(lambda x, r, state, p: (state[0].add_(x[0]),))(2, 3)
