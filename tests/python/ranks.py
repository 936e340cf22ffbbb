"""Runs a program as several ranks, and reports each of its checks as a test of its own.

Starting a framework takes seconds, so one launch makes many checks. `rank.py` is the other half.
"""

import ast
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


class Launch:
    """`size` ranks of a program. They start when the first of their checks is asked about."""

    def __init__(self, program, size, *arguments, environment=None, seconds=240):
        self.program, self.size, self.arguments = Path(program), size, arguments
        self.environment, self.seconds = environment or {}, seconds
        self.name = "-".join([self.program.stem, *arguments, str(size)])
        self.results = self.logs = self.statuses = None

    def checks(self):
        """The names of the functions marked `@check`, found without importing their frameworks."""
        functions = ast.parse(self.program.read_text()).body
        marked = [
            function.name
            for function in functions
            if any(ast.unparse(it) == "check" for it in getattr(function, "decorator_list", []))
        ]
        return [*marked, "exits_cleanly"]

    def run(self):
        if self.results is not None:
            return
        with tempfile.TemporaryDirectory() as folder:
            processes = [self._start(rank, Path(folder)) for rank in range(self.size)]
            deadline = time.monotonic() + self.seconds
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    for process in processes:
                        process.wait(max(0, deadline - time.monotonic()))
            finally:
                for process in processes:
                    # The rank leads a group of its own, with whatever it has started.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                self.statuses = [process.wait() for process in processes]
            ranks = [Path(folder, str(rank)) for rank in range(self.size)]
            self.logs = [it.with_suffix(".log").read_text(errors="replace") for it in ranks]
            lines = [it.with_suffix(".results").read_text().splitlines() for it in ranks]
            self.results = [dict(map(json.loads, own)) for own in lines]

    def _start(self, rank, folder):
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", **self.environment}
        environment.update(RANK=str(rank), WORLD_SIZE=str(self.size), LOCAL_RANK="0")
        environment.update(PYTHONPATH=path, RANKS_FOLDER=str(folder), PYTHONUNBUFFERED="1")
        (folder / f"{rank}.results").touch()
        with open(folder / f"{rank}.log", "wb") as log:
            command = [sys.executable, self.program, *self.arguments]
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, env=environment, start_new_session=True, **streams)

    def problems(self, check):
        """What went wrong in one check, as text. A rank that died on purpose owes no more."""
        self.run()
        found = []
        for rank, results in enumerate(self.results):
            status, log = self.statuses[rank], self.logs[rank]
            if check in results:
                problem = results[check]
            elif "died" in results or (check == "exits_cleanly" and status == 0):
                problem = None
            elif check in ("exits_cleanly", self.checks()[len(results)]):
                problem = f"ended with status {status} after printing:\n{log[-4000:]}"
            else:
                problem = "had ended before this check"
            if problem:
                found.append(f"rank {rank}: {problem}")
        return "\n".join(found)


def each_check(launches):
    """Arguments for `pytest.mark.parametrize`."""
    pairs = [(launch, check) for launch in launches for check in launch.checks()]
    ids = [f"{launch.name}-{check}" for launch, check in pairs]
    return {"argnames": ("launch", "check"), "argvalues": pairs, "ids": ids}
