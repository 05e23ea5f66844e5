"""Swaps a model's recurrent modules between torch.nn's classes and seqext's."""

from collections.abc import Callable

from torch import nn

from .._modules import subclass
from .._modules.discovery import (
    FUSED_CLASSES,
    TORCH_CLASSES,
    describe_module,
    find_recurrent,
    get_declared_class,
    get_known_base,
    is_wrapper_class,
)
from .._modules.options_mixin import get_enabled_options


def convert[Model: nn.Module](model: Model) -> Model:
    """Makes every torch.nn recurrent layer and cell in `model` seqext's, in place, and returns it.

    Only their classes change, so parameters, hooks, tied weights and optimizers go on working.
    A subclass keeps its own methods. It warns about each recurrent module that it has to leave,
    and when it finds none.
    """
    for module in find_recurrent(
        model, "convert", _get_convert_unsupported_reason, ignored_classes=TORCH_CLASSES
    ).values():
        module.__class__ = _replace_base(type(module), _get_fused_class)
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """The inverse of `convert`. If any module uses an option that torch.nn lacks, none changes."""
    modules = find_recurrent(
        model, "revert", _get_revert_unsupported_reason, ignored_classes=FUSED_CLASSES
    )
    for name, module in modules.items():
        if options := get_enabled_options(module):
            raise ValueError(
                f"seqext.revert: {describe_module(name)} uses {', '.join(options)}, "
                "which torch.nn lacks"
            )
    for module in modules.values():
        module.__class__ = _replace_base(type(module), _get_torch_class)
        for option in vars(module).pop("_seqext_options", ()):
            vars(module).pop(option, None)
    return model


def _get_fused_class(cls: type) -> type:
    return FUSED_CLASSES.get(cls) or subclass.make_fused_subclass(
        cls, FUSED_CLASSES[get_known_base(cls)]
    )


def _get_torch_class(cls: type) -> type:
    return TORCH_CLASSES.get(cls) or subclass.get_user_class(cls)


def _get_convert_unsupported_reason(module: nn.Module) -> str | None:
    cls = get_declared_class(module)
    return (
        None
        if cls in FUSED_CLASSES
        else subclass.get_unsupported_reason(module, cls, FUSED_CLASSES[get_known_base(cls)])
    )


def _get_revert_unsupported_reason(module: nn.Module) -> str | None:
    cls = get_declared_class(module)
    if cls in TORCH_CLASSES or get_known_base(cls) in FUSED_CLASSES:
        return None
    return (
        f"{cls.__name__} derives from seqext.{get_known_base(cls).__name__}; change its base class"
    )


def _replace_base(cls: type, replace: Callable[[type], type]) -> type:
    if not is_wrapper_class(cls):
        return replace(cls)
    *mixins, base = cls.__bases__
    return type(cls.__name__, (*mixins, _replace_base(base, replace)), dict(vars(cls)))
