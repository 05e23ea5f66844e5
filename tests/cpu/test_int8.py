"""Frozen int8 products: no sum overflows, and the error is that of 8 bits for any features."""

import copy

import pytest
import torch
from support import CELL_TYPES, flatten, make_module
from test_int16_range import FEATURES, SIZE, WEIGHTS

import seqext
from seqext._cli.workload import relative_error
from seqext._runtime.native import native

INT8 = native.Strategy.int8
# Each operand's rounding is 0.29 / 36 of its typical value, unless a few values are far larger.
MAX_ERROR = 0.02


def make_product(weight):
    """Returns a frozen cell whose h is `relu(x @ weight.T)` followed by `relu(-x @ weight.T)`."""
    cell = seqext.RNNCell(weight.shape[1], 2 * len(weight), bias=False, nonlinearity="relu")
    cell.weight_ih.data = torch.cat([weight, -weight])
    return seqext.freeze(cell, "int8")


def multiply(cell, x):
    positive, negative = cell(x).chunk(2, 1)
    assert native.get_last_plan().input == INT8
    return positive - negative


def make_extreme_rows(depth):
    """Rows that are parallel to each other within a half of a word, with 1 to 32 values a group."""
    k = torch.arange(depth)
    rows = [(k % 32 < count).float() for count in range(1, 33)]
    rows += [(k % 4 < 2) * (k % 32 < count).float() for count in range(2, 33, 2)]
    rows += [row * (1 - k % 2 * 2) for row in rows]
    return torch.stack(rows) / depth**0.5


@pytest.mark.parametrize("depth", [64, 97, 512, 1100])
def test_parallel_operands_do_not_overflow(depth, isa):
    rows = make_extreme_rows(depth)
    weight = torch.cat([rows, rows.roll(1, 1), torch.randn(64, depth) / depth**0.5])
    x = torch.cat([rows, -rows])
    bound = MAX_ERROR * x.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert ((multiply(make_product(weight), x) - x @ weight.T).abs() <= bound).all()


@pytest.mark.parametrize("depth", [64, 65, 127, 513, 1500])
@pytest.mark.parametrize("row_count", [1, 2, 3, 5, 6, 19])
def test_product_is_quantized_and_accurate(depth, row_count, isa):
    weight, x = torch.randn(75, depth) / depth**0.5, torch.randn(row_count, depth)
    assert 1e-3 < relative_error([multiply(make_product(weight), x)], [x @ weight.T]) < MAX_ERROR


def test_instruction_sets_give_the_same_integers(isa):
    cell = make_product(torch.randn(75, 200) / 14)
    # Multiples of 1/64 have exact sums of squares, and so equal scales in any order of summation.
    cell.scale_ih[-201:-1] = 1
    x = torch.randint(-64, 65, (7, 200)) / 64
    actual = multiply(cell, x)
    native.set_instruction_set(native.list_instruction_sets()[0])
    torch.testing.assert_close(actual, multiply(cell, x), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_features_of_any_scale(scale, isa):
    weight, x = torch.randn(64, 128) / 11 / scale, torch.randn(5, 128) * scale
    assert relative_error([multiply(make_product(weight), x)], [x @ weight.T]) < MAX_ERROR


def test_nan_stays_in_its_row_and_zero_stays_zero(isa):
    x = torch.randn(4, 128)
    x[1, 77], x[2] = torch.nan, 0
    result = multiply(make_product(torch.randn(64, 128) / 11), x)
    assert result[1].isnan().all() and result[[0, 3]].isfinite().all() and not result[2].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weight_that_is_not_finite_gives_nan(value):
    weight = torch.randn(64, 128) / 11
    weight[5, 9] = value
    assert multiply(make_product(weight), torch.randn(3, 128))[:, 5].isnan().all()


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("features", FEATURES)
def test_outliers_keep_the_error_and_rows_independent(weights, features, isa):
    module, x = seqext.GRU(SIZE, SIZE), torch.randn(8, 32, SIZE)
    WEIGHTS[weights](module.weight_ih_l0.data)
    FEATURES[features](x, module.weight_ih_l0.data)
    frozen = seqext.freeze(module, "int8")
    output = frozen(x)[0]
    assert native.get_last_plan().input == INT8
    # The largest feature that is no outlier rounds the others to steps of 1/20 of a result.
    assert relative_error([output], [module.double()(x.double())[0]]) < 0.03
    assert torch.equal(frozen(x[:, 3:4])[0], output[:, 3:4])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("split", [(1, 1, 1, 64, 3), (2, 2, 1, 3, 2), (1, 1, 3, 7, 1)], ids=str)
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_stacks_under_each_split(cell_type, split):
    arguments = {"num_layers": 2, "bidirectional": True}
    arguments |= {"proj_size": 70} if cell_type == "LSTM" else {}
    module, x = make_module(seqext, cell_type, 40, 133, **arguments), torch.randn(5, 9, 40)
    lengths = torch.arange(9) % 6
    expected = flatten(copy.deepcopy(module).double()(x.double(), lengths=lengths))
    frozen = seqext.freeze(module, "int8")
    native.force_plan(native.Plan(*split, INT8, INT8))
    assert relative_error(flatten(frozen(x, lengths=lengths)), expected) < MAX_ERROR
    assert native.get_last_plan().recurrent == INT8


def test_each_matrix_takes_the_precision_that_gains():
    frozen = seqext.freeze(seqext.LSTM(28, 128), "int8")
    assert (frozen.panels_ih_l0.dtype, frozen.panels_hh_l0.dtype) == (torch.int16, torch.int8)
    assert seqext.freeze(seqext.LSTM(8, 16), "int8").panels_hh_l0.dtype == torch.float32


def test_weight_attributes_and_state_dict():
    module, x = seqext.GRU(600, 70), torch.randn(3, 2, 600)
    frozen = seqext.freeze(module, "int8")
    assert relative_error([frozen.weight_ih_l0], [module.weight_ih_l0]) < 1e-5  # with residuals
    assert relative_error([frozen.weight_hh_l0], [module.weight_hh_l0]) < MAX_ERROR
    for state_dict in (frozen.state_dict(), module.state_dict()):
        other = seqext.freeze(seqext.GRU(600, 70), "int8")
        other.load_state_dict(state_dict)
        assert torch.equal(other(x)[0], frozen(x)[0])
    with pytest.raises(RuntimeError, match="same precision"):
        seqext.freeze(module, "int16").load_state_dict(frozen.state_dict())


def test_exported_and_compiled():
    frozen, x = seqext.freeze(seqext.LSTMCell(64, 64), "int8"), torch.randn(2, 64)
    compiled = torch.compile(frozen, backend="aot_eager", fullgraph=True)
    for module in (torch.export.export(frozen, (x,)).module(), compiled):
        assert torch.equal(module(x)[0], frozen(x)[0])
