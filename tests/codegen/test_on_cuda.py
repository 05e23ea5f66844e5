"""Generated cells in the general CUDA kernel: in the emulator, on a GPU, and through nvcc."""

import contextlib
import ctypes
import shutil
from unittest import mock

import emulator
import pytest
import torch
from cells_support import (
    OPERATIONS,
    SHIPPED,
    Everything,
    Gru,
    LayerCase,
    Peephole,
    get_compiled_cell,
)
from cuda_support import BOTH, assert_kernel_variant, call_options, on_gpu
from support import DTYPES, flatten, on_reference

import seqext
from seqext._backends.cuda.self_test import compare_with_reference
from seqext._codegen import cache, cuda
from seqext._codegen.resolve import resolve_cell
from seqext._core.config import get_config

each_layer_class = pytest.mark.parametrize(
    "cell_type", [*SHIPPED, Peephole, Gru], ids=lambda k: k.__name__
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=needs_gpu),
        pytest.param("cpu", marks=pytest.mark.emulated, id="emulated"),
    ]
)
def backend(request):
    """Its value gives the device on which a kind of layer then runs our CUDA source."""

    def load(cell_type, dtype):
        if cell_type not in SHIPPED:  # again, since the other backend may have been the last
            acc_dtype = torch.promote_types(dtype, torch.float32)
            for has_grad in (False, True):  # each is a recording of its own
                with torch.set_grad_enabled(has_grad):
                    assert get_compiled_cell(cell_type, acc_dtype).load("cuda")
        return request.param

    with contextlib.ExitStack() as stack:
        stack.enter_context(on_gpu() if request.param == "cuda" else emulator.emulating())
        if request.param == "cpu":
            record = {"emulator": emulator.library()._name}
            patch = {"get_compiler_command": emulator.compiler, "read_build_record": lambda: record}
            stack.enter_context(mock.patch.multiple(cuda, **patch))
        yield load


@each_layer_class
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layers_and_the_first_use_comparison(cell_type, dtype, backend):
    device = backend(cell_type, dtype)
    case = LayerCase(cell_type, 5, 19, 3, dtype=dtype, device=device, arguments=BOTH)
    config = get_config(resolve_cell(cell_type, torch.empty(0, dtype=dtype)).cell)
    with assert_kernel_variant("per_step"):
        case.check_against_reference()
        compare_with_reference(torch.device(device), dtype, config, False)


@each_layer_class
def test_options(cell_type, backend):
    options = {"num_layers": 2, "zoneout": 0.3, "state_grad_clip": 1.0, "layer_norm": True}
    if cell_type not in (seqext.IndRNN, seqext.MinGRU):
        options |= {"recurrent_dropout": 0.4, "heads": 2}
    where = {"dtype": torch.float64, "device": backend(cell_type, torch.float64)}
    with assert_kernel_variant("per_step"):
        call = call_options(4, 3)
        LayerCase(
            cell_type, 5, 6, arguments=BOTH | options, call=call, **where
        ).check_against_reference()
        LayerCase(
            cell_type, 5, 6, packed=True, arguments={"num_layers": 2}, **where
        ).check_against_reference()
        LayerCase(
            cell_type, 5, 6, steps=1, arguments={"bias": False}, **where
        ).check_against_reference()


@pytest.mark.parametrize("cell_type", [seqext.MinGRU, Peephole, Gru], ids=lambda k: k.__name__)
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_functional_form(cell_type, layer_norm, packed, backend):
    options, device = BOTH | {"layer_norm": layer_norm}, backend(cell_type, torch.float64)
    lengths = torch.tensor([2, 4, 1])

    def functional(layer, x, *states):
        product = x @ torch.cat([layer.weight_ih_l0, layer.weight_ih_l0_reverse]).T
        weights = [w for name, w in layer.named_parameters() if "weight_ih" not in name]
        if packed:
            product = torch.nn.utils.rnn.pack_padded_sequence(product, lengths, False, False)
        call = options if packed else options | {"lengths": lengths}
        hx = states if len(states) > 1 else states[0]
        return flatten(seqext.functional.recur(cell_type, product, hx, weights, **call))

    case = LayerCase(cell_type, dtype=torch.float64, device=device, arguments=options)
    with on_reference():
        expected = case.run(case.module(), functional)
    with assert_kernel_variant("per_step"):
        torch.testing.assert_close(case.run(case.module(), functional), expected)


def test_self_test_covers_precomputed_input(backend):
    device = torch.device(backend(Peephole, torch.float32))
    config = get_config(get_compiled_cell(Peephole).cell)
    with assert_kernel_variant("per_step"):
        compare_with_reference(
            device, torch.float32, config.replace(has_precomputed_input=True), False
        )


@pytest.mark.slow
def test_every_operation(backend):
    device, count = backend(Everything, torch.float64), len(OPERATIONS)
    product = (torch.rand(1, 9, 2 * count, dtype=torch.float64) * 2 + 0.1).to(device)
    weights = [torch.arange(count, dtype=torch.float64, device=device)]

    def run(x):
        output = seqext.functional.recur(Everything, x, None, weights, bias=False)[0]
        return output, torch.autograd.grad(output.sum(), x)

    with on_reference():
        expected = run(product.requires_grad_())
    with assert_kernel_variant("per_step"):
        torch.testing.assert_close(run(product), expected)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_nvcc_compiles_every_operation_for_a_real_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQEXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "read_build_record", lambda: {"archs": ["sm_90"]})
    cell = get_compiled_cell(Everything)
    source = cache.format_cell_source(cell.source, "cuda/per_step.h", "cuda", torch.float32)
    facts = (ctypes.c_int * 3).from_address(cache.load(source, "sm_90", cuda.get_commands))
    assert list(facts) == [2, 1, len(cell.cell.vectors)]  # gates, states and vectors
    assert b"sm_90" in next((tmp_path / "cells").iterdir()).read_bytes()
