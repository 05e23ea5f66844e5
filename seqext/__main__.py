import sys

from ._cli.commands import main

# Windows gives redirected output a code page that lacks the arrow in a shape's name.
sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
main()
