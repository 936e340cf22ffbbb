#!/usr/bin/env python3
"""Times the all-reduce of a decoding step under graph replay, on one GPU under MPS.

It also sums batches whose rows are all alike. A library whose sums depend on neither the size of a
batch nor a row's place gives one row of results in all. The exit status is 1 if a run failed, a
result was wrong, or allfold gave more than one such row.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import positive
from contender import output_of
from gpu import Gpu
from isolation import isolate
from table import parser_of_libraries

# What vLLM sets for batch invariance, as far as it concerns one GPU.
PINNED = {
    "NCCL_LAUNCH_MODE": "GROUP",
    "NCCL_MIN_NCHANNELS": "1",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_PROTO": "Simple",
    "NCCL_ALGO": "allreduce:tree",
    "NCCL_NTHREADS": "1",
}


def measure(gpu: Gpu, arguments: argparse.Namespace, ranks: int) -> None:
    row = 2 * arguments.hidden
    sizes = ",".join(str(row * batch) for batch in arguments.batches)
    options = ["type=bfloat16", f"sizes={sizes}", f"row={row}", "graph", "batch-ms=4"]
    ours: list[float] = []
    for name, library, settings in [
        ("allfold", arguments.library, {}),
        ("allfold, pinned", arguments.library, PINNED),
        ("NCCL", arguments.nccl, {}),
        ("NCCL, pinned", arguments.nccl, PINNED),
    ]:
        environment = {**gpu.environment(ranks, mps=True), **settings}
        text = output_of([gpu.program, library, "processes", str(ranks), *options], environment)
        micros = list(map(float, re.findall(r"median_us ([\d.]+)", text)))
        (rows,) = re.findall(r"different_rows (\d+)", text)
        ours = ours or micros
        cells = [f"{time:.1f} ({time / our:.1f})" for time, our in zip(micros, ours)]
        print(f"| {ranks} | {name} | {rows} | {' | '.join(cells)} |", flush=True)
        if library == arguments.library and rows != "1":
            raise OSError("allfold's sums depend on the batch")


def main() -> None:
    parser = parser_of_libraries(__doc__)
    option = parser.add_argument
    option("--ranks", type=positive, nargs="+", default=(2, 4, 8))
    option("--hidden", type=positive, default=4096, help="the bfloat16 elements of a row")
    option("--batches", type=positive, nargs="+", default=(1, 8, 32, 128), help="in rows")
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        gpu = Gpu(arguments.library, [arguments.nccl], arguments.program, 60, Path(folder))
        print(f"{gpu.description}. In µs, and over allfold's time, for so many rows.\n")
        print(f"| Ranks | Library | Different rows | {' | '.join(map(str, arguments.batches))} |")
        print("|--:|---|" + "--:|" * (1 + len(arguments.batches)))
        with gpu.mps():
            for ranks in arguments.ranks:
                measure(gpu, arguments, ranks)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"decode.py: {error}")
