#!/usr/bin/env python3
"""Runs allfold and its peers in turn on this machine, checks every result, and prints ratios.

    compare.py host --mpi ~/venvs/openmpi --mpi ~/venvs/mpich --rows shm:2,tcp
    compare.py gpu --nccl nvidia/nccl/lib/libnccl.so.2 --rows mps:2,no-mps:2

It needs Python's standard library, built copies of allfold, and cc or nvcc. Gloo takes part if this
Python has torch. The exit status is 1 if a run failed or none was possible; a ratio that misses its
target is only marked.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import plot
import report
from cases import COLLECTIVES, SETTINGS, TYPE_SIZES, Case, parse_rows, parse_size
from contender import SOURCES, Contender, Outcome, run
from gpu import Gpu
from host import Host
from isolation import isolate
from report import Comparison, Series

TARGET = SOURCES.parent.parent / "target"


def words(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text.lower())


def choice_of(*known: str) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        given = list(known) if words(text) == ["all"] else words(text.replace("_", "-"))
        if not given or not set(given) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from all, {', '.join(known)}")
        return given

    return parse


def existing(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    return path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("the least is 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    host = modes.add_parser("host", help="against MPIs and Gloo").add_argument
    gpu = modes.add_parser("gpu", help="against NVIDIA's NCCL, all ranks on GPU 0").add_argument
    host("--allfold", type=existing, default=str(TARGET / "release/allfold"), help="the command")
    host("--mpi", type=existing, action="append", help="an MPI's prefix or venv (default: PATH's)")
    host("--seconds", type=float, default=0.05, help="how long to sample each size")
    gpu("--nccl", type=existing, action="append", required=True, help="NVIDIA's, 2.30 or later")
    gpu("--program", type=existing, help="nccl_abi_bench, if it is built already")
    for mode, option, rounds, limit in (("host", host, 15, 300), ("gpu", gpu, 1, 60)):
        rows = ", ".join(name for name, setting in SETTINGS.items() if setting.mode == mode)
        library = str(TARGET / "release/libnccl.so")
        option("--library", type=existing, default=library, help="allfold's")
        option("--rows", type=words, default=[], help=f"some of {rows}; add :N for N ranks")
        option("--collectives", type=choice_of(*COLLECTIVES), default="all-reduce", help="or all")
        option(
            "--types", type=choice_of(*TYPE_SIZES), default="float32", help="or bfloat16, or all"
        )
        option("--sizes", type=words, default=[], help="as in 8,1K,16M (default: the row's)")
        option("--rounds", type=positive, default=rounds, help="turns, of which the median counts")
        option("--timeout", type=positive, default=limit, help="seconds for one program's turn")
        option("--out", type=Path, default=TARGET / "bench", help=f"gets {mode}.md, .json and .svg")
        option("--shared-network", action="store_true", help="make no network namespace")
    return parser.parse_args()


class Session:
    """Writes the report after every case, so that an interrupted session keeps what it has."""

    def __init__(self, arguments: argparse.Namespace, machine: str) -> None:
        self.arguments = arguments
        load = os.getloadavg()[0]
        self.machine = f"{machine}; rounds: {arguments.rounds}; load average before: {load:.1f}"
        print(f"{self.machine}.\n", flush=True)
        self.comparisons: list[Comparison] = []
        self.skipped: list[str] = []
        # Rows that differ only in allfold's buffers share the peers' runs.
        self.done: dict[tuple[int, str], Outcome] = {}

    def measure(self, case: Case, contenders: list[Contender]) -> Comparison:
        comparison = Comparison(case, [Series(contender) for contender in contenders])
        for turn, series in itertools.product(range(self.arguments.rounds), comparison.series):
            key = (turn, repr(series.contender))
            if series.error:
                continue
            if key not in self.done:
                print(f"{case.title}: {series.contender.name}", file=sys.stderr, flush=True)
                self.done[key] = run(series.contender, case.sizes, self.arguments.timeout)
            series.rounds.append(self.done[key])
        return comparison

    def add(self, comparison: Comparison) -> None:
        self.comparisons.append(comparison)
        self.save()
        print("\n".join(report.table(comparison)), flush=True)

    def skip(self, case: Case, reason: str) -> None:
        self.skipped.append(f"{case.title}: {reason}")
        self.save()
        print(f"Not run: {self.skipped[-1]}.\n", flush=True)

    def save(self) -> None:
        results = (self.machine, self.comparisons, self.skipped)
        for suffix, content in (
            ("md", report.markdown(*results)),
            ("json", report.to_json(*results)),
            ("svg", plot.svg(self.comparisons)),
        ):
            (self.arguments.out / f"{self.arguments.mode}.{suffix}").write_text(content, "utf-8")


def compare_on_host(arguments: argparse.Namespace, cases: list[Case], folder: Path) -> Session:
    mpis = arguments.mpi or []
    host = Host(arguments.allfold, arguments.library, mpis, arguments.seconds, folder)
    session = Session(arguments, host.description)
    for case in cases:
        if obstacle := host.obstacle(case):
            session.skip(case, obstacle)
        else:
            session.add(session.measure(case, host.contenders(case)))
    return session


def compare_on_gpu(arguments: argparse.Namespace, cases: list[Case], folder: Path) -> Session:
    gpu = Gpu(arguments.library, arguments.nccl, arguments.program, arguments.timeout, folder)
    session = Session(arguments, gpu.description)
    for mps, group in itertools.groupby(cases, lambda case: case.setting != "no-mps"):
        with gpu.mps() if mps else contextlib.nullcontext():
            for case in group:
                comparison = session.measure(case, gpu.contenders(case))
                if mps and comparison.ratios and not gpu.used_mps():
                    raise OSError("the programs ran, but not under MPS")
                session.add(comparison)
    return session


def main() -> bool:
    arguments = parse_arguments()
    sizes = tuple(map(parse_size, arguments.sizes))
    cases = [
        Case(setting, ranks, collective, type_name, sizes or SETTINGS[setting].sizes)
        for setting, ranks in parse_rows(arguments.rows, arguments.mode)
        for collective in arguments.collectives
        for type_name in arguments.types
    ]
    if not arguments.shared_network:
        isolate()
    arguments.out.mkdir(parents=True, exist_ok=True)
    # As exceptions, these end the running program and the MPS daemon too.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    compare = compare_on_host if arguments.mode == "host" else compare_on_gpu
    with tempfile.TemporaryDirectory() as folder:
        comparisons = compare(arguments, cases, Path(folder)).comparisons
    return bool(comparisons) and not any(it.error for case in comparisons for it in case.series)


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"compare.py: {error}")
