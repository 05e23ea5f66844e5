import sys

sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # whatever Windows' code page
