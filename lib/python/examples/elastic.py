"""Training that goes on while workers are killed and replaced, with no restart and no checkpoint.

    python elastic.py --workers 4 --failures 200 --every 2

A step's batch depends only on the step, however many workers share it. So the loss follows that of
an undisturbed run, which is made afterwards for comparison.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import allfold

BATCH = 256
TIMEOUT = 20


class Mailbox:
    """A private folder, through which processes find the job. It holds nothing of the model."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def set(self, key: str, value: Any) -> None:
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.folder / key)

    def get(self, key: str) -> Any:
        deadline = time.monotonic() + TIMEOUT
        while not self.has(key) and time.monotonic() < deadline:
            time.sleep(0.001)
        return pickle.loads((self.folder / key).read_bytes())

    def has(self, key: str) -> bool:
        return (self.folder / key).exists()


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.teacher = torch.randn(32, 8)
        self.model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.losses: list[float] = []

    def step(self, world: allfold.Communicator) -> None:
        """Nothing lasting changes until the all-reduce has succeeded."""
        generator = torch.Generator().manual_seed(len(self.losses))
        inputs = torch.randn(BATCH, 32, generator=generator)[world.rank :: world.size]
        labels = (inputs @ self.teacher).argmax(1)
        loss = nn.functional.cross_entropy(self.model(inputs), labels, reduction="sum") / BATCH
        parameters = list(self.model.parameters())
        parts = [*torch.autograd.grad(loss, parameters), loss.detach()]
        sums = torch.cat([part.flatten() for part in parts])
        world.all_reduce(sums)
        for parameter, gradient in zip(parameters, sums.split([it.numel() for it in parts])):
            parameter.grad = gradient.view_as(parameter)
        self.optimizer.step()
        self.losses.append(sums[-1].item())

    def catch_up(self, world: allfold.Communicator) -> None:
        """A newcomer has nothing, and after a death some ranks may be a step ahead."""
        steps = world.all_gather_objects(len(self.losses))
        if min(steps) < max(steps):
            ours = self.model.state_dict(), self.optimizer.state_dict(), self.losses
            theirs = world.broadcast_object(ours, root=steps.index(max(steps)))
            self.model.load_state_dict(theirs[0])
            self.optimizer.load_state_dict(theirs[1])
            self.losses = theirs[2]


def ask_to_join(mailbox: Mailbox) -> allfold.Communicator:
    """It asks again if the rank that answers dies."""
    while True:
        ticket = os.urandom(8).hex()
        mailbox.set(f"asks-{ticket}", None)
        with contextlib.suppress(allfold.Error, FileNotFoundError):
            grow_id, rank = mailbox.get(f"answer-{ticket}")
            return allfold.init(id=grow_id, rank=rank, size=rank + 1, timeout=TIMEOUT)


def admit(world: allfold.Communicator, mailbox: Mailbox) -> allfold.Communicator:
    """The communicator with one more rank, if a process is asking."""
    request = next(mailbox.folder.glob("asks-*"), None) if world.rank == 0 else None
    if not world.broadcast_object(request is not None, root=0):
        return world
    grow_id = None
    if request is not None:
        grow_id = world.grow_id()
        mailbox.set(request.name.replace("asks", "answer"), (grow_id, world.size))
        request.unlink()
    return world.grow(world.size + 1, grow_id)


def work(mailbox: Mailbox, rank: int | None, size: int, steps: int | None) -> None:
    """Trains for `steps`, or else until it is told to stop. A newcomer has no rank yet."""
    trainer, settled = Trainer(), None
    if rank is None:
        world = ask_to_join(mailbox)
    else:
        world = allfold.init(mailbox, rank, size, one_machine=True, timeout=TIMEOUT)
    while len(trainer.losses) != steps:
        try:
            if world is not settled:
                trainer.catch_up(world)
                members, settled = world.all_gather_objects(os.getpid()), world
                if world.rank == 0:
                    mailbox.set("members", members)
            trainer.step(world)
            if world.broadcast_object(mailbox.has("stop"), root=0):
                break
            world = admit(world, mailbox)
        except allfold.RemoteError:
            world, _ = world.recover()
    if world.rank == 0:
        mailbox.set("losses", trainer.losses)
    world.close()


def run(workers: int, failures: int, every: float, steps: int | None) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        mailbox, alive = Mailbox(folder), {}

        def start(rank: int | None) -> None:
            process = multiprocessing.get_context("fork").Process(
                target=work, args=(mailbox, rank, workers, steps)
            )
            process.start()
            cleanup.callback(process.kill)
            alive[process.pid] = process

        def members(at_least: int) -> list[int]:
            while len(found := [pid for pid in mailbox.get("members") if pid in alive]) < at_least:
                if not all(process.is_alive() for process in alive.values()):
                    sys.exit("a worker has failed by itself")
                time.sleep(0.01)
            return found

        for rank in range(workers):
            start(rank)
        for failure in range(failures):
            time.sleep(every * random.uniform(0.5, 1.5))
            victim = alive.pop(random.choice(members(at_least=3)))
            victim.kill()
            victim.join()
            start(None)
            print(f"failure {failure + 1}: killed process {victim.pid}", flush=True)
        if steps is None:
            members(at_least=workers)
            mailbox.set("stop", None)
        for process in alive.values():
            process.join()
        losses: list[float] = mailbox.get("losses")
        return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4, choices=range(3, 65), metavar="N")
    parser.add_argument("--failures", type=int, default=200)
    parser.add_argument("--every", type=float, default=2, help="seconds between failures")
    args = parser.parse_args()
    torch.set_num_threads(1)
    Trainer()  # PyTorch loads much at an optimizer's first use, and the workers inherit that.
    disturbed = run(args.workers, args.failures, args.every, None)
    calm = run(args.workers, 0, 0, len(disturbed))
    print(f"    step  with {args.failures} failures  undisturbed")
    for step in sorted({(len(calm) - 1) * tenth // 10 for tenth in range(11)}):
        print(f"{step:8} {disturbed[step]:18.6f} {calm[step]:12.6f}")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(disturbed, calm)):.1e}")


if __name__ == "__main__":
    main()
