"""Wrong arguments, drawn from a seed: the modules raise what torch.nn does, and nothing crashes."""

import contextlib
import random
import re
import warnings

import pytest
import torch
from support import CELL_TYPES, Case, OpLog, flatten
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import seqext

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def same_error(ours, torch_module):
    return (type(ours), str(ours)) == (type(torch_module), str(torch_module))


WRONG_SETTINGS = {
    "input_size": [0, -1, 2.0, "2", None],
    "hidden_size": [0, -1, 2.0, None],
    "num_layers": [0, -1, 1.5],
    "bias": [1, None],
    "batch_first": [1],
    "dropout": [-0.1, 1.5, True, "a", None],
    "proj_size": [-1, 0, 4, 5],
    "nonlinearity": ["gelu"],
    "dtype": [torch.int64, "float32"],
    "device": ["nowhere"],
}


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_constructor(name):
    for key, values in WRONG_SETTINGS.items():
        for value in values:
            arguments = {"input_size": 3, "hidden_size": 4, key: value}
            actual, torch_module = (outcome(getattr(x, name), **arguments) for x in (seqext, nn))
            if isinstance(torch_module, nn.Module):
                assert repr(actual) == repr(torch_module)
            elif "unexpected keyword" in str(torch_module):  # Python's message names the class
                assert type(actual) is TypeError and key in str(actual)
            else:
                assert same_error(actual, torch_module), arguments


def test_torchs_warning_about_dropout():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="non-zero dropout expects num_layers greater than 1"):
            seqext.GRU(3, 4, dropout=0.5)


def resized(tensor, draw):
    sizes = list(tensor.shape) or [1]
    dim = draw.randrange(len(sizes))
    sizes[dim] = draw.choice([0, 1, sizes[dim] + 1, max(sizes[dim] - 1, 0), 2 * sizes[dim]])
    return tensor.new_ones(sizes)


DTYPES = [torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
SPOILERS = [
    resized,
    resized,
    resized,
    lambda x, draw: x.unsqueeze(draw.randrange(x.dim() + 1)),
    lambda x, draw: x.new_ones(x.shape[1:]),
    lambda x, draw: x.new_ones(()),
    lambda x, draw: x[None, None, None],
    lambda x, draw: x.transpose(0, -1),
    lambda x, draw: x.to(draw.choice(DTYPES)),
    lambda x, draw: x.to("meta"),
    lambda x, draw: draw.choice([None, 0.0, "text", (x,), (x, x), [x, x, x], x.numpy()]),
]


def spoiled_call(draw):
    """A case and its arguments, one of which is probably wrong."""
    case = Case(draw.choice(CELL_TYPES), cell=draw.random() < 0.4, unbatched=draw.random() < 0.25)
    if not case.cell:
        case.arguments = {key: draw.random() < 0.4 for key in ("bidirectional", "batch_first")}
        case.arguments["num_layers"] = draw.randint(1, 2)
        if case.cell_type == "LSTM":
            case.arguments["proj_size"] = draw.choice([0, 0, 2])
        case.packed = not case.unbatched and draw.random() < 0.3
    x, *states = tensors = case.tensors()
    if case.packed:
        batch_first, in_order = case.arguments["batch_first"], draw.random() < 0.5
        packed = pack_padded_sequence(x, [4, 3, 1], batch_first, in_order)
        tensors[0] = packed.data
    index = draw.randrange(len(tensors))
    tensors[index] = draw.choice(SPOILERS)(tensors[index], draw)
    x, *states = tensors
    if case.packed:
        x = tuple.__new__(PackedSequence, (x, *packed[1:]))
    hx = tuple(states) if case.cell_type == "LSTM" else states[0]
    if index == 0 and draw.random() < 0.5:
        hx = None
    elif case.cell_type == "LSTM" and draw.random() < 0.1:
        h = case.tensors()[1]
        hx = draw.choice([h, torch.stack([h, h]), (h,), (h, h, h), ()])
    return case, x, hx


def torch_may_crash(case, x, hx):
    """torch checks no batch sizes, and nn.LSTM neither packed input's states nor any's device."""
    if case.packed and not (torch.is_tensor(x.data) and x.data.shape[:1] == (8,)):
        return True
    if case.cell_type != "LSTM" or case.cell or hx is None:
        return False
    on_meta = any(getattr(t, "is_meta", False) for t in (x, *hx))
    return on_meta or case.packed


# Mixed dtypes, which some of its ops promote; a c that an unbatched LSTMCell broadcasts, or a third
# state that it ignores; and the extra rows of an unsorted packed batch's state, which it drops.
TORCH_LETS_PASS = "dtype|device|float|c0 must have shape|tuple of 2 tensors|h0's shape should start"


@pytest.mark.parametrize("seed", range(6))
def test_modules_raise_what_torch_raises(seed):
    draw, rejected, differing = random.Random(seed), 0, []
    for _ in range(300):
        case, x, hx = spoiled_call(draw)
        with torch.set_grad_enabled(draw.random() < 0.5):
            fused_module = outcome(case.module(), x, hx)
            if torch_may_crash(case, x, hx):
                continue
            torch_module = outcome(case.module(nn), x, hx)
        if isinstance(torch_module, Exception):
            rejected += 1
            if not same_error(fused_module, torch_module):
                differing.append((fused_module, torch_module, case))
        elif not isinstance(fused_module, Exception):
            torch.testing.assert_close(flatten(fused_module), flatten(torch_module))
        elif not re.search(TORCH_LETS_PASS, str(fused_module)):
            differing.append((fused_module, "accepted", case))
    assert rejected > 150 and not differing, "\n".join(map(str, differing[:40]))


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 7), (1, 3, 6), (2, 3, 7), (3, 7), (1, 4, 7)], ids=str)
def test_packed_states_that_torch_leaves_unchecked(shape, in_order):
    x = pack_padded_sequence(torch.randn(4, 3, 5), [4, 2, 1], enforce_sorted=in_order)
    with pytest.raises((RuntimeError, ValueError), match=r"size|shape|bounds|range"):
        seqext.LSTM(5, 7)(x, (torch.zeros(1, 3, 7), torch.zeros(shape)))


@pytest.mark.parametrize("sizes", [[], [1, 3], [5, -1], [2, 1], [3, 3], [1 << 62] * 4], ids=str)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("cell_type", CELL_TYPES[:2])
def test_impossible_batch_sizes(cell_type, device, sizes):
    x = PackedSequence(torch.ones(4, 5, device=device), torch.tensor(sizes, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="batch_sizes"):
        Case(cell_type, device=device).module()(x)


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
@pytest.mark.parametrize("spoil", [lambda w: w[1:], torch.Tensor.half, lambda w: w.to("meta")])
def test_wrong_weight_is_named(name, spoil):
    module = seqext.LSTM(5, 7)
    setattr(module, name, nn.Parameter(spoil(getattr(module, name).detach())))
    with pytest.raises(RuntimeError, match=r"seqext: (Expected )?(weight|bias)_"):
        module(torch.randn(4, 3, 5))


def freed(tensor):
    """A view into a storage of no bytes, as sharding leaves weights between steps."""
    whole = torch.cat([tensor.flatten()] * 2)
    view = whole[tensor.numel() :].view(tensor.shape)
    whole.untyped_storage().resize_(0)
    return view


HOSTILE = [
    *SPOILERS,
    lambda x, draw: freed(x),
    lambda x, draw: x.to_sparse(),
    lambda x, draw: x.float().to_mkldnn() if x.dim() else x,
    lambda x, draw: torch.nested.as_nested_tensor([x.float()] * 2),
    lambda x, draw: x.new_ones(()).expand(x.shape),
    lambda x, draw: x.new_ones(()).expand(1 << 55, *x.shape[1:]),
    lambda x, draw: x.flip(0) * draw.choice([1, -1, 1 << 62]) if x.dim() else x,
]


def spoil(value, draw):
    if isinstance(value, torch.Tensor):
        return draw.choice(HOSTILE)(value, draw)
    if isinstance(value, list):
        at = draw.randrange(len(value))
        options = [value[:at], value + value[at:], draw.sample(value, len(value))]
        return draw.choice(options + [[*value[:at], spoil(value[at], draw), *value[at + 1 :]]] * 4)
    if isinstance(value, int):
        return draw.choice([value ^ 1 << draw.randrange(42)] * 5 + [-1, 0, value + 1, 1 << 62])
    if isinstance(value, float):
        return draw.choice([-1.0, 0.0, 0.5, 2.0, torch.nan, torch.inf])
    return draw.choice(
        [torch.ones(3, dtype=torch.int64), torch.ones(4, 3) > 0, torch.ones(1, 3, 7)]
    )


class Calls(OpLog):
    """Keeps each op with all its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "seqext":
            defaults = [argument.default_value for argument in op._schema.arguments[len(args) :]]
            detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)
            self.calls.append((op, [*detached, *defaults]))
        return super().__torch_dispatch__(op, types, args, kwargs)


def valid_op_calls():
    masks = {"zoneout": 0.3, "recurrent_dropout": 0.3, "layer_norm": True, "bidirectional": True}
    call = {"lengths": [2, 0, 4], "reset": torch.eye(4, 3) > 0, "return_all_states": True}
    cases = [Case(cell_type, cell=cell) for cell_type in CELL_TYPES[:3] for cell in (False, True)]
    cases += [Case(arguments={**masks, "proj_size": 3}, call=call), Case(hidden=70, input=70)]
    cases += [Case(arguments={**masks, "num_layers": 2, "dropout": 0.5}, call=call)]
    cases += [Case("GRU", packed=True, arguments=masks), Case(packed=True, dtype=torch.float64)]
    for case in cases:
        modules = [case.module(), seqext.freeze(case.module(), "int16")]
        with Calls() as log:
            case.run(modules[0])
            case.apply(modules[1], *case.tensors())
        yield from log.calls
        tensors, mode, zoneout = log.calls[0][1]
        yield torch.ops.seqext.stack.default, [tensors, mode, zoneout, 1.0]


@pytest.mark.parametrize("seed", range(4))
def test_raw_ops_raise_and_never_crash(seed):
    draw, calls, rejected = random.Random(seed), list(valid_op_calls()), 0
    assert len({op for op, _ in calls}) == 4
    for _ in range(4000):
        op, arguments = draw.choice(calls)
        arguments = list(arguments)
        for at in draw.sample(range(len(arguments)), draw.choice([1, 1, 2])):
            with contextlib.suppress(
                RuntimeError, TypeError
            ):  # not every spoiler suits every value
                arguments[at] = spoil(arguments[at], draw)
        result = outcome(op, *arguments)
        rejected += isinstance(result, Exception)
        if isinstance(result, Exception) and "None" not in str(result):
            assert isinstance(result, ValueError | RuntimeError | TypeError | MemoryError), op
    assert rejected > 3000
