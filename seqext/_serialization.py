"""The names that users' stored files hold: classes in pickles, and ops in exported programs."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from ._core.config import LayerSizes
from ._core.inputs import RNNInputs
from ._freeze import custom as frozen_custom
from ._freeze import export  # noqa: F401 (it implements an op that programs hold)
from ._freeze import modules as frozen_modules
from ._modules import builtin_cells, cells, custom, layers, subclass
from ._ops.encoding import OpSettings, decode_settings, encode_inputs
from ._ops.library import library, run_frozen

# The module that pickles name for each one that defines stored classes.
_STORED_MODULES = {
    "seqext._layers": layers,
    "seqext._cells": cells,
    "seqext._custom": custom,
    "seqext._published": builtin_cells,
    "seqext._subclass": subclass,
    "seqext._frozen": frozen_modules,
    "seqext._frozen_custom": frozen_custom,
}


def register_stored_names() -> None:
    """Classes also report those names, since `weights_only=True` matches them by `__module__`."""
    for stored_name, module in _STORED_MODULES.items():
        sys.modules[stored_name] = module
        setattr(sys.modules["seqext"], stored_name.removeprefix("seqext."), module)
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                line_number = vars(value).get("__firstlineno__")  # for inspect.getsource
                value.__module__ = stored_name
                value.__firstlineno__ = line_number  # type: ignore[attr-defined]
    subclass.rebuild.__module__ = "seqext._subclass"


# The ops of format version 1. Each is one layer, with each direction's weights together and layer
# norm's among them.
_START = "Tensor input, Tensor[] weights, int mode, Tensor? h0, Tensor? c0"
_END = (
    "Tensor? batch_sizes=None, Tensor? lengths=None, Tensor? reset=None, "
    "Tensor? recurrent_mask=None, Tensor? keep_h=None, Tensor? keep_c=None, float zoneout=0.0"
)
library.define(f"layer({_START}, float clip, {_END}) -> Tensor[]")
library.define(f"frozen({_START}, int hidden_size, int output_size, {_END}) -> Tensor[]")


def _encode_version_1(
    input: Tensor,
    weights: list[Tensor],
    flags: int,
    h0: Tensor | None,
    c0: Tensor | None,
    batch_sizes: Tensor | None = None,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    recurrent_mask: Tensor | None = None,
    keep_h: Tensor | None = None,
    keep_c: Tensor | None = None,
    zoneout: float = 0.0,
) -> tuple[OpSettings, list[Tensor]]:
    settings = decode_settings(flags)
    config = settings.config
    per_direction = len(weights) // config.num_directions
    norm_count = sum(key.role.startswith("ln_") and not key.direction for key in config.weight_keys)
    order = sorted(
        range(len(weights)), key=lambda i: i % per_direction >= per_direction - norm_count
    )
    inputs = RNNInputs(
        config,
        input,
        states=[state for state in (h0, c0) if state is not None],
        weights=[weights[i] for i in order],
        batch_sizes=batch_sizes,
        lengths=lengths,
        reset=reset,
        recurrent_masks=[] if recurrent_mask is None else [recurrent_mask],
        zoneout_masks=[mask for mask in (keep_h, keep_c) if mask is not None],
        zoneout=zoneout,
        return_all_states=settings.returns_all_states(),
    )
    return encode_inputs(inputs)


def _run_layer(*arguments: Any) -> list[Tensor]:
    settings, tensors = _encode_version_1(*arguments[:5], *arguments[6:])
    clip = None if arguments[5] == math.inf else arguments[5]
    return torch.ops.seqext.stack.default(tensors, settings.flags, settings.zoneout, clip)


def _run_frozen(*arguments: Any) -> list[Tensor]:
    settings, tensors = _encode_version_1(*arguments[:5], *arguments[7:])
    return run_frozen(tensors, settings, LayerSizes(*arguments[5:7]))


library.impl("layer", _run_layer, "CompositeImplicitAutograd")
library.impl("frozen", _run_frozen, "CompositeImplicitAutograd")
