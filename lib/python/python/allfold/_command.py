"""The console script, which becomes the compiled command."""

import os
import signal
import sys
from typing import NoReturn

from ._install import COMMAND


def main() -> NoReturn:
    """Replaces this process with ``bin/allfold``."""
    # Python ignores these, and the programs that the command starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # `allfold default` acts on the environment that allfold is installed in, activated or not.
    environment = {**os.environ, "_ALLFOLD_PYTHON": sys.executable}
    try:
        os.execve(COMMAND, ["allfold", *sys.argv[1:]], environment)
    except OSError as error:
        sys.exit(f"allfold: cannot run {COMMAND}: {error.strerror}. Install the wheel again.")
