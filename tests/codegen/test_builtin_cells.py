"""SLSTM, LiGRU, IndRNN and MinGRU against other implementations, with the same weights.

For the first three: pip install --no-deps xlstm speechbrain minGRU-pytorch. Only the files of
those layers are imported, so the packages' many dependencies aren't needed.
"""

import importlib
import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch
from support import assert_uses_fused_op

import seqext


def peer(name, unneeded=()):
    """That module, without running the `__init__` of any package above it."""
    *packages, _ = name.split(".")
    if not (actual := importlib.util.find_spec(packages[0])):
        pytest.skip(f"{packages[0]} isn't installed")
    bare = dict.fromkeys(unneeded, mock.Mock())
    for depth in range(len(packages)):
        package = types.ModuleType(".".join(packages[: depth + 1]))
        package.__path__ = [
            "/".join([*actual.submodule_search_locations, *packages[1 : depth + 1]])
        ]
        bare[package.__name__] = package
    sys.modules.update(bare)
    try:
        with mock.patch("torch.utils.cpp_extension.include_paths", return_value=[]):
            return importlib.import_module(name)
    finally:
        for loaded in [key for key in sys.modules if key.split(".")[0] == packages[0]]:
            del sys.modules[loaded]


def compare(ours, theirs, leaves, **tolerances):
    with assert_uses_fused_op():
        actual = ours()
    expected = theirs()
    seed = torch.randn_like(actual)
    values = [(y, *torch.autograd.grad(y, leaves, seed)) for y in (actual, expected)]
    torch.testing.assert_close(*values, **tolerances)


def randomised(layer):
    for parameter in layer.double().parameters():
        parameter.data.normal_(std=0.5)
    return layer, torch.randn(3, 20, layer.input_size, dtype=torch.float64, requires_grad=True)


def test_slstm_against_xlstm():
    xlstm = peer("xlstm.blocks.slstm.cell")
    config = xlstm.sLSTMCellConfig(12, 3, backend="vanilla", dtype="float32", output_shape="BSH")
    cell, fresh = xlstm.sLSTMCell_vanilla(config), seqext.SLSTM(5, 12, heads=3)
    torch.testing.assert_close(fresh.bias_ih_l0 + fresh.bias_hh_l0, cell._bias_)
    assert not (cell._recurrent_kernel_.any() or fresh.weight_hh_l0.any())
    layer, x = randomised(seqext.SLSTM(5, 12, heads=3, batch_first=True))

    def theirs():
        blocks = layer.weight_hh_l0.view(4, 3, 4, 4).transpose(0, 1).flatten(1, 2)
        weights = {"_recurrent_kernel_": blocks, "_bias_": layer.bias_ih_l0 + layer.bias_hh_l0}
        return torch.func.functional_call(cell, weights, x @ layer.weight_ih_l0.T)[0]

    compare(lambda: layer(x)[0], theirs, [x, *layer.parameters()])


def test_ligru_against_speechbrain():
    unneeded = "speechbrain.nnet.attention", "speechbrain.utils.logger"
    torch_module = peer("speechbrain.nnet.RNN", unneeded).LiGRU_Layer(5, 7, 1, 3).double()
    layer, x = randomised(seqext.LiGRU(5, 7, bias=False, batch_first=True))
    torch_module.w.weight, torch_module.u.weight = layer.parameters()

    def with_batch_norm():
        product = torch_module.norm(torch_module.w(x).flatten(0, 1)).view(3, 20, -1)
        options = {"bias": False, "batch_first": True}
        return seqext.functional.recur(
            seqext.LiGRU, product, None, [torch_module.u.weight], **options
        )[0]

    compare(with_batch_norm, lambda: torch_module(x), [x, *torch_module.parameters()])
    torch_module.normalize = False
    compare(lambda: layer(x)[0], lambda: torch_module(x), [x, *layer.parameters()])


def test_mingru_against_mingru_pytorch():
    torch_module = peer("minGRU_pytorch.minGRU").minGRU(6)
    layer, x = randomised(seqext.MinGRU(6, 6, bias=False, batch_first=True))
    torch_module.to_hidden_and_gate.weight = layer.weight_ih_l0
    compare(lambda: layer(x)[0], lambda: torch_module(x), [x, layer.weight_ih_l0])


def test_indrnn_against_a_diagonal_rnn():
    layer, x = randomised(seqext.IndRNN(5, 7, batch_first=True))
    rnn = torch.nn.RNN(5, 7, nonlinearity="relu", batch_first=True).double()

    def theirs():
        weights = layer.weight_ih_l0, layer.u_l0.diag(), layer.bias_ih_l0, 0 * layer.bias_ih_l0
        return torch.func.functional_call(
            rnn, dict(zip(rnn.state_dict(), weights, strict=True)), x
        )[0]

    compare(lambda: layer(x)[0], theirs, [x, *layer.parameters()])


def test_slstm_stabilizer_keeps_large_gates_finite():
    layer, x = randomised(seqext.SLSTM(5, 8, batch_first=True))
    expected = layer(1000 * x)[0]
    with assert_uses_fused_op():
        output = layer.float()(1000 * x.float())[0]
    assert all(
        grad.isfinite().all() for grad in torch.autograd.grad(output.sum(), layer.parameters())
    )
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=1e-3)


def test_initial_values():
    block = seqext.LiGRU(5, 8, heads=2).weight_hh_l0.detach()[4:8]
    torch.testing.assert_close(block @ block.T, torch.eye(4))
    u = seqext.IndRNN(5, 500).u_l0
    assert 0 <= u.min() < 0.1 and 0.9 < u.max() <= 1
    assert 0.45 < seqext.MinGRU(4, 500).weight_ih_l0.max() <= 0.5
    assert seqext.SLSTM(5, 8).bias_ih_l0[[7, 8, 15, 16]].tolist() == [0, 5, -7, 0]


def test_stepping_with_heads_saves_no_dense_weight():
    layer, x, state, storages = seqext.SLSTM(8, 128, heads=4), torch.randn(1, 1, 8), None, {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        for _ in range(20):
            state = layer(x, state)[1]
    assert sum(storages.values()) < 2 * layer.heads * layer.weight_hh_l0.nbytes
