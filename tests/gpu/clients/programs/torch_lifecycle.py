"""How PyTorch's nccl backend makes and ends communicators, when blocking or non-blocking."""

import os
import sys
import time
from datetime import timedelta

# The watchdog is to abort the communicator but spare the process, and not to wait for a dump.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = "30"

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import transformer
from rank import FOLDER, RANK, SIZE, STORE, check, raises, run_checks, until

GPU = torch.device("cuda", 0)
HALVES = [list(range(first, SIZE, 2)) for first in (0, 1)]
EVERYONE = list(range(SIZE))


def start(name, blocking, **choices):
    if dist.is_initialized():
        dist.destroy_process_group()
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = blocking
    store = f"file://{FOLDER}/{name}"
    dist.init_process_group(
        "nccl", store, rank=RANK, world_size=SIZE, pg_options=options, **choices
    )


def sums_ranks(group, members):
    total = torch.full((1000,), float(RANK), device=GPU)
    dist.all_reduce(total, group=group)
    assert total.tolist() == [sum(members)] * 1000


@check
def eager_init():
    start("first", int(sys.argv[1] == "blocking"), device_id=GPU)
    sums_ranks(None, EVERYONE)
    assert dist.ProcessGroupNCCL.get_runtime_nccl_version() == (2, 27, 7)


@check
def split():
    # Only a process's first default group can be split: for a later one, PyTorch 2.11 indexes an
    # empty list of ranks and crashes before it calls the library.
    sums_ranks(dist.split_group(split_ranks=HALVES), HALVES[RANK % 2])
    # Ranks that are left out take part with no colour.
    group = dist.new_group(EVERYONE[1:])
    if RANK > 0:
        sums_ranks(group, EVERYONE[1:])
    sums_ranks(None, EVERYONE)


@check
def fully_sharded_data_parallel():
    network = FullyShardedDataParallel(transformer.model(GPU), device_id=GPU)
    curve = transformer.losses(network, GPU, RANK, SIZE)
    dist.all_reduce(curve, dist.ReduceOp.AVG)
    alone = transformer.losses(transformer.model(GPU), GPU)
    torch.testing.assert_close(curve, alone, rtol=1e-4, atol=0)


@check
def the_watchdog_aborts_a_stuck_collective():
    start("watchdog", 1)
    group = dist.new_group(timeout=timedelta(seconds=4))
    sums_ranks(None, EVERYONE)
    sums_ranks(group, EVERYONE)
    if RANK == 0:
        tensor, began = torch.ones(1000, device=GPU), time.monotonic()
        dist.all_reduce(tensor, group=group, async_op=True)
        torch.cuda.synchronize()
        assert 3 < time.monotonic() - began < 20 and tensor.isnan().all()
        backend = group._get_backend(GPU)
        until(lambda: backend.get_error() == torch._C._distributed_c10d.ErrorType.TIMEOUT)
        with raises(dist.DistBackendError):
            dist.all_reduce(tensor, group=group)
        STORE.set("aborted", b"")
    STORE.get("aborted")
    sums_ranks(None, EVERYONE)


run_checks()
dist.destroy_process_group()
