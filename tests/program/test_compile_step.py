"""`seqext.compile_step`: the numbers of the step's Python, from its own copy of the weights."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from step_support import Enhancer, Sampler
from torch import nn
from unroll_support import run_loop

import seqext
from seqext._codegen import cache
from seqext._runtime.native import native

pytestmark = pytest.mark.usefixtures("disable_grad")


@pytest.fixture
def disable_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("rows", [1, 3])
def test_steps_and_sequences_equal_the_module(rows):
    model, frames, state = Enhancer().eval(), torch.randn(90, rows, 37), torch.randn(2, rows, 70)
    compiled = seqext.compile_step(model, frames[0], state)
    expected = run_loop(model, frames, state)
    for parameter in model.parameters():
        parameter.zero_()
    torch.testing.assert_close(run_loop(compiled, frames, state), expected)
    torch.testing.assert_close(compiled.unroll(frames, state), expected)
    strided = frames.transpose(0, 2).contiguous().transpose(0, 2)
    torch.testing.assert_close(compiled.unroll(strided, state), expected)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run_loop(compiled, frames, state), range(3)))
    torch.testing.assert_close(results, [expected] * 3)


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 2e-3), ("int8", 5e-2)])
def test_integer_precisions(precision, tolerance):
    model, frames, state = (
        Enhancer(530, 200).eval(),
        torch.randn(30, 1, 530),
        torch.zeros(2, 1, 200),
    )
    frames[7, 0, 3] = 1e4  # an outlier, which is multiplied in float32
    compiled, expected = (
        seqext.compile_step(model, frames[0], state, precision),
        run_loop(model, frames, state),
    )
    panels = {parts[0].dtype for parts in compiled._snapshot.constants.values()}
    assert getattr(torch, precision) in panels
    for actual in (compiled.unroll(frames, state), run_loop(compiled, frames, state)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("size", [16, 48])
def test_lstm_of_one_row_whose_product_is_fused(size):
    cell, head = nn.LSTMCell(1, size), nn.Linear(size, 1)

    def step(sample, state):
        state = cell(sample, state)
        return head(state[0]), state

    samples, state = torch.randn(500, 1, 1), (torch.randn(1, size), torch.randn(1, size))
    with mock.patch.object(cache, "load", wraps=cache.load) as load:
        compiled = seqext.compile_step(step, samples[0], state)
    assert "add_panel_products" in load.call_args.args[0]
    torch.testing.assert_close(compiled.unroll(samples, state), run_loop(step, samples, state))


def test_sampler_generates_in_one_call():
    model, state = Sampler().eval(), {"token": torch.tensor([3]), "h": torch.randn(1, 24)}
    compiled = seqext.compile_step(model, None, state)
    expected = run_loop(model, None, state, length=40)
    assert len(expected[0][0].unique()) > 1
    torch.testing.assert_close(compiled.unroll(None, state, length=40), expected)
    torch.testing.assert_close(run_loop(compiled, None, state, length=40), expected)
    with pytest.raises(IndexError, match="out of range"):
        compiled(None, state | {"token": torch.tensor([50])})


def test_random_draws_follow_the_seed():
    def step(probabilities, h):
        return torch.multinomial(probabilities + h, 1), h

    probabilities, h = torch.tensor([[0.2, 0.8]]), torch.zeros(1, 2)
    compiled, draws = seqext.compile_step(step, probabilities, h), []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(compiled.unroll(probabilities.expand(5000, 1, 2), h)[0])
    assert torch.equal(*draws) and draws[0].float().mean() == pytest.approx(0.8, abs=0.03)
    with pytest.raises(ValueError, match="can't draw from torch's generator"):
        compiled.export_library("unused", "unused")


def test_pickle_opens_on_another_instruction_set():
    model, state = Sampler().eval(), {"token": torch.tensor([3]), "h": torch.randn(1, 24)}
    stored = pickle.dumps(seqext.compile_step(model, None, state))
    assert b"_program" not in stored and b"_codegen" not in stored and b"Sampler" not in stored
    native.set_instruction_set(native.list_instruction_sets()[0])
    try:
        actual = pickle.loads(stored).unroll(None, state, 9)
    finally:
        native.set_instruction_set(native.list_instruction_sets()[-1])
    torch.testing.assert_close(actual, run_loop(model, None, state, length=9))


def test_stored_format_version_1():
    stored = (Path(__file__).parents[1] / "data" / "compiled_step_v1.pt").read_bytes()
    compiled, inputs, state, expected = torch.load(io.BytesIO(stored), weights_only=False)
    torch.testing.assert_close(compiled.unroll(inputs, state), expected, rtol=0, atol=2e-3)


def test_unsupported_operation_names_its_line_and_onnx():
    convolution = nn.Conv1d(1, 1, 3, padding=1)

    def step(x, h):
        return h, h + F.conv1d(x[:, None], convolution.weight, padding=1)[:, 0]

    line = step.__code__.co_firstlineno + 1
    with pytest.raises(
        TypeError, match=rf'(?s)`conv1d`.*torch.onnx.export.*step.py", line {line}$'
    ):
        seqext.compile_step(step, torch.ones(1, 4), torch.ones(1, 4))


def add(x, h):
    return h, h + x


X = torch.ones(1, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: seqext.compile_step(add, X, X, "int4"), "precision should be one of"),
        (lambda f: seqext.compile_step(add, X.double(), X), "input should be .* float32"),
        (lambda f: seqext.compile_step(add, X.sum(), X), "input should have the batch"),
        (lambda f: f(torch.ones(2, 2), X), r"input should be torch.float32 of shape \(1, 2\)"),
        (lambda f: f(X, X.double()), "state should be torch.float32 .* got torch.float64"),
        (lambda f: f(X.to("meta"), X), "on the CPU, got .* on meta"),
        (lambda f: f((X, X), X), "input should be a tensor, got a tuple"),
        (lambda f: f(X, None), "state should be a tensor, got None"),
        (lambda f: f.unroll(X, X), r"of shape \(1, 1, 2\)"),
        (lambda f: f.unroll(X[None], X, length=3), r"of shape \(3, 1, 2\)"),
        (lambda f: f.unroll(X[None][:0], X), "at least 1 step"),
        (lambda f: f.export_library("unused", "a-b"), "name should be a C identifier"),
        (lambda f: f.export_library("unused", "a\n"), "name should be a C identifier"),
    ],
)
def test_bad_arguments(call, message):
    compiled = seqext.compile_step(add, X, X)
    with pytest.raises((TypeError, ValueError), match=message):
        call(compiled)
