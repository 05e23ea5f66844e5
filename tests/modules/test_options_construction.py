"""What each construction option means, by loops over torch.nn that share nothing with seqext.

Random masks are read off the results and gradients, as a user could.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import CELL_TYPES, Case, as_hx, flatten, make_module
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import seqext

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

SMOOTH = CELL_TYPES[:3]  # relu's zeros look like a mask's
LAYERS = [("LSTM", {}), ("LSTM", {"proj_size": 20}), ("GRU", {}), ("RNN", {})]


def pair(cell_type, device, shared=None, **options):
    """seqext's module with `options`, torch's without, and an input with its initial states."""
    actual, torch_module = (
        Case(cell_type, 4, 24, 5, 6, dtype=torch.float64, device=device, arguments=arguments)
        for arguments in ((shared or {}) | options, shared or {})
    )
    return actual.module(), torch_module.module(nn), *actual.tensors()


def assert_rate(mask, rate):
    """Within five standard deviations of independent draws."""
    assert abs(mask.double().mean() - rate) < 5 * math.sqrt(rate * (1 - rate) / mask.numel())


def assert_independent(masks, rate):
    """Each has the rate, and says nothing of another or of its own neighbours along any axis."""
    for mask in masks:
        assert_rate(mask, rate)
        for axis, size in enumerate(mask.shape):
            first, second = (mask.narrow(axis, i * (size // 2), size // 2) for i in range(2))
            assert_rate(first & second, rate**2)
    for first, second in itertools.combinations(masks, 2):
        assert_rate(first & second, rate**2)


@pytest.mark.parametrize(("cell_type", "shared"), LAYERS, ids=str)
def test_recurrent_dropout_drops_columns_for_a_whole_sequence(cell_type, shared, device):
    """Masking columns of weight_hh shares the mask among the gates and spares GRU's z·h."""
    fused_module, torch_module, x, *states = pair(cell_type, device, shared, recurrent_dropout=0.25)
    output = fused_module(x, as_hx(states))[0]
    masks = []
    for row in range(x.shape[1]):
        (grad,) = torch.autograd.grad(
            output[:, row].sum(), fused_module.weight_hh_l0, retain_graph=True
        )
        masks.append(grad.any(0))
        weights = {"weight_hh_l0": torch_module.weight_hh_l0 * masks[-1] / 0.75}
        own = x[:, row], as_hx([state[:, row] for state in states])
        assert_close(output[:, row], functional_call(torch_module, weights, own)[0])
    assert len(torch.stack(masks).unique(dim=0)) == len(masks)


def test_recurrent_dropout_statistics(device):
    module = seqext.RNN(2, 64, 2, bidirectional=True, recurrent_dropout=0.3, device=device)
    x, h0 = torch.randn(2, 100, 2, device=device), torch.zeros(4, 100, 64, device=device)
    h0.requires_grad_()
    dropped = [torch.autograd.grad(module(x, h0)[0].sum(), h0)[0] == 0 for _ in range(2)]
    assert_independent(dropped, 0.3)


@pytest.mark.parametrize("cell_type", SMOOTH)
def test_weight_dropout_is_one_mask_a_call(cell_type, device):
    shared = {"num_layers": 2, "bidirectional": True}
    fused_module, torch_module, x, *states = pair(cell_type, device, shared, weight_dropout=0.4)
    dropped = []
    for _ in range(2):
        output = fused_module(x, as_hx(states))[0]
        grads = torch.autograd.grad(output.sum(), list(fused_module.parameters()))
        weights = dict(torch_module.named_parameters())
        for (name, weight), grad in zip(torch_module.named_parameters(), grads, strict=True):
            if name.startswith("weight_hh"):
                dropped.append(grad == 0)
                weights[name] = weight * ~dropped[-1] / 0.6
        expected = functional_call(torch_module, weights, (x, as_hx(states)))[0]
        assert_close(output, expected)
        assert_close(grads, torch.autograd.grad(expected.sum(), list(torch_module.parameters())))
    assert_independent(dropped, 0.4)
    assert_close(fused_module.state_dict(), torch_module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("option", ["recurrent_dropout", "weight_dropout"])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_dropout_of_one_and_in_eval_mode(cell_type, option, device):
    fused_module, torch_module, x, *states = pair(cell_type, device, **{option: 1.0})
    call = x, as_hx(states)
    cut = {"weight_hh_l0": torch.zeros_like(torch_module.weight_hh_l0)}
    assert_close(fused_module(*call), functional_call(torch_module, cut, call))
    assert_close(fused_module.eval()(*call), torch_module(*call))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("cell_type", "shared"), LAYERS, ids=str)
def test_zoneout(cell_type, shared, training, device):
    """torch's step computes h from the c before zoneout, and projects it."""
    fused_module, torch_module, x, *states = pair(cell_type, device, shared, zoneout=0.3)
    history = flatten(fused_module.train(training)(x, as_hx(states), return_all_states=True)[2])
    for t in range(len(x)):
        fresh = flatten(torch_module(x[t : t + 1], as_hx(states))[1])
        for actual, old, new in zip(history, states, fresh, strict=True):
            kept = (actual[:, t] == old).double() if training else 0.3
            assert_close(actual[:, t], kept * old + (1 - kept) * new)
            assert 0.1 < torch.as_tensor(kept).mean() < 0.5
        states = [actual[:, t] for actual in history]


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9])
def test_zoneout_statistics(rate, device):
    module = seqext.LSTM(2, 50, 2, bidirectional=True, zoneout=rate, device=device).double()
    x = torch.randn(41, 60, 2, device=device).double()
    history = [part for _ in range(2) for part in module(x, return_all_states=True)[2]]
    assert_independent([part[:, 1:] == part[:, :-1] for part in history], rate)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_zoneout_of_one_keeps_the_initial_state(training, device):
    fused_module, _, x, h0, c0 = pair("LSTM", device, zoneout=1.0)
    expected = h0.expand(len(x), -1, -1), (h0, c0)
    assert_close(fused_module.train(training)(x, (h0, c0)), expected, rtol=0, atol=0)


def test_masks_follow_the_seed(device):
    options = {"recurrent_dropout": 0.3, "weight_dropout": 0.3, "zoneout": 0.3}
    for name, rate in options.items():
        fused_module, _, x, _ = pair("GRU", device, **{name: rate})
        outputs = []
        for seed in (7, 7, 8):
            torch.manual_seed(seed)
            outputs.append(fused_module(x)[0])
        assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


def normalized_step(cell_type, w, x, h, c=None):
    def norm(value, gain, bias):
        return F.layer_norm(value, gain.shape, gain, bias, eps=1e-5)

    a = norm(x @ w["weight_ih"].T, w["ln_gain_ih"], w.get("bias_ih"))
    b = norm(h @ w["weight_hh"].T, w["ln_gain_hh"], w.get("bias_hh"))
    size = h.shape[1]
    if cell_type == "LSTM":
        i, f, g, o = (a + b).split(size, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * norm(c, w["ln_gain_c"], w["ln_bias_c"]).tanh(), c
    if cell_type == "GRU":
        r, z = (a + b)[:, : 2 * size].sigmoid().split(size, 1)
        return (torch.lerp((a + r.repeat(1, 3) * b)[:, 2 * size :].tanh(), h, z),)
    return ((a + b).tanh() if cell_type == "RNN" else (a + b).relu(),)


def loop_over(step):
    """A `Case.apply` for one layer and direction, from step(module, x, *states)."""

    def apply(module, x, *states):
        states, outputs = [state[0] for state in states], []
        for token in x:
            states = flatten(step(module, token, *states))
            outputs.append(states[0])
        return [torch.stack(outputs), *(state[None] for state in states)]

    return apply


def cell_weights(layer):
    return {name.removesuffix("_l0"): weight for name, weight in layer.named_parameters()}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_layer_norm_in_layers_and_cells(cell_type, bias, device):
    arguments = {"bias": bias, "layer_norm": True}
    case = Case(cell_type, 5, 19, dtype=torch.float64, device=device, arguments=arguments)
    layer = case.module()
    weights = cell_weights(layer)
    expected = case.run(layer, loop_over(lambda _, *x: normalized_step(cell_type, weights, *x)))
    assert_close(case.run_fused(layer)[0], expected, rtol=1e-10, atol=1e-10)

    cell = make_module(seqext, cell_type, 5, 19, cell=True, **arguments)
    assert list(cell.state_dict()) == list(weights)
    for name, weight in weights.items():
        setattr(cell, name, weight)
    stepped = case.run(layer, loop_over(lambda _, x, *states: cell(x, as_hx(states))))
    assert_close(stepped, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_state_grad_clip_clamps_each_state_at_each_step(cell_type, device):
    case = Case(cell_type, 5, 19, dtype=torch.float64, device=device)
    cell = make_module(nn, cell_type, 5, 19, cell=True)

    def clamped(states):
        copies = [state.clone() for state in flatten(states)]
        for state in copies:
            state.register_hook(lambda grad: grad.clamp(-0.2, 0.2))
        return copies

    def step(layer, x, *states):
        return clamped(functional_call(cell, cell_weights(layer), (x, as_hx(states))))

    torch_module = case.module(nn)
    expected = case.run(torch_module, lambda m, x, *states: loop_over(step)(m, x, *clamped(states)))
    assert not torch.allclose(expected["d_input"], case.run(torch_module)["d_input"])
    case.arguments = {"state_grad_clip": 0.2}
    assert_close(case.run_fused(case.module())[0], expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("clip", [None, 1.0])
def test_state_grad_clip_stops_an_explosion(clip, device):
    module = seqext.RNN(1, 8, bias=False, state_grad_clip=clip, device=device)
    module.weight_hh_l0.data = 3 * torch.eye(8, device=device)
    module(torch.zeros(200, 1, 1, device=device))[1].sum().backward()
    assert module.weight_hh_l0.grad.isfinite().all() == (clip is not None)
