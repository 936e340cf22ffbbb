#!/usr/bin/env python3
"""Times a DistributedDataParallel step that is bound by communication.

    allfold run -n 2 -- python3 ddp_step.py allfold cpu     # or gloo
    allfold run -n 2 -- allfold exec -- python3 ddp_step.py nccl cuda

The model is 8 layers of 2048 x 2048. Prints the median of 5 rounds, on the slowest rank.
"""

import argparse
import importlib
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

LAYERS, WIDTH, ROUNDS = 8, 2048, 5
# A CPU needs a small batch for communication to dominate, and fewer steps to fill a round.
BATCH = {"cuda": 256, "cpu": 1}
STEPS = {"cuda": 20, "cpu": 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["nccl", "gloo", "allfold"])
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--floor", action="store_true", help="exchange no gradients")
    args = parser.parse_args()
    if args.backend == "allfold":
        importlib.import_module("allfold.torch")
    dist.init_process_group(args.backend)
    if args.device == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    torch.set_num_threads(1)
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = torch.nn.parallel.DistributedDataParallel(
        layers.to(args.device), gradient_as_bucket_view=True
    )
    if args.floor:
        model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(BATCH[args.device], WIDTH, device=args.device)

    def largest(value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64, device=args.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return float(tensor.item())

    def checksum() -> float:
        return float(layers[0].weight.double().sum().item())

    def timed_round() -> float:
        start = time.perf_counter()
        for _ in range(STEPS[args.device]):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        checksum()  # Waits for the GPU.
        return largest((time.perf_counter() - start) / STEPS[args.device])

    timed_round()
    seconds = statistics.median(timed_round() for _ in range(ROUNDS))
    if not args.floor and largest(checksum()) != -largest(-checksum()):
        raise SystemExit("the ranks' weights differ")
    if dist.get_rank() == 0:
        print(f"step_ms {1000 * seconds:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
