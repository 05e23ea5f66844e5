"""Applies each adapter to its library, whether that is imported before `enable` or after."""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from .. import profiling
from ..import_hook import ADAPTED_PACKAGES, AfterImportHook
from . import keras, sb3_contrib, torchrl
from .base import Adapter, Override

ADAPTERS = {each.package: each for each in (keras.ADAPTER, torchrl.ADAPTER, sb3_contrib.ADAPTER)}

_lock = threading.RLock()
_is_installed = False
_replaced: dict[tuple[type, str], tuple[object, object]] = {}  # the original and its replacement


def install() -> None:
    global _is_installed
    with _lock:
        _is_installed = True
        sys.meta_path.insert(0, _import_hook)
        for package in ADAPTERS:
            _apply_adapter(package)


def remove() -> None:
    global _is_installed
    with _lock:
        _is_installed = False
        if _import_hook in sys.meta_path:
            sys.meta_path.remove(_import_hook)
        for (cls, name), (original, replacement) in list(_replaced.items()):
            if (
                vars(cls).get(name) is replacement
            ):  # or someone else has wrapped it; it now declines
                setattr(cls, name, original)
                del _replaced[cls, name]


def _apply_adapter(package: str) -> None:
    with _lock:
        if not _is_installed or (module := sys.modules.get(package)) is None:
            return
        adapter = ADAPTERS[package]
        version = str(getattr(sys.modules.get(package.partition(".")[0]), "__version__", ""))
        if reason := _get_unsupported_reason(adapter, module, version):
            if profiling.profiler:
                profiling.profiler.record_note(f"{adapter.library} {version}: {reason}")
            return
        for override in adapter.overrides:
            cls, name = _resolve_method(module, override.path)
            if (cls, name) not in _replaced:
                original = vars(cls)[name]
                wrapper = _wrap_method(getattr(cls, name), override)
                replacement = staticmethod(wrapper) if type(original) is staticmethod else wrapper
                setattr(cls, name, replacement)
                _replaced[cls, name] = original, replacement


_import_hook = AfterImportHook(ADAPTED_PACKAGES, _apply_adapter)


def _resolve_method(module: object, path: str) -> tuple[Any, str]:
    """Returns the class, or None if it is missing, and the method's name."""
    *owner_names, name = path.split(".")
    return functools.reduce(lambda owner, key: getattr(owner, key, None), owner_names, module), name


def _get_unsupported_reason(adapter: Adapter, module: object, version: str) -> str | None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < adapter.min_version:
        return "the adapter needs release {}.{} or later".format(*adapter.min_version)
    for override in adapter.overrides:
        cls, name = _resolve_method(module, override.path)
        if not isinstance(cls, type) or name not in vars(cls):
            return f"it has no {override.path}"
        if (names := _get_parameter_names(getattr(cls, name))) != override.parameter_names:
            actual, expected = ", ".join(names), ", ".join(override.parameter_names)
            return f"{override.path} takes ({actual}), and the adapter expects ({expected})"
    return adapter.get_unsupported_reason(module)


@functools.lru_cache(32)
def _get_parameter_names(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _wrap_method(original: Callable[..., object], override: Override) -> Callable[..., object]:
    """A compiler or an exporter records the library's own code."""

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        if is_compiling() or not _is_installed:
            return original(*args, **kwargs)
        return override.call(original, *args, **kwargs)

    return method
