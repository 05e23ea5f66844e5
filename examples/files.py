"""Finds the examples' data, and turns what is wrong with a file into a one-line message."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


def package_file(package: str, name: str) -> Path:
    """A file that an installed package ships. The package is not imported."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(
            f'{package} is not installed: run pip install ".[examples]" in seqext\'s directory'
        )
    return Path(spec.origin).parent / name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Exits with the file's name and the cause, on a ValueError or a failure to read."""
    try:
        yield
    except UnicodeDecodeError:
        sys.exit(f"{path}: not UTF-8 text; save it as UTF-8")
    except (OSError, ValueError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error)
        sys.exit(f"{path}: {cause.splitlines()[0]}")


def read_text(path: Path) -> str:
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("not UTF-8 text; save it as UTF-8")
    return text
