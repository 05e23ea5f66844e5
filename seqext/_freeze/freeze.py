"""Makes an inference-only copy of a model, with its recurrent weights packed once."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from .._core.config import RNNConfig
from .._modules import subclass
from .._modules.cells import get_cell_config
from .._modules.custom import Layer
from .._modules.discovery import find_recurrent, get_declared_class, get_known_base
from .._modules.layers import get_layer_config
from .._modules.options_mixin import get_enabled_options
from .._runtime.torch_private import (
    get_forward_hooks,
    get_layer_weights,
    get_parameters,
    get_pruned_name,
)
from .custom import FrozenLayer, find_layers
from .modules import FROZEN_CLASSES, Frozen

# How a subclass's forward would reach the weights, which a frozen module no longer has.
_WEIGHT_ACCESS = re.compile(
    r"weight_(ih|hh|hr)|_?(all|flat)_weight|(_|named_|get_)?parameters?$|setattr$"
)
# How a wrapper or a hook would replace or edit them, as LoRA adapters and weight dropout do.
_WEIGHT_REPLACEMENT = re.compile(
    r"(set|del)attr$|store:(weight|bias)_(ih|hh|hr)|functional_call$|_parameters$|register_param"
    r"|parametrizations$|_?(all|flat)_weight"
)
_IN_PLACE_EDITS = {"copy_", "mul_", "div_", "add_", "sub_", "clamp_", "masked_fill_", "store:data"}


def freeze[Model: nn.Module](model: Model, precision: str = "float32") -> Model:
    """Returns an eval-mode copy of `model`, with its recurrent modules packed for the CPU.

    With `precision="int16"` or `"int8"` their matrix products use integers, except in layers too
    small to gain; gates and states stay float32. `model` is left as it is. It warns as `convert`
    does.
    """
    if precision not in ("float32", "int16", "int8"):
        raise ValueError(f"precision should be 'float32', 'int16' or 'int8', got {precision!r}")

    def get_unsupported_reason(module: nn.Module) -> str | None:
        return _find_weight_writer(model, module) or _get_subclass_unsupported_reason(module)

    modules = [*find_recurrent(model, "freeze", get_unsupported_reason).values()]
    modules += find_layers(model, functools.partial(_find_weight_writer, model))
    copies: dict[int, Any] = {id(module): _freeze_module(module, precision) for module in modules}
    with _DetachingComputed():
        for module in modules:
            _copy_hooks(module, copies[id(module)])
            if not isinstance(module, Layer):
                _copy_additions(module, copies)
        return copy.deepcopy(model, copies).eval()


class _DetachingComputed(TorchFunctionMode):
    """deepcopy rejects computed tensors, such as pruned weights or a policy's last distribution."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _get_frozen_class(module: nn.Module) -> type[Frozen]:
    return FROZEN_CLASSES[get_known_base(type(module)).__name__]


def _is_subclass(module: nn.Module) -> bool:
    return not isinstance(module, Layer) and get_declared_class(module) is not get_known_base(
        get_declared_class(module)
    )


def _get_config(module: Any) -> RNNConfig:
    config = get_layer_config(module) if isinstance(module, nn.RNNBase) else get_cell_config(module)
    return config.replace(layer_norm="layer_norm" in get_enabled_options(module))


def _freeze_module(module: nn.Module, precision: str) -> Frozen:
    if isinstance(module, Layer):
        return FrozenLayer(module, _get_current_weights(module, module._names), precision)
    config = _get_config(module)
    frozen = _get_frozen_class(module)(
        module, config, _get_current_weights(module, config.weight_names), precision
    )
    if not _is_subclass(module):
        return frozen
    # A new object, since a mixin may give the subclass another layout.
    base: type = _get_frozen_class(module)
    mixed: Frozen = object.__new__(subclass.make_fused_subclass(get_declared_class(module), base))
    vars(mixed).update(vars(frozen))
    return mixed


def _find_weight_writer(model: nn.Module, module: nn.Module) -> str | None:
    """Names a parent's forward or a hook that may set the weights, which are fixed once packed."""
    parents = [m for m in model.modules() if m is not module and module in m.modules()]
    code = {
        f"{type(parent).__name__}.forward": subclass.get_names_in_forward(type(parent), nn.Module)
        for parent in parents
    }
    for hook, _, _ in get_forward_hooks(module):
        if not isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
            code.setdefault("a forward hook", set()).update(subclass.get_names_in(hook))
    for description, names in code.items():
        writes = set(filter(_WEIGHT_REPLACEMENT.match, names))
        if any(name.startswith(("weight_ih", "weight_hh", "weight_hr")) for name in names):
            writes |= names & _IN_PLACE_EDITS
        if writes:
            used = min(writes).replace("store:", "an assignment to ")
            return f"{description} uses {used}, and may change weights that would be packed"
    return None


def _get_subclass_unsupported_reason(module: Any) -> str | None:
    if not _is_subclass(module):
        return None
    user_class, frozen_class = get_declared_class(module), _get_frozen_class(module)
    if used := list(
        filter(_WEIGHT_ACCESS.match, subclass.get_names_in_forward(user_class, frozen_class))
    ):
        return f"{user_class.__name__}.forward uses {min(used)}, and frozen weights are packed"
    if (
        is_parametrized(module)
        and module.parametrizations.keys() - _get_config(module).weight_names
    ):
        return f"a parameter that {user_class.__name__} adds is parametrized; remove that first"
    if hasattr(module, "precision"):
        return f"{user_class.__name__} has its own precision; seqext.enable() reaches it"
    return subclass.get_unsupported_reason(module, user_class, frozen_class)


def _copy_additions(source: nn.Module, copies: dict[int, Any]) -> None:
    """Gives the frozen module copies of what the source holds beside the weights."""
    frozen = copies[id(source)]
    # Weights, with what pruning and the like derive them from, and torch's lists of them.
    replaced = (*frozen._config.weight_names, "parametrizations", "_flat_weight", "_all_weights")
    options = "_seqext_options", *getattr(source, "_seqext_options", ())
    taken = _get_member_names(frozen).union(options) - {"dropout"}
    stored = source.state_dict()
    for name in sorted(_get_member_names(source) - taken):
        if name.startswith(replaced):
            continue
        value = copy.deepcopy(getattr(source, name), copies)
        if isinstance(value, Tensor) and not (name in vars(source) or type(value) is nn.Parameter):
            frozen.register_buffer(name, value, persistent=name in stored)
        else:
            setattr(frozen, name, value)


def _get_member_names(module: nn.Module) -> set[str]:
    """Returns the names of its attributes, parameters, buffers and submodules."""
    return set(dir(module)).difference(dir(type(module))).union(vars(module))


@torch.no_grad()
def _get_current_weights(module: nn.Module, names: Sequence[str]) -> dict[str, Tensor]:
    """Returns the weights of the next call in eval mode. A cell's missing bias is zeros."""
    modes = {part: part.training for part in module.modules()}
    module.eval()  # parametrizations may drop weights or update their own state while training
    try:
        read = get_layer_weights if isinstance(module, nn.RNNBase) else get_parameters
        weights = dict(zip(names, read(module, names), strict=True))
    finally:
        for part, training in modes.items():
            part.training = training
    # These hooks recompute a weight before each call, so the attribute may be an update behind.
    for hook, _, _ in get_forward_hooks(module):
        if isinstance(hook, BasePruningMethod):
            weights[get_pruned_name(hook)] = hook.apply_mask(module)
        elif isinstance(hook, WeightNorm):
            weights[hook.name] = hook.compute_weight(module)
        elif isinstance(hook, SpectralNorm):
            weights[hook.name] = hook.compute_weight(module, do_power_iteration=False)
    if any(weight is not None and weight.is_meta for weight in weights.values()):
        raise ValueError("seqext.freeze needs real weights, and these are on the meta device")
    zeros = torch.zeros(len(weights[names[0]]), device="cpu")
    return {name: zeros if weight is None else weight for name, weight in weights.items()}


def _copy_hooks(source: nn.Module, frozen: Frozen) -> None:
    for hook, is_pre_hook, with_kwargs in get_forward_hooks(source):
        computes = hook.name if isinstance(hook, WeightNorm | SpectralNorm) else None
        computes = get_pruned_name(hook) if isinstance(hook, BasePruningMethod) else computes
        if computes is None or (
            computes not in frozen._config.weight_names and _is_subclass(source)
        ):
            register = (
                frozen.register_forward_pre_hook if is_pre_hook else frozen.register_forward_hook
            )
            register(hook, with_kwargs=with_kwargs)
