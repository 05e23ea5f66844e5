"""All of autograd and torch.func. The oracle is torch.nn, or a loop over first-order gradients."""

import contextlib
import itertools

import pytest
import torch
from support import Case, OpLog, assert_uses_fused_op, each_module, flatten
from torch import func, nn
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqext

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BOTH = {"num_layers": 2, "bidirectional": True}
RESET = torch.arange(12).view(4, 3) % 5 == 0
WITH_OPTIONS = {
    "packed": {"packed": True, "arguments": {**BOTH, "proj_size": 2}},
    "lengths and reset": {"arguments": BOTH, "call": {"lengths": [2, 0, 4], "reset": RESET}},
    "norm": {"arguments": {"layer_norm": True}, "call": {"return_all_states": True}},
    "cell with norm": {"cell": True, "arguments": {"layer_norm": True}},
    "masks": {"arguments": {"recurrent_dropout": 0.3, "weight_dropout": 0.3, "zoneout": 0.3}},
}
PLAIN = [Case(k, 2, 3, cell=c) for k in ("LSTM", "GRU", "RNN") for c in (False, True)]
ALL = {case.cell_type + "Cell" * case.cell: case for case in PLAIN}
ALL |= {name: Case("LSTM", 2, 3, **fields) for name, fields in WITH_OPTIONS.items()}
ALL = {name: Case(**vars(case) | {"dtype": torch.float64}) for name, case in ALL.items()}
each_option = pytest.mark.parametrize("case", ALL.values(), ids=ALL)


def loss(results):
    return sum((result * (result + 1)).sum() for result in flatten(results))


def agree(case, compute):
    """Checks that compute(module, inputs) is the same for both libraries. Returns our ops."""
    values = []
    for library in (nn, seqext):
        with OpLog() as log:
            inputs = [tensor.requires_grad_() for tensor in case.tensors()]
            values.append(compute(case.module(library), inputs))
    assert_close(*values)
    return log.names


@each_module()
def test_any_subset_needs_gradients(case):
    def compute(module, inputs):
        leaves, actual = [*inputs, *module.parameters()], []
        for expected in itertools.product([False, True], repeat=len(leaves)):
            for leaf, want in zip(leaves, expected, strict=True):
                leaf.requires_grad_(want).grad = None
            total = loss(case.apply(module, *inputs))
            assert total.requires_grad or not any(expected)
            if any(expected):
                total.backward()
            actual.append([leaf.grad for leaf in leaves])
        return actual

    assert "backward" in agree(case, compute)


@pytest.mark.parametrize("create_graph", [False, True])
@each_module()
def test_any_subset_of_results_with_a_retained_graph_in_eval(case, create_graph):
    def compute(module, inputs):
        results, leaves = case.apply(module.eval(), *inputs), [*inputs, *module.parameters()]
        subsets = [s for n in (1, 2, 3) for s in itertools.combinations(results, n)]
        return [
            grad(loss(s), leaves, retain_graph=True, create_graph=create_graph) for s in subsets
        ]

    uses_torch_ops = create_graph and case.cell and case.cell_type == "RNN"
    assert set(agree(case, compute)) == ({"forward"} if uses_torch_ops else {"forward", "backward"})


@pytest.mark.parametrize("reentrant", [False, True])
@each_option
def test_checkpoint(case, reentrant):
    module, actual = case.module(), []
    for wrap in (lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant), lambda f, *x: f(*x)):
        module.zero_grad()
        inputs = [tensor.requires_grad_() for tensor in case.tensors()]
        with assert_uses_fused_op():
            loss(wrap(lambda *x: tuple(case.apply(module, *x)), *inputs)).backward()
        actual.append([leaf.grad for leaf in (*inputs, *module.parameters())])
    assert_close(*actual)


@each_option
def test_saved_tensor_hooks_hold_all_that_backward_reads(case):
    module, packed = case.module(), []

    def pack(tensor):
        packed.append(tensor.detach())
        return tensor.detach().clone()

    def apply(module, *inputs):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            results = [result.clone() for result in case.apply(module, *inputs)]
        for tensor in packed:
            if tensor.is_floating_point():
                tensor.data.fill_(torch.nan)
        return results

    expected = case.run(case.module())
    assert_close(case.run(module, apply), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fields", [{}, {"unbatched": True}], ids=str)
@each_module()
def test_results_edited_in_place(case, fields):
    case = Case(**vars(case) | fields)
    edited = case.run(case.module(), lambda *a: [y.mul_(2).relu_() for y in case.apply(*a)])
    assert_close(
        edited, case.run(case.module(nn), lambda *a: [(2 * y).relu() for y in case.apply(*a)])
    )

    def behind_autograds_back(module, *inputs):
        results = case.apply(module, *inputs)
        for result in results:
            result.data.zero_()
        return results

    actual = [case.run(case.module(), behind_autograds_back), case.run(case.module(nn))]
    assert_close(*({k: v for k, v in f.items() if k.startswith("d_")} for f in actual))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
def test_residual_added_in_place_with_batch_first(cell_type, create_graph):
    arguments = {"batch_first": True, "num_layers": 2}
    case = Case(cell_type, 7, state=False, dtype=torch.float64, arguments=arguments)

    def compute(module, inputs):
        x = inputs[0] * 2
        x += module(x)[0]
        return grad(loss(x), [*inputs, *module.parameters()], create_graph=create_graph)

    assert agree(case, compute) == ["forward", "backward"]


@pytest.mark.parametrize("cell", [False, True])
def test_input_of_frozen_parameters_may_be_edited_in_place(cell):
    case = Case("RNN", 7, cell=cell, dtype=torch.float64)

    def compute(module, inputs):
        x, h = (tensor * 2 for tensor in inputs)
        x += case.apply(module.requires_grad_(False), x, h)[0]
        return grad(loss([x, h.mul_(3)]), inputs)

    assert agree(case, compute) == ["forward", "backward"]


@each_module()
def test_weight_edited_before_backward_is_an_error(case):
    total = loss(case.apply(module := case.module(), *case.tensors()))
    with torch.no_grad():
        list(module.parameters())[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@each_module()
def test_double_backward_with_a_carried_state(case):
    def compute(module, inputs):
        first = case.apply(module, *inputs)
        second = case.apply(module, inputs[0].cos(), *first[1 - len(inputs) :])
        leaves = [*inputs, *module.parameters()]
        slopes = grad(loss(second), leaves, create_graph=True)
        return slopes, grad(loss(slopes), leaves)

    assert "forward" in agree(case, compute)


def as_function(case):
    """The case as a function of its inputs and weights, and those."""
    module, inputs = case.module(), case.tensors()
    names = [name for name, _ in module.named_parameters()]

    def function(*tensors):
        weights = dict(zip(names, tensors[len(inputs) :], strict=True))

        def call(*args, **kwargs):
            return func.functional_call(module, weights, args, kwargs)

        call.batch_first = False
        return tuple(case.apply(call, *tensors[: len(inputs)]))

    return function, tuple(x.detach().requires_grad_() for x in (*inputs, *module.parameters()))


@each_option
def test_gradgradcheck(case):
    function, leaves = as_function(case)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    total = loss(function(*leaves))
    assert_close(grad(total, leaves, create_graph=True), grad(total, leaves))


def test_state_grad_clip_applies_on_every_backend():
    function, leaves = as_function(Case(dtype=torch.float64, arguments={"state_grad_clip": 0.01}))
    fused = grad(loss(function(*leaves)), leaves)
    assert max(state.abs().max() for state in fused[1:3]) <= 0.01
    assert_close(grad(loss(function(*leaves)), leaves, create_graph=True), fused)
    assert_close(func.grad(lambda x: loss(function(*x)))(leaves), fused)


@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
@each_option
def test_batched_gradients(case, how):
    function, leaves = as_function(case)
    result = function(*leaves)[-1]
    seeds = torch.randn(3, *result.shape, dtype=result.dtype)

    def pull(seed, **kwargs):
        return grad(result, leaves, seed, retain_graph=True, **kwargs)

    looped = [torch.stack(parts) for parts in zip(*map(pull, seeds), strict=True)]
    actual = func.vmap(pull)(seeds) if how == "vmap" else pull(seeds, is_grads_batched=True)
    assert_close(actual, looped)


@each_option
def test_forward_mode_and_jacobians(case):
    if case.packed:  # torch's packing has no forward derivative
        case = Case(**vars(case) | {"packed": False})
    function, leaves = as_function(case)
    jacobian = torch.autograd.functional.jacobian(lambda *x: function(*x)[0], leaves)
    everything = tuple(range(len(leaves)))
    assert_close(func.jacrev(lambda *x: function(*x)[0], everything)(*leaves), jacobian)
    tangents = tuple(torch.randn_like(leaf) for leaf in leaves)
    expected = sum(torch.tensordot(j, t, t.dim()) for j, t in zip(jacobian, tangents, strict=True))
    assert_close(func.jvp(function, leaves, tangents)[1][0], expected)
    with torch.no_grad(), forward_ad.dual_level():
        result = function(*map(forward_ad.make_dual, leaves, tangents))[0]
        assert_close(forward_ad.unpack_dual(result).tangent, expected)


@each_module(input=2, hidden=3, state=False)
def test_hessian(case):
    fused_module, torch_module, x = case.module(), case.module(nn), case.tensors()[0]
    expected = torch.autograd.functional.hessian(lambda x: loss(torch_module(x)), x)
    assert_close(func.hessian(lambda x: loss(fused_module(x)))(x), expected)
    assert_close(
        torch.autograd.functional.hessian(lambda x: loss(fused_module(x)), x, vectorize=True),
        expected,
    )


@pytest.mark.parametrize("mapped", ["samples", "ensemble"])
@each_option
def test_vmap_of_grad(case, mapped):
    if case.packed:  # torch's packing has no batching rule
        case = Case(**vars(case) | {"packed": False})
    function, leaves = as_function(case)
    count = len(case.tensors())
    dims = [0 if (i < count) == (mapped == "samples") else None for i in range(len(leaves))]
    members = [
        [x if d is None else x * k for x, d in zip(leaves, dims, strict=True)] for k in (1, -2)
    ]
    with assert_uses_fused_op():
        looped = [grad(loss(function(*member)), member) for member in members]
    stacked = [
        a if d is None else torch.stack([a, b]) for a, b, d in zip(*members, dims, strict=True)
    ]
    slopes = func.grad(lambda *x: loss(function(*x)), tuple(range(len(leaves))))
    actual = func.vmap(slopes, tuple(dims), randomness="same")(*stacked)
    assert_close(actual, [torch.stack(parts) for parts in zip(*looped, strict=True)])


def test_vmap_over_lengths_and_resets():
    module, x = seqext.GRU(5, 7, bidirectional=True), torch.randn(3, 4, 5)
    lengths, reset = torch.tensor([2, 0, 4]), RESET.T
    each = func.vmap(lambda x, n, r: module(x, lengths=n, reset=r), out_dims=1)
    assert_close(each(x, lengths, reset), module(x.transpose(0, 1), None, lengths, RESET))
    with pytest.raises(ValueError, match="lengths must lie between 0 and 4, got 5"):
        each(x, lengths + 1, reset)


@pytest.mark.parametrize("option", ["zoneout", "recurrent_dropout", "weight_dropout"])
def test_vmap_draws_a_mask_for_each_sample(option):
    module, x = seqext.LSTM(5, 7, **{option: 0.5}), torch.randn(4, 3, 5)
    results = func.vmap(lambda _: module(x)[0], randomness="different")(torch.zeros(2))
    assert not torch.equal(*results)


def test_transform_draws_the_zoneout_masks_that_eager_does():
    module, x = seqext.LSTM(5, 7, zoneout=0.5), torch.randn(4, 3, 5)
    torch.manual_seed(1)
    eager = module(x)[0]
    torch.manual_seed(1)
    torch.testing.assert_close(func.vjp(lambda x: module(x)[0], x)[0], eager)


@each_module()
def test_wrong_state_is_not_broadcast_under_a_transform(case):
    module, (x, *states) = case.module(), case.tensors()
    with pytest.raises(RuntimeError, match="hidden"):
        func.grad(lambda x: loss(case.apply(module, x, *(s[..., :1, :] for s in states))))(x)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
@each_module()
def test_nothing_is_recorded_unless_asked_for(case, context):
    module = case.module().requires_grad_(context is not contextlib.nullcontext)
    with context(), assert_uses_fused_op():
        assert not any(y.requires_grad for y in case.apply(module, *case.tensors()))
