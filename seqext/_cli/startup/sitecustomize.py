"""Python imports this as it starts, in a program under `python -m seqext run` and in its workers.

It calls `seqext.enable()` once the program has imported torch. Importing torch here would come
before the program's own settings, such as OMP_NUM_THREADS, and would slow every other Python.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_PATCH_DIRECTORY = os.path.join(_PACKAGE, "_patch")


def _load(spec: Any) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _enable() -> None:
    try:
        if importlib.util.find_spec("seqext") is None:  # `run` found it in the working directory
            directory = os.path.dirname(_PACKAGE)
            _load(importlib.machinery.PathFinder.find_spec("seqext", [directory]))
        from seqext._cli.run import start

        start()
    except Exception as error:  # a worker may be another Python, with another torch
        print(f"seqext: {sys.executable} runs without the fused kernels: {error}", file=sys.stderr)


def _enable_after_torch() -> None:
    """If seqext or an adapted library is what imports torch, this waits for its end too."""
    spec: Any = importlib.machinery.PathFinder.find_spec("import_hook", [_PATCH_DIRECTORY])
    import_hook = importlib.util.module_from_spec(spec)  # by path, since seqext imports torch
    spec.loader.exec_module(import_hook)

    def enable_once(name: str) -> None:
        if not hook.depth and "torch" in sys.modules and hook in sys.meta_path:
            sys.meta_path.remove(hook)
            _enable()

    names = "torch", "seqext", *import_hook.ADAPTED_PACKAGES
    hook = import_hook.AfterImportHook(names, enable_once)
    sys.meta_path.insert(0, hook)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if "torch" in sys.modules:  # from a .pth file
        _enable()
    else:
        _enable_after_torch()
    if _hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):  # the system's own
        _load(_hidden)
