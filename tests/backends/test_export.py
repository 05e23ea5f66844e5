"""torch.export, both ONNX exporters, and TorchScript."""

import io
import subprocess
import sys

import onnx
import pytest
import torch
from support import CELL_TYPES, Case, OpLog, flatten, import_onnxruntime, needs_torchscript
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import seqext

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:Exporting a model to ONNX with a batch_size other than 1",
)
no_tracer_warning = pytest.mark.filterwarnings("error::torch.jit.TracerWarning:seqext")

STACKED = {"num_layers": 2, "bidirectional": True, "batch_first": True}
MODULES = [Case(cell_type, arguments=STACKED) for cell_type in CELL_TYPES] + [
    Case(k, cell=True) for k in CELL_TYPES
]
MODULES += [Case(state=False, arguments={"bias": False})]
OPTIONS = {
    "layer_norm": True,
    "zoneout": 0.2,
    "recurrent_dropout": 0.2,
    "weight_dropout": 0.2,
    "state_grad_clip": 0.01,
}


def name(case):
    return case.cell_type + "Cell" * case.cell + "-stateless" * (not case.state)


class Model(nn.Module):
    """Takes and returns plain tensors."""

    def __init__(self, module, *keywords, **call):
        super().__init__()
        self.module, self.keywords, self.call = module, keywords, call

    def forward(self, *tensors):
        x, *states = tensors[: len(tensors) - len(self.keywords)]
        call = dict(zip(self.keywords, tensors[1 + len(states) :], strict=True))
        hx = None if not states else tuple(states) if len(states) == 2 else states[0]
        return tuple(flatten(self.module(x, hx, **call, **self.call)))


def resized(case):
    return Case(**{**vars(case), "rows": 6, "steps": 9})


def dynamic_dims(case):
    first = [0] if case.cell else [0, 1]
    return [first] + [first[-1:]] * (len(case.tensors()) - 1)


def dynamic_shapes(dims):
    return (tuple(dict.fromkeys(own, Dim.DYNAMIC) for own in dims),)


def exported(model, case, **kwargs):
    shapes = dynamic_shapes(dynamic_dims(case))
    return torch.export.export(model, tuple(case.tensors()), dynamic_shapes=shapes, **kwargs)


def run(case, model):
    values = case.run(model, lambda model, *tensors: model(*tensors))
    return {key.replace("d_module.", "d_"): value for key, value in values.items()}


@pytest.mark.parametrize("case", MODULES, ids=name)
def test_export_has_a_dynamic_length_and_gradients(case):
    model = Model(case.module())
    program = exported(model, case)
    with OpLog() as log:
        values = run(resized(case), program.module())
    assert log.names == ["forward", "backward"]
    torch.testing.assert_close(values, run(resized(case), model), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["strict", "decomposed", "no_grad", "saved"])
def test_every_form_of_exported_program_keeps_options_and_gradients(form):
    case = Case(arguments={"layer_norm": True, "zoneout": 0.2, "state_grad_clip": 0.1})
    model = Model(case.module(), return_all_states=True).eval()
    with torch.set_grad_enabled(form != "no_grad"):
        program = exported(model, case, strict=form == "strict")
    if form == "decomposed":
        program = program.run_decompositions()
    if form == "saved":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    case = resized(case)
    torch.testing.assert_close(run(case, program.module()), run(case, model), rtol=0, atol=0)
    with torch.inference_mode():
        torch.testing.assert_close(program.module()(*case.tensors()), model(*case.tensors()))


def test_exported_lengths_and_reset_are_inputs():
    model = Model(seqext.GRU(5, 7, bidirectional=True), "lengths", "reset")

    def inputs(steps, rows):
        lengths = torch.randint(steps + 1, (rows,))
        return torch.randn(steps, rows, 5), lengths, torch.rand(steps, rows) < 0.3

    shapes = dynamic_shapes([[0, 1], [0], [0, 1]])
    module = torch.export.export(model, inputs(4, 3), dynamic_shapes=shapes).module()
    x, lengths, reset = inputs(9, 6)
    torch.testing.assert_close(module(x, lengths, reset), model(x, lengths, reset))
    with pytest.raises(ValueError, match="lengths must lie between 0 and 9"):
        module(x, lengths + 10, reset)


def test_exported_module_under_transforms():
    model, x = Model(seqext.LSTM(5, 7)), torch.randn(2, 4, 3, 5)
    module = torch.export.export(model, (x[0],)).module()
    values = [
        torch.func.vmap(torch.func.grad(lambda x, m=m: m(x)[0].sum()))(x) for m in (module, model)
    ]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(torch.func.vmap(module)(x), torch.func.vmap(model)(x))


def to_onnx(model, inputs, dims, dynamo):
    if dynamo:
        shapes = dynamic_shapes(dims)
        return torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False).model_proto
    names, file = [f"input{i}" for i in range(len(inputs))], io.BytesIO()
    axes = {n: {d: f"{n}_{d}" for d in own} for n, own in zip(names, dims, strict=True)}
    torch.onnx.export(model, inputs, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def check_onnx(proto, model, inputs):
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    results = [torch.from_numpy(result) for result in session.run(None, feed)]
    torch.testing.assert_close(results, flatten(model(*inputs)))


def recurrent_nodes(proto):
    return [node.op_type for node in proto.graph.node if node.op_type in CELL_TYPES]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("case", MODULES, ids=name)
@no_tracer_warning
def test_onnx_has_native_nodes_and_takes_other_sizes(case, dynamo):
    model = Model(case.module()).eval()
    proto = to_onnx(model, tuple(case.tensors()), dynamic_dims(case), dynamo)
    nodes = [case.cell_type.removesuffix("_RELU")] * case.arguments.get("num_layers", 1)
    assert recurrent_nodes(proto) == nodes
    check_onnx(proto, model, resized(case).tensors())


@pytest.mark.parametrize("dynamo", [False, True])
@no_tracer_warning
def test_onnx_of_a_bare_module_with_training_options(dynamo):
    module = seqext.LSTM(5, 7, recurrent_dropout=0.5, weight_dropout=0.5, state_grad_clip=1).eval()
    x, file = torch.randn(4, 3, 5), io.BytesIO()
    program = torch.onnx.export(module, (x,), None if dynamo else file, dynamo=dynamo)
    proto = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    check_onnx(proto, module, [x])


def test_onnx_from_an_exported_program():
    case = Case("GRU")
    model = Model(case.module()).eval()
    proto = torch.onnx.export(exported(model, case), verbose=False).model_proto
    assert recurrent_nodes(proto) == ["GRU"]
    check_onnx(proto, model, resized(case).tensors())


def test_onnx_lengths():
    case = Case(arguments=STACKED)
    model = Model(case.module(), "lengths").eval()
    inputs = (*case.tensors(), torch.tensor([4, 1, 2]))
    proto = to_onnx(model, inputs, [*dynamic_dims(case), [0]], dynamo=True)
    check_onnx(proto, model, [*resized(case).tensors(), torch.tensor([3, 0, 8, 1, 0, 5])])


class Packing(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, lengths):
        output, state = self.module(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output)[0], state


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_legacy_onnx_of_a_packed_sequence():
    model = Packing(seqext.LSTM(5, 7, 2, bidirectional=True)).eval()
    proto = to_onnx(model, (torch.randn(4, 3, 5), torch.tensor([2, 4, 1])), [[0, 1], [0]], False)
    check_onnx(proto, model, [torch.randn(9, 4, 5), torch.tensor([3, 9, 1, 5])])


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_of_a_cell_with_layer_norm(dynamo):
    case = Case(cell=True, arguments={"layer_norm": True})
    model = Model(case.module()).eval()
    proto = to_onnx(model, tuple(case.tensors()), dynamic_dims(case), dynamo)
    check_onnx(proto, model, resized(case).tensors())


@pytest.mark.parametrize("case", MODULES, ids=name)
@no_tracer_warning
@needs_torchscript
def test_trace_takes_other_sizes(case):
    model = Model(case.module())
    traced = torch.jit.trace(model, tuple(case.tensors()))
    assert "seqext::" not in str(traced.inlined_graph)
    torch.testing.assert_close(run(resized(case), traced), run(resized(case), model))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_returns_all_of_a_grus_states(dynamo):
    case = Case("GRU", arguments=STACKED)
    model = Model(case.module(), return_all_states=True).eval()
    proto = to_onnx(model, tuple(case.tensors()), dynamic_dims(case), dynamo)
    check_onnx(proto, model, resized(case).tensors())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning:torch")
@needs_torchscript
def test_trace_of_a_packed_sequence():
    model = Packing(seqext.LSTM(5, 7, 2, proj_size=3))
    traced = torch.jit.trace(model, (torch.randn(4, 3, 5), torch.tensor([2, 4, 1])))
    inputs = torch.randn(9, 4, 5), torch.tensor([3, 9, 1, 5])
    torch.testing.assert_close(traced(*inputs), model(*inputs))


def test_export_of_a_packed_sequence():
    class Unpacked(WithPair):
        def forward(self, data, batch_sizes):
            return self.module(PackedSequence(data, batch_sizes))[1]

    model, data = Unpacked(seqext.GRU(5, 7)), torch.randn(6, 5)
    module = torch.export.export(model, (data, torch.tensor([3, 2, 1]))).module()
    inputs = data, torch.tensor([4, 1, 1])
    torch.testing.assert_close(module(*inputs), model(*inputs))


class WithPair(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor, hx: tuple[torch.Tensor, torch.Tensor] | None):
        return self.module(x, hx)


@needs_torchscript
def test_traced_file_runs_without_seqext(tmp_path):
    module, x = seqext.LSTM(5, 7), torch.randn(4, 3, 5)
    torch.jit.trace(module, x[:2]).save(tmp_path / "trace.pt")
    torch.save((x, module(x)), tmp_path / "data.pt")
    code = """
import sys, torch
x, expected = torch.load("data.pt")
torch.testing.assert_close(torch.jit.load("trace.pt")(x), expected)
assert "seqext" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
@pytest.mark.parametrize("cell", [False, True])
def test_fx_keeps_the_module_as_one_node(cell_type, cell):
    case = Case(cell_type, cell=cell)
    model, (x, *states) = WithPair(case.module()), case.tensors()
    graph, hx = torch.fx.symbolic_trace(model), tuple(states) if cell_type == "LSTM" else states[0]
    with OpLog() as log:
        torch.testing.assert_close(graph(x, hx), model(x, hx))
    assert log.names == ["forward"] * 2
    model.module.register_forward_hook(lambda *args: None)
    with pytest.raises(NotImplementedError, match="a module with hooks"):
        torch.fx.symbolic_trace(model)
    torch.testing.assert_close(seqext.revert(graph)(x, hx), model(x, hx))


def with_option(option):
    """A model that uses it, and the inputs."""
    x = torch.randn(4, 3, 5)
    given = {"lengths": torch.tensor([4, 2, 1]), "reset": torch.rand(4, 3) < 0.5}
    if option in given:
        return Model(seqext.LSTM(5, 7), option), (x, given[option])
    if option == "return_all_states":
        return Model(seqext.LSTM(5, 7), return_all_states=True), (x,)
    return Model(seqext.LSTM(5, 7, **{option: (OPTIONS | {"proj_size": 3})[option]})), (x,)


IN_EVAL = ["layer_norm", "zoneout", "reset", "return_all_states"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("option", [*IN_EVAL, "lengths", "recurrent_dropout", "state_grad_clip"])
@needs_torchscript
def test_trace_names_what_it_cannot_express(option):
    with pytest.raises(NotImplementedError, match=f"trace can't express {option}"):
        torch.jit.trace(*with_option(option))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("option", [*IN_EVAL, "proj_size", "lengths"])
def test_legacy_onnx_names_what_it_cannot_express(option):
    model, inputs = with_option(option)
    with pytest.raises(RuntimeError, match=f"can't express {option}. Export with dynamo=True"):
        to_onnx(model.eval(), inputs, [[]] * len(inputs), dynamo=False)


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
@pytest.mark.parametrize("option", ["recurrent_dropout", "weight_dropout", "zoneout"])
def test_onnx_names_the_masks_of_a_model_in_training(option):
    with pytest.raises(RuntimeError, match=f"can't express {option}. Call model.eval"):
        to_onnx(*with_option(option), [[]], dynamo=True)


@needs_torchscript
@pytest.mark.parametrize("cell", [False, True])
def test_script_error_gives_a_working_alternative(cell):
    case = Case(cell=cell)
    model, x = WithPair(case.module()), case.tensors()[0]
    expected = model(x, None)
    with pytest.raises(NotImplementedError, match=r"Script seqext.revert\(model\)"):
        torch.jit.script(model)
    scripted = torch.jit.script(seqext.revert(model))
    with seqext.enable(), torch.profiler.profile() as profile:
        torch.testing.assert_close(scripted(x, None), expected)
    assert "seqext::forward" in {event.name for event in profile.events()}
