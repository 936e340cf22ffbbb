"""PyTorch's operations, each as one or a few of allfold's calls.

PyTorch passes lists of one tensor where it once allowed several GPUs in a process, and the methods'
names differ between its releases.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._calls import integer
from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError
from .._join import init
from . import _messages
from ._mailbox import UNTAGGED, Part
from ._overloads import overloaded
from ._place import Place
from ._runner import Issue, Runner
from ._staging import Staging, operator_name, reduction
from ._tracing import uncompiled
from ._work import DoneWork, Works

# From this size on, an uneven call on a list's own tensors beats an even one on a copy of them all.
_LONG_PART_BYTES = 128 << 10
_NO_TIME = timedelta(0)
_ALL_REDUCE_OPTIONS, _SUM = (
    torch._C._distributed_c10d.AllreduceOptions,
    dist.ReduceOp(dist.ReduceOp.SUM),
)


@uncompiled
class Operations:
    """One backend for CPU and CUDA tensors. A subclass adds one of PyTorch's classes as a base."""

    @classmethod
    def join(cls, store: Any, rank: int, place: Place, timeout: timedelta) -> Any:
        """Meets the group's other ranks."""
        size, near = len(place.ranks), _is_on_one_machine(rank, place)
        try:
            world = init(store, rank, size, one_machine=near, timeout=timeout)
            return cls(world, place, timeout)
        except Error as error:
            place.explain(error)
            raise

    def __init__(self, world: Communicator, place: Place, timeout: timedelta) -> None:
        super().__init__(world.rank, world.size)  # type: ignore[call-arg]
        self.place, self._world, self._timeout = place, world, timeout
        self._rank, self._size = world.rank, world.size
        self._runner = Runner(world, place, timeout)
        self._coalesced: list[dist.Work] | None = None

    # Reductions.

    def allreduce(self, *args: Any, **kwargs: Any) -> dist.Work:
        """A blocking sum of a plain CPU tensor is the commonest call, and goes straight through."""
        if len(args) == 2 and not kwargs:
            tensors, opts = args
            if (
                type(opts) is _ALL_REDUCE_OPTIONS
                and not opts.asyncOp
                and type(tensors) is list
                and len(tensors) == 1
                and opts.timeout < _NO_TIME
                and opts.reduceOp == _SUM
                and self._runner.sum_at_once(tensors[0])
            ):
                return DoneWork(tensors)
        return self._any_all_reduce(*args, **kwargs)

    @functools.partial(overloaded, name="allreduce")
    def _any_all_reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        tensor = _only(tensors)
        if not tensor.is_sparse:
            return self._all_reduce(tensors, opts)
        if operator_name(opts.reduceOp) != "SUM":
            raise InvalidArgumentError("sparse tensors can only be summed")
        return self._note(_messages.sum_sparse(self._runner, tensor))

    allreduce_sparse = allreduce

    @overloaded
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        return self._all_reduce(tensors, opts)

    def _all_reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        def issue(staging: Staging) -> None:
            for tensor in tensors:
                self._world.all_reduce(staging.write(tensor), **reduction(opts.reduceOp))

        return self._run("all_reduce", issue, [], tensors, opts)

    @overloaded
    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        (tensor,), root = tensors, opts.rootRank

        def issue(staging: Staging) -> None:
            stage = staging.write if root == self._rank else staging.read
            self._world.reduce(stage(tensor), root=root, **reduction(opts.reduceOp))

        return self._run("reduce", issue, [], tensors, opts)

    @overloaded
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> dist.Work:
        (output,), (parts,) = outputs, inputs

        def issue(staging: Staging) -> None:
            how, out = reduction(opts.reduceOp), staging.write(output)
            if self._suit_an_even_call(parts):
                self._world.reduce_scatter(staging.read_all(parts), out, **how)
            else:
                self._world.reduce_scatter_uneven(self._inputs(staging, parts, out), out, **how)

        return self._run("reduce_scatter", issue, parts, outputs, opts)

    @overloaded
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        def issue(staging: Staging) -> None:
            for output, whole in zip(outputs, inputs):
                buffers = staging.read(whole), staging.write(output)
                self._world.reduce_scatter(*buffers, **reduction(opts.reduceOp))

        return self._run("reduce_scatter", issue, inputs, outputs, opts)

    @overloaded
    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _reduce_scatter_base = reduce_scatter_single

    # Moving data.

    @overloaded
    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        (tensor,), root = tensors, opts.rootRank

        def issue(staging: Staging) -> None:
            stage = staging.read if root == self._rank else staging.write
            self._world.broadcast(stage(tensor), root=root)

        return self._run("broadcast", issue, [], tensors, opts)

    @overloaded
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        return self._all_gather([_only(outputs)], [_only(inputs)], opts)

    def _all_gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        def issue(staging: Staging) -> None:
            for parts, tensor in zip(outputs, inputs):
                if self._suit_an_even_call(parts):
                    self._world.all_gather(staging.read(tensor), staging.write_all(parts))
                else:
                    self._world.all_gather_uneven(*self._gathering(staging, tensor, parts))

        return self._run(
            "all_gather", issue, inputs, [part for parts in outputs for part in parts], opts
        )

    @overloaded
    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        return self._all_gather([list(parts) for parts in zip(*by_rank)], inputs, opts)

    @overloaded
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        def issue(staging: Staging) -> None:
            for whole, tensor in zip(outputs, inputs):
                self._world.all_gather(staging.read(tensor), staging.write(whole))

        return self._run("all_gather", issue, inputs, outputs, opts)

    @overloaded
    def all_gather_single(self, whole: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self.all_gather_single_coalesced([whole], [tensor], opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _allgather_base = all_gather_single

    @overloaded
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        (tensor,), parts = inputs, outputs[0] if opts.rootRank == self._rank else []

        def issue(staging: Staging) -> None:
            source, out = self._gathering(staging, tensor, parts)
            self._world.gather_uneven(source, out, root=opts.rootRank)

        return self._run("gather", issue, inputs, parts, opts)

    def gather_single(self, whole: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        results = [whole] if opts.rootRank == self._rank else []

        def issue(staging: Staging) -> None:
            out = staging.write(whole) if results else None
            self._world.gather(staging.read(tensor), out, root=opts.rootRank)

        return self._run("gather", issue, [tensor], results, opts)

    @overloaded
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        (tensor,), parts = outputs, inputs[0] if opts.rootRank == self._rank else []

        def issue(staging: Staging) -> None:
            out = staging.write(tensor)
            self._world.scatter_uneven(self._inputs(staging, parts, out), out, root=opts.rootRank)

        return self._run("scatter", issue, parts, outputs, opts)

    @overloaded
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        def issue(staging: Staging) -> None:
            sources = [staging.read(tensor) for tensor in inputs]
            self._world.all_to_all_uneven(sources, staging.write_apart(outputs))

        return self._run("all_to_all", issue, inputs, outputs, opts)

    @overloaded
    def all_to_all_single(
        self,
        output: Tensor,
        whole: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> dist.Work:
        def issue(staging: Staging) -> None:
            source, out = staging.read(whole), staging.write(output)
            if not output_rows and not input_rows:
                self._world.all_to_all(source, out)
            else:
                sent, received = self._counts(source, input_rows), self._counts(out, output_rows)
                source = staging.read_apart(source, [out], None)
                self._world.all_to_all_uneven(source, out, counts=sent, out_counts=received)

        return self._run("all_to_all", issue, [whole], [output], opts)

    alltoall_base = all_to_all_single

    @overloaded
    def barrier(self, opts: Any) -> dist.Work:
        # Programs written for NCCL take a barrier to come after the GPU's work too.
        self._runner.wait_for_gpu()
        if self._world.gpu is not None:
            torch.cuda.current_stream(self._world.gpu).synchronize()
        work = self._run("barrier", lambda _: self._world.barrier(), [], [], opts)
        if not opts.asyncOp:
            self._runner.catch_up()
        return work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        # C++ passes options.
        limit = getattr(timeout, "timeout", timeout)
        limit = self._timeout if limit is None or limit < _NO_TIME else limit
        _messages.monitored_barrier(self._runner, limit, wait_all_ranks)

    # Sends and receives. GPUs match a pair's in order, so only those with tag 0 take that way.

    @overloaded
    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        tensor, peer = _only(tensors), integer(peer, "dst", 0, self._size)
        if not tensor.is_cuda or peer == self._rank or _tag(tag) != UNTAGGED:
            return self._note(self._runner.send(tensor, peer, _tag(tag), "send"))

        def issue(staging: Staging) -> None:
            self._world.send(staging.read(tensor), peer)

        run = self._runner.run
        return self._note(run("send", issue, [], tensors, overlap=True, stream=("to", peer)))

    @overloaded
    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._receive(_only(tensors), integer(peer, "src", 0, self._size), tag, "recv")

    @overloaded
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._receive(_only(tensors), None, tag, "recvAnySource")

    def _receive(self, tensor: Tensor, peer: int | None, tag: int, title: str) -> dist.Work:
        if not tensor.is_cuda or _tag(tag) != UNTAGGED:
            return self._note(self._runner.receive(tensor, peer, _tag(tag), title))
        return self._note(self._runner.receive_on_gpu(tensor, peer, title))

    # The group itself.

    def start_coalescing(self, device: torch.device | None = None) -> None:
        """No operation holds up another, so they start at once and are only waited for together."""
        self._coalesced = []

    def end_coalescing(self, device: torch.device | None = None) -> dist.Work:
        works, self._coalesced = self._coalesced, None
        return Works(works or [])

    def getBackendName(self) -> str:
        return "allfold"

    def set_timeout(self, timeout: timedelta) -> None:
        if _limit(timeout) is None:
            raise InvalidArgumentError(f"the timeout is {timeout}, and must be positive")
        self._timeout = timeout
        self._runner.set_timeout(timeout)

    _set_default_timeout = set_timeout

    # PyTorch asks for the next three when it has been given ``device_id``.
    supports_splitting = True

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._world._native.attach_gpu(device.index)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A subgroup's members meet through the store, so the other ranks have nothing to do."""

    def shutdown(self) -> None:
        self._runner.close()

    def abort(self) -> None:
        self._runner.abort()
        self._runner.close()

    def _run(
        self, title: str, issue: Issue, inputs: list[Tensor], results: list[Tensor], opts: Any
    ) -> dist.Work:
        overlap, limit = opts.asyncOp, _limit(opts.timeout)
        work = self._runner.run(title, issue, inputs, results, overlap=overlap, limit=limit)
        return self._note(work)

    def _note(self, work: dist.Work) -> dist.Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _suit_an_even_call(self, parts: Sequence[Tensor]) -> bool:
        """The even calls have algorithms for small blocks and for many hosts, but need a copy."""
        if len(parts) != self._size:
            raise InvalidArgumentError(f"there are {len(parts)} tensors for {self._size} ranks")
        is_worth_a_copy = parts[0].is_cuda or parts[0].nbytes < _LONG_PART_BYTES
        return is_worth_a_copy and len({part.numel() for part in parts}) == 1

    def _gathering(
        self, staging: Staging, tensor: Tensor, parts: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The input and the outputs of a call that gathers `tensor` into `parts`."""
        outs = staging.write_apart(parts)
        own = outs[self._rank] if self._rank < len(outs) else None
        return staging.read_apart(tensor, outs, own), outs

    def _inputs(self, staging: Staging, parts: Sequence[Tensor], out: Tensor) -> list[Tensor]:
        """The inputs of a call that scatters `parts` into `out`."""
        return [
            staging.read_apart(part, [out], out if peer == self._rank else None)
            for peer, part in enumerate(parts)
        ]

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        rows = rows or [len(tensor) // self._size] * self._size
        if sum(rows) != len(tensor) or min(rows) < 0:
            raise InvalidArgumentError(f"{len(tensor)} rows cannot be split as {rows}")
        row = math.prod(tensor.shape[1:])
        return [count * row for count in rows]


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"each rank gives one tensor, not a list of {len(items)}")
    return items[0]


def _is_on_one_machine(rank: int, place: Place) -> bool:
    """Whether the job is the launcher's, and the launcher says that all of it is here."""
    size = dist.get_world_size() if dist.is_initialized() else len(place.ranks)
    said = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    return said == [str(place.ranks[rank]), str(size), str(size)]


def _tag(tag: int) -> tuple[int, int]:
    return Part.PROGRAM, integer(tag, "tag", -(2**63), 2**63)


def _limit(timeout: timedelta | None) -> timedelta | None:
    """PyTorch writes "none of its own" as a negative time, or zero."""
    return timeout if timeout is not None and timeout > _NO_TIME else None
