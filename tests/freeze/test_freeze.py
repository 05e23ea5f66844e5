"""seqext.freeze: accuracy, the integer products' limits, errors, and the stored format."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support import CELL_TYPES, Case, OpLog
from torch import nn
from torch.nn.utils import parametrizations, prune

import seqext
from seqext._cli.workload import relative_error
from seqext._freeze.panels import pack
from seqext._ops.encoding import encode_config
from seqext._runtime.native import native

BOUNDS = {"float32": 2e-6, "int16": 1e-3}
DATA = Path(__file__).parents[1] / "data"
RESET = torch.arange(6 * 9).view(6, 9) % 7 == 0
FEATURES = {
    "plain": {},
    "multi_row_dot": {"arguments": {"num_layers": 2, "bidirectional": True, "batch_first": True}},
    "packed": {"packed": True, "arguments": {"bias": False}},
    "unbatched": {"unbatched": True, "strided": True},
    "options": {
        "arguments": {"layer_norm": True, "zoneout": 0.2, "recurrent_dropout": 0.5},
        "call": {"lengths": [6, 0, 1, 5, 6, 2, 3, 3, 4], "reset": RESET, "return_all_states": True},
    },
    "cell": {"cell": True, "arguments": {"layer_norm": True}},
    "bare cell": {"cell": True, "state": False, "arguments": {"bias": False}},
}


@torch.no_grad()
def error_of(case, precision):
    module = case.module()
    frozen = seqext.freeze(module, precision)
    with OpLog() as log:
        results = case.apply(frozen, *case.tensors())
    assert set(log.names) == {"frozen"}
    assert any(b.dtype == torch.int16 for b in frozen.buffers()) == (precision == "int16")
    exact = case.apply(module.double().eval(), *(x.double() for x in case.tensors()))
    return relative_error(results, exact)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("feature", FEATURES)
def test_accuracy(feature, precision, isa):
    for cell_type in CELL_TYPES:
        case = Case(cell_type, 91, 101, 9, 6, **FEATURES[feature])
        assert error_of(case, precision) < BOUNDS[precision]


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("plan", [(1, 1, 3, 4, 2), (2, 2, 2, 100, 100), (1, 3, 1, 1, 1)], ids=str)
def test_plans(plan, precision, isa):
    native.force_plan(native.Plan(*plan, *[native.Strategy.frozen] * 2))
    case = Case("LSTM", 600, 133, 9, 4, arguments={"proj_size": 77, "bidirectional": True})
    assert error_of(case, precision) < BOUNDS[precision]


def integer_product(weight, x):
    """x Wᵀ through the integer tile, as the difference of two relu cells."""
    halves = []
    for sign in (1, -1):
        cell = nn.RNNCell(x.shape[1], len(weight), bias=False, nonlinearity="relu")
        cell.weight_ih.data = sign * weight
        frozen = seqext.freeze(cell, "int16")
        assert frozen.panels_ih.dtype == torch.int16
        # Small rows, so that none is an outlier and multiplied in float32.
        factors = frozen.scale_ih[-x.shape[1] :].double()
        sizes = (x * factors).norm(dim=1, keepdim=True) * (weight / factors).norm(dim=1).max()
        scales = 2 ** -sizes.clamp(min=1).log2().ceil()
        halves.append(frozen((x * scales).float()) / scales)
    return halves[0] - halves[1]


@pytest.mark.parametrize("depth", [64, 1001, 40_000])
def test_no_sum_overflows(depth, isa):
    """Equal rows meet the Cauchy-Schwarz bound; among them are the worst cases for rounding."""
    spike = torch.eye(2, depth)
    rows = [torch.ones(depth), (-1.0) ** torch.arange(depth), spike[0], spike.sum(0)]
    rows += [torch.randn(depth), torch.randn(depth) + 1e4 * spike[1], torch.zeros(depth)]
    rows += [(torch.arange(depth) < count).float() for count in range(3, 60)]
    x = torch.stack(rows)
    x = torch.cat([x, -1e9 * x, 1e-9 * x])
    factors = pack(x, "int16")[1][-depth:]
    weight, x = x, x / factors**2  # equal once they have been equalised
    exact, norms = x.double() @ weight.double().T, (weight.double() / factors).norm(dim=1)
    # Rounding moves each of the two rows by at most sqrt(depth) / 2, against a norm over 32,000.
    bound = depth**0.5 / 32_000 * norms[:, None] * norms
    assert ((integer_product(weight, x) - exact).abs() <= bound).all()


@pytest.mark.parametrize("precision", BOUNDS)
def test_nan_stays_in_its_row_and_huge_inputs_saturate(precision, isa):
    module = nn.GRU(64, 64)
    frozen, x = seqext.freeze(module, precision), torch.randn(4, 5, 64)
    clean = frozen(x)[0]
    x[2, 1, 63], x[1, 3, 0], x[1, 4, 7] = torch.nan, torch.inf, -3e38
    output = frozen(x)[0]
    assert output[2:, 1].isnan().all()
    assert torch.equal(output[:2, 1], clean[:2, 1])
    assert torch.equal(output[:, [0, 2]], clean[:, [0, 2]])
    assert relative_error([output[:, 3:]], [module(x)[0][:, 3:].detach()]) < BOUNDS[precision]


@pytest.mark.parametrize("ratio", [1e5, 1e6, 1e12, 1e-6])
@pytest.mark.parametrize("cell_type", [nn.LSTM, nn.GRU, nn.RNN, nn.GRUCell])
@torch.no_grad()
def test_features_of_very_different_scales(cell_type, ratio, isa):
    module, x = cell_type(65, 128), torch.randn(9, 65)
    x[:, [3, 64]] *= ratio
    next(module.parameters())[:, [3, 64]] /= ratio
    result = seqext.freeze(module, "int16")(x)[0]
    assert relative_error([result], [module.double()(x.double())[0]]) < 3e-4


@torch.no_grad()
def test_outlier_weights_do_not_affect_other_rows(isa):
    weight, x = torch.randn(128, 64), torch.randn(9, 64)
    weight[0, 5], weight[1], weight[2], weight[:, 7] = 1e6, 1e6 * weight[1], 0, 0
    x[:, 7] *= 1e9
    exact = x.double() @ weight.double().T
    error = (integer_product(weight, x) - exact).norm(dim=0)
    assert (error <= 3e-4 * exact.norm(dim=0)).all()


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("sizes", [(63, 128), (64, 127)])
def test_checkpoint_of_other_sizes_is_rejected(sizes, precision):
    models = [seqext.freeze(nn.LSTM(*each, bias=False), precision) for each in (sizes, (64, 128))]
    for source, target in (models, models[::-1]):
        with pytest.raises(RuntimeError, match="size mismatch"):
            copy.deepcopy(target).load_state_dict(source.state_dict())


def test_version_1_checkpoint_of_other_sizes_is_rejected():
    stored = seqext.freeze(nn.LSTMCell(64, 128), "int16").state_dict()
    stored |= {name: stored[name][:512] for name in ("scale_ih", "scale_hh")}
    stored["format_version"] = torch.tensor(1)
    del stored["residual_ih"]
    seqext.freeze(nn.LSTMCell(64, 128), "int16").load_state_dict(stored)
    with pytest.raises(RuntimeError, match="size mismatch for scale_ih"):
        seqext.freeze(nn.LSTMCell(63, 128), "int16").load_state_dict(stored)


def test_int16_halves_all_but_the_first_input_weights_and_tiny_layers_stay_float32():
    module = nn.LSTM(256, 256, 2)
    stored = sum(x.nbytes for x in seqext.freeze(module, "int16").state_dict().values())
    assert stored < 0.51 * sum(x.nbytes for x in (module.weight_ih_l0, *module.parameters()))
    assert seqext.freeze(nn.GRU(8, 4), "int16").panels_hh_l0.dtype == torch.float32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(3, 33)
        self.layer = seqext.LSTM(33, 70, proj_size=31, layer_norm=True)
        self.cell = self.alias = nn.GRUCell(31, 9)

    def forward(self, x):
        return self.cell(self.layer(self.front(x))[0][-1])


def test_copy_is_independent():
    model, x, calls = Model(), torch.randn(4, 2, 3), []
    model.cell.register_forward_hook(lambda module, *_: calls.append(module))
    frozen = seqext.freeze(model)
    before = frozen.train()(x)
    assert calls == [frozen.cell] and frozen.alias is frozen.cell and not frozen.layer.training
    assert model.training and type(model.cell) is nn.GRUCell
    torch.testing.assert_close(before, model(x))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(frozen(x), before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
    ],
)
def test_computed_weights_are_taken_as_they_are_now(wrap):
    model, x = Model(), torch.randn(4, 2, 3)
    wrap(model.layer, "weight_hh_l0")
    wrap(model.front, "weight")
    model(x)
    for parameter in model.parameters():
        parameter.data.add_(0.01)
    torch.testing.assert_close(seqext.freeze(model)(x), model.eval()(x))


def test_other_dtypes_and_autocast():
    module, x = nn.LSTM(40, 64), torch.randn(3, 2, 40)
    frozen = seqext.freeze(module, "int16")
    with torch.autocast("cpu"):
        results = frozen(x)[0], frozen(x.bfloat16())[0]
    assert torch.equal(results[0], frozen(x)[0])
    assert torch.equal(results[1], frozen(x.bfloat16().float())[0].bfloat16())
    assert torch.equal(seqext.freeze(module.double(), "int16")(x.double())[0], results[0].double())


def test_errors_say_what_to_do():
    frozen = seqext.freeze(Model(), "int16")
    with pytest.raises(RuntimeError, match="Train the original model"):
        frozen(torch.randn(4, 2, 3)).sum().backward()
    for move in (lambda: frozen.layer.to("meta"), frozen.layer.half):
        with pytest.raises(RuntimeError, match="Move or cast the original model"):
            move()
    assert frozen.cpu().float() is frozen
    with pytest.raises(ValueError, match="should have 33 features"):
        frozen.layer(torch.randn(4, 2, 34))
    with pytest.raises(ValueError, match="Move the input"):
        frozen.cell(torch.empty(2, 31, device="meta"))
    with pytest.raises(ValueError, match="h0 must have shape"):
        frozen.cell(torch.randn(2, 31), torch.randn(3, 9))
    with pytest.raises(ValueError, match="precision should be"):
        seqext.freeze(Model(), "int4")
    with pytest.warns(UserWarning, match="found no recurrent"):
        seqext.freeze(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="same precision"):
        seqext.freeze(Model()).load_state_dict(frozen.state_dict())
    with pytest.raises(RuntimeError, match="format version 4"):
        frozen.load_state_dict(frozen.state_dict() | {"cell.format_version": torch.tensor(4)})


def test_raw_op_checks_its_weights():
    frozen, x = seqext.freeze(nn.GRUCell(64, 64), "int16"), torch.randn(2, 64)
    weights = list(frozen.buffers())[1:]
    op, mode = torch.ops.seqext.frozen.stack, encode_config(frozen._config)
    assert torch.equal(op([x, *weights], mode, 0.0, 64, 64)[0], frozen(x))
    wrong = [(weights, 65, 65), (weights, 64, 32), (weights, -1, -1), ([*weights, x], 64, 64)]
    for i, weight in enumerate(weights):
        is_optional = weight is frozen.residual_ih
        for other in ([], [weight[1:]], [weight.double()])[is_optional:]:
            wrong.append(([*weights[:i], *other, *weights[i + 1 :]], 64, 64))
    for tensors, *sizes in wrong:
        with pytest.raises(RuntimeError, match="seqext: "):
            op([x, *tensors], mode, 0.0, *sizes)


@pytest.mark.parametrize("precision", BOUNDS)
def test_copies_and_pickles(precision):
    frozen, x = seqext.freeze(Model(), precision), torch.randn(4, 2, 3)
    loaded = seqext.freeze(Model(), precision)
    loaded.load_state_dict(frozen.state_dict())
    for other in (loaded, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert torch.equal(other(x), frozen(x))


def test_format_version_1_still_opens(isa):
    """The file has an int16 `Model`'s state, its two frozen modules pickled, and their results."""
    stored = torch.load(DATA / "frozen_v1.pt", weights_only=False)
    frozen = seqext.freeze(Model(), "int16")
    frozen.load_state_dict(stored["state_dict"])
    assert relative_error([frozen(stored["input"])], [stored["output"]]) < 1e-4
    frozen.layer, frozen.cell = stored["layer"], stored["cell"]
    assert relative_error([frozen(stored["input"])], [stored["output"]]) < 1e-4
    frozen.load_state_dict(seqext.freeze(Model(), "int16").state_dict())  # they are today's now


def test_all_states_of_float16_input_under_bfloat16_autocast():
    frozen, x = seqext.freeze(nn.LSTM(4, 5)), torch.randn(3, 2, 4).half()
    expected = frozen(x, return_all_states=True)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(frozen(x, return_all_states=True), expected, rtol=0, atol=0)
