"""``python -m allfold`` is the ``allfold`` command."""

from ._command import main

main()
