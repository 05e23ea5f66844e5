"""torch.compile, and the ops' contract with it."""

import logging
import subprocess
import sys

import pytest
import torch
from support import CELL_TYPES, Case, OpLog, make_module
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import seqext
from seqext._runtime.native import native

# Dynamo hides the second from users.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")

STACKED = {"num_layers": 2, "bidirectional": True, "batch_first": True}
MODULES = [Case(cell_type, arguments=STACKED) for cell_type in CELL_TYPES] + [
    Case(k, cell=True) for k in CELL_TYPES
]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()


@pytest.fixture
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


class Graphs(list):
    """A backend that lists the ops in each graph it gets, forward or backward."""

    def compile(self, function, **kwargs):
        def record(graph, inputs):
            self.append([str(n.target) for n in graph.graph.nodes if n.op == "call_function"])
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        return torch.compile(function, backend=aot_autograd(fw_compiler=record), **kwargs)

    def fused(self):
        return [[op.split(".")[1] for op in ops if op.startswith("seqext")] for ops in self]


def through(case, compiled):
    """Stands in for the module in `Case.run`."""
    compiled.batch_first = case.arguments.get("batch_first", False)
    return lambda module, *tensors: case.apply(compiled, *tensors)


def assert_same(case, module, compiled):
    torch.testing.assert_close(case.run(module, through(case, compiled)), case.run(module))


@pytest.mark.parametrize("case", MODULES, ids=lambda case: case.cell_type + "Cell" * case.cell)
def test_one_graph_serves_every_batch_and_length(case):
    module, graphs = case.module(), Graphs()
    with torch._dynamo.config.patch(allow_rnn=not case.cell):
        compiled = graphs.compile(module, fullgraph=True, dynamic=True)
        for rows, steps in [(3, 6), (2, 2), (7, 5), (40, 300)]:
            assert_same(Case(**{**vars(case), "rows": rows, "steps": steps}), module, compiled)
    assert graphs.fused() == [["forward"], ["backward"]]


@torch.no_grad()
def test_inference_formats_no_tensors(allow_rnn, monkeypatch):
    """torch does when it has to search for an overload, which takes milliseconds."""
    module, x, formatted = seqext.LSTM(5, 7), torch.randn(4, 3, 5), []
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    compiled(x)
    monkeypatch.setattr(torch._tensor_str, "_str", lambda *_, **__: formatted.append(1) or "")
    torch.testing.assert_close(compiled(x), module(x))
    assert not formatted


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference_graph_does_not_grow_with_the_length(context, allow_rnn):
    module, graphs = seqext.LSTM(5, 7), Graphs()
    compiled = graphs.compile(module, fullgraph=True, dynamic=False)
    for steps in (2, 500):
        with context():
            x = torch.randn(steps, 3, 5)
            torch.testing.assert_close(compiled(x), module(x))
    assert graphs[0] == graphs[1] and graphs.fused() == [["forward"]] * 2


@pytest.mark.parametrize("cell_type", ["lstm", "gru", "rnn"])
def test_functional_needs_no_flag(cell_type):
    module, graphs = make_module(seqext, cell_type.upper(), 5, 7, num_layers=2), Graphs()

    def function(x, weights):
        return getattr(seqext.functional, cell_type)(x, None, weights, num_layers=2, zoneout=0.1)

    compiled = graphs.compile(function, fullgraph=True, dynamic=True)
    for shape in [(4, 3, 5), (9, 6, 5)]:
        x, weights = torch.randn(shape), [p.detach().requires_grad_() for p in module.parameters()]
        values = [
            torch.autograd.grad(f(x, weights)[0].sum(), weights) for f in (compiled, function)
        ]
        torch.testing.assert_close(*values)
    assert graphs.fused() == [["forward"], ["backward"]]


def test_without_the_flag_layers_run_fused_between_graphs(caplog):
    """Many kinds and sizes, which would take any helper that got compiled past its limit."""
    layers = [
        make_module(seqext, cell_type, 5, 5, n, bool(n % 2))
        for cell_type in CELL_TYPES[:2]
        for n in range(1, 7)
    ]

    def model(x):
        x = x.sin()
        return stack(x).cos()

    @torch.compiler.disable(recursive=False)
    def stack(x):
        for layer in layers:
            x = layer(x)[0]
        return x

    counter = CompileCounter()
    compiled = torch.compile(model, backend=counter, dynamic=True)
    for steps in range(6, 18):
        x = torch.randn(steps, 3, 5)
        torch.testing.assert_close(compiled(x), model(x))
    assert (counter.frame_count, counter.op_count) == (2, 2)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with torch.profiler.profile(acc_events=True) as profile:
        compiled(x).sum().backward()
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["seqext::forward"] == calls["seqext::backward"] == 12


def test_bare_layer_without_the_flag():
    case = Case()
    assert_same(case, module := case.module(), torch.compile(module, backend="aot_eager"))


REGULARISED = {"recurrent_dropout": 0.3, "weight_dropout": 0.3, "zoneout": 0.3, "dropout": 0.3}
OPTIONS = {
    "lengths": Case(call={"lengths": torch.tensor([2, 0, 4])}),
    "listed lengths": Case("GRU", call={"lengths": [2, 0, 4]}),
    "reset": Case(call={"reset": torch.arange(12).view(4, 3) % 5 == 0}),
    "all states": Case(call={"return_all_states": True}, arguments={"proj_size": 3, **STACKED}),
    "norm and clip": Case(arguments={"layer_norm": True, "state_grad_clip": 0.1}),
    "masks": Case(arguments={**REGULARISED, **STACKED}),
    "cell with norm": Case(cell=True, unbatched=True, arguments={"layer_norm": True}),
    "strided": Case("GRU", strided=True, state=False),
    "bfloat16": Case(dtype=torch.bfloat16),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_options_stay_in_the_graph(option, allow_rnn):
    case, graphs = OPTIONS[option], Graphs()
    assert_same(case, module := case.module(), graphs.compile(module, fullgraph=True))
    assert [set(ops) for ops in graphs.fused()] == [{"forward"}, {"backward"}]


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_packed_input(state, fullgraph, allow_rnn):
    case = Case(packed=True, state=state, arguments=STACKED)
    module = case.module()
    assert_same(case, module, torch.compile(module, backend="aot_eager", fullgraph=fullgraph))


def test_packed_input_with_only_the_output_used(allow_rnn):
    module, h0 = seqext.GRU(5, 7), torch.randn(1, 3, 7, requires_grad=True)
    x = torch.nn.utils.rnn.pack_padded_sequence(torch.randn(4, 3, 5), [4, 2, 1])

    def loss(x, h0):
        return module(x, h0)[0].data.sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, h0), h0) for f in (compiled, loss)))


@pytest.mark.parametrize("cell", [False, True])
def test_autocast(cell, allow_rnn):
    case = Case(cell=cell)
    module = case.module()
    with torch.autocast("cpu"):
        assert_same(case, module, torch.compile(module, backend="aot_eager", fullgraph=True))


def test_compiled_transform():
    cell, x = seqext.GRUCell(5, 7), torch.randn(4, 5)
    gradients = torch.func.vmap(torch.func.grad(lambda x: cell(x).sum()))
    compiled = torch.compile(gradients, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), gradients(x))


def test_backward_called_inside_a_compiled_function():
    module, x = seqext.LSTM(5, 7), torch.randn(4, 3, 5, requires_grad=True)

    def step(x):
        return torch.autograd.grad(module(x)[0].square().sum(), x)

    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(x), step(x))


def test_compiled_autograd():
    module, x = seqext.LSTM(5, 7), torch.randn(4, 3, 5, requires_grad=True)
    expected = torch.autograd.grad(module(x)[0].sum(), x)[0]
    total = module(x)[0].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        total.backward()
    torch.testing.assert_close(x.grad, expected)


def test_bad_arguments_raise_while_compiling():
    compiled = torch.compile(seqext.GRUCell(5, 7), backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"weight_ih must have shape|inconsistent input_size"):
        compiled(torch.randn(3, 4))


@pytest.mark.parametrize(
    "case",
    [Case(), Case("GRU", cell=True), pytest.param(Case(arguments=STACKED), marks=pytest.mark.slow)],
    ids=["LSTM", "GRUCell", "multi_row_dot"],
)
def test_inductor(case, allow_rnn):
    module = case.module()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for rows, steps in [(3, 6), (8, 11)]:
        assert_same(Case(**{**vars(case), "rows": rows, "steps": steps}), module, compiled)
    assert counters["stats"]["unique_graphs"] == 1


class Calls(OpLog):
    """Keeps the arguments of the ops too."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.arguments[op] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, args)
        return super().__torch_dispatch__(op, types, args, kwargs)


CHECKED = {name: OPTIONS[name] for name in ("lengths", "all states", "masks", "cell with norm")}


@pytest.mark.parametrize("name", [*CHECKED, "packed"])
def test_opcheck(name):
    case, ops = CHECKED.get(name, Case("GRU", packed=True)), torch.ops.seqext
    with Calls() as calls:
        case.run(case.module())
    tensors, mode, zoneout = calls.arguments[ops.forward.default]
    plain = mode & ~native.FLAGS["save"]
    # With lengths, the saved tensor's room for the padding is never written.
    torch.library.opcheck(
        ops.forward.default, (tensors, plain if name == "lengths" else mode, zoneout)
    )
    torch.library.opcheck(ops.backward.default, calls.arguments[ops.backward.default])
    for tensor in tensors[: 1 + len(case.tensors()) + 2]:
        tensor.requires_grad_()
    torch.library.opcheck(ops.stack.default, (tensors, plain, zoneout, 0.5))


@pytest.mark.parametrize("cell", [False, True])
def test_frozen_modules(cell):
    case, graphs = Case(input=70, hidden=70, cell=cell), Graphs()
    frozen, x = seqext.freeze(case.module(), "int16"), case.tensors()[0]
    with Calls() as calls:
        expected = frozen(x)
    torch.library.opcheck(op := torch.ops.seqext.frozen.stack, calls.arguments[op])
    with torch._dynamo.config.patch(allow_rnn=not cell):
        compiled = graphs.compile(frozen, fullgraph=True, dynamic=True)
        torch.testing.assert_close(compiled(x), expected)
    assert graphs.fused() == [["frozen"]]
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(frozen, backend="eager")(x), expected)  # with no flag
    torch.testing.assert_close(torch.export.export(frozen, (x,)).module()(x), expected)


def test_importing_changes_no_setting_and_loads_no_compiler():
    code = """
import sys, torch

def settings():
    flags = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.is_grad_enabled()
    return flags, torch.get_num_threads(), torch.get_rng_state().tolist(), torch.nn.LSTM.forward

before = settings()
import seqext
assert settings() == before and "torch._dynamo" not in sys.modules
import torch._dynamo
assert not torch._dynamo.config.allow_rnn
"""
    subprocess.run([sys.executable, "-c", code], check=True)
