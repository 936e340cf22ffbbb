"""Runs one benchmark program under a time limit, and reads its figures."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

SOURCES = Path(__file__).resolve().parent
# Ratios are the best "peer" over "ours". The other two are only shown.
Role = Literal["ours", "peer", "aside", "floor"]


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    command: tuple[str, ...]
    environment: dict[str, str]


@dataclass
class Outcome:
    """A run that fails has no times: its results may have been wrong."""

    micros: dict[int, float] = field(default_factory=dict)
    init_ms: float | None = None
    error: str | None = None


def run(contender: Contender, sizes: list[int], limit: float) -> Outcome:
    # Files, since a pipe would stay open for as long as any stray process holds it.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = subprocess.Popen(
            contender.command,
            env={**os.environ, **contender.environment},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            failure = f"exit status {process.returncode}" if process.wait(limit) else None
        except subprocess.TimeoutExpired:
            failure = f"no end after {limit:g} s"
        finally:
            end(process)
        out.seek(0)
        err.seek(0)
        outcome = parse(out.read())
        if not failure and sorted(outcome.micros) != sizes:
            failure = f"it reported sizes {sorted(outcome.micros)}, not {sizes}"
        if failure:
            return Outcome(error=f"{failure}\n{err.read()[-1500:]}".strip())
        return outcome


def end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, so that a launcher can end ranks that are outside its group."""
    for stop in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, stop)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(8)


def parse(text: str) -> Outcome:
    """Reads the lines of the programs in this folder."""
    lines = re.findall(r"^(?:bytes )?(\d+) (?:median_us|[\d.]+) ([\d.]+)(?: \d+)?$", text, re.M)
    init = re.search(r"^init_ms ([\d.]+)$", text, re.M)
    return Outcome(
        {int(size): float(time) for size, time in lines}, float(init[1]) if init else None
    )


def output_of(command: Sequence[str | Path], environment: dict[str, str] | None = None) -> str:
    """For compilers and other set-up steps, which must succeed."""
    done = subprocess.run(
        command,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    if done.returncode:
        raise OSError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
