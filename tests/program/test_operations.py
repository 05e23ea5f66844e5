"""What `unroll` compiles: each operation in the cycle, random programs, and modules from PyPI."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from cells_support import TAME
from torch import nn
from unroll_support import assert_compiled, check_unroll, randn

import seqext

WIDTH = 12
WEIGHT, WIDE = randn(WIDTH, WIDTH, scale=0.3), randn(WIDTH, 2 * WIDTH, scale=0.3)
GAIN, SHIFT, TABLE = randn(WIDTH), randn(WIDTH), randn(WIDTH, WIDTH)
SCALAR, ROWS = randn(), randn(5, WIDTH)
CAPTURED = WEIGHT, WIDE, GAIN, SHIFT, TABLE, SCALAR, ROWS
MEAN, VARIANCE = torch.rand(2, WIDTH, dtype=torch.float64)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, slope):
        ctx.save_for_backward(v, slope)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        v, slope = ctx.saved_tensors
        return grad / (1 + (slope * v).abs()) ** 2, None


def assign_slices(a, b):
    result = a * 2
    result[:, 2:5] = b[:, :3]
    result[:, 7] = 0.5
    result[:, 8:].mul_(b[:, :4])
    return result


def scale_without_grad(a, b):
    with torch.no_grad():
        scale = b.double().abs().mean(1, keepdim=True)
    return a * scale + b


def get_heads(a):
    return a.view(len(a), 3, -1)


# Of two (batch, WIDTH) tensors.
ROW_OPERATIONS = {
    "linear": lambda a, b: F.linear(a, WEIGHT, SHIFT) + b @ WEIGHT,
    "linear of cat": lambda a, b: F.linear(torch.cat([a, b], 1), WIDE),
    "computed weight": lambda a, b: torch.addmm(b, a, WEIGHT - WEIGHT.t()) * SCALAR.exp(),
    "weight on the left": lambda a, b: (WEIGHT @ a.t()).t() * (b @ GAIN)[:, None],
    "linear of heads": lambda a, b: F.linear(get_heads(a), WEIGHT[:4, :4]).flatten(1),
    "layer_norm": lambda a, b: F.layer_norm(a, (WIDTH,), GAIN, SHIFT, 1e-3),
    "layer_norm of cat": lambda a, b: F.layer_norm(torch.cat([a, b], 1), (2 * WIDTH,))[:, 5:17],
    "rms_norm": lambda a, b: F.rms_norm(a, (WIDTH,), GAIN) + F.normalize(b),
    "group_norm": lambda a, b: F.group_norm(a, 2, GAIN, SHIFT),
    "batch_norm": lambda a, b: F.batch_norm(a, MEAN, VARIANCE, GAIN, SHIFT),
    "softmax": lambda a, b: a.softmax(-1) + F.log_softmax(b, 1),
    "softmax of heads": lambda a, b: F.softmax(get_heads(a), -1).reshape(a.shape),
    "sum of heads": lambda a, b: (get_heads(a) * get_heads(b).sum(-1, keepdim=True)).flatten(1),
    "moments": lambda a, b: (a - a.mean(1, True)) * b.std(1, keepdim=True) + b.var(-1)[:, None],
    "extrema": lambda a, b: a * b.relu().amin(1, True) + a.max(1, True).values * b.amax(1, True),
    "norms": lambda a, b: a / (1 + b.norm(dim=1, keepdim=True)) + b.logsumexp(1, keepdim=True),
    "glu": lambda a, b: F.glu(torch.cat([a, b], -1)) + F.prelu(a, GAIN),
    "roll": lambda a, b: a.roll(5, 1) * b[:, :1],
    "stack": lambda a, b: torch.stack([a, b], 1).mean(1) * torch.stack([a, b]).unbind()[1],
    "split": lambda a, b: torch.cat([a.split([5, 7], 1)[1], ROWS[:, :2], b[:, 3:6]], 1),
    "captured rows": lambda a, b: a * ROWS + GAIN.expand_as(b),
    "embedding": lambda a, b: F.embedding(a.argmax(1), TABLE, padding_idx=3) * b,
    "one_hot": lambda a, b: F.one_hot(a.argmin(-1), WIDTH) * b,
    "assignment": assign_slices,
    "no_grad": scale_without_grad,
    "function": lambda a, b: Spike.apply(a, GAIN.detach()) * b,
}


def check_step(step, state_count=2):
    state = tuple(randn(5, WIDTH) for _ in range(state_count))
    check_unroll(step, randn(4, 5, WIDTH), state, CAPTURED)


@pytest.mark.parametrize("first", range(0, len(ROW_OPERATIONS), 4))
def test_row_operations(first):
    """Four to a program, each with a state of its own, since compiling takes seconds."""
    operations = list(ROW_OPERATIONS.values())[first : first + 4]

    def step(x, state):
        pairs = zip(operations, state, strict=True)
        state = tuple(operation(h + x, h * x).tanh() for operation, h in pairs)
        return state[0] * x, state

    check_step(step, len(operations))


def test_stage_that_only_stores_single_columns():
    """GCC 12 would remove its call from backward: see csrc/program/stages.h."""
    roll = ROW_OPERATIONS["roll"]

    def step(x, state):
        product = state[0] * x
        output = roll(roll(product, product), product).tanh()
        return output, (output + 0.1 * x,)

    check_step(step, 1)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed not in (1, 6, 10))) for seed in range(24)],
)
def test_random_programs(seed):
    draw = random.Random(seed)
    # torch's hardsigmoid has a float32 sixth in its float64 derivative.
    elementwise = [operation for name, operation in TAME.items() if name != "hardsigmoid"]
    state_count = draw.randint(1, 3)
    program = [
        (
            draw.choice(draw.choice([elementwise, [*ROW_OPERATIONS.values()]])),
            draw.random(),
            draw.random(),
        )
        for _ in range(10)
    ]

    def step(x, state):
        values = [x, *state]
        for operation, *choices in program:
            a, b = (values[int(choice**0.5 * len(values))] for choice in choices)
            values.append(operation(a + x, b - 0.3 * state[0]).tanh())
        return {"last": values[-1], "middle": values[6]}, tuple(
            sum(values[i::state_count]) / 4 for i in range(state_count)
        )

    check_step(step, state_count)


@pytest.mark.parametrize("library", [nn, seqext], ids=["torch", "seqext"])
def test_cells_and_one_step_layers(library):
    modules = nn.ModuleList(
        [
            library.GRUCell(3, 5),
            library.LSTMCell(5, 5, bias=False),
            library.RNNCell(5, 5, nonlinearity="relu"),
            library.LSTM(5, 7, 2, proj_size=5),
            library.GRU(5, 5, batch_first=True),
            seqext.LiGRU(5, 5),
        ]
    ).double()

    def step(x, state):
        first = modules[0](x, state[0])
        second = modules[1](first, state[1])
        third = modules[2](second[0], state[2])
        y, fourth = modules[3](third[None], state[3])
        y, fifth = modules[4](y.transpose(0, 1), state[4])
        y, sixth = modules[5](y.transpose(0, 1), state[5])
        return y[0], (first, second, third, fourth, fifth, sixth)

    state = randn(3, 5), (randn(3, 5), randn(3, 5)), randn(3, 5), (randn(2, 3, 5), randn(2, 3, 7))
    check_unroll(
        step, randn(4, 3, 3), (*state, randn(1, 3, 5), randn(1, 3, 5)), modules.parameters()
    )


def test_unsupported_operations_outside_the_cycle_are_hoisted():
    convolution, embedding = nn.Conv1d(2, 3, 3).double(), nn.Embedding(9, WIDTH).double()

    def step(inputs, h):
        frame, token, target = inputs
        features = F.relu(convolution(frame * 2), inplace=True).flatten(1)
        h = torch.tanh(features + embedding(token) + h @ WEIGHT)
        return (F.cross_entropy(h @ TABLE, target), h.cumsum(1) * features, GAIN, frame), h

    inputs = randn(4, 5, 2, 6), *torch.randint(9, (2, 4, 5))
    captured = WEIGHT, TABLE, GAIN, *convolution.parameters(), embedding.weight
    check_unroll(step, inputs, randn(5, WIDTH), captured)


def test_random_draws_differ_at_each_step_and_follow_the_seed():
    probabilities = torch.tensor([0.1, 0.6, 0.3])

    def step(_, h):
        dropped = F.dropout(h * 0 + 1, 0.25)
        choice = torch.multinomial(h[:, :3] * 0 + probabilities, 1)
        noise = torch.randn_like(h) + torch.rand(h.shape)
        return (dropped, choice, noise, torch.bernoulli(h * 0 + 0.2)), (dropped + noise) * 0.1

    results = []
    for _ in range(2):
        torch.manual_seed(0)
        with assert_compiled():
            results.append(seqext.unroll(step, None, torch.zeros(50, 8), length=200))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    dropped, choice, noise, bits = results[0][0]
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert not torch.equal(dropped[0], dropped[1]) and not torch.equal(noise[0], noise[1])
    moments = [
        dropped.mean(),
        noise.mean(),
        noise.var(),
        bits.mean(),
        *choice.flatten().bincount() / 1e4,
    ]
    assert moments == pytest.approx([1, 0.5, 1 + 1 / 12, 0.2, 0.1, 0.6, 0.3], abs=0.02)


@pytest.mark.parametrize("mode", ["default", "pure", "no_gate"])
def test_ncps_cfc_cell(mode):
    cell = pytest.importorskip("ncps.torch").CfCCell(3, 7, mode, backbone_units=9).double()
    inputs = randn(4, 5, 3), torch.rand(4, 5, 1, dtype=torch.float64)
    check_unroll(lambda x, h: cell(x[0], h, x[1]), inputs, randn(5, 7), cell.parameters())


@pytest.mark.slow
def test_torchrecurrent_cells():
    library = pytest.importorskip("torchrecurrent")
    classes = [
        x for name, x in vars(library).items() if name.endswith("Cell") and inspect.isclass(x)
    ]
    assert len(classes) > 20
    returning_output_and_state = "IntersectionRNNCell", "MCLSTMCell", "TLSTMCell"
    for cell_class in classes:
        cell, x = cell_class(6, 6).double(), randn(4, 5, 6, scale=0.5)

        def step(x, state, cell=cell):
            state = cell(x, state)
            return state[0] if isinstance(state, tuple) else state, state

        with torch.no_grad():
            state = cell(x[0])
        if cell_class.__name__ in returning_output_and_state:
            step, state = cell, state[1]
        # torch's hardsigmoid has a float32 sixth in its float64 derivative.
        has_hardsigmoid = "hardsigmoid" in inspect.getsource(inspect.getmodule(cell_class)).lower()
        check_unroll(step, x, state, cell.parameters(), 1e-7 if has_hardsigmoid else 1e-9)


@pytest.mark.parametrize("name", ["Leaky", "Synaptic", "Lapicque", "Alpha", "RLeaky"])
def test_snntorch_neurons(name):
    options = {
        "Synaptic": {"alpha": 0.7},
        "Alpha": {"alpha": 0.95},
        "RLeaky": {"linear_features": 6},
    }
    neuron_class = getattr(pytest.importorskip("snntorch"), name)
    neuron = neuron_class(beta=0.8, learn_beta=True, learn_threshold=True, **options.get(name, {}))

    def step(x, state):
        spikes, *state = neuron(x, *state)
        return spikes, (spikes, *state) if name == "RLeaky" else tuple(state)

    state = (torch.zeros(5, 6),) * {"Synaptic": 2, "Alpha": 3, "RLeaky": 2}.get(name, 1)
    x = (3 * torch.rand(8, 5, 6)).requires_grad_()
    check_unroll(step, x, state, neuron.parameters(), tolerance=1e-4)
