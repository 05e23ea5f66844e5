"""What an adapter declares. None imports its library; `registry` waits for the program to."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._core.inputs import RNNInputs
from ..._core.validation import has_values
from ..._modules.discovery import FUSED_CLASSES, is_torchrl_python_layer
from ..._modules.layers import get_layer_config
from ..._runtime.torch_private import (
    get_forward_hooks,
    get_layer_weights,
    get_parameters,
    inline_or_eager,
    is_tracing,
)
from .. import profiling
from ..profiling import CallDescription


class Override(NamedTuple):
    path: str  # of a method, from the package, as in "layers.LSTM.inner_loop"
    parameter_names: tuple[str, ...]  # a release with others is not adapted
    call: Callable[..., object]  # takes the original method, then its arguments


class Adapter(NamedTuple):
    library: str  # as reports name it
    package: str
    min_version: tuple[int, int]  # the oldest release whose results the adapter was compared with
    overrides: tuple[Override, ...]
    get_unsupported_reason: Callable[[Any], str | None] = lambda package: None


def make_fused_call(
    library: str,
    get_input: Callable[..., Tensor | None],
    try_call: Callable[..., object],
    describe_call: Callable[..., CallDescription],
) -> Callable[..., object]:
    """Returns an `Override.call` from three functions that take the method's arguments.

    `get_input` returns None for a call that is neither adapted nor reported. `try_call` returns the
    result, or a string that says why the original method must run. Shape inference and tracers
    always get the original.
    """

    @inline_or_eager
    def call(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        input = get_input(*args, **kwargs)
        if input is None or not has_values(input) or is_tracing() or get_proxy_mode():
            return original(*args, **kwargs)
        if profiling.profiler:
            describe = partial(describe_call, *args, **kwargs)
            try_bound, run_original = (partial(f, *args, **kwargs) for f in (try_call, original))
            return profiling.profile_call(input, describe, try_bound, run_original, library)
        result = try_call(*args, **kwargs)
        return original(*args, **kwargs) if type(result) is str else result

    return call


def get_missing_attribute_reason(value: object, names: tuple[str, ...]) -> str | None:
    missing = next((name for name in names if not hasattr(value, name)), None)
    return missing and f"this release's {type(value).__name__} has no {missing}"


def get_bypass_unsupported_reason(layer: nn.Module) -> str | None:
    """Returns why running the weights of a torch.nn layer may differ from calling the layer."""
    cls = type(layer)
    is_torch_layer = cls in (nn.LSTM, nn.GRU, FUSED_CLASSES[nn.LSTM], FUSED_CLASSES[nn.GRU])
    if not (is_torch_layer or is_torchrl_python_layer(layer)):
        return f"its layer has the class {cls.__name__}"
    if get_forward_hooks(layer) or "forward" in vars(layer):
        return "its layer has hooks or a replaced forward"
    return "its layer uses seqext's options" if vars(layer).get("_seqext_options") else None


def make_layer_inputs(layer: Any, input: Tensor, states: list[Tensor]) -> RNNInputs:
    """Takes a time-major `input` for a layer that `get_bypass_unsupported_reason` accepts."""
    config = get_layer_config(layer)
    get_weights = get_parameters if is_torchrl_python_layer(layer) else get_layer_weights
    weights = get_weights(layer, config.weight_names)
    return RNNInputs(config, input, states, weights, training=layer.training)


def get_active_dropout(layer: Any) -> float:
    """Returns the rate of dropout between the layers of a torch.nn stack in its current mode."""
    return layer.dropout if layer.training and layer.num_layers > 1 else 0.0
