"""What the tests of the CUDA kernels share, on a GPU or in the emulator."""

import contextlib
from unittest import mock

import pytest
import torch
from emulator import emulating
from support import Case, needs_cuda, without_direct_entry

from seqext._backends.cuda import policy, self_test
from seqext._runtime import cuda_library

PERSISTENT = ["block", "cluster", "grid"]
SEQUENCE = ["per_step", *PERSISTENT]
BOTH = {"bidirectional": True}
MASKS = {"zoneout": 0.3, "recurrent_dropout": 0.4, "state_grad_clip": 1.0}


def call_options(steps, rows):
    """Unsorted lengths, from 0 to all the steps, and resets."""
    reset = torch.rand(steps, rows, generator=torch.Generator().manual_seed(0)) < 0.3
    lengths = (torch.arange(rows) * 7 + steps) % (steps + 1)
    return {"lengths": lengths, "reset": reset, "return_all_states": True}


@contextlib.contextmanager
def assert_kernel_variant(variant, passes=("forward", "backward")):
    """Checks that this variant ran these passes, and that nothing else ran."""
    before = policy.get_call_counts()
    yield
    ran = {key for key, count in policy.get_call_counts().items() if count > before[key]}
    assert ran == {(variant, name) for name in passes}


@contextlib.contextmanager
def set_tf32_flags(allowed):
    switches = torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def dropout_of_any_dtype(x, p=0.5, training=True, inplace=False):
    """On a GPU the mask can depend on the dtype, and a float64 oracle must get the same one."""
    return x * torch.dropout(torch.ones(x.shape, device=x.device), p, training).to(x.dtype)


@contextlib.contextmanager
def on_gpu(variant="any", tf32=False):
    """The counterpart of `emulator.emulating`. It leaves out the first-use comparison, which would
    add to the calls served, and on a mismatch would swap the kernels for PyTorch's path.
    It also keeps every case from cuDNN."""
    cuda_library.get_library()
    with (
        mock.patch.multiple(
            policy,
            forced_variant=variant,
            _self_test_results={},
            _is_accepted_by_cudnn=lambda *_: False,
        ),
        mock.patch.object(self_test, "compare_with_reference"),
        mock.patch.object(torch.nn.functional, "dropout", dropout_of_any_dtype),
        set_tf32_flags(tf32),
    ):
        yield


class Backend:
    def __init__(self, device):
        self.device = device

    def case(self, *args, **kwargs):
        case = Case(*args, device=self.device, **kwargs)
        if "reset" in case.call:
            case.call["reset"] = case.call["reset"].to(self.device)
        return case

    @contextlib.contextmanager
    def using(self, variant, tf32=False, **expected):
        if self.device == "cuda" and torch.cuda.get_device_capability()[0] < (
            9 if variant == "cluster" else 8 if tf32 else 0
        ):
            pytest.skip("the GPU is too old for this kernel")
        run = on_gpu if self.device == "cuda" else emulating
        with run(variant, tf32), assert_kernel_variant(variant, **expected):
            yield


@contextlib.contextmanager
def mock_cuda_tensors():
    """CPU tensors claim to be CUDA ones."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters"),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: True),
        mock.patch.multiple(policy, _self_test_results={}, _has_warned=False),
        set_tf32_flags(False),
        without_direct_entry(),
    ):
        policy._launches_every_step.cache_clear()
        yield


each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(Backend("cpu"), id="emulated", marks=pytest.mark.emulated),
        pytest.param(
            Backend("cuda"),
            id="cuda",
            marks=needs_cuda,
        ),
    ],
)
