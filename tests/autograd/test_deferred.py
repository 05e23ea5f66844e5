"""Loops of single steps share one weight gradient; autograd must not be able to tell."""

import contextlib
import gc
import weakref

import pytest
import torch
from support import CELL_TYPES, make_module
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import seqext
from seqext._autograd import deferred
from seqext._cli.workload import flatten
from seqext._runtime.native import native


class WeightGradients(TorchDispatchMode):
    """Lists the rows of each call that computes them."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.seqext.backward.default and args[1] & native.FLAGS["weight_grad"]:
            self.rows.append(args[0][0].shape[-2])
        return op(*args, **(kwargs or {}))


def each(state, change):
    return tuple(map(change, state)) if isinstance(state, tuple) else change(state)


def loop(module, xs, between=lambda state: state, state=None):
    outputs = []
    for x in xs:
        if isinstance(module, nn.RNNBase):
            output, state = module(x[None], state)
        else:
            state = module(x, state)
            output = flatten(state)[0]
        outputs.append(output)
        state = each(state, between)
    return outputs, state


def loss_of(outputs):
    return sum((i + 1) * y.sin().sum() for i, y in enumerate(outputs))


def compare(scenario, cell_type="LSTM", cell=True, rows=3, **arguments):
    """Runs scenario(module, xs) on ours and on torch's; returns our weight gradients' rows."""
    results = []
    for library in (nn, seqext):
        torch.manual_seed(0)
        module = make_module(library, cell_type, 4, 6, cell=cell, dtype=torch.float64, **arguments)
        xs = torch.randn(5, rows, 4, dtype=torch.float64, requires_grad=True)
        with WeightGradients() as log:
            returned = scenario(module, xs)
        results.append((returned or [], [p.grad for p in module.parameters()], xs.grad))
    torch.testing.assert_close(results[1], results[0])
    return log.rows


def plain(module, xs):
    loss_of(loop(module, xs)[0]).backward()


@pytest.mark.parametrize("rows", [3, 32])
@pytest.mark.parametrize("cell", [True, False])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_loop_takes_one_weight_gradient(cell_type, cell, rows, monkeypatch):
    if cell_type.startswith("RNN"):
        assert compare(plain, cell_type, cell, rows) == [rows] * 5  # too small to gain
        monkeypatch.setattr(deferred, "MIN_UNGATED_WEIGHTS", 0)
    assert compare(plain, cell_type, cell, rows) == [5 * rows]


def test_stacks_projections_and_masked_states():
    assert compare(plain, cell=False, num_layers=2, proj_size=2) == [15]
    masked = lambda module, xs: loss_of(loop(module, xs, lambda h: h * 0.5)[0]).backward()  # noqa: E731
    assert compare(masked) == [15]


def test_detached_states_and_shrinking_batches():
    def scenario(module, xs):
        first, state = loop(module, xs[:2])
        second, state = loop(module, xs[2:4, :2], state=each(state, lambda h: h[:2]))
        third, _ = loop(module, xs[4:, :2], state=each(state, torch.detach))
        loss_of(first + second + third).backward()

    assert sorted(compare(scenario)) == [2, 10]


def test_deferred_grad_with_branching_state():
    def scenario(module, xs):
        state = loop(module, xs[:2])[1]
        loss_of(
            loop(module, xs[2:], state=state)[0] + loop(module, xs[3:], state=state)[0]
        ).backward()

    assert compare(scenario) == [21]


def test_partial_backward_leaves_no_pending_steps():
    def scenario(module, xs):
        outputs = loop(module, xs)[0]
        actual = torch.autograd.grad(outputs[-1].sum(), outputs[1], retain_graph=True)
        actual += torch.autograd.grad(outputs[-1].sum(), module.weight_hh, retain_graph=True)
        outputs[2].sum().backward(retain_graph=True)
        loss_of(outputs).backward()
        return actual

    compare(scenario)


def test_weights_that_stop_needing_gradients_for_a_step():
    def scenario(module, xs):
        outputs, state = [], None
        for i, x in enumerate(xs):
            module.weight_hh.requires_grad_(i not in (0, 2))
            state = module(x, state)
            outputs.append(state[0])
        loss_of(outputs).backward()

    compare(scenario)


def test_alternating_cells_get_separate_grads():
    def scenario(module, xs):
        other, state = type(module)(4, 6, dtype=torch.float64), None
        for x in xs:
            state = other(x, module(x, state))
        state[0].sum().backward()
        return [p.grad for p in other.parameters()]

    compare(scenario)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def scenario(module, xs):
        h = module(xs[0])
        for part in xs[1:].split(2):
            h = checkpoint(
                lambda x, h: loop(module, x, state=h)[1], part, h, use_reentrant=reentrant
            )
        h.sum().backward()

    compare(scenario, "GRU")


def test_differentiable_step_flushes_pending_grads():
    module, xs = seqext.GRUCell(4, 6), torch.randn(3, 2, 4)
    outputs = loop(module, xs)[0]
    expected = torch.autograd.grad(outputs[-1].sum(), list(module.parameters()), retain_graph=True)
    with contextlib.ExitStack() as stack:
        forward_mode = torch.autograd.forward_ad.dual_level()
        outputs[0].register_hook(lambda grad: (stack.enter_context(forward_mode), grad)[1])
        actual = torch.autograd.grad(outputs[-1].sum(), list(module.parameters()))
    torch.testing.assert_close(actual, expected)


def test_pending_steps_are_bounded(monkeypatch):
    monkeypatch.setattr(deferred, "_MAX_TOKENS", 6)
    assert compare(plain) == [6, 6, 3]


def test_layer_norm_and_clipping_match_one_call():
    layer = seqext.LSTM(4, 6, layer_norm=True, state_grad_clip=100.0, dtype=torch.float64)
    xs, weights = torch.randn(5, 3, 4, dtype=torch.float64), list(layer.parameters())
    state = tuple(torch.randn(2, 1, 3, 6, dtype=torch.float64))
    stepped = torch.autograd.grad(loss_of(loop(layer, xs, state=state)[0]), weights)
    torch.testing.assert_close(stepped, torch.autograd.grad(loss_of(layer(xs, state)[0]), weights))


def test_compiled_autograd_loses_no_step():
    module, xs = seqext.GRUCell(4, 6), torch.randn(3, 2, 4)
    expected = torch.autograd.grad(loss_of(loop(module, xs)[0]), list(module.parameters()))
    loss = loss_of(loop(module, xs)[0])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], list(expected))


def stop_at_the_head(loss, head, early, **options):
    loss.backward(inputs=list(head.parameters()), **options)


def stop_at_a_state(loss, head, early, **options):
    torch.autograd.grad(loss, early, **options)


def stop_by_an_error(loss, head, early, **options):
    hook = early.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward(**options)
    hook.remove()


@pytest.mark.parametrize("retained", [False, True])
@pytest.mark.parametrize("stop", [stop_at_the_head, stop_at_a_state, stop_by_an_error])
@pytest.mark.parametrize("cell", [True, False])
def test_backward_that_stops_early_holds_nothing(cell, stop, retained):
    module, head = make_module(seqext, "LSTM", 4, 6, cell=cell), nn.Linear(6, 4)
    x, state, states, storages, seen = torch.randn(3, 4), None, [], [], []
    for _ in range(5):
        (h,), state = loop(module, [x], state=state)
        x = head(h.view(3, 6))  # the output is fed back
        h.register_hook(lambda grad: seen.append(weakref.ref(grad.untyped_storage())))
        states.append(h)
        storages.append(weakref.ref(x.untyped_storage()))
    stop(x.sum(), head, states[1], retain_graph=retained)
    assert len(seen) > 2
    if not retained:
        del x, h, state, states
    gc.collect()
    assert not any(ref() is not None for ref in seen + storages * (not retained))


def test_loop_over_computed_weights_takes_one_gradient_too():
    def scenario(module, xs):
        weights = {name: weight.tanh() for name, weight in module.named_parameters()}
        plain(lambda *arguments: torch.func.functional_call(module, weights, arguments), xs)

    assert compare(scenario) == [15]


def test_weights_computed_for_each_step_keep_their_own_gradients():
    def scenario(module, xs):
        state = None
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            for i, x in enumerate(xs):  # each is freed at once, and its id and memory used again
                weights = {"weight_hh": module.weight_hh * i}
                state = torch.func.functional_call(module, weights, (x, state))
                del weights
        state[0].sum().backward()

    assert compare(scenario) == [3] * 5


def test_deferred_batch_of_wide_inputs_is_bounded():
    cell, x, h = seqext.GRUCell(50_000, 8), torch.randn(8, 50_000), None
    for _ in range(64):
        h = cell(x, h)
    with torch.profiler.profile(profile_memory=True) as profile:
        h.sum().backward()
    copies = [event.cpu_memory_usage for event in profile.events() if event.name == "aten::cat"]
    assert 0 < max(copies) < 16 << 20
