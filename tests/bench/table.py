#!/usr/bin/env python3
"""Samples every collective, type, operator, rank count, size and alignment on one GPU under MPS.

It prints the peer's time over allfold's, the worst cells first, and their geometric mean. The exit
status is 1 if a run failed or a result was wrong.
"""

from __future__ import annotations

import argparse
import itertools
import random
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cases import COLLECTIVES, GPU_SIZES, size_text
from compare import TARGET, existing, positive
from contender import output_of
from gpu import Gpu
from isolation import isolate

INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
TYPES = (*INTEGERS, "float16", "float32", "float64", "bfloat16", "float8e4m3", "float8e5m2")
OPERATORS = ("sum", "prod", "max", "min", "avg", "premulsum")
REDUCING = ("all-reduce", "reduce", "reduce-scatter")
BATCH = "batch-ms=4"


class Cell(NamedTuple):
    collective: str
    type: str
    operator: str
    bytes: int
    alignment: str

    @classmethod
    def parse(cls, text: str) -> Cell:
        collective, type_name, operator, size, alignment = text.split(",")
        return cls(collective, type_name, operator, int(size), alignment)

    def __str__(self) -> str:
        return ",".join(map(str, self))


def sample(count: int, seed: int) -> list[Cell]:
    """Types and operators matter only to reductions, so those get two of every three cells."""
    places = list(itertools.product(GPU_SIZES, ("aligned", "unaligned")))
    moving = [it for it in COLLECTIVES if it not in REDUCING]
    cells, generator = [], random.Random(seed)
    for share, calls in (
        (count - count // 3, itertools.product(REDUCING, TYPES, OPERATORS)),
        (count // 3, itertools.product(moving, ("uint8", "float32"), ("sum",))),
    ):
        table = [Cell(*call, *place) for call in calls for place in places]
        cells += generator.sample(table, min(share, len(table)))
    return cells


def times(
    gpu: Gpu,
    library: Path,
    ranks: int,
    cells: list[Cell],
    options: Sequence[str] = (BATCH,),
    settings: Mapping[str, str] = {},
    beside: Sequence[Path] = (),
) -> list[float]:
    """For each cell, the time of `library` and then of those `beside` it."""
    command = [gpu.program, library, "processes", str(ranks), *options]
    command += [f"beside={it}" for it in beside]
    command += [f"limit={gpu.limit}", *(f"cell={cell}" for cell in cells)]
    text = output_of(command, {**gpu.environment(ranks, mps=True), **settings})
    micros = re.findall(r"^bytes \d+ median_us ([\d.]+)$", text, re.M)
    if len(micros) != len(cells) * (1 + len(beside)):
        raise OSError(f"{library} gave {len(micros)} times for {len(cells)} cells")
    return list(map(float, micros))


def report(rows: list[tuple[int, Cell, float, float]], target: float, peer: str) -> str:
    rows = sorted(rows, key=lambda row: row[3] / row[2])
    ratios = [theirs / ours for _, _, ours, theirs in rows]
    lines = [
        f"{len(rows)} cells: geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"worst {ratios[0]:.2f}, best {ratios[-1]:.2f}, "
        f"{sum(it < target for it in ratios)} under {target}",
        "",
        f"| Ratio | Ranks | Call | Size | allfold, µs | {peer}, µs |",
        "|--:|--:|---|--:|--:|--:|",
    ]
    for ratio, (ranks, cell, ours, theirs) in zip(ratios, rows):
        operator = f", {cell.operator}" * (cell.collective in REDUCING)
        call = f"{cell.type} {cell.collective}{operator}, {cell.alignment}"
        size = size_text(cell.bytes)
        lines.append(f"| {ratio:.2f} | {ranks} | {call} | {size} | {ours:.1f} | {theirs:.1f} |")
    return "\n".join(lines)


def parser_of_libraries(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    option = parser.add_argument
    option("--library", type=existing, default=str(TARGET / "release/libnccl.so"), help="allfold's")
    option("--nccl", type=existing, required=True, help="NVIDIA's, 2.30 or later")
    option("--program", type=existing, help="nccl_abi_bench, if it is built already")
    return parser


def main() -> None:
    parser = parser_of_libraries(__doc__)
    option = parser.add_argument
    option("--ranks", type=positive, nargs="+", default=[2, 3, 4, 6, 8, 12, 16])
    option("--sample", type=int, default=120, help="cells for each number of ranks")
    option("--cell", type=Cell.parse, action="append", default=[], help="one more, for the program")
    option("--seed", type=int, default=0)
    option("--group", type=positive, help="make each all-reduce as a group of so many")
    option("--queued", action="store_true", help="leave out the time of the host's launches")
    option("--batches", type=positive, default=5, help="turns for each library in a cell")
    option("--rounds", type=positive, default=1, help="runs of the program; the median counts")
    option("--target", type=float, default=1.1, help="count the cells whose ratio is under this")
    option("--timeout", type=positive, default=240, help="seconds for one run of the program")
    option("--shared-network", action="store_true", help="make no network namespace")
    arguments = parser.parse_args()
    if not arguments.shared_network:
        isolate()
    rows = []
    options = [BATCH, f"batches={arguments.batches}"]
    options += [f"group={arguments.group}"] * bool(arguments.group)
    options += ["queued"] * arguments.queued
    with tempfile.TemporaryDirectory() as folder:
        peers = [arguments.nccl]
        gpu = Gpu(arguments.library, peers, arguments.program, arguments.timeout, Path(folder))
        try:
            with gpu.mps():
                for ranks in arguments.ranks:
                    cells = arguments.cell + sample(arguments.sample, 100 * arguments.seed + ranks)
                    rounds = [
                        times(gpu, arguments.library, ranks, cells, options, beside=peers)
                        for _ in range(arguments.rounds)
                    ]
                    both = list(map(statistics.median, zip(*rounds)))
                    if not gpu.used_mps():
                        raise OSError("the programs ran, but not under MPS")
                    rows += zip(itertools.repeat(ranks), cells, both[::2], both[1::2])
        finally:
            if rows:
                print(f"{gpu.description}. {report(rows, arguments.target, *gpu.peers)}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"table.py: {error}")
