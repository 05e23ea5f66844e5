"""Every eval-mode option and every cell exports to ONNX, and decomposes to ATen."""

import io
import sys

import onnx
import pytest
import torch
from cells_support import TAME, Peephole, layer_of
from export_support import SCENARIOS, Scenario, each_scenario
from onnx.reference import ReferenceEvaluator
from support import OpLog, import_onnxruntime, needs_torchscript
from torch.testing import assert_close

import seqext

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def export_onnx(scenario, model):
    inputs, shapes = scenario.make_inputs(4, 3), scenario.make_dynamic_shapes()
    return torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False).model_proto


def load_in_onnxruntime(proto):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [argument.name for argument in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def load_in_openvino(proto):
    sys.modules["openvino_telemetry"] = None  # which would use the network
    core = pytest.importorskip("openvino").Core()
    model = core.read_model(proto.SerializeToString())
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda arrays: compiled(arrays).to_tuple()


def check_runtime(run, scenario, model):
    for sizes in ((9, 5), (1, 2), (300, 3)):
        inputs = scenario.make_inputs(*sizes)
        actual = [torch.tensor(y) for y in run([x.numpy() for x in inputs])]
        assert_close(actual, scenario.compute_expected(model, inputs), rtol=1e-4, atol=1e-4)


def list_targets(program):
    graphs = [module.graph for module in program.graph_module.modules()]
    return {str(x.target) for graph in graphs for x in graph.nodes if x.op == "call_function"}


@each_scenario
def test_onnx_takes_other_sizes_in_both_runtimes(scenario):
    model = scenario.make_model()
    proto = export_onnx(scenario, model)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    for load in (load_in_onnxruntime, load_in_openvino):
        check_runtime(load(proto), scenario, model)


def test_onnx_zeroes_the_padding_itself():
    """ONNX's reference GRU ignores `sequence_lens`, and so writes values in the padding."""
    scenario = Scenario(seqext.GRU, call_options=("lengths",))
    model, (x, h, lengths) = scenario.make_model(), scenario.make_inputs(9, 5)
    evaluator = ReferenceEvaluator(proto := export_onnx(scenario, model))
    assert "GRU" in [node.op_type for node in proto.graph.node]
    arrays = [tensor.numpy() for tensor in (x.nan_to_num(), h, lengths)]
    output, _ = evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))
    assert_close(torch.tensor(output), model(x, h, lengths)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LSTM-everything", "Layer", "frozen-int16"])
def test_onnx_from_a_saved_program(name):
    scenario = SCENARIOS[name]
    model, shapes = scenario.make_model(), scenario.make_dynamic_shapes()
    program = torch.export.export(model, scenario.make_inputs(4, 3), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    proto = torch.onnx.export(torch.export.load(file), verbose=False).model_proto
    check_runtime(load_in_onnxruntime(proto), scenario, model)


@pytest.mark.slow
def test_onnx_of_every_operation_in_a_step():
    scale = torch.tensor(0.5)

    def step(x, r, state, p):
        results = [operation(x[0] + r[0], x[1] + r[1]) for operation in TAME.values()]
        return (sum(results) / len(results) * scale,)

    scenario = Scenario(layer_of(step, gates=2), {"bidirectional": True}, ("lengths",))
    model = scenario.make_model()
    check_runtime(load_in_onnxruntime(export_onnx(scenario, model)), scenario, model)


@each_scenario
def test_static_length_decomposes_to_aten(scenario):
    model, shapes = scenario.make_model(), scenario.make_dynamic_shapes(has_dynamic_length=False)
    program = torch.export.export(model, scenario.make_inputs(2, 3), dynamic_shapes=shapes)
    program = program.run_decompositions()
    assert [name for name in list_targets(program) if "seqext" in name or "scan" in name] == []
    inputs = scenario.make_inputs(2, 5)
    actual = list(program.module()(*inputs))
    assert_close(actual, scenario.compute_expected(model, inputs), rtol=1e-4, atol=1e-4)


def test_frozen_cell_decomposes_to_aten():
    cell, x = seqext.LSTMCell(5, 7, layer_norm=True), torch.randn(3, 5)
    program = torch.export.export(seqext.freeze(cell), (x,)).run_decompositions()
    assert not any("seqext" in name for name in list_targets(program))
    assert_close(program.module()(x), cell(x))


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_frozen_program_with_a_dynamic_length_runs_the_kernels(is_decomposed):
    scenario = SCENARIOS["frozen-int16"]
    model, shapes = scenario.make_model(), scenario.make_dynamic_shapes()
    program = torch.export.export(model, scenario.make_inputs(4, 3), dynamic_shapes=shapes)
    module = (program.run_decompositions() if is_decomposed else program).module()
    inputs = scenario.make_inputs(9, 5)
    with OpLog() as log:
        actual = module(*inputs)
    assert log.names == ["frozen"]
    assert_close(actual, model(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "strict"),
    [
        ("Layer", False),
        ("Layer", True),
        pytest.param("Layer-everything", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "dimension",
    [torch.export.Dim.AUTO, pytest.param(torch.export.Dim("seq_len"), marks=pytest.mark.slow)],
    ids=["auto", "named"],
)
def test_exported_layer_has_a_dynamic_length_and_gradients(name, strict, dimension):
    scenario = SCENARIOS[name]
    scenario = Scenario(
        **vars(scenario) | {"arguments": scenario.arguments | {"state_grad_clip": None}}
    )
    model, inputs = scenario.make_model(), scenario.make_inputs(4, 3)
    shapes = ({0: dimension}, *[{0: dimension} if x.dim() == 2 else None for x in inputs[1:]])
    program = torch.export.export(model, inputs, dynamic_shapes=(shapes,), strict=strict)
    assert not any("seqext" in target for target in list_targets(program))
    inputs, values = scenario.make_inputs(9, 3), []
    for module in (program.module(), model):
        results = module(*inputs)
        weights = [weight for _, weight in sorted(module.named_parameters())]
        values.append([results, torch.autograd.grad(results[0].sum(), weights)])
    assert_close(*values, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer_class", [seqext.MinGRU, Peephole])
@needs_torchscript
def test_legacy_exporter_names_the_cell_and_the_exporter_that_takes_it(layer_class):
    message = f"can't express the cell {layer_class.__name__}. Export with dynamo=True"
    with pytest.raises(NotImplementedError, match=message):
        torch.onnx.export(layer_class(5, 7), (torch.randn(4, 3, 5),), io.BytesIO(), dynamo=False)
