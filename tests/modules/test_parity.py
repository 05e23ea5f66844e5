"""Results and gradients against float64 torch.nn."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CELL_TYPES, DTYPES, Case, OpLog, flatten, make_module
from torch import nn

import seqext

FEATURES = {
    "plain": {},
    "no state": {"state": False},
    "multi_row_dot": {"arguments": {"num_layers": 3, "bidirectional": True}},
    "batch first": {"arguments": {"batch_first": True, "bias": False}},
    "unbatched": {"unbatched": True, "arguments": {"num_layers": 2}},
    "packed": {"packed": True, "rows": 6, "arguments": {"num_layers": 2, "bidirectional": True}},
    "strided": {"strided": True},
    "one token": {"rows": 1, "steps": 1},
    "no rows": {"rows": 0},
    "cell": {"cell": True},
    "bare cell": {"cell": True, "state": False, "unbatched": True, "arguments": {"bias": False}},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_feature(cell_type, feature, dtype, device):
    case = Case(cell_type, hidden=19, dtype=dtype, device=device, **FEATURES[feature])
    if cell_type == "RNN_RELU" and dtype.itemsize == 2 and "num_layers" in case.arguments:
        # Rounding one layer's output flips the sign of some sums in the next, and with it relu's
        # derivative. Only the reference rounds at the same places as the kernels.
        case.check_against_reference()
    else:
        case.check_against_torch()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_projection(packed, dtype, device):
    arguments = {"proj_size": 6, "num_layers": 2, "bidirectional": True}
    case = Case(hidden=21, packed=packed, dtype=dtype, device=device, arguments=arguments)
    case.check_against_torch()


@pytest.mark.parametrize(
    "shape",
    [(40, 256, 1, 40), (300, 520, 9, 3), (8, 4, 300, 33), (128, 128, 70, 9), (1, 18, 16, 500)],
)
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_large(cell_type, shape, device):
    Case(cell_type, *shape, device=device).check_against_torch()


@st.composite
def cases(draw):
    cell_type, hidden = draw(st.sampled_from(CELL_TYPES)), draw(st.integers(1, 70))
    case = Case(cell_type, draw(st.integers(1, 70)), hidden, draw(st.integers(1, 30)))
    case.steps, case.state, case.strided = (
        draw(st.integers(1, 12)),
        *draw(st.tuples(*[st.booleans()] * 2)),
    )
    case.dtype = draw(st.sampled_from(DTYPES[:2]))
    case.arguments = {"bias": draw(st.booleans())}
    feed = draw(st.sampled_from(["dense", "packed", "unbatched", "cell"]))
    if feed != "dense":
        setattr(case, feed, True)
    if feed != "cell":
        case.arguments["num_layers"] = draw(st.integers(1, 3))
        case.arguments["bidirectional"] = draw(st.booleans())
        case.arguments["batch_first"] = draw(st.booleans())
        if cell_type == "LSTM" and draw(st.booleans()):
            case.arguments["proj_size"] = draw(st.integers(0, hidden - 1))
    return case


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=200)
@given(case=cases())
def test_random_case(case, device):
    case.device = device
    case.check_against_torch()


@pytest.mark.parametrize("cell_type", CELL_TYPES)
@pytest.mark.parametrize("feature", ["multi_row_dot", "packed", "cell"])
def test_gradcheck(cell_type, feature, device):
    case = Case(cell_type, 2, 3, steps=3, dtype=torch.float64, device=device, **FEATURES[feature])
    module = case.module()
    leaves = [tensor.requires_grad_() for tensor in case.tensors()]

    def function(*tensors):  # gradcheck perturbs the parameters in place
        return tuple(case.apply(module, *tensors[: len(leaves)]))

    assert torch.autograd.gradcheck(function, [*leaves, *module.parameters()], fast_mode=True)


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_dropout_draws_what_torch_draws(cell_type):
    case = Case(cell_type, dtype=torch.float64, arguments={"num_layers": 3, "dropout": 0.4})
    case.check_against_torch()


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_gradient_of_a_sum(cell_type, device):
    """It arrives as one element with strides of zero."""
    fused_module, torch_module = (
        Case(cell_type, dtype=torch.float64, device=device).module(x) for x in (seqext, nn)
    )
    x = torch.randn(4, 3, 5, dtype=torch.float64, device=device)
    for module in (fused_module, torch_module):
        sum(result.sum() for result in flatten(module(x))).backward()
    torch.testing.assert_close(
        *([p.grad for p in m.parameters()] for m in (fused_module, torch_module))
    )


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_functional(cell_type, device):
    extra = {"proj_size": 3} if cell_type == "LSTM" else {}
    layout = {"num_layers": 2, "bidirectional": True, "batch_first": True, "layer_norm": True}
    module = make_module(seqext, cell_type, 5, 7, device=device, **layout, **extra)
    function = getattr(seqext.functional, cell_type[:4].strip("_").lower())
    relu = {"nonlinearity": "relu"} if cell_type == "RNN_RELU" else {}
    x = torch.randn(3, 4, 5, device=device)
    with OpLog() as log:
        results = function(x, None, module.parameters(), lengths=[4, 1, 2], **layout, **relu)
    assert log.names == ["forward"]
    torch.testing.assert_close(results, module(x, lengths=[4, 1, 2]), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"expected \d+ weights"):
        function(x, None, list(module.parameters())[1:], **layout)
