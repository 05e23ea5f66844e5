"""Finds a model's recurrent modules, for `convert`, `revert`, `freeze` and `run --report`."""

import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from . import subclass
from .cells import GRUCell, LSTMCell, RNNCell
from .custom import Layer
from .layers import GRU, LSTM, RNN

_SCRIPTED = getattr(torch.jit, "ScriptModule", ())
# By torch's class, and the reverse.
FUSED_CLASSES: dict[type, type] = {
    getattr(nn, cls.__name__): cls for cls in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
TORCH_CLASSES: dict[type, type] = {value: key for key, value in FUSED_CLASSES.items()}
_RECURRENT_NAME = re.compile(r"LSTM|GRU(?![A-Z]{2})|RNN|Lstm|Gru(?![a-z])|Rnn")
_KERAS_CELL_NAMES = "LSTMCell", "GRUCell", "SimpleRNNCell"
_PYTHON_RECURRENCE = "seems to be a recurrence written in Python; seqext.unroll compiles such loops"


class UnknownRecurrent(NamedTuple):
    """A recurrent module that holds none of torch.nn's or seqext's layers and cells."""

    reason: str
    has_adapter: bool = False  # `enable` runs it on the kernels nevertheless


def find_recurrent(
    model: nn.Module,
    caller: str,
    get_unsupported_reason: Callable[[nn.Module], str | None],
    ignored_classes: Container[type] = (),
) -> dict[str, nn.Module]:
    """Returns the recurrent modules that `seqext.<caller>` can change, by name, each once.

    Warns its caller's caller about the others, and when there are none at all. Those that are
    already of a class in `ignored_classes` are left out in silence.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"seqext.{caller} takes a torch.nn.Module, got {type(model).__name__}. To speed up "
            "the modules inside another library's object, call seqext.enable()."
        )
    skipped: dict[str, str] = {}
    modules, any_seen = {}, False
    for name, module in model.named_modules():
        known = _find_known_class(module)
        any_seen |= bool(known) or isinstance(module, Layer)
        if known is None or known in ignored_classes:
            continue
        reason = _get_common_unsupported_reason(module, known) or get_unsupported_reason(module)
        if reason:
            skipped[name] = reason
        else:
            modules[name] = module
    for name, unknown in find_unknown_recurrent(model).items():
        if not _is_inside(name, skipped):
            skipped[name] = unknown.reason
    for name, reason in skipped.items():
        warnings.warn(
            f"seqext.{caller} leaves {describe_module(name)} as it is: {reason}", stacklevel=3
        )
    if not (any_seen or skipped):
        message = f"seqext.{caller} found no recurrent layer or cell in {type(model).__name__}"
        warnings.warn(message, stacklevel=3)
    return modules


def find_unknown_recurrent(model: nn.Module) -> dict[str, UnknownRecurrent]:
    """Returns the outermost such modules, by name."""
    modules: dict[str, UnknownRecurrent] = {}
    for name, module in iterate_modules(model):
        if not _is_inside(name, modules) and (unknown := _classify_unknown(module)):
            modules[name] = unknown
    return modules


def iterate_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, with the sublayers that Keras holds in lists and doesn't register."""
    seen_ids, pending = set(), [("", model)]
    while pending:
        name, module = pending.pop()
        if id(module) in seen_ids:
            continue
        seen_ids.add(id(module))
        yield name, module
        sublayers = vars(module).get("_layers", ()) if _inherits(module, "keras", "Layer") else ()
        children = [*((layer.name, layer) for layer in sublayers), *module.named_children()]
        pending += [
            (f"{name}.{key}" if name else key, child)
            for key, child in reversed(children)
            if isinstance(child, nn.Module)
        ]


def has_builtin_keras_cell(layer: object) -> bool:
    """Whether a `keras.layers.RNN` has a cell whose equations the adapter knows."""
    cell_class = type(getattr(layer, "cell", None))
    return cell_class.__module__.startswith("keras.") and cell_class.__name__ in _KERAS_CELL_NAMES


def _inherits(module: nn.Module, package: str, *class_names: str) -> bool:
    """`isinstance` for a library that may not be imported."""
    return any(
        cls.__name__ in class_names and cls.__module__.startswith(f"{package}.")
        for cls in type(module).__mro__
    )


def _is_inside(name: str, outer_names: Iterable[str]) -> bool:
    return any(not outer or name.startswith(f"{outer}.") for outer in outer_names)


def describe_module(name: str) -> str:
    return f"'{name}'" if name else "the module"


def get_known_base(cls: type) -> type:
    """Returns the nearest class of torch.nn's or seqext's, or else `object`."""
    return next(
        (base for base in cls.__mro__ if base in FUSED_CLASSES or base in TORCH_CLASSES), object
    )


def _find_known_class(module: nn.Module) -> type | None:
    """Returns the known class that the module has, inherits from or was compiled from."""
    if isinstance(module, _SCRIPTED):
        name = getattr(module, "original_name", None)
        return next((cls for cls in FUSED_CLASSES if cls.__name__ == name), None)
    base = get_known_base(type(module))
    return None if base is object else base


def _get_common_unsupported_reason(module: nn.Module, known: type) -> str | None:
    if isinstance(module, _SCRIPTED):
        return f"it is a TorchScript {known.__name__}; seqext.enable() reaches it"
    if getattr(module, "_seqext_is_frozen", False):
        return "it is frozen; use the model that it was made from"
    if "forward" in vars(module):
        return "its forward has been replaced; make this call before the code that replaces it"
    return None


def _classify_unknown(module: nn.Module) -> UnknownRecurrent | None:
    """Recognizes a recurrence by its library's class, its name, or its weights' names."""
    name = getattr(module, "original_name", type(module).__name__)
    if library := _find_adapted_library(module):
        reason = f"it is a {library} {name}; seqext.enable() reaches it"
        return UnknownRecurrent(reason, has_adapter=True)
    if _inherits(module, "keras", "RNN"):
        cell_name = type(getattr(module, "cell", module)).__name__
        return UnknownRecurrent(f"its Keras cell {cell_name} {_PYTHON_RECURRENCE}")
    # Not the module's own method: Keras's has side effects.
    parameter_names = [key for key, _ in nn.Module.named_parameters(module, recurse=False)]
    if not (
        _RECURRENT_NAME.search(str(name))
        or any(key.startswith("weight_hh") for key in parameter_names)
    ):
        return None
    parts = [part for _, part in iterate_modules(module)]
    for part in parts:
        is_seqext = any(cls.__module__.startswith("seqext.") for cls in type(part).__mro__)
        is_library = is_torchrl_python_layer(part) or _inherits(part, "keras", "RNN")
        if is_seqext or is_library or _find_known_class(part):
            return None
    if any(type(part).__module__.startswith("torch.ao.") for part in parts):
        return UnknownRecurrent(
            f"it is a quantized {name}; use the float model, with seqext.freeze for integers"
        )
    if next(nn.Module.named_parameters(module), None) is None:
        return None
    return UnknownRecurrent(f"{name} {_PYTHON_RECURRENCE}")


def _find_adapted_library(module: nn.Module) -> str | None:
    if _inherits(module, "keras", "RNN") and has_builtin_keras_cell(module):
        return "Keras"
    return "TorchRL" if is_torchrl_python_layer(module) else None


def is_torchrl_python_layer(module: nn.Module) -> bool:
    """Whether this is the LSTM or GRU that TorchRL builds for `python_based=True`."""
    cls = type(module)
    return cls.__module__.startswith("torchrl.") and cls.__name__ in ("LSTM", "GRU")


def is_wrapper_class(cls: type) -> bool:
    """Whether torch made this subclass at run time, as `parametrize` and `fully_shard` do."""
    return cls.__module__.startswith(("torch.nn.utils.parametrize", "torch.distributed."))


def get_declared_class(module: nn.Module) -> type:
    """Returns the class that the module was constructed as, or seqext's replacement for it."""
    cls: type = type(module)
    while is_wrapper_class(cls):
        cls = cls.__bases__[-1]
    return subclass.get_user_class(cls)
