"""Each backend says why it doesn't support a call, and the first that does is selected."""

import dataclasses

import pytest
import torch
from support import Case

from seqext._backends import aten, frozen, fused, reference
from seqext._core.cells import CELLS
from seqext._core.config import LayerSizes, get_config
from seqext._core.inputs import RNNInputs
from seqext._dispatch.selection import select_backend
from seqext._ops import encoding


def make_inputs(device="cpu", **fields):
    case = Case(device=device)
    module, (x, *states) = case.module(), case.tensors()
    return RNNInputs(module._get_config(), x, states, list(module.parameters()), **fields)


def test_select_backend_takes_the_first_that_supports_the_call():
    assert select_backend(make_inputs()) is fused
    assert select_backend(make_inputs(frozen_sizes=LayerSizes(7, 7))) is frozen
    assert select_backend(make_inputs(has_kernels=False)) is reference
    assert select_backend(make_inputs("meta")) is aten
    padded = make_inputs("meta", lengths=torch.tensor([1, 2, 3]))
    assert select_backend(padded) is reference
    assert fused.get_unsupported_reason(padded) == "there are no kernels for meta"
    assert aten.get_unsupported_reason(padded) == "torch's ops can't express lengths"


def test_aten_rejects_a_cell_that_torch_lacks():
    config = get_config(dataclasses.replace(CELLS["LSTM"], name="Mine", torch_op=None))
    reason = aten.get_unsupported_reason(make_inputs()._replace(config=config))
    assert reason == "torch's ops can't express the cell Mine"


@pytest.mark.parametrize("cell", [False, True])
def test_config_is_interned_and_names_the_parameters_in_order(cell):
    arguments = {} if cell else {"num_layers": 3, "bidirectional": True, "proj_size": 2}
    module = Case(cell=cell, arguments={"layer_norm": True, **arguments}).module()
    config = module._get_config()
    assert config is encoding.decode_config(encoding.encode_config(config))
    shapes = config.get_weight_shapes(5, LayerSizes(7, 7 if cell else 2))
    expected = [(name, parameter.shape) for name, parameter in module.named_parameters()]
    assert list(zip(config.weight_names, shapes, strict=True)) == expected
