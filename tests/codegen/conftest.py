from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def cache_in_the_clone(monkeypatch):
    monkeypatch.setenv("SEQEXT_CACHE_DIR", str(Path(__file__).parents[2] / "build"))
