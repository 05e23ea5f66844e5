"""Reduced precision is as accurate as its format promises, for features of any range."""

import copy

import pytest
import torch
from support import Tf32Product, assert_uses_fused_op
from test_int16 import INT16, force, results, simulate, switch
from torch import nn

import seqext
from seqext._runtime.native import native

SIZE, STEPS, ROWS = 128, 8, 32


def prune(weight):
    weight *= torch.rand_like(weight) < 0.1


def keep_diagonal_blocks(weight):
    weight *= torch.arange(len(weight))[:, None] % SIZE // 16 == torch.arange(SIZE) // 16


def scale_features(count, scale):
    def apply(x, weight):
        x[..., :count] *= scale

    return apply


def add_sentinels(x, weight):
    x[torch.rand_like(x) < 0.003] = -9999


def make_log_normal(x, weight):
    x.mul_(3).exp_()


def add_features_that_cancel(x, weight):
    x[..., 0] *= 1e4
    x[..., 1], weight[:, 1] = -x[..., 0], weight[:, 0]


WEIGHTS = {"dense": lambda weight: None, "pruned": prune, "block-diagonal": keep_diagonal_blocks}
FEATURES = {
    f"{count} at {scale:g}": scale_features(count, scale)
    for count in (1, 16, 64)
    for scale in (1e-5, 30, 100, 1e3, 1e5)
} | {"sentinels": add_sentinels, "log-normal": make_log_normal, "cancel": add_features_that_cancel}


@pytest.fixture(params=["GRU", "LSTM"])
def problem(request, weights, features):
    module = getattr(seqext, request.param)(SIZE, SIZE)
    x, grad = torch.randn(2, STEPS, ROWS, SIZE)
    WEIGHTS[weights](module.weight_ih_l0.data)
    FEATURES[features](x, module.weight_ih_l0.data)
    return module, x, grad


pytestmark = [
    pytest.mark.parametrize("weights", WEIGHTS),
    pytest.mark.parametrize("features", FEATURES),
]


def run_module(module, x):
    return module(x)[0]


def assert_within_tf32(actual, module, x, grad):
    """The bound includes float32's own rounding, which the simulation lacks."""
    double = copy.deepcopy(module).double(), x.double(), grad
    expected = results(*double, run_module)
    tf32 = results(*double, lambda module, x: simulate(module, x, Tf32Product.apply))
    float32 = results(module, x, grad, lambda module, x: simulate(module, x, nn.functional.linear))
    for name, value in actual.items():
        error, bound, noise = (
            (y - expected[name]).norm() for y in (value, tf32[name], float32[name])
        )
        assert error <= bound + 4 * noise, f"{name}: {error:.1e}, against TF32's {bound:.1e}"


def test_int16_is_as_accurate_as_tf32(problem, isa):
    force()
    with assert_uses_fused_op(), switch("tf32"):
        actual = results(*problem, run_module)
    assert native.get_last_plan().recurrent == INT16
    assert_within_tf32(actual, *problem)


def test_frozen_int16_is_as_accurate_as_tf32_and_independent_of_the_batch(problem, isa):
    module, x, _ = problem
    frozen = seqext.freeze(module, "int16")
    output = frozen(x)[0]
    assert native.get_last_plan().input == INT16
    assert_within_tf32({"output": output}, *problem)
    assert torch.equal(frozen(x[:, 3:4])[0], output[:, 3:4])


def test_bfloat16_is_as_accurate_as_torch(problem, isa):
    module, x, grad = (value.bfloat16() for value in problem)
    with assert_uses_fused_op():
        actual = results(module, x, grad, run_module)
    assert INT16 not in (native.get_last_plan().input, native.get_last_plan().recurrent)
    expected = results(copy.deepcopy(module).double(), x.double(), grad, run_module)
    baseline = results(module, x, grad, lambda module, x: simulate(module, x, nn.functional.linear))
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= (baseline[name] - value).norm(), name
