"""Builds a case, runs it forward and backward, and compares it with an oracle."""

import contextlib
import copy
import importlib
import os
import subprocess
import sys
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import seqext
from seqext._backends import reference
from seqext._dispatch import selection
from seqext._runtime.native import native

CELL_TYPES = ["LSTM", "GRU", "RNN", "RNN_RELU"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def import_onnxruntime():
    """Skips the test only on a Python for which ONNX Runtime has no build."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for 3.15")
    return importlib.import_module("onnxruntime")


def run_python(code, prologue=""):
    """Runs `code` in a new process that has imported torch and seqext, and returns its output."""
    imports = "import os, torch, seqext\nfrom seqext._runtime.native import native\n"
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", prologue + imports + code]
    return subprocess.check_output(command, timeout=120, env=environment, text=True)


def make_module(library, cell_type, *args, cell=False, **kwargs):
    if cell_type == "RNN_RELU":
        cell_type, kwargs = "RNN", {**kwargs, "nonlinearity": "relu"}
    return getattr(library, cell_type + "Cell" * cell)(*args, **kwargs)


class OpLog(TorchDispatchMode):
    """Lists the seqext ops that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("seqext"):
            self.names.append(op.__name__.split(".")[0])
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_direct_entry():
    """Sends every call to `forward_op` and `backward_op`, which a test may then patch."""
    was_enabled = native.set_direct_entry_enabled(False)
    try:
        yield
    finally:
        native.set_direct_entry_enabled(was_enabled)


@contextlib.contextmanager
def count_cpu_calls(op=native.Op.forward, is_direct=False):
    """Yields a function that returns how many calls the CPU kernels have run since."""
    before = native.get_call_count(op, is_direct=is_direct)
    yield lambda: native.get_call_count(op, is_direct=is_direct) - before


@contextlib.contextmanager
def on_backend(backend):
    with mock.patch.object(selection, "select_backend", lambda inputs: backend), OpLog() as log:
        yield
    assert not log.names


def on_reference():
    return on_backend(reference)


@contextlib.contextmanager
def assert_uses_fused_op():
    with OpLog() as log:
        yield log
    assert "forward" in log.names


def flatten(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for part in value for tensor in flatten(part)]


def as_hx(states):
    """A list of h, or of h and c, as the modules take it."""
    return tuple(states) if len(states) > 1 else states[0]


def make_noncontiguous(tensor):
    """The same values with no unit stride."""
    return torch.stack([tensor, tensor + 1], -1)[..., 0]


@dataclass
class Case:
    cell_type: str = "LSTM"
    input: int = 5
    hidden: int = 7
    rows: int = 3
    steps: int = 4
    cell: bool = False
    state: bool = True
    packed: bool = False
    unbatched: bool = False
    strided: bool = False
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    arguments: dict = field(default_factory=dict)  # of the constructor
    call: dict = field(default_factory=dict)
    states: int = 0  # of a cell that torch lacks

    def module(self, library=seqext):
        torch.manual_seed(1)
        module = make_module(
            library, self.cell_type, self.input, self.hidden, cell=self.cell, **self.arguments
        )
        for name, parameter in module.named_parameters():
            if name.startswith("ln_"):
                parameter.data += torch.randn_like(parameter) / 4
        return module.to(self.device, self.dtype)

    def tensors(self):
        """The input, then the initial states."""
        generator = torch.Generator().manual_seed(2)
        get = self.arguments.get
        rows = () if self.unbatched else (self.rows,)
        layers = () if self.cell else (get("num_layers", 1) * (1 + get("bidirectional", False)),)
        tokens = (*rows, self.steps) if get("batch_first") else (self.steps, *rows)
        shapes = [(*(rows if self.cell else tokens), self.input)]
        if self.state:
            shapes.append((*layers, *rows, get("proj_size") or self.hidden))
            later = (self.states or 1 + (self.cell_type == "LSTM")) - 1
            shapes += [(*layers, *rows, self.hidden)] * later
        return [torch.randn(s, generator=generator).to(self.device, self.dtype) for s in shapes]

    def apply(self, module, x, *states):
        if self.strided:
            x, states = make_noncontiguous(x), [make_noncontiguous(state) for state in states]
        if self.packed:
            generator = torch.Generator().manual_seed(3)
            lengths = torch.randint(1, self.steps + 1, (self.rows,), generator=generator)
            x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
        hx = as_hx(states) if states else None
        torch.manual_seed(4)
        return flatten(module(x, hx, **self.call))

    def run(self, module, apply=None):
        """Every result and every gradient, by name, in the module's dtype."""
        like = next(module.parameters())
        leaves = [tensor.to(like).requires_grad_() for tensor in self.tensors()]
        results = (apply or self.apply)(module, *leaves)
        generator = torch.Generator().manual_seed(5)
        grads = [torch.randn(y.shape, generator=generator).to(self.dtype).to(y) for y in results]
        grads = [make_noncontiguous(grad) for grad in grads] if self.strided else grads
        inputs = dict(zip(["input", "h0", "c0", "state 2"], leaves, strict=False))
        inputs.update(module.named_parameters())
        actual = torch.autograd.grad(results, list(inputs.values()), grads)
        named = {f"result {i}": result.detach() for i, result in enumerate(results)}
        return named | {f"d_{name}": grad for name, grad in zip(inputs, actual, strict=True)}

    def run_fused(self, module):
        """As `run`, checking that the kernels ran, and that inference gives the same results."""
        with OpLog() as log:
            values = self.run(module)
        assert log.names == ["forward", "backward"]
        with torch.no_grad():
            inferred = self.apply(module, *self.tensors())
        return values, {f"result {i}": result for i, result in enumerate(inferred)}

    def check_against_torch(self):
        torch_module = self.module(nn)
        exact = self.run(copy.deepcopy(torch_module).to("cpu", torch.float64))
        # oneDNN lacks the half types on many CPUs.
        with torch.backends.mkldnn.flags(enabled=self.dtype.itemsize > 2, allow_tf32=None):
            baseline = self.run(torch_module)
        for values in self.run_fused(self.module()):
            assert_as_accurate(values, baseline, exact)

    def check_against_reference(self, training=True):
        module = self.module().train(training)
        with on_reference():
            baseline = self.run(module)
            # Random masks are the same in every dtype only on one device.
            exact = self.run(copy.deepcopy(module).double())
        for values in self.run_fused(module):
            assert_as_accurate(values, baseline, exact)


def each_module(**fields):
    """Runs a test on the `case` of every layer and cell, in float64 unless told otherwise."""
    fields = {"dtype": torch.float64, **fields}
    cases = [
        Case(cell_type, cell=cell, **fields)
        for cell in (False, True)
        for cell_type in CELL_TYPES[:3]
    ]
    return pytest.mark.parametrize(
        "case", cases, ids=lambda case: case.cell_type + "Cell" * case.cell
    )


def assert_as_accurate(values, baseline, exact):
    """The error is at most 4 times the baseline's, plus the rounding of the largest value."""
    for name, value in values.items():
        exact_value = exact[name].cpu()
        assert (value.shape, value.dtype) == (exact_value.shape, baseline[name].dtype), name
        if not exact_value.numel():
            continue
        actual, expected = (
            (x.cpu().double() - exact_value).abs().max() for x in (value, baseline[name])
        )
        # In float64 the baseline is the oracle itself, and shows no error to take a multiple of.
        ulps = {8: 1024, 4: 8, 2: 2}[value.dtype.itemsize]
        rounding = ulps * torch.finfo(value.dtype).eps * exact_value.abs().max().clamp(min=0.1)
        assert actual <= 4 * expected + rounding, (
            f"{name}: error {actual:.2e}, the baseline's {expected:.2e}"
        )


def to_tf32(x):
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa.abs() * 2**11 + 0.5).floor().copysign(x) / 2**11, exponent)


class Tf32Product(torch.autograd.Function):
    """x Wᵀ and its gradients, with operands rounded as tensor cores take them, and exact sums."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x := to_tf32(x), weight := to_tf32(weight))
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, to_tf32(grad)
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)
