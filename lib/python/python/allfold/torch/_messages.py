"""The operations that are made of messages, since no rank knows beforehand what will come."""

from __future__ import annotations

import time
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import DisagreementError, Error, RemoteError, TimeoutError
from ._mailbox import Part
from ._runner import Runner
from ._work import HostWork


def sum_sparse(runner: Runner, tensor: Tensor) -> HostWork:
    """Every rank sends its entries to all, and sums what it gets in the order of the ranks.

    As with Gloo, the entries of a CUDA tensor pass through host memory.
    """
    mine, tag = tensor.detach().coalesce().cpu(), (Part.SPARSE, 0)
    form = f"{mine.dtype} of shape {list(mine.shape)} with {mine.sparse_dim()} sparse dimensions"
    pieces = [torch.tensor(list(form.encode()), dtype=torch.uint8), mine.indices(), mine.values()]
    ranks = range(runner.communicator.size)
    sends = [runner.send(piece, peer, tag) for peer in ranks for piece in pieces]
    receives = [[runner.receive(None, peer, tag) for _ in pieces] for peer in ranks]

    def finish() -> None:
        for work in [*(work for works in receives for work in works), *sends]:
            work.wait()
        indices, values = [], []
        for peer, works in enumerate(receives):
            said, where, what = (work.results[0] for work in works)
            if (theirs := bytes(said.tolist()).decode()) != form:
                error = DisagreementError(f"rank {peer} sums {theirs}, but this rank {form}")
                error.rank = peer
                raise runner.place.explain(error)
            if len(what):
                values.append(what.view(mine.dtype).view(-1, *mine.shape[mine.sparse_dim() :]))
                indices.append(where.view(torch.int64).view(mine.sparse_dim(), len(values[-1])))
        if indices:
            entries = torch.cat(indices, 1), torch.cat(values)
            total = torch.sparse_coo_tensor(*entries, mine.shape, check_invariants=True)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total.coalesce().to(tensor.device))
            if tensor.is_cuda:
                # The caller's streams know nothing of this thread's.
                torch.cuda.current_stream(tensor.device).synchronize()

    span = runner.span("sparse_all_reduce", [tensor])
    return runner.see_through(HostWork([tensor], finish, None, span))


def monitored_barrier(runner: Runner, timeout: timedelta, wait_all_ranks: bool) -> None:
    """Rank 0 hears from all the others, then answers. Programs match on Gloo's words."""
    rank, peers = runner.communicator.rank, range(1, runner.communicator.size)
    nothing, tag = torch.empty(0, device="cpu"), (Part.BARRIER, 0)
    if rank != 0:
        try:
            runner.send(nothing, 0, tag).wait()
            runner.receive(nothing, 0, tag).wait()
        except Error as error:
            raise RemoteError(
                f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank 0, whose error names the culprit: {error}"
            ) from error
    elif not timeout:
        runner.abort()
        raise runner.place.explain(TimeoutError("Rank 0 timed out in monitoredBarrier at once"))
    else:
        deadline = time.monotonic() + timeout.total_seconds()
        works = {peer: runner.receive(nothing, peer, tag) for peer in peers}
        missing = [
            peer
            for peer, work in works.items()
            if not work.done.wait(max(0, deadline - time.monotonic())) or not work.is_success()
        ]
        if missing:
            runner.abort()
            who = (
                f"Ranks {', '.join(map(str, missing))}" if wait_all_ranks else f"Rank {missing[0]}"
            )
            late = TimeoutError(f"{who} failed to pass monitoredBarrier in {timeout}")
            late.rank = missing[0]
            raise runner.place.explain(late)
        for work in [runner.send(nothing, peer, tag) for peer in peers]:
            work.wait()
    runner.catch_up()
