"""Calls a function after a package is imported.

`python -m seqext run` loads this file before torch, so it imports only the standard library.
"""

import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ADAPTED_PACKAGES = "keras", "torchrl.modules", "sb3_contrib"


class AfterImportHook:
    """A finder for `sys.meta_path` that leaves finding and loading to the finders after it."""

    def __init__(self, names: Container[str], callback: Callable[[str], None]) -> None:
        self._names, self._callback = names, callback
        self.depth = 0  # how many of these modules are being imported

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders: list[Any] = list(sys.meta_path) if name in self._names else []
        if self not in finders:
            return None
        later = [each for each in finders[finders.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._wrap_loader(name, spec.loader)
        return spec

    def _wrap_loader(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            loader.exec_module = execute
            self.depth += 1
            try:
                execute(module)
            finally:
                self.depth -= 1
            self._callback(name)

        loader.exec_module = execute_and_notify
