"""Each part of the package imports only from the parts before it, and no module is in a cycle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import seqext

PACKAGE = Path(seqext.__file__).parent
ORDER = [
    *("_C", "_runtime", "_core", "_ops", "_autograd", "_backends", "_dispatch", "_codegen"),
    *("_modules", "functional", "_freeze", "_program", "_patch", "_serialization", "__init__"),
    *("_cli", "__main__"),
]


def read_imports():
    """Returns the modules that each module imports, by their names within the package."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
        for path in [*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.pyi")]
        if "include" not in path.relative_to(PACKAGE).parts
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        package = f"seqext.{name}".rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                targets = [base, *(f"{base}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Import):
                targets = [
                    f"{a.name}.__init__" if a.name == "seqext" else a.name for a in node.names
                ]
            else:
                continue
            internal = {x.removeprefix("seqext.") for x in targets if x.startswith("seqext.")}
            imports[name] |= internal & paths.keys()
    return imports


def test_each_part_imports_only_from_earlier_parts():
    imports = read_imports()
    assert "_dispatch.layouts" in imports["_modules.layers"]
    for name, targets in imports.items():
        for target in targets:
            ranks = [ORDER.index(module.partition(".")[0]) for module in (target, name)]
            assert ranks[0] <= ranks[1], f"{name} imports {target}"


def test_imports_have_no_cycle():
    imports = read_imports()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
