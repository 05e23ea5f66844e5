"""Under `enable()`, `vmap` and full graphs work where torch.nn's own layers fail."""

import pytest
import torch
from support import CELL_TYPES, Case, count_cpu_calls, each_module, flatten
from torch import func, nn
from torch.testing import assert_close

import seqext

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
SAMPLE_COUNT = 3


def stack_samples(samples):
    return [torch.stack(parts) for parts in zip(*samples, strict=True)]


def compute_grads(results, leaves):
    return torch.autograd.grad(sum(result.sin().sum() for result in results), leaves)


@pytest.mark.filterwarnings("error")
@each_module()
def test_vmap_over_inputs_equals_a_loop(case):
    module, (x, *states) = case.module(nn), case.tensors()
    inputs = torch.randn(SAMPLE_COUNT, *x.shape, dtype=x.dtype, requires_grad=True)
    leaves = [inputs, *module.parameters()]
    expected = stack_samples(case.apply(module, x, *states) for x in inputs)
    with seqext.enable(), count_cpu_calls() as get_call_count:
        actual = func.vmap(lambda x: case.apply(module, x, *states))(inputs)
        assert get_call_count() == (not case.cell)
    assert_close(actual, expected)
    assert_close(compute_grads(actual, leaves), compute_grads(expected, leaves))


@pytest.mark.parametrize("is_subclass", [False, True])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
def test_ensemble_gradients_equal_each_members(cell_type, is_subclass):
    cls = getattr(nn, cell_type)
    cls = type("Subclass", (cls,), {}) if is_subclass else cls
    members = [cls(3, 4, 2, bidirectional=True, batch_first=True).double() for _ in range(3)]
    x = torch.randn(2, 5, 3, dtype=torch.float64)
    expected = stack_samples(compute_grads([m(x)[0]], list(m.parameters())) for m in members)

    def compute_loss(weights):
        return func.functional_call(members[0], weights, x)[0].sin().sum()

    with seqext.enable(), count_cpu_calls() as get_call_count:
        actual = func.vmap(func.grad(compute_loss))(func.stack_module_state(members)[0])
        assert get_call_count() >= len(members)
    assert_close(list(actual.values()), expected)


@pytest.mark.parametrize("cell_type", CELL_TYPES[:2])
def test_hessian_equals_autograds(cell_type):
    case = Case(cell_type, input=2, hidden=3, rows=1, steps=2, dtype=torch.float64)
    module, (x, *states) = case.module(nn), case.tensors()

    def compute_loss(x):
        return case.apply(module, x, *states)[0].sin().sum()

    def compute_tangent(x):
        return func.jvp(compute_loss, (x,), (x,))[1]

    expected = torch.autograd.functional.hessian(compute_loss, x)
    expected_tangents = torch.stack([compute_tangent(x), compute_tangent(2 * x)])
    with seqext.enable():
        assert_close(func.hessian(compute_loss)(x), expected)
        assert_close(func.jacrev(func.grad(compute_loss))(x), expected)
        assert_close(func.vmap(compute_tangent)(torch.stack([x, 2 * x])), expected_tangents)


def test_vmap_follows_randomness_for_dropout():
    layer, inputs = nn.GRU(3, 16, 2, dropout=0.5), torch.randn(5, 2, 3).expand(2, 5, 2, 3)
    with seqext.enable():
        with pytest.raises(RuntimeError, match="randomness"):
            func.vmap(layer)(inputs)
        assert torch.allclose(*func.vmap(layer, randomness="same")(inputs)[0], atol=1e-6)
        assert not torch.allclose(*func.vmap(layer, randomness="different")(inputs)[0], atol=1e-3)


def test_disable_restores_torchs_vmap_error():
    layer, inputs = nn.GRU(3, 4), torch.randn(2, 5, 2, 3)
    with seqext.enable():
        func.vmap(layer)(inputs)
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        func.vmap(layer)(inputs)


@pytest.fixture
def allow_rnn():
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


class ScaledLSTM(nn.LSTM):
    def forward(self, input):
        return super().forward(2 * input)


@pytest.mark.parametrize(
    ("cls", "backend"),
    [
        (nn.LSTM, "aot_eager"),
        (nn.GRU, "aot_eager"),
        (ScaledLSTM, "aot_eager"),
        pytest.param(nn.LSTM, "inductor", marks=pytest.mark.slow),
    ],
)
def test_full_graph_trains_on_the_kernels(cls, backend, allow_rnn):
    layer, x = cls(3, 4, 2, batch_first=True), torch.randn(2, 5, 3)
    expected, weights = flatten(layer(x)), list(layer.parameters())
    with seqext.enable(), count_cpu_calls() as get_call_count:
        actual = flatten(torch.compile(layer, backend=backend, fullgraph=True)(x))
        assert get_call_count() == 1
    assert_close(actual, expected)
    assert_close(compute_grads(actual, weights), compute_grads(expected, weights))


def test_compiled_layer_returns_to_torch_after_disable(allow_rnn):
    layer, x = nn.GRU(3, 4), torch.randn(2, 1, 3)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    with count_cpu_calls() as get_call_count:
        with seqext.enable():
            compiled(x)
        assert_close(compiled(x), layer(x))
        assert get_call_count() == 1


def test_compiled_subclass_keeps_its_overridden_step(allow_rnn):
    class NegatedState(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return -hx

    layer, x = NegatedState(3, 4), torch.randn(2, 1, 3)
    expected = layer(x)
    with seqext.enable():
        assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), expected)


def test_strict_export_stays_torchs(allow_rnn):
    with seqext.enable():
        program = torch.export.export(nn.GRU(3, 4), (torch.randn(2, 3),), strict=True)
    assert "aten.gru.input" in str(program.graph) and "seqext" not in str(program.graph)
