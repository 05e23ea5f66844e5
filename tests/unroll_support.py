"""Compares `seqext.unroll` with a Python loop that shares no code with it."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import seqext
from seqext._codegen import cache
from seqext._program.kernel import Kernel


def run_loop(step, inputs, state, length=None, reverse=False):
    steps = range(length or len(tree_leaves(inputs)[0]))
    outputs = {}
    for t in reversed(steps) if reverse else steps:
        outputs[t], state = step(
            inputs if inputs is None else tree_map(lambda x, t=t: x[t], inputs), state
        )
    return tree_map(lambda *x: torch.stack(x), *[outputs[t] for t in steps]), state


@contextlib.contextmanager
def assert_compiled():
    with (
        warnings.catch_warnings(),
        mock.patch.object(cache, "_warnings", set()),
        mock.patch.object(Kernel, "run", autospec=True, side_effect=Kernel.run) as run,
    ):
        warnings.filterwarnings("error", "seqext")
        yield run
    assert run.called


def get_results_and_grads(results, tensors):
    results, generator = tree_leaves(results), torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results]
    total = sum((y * w).sum() for y, w in zip(results, weights, strict=True) if y.requires_grad)
    tensors = [x for x in tree_leaves(tensors) if x is not None and x.requires_grad]
    return results, torch.autograd.grad(
        total, tensors, retain_graph=True, materialize_grads=True
    ) if tensors else ()


def check_unroll(step, inputs, state, captured=(), tolerance=1e-9, **options):
    """In float64 by default. `captured` has the other tensors that get gradients."""
    tensors = inputs, state, list(captured)
    with assert_compiled():
        actual = get_results_and_grads(seqext.unroll(step, inputs, state, **options), tensors)
    expected = get_results_and_grads(run_loop(step, inputs, state, **options), tensors)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def randn(*shape, scale=1.0):
    return (torch.randn(shape, dtype=torch.float64) * scale).requires_grad_()
