"""Runs one process group's operations: on the caller's thread, a progress thread, or a stream."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from .. import _batch, _native
from .._calls import _OPERATORS, _TYPES, Call, Kind
from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError, InvalidUsageError, TimeoutError
from ._any_source import AnySource
from ._mailbox import UNTAGGED, Mailbox, Tag
from ._place import Place
from ._staging import Staging
from ._tracing import Span, is_profiling
from ._work import DoneWork, GpuWork, HostWork, PointToPointWork, ProgressThreads

Issue = Callable[[Staging], object]
"""Makes an operation's calls on a communicator. They are collected, and start together."""

_SUMMED = {getattr(torch, name): code for name, code in _TYPES.items()}
_POLL_SECONDS = 0.0002
_ALL_REDUCE, _SUM = int(Kind.ALL_REDUCE), _OPERATORS["sum"]


class Runner:
    """On a GPU, collectives share the stream None. Each peer and direction has its own."""

    def __init__(self, communicator: Communicator, place: Place, timeout: timedelta) -> None:
        self.communicator, self.place = communicator, place
        self.started = 0
        self._mailbox = Mailbox(communicator.duplicate())
        self._progress = ProgressThreads()
        self._streams: dict[Hashable, torch.cuda.Stream] = {}
        has_own = functools.partial(self._mailbox.holds, communicator.rank, UNTAGGED)
        self._any_source = AnySource(communicator, self._has_no_receive, has_own)
        self._process, self._is_open = os.getpid(), True
        self.set_timeout(timeout)
        atexit.register(self._at_exit)

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the group's timeout."""
        self.seconds = min(timeout.total_seconds(), threading.TIMEOUT_MAX)
        self.communicator._native.set_timeout(self.seconds)

    def run(
        self,
        title: str,
        issue: Issue,
        inputs: list[torch.Tensor],
        results: list[torch.Tensor],
        *,
        overlap: bool,
        limit: timedelta | None = None,
        stream: Hashable = None,
    ) -> dist.Work:
        """Starts an operation. Unless it is to `overlap`, it is done in line with the caller."""
        self.started += 1
        tensors = [*inputs, *results]
        try:
            if tensors and tensors[0].is_cuda:
                event = torch.profiler.record_function if is_profiling() else contextlib.nullcontext
                with event(f"{self.place.backend}:{title}"):
                    return self._on_gpu(issue, tensors, results, overlap, limit, stream)
            staging, calls = _collect(issue)
            if not overlap and limit is None and not is_profiling():
                _native.run(_batch.prepare(calls))
                staging.finish()
                return DoneWork(results)
            request = _native.start(_batch.prepare(calls), calls)
        except Error as error:
            self.fail(error)
            raise

        def finish() -> None:
            self._wait(request, limit)
            staging.finish()

        work = HostWork(results, finish, self.fail, self.span(title, inputs or results))
        if overlap:
            return self.see_through(work)
        if limit is not None:
            self.catch_up()
        work.complete()
        work.wait()
        return work

    def sum_at_once(self, tensor: torch.Tensor) -> bool:
        """Sums a tensor in place if it needs no staging, and says whether it did."""
        if not (
            type(tensor) is torch.Tensor
            and (code := _SUMMED.get(tensor.dtype)) is not None
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and not is_profiling()
        ):
            return False
        self.started += 1
        native, at = self.communicator._native, tensor.data_ptr()
        try:
            _native.run([(native, _ALL_REDUCE, at, at, tensor.numel(), code, _SUM, None, 0, None)])
        except Error as error:
            self.fail(error)
            raise
        return True

    def see_through(self, work: HostWork) -> HostWork:
        """Has `work` completed after the collectives that were started before it."""
        self._progress[None].add(work)
        return work

    def catch_up(self) -> None:
        """Waits until the collectives that were started on the CPU have their results in place."""
        self._progress.catch_up()

    def _wait(self, request: _native.Request, limit: timedelta | None) -> None:
        if limit is None:
            return request.wait()
        # Earlier collectives have ended, so it is this one that the timeout finds waiting.
        self.communicator._native.set_timeout(limit.total_seconds())
        try:
            request.wait()
        finally:
            self.communicator._native.set_timeout(self.seconds)

    def span(self, title: str, tensors: Sequence[torch.Tensor]) -> Span | None:
        """An event for the profiler, if one is running."""
        return Span(f"{self.place.backend}:{title}", tensors) if is_profiling() else None

    def send(self, tensor: torch.Tensor, peer: int, tag: Tag, title: str = "") -> PointToPointWork:
        """Sends a tensor through host memory. With a `title`, the profiler sees that."""
        _refuse_capture(tensor)
        data = Staging().read(tensor).cpu()
        work = self._point_to_point([tensor], None, peer, title)
        self._mailbox.send(work, data, peer, tag)
        return work

    def receive(
        self, tensor: torch.Tensor | None, peer: int | None, tag: Tag, title: str = ""
    ) -> PointToPointWork:
        """Receives from `peer` or anyone. Without a tensor, the result is the bytes that came."""
        _refuse_capture(tensor)
        staging = Staging()
        room = None if tensor is None else staging.copy_back(staging.read(tensor).cpu(), tensor)
        finish: Callable[[], None] = staging.finish
        if tensor is not None and tensor.is_cuda:
            finish = self._aside(finish, tensor.device)
        work = self._point_to_point([] if tensor is None else [tensor], finish, peer, title)
        self._mailbox.receive(work, room, peer, tag)
        return work

    def _aside(self, step: Callable[[], None], device: torch.device) -> Callable[[], None]:
        """`step`, for a thread that must not wait for whatever the program queues meanwhile."""
        # PyTorch deals out a few streams of each priority in turn, and programs use the usual one.
        stream = self._stream(("aside", device), device, priority=-1)

        def run() -> None:
            with torch.cuda.stream(stream):
                step()
            stream.synchronize()

        return functools.partial(_native.visit_gpu, device.index, run)

    def receive_on_gpu(self, tensor: torch.Tensor, peer: int | None, title: str) -> dist.Work:
        """Receives an untagged CUDA tensor from a rank, or from anyone."""

        def queue(peer: int) -> dist.Work:
            if peer == self.communicator.rank:
                return self.receive(tensor, peer, UNTAGGED, title)

            def issue(staging: Staging) -> None:
                self.communicator.receive(staging.write(tensor), peer)

            return self.run(title, issue, [], [tensor], overlap=True, stream=("from", peer))

        if peer is not None and not self._any_source.is_pending():
            return queue(peer)
        _refuse_capture(tensor)
        Staging().read(tensor)  # An unfit tensor is refused here, and not once a message has come.
        self.communicator._native.attach_gpu(tensor.device.index)
        posted = torch.cuda.current_stream(tensor.device).record_event()

        def take(peer: int) -> None:
            with torch.cuda.stream(self._stream(("from", peer), tensor.device)):
                queue(peer).wait(timedelta(seconds=self.seconds))

        work = self._point_to_point([tensor], None, peer, title)
        self._any_source.post(work, peer, posted.query, take)
        return work

    def _has_no_receive(self, peer: int) -> bool:
        stream = self._streams.get(("from", peer))
        return stream is None or bool(stream.query())

    def _stream(self, name: Hashable, device: torch.device, priority: int = 0) -> torch.cuda.Stream:
        if name not in self._streams:
            self._streams[name] = torch.cuda.Stream(device, priority)
        return self._streams[name]

    def _point_to_point(
        self,
        tensors: list[torch.Tensor],
        afterwards: Callable[[], None] | None,
        peer: int | None,
        title: str,
    ) -> PointToPointWork:
        def outlast(done: threading.Event) -> None:
            if not done.wait(self.seconds):
                whom = "any rank" if peer is None else f"rank {peer}"
                error = TimeoutError(
                    f"rank {self.communicator.rank} timed out after {self.seconds:g}s "
                    f"(the timeout that the program set) in {title or 'a message'} with {whom}"
                )
                error.rank = peer
                self.abort()
                raise self.place.explain(error)

        if not self._is_open:
            self._status()
        span = self.span(title, tensors) if title else None
        return PointToPointWork(tensors, afterwards, self.place.explain, span, outlast)

    def fail(self, error: Error) -> Error:
        """Explains a collective's error. The group is then of no use, to its receives either."""
        if isinstance(error, InvalidArgumentError):
            return error
        try:
            self.communicator._native.status()
        except Error:
            self._mailbox.abort()
        return self.place.explain(error)

    def _on_gpu(
        self,
        issue: Issue,
        tensors: list[torch.Tensor],
        results: list[torch.Tensor],
        overlap: bool,
        limit: timedelta | None,
        name: Hashable,
    ) -> GpuWork:
        stream = current = torch.cuda.current_stream(tensors[0].device)
        if overlap:
            stream = self._stream(name, current.device)
            stream.wait_stream(current)
            for tensor in tensors:
                # The allocator must not hand its memory on while our stream is using it.
                tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            staging, calls = _collect(issue)
            _native.run(_batch.prepare(calls))
            staging.finish()
        return GpuWork(results, stream, self._status, self._outlast_gpu, limit)

    def _status(self) -> None:
        try:
            self.communicator._native.status()
        except Error as error:
            self.fail(error)
            raise

    def _outlast_gpu(self, event: torch.cuda.Event, limit: timedelta) -> None:
        """Blocks until an operation on the GPU has ended, and fails the group after `limit`."""
        deadline = time.monotonic() + limit.total_seconds()
        try:
            while not event.query():
                if time.monotonic() > deadline:
                    # The library then names the rank that is late. Until now, other operations
                    # that are under way must keep the group's timeout.
                    self.communicator._native.set_timeout(limit.total_seconds())
                self._status()
                time.sleep(_POLL_SECONDS)
        finally:
            self.communicator._native.set_timeout(self.seconds)

    def wait_for_gpu(self) -> None:
        """Waits for every queued GPU operation, and raises the error if one failed."""
        if self.communicator.gpu is not None:
            self.communicator.wait()
        # Results that went through a stand-in are copied out after the library's part.
        for stream in list(self._streams.values()):
            stream.synchronize()

    def abort(self) -> None:
        """Ends every operation with an error."""
        self.communicator.abort()
        self._mailbox.abort()

    def close(self) -> None:
        """Lets the operations that are under way end, and leaves."""
        atexit.unregister(self._at_exit)
        if not self._is_open or os.getpid() != self._process:
            return
        self._progress.stop()
        self._any_source.close()
        self._is_open = False
        with contextlib.closing(self.communicator):
            self._mailbox.close(self.seconds)

    def _at_exit(self) -> None:
        """A thread that is inside PyTorch as the interpreter shuts down would crash the process."""
        if os.getpid() != self._process:
            return
        if hasattr(sys, "last_value") or self._progress.is_busy() or self._mailbox.is_busy():
            self.abort()
        self.close()


def _refuse_capture(tensor: torch.Tensor | None) -> None:
    if tensor is not None and tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidUsageError(
            "a CUDA graph can hold only sends and receives with tag 0 between two named ranks, "
            "while no receive from any rank is pending: the host matches the others"
        )


def _collect(issue: Issue) -> tuple[Staging, list[Call]]:
    staging = Staging()
    with _batch.collect() as calls, torch.no_grad():
        issue(staging)
    return staging, calls
