"""Runs the Rust client of cudarc's nccl module as this rank."""

import os
import subprocess
from pathlib import Path

from rank import FOLDER, RANK, SIZE, check, run_checks


@check
def every_collective():
    program = Path(os.environ["CLIENT_LIBRARY"]).with_name("cudarc-client")
    command = [program, str(RANK), str(SIZE), FOLDER / "id"]
    assert subprocess.run(command, timeout=40, check=False).returncode == 0


run_checks()
