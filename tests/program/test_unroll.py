"""`seqext.unroll` as a call: its options, dtypes, other features of torch, and its fallback."""

import collections
import copy
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from unroll_support import assert_compiled, check_unroll, get_results_and_grads, randn, run_loop

import seqext
from seqext._codegen import cache
from seqext._program import unroll as unroll_module


class OriginalGRU(nn.Module):
    def __init__(self, size=19):
        super().__init__()
        self.gates, self.candidate = nn.Linear(3 + size, 2 * size), nn.Linear(3 + size, size)
        self.gain = 0.9

    def forward(self, x, h):
        r, z = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        h = z * h + (1 - z) * self.candidate(torch.cat([x, r * h], 1)).tanh() * self.gain
        return h, h


@pytest.fixture
def cell():
    return OriginalGRU().double()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("steps", "rows"), [(2, 2), (3, 1), (70, 7), (9, 131)])
def test_sizes_and_directions(cell, steps, rows, reverse):
    check_unroll(cell, randn(steps, rows, 3), randn(rows, 19), cell.parameters(), reverse=reverse)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_threads_and_strided_arguments(cell, thread_count):
    inputs, state = randn(3, 50, 40).permute(2, 1, 0), randn(1, 1).expand(50, 19)
    with mock.patch.object(torch, "get_num_threads", lambda: thread_count):
        check_unroll(cell, inputs, state, cell.parameters())


def test_float32_on_each_instruction_set(isa):
    cell = OriginalGRU()
    check_unroll(cell, torch.randn(9, 5, 3), torch.randn(5, 19), cell.parameters(), 1e-5)


def test_inference(cell):
    x, h = randn(300, 3, 3), randn(3, 19)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), assert_compiled():
            torch.testing.assert_close(seqext.unroll(cell, x, h), run_loop(cell, x, h))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_storage_is_no_less_accurate_than_the_loop(dtype):
    cell, x, h = (
        OriginalGRU().to(dtype),
        torch.randn(9, 5, 3).to(dtype),
        torch.randn(5, 19).to(dtype),
    )
    exact = copy.deepcopy(cell).double()
    expected = get_results_and_grads(run_loop(exact, x.double(), h.double()), [*exact.parameters()])
    with assert_compiled():
        actual = get_results_and_grads(seqext.unroll(cell, x, h), [*cell.parameters()])
    for a, b in zip(itertools.chain(*actual), itertools.chain(*expected), strict=True):
        assert a.dtype == dtype and (a - b).norm() <= torch.finfo(dtype).eps * b.norm()


def test_autocast():
    cell, x, h = OriginalGRU(), torch.randn(9, 5, 3), torch.randn(5, 19)
    with torch.autocast("cpu", torch.bfloat16), assert_compiled():
        torch.testing.assert_close(
            seqext.unroll(cell, x, h), run_loop(cell, x, h), rtol=0, atol=0.03
        )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_lengths_and_reset(cell, reverse, is_compiled):
    x, h, lengths = randn(6, 4, 3), randn(4, 19), [6, 1, 4, 0]
    reset = torch.rand(6, 4) < 0.3
    outputs, states = [], []
    for row, length in enumerate(lengths):
        state, history = h[row : row + 1], [torch.zeros(1, 19, dtype=h.dtype)] * 6
        for t in reversed(range(length)) if reverse else range(length):
            history[t], state = cell(x[t, row : row + 1], state * ~reset[t, row])
        outputs.append(torch.stack(history))
        states.append(state)
    tensors = x, h, [*cell.parameters()]
    expected = get_results_and_grads((torch.cat(outputs, 1), torch.cat(states)), tensors)
    padded = x.masked_fill(
        torch.arange(6)[:, None, None] >= torch.tensor(lengths)[:, None], math.nan
    )
    with assert_compiled() if is_compiled else pytest.warns(UserWarning, match="`flip` across"):
        step = cell if is_compiled else lambda x, h: cell(x, h.flip(0).flip(0))
        results = seqext.unroll(step, padded, h, reverse=reverse, lengths=lengths, reset=reset)
    torch.testing.assert_close(get_results_and_grads(results, tensors), expected)


def test_generation_with_nested_state():
    State = collections.namedtuple("State", "token memory")
    embedding, cell, head = nn.Embedding(11, 4).double(), nn.GRUCell(4, 6).double(), randn(6, 11)

    def step(_, state):
        h = cell(embedding(state.token), state.memory["h"])
        token = (h @ head).argmax(-1)
        return [token, h @ head, token > 4], State(token, {"h": h})

    state = State(torch.tensor([0, 5, 10]), {"h": randn(3, 6)})
    check_unroll(step, None, state, [head, embedding.weight, *cell.parameters()], length=7)
    assert type(seqext.unroll(step, None, state, 3)[1]) is State


def test_object_that_wraps_a_tensor():
    bias = randn(3)

    class Variable:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function(*[bias if isinstance(x, Variable) else x for x in args])

    def step(x, h):
        return h, torch.add(x * h, Variable()).tanh()

    check_unroll(step, randn(4, 2, 3), randn(2, 3), [bias])


def test_index_out_of_range_is_an_error():
    table = torch.randn(4, 2)

    def step(x, h):
        return None, F.embedding(torch.where(h.sum(1) < math.inf, x, 0), table)

    with assert_compiled(), pytest.raises(IndexError, match="out of range"):
        seqext.unroll(step, torch.tensor([[0], [1], [4]]), torch.zeros(1, 2))


def test_new_constant_and_new_weights_compile_nothing(cell):
    x, h = randn(4, 3, 3), randn(3, 19)
    check_unroll(cell, x, h, cell.parameters())
    other = OriginalGRU().double()
    with mock.patch.object(cache, "load", side_effect=AssertionError):
        for cell.gain in (0.3, 1.0):
            cell.gates.weight.data.mul_(0.5)
            check_unroll(cell, x, h, cell.parameters())
        check_unroll(other, x, h, other.parameters())


def test_double_backward_uses_the_constants_of_forward(cell):
    x, h, results = randn(4, 3, 3), randn(3, 19), []
    with assert_compiled():
        for run, later_gain in ((run_loop, 0.9), (seqext.unroll, 5.0)):
            output, cell.gain = run(cell, x, h, reverse=True)[0], later_gain
            (grad,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
            results.append(torch.autograd.grad(grad.square().sum(), [h, *cell.parameters()]))
    torch.testing.assert_close(*results)


def test_transforms_and_batched_gradients(cell):
    x, h = randn(3, 2, 3), randn(2, 19)
    expected = torch.autograd.functional.jacobian(lambda x: run_loop(cell, x, h)[0], x)

    def run(x):
        return seqext.unroll(cell, x, h)[0]

    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(run)(x), expected)
    with assert_compiled():
        torch.testing.assert_close(
            torch.autograd.functional.jacobian(run, x, vectorize=True), expected
        )


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant", "compile"])
def test_inside_checkpoint_or_compiled_model(cell, wrapper):
    x, h = randn(4, 3, 3), randn(3, 19)
    cell.gain = torch.rand(()).item()  # which is new, so that forward records twice

    def model(x, run=seqext.unroll):
        return run(cell, x.sin(), h)[0].cos()

    expected = torch.autograd.grad(model(x, run_loop).sum(), [x, cell.gates.weight])
    with assert_compiled():
        if wrapper == "compile":
            torch.compile(model, backend="aot_eager")(x).sum().backward()
        else:
            checkpoint(model, x, use_reentrant=wrapper == "reentrant").sum().backward()
    torch.testing.assert_close((x.grad, cell.gates.weight.grad), expected)


def test_export_records_the_loop(cell):
    class Model(nn.Module):
        def forward(self, x, h):
            return seqext.unroll(self.cell, x, h)

    model, arguments = Model(), (randn(3, 2, 3).detach(), randn(2, 19).detach())
    model.cell = cell
    exported = torch.export.export(model, arguments).module()
    torch.testing.assert_close(exported(*arguments), run_loop(cell, *arguments))


UNSUPPORTED = {
    "`cumsum`, which seqext doesn't compile": lambda x, h: h.cumsum(1) + x,
    "`mean` across the rows": lambda x, h: h - h.mean(0) + x,
    "`linear` with weights that change": lambda x, h: F.linear(h, x.repeat(2, 1)[:4]),
    "branches on a tensor's values": lambda x, h: h + x if h.sum() > 0 else -x,
    r"reads them \(`numpy`\)": lambda x, h: x + torch.from_numpy(h.numpy()),
    "`double` with a result in torch.float64": lambda x, h: (h.double() + x).float(),
    "`long` to cast to torch.int64": lambda x, h: (h * 9).long() * x,
    "`full_like` to cast": lambda x, h: h + torch.full_like(h, 1.5, dtype=torch.int64),
    "draws random numbers with `poisson`": lambda x, h: h + x + torch.poisson(x.abs()) * 0,
}


@pytest.mark.parametrize(("message", "function"), UNSUPPORTED.items(), ids=list(UNSUPPORTED))
def test_fallback_names_the_operation_and_its_line(message, function):
    def step(x, h):
        return h, function(x, h)

    x, h, line = torch.randn(5, 3, 4), torch.randn(3, 4), function.__code__.co_firstlineno
    with pytest.warns(UserWarning, match=rf'(?s){message}.*unroll.py", line {line}$') as caught:
        results = [seqext.unroll(step, x, h) for _ in range(2)]
    assert len(caught) == 1 and not results[0][0].requires_grad
    torch.testing.assert_close(results, [run_loop(step, x, h)] * 2)


class Impure(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.count, self.total = effect, 0, torch.zeros(3, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, h):
        self.count += 1
        if self.effect == "writes to a tensor":
            self.total += x
        elif self.effect == "reads other tensors":
            self.total = self.total + x
        elif self.effect == "uses other constants":
            x = x / float(self.count)
        elif self.effect == "runs other operations":
            x = x.sin() if self.count % 2 else x.cos()
        else:
            x = self.norm(x)
        return h, (h + x + self.total).tanh()


@pytest.mark.parametrize(
    "effect",
    [
        "writes to a tensor",
        "reads other tensors",
        "uses other constants",
        "runs other operations",
        "add_",
    ],
)
def test_impure_step_runs_once_for_each_input(effect):
    x, h, steps = torch.randn(5, 3, 4), torch.randn(3, 4), [Impure(effect), Impure(effect)]
    with pytest.warns(UserWarning, match=effect):
        actual = seqext.unroll(steps[0], x, h)
    torch.testing.assert_close(actual, run_loop(steps[1], x, h))
    torch.testing.assert_close(steps[0].state_dict(), steps[1].state_dict())
    assert steps[0].count == 5


def test_large_integers_subnormals_and_other_devices_run_the_loop():
    tokens, h = torch.tensor([[1], [2**24 + 1], [3]]), torch.zeros(1, 2)
    with pytest.warns(UserWarning, match=r"beyond 2\*\*24"):
        assert torch.equal(seqext.unroll(lambda x, h: (x, h + 1), tokens, h)[0], tokens)
    with pytest.warns(UserWarning, match="subnormal"):
        assert seqext.unroll(lambda x, h: (None, h + 1e-38), None, h, 3)[1].all()
    with pytest.warns(UserWarning, match="on meta"):
        assert seqext.unroll(lambda x, h: (h, h), None, h.to("meta"), 3)[0].shape == (3, 1, 2)


def test_without_a_compiler(cell, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQEXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(unroll_module, "_steps", {})
    x, h = randn(4, 3, 3), randn(3, 19)
    with pytest.warns(UserWarning, match="Python loop.*Set CXX"):
        for _ in range(2):
            torch.testing.assert_close(seqext.unroll(cell, x, h), run_loop(cell, x, h))


def test_source_holds_none_of_the_users_names(monkeypatch):
    monkeypatch.setattr(unroll_module, "_steps", {})

    def secret(x, state):
        return None, {'"; #error secret': state['"; #error secret'].tanh()}

    with mock.patch.object(cache, "load", wraps=cache.load) as load, assert_compiled():
        seqext.unroll(secret, None, {'"; #error secret': torch.ones(2, 3)}, 3)
    assert "tanh" in load.call_args.args[0] and "secret" not in repr(load.call_args)


def add(x, h):
    return h, h + x


X, H = torch.ones(4, 3, 2), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, X, H), {}, "step should be callable"),
        ((add, None, H), {}, "length is required"),
        ((add, X, H), {"length": 0}, "length should be a positive integer"),
        ((add, X, H), {"length": 5}, r"inputs should have shape \(5, 3, ...\), got \(4, 3, 2\)"),
        ((add, X[:0], H), {}, "inputs should have shape .steps > 0"),
        ((add, {"a": X, "b": X[1:]}, H), {}, r"inputs\['b'\] should have shape \(4, 3, ...\)"),
        ((add, [X, 1.0], H), {}, "inputs should be a tensor.*float"),
        ((add, X, None), {}, "state should hold at least one tensor"),
        ((add, X, (H, H[1:])), {}, r"state\[1\] should have the batch's 3 rows"),
        ((add, X, H[None]), {"lengths": [1, 2, 3]}, "with lengths or reset, state should"),
        ((add, X, H), {"lengths": [1, 2, 5]}, "lengths should be between 0 and 4, got 5"),
        ((add, X, H), {"lengths": [1, 2]}, r"lengths should have shape \(3,\)"),
        ((add, X, H), {"reset": X}, r"reset should have shape \(4, 3\)"),
        ((lambda x, h: h, X, H), {}, r"step should return \(output, state\), got Tensor"),
        ((lambda x, h: (h, (h, h)), X, H), {}, "returned state should be a tensor, got a tuple"),
        ((lambda x, h: (h, h[:, :1]), X, H), {}, r"state of shape \(3, 2\), and returned shape"),
        ((lambda x, h: (1, h), X, H), {}, "step's output should be a tensor"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        seqext.unroll(*arguments, **options)
