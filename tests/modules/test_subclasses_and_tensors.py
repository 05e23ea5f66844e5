"""A subclass's own attributes, and the kinds of tensor that torch.nn takes."""

import copy
import pickle
import subprocess
import sys
import types

import pytest
import torch
from support import Case, OpLog, assert_uses_fused_op, each_module, flatten
from torch import nn
from torch.testing import assert_close

import seqext

OWN = {"recurrent_dropout": 0.3, "weight_dropout": 0.4, "zoneout": 0.5, "state_grad_clip": 1e-3}


def subclass(case, library, before, layer_norm):
    name = case.cell_type + "Cell" * case.cell

    class Mine(getattr(library, name)):
        def __init__(self, *args, **kwargs):
            vars(self).update(OWN if before else {})
            super().__init__(*args, **kwargs)
            for option, value in {} if before else OWN.items():
                setattr(self, option, value)
            self.layer_norm = layer_norm()

    return case.module(types.SimpleNamespace(**{name: Mine}))


@pytest.mark.parametrize(
    "layer_norm", [lambda: True, lambda: nn.LayerNorm(7).requires_grad_(False)]
)
@pytest.mark.parametrize("before", [False, True])
@each_module()
def test_subclass_owns_the_options_names(case, before, layer_norm):
    fused_module, torch_module = (
        subclass(case, library, before, layer_norm) for library in (seqext, nn)
    )
    assert (
        repr(fused_module) == repr(torch_module)
        and fused_module.state_dict().keys() == torch_module.state_dict().keys()
    )
    # A checkpoint of the whole model, from when the subclass derived from torch.nn's.
    migrated = type(fused_module).__new__(type(fused_module))
    migrated.__setstate__({k: v for k, v in torch_module.__getstate__().items() if k != "zoneout"})

    def values(module):
        inputs = [tensor.requires_grad_() for tensor in case.tensors()]
        results = case.apply(module, *inputs)
        return results, torch.autograd.grad(sum(y.sum() for y in results), inputs)

    expected = values(torch_module)
    for module in (fused_module, copy.deepcopy(fused_module), migrated):
        with assert_uses_fused_op():
            assert_close(values(module), expected)
        assert module.recurrent_dropout == 0.3 and type(module.layer_norm) is type(layer_norm())
    assert {name: getattr(fused_module, name) for name in OWN} == OWN


def test_option_of_the_constructor_survives_pickling_and_can_be_turned_off():
    layer, x = seqext.GRU(5, 7, recurrent_dropout=0.5), torch.randn(4, 3, 5)
    plain = layer.eval()(x)[0]
    layer = pickle.loads(pickle.dumps(layer.train()))
    assert not torch.allclose(layer(x)[0], plain)
    layer.recurrent_dropout = 0.0
    assert torch.equal(layer(x)[0], plain)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
def test_sparse_input_to_a_cell(cell_type, state, layout):
    case, actual = Case(cell_type, cell=True, state=state, dtype=torch.float64), []
    x, *states = case.tensors()
    for library, input in ((seqext, x.relu().to_sparse(layout=layout)), (nn, x.relu())):
        results = case.apply(module := case.module(library), input, *states)
        actual.append((results, torch.autograd.grad(results[0].sum(), list(module.parameters()))))
        with torch.no_grad():
            assert_close(case.apply(module, input, *states), results)
    assert_close(*actual)


def test_sparse_input_to_a_cell_with_layer_norm():
    cell, x = seqext.LSTMCell(5, 7, layer_norm=True), torch.randn(3, 5).relu()
    assert_close(cell(x.to_sparse()), cell(x))


DTENSORS = """
import sys, torch, seqext
from torch import distributed, nn
from torch.distributed.tensor import DTensor, distribute_module, init_device_mesh

store = distributed.FileStore(sys.argv[1], 1)
distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
for cell_type in "RNN", "RNNCell", "GRU", "LSTMCell", "GRUCell":
    for given in True, False:
        x, found = torch.randn(3, 5) if "Cell" in cell_type else torch.randn(4, 3, 5), []
        for library, spread in (nn, False), (seqext, True):
            torch.manual_seed(0)
            module = getattr(library, cell_type)(5, 7)
            h = torch.randn(3, 7) if "Cell" in cell_type else torch.randn(1, 3, 7)
            if spread:
                distribute_module(module, mesh)
                x, h = DTensor.from_local(x, mesh), DTensor.from_local(h, mesh)
            y = module(x, ((h, h) if cell_type == "LSTMCell" else h) if given else None)[0]
            y.sum().backward()
            values = [y, *(weight.grad for weight in module.parameters())]
            found.append([value.full_tensor() if spread else value for value in values])
        torch.testing.assert_close(*found)
distributed.destroy_process_group()
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")
def test_replicated_dtensors(tmp_path):
    subprocess.run([sys.executable, "-c", DTENSORS, tmp_path / "store"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.uint8], ids=str)
def test_lengths_and_reset_of_any_real_type(dtype):
    layer, x = seqext.GRU(5, 7, bidirectional=True), torch.randn(4, 3, 5)
    lengths, reset = torch.tensor([4, 0, 2]), torch.rand(4, 3) < 0.5
    with OpLog() as log:
        actual = layer(x, None, lengths.to(dtype), reset.to(dtype))
    assert log.names == ["forward"]
    assert_close(flatten(actual), flatten(layer(x, None, lengths, reset)), rtol=0, atol=0)
    assert_close(layer(x, lengths=[4.0, 0.0, 2.0]), layer(x, lengths=lengths), rtol=0, atol=0)


@pytest.mark.parametrize("value", [0.5, -1.5, torch.nan, torch.inf])
def test_lengths_that_are_not_whole(value):
    with pytest.raises(ValueError, match=f"lengths should be whole numbers, got {value}"):
        seqext.GRU(5, 7)(torch.randn(4, 2, 5), lengths=[4, value])


@pytest.mark.parametrize("value", [0.5, 2, -1, torch.nan])
def test_reset_that_is_neither_zero_nor_one(value):
    layer, x, reset = seqext.GRU(5, 7), torch.randn(2, 2, 5), torch.tensor([[0, 1], [value, 0]])
    for call in (layer, torch.vmap(lambda x, reset: layer(x, reset=reset))):
        with pytest.raises(ValueError, match=f"reset should hold only zeros and ones, got {value}"):
            call(x, reset=reset) if call is layer else call(x, reset)
