"""`checkpoint_steps` gives the results and gradients of the same call without it."""

import copy
import pickle

import pytest
import torch
from cells_support import SHIPPED, LayerCase
from cuda_support import BOTH, MASKS, SEQUENCE, call_options, each_backend
from support import CELL_TYPES, Case, OpLog, assert_as_accurate, count_cpu_calls, on_reference
from torch.nn.utils.rnn import PackedSequence

import seqext

STEPS, ROWS, CHUNK_STEPS, CHUNK_COUNT = 11, 5, 4, 3
ALL_OPTIONS = MASKS | {"layer_norm": True, "weight_dropout": 0.2, "dropout": 0.3, "num_layers": 2}
LAYOUTS = {
    "dense": {},
    "stateless": {"state": False, "strided": True},
    "packed": {"packed": True},
    "padded": {"call": call_options(STEPS, ROWS)},
    "reset": {"call": {"reset": call_options(STEPS, ROWS)["reset"]}},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_direction = pytest.mark.parametrize("directions", [{}, BOTH], ids=["forward", "both"])


def make_case(cell_type="LSTM", case_class=Case, **fields):
    return case_class(cell_type, **{"steps": STEPS, "rows": ROWS, "dtype": torch.float64, **fields})


def make_checkpointed(case, chunk_steps=CHUNK_STEPS):
    arguments = case.arguments | {"checkpoint_steps": chunk_steps}
    checkpointed = copy.copy(case)
    checkpointed.arguments = arguments
    return checkpointed.module()


def check_against_whole_call(case, chunk_steps=CHUNK_STEPS, training=True):
    with OpLog() as log:
        actual = case.run(make_checkpointed(case, chunk_steps).train(training))
    assert log.names.count("forward") == 2 * log.names.count("backward") > 2
    expected = case.run(case.module().train(training))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


@each_layout
@each_direction
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_stack_with_every_option_matches_whole_call(cell_type, directions, layout):
    check_against_whole_call(make_case(cell_type, arguments=ALL_OPTIONS | directions, **layout))


@pytest.mark.parametrize("chunk_steps", [1, 2, 7])
@each_layout
def test_chunk_size_does_not_change_results(chunk_steps, layout):
    arguments = BOTH | {"proj_size": 3, "zoneout": 0.3, "state_grad_clip": 0.5, "bias": False}
    case = make_case(arguments=arguments, **layout)
    check_against_whole_call(case, chunk_steps, training=False)


@pytest.mark.parametrize("fields", [{"unbatched": True}, {"arguments": {"batch_first": True}}])
def test_unbatched_and_batch_first_input(fields):
    check_against_whole_call(make_case("GRU", **fields))


@each_direction
@pytest.mark.parametrize("layer_class", SHIPPED)
def test_builtin_cell_matches_whole_call(layer_class, directions):
    arguments = directions | {"num_layers": 2, "zoneout": 0.2, "state_grad_clip": 1.0}
    arguments |= {"heads": 2} if layer_class is seqext.SLSTM else {}
    case = make_case(layer_class, LayerCase, hidden=6, arguments=arguments, **LAYOUTS["padded"])
    check_against_whole_call(case)


@each_layout
def test_reference_backend_matches_whole_call(layout):
    case = make_case(arguments=ALL_OPTIONS | BOTH, **layout)
    with on_reference():
        actual = case.run(make_checkpointed(case))
    torch.testing.assert_close(actual, case.run(case.module()), rtol=1e-9, atol=1e-10)


@each_backend
@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("variant", SEQUENCE)
def test_cuda_kernels_match_whole_call(backend, variant, layout):
    arguments = MASKS | BOTH | {"num_layers": 2, "dropout": 0.3}
    fields = copy.deepcopy(LAYOUTS[layout])
    case = backend.case("LSTM", 5, 37, ROWS, STEPS, arguments=arguments, **fields)
    with backend.using(variant):
        with OpLog() as log:
            actual = case.run(make_checkpointed(case))
        with on_reference():
            baseline, exact = case.run(case.module()), case.run(case.module().double())
    assert log.names.count("backward") > 2
    assert_as_accurate(actual, baseline, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_no_state_is_rounded_between_chunks(dtype):
    case = make_case(steps=200, dtype=dtype, arguments=BOTH)
    modules = make_checkpointed(case, 1), case.module()
    for module in modules:
        module.bias_ih_l0.data[7:14] = 6  # forget gates near 1, so that errors in c would add up
    exact = case.run(copy.deepcopy(modules[1]).double())
    assert_as_accurate(case.run(modules[0]), case.run(modules[1]), exact)


def test_autocast_gives_the_dtypes_of_the_whole_call():
    case = make_case(steps=80, dtype=torch.float32)
    with torch.autocast("cpu"):
        actual, baseline = case.run(make_checkpointed(case, 16)), case.run(case.module())
    assert actual["result 0"].dtype == torch.bfloat16
    assert_as_accurate(actual, baseline, case.run(case.module().double()))


def test_functional_and_recur_take_the_option():
    gru, ligru = seqext.GRU(5, 7, **BOTH).double(), seqext.LiGRU(5, 7, **BOTH).double()
    recurrent = [value for name, value in ligru.named_parameters() if "weight_ih" not in name]
    for function, weights, input_size in (
        (seqext.functional.gru, list(gru.parameters()), 5),
        (lambda *args, **kw: seqext.functional.recur(seqext.LiGRU, *args, **kw), recurrent, 28),
    ):
        x, grads = torch.randn(STEPS, ROWS, input_size).double().requires_grad_(), []
        for chunk_steps, expected_count in ((None, 1), (CHUNK_STEPS, 4 * CHUNK_COUNT)):
            with count_cpu_calls() as get_count:
                output, _ = function(x, None, weights, checkpoint_steps=chunk_steps, **BOTH)
                grads.append(torch.autograd.grad(output.square().sum(), [x, *weights]))
            assert get_count() == expected_count
        torch.testing.assert_close(*grads)


def test_saves_only_the_arguments_and_the_states_between_chunks():
    layer, x = seqext.LSTM(2, 16, 2, checkpoint_steps=100), torch.randn(1000, 3, 2)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: x):
        layer(x)
    state_size, weight_size = 2 * 2 * 3 * 16, sum(p.numel() for p in layer.parameters())
    assert sum(sizes) == x.numel() + weight_size + (1 + 10) * state_size


@pytest.mark.parametrize(("chunk_steps", "grad_enabled"), [(STEPS, True), (2, False)])
def test_short_or_inference_call_is_one_op(chunk_steps, grad_enabled):
    with torch.set_grad_enabled(grad_enabled), OpLog() as log:
        seqext.GRU(5, 7, checkpoint_steps=chunk_steps)(torch.randn(STEPS, ROWS, 5))
    assert log.names == ["forward"]


@pytest.mark.parametrize("result_index", [0, 1])
@pytest.mark.parametrize("trained", ["input", "weight_hh_l0_reverse"])
def test_subset_of_results_and_gradients(trained, result_index):
    case, grads = make_case("GRU", arguments=BOTH), []
    for module in (make_checkpointed(case), case.module()):
        x, _ = case.tensors()
        module.requires_grad_(False)
        leaf = (x if trained == "input" else getattr(module, trained)).requires_grad_()
        module(x)[result_index].mul_(2).square().sum().backward()
        grads.append(leaf.grad)
    torch.testing.assert_close(*grads)


def test_packed_input_with_empty_steps():
    case, grads = make_case("GRU", arguments=BOTH), []
    packed = PackedSequence(torch.randn(6, 5).double(), torch.tensor([3, 2, 1, 0, 0]))
    for module in (make_checkpointed(case, 2), case.module()):
        grads.append(torch.autograd.grad(module(packed)[0].data.sum(), list(module.parameters())))
    torch.testing.assert_close(*grads)


def test_higher_order_batched_and_transformed_gradients():
    case, values = make_case(arguments=BOTH), []
    for module in (make_checkpointed(case), case.module()):
        x = case.tensors()[0].requires_grad_()
        output = module(x)[0]
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        cotangents = torch.stack([output, output.square()]).detach()
        batched = torch.autograd.grad(output, x, cotangents, True, is_grads_batched=True)
        penalty = torch.autograd.grad(slope.square().sum(), list(module.parameters()))
        transformed = torch.func.grad(lambda x, module=module: module(x)[0].square().sum())(x)
        values.append([batched, penalty, transformed])
    torch.testing.assert_close(*values)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_compiled_model_still_recomputes(allow_rnn):
    case = make_case()
    module = make_checkpointed(case)
    compiled = torch.compile(lambda *tensors: case.apply(module, *tensors), backend="aot_eager")
    with torch._dynamo.config.patch(allow_rnn=allow_rnn), count_cpu_calls() as get_count:
        actual = case.run(module, lambda _, *tensors: compiled(*tensors))
    torch.compiler.reset()
    assert get_count() == 2 * CHUNK_COUNT
    torch.testing.assert_close(actual, case.run(case.module()))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_has_one_op(strict):
    layer, x = seqext.MinGRU(5, 7, checkpoint_steps=2), torch.randn(STEPS, ROWS, 5)
    module = torch.export.export(layer, (x,), strict=strict).module()
    with OpLog() as log:
        actual = module(x)
    assert log.names == ["forward"]
    torch.testing.assert_close(actual, layer(x))


def test_option_survives_pickle_and_freeze_ignores_it():
    layer, x = seqext.GRU(5, 7, checkpoint_steps=3), torch.randn(STEPS, ROWS, 5)
    assert repr(pickle.loads(pickle.dumps(layer))) == "GRU(5, 7, checkpoint_steps=3)"
    torch.testing.assert_close(seqext.freeze(layer)(x), layer(x))


@pytest.mark.parametrize("value", [-1, 2.0, True, "4"])
def test_invalid_value_is_rejected(value):
    message = "checkpoint_steps should be a positive integer or None"
    for layer_class in (seqext.LSTM, seqext.MinGRU):
        for invalid in (value, 0):
            with pytest.raises(ValueError, match=message):
                layer_class(5, 7, checkpoint_steps=invalid)
        layer = layer_class(5, 7, checkpoint_steps=2)
        layer.checkpoint_steps = value
        with pytest.raises(ValueError, match=message):
            layer(torch.randn(STEPS, ROWS, 5))


def test_length_beyond_the_input_is_rejected():
    with pytest.raises(ValueError, match="lengths must lie between 0 and 11, got 12"):
        seqext.GRU(5, 7, checkpoint_steps=4)(torch.randn(STEPS, 2, 5), lengths=[12, 3])
