"""`torch.func`'s grad and vmap run the kernels. The oracle is a loop over plain calls."""

from unittest import mock

import pytest
import torch
from support import CELL_TYPES, Case, OpLog, flatten, make_module
from torch import func
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import seqext
from seqext._autograd import transforms
from seqext._core import reference

STACK = {"num_layers": 2, "bidirectional": True, "dtype": torch.float64}


@pytest.fixture(params=CELL_TYPES)
def layer(request):
    return make_module(seqext, request.param, 5, 7, **STACK)


@pytest.fixture
def fused():
    with mock.patch.object(reference, "_run_layer", side_effect=AssertionError), OpLog() as log:
        yield log.names


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def weights_of(module):
    return {name: weight.detach() for name, weight in module.named_parameters()}


def loss_of(module, **call):
    def loss(weights, x):
        return sum(y.sin().sum() for y in flatten(func.functional_call(module, weights, x, call)))

    return loss


def looped_gradients(module, xs):
    loss, own = loss_of(module), dict(module.named_parameters())
    each = [torch.autograd.grad(loss(own, x), list(own.values())) for x in xs]
    return dict(zip(own, map(torch.stack, zip(*each, strict=True)), strict=True))


def test_grad(layer, fused):
    x = randn(4, 3, 5)
    actual = func.grad(loss_of(layer))(weights_of(layer), x)
    assert fused.count("backward") == 1
    assert_close(actual, {name: grad[0] for name, grad in looped_gradients(layer, [x]).items()})


def test_per_sample_gradients(layer, fused):
    xs = randn(4, 3, 5)
    actual = func.vmap(func.grad(loss_of(layer)), (None, 1))(weights_of(layer), xs)
    assert fused.count("backward") == 3
    assert_close(actual, looped_gradients(layer, xs.unbind(1)))


def test_vmap_of_many_short_samples_uses_the_reference(layer, monkeypatch):
    monkeypatch.setattr(transforms, "_CALLS_PER_STEP", 0)
    xs = randn(3, 4, 5)
    with OpLog() as log:
        actual = func.vmap(func.grad(loss_of(layer)), (None, 0))(weights_of(layer), xs)
    assert log.names == ["forward"]
    assert_close(actual, looped_gradients(layer, xs))


def test_vmap_with_shared_weights_is_one_call(layer, fused):
    xs, loss = randn(2, 3, 4, 6, 5), loss_of(layer)
    actual = func.vmap(func.vmap(func.grad(loss, 1), (None, 2)), (None, 0))(weights_of(layer), xs)
    assert fused.count("backward") == 1
    x = xs.permute(1, 0, 3, 2, 4).clone().requires_grad_()
    loss({}, x.flatten(1, 3)).backward()
    assert_close(actual, x.grad.permute(1, 2, 0, 3, 4))


def test_jacrev_is_one_backward(layer, fused):
    x = randn(2, 3, 5)
    actual = func.jacrev(lambda x: layer(x)[0])(x)
    assert fused.count("backward") == 1
    assert_close(actual, torch.autograd.functional.jacobian(lambda x: layer(x)[0], x))


@pytest.mark.parametrize("ensemble", [False, True])
def test_vmap_then_a_plain_backward(layer, ensemble, fused):
    scales, x = torch.tensor([1.0, -0.5], dtype=torch.float64), randn(4, 3, 5)
    own, loss = dict(layer.named_parameters()), loss_of(layer)

    def member(scale):
        return loss({k: v * scale for k, v in own.items()}, x) if ensemble else loss(own, x * scale)

    totals = func.vmap(member)(scales), torch.stack([member(scale) for scale in scales])
    assert_close(*[(y, torch.autograd.grad(y.prod(), list(own.values()))) for y in totals])


def test_every_option_is_folded_into_the_rows(fused):
    options = {"dropout": 0.3, "recurrent_dropout": 0.3, "zoneout": 0.3, "layer_norm": True}
    layer = seqext.LSTM(5, 7, proj_size=3, state_grad_clip=0.5, **options, **STACK)
    xs, hs, c = randn(2, 4, 3, 5), randn(2, 4, 3, 3), randn(4, 3, 7)
    lengths, resets = torch.tensor([[4, 0, 2], [1, 3, 4]]), (torch.rand(2, 4, 3) < 0.3).float()

    def loss(x, h, lengths, reset):
        torch.manual_seed(1)
        return sum(y.sin().sum() for y in flatten(layer(x, (h, c), lengths, reset, True)))

    actual = func.vmap(func.grad(loss, (0, 1)), randomness="same")(xs, hs, lengths.float(), resets)
    assert fused.count("backward") == 1
    leaves = xs.requires_grad_(), hs.requires_grad_()
    assert_close(actual, torch.autograd.grad(sum(map(loss, xs, hs, lengths, resets)), leaves))


def test_packed_batch_is_folded_too(layer, fused):
    data = randn(2, 6, 5)

    def run(data):
        return flatten(layer(PackedSequence(data, torch.tensor([3, 2, 1]))))

    actual = func.vmap(run)(data)
    assert fused == ["forward"]
    assert_close(
        actual, [torch.stack(cell_type) for cell_type in zip(*map(run, data), strict=True)]
    )


def test_higher_derivatives(layer):
    x, loss, weights = randn(2, 2, 5), loss_of(layer), weights_of(layer)
    expected = torch.autograd.functional.hessian(lambda x: loss(weights, x), x)
    assert_close(func.jacrev(func.grad(loss, 1), 1)(weights, x), expected)
    leaf = x.clone().requires_grad_()
    func.grad(loss, 1)(weights, leaf).sum().backward()
    assert_close(leaf.grad, expected.sum((0, 1, 2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_over_an_earlier_vjp(layer):
    output, pull = func.vjp(lambda x: layer(x)[0], randn(4, 3, 5))
    seed = torch.randn_like(output)
    assert_close(func.jvp(pull, (output,), (seed,)), (pull(output), pull(seed)))


def test_functionalize_takes_the_reference():
    case = Case()
    module, x = case.module(), case.tensors()[0]
    assert_close(func.functionalize(module)(x), module(x))


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_cell_under_grad_takes_torchs_op(cell_type):
    cell, x = make_module(seqext, cell_type, 5, 7, cell=True, dtype=torch.float64), randn(3, 5)
    with mock.patch.object(reference, "_run_layer", side_effect=AssertionError):
        actual = func.grad(loss_of(cell))(weights_of(cell), x)
    assert_close(actual, {name: grad[0] for name, grad in looped_gradients(cell, [x]).items()})
