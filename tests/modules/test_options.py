"""The options that torch.nn lacks, alone and combined, against the reference and gradcheck."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CELL_TYPES, DTYPES, Case, make_module, on_reference
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import seqext

CONSTRUCTION = {
    "recurrent_dropout": 0.5,
    "weight_dropout": 0.5,
    "zoneout": 0.3,
    "layer_norm": True,
    "state_grad_clip": 0.25,
}
CALL = ["lengths", "reset", "return_all_states"]
OPTIONS = [*CONSTRUCTION, *CALL]
STACKED = {"num_layers": 2, "bidirectional": True}


def turn_on(case, names, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = case.tensors()[0].shape[:-1]
    call = {
        "lengths": torch.randint(case.steps + 1, (case.rows,), generator=generator),
        "reset": (torch.rand(tokens, generator=generator) < 0.3).to(case.device),
        "return_all_states": True,
    }
    case.arguments = case.arguments | {k: v for k, v in CONSTRUCTION.items() if k in names}
    case.call = {name: value for name, value in call.items() if name in names}
    return case


def named(option):
    return OPTIONS if option == "all" else [option]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("option", [*OPTIONS, "all"])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_against_the_reference(cell_type, option, training, device):
    case = Case(cell_type, 5, 19, 7, 6, device=device, arguments=STACKED)
    if "layer_norm" in named(option):
        case.dtype = torch.float64  # the next test has float32
    turn_on(case, named(option)).check_against_reference(training)


@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_layer_norm_is_on_average_as_accurate_as_the_reference(cell_type, device):
    """Stacked, it amplifies single roundings, so that one case's ratio of errors is chance."""
    ratios = []
    for hidden in range(10, 34):
        case = Case(
            cell_type, 5, hidden, 7, 6, device=device, arguments=STACKED | {"layer_norm": True}
        )
        module = case.module()
        actual, _ = case.run_fused(module)
        with on_reference():
            baseline, exact = case.run(module), case.run(module.double())
        ratios.append([(actual[k] - y).norm() / (baseline[k] - y).norm() for k, y in exact.items()])
    assert torch.tensor(ratios).log().mean(0).exp().max() < 1.5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_all_at_once_in_every_dtype(cell_type, dtype, device):
    arguments = {"bidirectional": True} | ({"proj_size": 11} if cell_type == "LSTM" else {})
    case = Case(cell_type, 5, 19, 7, 6, dtype=dtype, device=device, arguments=arguments)
    turn_on(case, OPTIONS).check_against_reference()


@st.composite
def combinations(draw, largest):
    cell_type, hidden = draw(st.sampled_from(CELL_TYPES)), draw(st.integers(3, largest))
    case = Case(
        cell_type, draw(st.integers(2, largest)), hidden, draw(st.integers(1, largest // 2))
    )
    case.steps, case.dtype = draw(st.integers(1, 7)), torch.float64
    case.state, case.strided = draw(st.booleans()), draw(st.booleans())
    case.arguments = {k: draw(st.booleans()) for k in ("bias", "bidirectional", "batch_first")}
    case.arguments["num_layers"] = draw(st.integers(1, 2))
    if cell_type == "LSTM" and draw(st.booleans()):
        case.arguments["proj_size"] = draw(st.integers(2, hidden - 1))
    names = [name for name in OPTIONS if draw(st.booleans())]
    feed = draw(st.sampled_from(["dense", "dense", "packed", "unbatched"]))
    if feed == "packed":
        case.packed, names = True, [name for name in names if name not in CALL]
    elif feed == "unbatched":
        case.unbatched, case.rows = True, 1
    return case, names, draw(st.integers(0, 1000))


@settings(max_examples=200)
@given(drawn=combinations(40), training=st.booleans())
def test_random_combination(drawn, training, device):
    case, names, seed = drawn
    case.device = device
    turn_on(case, names, seed).check_against_reference(training)


def check_gradients(case, training):
    case.arguments.pop("state_grad_clip", None)  # it makes the gradient untrue on purpose
    module = case.module().train(training)
    leaves = [tensor.requires_grad_() for tensor in case.tensors()]

    def function(*tensors):  # gradcheck perturbs the parameters in place; the masks are seeded
        return torch.cat([y.flatten() for y in case.apply(module, *tensors[: len(leaves)])])

    assert torch.autograd.gradcheck(function, [*leaves, *module.parameters()], fast_mode=True)


@pytest.mark.parametrize("option", [*(o for o in OPTIONS if o != "state_grad_clip"), "all"])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_gradcheck(cell_type, option, device):
    case = Case(cell_type, 3, 5, 4, 4, dtype=torch.float64, device=device, arguments=STACKED)
    check_gradients(turn_on(case, named(option)), training=True)


@settings(max_examples=40)
@given(drawn=combinations(8), training=st.booleans())
def test_gradcheck_of_a_random_combination(drawn, training, device):
    case, names, seed = drawn
    case.device = device
    case.arguments["bias"] = True  # without one, a zero state and input sit on relu's corner
    check_gradients(turn_on(case, names, seed), training)


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_only_layer_norm_adds_keys(cell_type):
    torch_module = set(make_module(nn, cell_type, 3, 4, **STACKED).state_dict())
    others = CONSTRUCTION | {"layer_norm": False}
    assert (
        set(make_module(seqext, cell_type, 3, 4, **STACKED, **others).state_dict()) == torch_module
    )
    names = ["ln_gain_ih", "ln_gain_hh"] + ["ln_gain_c", "ln_bias_c"] * (cell_type == "LSTM")
    added = {name + end for name in names for end in ("_l0", "_l0_reverse", "_l1", "_l1_reverse")}
    assert (
        set(make_module(seqext, cell_type, 3, 4, **STACKED, layer_norm=True).state_dict())
        == torch_module | added
    )


def functional_gru(**options):
    weights = nn.GRU(3, 4).parameters()
    return seqext.functional.gru(torch.zeros(5, 2, 3), None, weights, **options)


BAD_SETTINGS = [
    *(
        (name, value)
        for name in ("recurrent_dropout", "weight_dropout", "zoneout")
        for value in (-0.1, 1.5, float("nan"), "0.5", True, None)
    ),
    *(("state_grad_clip", value) for value in (0, -1.0, float("nan"), "1", True)),
    ("layer_norm", "no"),
]


@pytest.mark.parametrize(("name", "value"), BAD_SETTINGS)
def test_bad_setting_is_named(name, value):
    error = TypeError if name == "layer_norm" else ValueError
    for cell_type in CELL_TYPES:
        with pytest.raises(error, match=name):
            make_module(seqext, cell_type, 3, 4, **{name: value})
    with pytest.raises(error, match=name):
        functional_gru(**{name: value})


BAD_CALLS = [
    ("lengths", [5, 6], ValueError),
    ("lengths", [-1, 5], ValueError),
    ("lengths", [5], ValueError),
    ("lengths", [[5, 5]], ValueError),
    ("lengths", [5.0, 2.5], ValueError),
    ("lengths", torch.tensor([True, True]), TypeError),
    ("lengths", "55", TypeError),
    ("reset", torch.zeros(2, 5, dtype=torch.bool), ValueError),
    ("reset", torch.zeros(5, 2, 1, dtype=torch.bool), ValueError),
    ("reset", torch.zeros(5, dtype=torch.bool), ValueError),
    ("reset", torch.zeros(5, 2, dtype=torch.complex64), TypeError),
    ("reset", [[False, False]] * 5, TypeError),
]


@pytest.mark.parametrize(("name", "value", "error"), BAD_CALLS)
def test_bad_call_option_is_named(name, value, error, device):
    for cell_type in CELL_TYPES:
        module = make_module(seqext, cell_type, 3, 4, device=device)
        with pytest.raises(error, match=name):
            module(torch.zeros(5, 2, 3, device=device), **{name: value})
    with pytest.raises(error, match=name):
        functional_gru(**{name: value})


@pytest.mark.parametrize(
    "option", [{"lengths": [2]}, {"reset": torch.zeros(2).bool()}, {"return_all_states": True}]
)
def test_call_option_with_packed_input_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} .*PackedSequence"):
        seqext.LSTM(3, 4)(pack_sequence([torch.zeros(2, 3)]), **option)
