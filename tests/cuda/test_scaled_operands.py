"""Where TF32 is allowed, weights are scaled float16. Nothing overflows or vanishes."""

import copy

import pytest
import torch
from cuda_support import BOTH, PERSISTENT, each_backend
from support import Tf32Product, on_reference
from torch import nn

pytestmark = each_backend


def results(case, module, tensors, seed_scale):
    like = next(module.parameters())
    leaves = [tensor.to(like).requires_grad_() for tensor in tensors]
    outputs = case.apply(module, *leaves)
    generator = torch.Generator().manual_seed(0)
    seeds = [(torch.randn(y.shape, generator=generator) * seed_scale).to(y) for y in outputs]
    grads = torch.autograd.grad(outputs, [*leaves, *module.parameters()], seeds)
    return [x.detach().to("cpu", torch.float64) for x in (*outputs, *grads)], len(outputs + leaves)


def errors(found, exact, by_row):
    """Relative, in the worst batch row for the first `by_row` tensors."""
    for i, (value, expected) in enumerate(zip(found, exact, strict=True)):
        dims = (0, 2) if i < by_row else None
        yield float(
            (
                torch.norm(value - expected, dim=dims)
                / torch.norm(expected, dim=dims).clamp(1e-300)
            ).max()
        )


ROWS = torch.tensor([1e-12, 1, 1e12, 1e-6, 1e6])[:, None]
# The cell type; factors on the input, the states, weight_hh and the results' gradients.
SCENES = {
    "LSTM": ("LSTM", 1, 1, 1, 1),
    "GRU": ("GRU", 1, 1, 1, 1),
    "tiny gradients": ("LSTM", 1, 1, 1, 1e-30),
    "huge gradients": ("GRU", 1, 1, 1, 1e30),
    "rows' gradients far apart": ("LSTM", 1, 1, 1, ROWS),
    "huge states, tiny weights": ("GRU", 1, 1e15, 1e-15, 1),
    "tiny states, huge weights": ("RNN_RELU", 1e-25, 1e-25, 1e4, 1),
    "tiny inputs": ("LSTM", 1e-20, 1e-20, 1, 1),
    "relu with rows far apart": ("RNN_RELU", ROWS, ROWS, 1, 1),
    "relu beyond float16": ("RNN_RELU", 1e25, 1e25, 1, 1),
}


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("variant", PERSISTENT)
def test_error_is_that_of_tf32(variant, scene, backend, monkeypatch):
    cell_type, of_input, of_states, of_weights, of_seeds = SCENES[scene]
    case = backend.case(cell_type, 11, 45, 5, 4, arguments=BOTH | {"bias": False})
    module, (x, *states) = case.module(), (tensor.cpu() for tensor in case.tensors())
    for name in ("weight_hh_l0", "weight_hh_l0_reverse"):
        getattr(module, name).data *= of_weights
    tensors = [x * of_input, *(state * of_states for state in states)]
    wide = copy.deepcopy(module).to("cpu", torch.float64)
    with on_reference():
        exact, by_row = results(case, wide, tensors, of_seeds)
        with monkeypatch.context() as patch:
            patch.setattr(nn.functional, "linear", Tf32Product.apply)
            baseline = results(case, wide, tensors, of_seeds)[0]
    with backend.using(variant, tf32=True):
        collected = results(case, module, tensors, of_seeds)[0]
    # The emulator rounds the same values to the same 11 bits as the baseline. Real cuBLAS may leave
    # some unrounded, and so make other errors of the same size.
    factor = 1.1 if backend.device == "cpu" else 3
    for actual, expected in zip(
        errors(collected, exact, by_row), errors(baseline, exact, by_row), strict=True
    ):
        assert actual <= factor * expected + 1e-6


def run_relu_rnn(backend, variant, weight_hh, h):
    """Returns the final state and the gradient of h, for a zero input and a gradient equal to h."""
    case = backend.case("RNN_RELU", 1, 40, len(h), 3, arguments={"bias": False})
    module, h = case.module(), h[None].to(backend.device).requires_grad_()
    module.weight_hh_l0.data.copy_(weight_hh)
    with backend.using(variant, tf32=True):
        final = module(case.tensors()[0] * 0, h)[1]
        return final[0].cpu(), torch.autograd.grad(final, h, h)[0][0].cpu()


@pytest.mark.parametrize("variant", PERSISTENT)
def test_states_and_gradients_of_any_range_keep_tf32_precision(variant, backend):
    """With the identity as its weights, each unit is independent."""
    h = torch.ones(11, 40)
    h[0, 3] = 2.0**45
    h[1:] = (torch.rand(10, 40) + 1) * 2.0 ** torch.linspace(-120, 120, 40)
    for actual in run_relu_rnn(backend, variant, torch.eye(40), h):
        torch.testing.assert_close(actual, h, rtol=2**-11, atol=0)
        assert torch.equal(actual[0], h[0])


@pytest.mark.parametrize("variant", PERSISTENT)
def test_weights_of_any_range_keep_tf32_precision(variant, backend):
    """Units 0 and 1 are coupled by weights that are 2^-45 of their rows' largest."""
    weight, h = torch.eye(40), torch.ones(3, 40)
    weight[0, 1] = weight[1, 0] = 2.0**-45
    h[:, 1] = 2.0**45
    expected = h.double() @ torch.linalg.matrix_power(weight.double(), 3)
    for actual in run_relu_rnn(backend, variant, weight, h):
        torch.testing.assert_close(actual.double(), expected, rtol=2**-11, atol=0)
