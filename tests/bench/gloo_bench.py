"""Times and checks a collective on PyTorch's Gloo backend, the way mpi_bench.c does.

    allfold run -n 2 -- python gloo_bench.py COLLECTIVE TYPE SECONDS BYTES...

Gloo's all-reduce, reduce and broadcast work in place, and are timed so: no copy is added.
Output, one line per size: bytes min_us median_us samples
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

BATCH_SECONDS = 200e-6
MIN_SAMPLES = 7
WARM_UP_BATCHES = 3


def sample(call: Callable[[], object], calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def bench(collective: str, dtype: torch.dtype, budget: float, size: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    before = (rank - 1) % ranks
    in_blocks = ranks if collective in ("reduce-scatter", "all-to-all") else 1
    out_blocks = ranks if collective in ("all-gather", "all-to-all") else 1
    unit = dtype.itemsize * max(in_blocks, out_blocks)
    count = max(size // unit, 1)
    # Zeros stay zeros under repeated sums in place.
    source = torch.zeros(in_blocks * count, dtype=dtype)
    in_place = collective in ("all-reduce", "reduce", "broadcast")
    result = source if in_place else torch.full((out_blocks * count,), -1, dtype=dtype)

    def send_receive() -> None:
        for request in [dist.irecv(result, before), dist.isend(source, (rank + 1) % ranks)]:
            assert request is not None
            request.wait()

    functions: dict[str, Callable[[], object]] = {
        "all-reduce": lambda: dist.all_reduce(source),
        "reduce": lambda: dist.reduce(source, 0),
        "broadcast": lambda: dist.broadcast(source, 0),
        "all-gather": lambda: dist.all_gather_into_tensor(result, source),
        "reduce-scatter": lambda: dist.reduce_scatter_tensor(result, source),
        "all-to-all": lambda: dist.all_to_all_single(result, source),
        "send-receive": send_receive,
    }
    call, calls = functions[collective], 1
    for _ in range(WARM_UP_BATCHES):
        calls = max(calls, 1 + int(BATCH_SECONDS / sample(call, calls)))
    samples: list[float] = []
    while len(samples) < MIN_SAMPLES or sum(samples) * calls < budget:
        samples.append(sample(call, calls))

    def block(owner: int, index: int) -> torch.Tensor:
        """Integers so small that their sum is exact in any order."""
        period = (torch.arange(1021) + owner + 3 * index) % (256 // ranks + 1)
        return period.to(dtype).repeat(count // 1021 + 1)[:count]

    source.copy_(torch.cat([block(rank, index) for index in range(in_blocks)]))
    call()
    owners = {"broadcast": [0], "send-receive": [before]}.get(collective, list(range(ranks)))
    blocks = torch.stack([block(owner, rank % in_blocks) for owner in owners])
    expected = blocks.sum(0) if "reduce" in collective else blocks.flatten()
    if (collective != "reduce" or rank == 0) and not torch.equal(result, expected):
        sys.exit(f"rank {rank}: wrong result at {size} bytes")
    samples.sort()
    if rank == 0:
        best, median = samples[0] * 1e6, samples[len(samples) // 2] * 1e6
        print(f"{count * unit} {best:.3f} {median:.3f} {len(samples)}", flush=True)


def main(collective: str, type_name: str, seconds: str, *sizes: str) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) >= int(os.environ["WORLD_SIZE"]):
        os.sched_setaffinity(0, {cpus[int(os.environ["RANK"])]})
        # Gloo's threads share the rank's CPU: this keeps them from preempting each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for size in sizes:
        bench(collective, getattr(torch, type_name), float(seconds), int(size))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
