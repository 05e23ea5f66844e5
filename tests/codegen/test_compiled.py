"""A Layer under torch.compile, torch.export, torch.fx and freeze."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cells_support import SHIPPED, LayerCase, Peephole, layer_of
from support import OpLog

import seqext

each_layer_class = pytest.mark.parametrize(
    "cell_type", [*SHIPPED, Peephole], ids=lambda k: k.__name__
)
SCALE = 0.5


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(module, graphs, **options):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(module, backend=backend, **options)


@pytest.mark.parametrize(
    "cell_type", [seqext.SLSTM, seqext.IndRNN, Peephole], ids=lambda k: k.__name__
)
def test_compile_makes_one_graph_with_our_op(cell_type):
    heads = {} if cell_type is seqext.IndRNN else {"heads": 2}
    case, graphs = LayerCase(cell_type, 5, 8, arguments={"num_layers": 2, **heads}), []
    layer = case.module()
    fast = compiled(layer, graphs, fullgraph=True)
    actual = case.run(layer, lambda _, *tensors: case.apply(fast, *tensors))
    torch.testing.assert_close(actual, case.run(layer))
    assert len(graphs) == 1 and "seqext" in graphs[0]


def test_two_cells_and_the_functional_form_in_one_graph():
    first, graphs = layer_of(lambda x, r, state, p: ((x[0] + r[0]).tanh(),))(5, 24), []
    weights = list(Peephole(1, 6).parameters())[1:]

    def model(x):
        return seqext.functional.recur(Peephole, first(x)[0], None, weights)

    x = torch.randn(4, 3, 5)
    torch.testing.assert_close(compiled(model, graphs, fullgraph=True)(x), model(x))
    assert graphs[0].count("ops.seqext") == 2


@pytest.mark.parametrize("source", ["global", "closure", "tensor"])
def test_compiled_code_sees_a_changed_constant(source, monkeypatch):
    scale, tensor = 0.5, torch.tensor(0.5)
    step = {
        "global": lambda x, r, state, p: (x[0] * SCALE,),
        "closure": lambda x, r, state, p: (x[0] * scale,),
        "tensor": lambda x, r, state, p: (x[0] * tensor,),
    }[source]
    layer, x = layer_of(step)(2, 3), torch.randn(4, 3, 2)
    fast = compiled(layer, [], fullgraph=True)
    for scale in (0.5, 0.25, 0.125, 0.5):  # Dynamo stops specialising on a float that has changed
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        tensor.fill_(scale)
        torch.testing.assert_close(
            fast(x)[0], (x @ layer.weight_ih_l0.T + layer.bias_ih_l0) * scale
        )


@pytest.mark.parametrize("cell_type", [seqext.SLSTM, Peephole], ids=lambda k: k.__name__)
@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_names_only_builtin_cells(cell_type, strict):
    layer, x = LayerCase(cell_type).module(), torch.randn(2, 3, 5)
    expected, stored = layer(x), io.BytesIO()
    program = torch.export.export(layer, (x,), strict=strict)
    assert ("ops.seqext" in program.graph_module.code) == (cell_type is seqext.SLSTM)
    torch.export.save(program, stored)
    stored.seek(0)
    torch.testing.assert_close(torch.export.load(stored).module()(x), expected)


def test_fx_records_one_node():
    model, x = torch.nn.Sequential(Peephole(5, 7)), torch.randn(2, 3, 5)
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes].count("call_module") == 1
    torch.testing.assert_close(traced(x), model(x))


@each_layer_class
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int16", 2e-3)])
def test_freeze(cell_type, precision, tolerance):
    heads = {} if cell_type in (seqext.IndRNN, seqext.MinGRU) else {"heads": 2}
    arguments = {"num_layers": 2, "zoneout": 0.1, "layer_norm": cell_type is Peephole, **heads}
    case = LayerCase(cell_type, 100, 96, state=False, arguments=arguments)
    model, x = torch.nn.Sequential(case.module()).eval(), case.tensors()[0]
    frozen = pickle.loads(pickle.dumps(seqext.freeze(model, precision)))
    with OpLog() as log:
        actual = frozen(x)
    assert log.names == ["frozen"] and not any(map(torch.numel, frozen.parameters()))
    torch.testing.assert_close(actual, model(x), rtol=tolerance, atol=tolerance)


def test_freeze_skips_layer_with_custom_forward():
    class Doubled(seqext.LiGRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    layer, x = Doubled(2, 3), torch.randn(4, 3, 2)
    with pytest.warns(UserWarning, match="leaves Doubled as it is: it has a forward of its own"):
        torch.testing.assert_close(seqext.freeze(layer)(x), layer(x))


def test_frozen_custom_cell_keeps_its_constants_also_in_export():
    scale = 0.5
    frozen = seqext.freeze(layer_of(lambda x, r, state, p: (x[0] * scale,))(2, 3))
    before, scale = frozen(x := torch.randn(4, 3, 2))[0], 0.25
    torch.testing.assert_close(frozen(x)[0], before)
    torch.testing.assert_close(compiled(frozen, [], fullgraph=True)(x)[0], before)
    torch.testing.assert_close(torch.export.export(frozen, (x,)).module()(x)[0], before)


@pytest.mark.slow
def test_frozen_pickle_opens_in_another_process(tmp_path):
    frozen, x = seqext.freeze(Peephole(5, 7)), torch.randn(4, 3, 5)
    torch.save((frozen, x, frozen(x)), tmp_path / "frozen.pt")
    program = f"""
import sys, torch
sys.path.append({str(Path(__file__).parents[1])!r})
frozen, x, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(frozen(x), expected)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "frozen.pt"], check=True)
