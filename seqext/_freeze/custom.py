"""What `freeze` makes of a `Layer`."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence

from .._codegen.declaration import Owner, get_step_owner
from .._codegen.registry import get_static_cell
from .._dispatch.layouts import ForwardResult, Input, Lengths, State, run_layers
from .._modules.custom import Layer, join_parameters
from .._modules.options_mixin import get_enabled_options
from .._ops.encoding import replace_cell
from .._runtime.torch_private import inline_or_eager, is_export_active
from .modules import FrozenLayers


def find_layers(
    model: nn.Module, get_unsupported_reason: Callable[[Layer], str | None]
) -> list[Layer]:
    """Returns the layers that can be frozen, and warns of the others."""
    layers = []
    for name, module in model.named_modules():
        if not isinstance(module, Layer):
            continue
        prefixes = (*module._names, "parametrizations")
        reason: str | None
        if getattr(module.forward, "__func__", None) is not Layer.forward:
            reason = "it has a forward of its own"
        elif added := [key for key in module.state_dict() if not key.startswith(prefixes)]:
            reason = f"it holds {added[0]} beside the layer's parameters"
        elif not get_static_cell(_copy_step_owner(module))[1]:
            reason = "its cell couldn't be compiled"
        elif not (reason := get_unsupported_reason(module)):
            layers.append(module)
            continue
        label = name or type(module).__name__
        warnings.warn(f"seqext.freeze leaves {label} as it is: {reason}", stacklevel=3)
    return layers


def _copy_step_owner(layer: Layer) -> Owner:
    """Returns the layer's class, or for an instance method, the layer without its parameters."""
    layer_class = type_before_parametrizations(layer)
    if get_step_owner(layer) is not layer:
        return layer_class
    owner: nn.Module = object.__new__(layer_class)
    nn.Module.__init__(owner)
    excluded = {*vars(owner), *layer._names, "parametrizations"}
    members = [*vars(layer).items(), *layer.named_buffers(recurse=False), *layer.named_children()]
    vars(owner).update(copy.deepcopy({k: v for k, v in members if k not in excluded}))
    return owner.eval()


class FrozenLayer(FrozenLayers):
    """It runs the step as that stood when the layer was frozen or unpickled."""

    _has_kernels: bool

    def __init__(self, source: Layer, weights: Mapping[str, Tensor], precision: str) -> None:
        owner = _copy_step_owner(source)
        cell, has_kernels = get_static_cell(owner)
        config = source._get_config_with(cell, get_enabled_options(source))
        parameters = [weights[name].detach() for name in source._names]
        joined = join_parameters(config, parameters, source.hidden_size, source.heads)
        dense = config.expand_heads(joined)
        super().__init__(
            source, config, dict(zip(config.weight_names, dense, strict=True)), precision
        )
        vars(self).update(_kind=owner, _has_kernels=has_kernels)  # the owner is no submodule

    def forward(
        self,
        input: Input,
        hx: State = None,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        return_all_states: bool = False,
    ) -> ForwardResult:
        if self._config.cell.slot is None or not is_export_active():
            self._check_cell()
            return super().forward(input, hx, lengths, reset, return_all_states)
        # An exported program can't name a compiled cell, so it holds the step's operations.
        self._check_input(data := input.data if isinstance(input, PackedSequence) else input)
        return run_layers(
            self._config,
            [getattr(self, name).to(data.dtype) for name in self._config.weight_names],
            input,
            hx,
            batch_first=self.batch_first,
            training=False,
            dropout=0.0,
            options=get_enabled_options(self),
            lengths=lengths,
            reset=reset,
            return_all_states=return_all_states,
            has_kernels=False,
        )

    @inline_or_eager
    def _check_cell(self) -> None:
        if not self._has_kernels:
            raise RuntimeError(
                f"seqext: a frozen {self._config.cell.name} needs its compiled cell; the warning "
                "says how to get it. The original model runs without."
            )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_mode"] = replace_cell(state["_mode"], None)  # a slot is valid in one process only
        del state["_has_kernels"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        cell, has_kernels = get_static_cell(state["_kind"])
        flags = replace_cell(state["_mode"], cell)
        super().__setstate__({**state, "_mode": flags, "_has_kernels": has_kernels})
