"""Tools that take a model out of PyTorch, or look inside it."""

import subprocess
import sys

import onnx
import pytest
import torch
from onnx import TensorProto
from support import (
    CELL_TYPES,
    Case,
    OpLog,
    each_module,
    flatten,
    import_onnxruntime,
    needs_torchscript,
    run_python,
)
from test_export import MODULES, STACKED, Model, name, recurrent_nodes, run, to_onnx
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import seqext

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Exporting a model to ONNX"
)


def targets(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


SMALL = [Case(**vars(case) | {"steps": 2}) for case in MODULES[1:2] + MODULES[4:]]


@pytest.mark.parametrize("case", SMALL, ids=name)
def test_plain_static_program_decomposes_to_aten(case):
    model = Model(case.module()).eval()
    program = torch.export.export(model, tuple(case.tensors()))
    assert "seqext.stack.default" in targets(program)
    program = program.run_decompositions()
    assert not any("seqext" in target for target in targets(program))
    assert_close(run(case, program.module()), run(case, model))


def test_saved_program_holds_no_infinity(tmp_path):
    """JSON has none, and AOTInductor's loader refuses Python's spelling."""
    program = torch.export.export(seqext.LSTM(5, 7), (torch.randn(4, 3, 5),))
    torch.export.save(program, tmp_path / "model.pt2")
    stored = (tmp_path / "model.pt2").read_bytes()
    assert b"seqext.stack" in stored and b"Infinity" not in stored


@pytest.mark.slow
def test_aotinductor_package_loads_and_runs_the_kernels(tmp_path):
    model, x = Model(seqext.LSTM(5, 7, 2)).eval(), torch.randn(4, 3, 5)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (x,)), package_path=str(tmp_path / "model.pt2")
    )
    loaded = torch._inductor.aoti_load_package(path)
    with torch.profiler.profile() as profile:
        results = loaded(x)
    assert "seqext::forward" in {event.name for event in profile.events()}
    assert_close(results, model(x))


@needs_torchscript
@pytest.mark.parametrize("training", [False, True])
def test_trace_records_the_modules_mode(training):
    traced = torch.jit.trace(seqext.GRU(5, 7).train(training), torch.randn(4, 3, 5))
    (node,) = traced.graph.findAllNodes("aten::gru")
    assert node.inputsAt(6).toIValue() is training


@pytest.mark.slow
@needs_torchscript
def test_openvino_converts_a_model_in_eval_mode():
    pytest.importorskip("openvino.frontend")
    code = """
import sys
sys.modules["openvino_telemetry"] = None  # which would use the network
import openvino, torch, seqext
for module in seqext.LSTM(5, 7, 2), seqext.GRU(5, 7, bidirectional=True), seqext.RNN(5, 7):
    x = torch.randn(4, 3, 5)
    model = openvino.convert_model(module.eval(), example_input=x)
    found = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    torch.testing.assert_close(torch.from_numpy(found), module(x)[0])
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("case", [Case(arguments=STACKED), Case("GRU", cell=True)], ids=name)
def test_onnx_of_bfloat16(case, dynamo):
    class Wide(Model):  # NumPy has no bfloat16
        def forward(self, *tensors):
            return tuple(y.float() for y in super().forward(*(x.bfloat16() for x in tensors)))

    model, inputs = Wide(case.module().bfloat16()).eval(), tuple(case.tensors())
    proto = to_onnx(model, inputs, [[]] * len(inputs), dynamo)
    onnx.checker.check_model(proto, full_check=True)
    casts = [node.attribute[-1].i for node in proto.graph.node if node.op_type == "Cast"]
    assert recurrent_nodes(proto) and TensorProto.BFLOAT16 in casts
    session = import_onnxruntime().InferenceSession(proto.SerializeToString())
    feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    results = [torch.from_numpy(result) for result in session.run(None, feed)]
    assert_close(results, list(model(*inputs)), rtol=0, atol=2**-7)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("cell", [False, True])
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_flops_are_those_of_torchs_products(cell_type, cell):
    projection = {"proj_size": 3} if cell_type == "LSTM" else {}
    case = Case(cell_type, cell=cell, arguments={} if cell else STACKED | projection)

    def counts(module):
        inputs = [tensor.requires_grad_() for tensor in case.tensors()]

        def train():
            sum(result.sum() for result in case.apply(module, *inputs)).backward()

        return flops(lambda: case.apply(module, *inputs)), flops(train)

    with OpLog() as log:
        fused_module = counts(case.module())
    assert log.names == ["forward", "forward", "backward"]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # oneDNN's op counts 0
        assert fused_module == counts(case.module(nn)) and all(fused_module)


def test_flops_of_a_loop_whose_weight_gradient_is_shared():
    def train(cell, state=None):
        for x in torch.randn(4, 3, 5):
            state = cell(x, state)
        state.sum().backward()

    assert flops(lambda: train(seqext.GRUCell(5, 7))) == flops(lambda: train(nn.GRUCell(5, 7)))


@each_module(dtype=torch.float32)
def test_flops_of_frozen_and_exported_modules(case):
    module, x = case.module(), case.tensors()[0]
    others = seqext.freeze(module), torch.export.export(module, (x,)).module()
    with torch.inference_mode():
        assert {flops(lambda m=m: flatten(m(x))) for m in others} == {flops(lambda: module(x))}


@pytest.mark.parametrize("first", ["seqext", "torch.utils.flop_counter"])
def test_flop_formulas_register_in_either_import_order(first):
    code = f"""
import sys, torch, {first}
assert "{first}" != "seqext" or not {{"triton", "torch.utils.flop_counter"}} & set(sys.modules)
import seqext
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    seqext.GRU(5, 7)(torch.randn(4, 3, 5))
assert counter.get_flop_counts()["Global"] == {{torch.ops.seqext.forward: 2 * 12 * 21 * 12}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_import_adds_no_meta_path_finder():
    prologue = "import sys, torch; before = list(sys.meta_path)\n"
    run_python("assert sys.meta_path == before", prologue)
