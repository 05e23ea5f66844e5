"""When adapters are applied and removed, with a stub library. tests/libraries has real ones."""

import importlib
import sys
from unittest import mock

import pytest
from support import run_python

import seqext
from seqext._patch import profiling
from seqext._patch.adapters import registry
from seqext._patch.adapters.base import Adapter, Override
from seqext._patch.import_hook import ADAPTED_PACKAGES

PACKAGE = "sb3_contrib"
SOURCE = """
__version__ = "1.2.0"
class Policy:
    def run(self, value):
        return value
    @staticmethod
    def run_static(value):
        return value
"""


def negate_result(original, *args):
    return -original(*args)


@pytest.fixture
def import_library(tmp_path, monkeypatch):
    overrides = (
        Override("Policy.run", ("self", "value"), negate_result),
        Override("Policy.run_static", ("value",), negate_result),
    )
    monkeypatch.setitem(registry.ADAPTERS, PACKAGE, Adapter("Library", PACKAGE, (1, 2), overrides))
    monkeypatch.syspath_prepend(tmp_path)
    real_library = sys.modules.pop(PACKAGE, None)

    def import_source(source=SOURCE):
        (tmp_path / f"{PACKAGE}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(PACKAGE)

    yield import_source
    sys.modules.pop(PACKAGE, None)
    if real_library:
        sys.modules[PACKAGE] = real_library


def test_import_hook_lists_every_adapter():
    assert set(ADAPTED_PACKAGES) == set(registry.ADAPTERS)


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_adapter_applies_in_either_order_and_disable_removes_it(import_library, is_imported_first):
    finders, library = list(sys.meta_path), is_imported_first and import_library()
    with seqext.enable():
        policy = (library or import_library()).Policy()
        assert (policy.run(1), policy.run_static(2)) == (-1, -2)
        bound_method = policy.run
    assert (policy.run(1), policy.run_static(2), bound_method(3)) == (1, 2, 3)
    assert not hasattr(policy.run, "__wrapped__") and sys.meta_path == finders


def test_library_imported_after_disable_is_unchanged(import_library):
    with seqext.enable():
        pass
    assert not hasattr(import_library().Policy.run, "__wrapped__")


def test_later_wrapper_of_an_adapted_method_survives_switching(import_library):
    cls = import_library().Policy
    with seqext.enable():
        adapted = cls.run
        cls.run = lambda self, value: 10 * adapted(self, value)
    assert cls().run(1) == 10
    with seqext.enable():
        assert cls().run(1) == -10


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("1.2.0", "1.1.9", "Library 1.1.9: the adapter needs release 1.2 or later"),
        ("run_static", "renamed", "Library 1.2.0: it has no Policy.run_static"),
        (
            "static(value)",
            "static(value, key=0)",
            "Library 1.2.0: Policy.run_static takes (value, key), and the adapter expects (value)",
        ),
    ],
)
def test_unexpected_release_runs_its_own_code_with_a_note(import_library, old, new, note):
    with mock.patch.object(profiling, "profiler") as profiler, seqext.enable():
        assert import_library(SOURCE.replace(old, new)).Policy().run(1) == 1
    assert mock.call(note) in profiler.record_note.call_args_list


def test_import_error_of_a_library_reaches_the_program(import_library):
    with seqext.enable(), pytest.raises(ZeroDivisionError):
        import_library("1 / 0")


def test_enable_imports_no_library():
    code = """
import sys
seqext.enable()
print([name for name in sys.modules if name.startswith(("keras", "torchrl", "tensordict", "sb3"))])
"""
    assert run_python(code) == "[]\n"
