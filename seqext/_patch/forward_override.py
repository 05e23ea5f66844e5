"""Under `enable`, gives torch.nn's modules the fast path, and `torch.compile` seqext's op.

Their forward and the dispatcher spend 5 to 11 µs on the way to a Python kernel, which is longer
than a small layer's whole step. Every call that the fast path declines still goes that way.

The op must enter a compiled graph here, in Dynamo: the compiler's caches are keyed by Dynamo's
graph, so a replacement in a later stage would be reused by programs without seqext.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, bfloat16, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from .._dispatch.fast_path import FastPath
from .._dispatch.layouts import ForwardResult, Input, State, run_layers
from .._modules.cells import CELL_FAST_PATHS
from .._modules.layers import get_layer_config, try_layer_fast_path
from .._modules.subclass import STEP_PREFIXES
from .._runtime.torch_private import constant_when_compiled, get_layer_weights, inline_or_eager
from . import profiling

type Forward = Callable[..., ForwardResult]

_FORWARD_STEPS = tuple(name for name in dir(nn.LSTM) if name.startswith(STEP_PREFIXES))
_overrides: dict[Any, Any] = {}  # the forward that each class was given


def install() -> None:
    fast_paths: dict[Any, FastPath] = dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), try_layer_fast_path)
    for cls, fast_path in (fast_paths | CELL_FAST_PATHS).items():
        if cls.forward.__module__ == cls.__module__ and not hasattr(cls.forward, "__wrapped__"):
            cls.forward = _overrides[cls] = _wrap_forward(cls, fast_path)


def remove() -> None:
    while _overrides:
        cls, override = _overrides.popitem()
        if vars(cls)["forward"] is override:  # or someone else has wrapped it, and it now declines
            cls.forward = override.__wrapped__


@constant_when_compiled
def _is_exporting() -> bool:
    return is_exporting()  # which the Dynamo of torch 2.11, asked directly, takes to be true


def _try_compiled(cls: type, module: Any, input: Tensor, hx: State) -> ForwardResult:
    """Declines a subclass that overrides one of the steps of torch's forward."""
    if _is_exporting() or cls not in _overrides or not isinstance(module, nn.RNNBase):
        return None
    for name in _FORWARD_STEPS:
        if getattr(type(module), name, None) is not getattr(cls, name, None):
            return None
    config = get_layer_config(module)
    return run_layers(
        config,
        get_layer_weights(module, config.weight_names),
        input,
        hx,
        batch_first=module.batch_first,
        training=module.training,
        dropout=module.dropout,
        options={},
        lengths=None,
        reset=None,
        return_all_states=False,
    )


def _wrap_forward(cls: Any, fast_path: FastPath) -> Forward:
    original = cls.forward

    @inline_or_eager
    def try_module(module: nn.Module, input: Input, hx: State) -> ForwardResult:
        """Declines a subclass, which may have changed the steps that this leaves out, and bfloat16,
        in which torch's kernel may be the faster."""
        if is_dynamo_compiling():
            return _try_compiled(cls, module, input, hx) if type(input) is Tensor else None
        if type(module) not in _overrides or type(input) is not Tensor or profiling.profiler:
            return None
        return None if input.dtype is bfloat16 else fast_path(module, input, hx)

    def forward(self: nn.Module, input: Input, hx: State = None) -> ForwardResult:
        result = try_module(self, input, hx)
        return original(self, input, hx) if result is None else result

    # TorchScript compiles the wrapped function's source, but with this one's globals.
    wrapper = FunctionType(
        forward.__code__, original.__globals__, None, (None,), forward.__closure__
    )
    return functools.update_wrapper(wrapper, original)
