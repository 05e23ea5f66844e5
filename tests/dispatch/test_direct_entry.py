"""Eager calls skip the dispatcher, unless something must see the op or adapt a tensor for it."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
from support import CELL_TYPES, Case, OpLog, count_cpu_calls, flatten, without_direct_entry
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import seqext
from seqext._runtime.native import native

pytestmark = pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16's shims")

LAYOUTS = [
    {"cell": True},
    {"cell": True, "state": False, "arguments": {"bias": False}},
    {"cell": True, "unbatched": True},
    {"arguments": {"num_layers": 2, "bidirectional": True, "batch_first": True}},
    {"rows": 1, "steps": 1, "arguments": {"batch_first": True}},
    {"packed": True},
    {"strided": True, "state": False},
]
each_cell_or_layer = pytest.mark.parametrize("is_cell", [True, False], ids=["cell", "layer"])


@contextlib.contextmanager
def assert_direct_calls(expected, op=native.Op.forward):
    with count_cpu_calls(op, is_direct=True) as get_count:
        yield
    assert get_count() == expected


def make_call(is_cell):
    case = Case("GRU", cell=is_cell)
    return case.module().requires_grad_(False), *case.tensors()


@pytest.mark.parametrize("fields", LAYOUTS, ids=str)
@pytest.mark.parametrize("cell_type", CELL_TYPES)
@pytest.mark.parametrize("library", [seqext, nn], ids=["module", "enable"])
def test_direct_entry_matches_the_op_bitwise(library, cell_type, fields):
    case = Case(cell_type, **fields)
    module = case.module(library)

    def run():
        with seqext.enable():
            with torch.inference_mode():
                inferred = case.apply(module, *case.tensors())
            return inferred, case.run(module)

    with without_direct_entry(), assert_direct_calls(0):
        expected = run()
    with assert_direct_calls(2), assert_direct_calls(1, native.Op.backward):
        assert_close(run(), expected, rtol=0, atol=0, check_stride=fields.get("rows") != 1)


@pytest.mark.parametrize("fields", LAYOUTS, ids=str)
@pytest.mark.parametrize("cell_type", CELL_TYPES[:2])
@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_frozen_module_takes_the_direct_entry(precision, cell_type, fields):
    case = Case(cell_type, 64, 64, **fields)
    module = seqext.freeze(case.module(), precision)
    with without_direct_entry():
        expected = case.apply(module, *case.tensors())
    with assert_direct_calls(1, native.Op.frozen):
        assert_close(case.apply(module, *case.tensors()), expected, rtol=0, atol=0)


def test_layer_with_four_states_takes_the_direct_entry():
    layer, x = seqext.SLSTM(3, 4).requires_grad_(False), torch.randn(5, 2, 3)
    with assert_direct_calls(2):
        actual = layer(x, layer(x)[1])
    assert_close(actual[1], layer(torch.cat([x, x]))[1])


@each_cell_or_layer
def test_dispatch_mode_sees_the_op(is_cell):
    module, x, h = make_call(is_cell)
    with assert_direct_calls(0), OpLog() as log:
        module(x, h)
    assert log.names == ["forward"]


@each_cell_or_layer
def test_function_mode_and_subclass_see_the_op(is_cell):
    module, x, h = make_call(is_cell)
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    with assert_direct_calls(0):
        with Mode():
            module(x, h)
        assert type(flatten(module(x, h.as_subclass(Subclass)))[0]) is Subclass
    assert seen.count(torch.ops.seqext.forward.default) == 2


@each_cell_or_layer
def test_profiler_sees_the_op(is_cell):
    module, x, h = make_call(is_cell)
    with assert_direct_calls(0), torch.profiler.profile() as profile:
        module(x, h)
    assert "seqext::forward" in [event.name for event in profile.events()]


@each_cell_or_layer
def test_compiler_records_the_op(is_cell):
    module, x, h = make_call(is_cell)
    expected = module(x, h)
    graphs = []
    compiled = torch.compile(
        module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad(), assert_direct_calls(0):
        assert_close(compiled(x, h), expected, rtol=0, atol=0)
    assert "seqext.forward" in graphs[0].code
    assert "seqext.stack" in torch.export.export(module, (x, h)).graph_module.code


@each_cell_or_layer
def test_transforms_keep_their_tangents_and_batches(is_cell):
    module, x, h = make_call(is_cell)

    def run(x):
        return flatten(module(x, h))[0]

    expected = torch.autograd.functional.jvp(run, x, x)[1]
    with assert_direct_calls(0):
        assert_close(torch.func.jvp(run, (x,), (x,))[1], expected)
        with forward_ad.dual_level():
            assert_close(forward_ad.unpack_dual(run(forward_ad.make_dual(x, x))).tangent, expected)
    assert_close(torch.vmap(run)(torch.stack([x, -x])), torch.stack([run(x), run(-x)]))


def leak_wrapper(tensor):
    """Returns a wrapper of `torch.func.grad` that has outlived the transform."""
    leaked = []
    torch.func.grad(lambda x: leaked.append(x.detach()) or x.sum())(tensor)
    return leaked[0]


SPECIAL_TENSORS = {
    "negated": lambda x: (torch._neg_view(x), -x),
    "zero": lambda x: (torch._efficientzerotensor(x.shape), torch.zeros_like(x)),
    "wrapped": lambda x: (leak_wrapper(x), x),
}


@each_cell_or_layer
@pytest.mark.parametrize("index", [0, 1, 3], ids=["input", "state", "weight"])
@pytest.mark.parametrize("name", SPECIAL_TENSORS)
def test_special_tensor_takes_the_op(name, index, is_cell):
    module, x, h = make_call(is_cell)
    names, tensors = [name for name, _ in module.named_parameters()], [x, h, *module.parameters()]

    def run(tensor):
        x, h, *weights = *tensors[:index], tensor, *tensors[index + 1 :]
        return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), (x, h))

    special, dense = SPECIAL_TENSORS[name](tensors[index])
    with assert_direct_calls(0):
        actual = run(special)
    assert_close(actual, run(dense), rtol=0, atol=0)


def test_sparse_input_skips_the_direct_entry():
    module, x, h = make_call(is_cell=True)
    with assert_direct_calls(0):
        actual = module(x.to_sparse(), h)
    assert_close(actual, module(x, h))


@pytest.mark.parametrize("cell_type", CELL_TYPES[:2])
@each_cell_or_layer
def test_direct_entry_keeps_no_references(is_cell, cell_type):
    case = Case(cell_type, cell=is_cell)
    module, (x, *states) = case.module().requires_grad_(False), case.tensors()
    tensors = [x, *states, *module.parameters()]
    before = [sys.getrefcount(tensor) for tensor in tensors]
    gc.disable()
    try:
        with assert_direct_calls(1):
            results = [weakref.ref(y) for y in case.apply(module, x, *states)]
        assert all(result() is None for result in results)
    finally:
        gc.enable()
    assert [sys.getrefcount(tensor) for tensor in tensors] == before


def test_fast_path_declines_a_property_that_shadows_an_attribute():
    class AlwaysBatchFirst(seqext.GRU):
        batch_first = property(lambda self: True, lambda self, x: vars(self).update(batch_first=x))

    module, x = AlwaysBatchFirst(3, 4), torch.randn(2, 5, 3)
    with torch.no_grad():
        assert module(x)[1].shape == (1, 2, 4)
