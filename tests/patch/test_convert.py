"""seqext.convert and seqext.revert."""

import copy
import warnings

import pytest
import torch
from support import OpLog, flatten, needs_torchscript
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import seqext

NAMES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]
pytestmark = pytest.mark.filterwarnings("error:seqext")


@pytest.mark.parametrize("name", NAMES)
def test_round_trip_of_the_root(name):
    module = getattr(nn, name)(3, 4).eval()
    torch_module, parameters, x = (
        copy.deepcopy(module),
        list(module.parameters()),
        torch.randn(5, 3),
    )
    assert seqext.convert(module) is module
    assert type(module) is getattr(seqext, name) and not module.training
    with OpLog() as log:
        torch.testing.assert_close(module(x), torch_module(x))
    assert log.names == ["forward"]
    assert seqext.revert(module) is module
    assert type(module) is type(torch_module) and vars(module).keys() == vars(torch_module).keys()
    assert all(a is b for a, b in zip(parameters, module.parameters(), strict=True))


def test_hooks_ties_and_optimizer_survive():
    torch_module = nn.ModuleList([nn.GRU(4, 4), nn.Sequential(nn.GRUCell(4, 4))]).double()
    torch_module[1][0].weight_hh = torch_module[0].weight_hh_l0
    torch_module[0].register_forward_hook(lambda module, args, result: result[0] * 2)
    fused_module, x = copy.deepcopy(torch_module), torch.randn(5, 4).double()
    for model in (torch_module, fused_module):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for step in range(3):
            if model is fused_module and step:
                seqext.convert(model)
            optimizer.zero_grad()
            with OpLog() as log:
                model[1](model[0](x)).square().sum().backward()
            optimizer.step()
    assert log.names == ["forward", "forward", "backward", "backward"]
    assert fused_module[1][0].weight_hh is fused_module[0].weight_hh_l0
    torch.testing.assert_close(fused_module.state_dict(), torch_module.state_dict())


@pytest.mark.parametrize(("name", "weight"), [("LSTM", "weight_hh_l0"), ("GRUCell", "weight_hh")])
def test_parametrized_module(name, weight):
    module, x = parametrizations.weight_norm(getattr(nn, name)(3, 4), weight), torch.randn(5, 3)
    expected = flatten(module(x))
    with OpLog() as log:
        torch.testing.assert_close(flatten(seqext.convert(module)(x)), expected)
        torch.testing.assert_close(flatten(seqext.revert(module)(x)), expected)
    assert log.names == ["forward"]
    parametrize.remove_parametrizations(seqext.convert(module), weight)
    assert type(module) is getattr(seqext, name)


class Direct(nn.LSTM):
    def forward(self, x):
        return nn.LSTM.forward(self, x)


class Clashing(nn.GRU):
    def _run(self):
        pass


class Unchecked(nn.GRU):
    def check_input(self, input, batch_sizes):
        pass


class Tagged(nn.GRU):
    def __init_subclass__(cls, tag):
        pass


class HandWrittenLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Module()
        self.cell.weight_hh = nn.Parameter(torch.ones(2, 2))


def quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("torch.ao.nn.quantized.dynamic").LSTM(2, 2)


def patched():
    module = nn.GRU(2, 2)
    module.forward = module.forward
    return module


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Direct(2, 2), "Direct.forward doesn't call super.*enable"),
        (lambda: Clashing(2, 2), "has its own _run"),
        (lambda: Unchecked(2, 2), "has its own check_input"),
        (lambda: Tagged(2, 2), "can't be subclassed"),
        (HandWrittenLSTM, "HandWrittenLSTM seems to be a recurrence written in Python.*unroll"),
        (quantized, "quantized LSTM"),
        pytest.param(
            lambda: torch.jit.script(nn.GRUCell(2, 2)),
            "TorchScript GRUCell; seqext.enable",
            marks=needs_torchscript,
        ),
        (patched, "forward has been replaced"),
    ],
)
def test_convert_warns_on_unsupported_module(build, reason):
    model = nn.ModuleDict({"left": build(), "taken": nn.RNN(2, 2)})
    before = type(model["left"])
    with pytest.warns(UserWarning, match=f"leaves 'left' as it is: .*{reason}") as caught:
        seqext.convert(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert (type(model["left"]), type(model["taken"])) == (before, seqext.RNN)


def test_model_with_a_recurrent_name_is_not_taken_for_a_recurrence():
    model = type("RNNModel", (nn.Sequential,), {})(nn.GRU(2, 2), nn.Linear(2, 2))
    assert type(seqext.convert(model)[0]) is seqext.GRU


@pytest.mark.parametrize("swap", [seqext.convert, seqext.revert])
def test_convert_warns_only_without_recurrent_modules(swap):
    with pytest.warns(UserWarning, match="found no recurrent layer or cell in Linear"):
        swap(nn.Linear(2, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        swap(swap(nn.Sequential(nn.LSTM(2, 2), seqext.GRU(2, 2))))
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, got dict.*seqext\.enable"):
        swap({})


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("recurrent_dropout", 0.1),
        ("weight_dropout", 0.1),
        ("zoneout", 0.1),
        ("layer_norm", True),
        ("state_grad_clip", 1.0),
    ],
)
def test_revert_rejects_options(option, value):
    model = nn.Sequential(seqext.GRU(2, 2), seqext.LSTM(2, 2, **{option: value}))
    with pytest.raises(ValueError, match=f"'1' uses {option}"):
        seqext.revert(model)
    assert type(model[0]) is seqext.GRU


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_tools_that_look_up_the_exact_type_work_after_revert():
    model = seqext.revert(nn.Sequential(seqext.LSTM(4, 4), seqext.GRUCell(4, 4)))
    quantized = torch.ao.quantization.quantize_dynamic(model)
    assert all("quantized" in type(module).__module__ for module in quantized)
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model[1](torch.randn(1, 4))
    assert counter.get_total_flops() == 2 * 12 * 8


@pytest.mark.parametrize("cls", [nn.GRU, nn.RNN])
def test_call_for_per_sample_grads_after_convert(cls):
    module, x, grads = cls(3, 4, batch_first=True), torch.randn(2, 5, 3), []
    for model in (module, seqext.convert(copy.deepcopy(module))):
        call_for_per_sample_grads(model, batch_size=2)(x)[0].sum().backward()
        grads.append([weight.grad_sample for weight in model.parameters()])
    torch.testing.assert_close(*grads)
