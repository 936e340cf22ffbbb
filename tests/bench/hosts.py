#!/usr/bin/env python3
"""Times jobs of several hosts on one GPU under MPS, set apart by NCCL_HOSTID over loopback TCP.

It prints the peer's time over allfold's, for the peer's defaults and for the best of its socket
settings. The exit status is 1 if a run failed or a result was wrong.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import size_text
from compare import positive
from gpu import Gpu
from isolation import isolate
from table import Cell, parser_of_libraries, times

SIZES = (8, 64 << 10, 1 << 20, 16 << 20, 128 << 20)
CALLS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "send-receive")
# The peer's threads for each connection, and its sockets for each of those.
TUNINGS = ((1, 1), (2, 1), (4, 1), (2, 4))


def placement(text: str) -> tuple[int, int]:
    hosts, per_host = map(positive, text.split("x"))
    return hosts, per_host


def settings_of(threads: int, sockets: int) -> dict[str, str]:
    return {"NCCL_SOCKET_NTHREADS": str(threads), "NCCL_NSOCKS_PERTHREAD": str(sockets)}


def measure(gpu: Gpu, arguments: argparse.Namespace, hosts: int, per_host: int) -> list[str]:
    calls = [("all-reduce", "float32")] + [(call, "bfloat16") for call in arguments.calls]
    cells = [Cell(*call, "sum", size, "aligned") for call in calls for size in arguments.sizes]
    options = [f"per-host={per_host}", "batch-ms=8"]
    options += [f"rest-ms={arguments.rest_ms}"] * bool(arguments.rest_ms)
    contenders = [(arguments.library, {}), (arguments.nccl, {})]
    contenders += [(arguments.nccl, settings_of(*it)) for it in TUNINGS if arguments.tuned]
    rounds = [
        [times(gpu, it, hosts * per_host, cells, options, settings) for it, settings in contenders]
        for _ in range(arguments.rounds)
    ]
    medians = [list(map(statistics.median, zip(*runs))) for runs in zip(*rounds)]
    texts = []
    for ours, *theirs in zip(*medians):
        best = f", {min(theirs) / ours:.2f}" * arguments.tuned
        texts.append(f"{theirs[0] / ours:.2f}{best} ({ours:.0f} µs)")
    width = len(arguments.sizes)
    return [
        f"| {hosts} x {per_host} | {type_name} {call} | {' | '.join(texts[at : at + width])} |"
        for at, (call, type_name) in zip(range(0, len(texts), width), calls)
    ]


def main() -> None:
    parser = parser_of_libraries(__doc__)
    option = parser.add_argument
    rows = [(2, 1), (4, 1), (9, 1), (2, 2), (2, 4)]
    option("--rows", type=placement, nargs="+", default=rows, help="as HOSTSxRANKS, such as 2x4")
    option("--calls", choices=(*CALLS, "reduce", "broadcast", "swap"), nargs="*", default=CALLS)
    option("--sizes", type=positive, nargs="+", default=SIZES)
    option("--rounds", type=positive, default=1, help="turns of each contender; the median counts")
    option("--tuned", action="store_true", help="also try the peer's socket settings")
    option("--rest-ms", type=positive, help="time single calls, each after this long a rest")
    option("--timeout", type=positive, default=240, help="seconds for one program's turn")
    option("--shared-network", action="store_true", help="make no network namespace")
    arguments = parser.parse_args()
    if not arguments.shared_network:
        isolate()
    with tempfile.TemporaryDirectory() as folder:
        peers = [arguments.nccl]
        gpu = Gpu(arguments.library, peers, arguments.program, arguments.timeout, Path(folder))
        print(f"{gpu.description}. The time of {', '.join(gpu.peers)} over allfold's.\n")
        print(f"| Hosts x ranks | Call | {' | '.join(map(size_text, arguments.sizes))} |")
        print("|---|---|" + "--:|" * len(arguments.sizes))
        with gpu.mps():
            for row in arguments.rows:
                print(*measure(gpu, arguments, *row), sep="\n", flush=True)
                if not gpu.used_mps():
                    raise OSError("the programs ran, but not under MPS")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"hosts.py: {error}")
