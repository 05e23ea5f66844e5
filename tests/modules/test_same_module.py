"""Our modules pass for torch.nn's: class, signatures, state, copies, results and devices."""

import copy
import inspect
import io
import pickle
import typing
from unittest import mock

import pytest
import torch
from support import (
    CELL_TYPES,
    Case,
    assert_uses_fused_op,
    each_module,
    flatten,
    make_module,
    on_backend,
)
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import seqext
from seqext._backends import aten

LAYOUT = {"num_layers": 2, "bidirectional": True, "batch_first": True}
CONSTRUCTED = [
    ("LSTM", (3, 4), {}),
    ("LSTM", (3, 4, 2, False, True, 0.5, True, 2), {"dtype": torch.float64}),
    ("GRU", (3, 4, 2, False, True, 0.5, True), {}),
    ("GRU", (), {"input_size": 3, "hidden_size": 4, **LAYOUT}),
    ("RNN", (3, 4, 2, "relu", False, True, 0.5, True), {}),
    ("RNN", (3, 4), {"nonlinearity": "relu"}),
    ("LSTMCell", (3, 4, False, "cpu", torch.float64), {}),
    ("GRUCell", (3, 4), {}),
    ("RNNCell", (3, 4, True, "relu"), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CONSTRUCTED)
def test_same_seed_same_module(name, args, kwargs):
    modules, after = [], []
    for library in (seqext, nn):
        torch.manual_seed(0)
        modules.append(getattr(library, name)(*args, **kwargs))
        after.append(torch.get_rng_state())
    fused_module, torch_module = modules
    assert isinstance(fused_module, type(torch_module)) and type(fused_module).__name__ == name
    assert repr(fused_module) == repr(torch_module) and torch.equal(*after)
    assert list(fused_module.state_dict()) == list(torch_module.state_dict())
    assert_close(fused_module.state_dict(), torch_module.state_dict(), rtol=0, atol=0)
    public = {key: value for key, value in vars(torch_module).items() if not key.startswith("_")}
    assert public == {key: getattr(fused_module, key) for key in public}
    for source, target in (modules, modules[::-1]):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert_close(fused_module.state_dict(), torch_module.state_dict(), rtol=0, atol=0)


def leading(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_signatures_extend_torchs(name):
    fused_module, torch_module = getattr(seqext, name), getattr(nn, name)
    assert leading(fused_module.forward)[:3] == leading(torch_module.forward)
    assert "layer_norm" in inspect.signature(fused_module).parameters
    documented = torch_module.__init__
    if not name.endswith("Cell"):  # the layers declare their arguments in an overload
        documented = typing.get_overloads(documented)[0]
    assert leading(fused_module.__init__)[: len(leading(documented))] == leading(documented)


@each_module()
def test_keywords_and_expanded_states(case):
    x, *states = case.tensors()
    states = [state[..., :1, :].expand_as(state) for state in states]
    hx = states if case.cell_type == "LSTM" else states[0]
    with assert_uses_fused_op():
        assert_close(case.module()(input=x, hx=hx), case.module(nn)(input=x, hx=hx))


@each_module(rows=0, state=False)
def test_empty_batch(case):
    case.check_against_torch()


@pytest.mark.parametrize("sizes", [(0, 4), (3, 0)])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_cells_of_size_zero(cell_type, sizes):
    case = Case(cell_type, *sizes, cell=True)
    assert_close(*(case.apply(case.module(library), *case.tensors()) for library in (seqext, nn)))


@pytest.mark.filterwarnings("ignore:Complex modules")
@each_module(dtype=torch.complex64)
def test_complex_modules_run_on_torch(case):
    assert_close(*(case.apply(case.module(library), *case.tensors()) for library in (seqext, nn)))


def test_unbatched_cell_takes_its_state_as_one_tensor():
    case, x, hx = Case(cell=True), torch.randn(5), torch.randn(2, 7)
    assert_close(case.module()(x, hx), case.module(nn)(x, hx))


@pytest.mark.parametrize("cell_type", CELL_TYPES)
@pytest.mark.parametrize("form", ["sorted", "hand-built", "hand-built with an order"])
def test_packed_forms(cell_type, form):
    case = Case(cell_type, dtype=torch.float64, arguments={"num_layers": 2, "bidirectional": True})
    x, *states = case.tensors()
    packed = pack_padded_sequence(x, [4, 2, 2])
    if form != "sorted":
        order = torch.tensor([2, 0, 1]) if "order" in form else None
        packed = PackedSequence(x.flatten(0, 1)[:7], torch.tensor([3, 2, 1, 1]), order)
    hx = tuple(states) if cell_type == "LSTM" else states[0]
    with assert_uses_fused_op():
        fused_module = case.module()(packed, hx)
    assert type(fused_module[0]) is PackedSequence
    assert_close(fused_module, case.module(nn)(packed, hx))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "fields", [{"steps": 1}, {"unbatched": True}, {"packed": True}, {"arguments": LAYOUT}], ids=str
)
@each_module()
def test_results_own_their_memory(case, fields, grad):
    if case.cell and not fields.keys() & {"steps", "unbatched"}:
        fields = {"strided": True}
    case = Case(**vars(case) | fields)
    inputs, module = case.tensors(), case.module()
    with torch.set_grad_enabled(grad):
        results = case.apply(module, *inputs)
    addresses = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *results)]
    assert len(set(addresses)) == len(addresses)
    for actual, torch_module in zip(results, case.apply(case.module(nn), *inputs), strict=True):
        assert actual.is_contiguous() or not torch_module.is_contiguous()
    assert all(state.view(-1).numel() for state in results[0 if case.cell else 1 :])


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
@each_module(arguments={"layer_norm": True})
def test_copies_are_complete_and_independent(case, clone):
    model = nn.Sequential(case.module())
    expected = case.run(model[0])
    twin = clone(model)[0]
    nn.init.zeros_(next(model.parameters()))
    assert repr(twin) == repr(model[0])
    assert_close(case.run_fused(twin)[0], expected, rtol=0, atol=0)


def test_pickled_module_names_resolve():
    assert pickle.loads(b"cseqext._layers\nLSTM\n.") is seqext.LSTM
    assert pickle.loads(b"cseqext._cells\nGRUCell\n.") is seqext.GRUCell


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_flatten_parameters_at_any_time(cell_type):
    case = Case(cell_type)
    module = case.module()

    def apply(module, *tensors):
        module.flatten_parameters()
        results = case.apply(module, *tensors)
        module.flatten_parameters()
        return results

    assert_close(case.run(module, apply), case.run(module), rtol=0, atol=0)


@pytest.mark.parametrize("arguments", [{}, {"layer_norm": True}], ids=str)
@each_module(dtype=torch.float32)
def test_meta_device(case, arguments):
    with torch.device("meta"):
        module = make_module(seqext, case.cell_type, 5, 7, cell=case.cell, **arguments)
    case = Case(**vars(case) | {"arguments": arguments})
    values, real = case.run(module), case.run(case.module())
    assert all(value.is_meta for value in values.values())
    assert {k: v.shape for k, v in values.items()} == {k: v.shape for k, v in real.items()}
    with pytest.raises((RuntimeError, ValueError), match="device"):
        case.apply(module, *case.tensors())
    module.to_empty(device="cpu").load_state_dict(case.module().state_dict())
    assert_close(case.run_fused(module)[0], real, rtol=0, atol=0)


def test_plain_layers_on_other_devices_call_torchs_op_once():
    module, x = seqext.GRU(5, 7, 2, device="meta"), torch.empty(4, 3, 5, device="meta")
    with mock.patch.object(torch, "gru", wraps=torch.gru) as op:
        module(x)
        assert flatten(module(x, lengths=[1, 2, 3]))[0].shape == (4, 3, 7)
    op.assert_called_once()


@pytest.mark.parametrize("fields", [{}, {"packed": True, "state": False}, {"cell": True}], ids=str)
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_path_for_other_devices_gives_the_same_numbers(cell_type, fields):
    case = Case(
        cell_type, dtype=torch.float64, arguments={} if "cell" in fields else LAYOUT, **fields
    )
    with on_backend(aten):
        values = case.run(case.module())
    assert_close(values, case.run_fused(case.module())[0])


def test_users_subclass_and_skip_init():
    class Last(seqext.GRU):
        def __init__(self, size):
            super().__init__(size, size, batch_first=True)

        def forward(self, x):
            return super().forward(x)[0][:, -1]

    with assert_uses_fused_op():
        assert Last(4)(torch.randn(2, 3, 4)).shape == (2, 4)
    assert nn.utils.skip_init(seqext.LSTM, 3, 4).weight_hh_l0.is_cpu
