"""Each variant of CUDA kernels against float64, in the emulator and on a GPU if there is one."""

import copy

import pytest
import torch
from cuda_support import BOTH, MASKS, PERSISTENT, SEQUENCE, call_options, each_backend
from support import CELL_TYPES, DTYPES, assert_as_accurate, on_reference
from torch import nn

from seqext._core.inputs import RNNInputs
from seqext._dispatch.selection import dispatch
from seqext._ops.encoding import encode_outputs

pytestmark = [each_backend, pytest.mark.filterwarnings("ignore:LSTM with projections")]
ALL = ["single_step", *SEQUENCE]


def layout(variant, **arguments):
    """As many steps and directions as the variant takes."""
    if variant == "single_step":
        return {"steps": 1, "arguments": arguments}
    return {"steps": 4, "arguments": BOTH | arguments}


@pytest.mark.parametrize("cell_type", CELL_TYPES)
@pytest.mark.parametrize(
    "variant, dtype",
    [(f, d) for f in ALL for d in DTYPES if d != torch.float64 or f not in PERSISTENT],
    ids=str,
)
def test_plain_layer(variant, dtype, cell_type, backend):
    with backend.using(variant):
        backend.case(cell_type, 11, 37, 5, dtype=dtype, **layout(variant)).check_against_torch()


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("variant", SEQUENCE)
def test_tf32_is_as_accurate_as_float16_and_is_used(variant, cell_type, backend):
    case = backend.case(cell_type, 11, 45, 11, **layout(variant))
    torch_module = case.module(nn)
    exact = case.run(copy.deepcopy(torch_module).to("cpu", torch.float64))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        baseline = {name: x.float() for name, x in case.run(torch_module.half()).items()}
    with backend.using(variant, tf32=True):
        values = case.run(case.module())
    assert_as_accurate(values, baseline, exact)
    if variant != "per_step":  # cuBLAS may decline
        assert (values["d_h0"].cpu() - exact["d_h0"]).abs().max() > 1e-5


FEEDS = {
    "packed": {"packed": True, "rows": 11, "steps": 6, "arguments": {"num_layers": 2, **BOTH}},
    "strided": {"strided": True},
    "batch first": {"state": False, "arguments": {"batch_first": True, "bias": False}},
    "one row": {"rows": 1},
}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
@pytest.mark.parametrize("variant", SEQUENCE)
def test_feed(variant, cell_type, feed, backend):
    with backend.using(variant):
        backend.case(cell_type, hidden=19, **FEEDS[feed]).check_against_torch()


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (150, 9, 35), (33, 261, 2)], ids=["least", "many rows", "many units"]
)
@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_cell(cell_type, bare, shape, backend):
    style = {"state": False, "arguments": {"bias": False}} if bare else {"strided": True}
    with backend.using("single_step"):
        backend.case(cell_type, *shape, cell=True, **style).check_against_torch()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
@pytest.mark.parametrize("variant", ALL)
def test_options_together(variant, cell_type, training, backend):
    shape = layout(variant, **MASKS)
    call = call_options(shape["steps"], 9)
    if variant == "single_step":
        del call["lengths"]
    with backend.using(variant):
        backend.case(cell_type, 5, 21, 9, call=call, **shape).check_against_reference(training)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "cell_type, arguments",
    [
        ("LSTM", {"proj_size": 6}),
        ("LSTM", {"proj_size": 6, "layer_norm": True}),
        ("LSTM", {"layer_norm": True, "bias": False}),
        ("GRU", {"layer_norm": True}),
        ("RNN", {"layer_norm": True}),
    ],
    ids=str,
)
def test_options_of_the_general_path(cell_type, arguments, dtype, backend):
    arguments = BOTH | MASKS | arguments
    case = backend.case(
        cell_type, 5, 19, 5, 3, dtype=dtype, arguments=arguments, call=call_options(3, 5)
    )
    with backend.using("per_step"):
        case.check_against_reference()


@pytest.mark.parametrize("arguments", [{}, {"proj_size": 270}, {"layer_norm": True}], ids=str)
def test_general_path_with_more_units_than_threads(arguments, backend):
    with backend.using("per_step"):
        backend.case("LSTM", 3, 290, 2, 2, arguments=arguments).check_against_reference()


@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_gradcheck_with_every_option(cell_type, backend):
    arguments = BOTH | MASKS | {"state_grad_clip": None, "layer_norm": True, "weight_dropout": 0.2}
    case = backend.case(
        cell_type, 2, 3, 3, 3, dtype=torch.float64, arguments=arguments, call=call_options(3, 3)
    )
    module = case.module()
    leaves = [tensor.requires_grad_() for tensor in case.tensors()]

    def function(*tensors):  # gradcheck perturbs the parameters in place
        return torch.cat([y.flatten() for y in case.apply(module, *tensors[: len(leaves)])])

    with backend.using("per_step"):
        assert torch.autograd.gradcheck(function, [*leaves, *module.parameters()], fast_mode=True)


@pytest.mark.parametrize("variant", SEQUENCE)
def test_lengths_and_resets_against_torch_segment_by_segment(variant, backend):
    case = backend.case("LSTM", 5, 19, 6, 5, arguments=BOTH, call=call_options(5, 6))
    x, lengths, reset = case.tensors()[0], case.call["lengths"], case.call["reset"]
    torch_module, expected = case.module(nn).double(), x.new_zeros(5, 6, 38)
    for row, length in enumerate(lengths.tolist()):
        x[length:, row] = torch.nan
        starts = [t for t in range(length) if t == 0 or reset[t, row]]
        for start, end in zip(starts, [*starts[1:], length], strict=False):
            expected[start:end, row] = torch_module(x[start:end, row].double())[0].detach()
    module = case.module()
    with backend.using(variant):
        output = module(x.requires_grad_(), lengths=lengths, reset=reset)[0]
        output.sum().backward()
    torch.testing.assert_close(output, expected)
    assert all(tensor.grad.isfinite().all() for tensor in (x, *module.parameters()))
    assert not x.grad[x.isnan()].any()


@pytest.mark.parametrize("variant", SEQUENCE)
def test_packed_input_with_every_mask(variant, backend):
    """The modules don't combine packing with resets, but the op does."""
    case = backend.case("LSTM", 5, 19, arguments=BOTH)
    weights, sizes = list(case.module().parameters()), torch.tensor([4, 4, 3, 1])
    x = torch.randn(12, 5, device=backend.device)
    reset, keep_h, keep_c = (torch.rand(12, *n).to(x) < 0.3 for n in [(), (38,), (38,)])
    masks = {"recurrent_masks": [torch.rand(2, 4, 19).to(x)], "zoneout_masks": [keep_h, keep_c]}
    config = case.module()._get_config()
    inputs = RNNInputs(config, x, (), weights, sizes, reset=reset, return_all_states=True, **masks)

    def run():
        results = encode_outputs(dispatch(inputs))
        return results, torch.autograd.grad(sum(y.square().mean() for y in results), weights)

    with on_reference():
        expected = run()
    with backend.using(variant):
        torch.testing.assert_close(run(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", ALL)
def test_nan_stays_in_its_row(variant, dtype, backend):
    case = backend.case("LSTM", 5, 19, 7, dtype=dtype, **layout(variant))
    x = case.tensors()[0]
    x[:, 2, 0] = torch.nan
    with backend.using(variant):
        output = case.module()(x.requires_grad_())[0]
        output.sum().backward()
    for values in (output, x.grad):
        assert values[:, 2].isnan().all()
        assert values[:, torch.arange(7) != 2].isfinite().all()


@pytest.mark.parametrize("wanted", ["input", "state", "weights"])
@pytest.mark.parametrize("variant", ALL)
def test_one_kind_of_gradient(variant, wanted, backend):
    case = backend.case("LSTM", hidden=19, **layout(variant))
    module, (x, *state) = case.module().requires_grad_(False), case.tensors()
    leaves = {"input": [x], "state": state, "weights": list(module.parameters())}[wanted]
    for leaf in leaves:
        leaf.requires_grad_()

    def gradients():
        return torch.autograd.grad(module(x, state)[1][0].sum(), leaves)

    with on_reference():
        expected = gradients()
    with backend.using(variant):
        torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize("empty", [{"rows": 0}, {"call": {"lengths": [0, 0, 0]}}], ids=str)
def test_no_tokens(empty, backend):
    with backend.using("per_step"):
        backend.case("LSTM", arguments=BOTH, **empty).check_against_reference()


def test_long_batch_description_and_long_sums(backend):
    """Its arrays take several uploads, and its bias gradients two rounds of sums."""
    case = backend.case("GRU", 2, 3, 3, 530, call={"lengths": [517, 2, 530]})
    with backend.using("block"):
        case.check_against_reference()
