"""The commonest call, which skips the selection: eager, batched, on the CPU, with no option.

Python would take longer over it than the kernels do, so the native module reads the module's
attributes and weights itself. csrc/python/direct_entry.cpp unpacks both tuples below by position.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .._autograd.node import run_with_autograd
from .._backends.fused import explain_failure
from .._core.config import RNNConfig
from .._ops.encoding import INPUT, OpSettings, decode_inputs, encode_config, split_results
from .._runtime.native import native
from .._runtime.torch_private import inline_or_eager
from .layouts import ForwardResult

# Returns what the module's forward should, or None to leave the call, or its error, to `run_layers`
# or `run_step`. It takes the module, `input` and `hx`, and is not for Dynamo to trace.
type FastPath = Callable[[nn.Module, object, object], ForwardResult]


class ModuleLayout(NamedTuple):
    flags: int
    weight_names: tuple[str, ...]
    absent_names: tuple[str, ...]  # weights that must be None
    batch_first: bool
    frozen_hidden_size: int  # 0 if the module isn't frozen
    frozen_output_size: int
    settings: tuple[OpSettings, OpSettings]  # without and with initial states


class _ModuleFamily(NamedTuple):
    attribute_names: tuple[str, ...]
    get_layout: Callable[..., ModuleLayout | None]
    weight_dict_name: str
    weight_list_names: tuple[str, ...]
    run_tensors: Callable[[ModuleLayout, list[Tensor], bool], ForwardResult]


def make_layout(
    config: RNNConfig,
    *,
    weight_names: Sequence[str] = (),
    absent_names: tuple[str, ...] = (),
    batch_first: bool = False,
    frozen_sizes: tuple[int, int] = (0, 0),
) -> ModuleLayout:
    settings = OpSettings(config, encode_config(config))
    names, variants = (
        tuple(weight_names or config.weight_names),
        (settings, settings.with_states(True)),
    )
    return ModuleLayout(
        settings.flags,
        names,
        absent_names,
        bool(batch_first) and not config.is_single_step,
        *frozen_sizes,
        variants,
    )


def make_fast_path(
    attribute_names: tuple[str, ...],
    get_layout: Callable[..., ModuleLayout | None],
    weight_dict_name: str,
    weight_list_names: tuple[str, ...] = (),
) -> FastPath:
    """`get_layout` takes the named entries of a module's `__dict__`, with None for a missing one.
    A class with a property of such a name has no fast path.
    Further entries hold the weights: a dict, and any lists that must agree with it."""

    @functools.lru_cache(1024)
    @inline_or_eager
    def get_cached_layout(module_class: type, *values: object) -> ModuleLayout | None:
        members = [getattr(module_class, name, None) for name in attribute_names]
        return None if any(map(inspect.isdatadescriptor, members)) else get_layout(*values)

    family = _ModuleFamily(
        attribute_names, get_cached_layout, weight_dict_name, weight_list_names, _run_tensors
    )
    return functools.partial(native.try_run_module, family)


@inline_or_eager
def _run_tensors(layout: ModuleLayout, tensors: list[Tensor], has_states: bool) -> ForwardResult:
    """For a call that needs autograd, or any call in a torch that lacks the direct entry."""
    if layout.frozen_hidden_size:
        return None
    settings = layout.settings[has_states]
    if batch_first := layout.batch_first and tensors[INPUT].shape[:2] != (1, 1):
        tensors[INPUT] = tensors[INPUT].transpose(0, 1)
    try:
        results = run_with_autograd(settings, tensors)
    except (RuntimeError, ValueError) as error:
        if not explain_failure(decode_inputs(settings, tensors), error):
            raise
        return None
    if settings.config.is_single_step:
        return results[0] if len(results) == 1 else tuple(results)
    states, ((output,),) = split_results(settings.config, results)
    state = states[0] if len(states) == 1 else tuple(states)
    return output.transpose(0, 1) if batch_first else output, state
