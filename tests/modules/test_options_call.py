"""`lengths`, `reset` and `return_all_states` against torch.nn, run one piece at a time."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import CELL_TYPES, DTYPES, Case, as_hx, flatten, make_module
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import seqext

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

STEPS = 7
LENGTHS = [4, 7, 0, 1, 7, 5, 3, 0, 6]
# Step 0, the last step, neighbours, a row's last step, the first step of the padding, and none.
RESETS = [[2], [0, 6], [0, 3], [0], [3, 4], [4, 5], [3, 6], [], []]


def reset_mask(device):
    return torch.tensor([[t in row for row in RESETS] for t in range(STEPS)], device=device)


def ragged_case(cell_type, device, dtype=torch.float64, **arguments):
    arguments |= {"num_layers": 2} | ({"proj_size": 4} if cell_type == "LSTM" else {})
    return Case(
        cell_type, 3, 6, len(LENGTHS), STEPS, dtype=dtype, device=device, arguments=arguments
    )


def run_row(torch_module, x, states, resets):
    """One row with no padding, as a call of `torch_module` for each segment."""
    if not len(x):
        return x.new_zeros(0, states[0].shape[1] * (1 + torch_module.bidirectional)), states
    reverse = (torch.arange(len(states[0]), device=x.device) % 2 * torch_module.bidirectional)[
        :, None
    ] > 0
    bounds = sorted({0, len(x), *(t for t in resets if t < len(x))})
    runs = []
    for start, end in itertools.pairwise(bounds):
        enters = torch.where(reverse, end == len(x), start == 0 and 0 not in resets)
        runs.append(
            flatten(torch_module(x[start:end], as_hx([state * enters for state in states])))
        )
    finals = [torch.where(reverse, a, b) for a, b in zip(runs[0][1:], runs[-1][1:], strict=True)]
    return torch.cat([run[0] for run in runs]), finals


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("options", ["lengths", "reset", "lengths and reset"])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_against_torch_segment_by_segment(cell_type, options, bidirectional, batch_first, device):
    case = ragged_case(cell_type, device, bidirectional=bidirectional, batch_first=batch_first)
    lengths, resets = [STEPS] * case.rows, [[]] * case.rows
    if "lengths" in options:
        lengths = case.call["lengths"] = LENGTHS
    if "reset" in options:
        resets, mask = RESETS, reset_mask(device)
        case.call["reset"] = mask.T if batch_first else mask

    def by_segments(torch_module, x, *states):
        axis, outputs, finals = 0 if batch_first else 1, [], []
        for row, length in enumerate(lengths):
            own = [state[:, row] for state in states]
            output, final = run_row(torch_module, x.select(axis, row)[:length], own, resets[row])
            outputs.append(F.pad(output, (0, 0, 0, STEPS - length)))
            finals.append(final)
        return [torch.stack(outputs, axis), *(torch.stack(s, 1) for s in zip(*finals, strict=True))]

    values, _ = case.run_fused(case.module())
    assert_close(values, case.run(case.module(nn), by_segments), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("form", [list, tuple, torch.tensor, lambda x: torch.tensor(x).byte()])
def test_lengths_is_packing_and_padding_back(form, device):
    case = ragged_case("LSTM", device, bidirectional=True)
    x, lengths = case.tensors()[0], [3, 5, 1, 2, 5, 5, 4, 1, 2]
    packed, state = case.module(nn)(pack_padded_sequence(x, lengths, enforce_sorted=False))
    expected = pad_packed_sequence(packed, total_length=STEPS)[0], state
    assert_close(case.module()(x, lengths=form(lengths)), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"layer_norm": True, "zoneout": 0.3}], ids=str)
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_padding_changes_nothing(cell_type, options, dtype, device):
    case = ragged_case(cell_type, device, dtype, bidirectional=True, **options)
    module = case.module()
    padding = (torch.arange(STEPS)[:, None] >= torch.tensor(LENGTHS)).to(device)

    def run(filler, reset):
        x, *states = case.tensors()
        x = x.masked_fill(padding[..., None], filler).requires_grad_()
        torch.manual_seed(0)
        output, final = module(x, as_hx(states), LENGTHS, reset)
        d_output = torch.ones_like(output).masked_fill(padding[..., None], filler)
        grads = torch.autograd.grad(output, [x, *module.parameters()], d_output)
        assert not output[padding].any() and not grads[0][padding].any()
        return output, final, grads

    clean = run(0.0, reset_mask(device) & ~padding)
    for filler in (torch.nan, torch.inf):
        assert_close(run(filler, reset_mask(device) | padding), clean, rtol=0, atol=0)


@pytest.mark.parametrize("lengths", [LENGTHS, [0] * len(LENGTHS)], ids=["some", "all"])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_empty_row_returns_its_initial_state(cell_type, lengths, device):
    case = ragged_case(cell_type, device, torch.float32, bidirectional=True, layer_norm=True)
    x, *states = (tensor.requires_grad_() for tensor in case.tensors())
    module, empty = case.module(), torch.tensor(lengths) == 0
    output, *finals = flatten(module(x, as_hx(states), lengths, reset_mask(device)))
    sum((final[:, empty] * 3).sum() for final in finals).backward()
    assert output.shape[0] == STEPS and not output[:, empty].any()
    for final, state in zip(finals, states, strict=True):
        assert torch.equal(final[:, empty], state[:, empty])
        assert (state.grad[:, empty] == 3).all()
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_reset_stops_nan_in_both_directions(device):
    module = seqext.LSTM(3, 6, num_layers=2, bidirectional=True, device=device)
    x = torch.randn(STEPS, 3, device=device)
    x[3] = torch.nan
    reset = torch.tensor([t in (2, 5) for t in range(STEPS)], device=device)
    spoiled = module(x, reset=reset)[0].isnan().any(1)
    assert spoiled.tolist() == [2 <= t < 5 for t in range(STEPS)]


def one_direction(torch_module, cell_type, layer, direction):
    """A one-layer, one-way torch.nn module with that part's weights."""
    end = f"_l{layer}" + "_reverse" * direction
    weights = {
        k.replace(end, "_l0"): v for k, v in torch_module.state_dict().items() if k.endswith(end)
    }
    extra = {"proj_size": torch_module.proj_size} if torch_module.proj_size else {}
    single = make_module(
        nn, cell_type, weights["weight_ih_l0"].shape[1], torch_module.hidden_size, **extra
    )
    single.load_state_dict(weights, assign=True)
    return single


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_all_states_are_those_of_stepping(cell_type, batch_first, device):
    case = ragged_case(cell_type, device, bidirectional=True, batch_first=batch_first)
    torch_module = case.module(nn)

    def stepped(x, *states):
        x = x.transpose(0, 1) if batch_first else x
        history = [state.new_zeros(4, STEPS, *state.shape[1:]) for state in states]
        for layer in range(2):
            for direction in range(2):
                single, index = (
                    one_direction(torch_module, cell_type, layer, direction),
                    2 * layer + direction,
                )
                for row, length in enumerate(LENGTHS):
                    hx = as_hx([state[index, row, None] for state in states])
                    for t in range(length)[:: -1 if direction else 1]:
                        hx = single(x[t, row, None], hx)[1]
                        for kept, state in zip(history, flatten(hx), strict=True):
                            kept[index, t, row] = state[0]
            x = torch.cat([history[0][2 * layer], history[0][2 * layer + 1]], -1)
        return history

    x, *states = leaves = [tensor.requires_grad_() for tensor in case.tensors()]
    *results, history = case.module()(x, as_hx(states), LENGTHS, return_all_states=True)
    assert_close(results, list(case.module()(x, as_hx(states), LENGTHS)), rtol=0, atol=0)
    assert isinstance(history, tuple if cell_type == "LSTM" else torch.Tensor)
    actual, expected = flatten(history), stepped(*leaves)
    assert_close(actual, expected)
    grads = [torch.randn_like(states) for states in expected]
    assert_close(*(torch.autograd.grad(side, leaves, grads) for side in (actual, expected)))


def test_all_states_come_before_dropout(device):
    module = seqext.GRU(3, 6, num_layers=2, dropout=0.5, device=device)
    x = torch.randn(STEPS, 3, device=device)
    dropped, whole = (module.train(on)(x, return_all_states=True)[2] for on in (True, False))
    assert dropped.shape == (2, STEPS, 6)
    assert_close(dropped[0], whole[0])
    assert not torch.allclose(dropped[1], whole[1])
