"""The package version. pyproject.toml reads it without importing seqext."""

__version__ = "0.2.0"
