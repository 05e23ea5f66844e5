"""`enable` and `disable`: kernels for aten's recurrent ops, which torch.nn's modules call."""

import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import DispatchKey, DispatchKeySet
from torch.library import Library, get_kernel

from .._runtime.torch_private import inline_or_eager
from . import aten_override, forward_override, fused_call, profiling
from .adapters import registry
from .aten_override import AtenOp, TryRun


class _Attempt(NamedTuple):
    try_run: TryRun
    # What a report shows for a call that `try_run` ran, and before the reason for one that it
    # declined. None omits a declined call, which reaches another attempt.
    path: str
    fallback_path: str | None = None


class _Registration(NamedTuple):
    key: str
    runtime_key: str  # at which torch's kernel for `key` is found
    attempts: tuple[_Attempt, ...]  # in order, before torch's kernel


_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
_REGISTRATIONS = (
    # Before any transform is applied, which is where a custom autograd function must be entered.
    _Registration(
        _TRANSFORM_KEY,
        _TRANSFORM_KEY,
        (
            _Attempt(fused_call.try_transformed, "fused"),
            _Attempt(fused_call.try_reference, "elementary ops, under vmap"),
        ),
    ),
    # The key of torch's own kernel, which is the same for every device. With a kernel on a device's
    # key, compilers would stop decomposing these ops, and exported graphs would change.
    _Registration(
        "CompositeImplicitAutograd", "CPU", (_Attempt(fused_call.try_eager, "fused", "torch"),)
    ),
)
# In a torch without the first key, transforms stay torch's.
_REGISTERED_PAIRS = [
    (op, registration)
    for op, registration in itertools.product(aten_override.OPS, _REGISTRATIONS)
    if hasattr(DispatchKey, registration.key)
]

_lock = threading.Lock()
_library: Library | None = None
# torch frees a kernel at once, though another thread may have entered it and be waiting for Python.
_retired: deque[list[object]] = deque(maxlen=64)


class _Request:
    """A call of `enable` or `disable`. The latest one that is still in force decides the state, so
    the `with` blocks of several threads may end in any order."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled, self.is_block = is_enabled, False
        self.thread = threading.get_ident()
        with _lock:
            # Of this thread's calls without a block, only the latest can come into force again.
            if [(r.thread, r.is_block) for r in _requests[-2:]] == [(self.thread, False)] * 2:
                del _requests[-2]
            _requests.append(self)
            _update_kernels()

    def __enter__(self) -> None:
        self.is_block = True

    def __exit__(self, *exception: object) -> None:
        """Withdraws this call, and those that its block made without a block of their own."""
        with _lock:
            index = _requests.index(self) if self in _requests else len(_requests)
            later = _requests[index + 1 :]
            _requests[index:] = [r for r in later if r.is_block or r.thread != self.thread]
            _update_kernels()


_requests: list[_Request] = []


def enable() -> _Request:
    """Runs torch.nn's own recurrent layers and cells on the fused kernels, in every thread.

    It also adapts the recurrent layers of Keras, TorchRL and sb3-contrib, once they are imported.
    No module changes. Calls that the kernels don't support go to torch's. It lasts until `disable`,
    or as `with seqext.enable():` until the end of the block.
    """
    return _Request(True)


def disable() -> _Request:
    """Gives torch.nn's modules back to torch's kernels. It works in a `with` statement too."""
    return _Request(False)


def _update_kernels() -> None:
    """Registers or removes the kernels, as the latest request says. The caller holds the lock."""
    global _library
    is_enabled = bool(_requests) and _requests[-1].is_enabled
    if is_enabled and _library is None:
        _library = _register()
        forward_override.install()
        registry.install()
    elif not is_enabled and _library is not None:
        registry.remove()
        forward_override.remove()
        _retired.append([get_kernel(op.overload, r.runtime_key) for op, r in _REGISTERED_PAIRS])
        _library = None  # which takes its kernels with it


def _register() -> Library:
    library = Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, registration in _REGISTERED_PAIRS:
            kernel = get_kernel(op.overload, registration.runtime_key).call_boxed
            for attempt in reversed(registration.attempts):
                kernel = _make_kernel(op, attempt, kernel)
            library.impl(op.overload, kernel, registration.key, with_keyset=True)
    return library


def _make_kernel(
    op: AtenOp, attempt: _Attempt, next_kernel: Callable[..., object]
) -> Callable[..., object]:
    try_call, try_run = op.try_call, attempt.try_run

    @inline_or_eager
    def kernel(keys: DispatchKeySet, *args: Any) -> object:
        if profiling.profiler:
            return profiling.profile_call(
                args[0],
                partial(op.describe_call, *args),
                partial(try_call, try_run, keys, *args),
                partial(next_kernel, keys, *args),
                attempt.fallback_path,
                attempt.path,
            )
        results = try_call(try_run, keys, *args)
        return next_kernel(keys, *args) if type(results) is str else results

    return kernel
