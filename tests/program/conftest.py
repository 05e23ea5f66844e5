from pathlib import Path

import pytest

from seqext._codegen import cache


@pytest.fixture(autouse=True)
def use_cache_in_checkout(monkeypatch):
    monkeypatch.setenv("SEQEXT_CACHE_DIR", str(Path(__file__).parents[2] / "build"))
    monkeypatch.setattr(cache, "_warnings", set())
