"""Integer products with live weights, under torch's switch."""

import contextlib
import copy

import pytest
import torch
from support import Case, Tf32Product, assert_uses_fused_op, flatten
from torch import nn

import seqext
from seqext._cli.workload import relative_error
from seqext._runtime.native import native

INT16 = native.Strategy.int16
gains = pytest.mark.skipif(
    native.get_instruction_set() in ("avx512", "neon", "portable"),
    reason="integers are no faster on this CPU",
)


@contextlib.contextmanager
def switch(value):
    before = torch.backends.mkldnn.rnn.fp32_precision
    torch.backends.mkldnn.rnn.fp32_precision = value
    try:
        yield
    finally:
        torch.backends.mkldnn.rnn.fp32_precision = before


def force(split=(1, 1, 1, 64, 6)):
    native.force_plan(native.Plan(*split, INT16, INT16))


def simulate(module, x, product):
    h = c = x.new_zeros(x.shape[1], module.hidden_size)
    outputs = []
    for step in x:
        a = product(step, module.weight_ih_l0) + module.bias_ih_l0
        b = product(h, module.weight_hh_l0) + module.bias_hh_l0
        if module.mode == "LSTM":
            i, f, g, o = (a + b).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        else:
            r, z, _ = (a + b).sigmoid().chunk(3, 1)
            h = torch.lerp((a.chunk(3, 1)[2] + r * b.chunk(3, 1)[2]).tanh(), h, z)
        outputs.append(h)
    return torch.stack(outputs)


def results(module, x, grad, run):
    x = x.detach().requires_grad_()
    output = run(module, x)
    actual = torch.autograd.grad(output, [x, *module.parameters()], grad.to(x))
    names = ["output", "input", *(name for name, _ in module.named_parameters())]
    return dict(zip(names, [output.detach(), *actual], strict=True))


def check_against_tf32(module, x, grad, along=()):
    """Each whole result is as accurate as TF32's, and each slice `along` a dimension nearly so."""
    with assert_uses_fused_op(), switch("tf32"):
        fused_module = results(module, x, grad, lambda module, x: module(x)[0])
    assert native.get_last_plan().recurrent == INT16
    double = copy.deepcopy(module).double(), x.double(), grad
    exact = results(*double, lambda module, x: module(x)[0])
    baseline = results(*double, lambda module, x: simulate(module, x, Tf32Product.apply))
    plain = results(module, x, grad, lambda module, x: simulate(module, x, nn.functional.linear))
    for name, expected in exact.items():
        error, bound, noise = (
            (values[name] - expected).norm() for values in (fused_module, baseline, plain)
        )
        bound += 4 * noise  # the simulation has none of float32's own rounding
        assert error <= bound, (
            f"{name}: {error / expected.norm():.1e}, {bound / expected.norm():.1e}"
        )
    for name, dim in along:
        error, size = (
            values.transpose(0, dim).flatten(1).norm(dim=1)
            for values in (fused_module[name] - exact[name], exact[name])
        )
        assert (error <= 2e-3 * size).all(), f"{name} along {dim}: {(error / size).max():.1e}"


def problem(cell_type="LSTM", input=96, hidden=128, steps=12, rows=24):
    module = getattr(seqext, cell_type)(input, hidden)
    return module, torch.randn(steps, rows, input), torch.randn(steps, rows, hidden)


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_random_weights(cell_type, isa):
    force()
    check_against_tf32(*problem(cell_type, 97, 141))


@gains
@pytest.mark.parametrize("sizes", [(512, 512, 4, 32), (2100, 128, 8, 16)], ids=str)
def test_deep_products(sizes):
    check_against_tf32(*problem("LSTM", *sizes))


@gains
def test_trained_weights():
    """A layer that has learnt to recall its input of two steps ago."""
    module, head = seqext.LSTM(64, 128), nn.Linear(128, 64)
    optimizer = torch.optim.Adam([*module.parameters(), *head.parameters()], 0.01)

    def batch():
        symbols = torch.randint(64, (12, 32))
        x = nn.functional.one_hot(symbols, 64).float() + 0.05 * torch.randn(12, 32, 64)
        output = module(x)[0]
        scores = head(output[2:]).flatten(0, 1)
        return x, output, nn.functional.cross_entropy(scores, symbols[:-2].flatten())

    with switch("tf32"):
        for _ in range(200):
            optimizer.zero_grad()
            batch()[2].backward()
            optimizer.step()
    assert native.get_last_plan().recurrent == INT16
    x, output, loss = batch()
    assert loss < 0.5
    check_against_tf32(module, x, torch.autograd.grad(loss, output)[0])


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
class TestScales:
    @pytest.fixture(autouse=True, params=[(1, 1, 1, 64, 16), (1, 2, 2, 8, 3)], ids=str)
    def forced(self, request):
        force(request.param)

    @pytest.mark.parametrize("scale", [1e-27, 1e25])
    def test_tiny_and_huge_gradients(self, cell_type, scale):
        module, x, grad = problem(cell_type)
        check_against_tf32(module, x, grad * scale)

    def test_gradients_that_vanish_over_time(self, cell_type):
        module, x, grad = problem(cell_type, steps=60, rows=6)
        grad[:-1] = 0
        x[8:, :, 0] = 0  # this feature's weights learn from the first steps alone
        check_against_tf32(module, x, grad, [("input", 0), ("weight_ih_l0", 1)])

    def test_rows_of_different_scales(self, cell_type):
        module, x, grad = problem(cell_type)
        grad[:, ::5] *= 1e6
        check_against_tf32(module, x, grad, [("input", 1)])

    @pytest.mark.parametrize("which", [slice(0, 128), slice(7, 8)], ids=["a gate", "a unit"])
    def test_gates_of_different_scales(self, cell_type, which):
        module, x, grad = problem(cell_type)
        module.bias_ih_l0.data[128:][which] = -14  # its gradient is a millionth of the others'
        check_against_tf32(module, x, grad, [("weight_ih_l0", 0), ("weight_hh_l0", 0)])

    def test_one_unit_with_a_huge_gradient(self, cell_type):
        module, x, grad = problem(cell_type)
        grad[..., 3] *= 1e6
        for weight in (module.weight_ih_l0, module.weight_hh_l0):
            weight.data[3::128] /= 1e6
        check_against_tf32(module, x, grad, [("weight_ih_l0", 0), ("weight_hh_l0", 0)])

    @pytest.mark.parametrize("ratio", [1e6, 1e-6])
    def test_features_of_different_scales(self, cell_type, ratio):
        module, x, grad = problem(cell_type)
        x[..., 5] *= ratio
        module.weight_ih_l0.data[:, 5] /= ratio
        check_against_tf32(module, x, grad, [("input", 2), ("weight_ih_l0", 1)])


def test_no_sum_overflows(isa):
    """Equal values make every product meet the Cauchy-Schwarz bound."""
    force((1, 1, 1, 64, 8))
    module = seqext.RNN(1024, 512, bias=False, nonlinearity="relu")
    for weight in module.parameters():
        nn.init.constant_(weight, 1e-4)
    x, grad = torch.ones(8, 64, 1024), torch.ones(8, 64, 512)
    fused_module = results(module, x, grad, lambda module, x: module(x)[0])
    exact = results(module.double(), x.double(), grad, lambda module, x: module(x)[0])
    assert relative_error(fused_module.values(), exact.values()) < 2e-3


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_gradient_that_is_not_finite_shows_and_stays_in_its_row(bad, isa):
    force()
    module, x, grad = problem()
    grad[-1, 2, 5] = bad
    actual = results(module, x, grad, lambda module, x: module(x)[0])
    assert actual["input"].isfinite().all(2).all(0).tolist() == [row != 2 for row in range(24)]
    assert not any(actual[name].isfinite().all() for name, _ in module.named_parameters())


@pytest.mark.parametrize("split", [(2, 1, 1, 7, 2), (1, 3, 1, 2, 3), (1, 1, 3, 100, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_options_and_splits(split, dtype, isa):
    arguments = {"bidirectional": True, "zoneout": 0.3, "recurrent_dropout": 0.5}
    for case in [
        Case("LSTM", 67, 150, 11, 5, arguments={"proj_size": 49, **arguments}),
        Case("GRU", 530, 51, 11, 5, packed=True, arguments={"layer_norm": True}),
        Case("GRU", 3, 75, 7, cell=True),
    ]:
        case.dtype = dtype
        force(split)
        values, inferred = case.run_fused(case.module())
        assert native.get_last_plan().recurrent == INT16
        exact = case.run(case.module().double())
        bound = 1e-3 if dtype == torch.float32 else 1e-2
        assert relative_error(values.values(), exact.values()) < bound
        assert relative_error(inferred.values(), list(exact.values())[: len(inferred)]) < bound


@gains
@pytest.mark.parametrize("compiled", [False, True])
def test_precision_flag_is_read_at_each_call(compiled):
    module, x, _ = problem()
    run = torch.compile(module, backend="aot_eager") if compiled else module
    default = flatten(run(x))
    for value in ("tf32", "ieee", "bf16", "none"):
        with switch(value):
            output = flatten(run(x))
            forward = native.get_last_plan().recurrent
            output[0].sum().backward()
        on = value in ("tf32", "bf16")
        assert (forward == INT16, native.get_last_plan().recurrent == INT16) == (on, on)
        assert all(map(torch.equal, output, default)) != on


@pytest.mark.parametrize("value", ["none", "tf32"])
def test_bfloat16_uses_int16_only_under_the_precision_flag(value, isa):
    with switch(value):
        Case("LSTM", 96, 128, 24, 12, dtype=torch.bfloat16).check_against_torch()
    expected = value == "tf32" and isa in ("sse2", "avx2", "avx512_vnni")
    assert (native.get_last_plan().recurrent == INT16) == expected


@pytest.mark.parametrize("value", ["tf32", "bf16"])
def test_global_precision_and_disabled_onednn_leave_float32(value, monkeypatch):
    module, x, _ = problem()
    expected = module(x)[0]
    with switch(value), torch.backends.mkldnn.flags(False, allow_tf32=None):
        assert torch.equal(module(x)[0], expected)
    monkeypatch.setattr(torch.backends, "fp32_precision", value)
    assert torch.equal(module(x)[0], expected)


@gains
def test_precision_flag_applies_to_enable_and_generated_cells():
    x = torch.randn(12, 24, 96)
    for module in (nn.LSTM(96, 128), seqext.SLSTM(96, 128), seqext.MinGRU(96, 384)):
        with seqext.enable():
            default = module(x)[0]
            assert native.get_last_plan().input != INT16
            with switch("tf32"):
                output = module(x)[0]
        assert native.get_last_plan().input == INT16
        assert 1e-6 < relative_error([output], [default]) < 3e-4
