"""`allfold status` on a PyTorch job that knows nothing of allfold, eager and in graph replays."""

import json
import os
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

from rank import FOLDER, RANK, SIZE, check, run_checks

ALLFOLD = Path(os.environ["LD_PRELOAD"]).with_name("allfold")
device = torch.device("cuda", 0)
dist.init_process_group("nccl", f"file://{FOLDER}/store", rank=RANK, world_size=SIZE)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256, device=device))
inputs = torch.ones(8, 256, device=device)


def straggler(step, late_rank, steps):
    """What the command says after so many steps, for which one rank is 100 ms late."""
    for _ in range(steps):
        time.sleep(0.11 if RANK == late_rank else 0.01)
        step()
        torch.cuda.synchronize()
    command = [ALLFOLD, "status", str(os.getpid())]
    print(subprocess.check_output(command, text=True))
    communicators = json.loads(subprocess.check_output([*command, "--json"]))["communicators"]
    return [
        (it["straggler"], round(it["late_seconds"], 1))
        for it in communicators
        if it["late_seconds"]
    ]


def train():
    model(inputs).sum().backward()


@check
def a_healthy_job_has_no_straggler():
    assert straggler(train, None, 100) == []


@check
def a_slow_rank_is_named():
    assert straggler(train, 1, 30) == [(1, 0.1)]


@check
def a_slow_rank_is_named_in_graph_replays():
    group, graph = dist.new_group(), torch.cuda.CUDAGraph()
    dist.all_reduce(inputs, group=group)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        dist.all_reduce(inputs, dist.ReduceOp.MAX, group=group)
    assert straggler(graph.replay, SIZE - 1, 40) == [(SIZE - 1, 0.1)]


run_checks()
dist.destroy_process_group()
