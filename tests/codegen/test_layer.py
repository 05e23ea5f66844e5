"""seqext.Layer as a module: its parameters, options, plans, dtypes and functional form."""

import copy
import pickle

import pytest
import torch
from cells_support import SHIPPED, Gru, LayerCase, Peephole
from cuda_support import BOTH, call_options
from support import DTYPES, OpLog, assert_uses_fused_op, flatten, on_reference

import seqext
from seqext._runtime.native import native

each_layer_class = pytest.mark.parametrize(
    "cell_type", [*SHIPPED, Peephole, Gru], ids=lambda k: k.__name__
)
STACK = {"num_layers": 2, **BOTH}
PLANS = [
    (1, 1, 1, 4, 1, "unpacked", "unpacked"),
    (2, 1, 1, 7, 2, "packed", "multi_row_dot"),
    (1, 3, 1, 2, 3, "multi_row_dot", "packed"),
    (1, 1, 3, 100, 4, "packed", "pack_on_the_fly"),
    (2, 2, 2, 3, 2, "packed", "packed"),
    (1, 2, 1, 16, 2, "batch_vectorized", "batch_vectorized"),
]


def force(plan):
    strategies = (getattr(native.Strategy, name) for name in plan[5:])
    native.force_plan(native.Plan(*plan[:5], *strategies))


def options_for(cell_type):
    options = {"zoneout": 0.3, "state_grad_clip": 1.0, "layer_norm": True, "dropout": 0.2}
    if cell_type not in (seqext.IndRNN, seqext.MinGRU):
        options |= {"recurrent_dropout": 0.4, "weight_dropout": 0.2, "heads": 5}
    return options


@each_layer_class
def test_equals_a_loop_over_its_step(cell_type):
    for state in (False, True):
        LayerCase(cell_type, 5, 21, 3, 6, state=state, arguments=STACK).check_against_loop()
    LayerCase(cell_type, 5, 21, 3, 1, arguments={"bias": False}).check_against_loop()
    if "heads" in options_for(cell_type):
        LayerCase(cell_type, 5, 21, arguments={"heads": 3, **STACK}).check_against_loop()


def test_has_the_parameters_and_results_of_a_gru():
    torch.manual_seed(0)
    fused_module = Gru(5, 7, batch_first=True, **STACK)
    torch.manual_seed(0)
    torch_module = torch.nn.GRU(5, 7, batch_first=True, **STACK)
    assert list(fused_module.state_dict()) == list(torch_module.state_dict())
    assert repr(fused_module) == "Gru(5, 7, num_layers=2, batch_first=True, bidirectional=True)"
    for x in (torch.randn(3, 4, 5), torch.randn(4, 5)):
        with assert_uses_fused_op():
            actual = fused_module(x)
        torch.testing.assert_close(actual, torch_module(x))


def test_names_and_shapes():
    shapes = {name: x.shape for name, x in seqext.IndRNN(5, 6, **BOTH).named_parameters()}
    assert list(shapes.items())[3:] == [
        ("weight_ih_l0_reverse", (6, 5)),
        ("bias_ih_l0_reverse", (6,)),
        ("u_l0_reverse", (6,)),
    ]
    assert seqext.SLSTM(5, 6, heads=2).weight_hh_l0.shape == (24, 3)
    assert list(Peephole(5, 6).state_dict())[4:] == ["p_i_l0", "p_f_l0", "p_o_l0"]


@each_layer_class
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_plans(cell_type, plan):
    force(plan)
    call = call_options(5, 21)
    LayerCase(cell_type, 9, 35, 21, 5, arguments=STACK, call=call).check_against_reference()
    actual = native.get_last_plan()
    assert (actual.direction_groups, actual.row_groups, actual.threads_per_group) == plan[:3]
    LayerCase(cell_type, 9, 35, 21, 1).check_against_reference()
    case = LayerCase(cell_type, 9, 35, 21, 5, arguments=STACK | options_for(cell_type), call=call)
    case.dtype = torch.float64
    case.check_against_reference()
    case.check_against_reference(training=False)


@each_layer_class
def test_dtypes_and_layouts(cell_type, isa):
    for dtype in DTYPES:
        LayerCase(cell_type, 5, 20, 9, dtype=dtype, arguments=BOTH).check_against_reference()
    LayerCase(cell_type, packed=True, arguments=STACK).check_against_reference()
    LayerCase(cell_type, unbatched=True, strided=True).check_against_reference()
    LayerCase(
        cell_type, 3, 4, 40, 50, state=False, arguments={"num_layers": 3}
    ).check_against_reference()


@each_layer_class
def test_loop_of_single_steps(cell_type):
    def stepwise(layer, x, *states):
        outputs, state = [], states if len(states) > 1 else states[0]
        for token in x.split(1):
            output, state = layer(token, state)
            outputs.append(output)
        return flatten([torch.cat(outputs), state])

    case = LayerCase(cell_type, dtype=torch.float64)
    with assert_uses_fused_op():
        actual = case.run(case.module(), stepwise)
    torch.testing.assert_close(actual, case.run(case.module()))


@pytest.mark.parametrize(
    "cell_type", [seqext.SLSTM, seqext.MinGRU, Peephole], ids=lambda k: k.__name__
)
@pytest.mark.parametrize("plan", [None, *PLANS[3:]], ids=str)
@pytest.mark.parametrize("extra", [{}, {"bias": False}, {"layer_norm": True}], ids=str)
def test_functional_form_takes_the_product(cell_type, plan, extra):
    extra = extra | BOTH | ({} if cell_type is seqext.MinGRU else {"heads": 5})

    def functional(layer, x, *states):
        product = x @ torch.cat([layer.weight_ih_l0, layer.weight_ih_l0_reverse]).T
        weights = [w for name, w in layer.named_parameters() if "weight_ih" not in name]
        hx = states if len(states) > 1 else states[0]
        return flatten(
            seqext.functional.recur(cell_type, product, hx, weights, **extra, **case.call)
        )

    case = LayerCase(
        cell_type, 5, 35, 21, dtype=torch.float64, arguments=extra, call=call_options(4, 21)
    )
    expected = case.run(case.module())
    if plan:
        force(plan)
    for path in (assert_uses_fused_op, on_reference):
        with path():
            torch.testing.assert_close(case.run(case.module(), functional), expected)


def test_functional_form_with_frozen_weights_or_none():
    product = torch.randn(4, 3, 10, dtype=torch.float64, requires_grad=True)
    with assert_uses_fused_op():
        assert torch.autograd.gradcheck(
            lambda x: seqext.functional.recur(seqext.MinGRU, x, None, [], bias=False), product
        )


@each_layer_class
def test_transforms_double_backward_and_autocast(cell_type):
    case = LayerCase(cell_type, 2, 3, 2, 3, dtype=torch.float64, state=False)
    layer, x = case.module(), case.tensors()[0].requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x, fast_mode=True)
    expected = torch.autograd.functional.jacobian(lambda x: layer(x)[0], x)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(lambda x: layer(x)[0])(x), expected)
    with torch.autocast("cpu", torch.bfloat16), assert_uses_fused_op():
        assert layer.float()(x.float())[0].dtype == torch.bfloat16


def test_class_may_have_the_name_of_a_built_in_cell():
    step = staticmethod(lambda x, r, state: ((x[0] + r[0]).sigmoid(),))
    layer = type("RNN_TANH", (seqext.Layer,), {"step": step})(2, 3).double()
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x, fast_mode=True)


@each_layer_class
def test_copies_hold_no_compiled_code(cell_type):
    layer, x = cell_type(5, 7, zoneout=0.1).eval(), torch.randn(4, 3, 5)
    expected, stored = layer(x), pickle.dumps(layer)
    assert b"_codegen" not in stored
    for other in (pickle.loads(stored), copy.deepcopy(layer)):
        with assert_uses_fused_op():
            torch.testing.assert_close(other(x), expected, rtol=0, atol=0)


def test_other_devices_take_the_reference():
    with torch.device("meta"), OpLog() as log:
        assert Peephole(5, 7)(torch.empty(4, 3, 5))[0].shape == (4, 3, 7)
    assert not log.names


@pytest.mark.parametrize(
    ("make_module", "message"),
    [
        (lambda: seqext.MinGRU(5, 6, recurrent_dropout=0.1), "recurrent_dropout has no meaning"),
        (lambda: seqext.IndRNN(5, 6, weight_dropout=0.1), "weight_dropout has no meaning"),
        (lambda: seqext.MinGRU(5, 6, heads=2), "heads has no meaning for MinGRU"),
        (lambda: seqext.SLSTM(5, 6, heads=4), "heads should be an integer that divides 6"),
        (lambda: seqext.SLSTM(5, 6, proj_size=2), "proj_size"),
        (lambda: seqext.LiGRU(5, 0), "hidden_size should be a positive integer"),
        (lambda: seqext.Layer(5, 6), "Layer should define step"),
        (lambda: type("A", (Gru,), {"gates": 9})(5, 6), "gates should be between 1 and 8"),
        (lambda: type("A", (Gru,), {"states": "h"})(5, 6), "states should be a tuple"),
        (lambda: type("A", (Gru,), {"states": tuple("abcde")})(5, 6), "1 to 4 names"),
        (lambda: type("A", (Peephole,), {"vectors": ("bias_ih",)})(5, 6), "the name bias_ih"),
        (lambda: type("A", (Gru,), {"step": lambda self: 0})(5, 6), "should define step"),
        (lambda: Gru(5, 6)(torch.ones(2, 3, 4)), "input should have 5 features"),
        (lambda: Gru(5, 6)([1.0]), "input should be a tensor"),
        (lambda: Gru(5, 6)(torch.ones(2, 3, 5), torch.ones(1, 2, 6)), "h0 must have shape"),
        (lambda: Peephole(5, 6)(torch.ones(2, 3, 5), torch.ones(1, 3, 6)), "tuple of 2"),
        (lambda: seqext.functional.recur(Gru, torch.ones(2, 3, 7), None, []), "each of 3 gates"),
        (lambda: seqext.functional.recur(Gru, torch.ones(2, 3, 6), None, []), "expected 3 weights"),
    ],
)
def test_bad_arguments(make_module, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_module()
