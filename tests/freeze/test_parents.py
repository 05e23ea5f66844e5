"""A frozen model runs and matches, whatever its other modules do with a recurrent layer."""

import pickle

import pytest
import torch
from support import OpLog
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import seqext


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(64, 64)
        self.rnn.gain = 2.0


class ReadsDevice(Parent):
    def forward(self, x):
        return self.rnn(x.to(self.rnn.weight_ih_l0.device, self.rnn.weight_hh_l0.dtype))[0]


class ReadsFirstParameter(Parent):
    def forward(self, x):
        h = next(self.parameters()).data.new(1, x.shape[1], 64).zero_()
        return self.rnn(x.to(next(self.rnn.parameters())), h)[0] * self.rnn.gain


class ReadsValues(Parent):
    def forward(self, x):
        return self.rnn(x)[0] @ self.rnn.weight_ih_l0.T + self.rnn.weight_hh_l0.sum(1)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(192, 2) / 9), nn.Parameter(torch.randn(2, 64))

    def forward(self, weight):
        return weight + self.up @ self.down


class ParametrizedAdapter(Parent):
    def __init__(self):
        super().__init__()
        parametrize.register_parametrization(self.rnn, "weight_ih_l0", LowRank())

    def forward(self, x):
        return self.rnn(x)[0]


class FunctionalAdapter(Parent):
    def __init__(self):
        super().__init__()
        self.adapter = LowRank()

    def forward(self, x):
        weights = {"weight_ih_l0": self.adapter(self.rnn.weight_ih_l0)}
        return torch.func.functional_call(self.rnn, weights, x)[0]


class WeightDrop(Parent):
    def __init__(self):
        super().__init__()
        self.raw = self.rnn.weight_hh_l0
        del self.rnn.weight_hh_l0

    def set_weight(self):
        self.rnn.weight_hh_l0 = nn.functional.dropout(self.raw, 0.5, self.training) * 1

    def forward(self, x):
        self.set_weight()
        return self.rnn(x)[0]


def drop_weight(module, arguments):
    module.weight_hh_l0 = nn.functional.dropout(module.raw, 0.5, module.training) * 1


class HookedWeightDrop(Parent):
    def __init__(self):
        super().__init__()
        self.rnn.raw = self.rnn.weight_hh_l0
        del self.rnn.weight_hh_l0
        self.rnn.register_forward_pre_hook(drop_weight)

    def forward(self, x):
        return self.rnn(x)[0]


class ClampsWeight(Parent):
    def forward(self, x):
        self.rnn.weight_hh_l0.data.clamp_(-0.01, 0.01)
        return self.rnn(x)[0]


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "cls", [ReadsDevice, ReadsFirstParameter, ReadsValues, ParametrizedAdapter]
)
@pytest.mark.filterwarnings("error")
def test_parent_that_reads_weights_runs_frozen(cls, dtype, precision):
    model, x = cls().to(dtype).eval(), torch.randn(3, 2, 64, dtype=dtype)
    frozen = seqext.freeze(model, precision)
    with OpLog() as log:
        actual = frozen(x)
    assert log.names == ["frozen"]
    assert_close(actual, model(x), rtol=0, atol=1e-5 if precision == "float32" else 2e-3)


def test_unpacked_weight_follows_a_load_and_is_not_pickled():
    frozen, other = seqext.freeze(nn.GRU(600, 8)), nn.GRU(600, 8)
    size = len(pickle.dumps(frozen))
    assert frozen.weight_ih_l0.shape == (24, 600) and len(pickle.dumps(frozen)) < 1.01 * size
    frozen.load_state_dict(other.state_dict())
    assert torch.equal(frozen.weight_ih_l0, other.weight_ih_l0)


@pytest.mark.parametrize("cls", [FunctionalAdapter, WeightDrop, HookedWeightDrop, ClampsWeight])
def test_layer_whose_weights_are_replaced_is_left_with_a_warning(cls):
    model, x = cls().eval(), torch.randn(3, 2, 64)
    with pytest.warns(UserWarning, match=r"leaves 'rnn' as it is.*may change weights"):
        frozen = seqext.freeze(model)
    assert type(frozen.rnn) is nn.GRU
    assert_close(frozen(x), model(x))
