"""Sends and receives on the CPU, matched by tag and sender as Gloo and MPI match them.

The library matches a pair's sends and receives in order. So a message is two sends, a header and
the data, and a receive is only posted here: a thread probes the peers that receives are posted for,
and starts the library's receive once a header says what has come. A message that no receive wants
yet, but that is in the way of one, waits in a buffer.
"""

from __future__ import annotations

import bisect
import copy
import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _batch, _native
from .._calls import ABSENT, Kind, describe
from .._communicator import Communicator
from .._errors import AbortedError, DisagreementError, Error, RemoteError, TimeoutError
from ._work import HostWork, PointToPointWork, ProgressThreads


class Part(enum.IntEnum):
    """Whose messages they are. It is the first half of their tag."""

    PROGRAM = 0
    SPARSE = 1
    BARRIER = 2


Tag = tuple[int, int]
"""Which part of the backend a message is for, and a number of that part's own."""
UNTAGGED: Tag = (Part.PROGRAM, 0)


@dataclass(eq=False)
class _Receive:
    work: PointToPointWork
    source: int | None
    tag: Tag
    room: Tensor | None


class _Message:
    """Data that is arriving, or has arrived, in a buffer of its own."""

    def __init__(self, source: int, tag: Tag, data: Tensor, request: _native.Request | None):
        self.source, self.tag, self.data = source, tag, data
        self.is_here = request is None or request.ended_at_once
        self._request, self._lock = request, threading.Lock()
        self._error: Error | None = None

    def wait(self) -> None:
        with self._lock:
            request, self._request = self._request, None
            try:
                if request is not None:
                    request.wait()
            except Error as error:
                self._error = error
            self.is_here = True
        if self._error is not None:
            raise copy.copy(self._error)


class Mailbox:
    """Has a communicator's host sends and receives to itself. Only their waits time out."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._native = communicator, communicator._native
        self._native.set_timeout(float("inf"))
        self._sending, self._receiving = ProgressThreads(), ProgressThreads()
        self._send_lock = threading.Lock()
        self._header = torch.empty(3, dtype=torch.int64, device="cpu")
        # The condition guards the rest.
        self._changed = threading.Condition()
        self._posted: list[_Receive] = []
        self._unclaimed: list[_Message] = []
        self._peers = set(range(communicator.size)) - {communicator.rank}
        self._probed: set[int] = set()
        self._listener: threading.Thread | None = None
        self._is_draining = self._is_aborted = self._is_closed = False

    def send(self, work: PointToPointWork, data: Tensor, peer: int, tag: Tag) -> None:
        """Sends contiguous `data`, which must stay as it is until `work` has ended."""
        if peer == self._communicator.rank:
            with self._changed:
                self._deliver(_Message(peer, tag, _bytes(data).clone(), None))
            work.complete()
            return
        header = torch.tensor([*tag, data.nbytes], dtype=torch.int64, device="cpu")
        with self._send_lock:
            request = self._start(Kind.SEND, peer, header, data)
            work.follow(request.wait)
            if not request.ended_at_once:
                self._sending[peer].add(work)
        if request.ended_at_once:
            work.complete()

    def receive(
        self, work: PointToPointWork, room: Tensor | None, source: int | None, tag: Tag
    ) -> None:
        """Posts a receive from `source`, or from anyone. Without `room`, the data is the result."""
        receive = _Receive(work, source, tag, room)
        with self._changed:
            for message in self._unclaimed:
                if _wants(receive, message.source, message.tag):
                    self._unclaimed.remove(message)
                    self._claim(receive, message)
                    return
            self._posted.append(receive)
            self._fail_the_hopeless()
            self._listen()

    def holds(self, source: int, tag: Tag) -> bool:
        """Whether such a message waits for a receive."""
        with self._changed:
            return any((it.source, it.tag) == (source, tag) for it in self._unclaimed)

    def is_busy(self) -> bool:
        """Whether data is on its way."""
        return self._sending.is_busy() or self._receiving.is_busy()

    def abort(self) -> None:
        """Ends every send and receive with an error."""
        self._communicator.abort()
        with self._changed:
            self._is_aborted = True
            self._fail(lambda _: AbortedError("the group was aborted"))

    def close(self, seconds: float) -> None:
        """Withdraws the posted receives, and gives the sends `seconds` to end."""
        with self._changed:
            self._fail(lambda _: AbortedError("the group was destroyed before a message came"))
            # Ranks that close with sends to each other would otherwise wait for each other.
            self._is_draining = self._sending.is_busy() and not self._is_aborted
            self._listen()
        is_sent = self._sending.catch_up(seconds)
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._listener is not None:
            self._native.cancel_probe()
            self._listener.join()
        has_ended = is_sent and self._receiving.catch_up(seconds)
        if not has_ended:
            self._communicator.abort()
        self._sending.stop()
        self._receiving.stop()
        self._unclaimed.clear()
        self._communicator.close()
        if not has_ended:
            raise TimeoutError(f"a message was still on its way {seconds:g}s after the group's end")

    def _start(self, kind: Kind, peer: int, *tensors: Tensor) -> _native.Request:
        ends = [(it, ABSENT) if kind is Kind.SEND else (ABSENT, it) for it in tensors]
        calls = [describe(self._native, kind, *pair, rank=peer) for pair in ends]
        return _native.start(_batch.prepare(calls), calls)

    def _wanted(self) -> set[int]:
        sources = {receive.source for receive in self._posted}
        if self._is_draining or None in sources:
            return set(self._peers)
        return self._peers.intersection(sources)

    def _listen(self) -> None:
        """Has the listener probe every peer that is wanted."""
        if self._wanted() <= self._probed:
            return
        if self._listener is None:
            self._listener = threading.Thread(target=self._run, name="allfold-mail", daemon=True)
            self._listener.start()
        elif self._probed:
            self._native.cancel_probe()
        else:
            self._changed.notify()

    def _run(self) -> None:
        latest = 0
        while True:
            with self._changed:
                self._probed = set()
                self._changed.wait_for(lambda: self._is_closed or self._wanted())
                if self._is_closed:
                    return
                self._probed = self._wanted()
                peers = sorted(self._probed)
            # In turn, so that no sender is starved.
            first = bisect.bisect(peers, latest)
            try:
                if (found := self._native.probe(peers[first:] + peers[:first])) is not None:
                    latest, has_sent = found
                    self._take(latest) if has_sent else self._forget(latest)
            except Exception as error:
                self._give_up(error)

    def _take(self, peer: int) -> None:
        self._communicator.receive(self._header, peer)
        part, number, length = self._header.tolist()
        tag = (part, number)
        with self._changed:
            receive = next((it for it in self._posted if _wants(it, peer, tag)), None)
            if receive is not None and receive.room is not None and length <= receive.room.nbytes:
                room = receive.room
                room = room if length == room.nbytes else _bytes(room)[:length]
                request = self._start(Kind.RECEIVE, peer, room)
                self._posted.remove(receive)
                self._end(receive, peer, request.wait, request.ended_at_once)
                return
            data = torch.empty(length, dtype=torch.uint8, device="cpu")
            message = _Message(peer, tag, data, self._start(Kind.RECEIVE, peer, data))
            if not self._deliver(message) and not message.is_here:
                self._receiving[peer].add(HostWork([], message.wait))

    def _deliver(self, message: _Message) -> bool:
        """Gives `message` to the oldest receive that wants it, and says whether there was one."""
        for receive in self._posted:
            if _wants(receive, message.source, message.tag):
                self._posted.remove(receive)
                self._claim(receive, message)
                return True
        self._unclaimed.append(message)
        return False

    def _claim(self, receive: _Receive, message: _Message) -> None:
        room, data = receive.room, message.data

        def finish() -> None:
            message.wait()
            if room is None:
                receive.work.results.append(data)
            elif len(data) <= room.nbytes:
                with torch.inference_mode():
                    _bytes(room)[: len(data)].copy_(data)
            else:
                text = f"rank {message.source} sent {len(data)} bytes to a tensor of {room.nbytes}"
                raise _blaming(DisagreementError(text), message.source)

        self._end(receive, message.source, finish, message.is_here)

    def _end(self, receive: _Receive, peer: int, finish: Callable[[], None], now: bool) -> None:
        receive.work.source = peer
        receive.work.follow(finish)
        if now:
            receive.work.complete()
        else:
            self._receiving[peer].add(receive.work)

    def _forget(self, peer: int) -> None:
        with self._changed:
            self._peers.remove(peer)
            self._fail_the_hopeless()

    def _fail_the_hopeless(self) -> None:
        def reason(receive: _Receive) -> Error | None:
            source = receive.source
            if source is None and not self._peers and self._communicator.size > 1:
                return RemoteError("all other ranks have left or died, and none had sent")
            if source in (None, self._communicator.rank) or source in self._peers:
                return None
            return _blaming(RemoteError(f"rank {source} left or died before it sent"), source)

        self._fail(reason)

    def _give_up(self, error: Exception) -> None:
        """A message may be half taken, so nothing more can be."""
        self._communicator.abort()
        with self._changed:
            self._is_draining = False
            self._fail(lambda _: copy.copy(error))

    def _fail(self, reason: Callable[[_Receive], Exception | None]) -> None:
        for receive in list(self._posted):
            if (error := reason(receive)) is not None:
                self._posted.remove(receive)
                self._end(receive, receive.source or 0, _raising(error), True)


def _wants(receive: _Receive, source: int, tag: Tag) -> bool:
    return receive.tag == tag and receive.source in (None, source)


def _bytes(tensor: Tensor) -> Tensor:
    # A tensor of one element, or none, counts as contiguous with any stride.
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _blaming(error: Error, rank: int | None) -> Error:
    error.rank = rank
    return error


def _raising(error: Exception) -> Callable[[], None]:
    def finish() -> None:
        raise error

    return finish
