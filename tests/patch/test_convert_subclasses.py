"""convert, revert and freeze on users' subclasses, and frozen modules as drop-ins."""

import abc
import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import OpLog, each_module, needs_torchscript
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import seqext

pytestmark = pytest.mark.filterwarnings("error:seqext")


class Scaled(abc.ABC, nn.RNNBase):
    """A mixin ahead of torch's class, as in pytorch-forecasting."""

    @abc.abstractmethod
    def factor(self): ...

    def forward(self, x, hx=None, lengths=None):
        return self.head(self.drop(super().forward(x, hx=hx)[0])) * self.factor()


class Layer(Scaled, nn.LSTM):
    def __init__(self):
        super().__init__(3, 4, 2)
        self.head, self.drop, self.zoneout = nn.Linear(4, 2), nn.Dropout(), 0.5
        self.gain = nn.Parameter(torch.tensor(3.0))
        self.register_buffer("offset", torch.tensor(0.25), persistent=False)

    def factor(self):
        return self.gain * self.zoneout + self.offset


class Cell(nn.GRUCell):
    def __init__(self):
        super().__init__(3, 4)

    def forward(self, x):
        return self.step(x) * 2

    def step(self, x):
        return super().forward(x)


class Bare(nn.RNN):
    def __init__(self):
        super().__init__(3, 4, nonlinearity="relu")


class Rebuilt(Bare):
    def __reduce__(self):
        return type(self), (), {"_parameters": self._parameters}

    def __setstate__(self, state):
        vars(self).update(state)
        self.eval()


class Ours(seqext.GRU):
    def __init__(self):
        super().__init__(3, 4, zoneout=0.25, layer_norm=True)

    def forward(self, x):
        return super().forward(x, reset=torch.arange(len(x)) == 2)[0]


def ran(module, x, op):
    with OpLog() as log:
        results = module(x)
    assert log.names == ([op] if op else [])
    return results


def copies(module):
    return module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("cls", [Layer, Cell, Bare, Rebuilt])
def test_convert_and_revert(cls):
    module, x = cls().eval(), torch.randn(5, 3)
    expected, text, keys = module(x), repr(module), list(module.state_dict())
    for each in copies(seqext.convert(seqext.convert(module))):
        assert type(each) is type(module) and isinstance(each, cls)
        assert (repr(each), list(each.state_dict())) == (text, keys)
        assert_close(ran(each, x, "forward"), expected)
    assert type(seqext.revert(module)) is cls and b"seqext" not in pickle.dumps(module)
    assert_close(ran(module, x, None), expected)


def test_parametrized_subclass():
    module, x = parametrizations.weight_norm(Layer().eval(), "weight_hh_l0"), torch.randn(5, 3)
    expected = module(x)
    assert_close(ran(seqext.freeze(module), x, "frozen"), expected)
    assert_close(ran(seqext.convert(module), x, "forward"), expected)
    assert_close(ran(seqext.revert(module), x, None), expected)


def test_revert_warns_on_subclass_of_fused_module():
    with pytest.warns(UserWarning, match=r"Ours derives from seqext\.GRU"):
        assert type(seqext.revert(Ours())) is Ours


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("cls", [Layer, Cell, Bare, Ours])
def test_freeze(cls, converted):
    module, x = seqext.convert(cls()) if converted else cls(), torch.randn(5, 3)
    frozen, expected = seqext.freeze(module), module.eval()(x)
    for parameter in module.parameters():
        parameter.data.zero_()
    loaded = seqext.freeze(cls())
    loaded.load_state_dict(frozen.state_dict())
    for each in (*copies(frozen), loaded.train()):
        assert isinstance(each, cls) and "offset" not in each.state_dict()
        assert_close(ran(each, x, "frozen"), expected)


def test_freeze_keeps_a_subclasss_ties_and_pruning():
    model = nn.ModuleDict({"layer": Layer(), "other": nn.Linear(4, 2)})
    model["other"].weight = model["layer"].head.weight
    prune.identity(model["layer"], "gain")
    frozen, x = seqext.freeze(model), torch.randn(5, 3)
    assert frozen["other"].weight is frozen["layer"].head.weight
    assert_close(frozen["layer"](x), model["layer"].eval()(x))


def test_freeze_leaves_a_subclass_that_works_on_its_weights():
    class Masked(nn.GRU):
        def forward(self, x):
            self.mask()
            return super().forward(x)

        def mask(self):
            self._flat_weights[1] = self.weight_hh_l0.tril()

    module, x = Masked(3, 4), torch.randn(5, 3)
    with pytest.warns(UserWarning, match=r"Masked\.forward uses _flat_weights"):
        assert_close(seqext.freeze(module)(x), module(x))


def test_setting_a_frozen_weight_raises():
    with pytest.raises(AttributeError, match="would ignore a new weight_hh_l0"):
        seqext.freeze(Bare()).weight_hh_l0 = torch.eye(4)


@each_module(dtype=torch.float32)
def test_frozen_modules_keep_their_type(case):
    module = case.module(nn)
    for frozen in copies(seqext.freeze(module)):
        assert isinstance(frozen, type(module)) and frozen.hidden_size == module.hidden_size
    assert type(seqext.convert(frozen)) is type(frozen)
    for change in (seqext.freeze, seqext.revert):
        with pytest.warns(UserWarning, match="it is frozen"):
            change(frozen)


def test_first_frozen_pickles_gain_their_type():
    stored = torch.load(Path(__file__).parents[1] / "data/frozen_v1.pt", weights_only=False)
    assert isinstance(stored["layer"], nn.LSTM) and isinstance(stored["cell"], nn.GRUCell)


def test_freeze_takes_computed_tensors_anywhere():
    model = nn.Sequential(nn.GRUCell(3, 4))
    logits = model(torch.randn(2, 3))
    model.last = {"policy": [torch.distributions.Categorical(logits=logits)], "logits": logits}
    frozen = seqext.freeze(model)
    assert_close(frozen.last["policy"][0].probs, logits.softmax(1))
    assert not frozen.last["logits"].requires_grad and model.last["logits"].requires_grad


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRUCell])
def test_checkpoints_across_freezing(cls, precision, bias):
    unfrozen, other = (nn.Sequential(cls(64, 64, bias=bias)) for _ in range(2))
    frozen = seqext.freeze(other, precision)
    frozen.load_state_dict(unfrozen.state_dict())
    assert_close(
        frozen.state_dict(), seqext.freeze(unfrozen, precision).state_dict(), rtol=0, atol=0
    )
    with pytest.raises(RuntimeError, match=r"load them into seqext's freeze\(model\)"):
        unfrozen.load_state_dict(frozen.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        frozen.load_state_dict(nn.Sequential(cls(64, 63, bias=bias)).state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "export",
    [
        pytest.param(export, marks=needs_torchscript, id=name)
        for name, export in {
            "legacy onnx": lambda m, x: torch.onnx.export(m, (x,), io.BytesIO(), dynamo=False),
            "trace": lambda m, x: torch.jit.trace(m, x),
            "script": lambda m, x: torch.jit.script(m),
        }.items()
    ],
)
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRUCell])
def test_exporting_a_frozen_model_says_what_to_do(cls, export):
    with pytest.raises(RuntimeError, match="Export the model that it was frozen from"):
        export(seqext.freeze(nn.Sequential(cls(3, 4))), torch.randn(5, 3))
