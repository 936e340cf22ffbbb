"""Receives of CUDA tensors from any rank.

A GPU's receive names its peer when it is queued, and a sender cannot know that its receiver has
named none. So a thread asks the GPU who has sent, and only then queues the receive. A receive that
names its peer but is posted behind one that does not waits its turn here too.
"""

from __future__ import annotations

import copy
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from .. import _native
from .._communicator import Communicator
from .._errors import AbortedError, RemoteError
from ._work import PointToPointWork

_POLL_SECONDS = 0.0002
# A rank's last message may become visible a little after its goodbye.
_LAST_MESSAGE_SECONDS = 1.0


@dataclass(eq=False)
class _Receive:
    work: PointToPointWork
    source: int | None
    is_due: Callable[[], bool]
    take: Callable[[int], None]


class AnySource:
    """`is_free(peer)` says whether no receive from it is queued, `has_own()` whether this rank has
    sent to itself."""

    def __init__(
        self,
        communicator: Communicator,
        is_free: Callable[[int], bool],
        has_own: Callable[[], bool],
    ) -> None:
        self._communicator, self._is_free, self._has_own = communicator, is_free, has_own
        self._left_at: dict[int, float] = {}
        self._latest = 0
        # The lock guards the rest.
        self._lock = threading.Lock()
        self._posted: list[_Receive] = []
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def is_pending(self) -> bool:
        """Whether a receive that is queued now could take the message of an earlier one."""
        return bool(self._posted)

    def post(
        self,
        work: PointToPointWork,
        source: int | None,
        is_due: Callable[[], bool],
        take: Callable[[int], None],
    ) -> None:
        """Has `take` called with the rank that has sent. It returns when the data is in place.

        `is_due` says whether the receive's stream has come to it. Until then `take` would keep the
        thread from other receives, and a graph on that stream may have a claim to the message.
        """
        with self._lock:
            self._posted.append(_Receive(work, source, is_due, take))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="allfold-any", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Withdraws the receives that have no message yet."""
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not (posted := list(self._posted)):
                    self._thread = None
                    return
            try:
                if self._is_closed:
                    raise AbortedError("the group was destroyed before a message came")
                gpu = cast(int, self._communicator.gpu)
                if not _native.visit_gpu(gpu, functools.partial(self._match, posted)):
                    time.sleep(_POLL_SECONDS)
            except Exception as error:
                for receive in posted:
                    self._end(receive, copy.copy(error))

    def _match(self, posted: list[_Receive]) -> bool:
        """Ends the oldest receive that can be ended, and says whether there was one."""
        own, size = self._communicator.rank, self._communicator.size
        peers = [peer for peer in range(size) if peer != own]
        due = {receive for receive in posted if receive.is_due()}
        free = [peer for peer in peers if self._is_free(peer)]
        senders, now = [own] if self._has_own() else [], time.monotonic()
        for peer, has_sent in self._communicator._native.probe_gpu(free):
            senders.append(peer) if has_sent else self._left_at.setdefault(peer, now)
        # In turn, so that no sender is starved.
        senders.sort(key=lambda peer: (peer - self._latest - 1) % size)
        gone = {it for it in free if now - self._left_at.get(it, now) > _LAST_MESSAGE_SECONDS}
        for receive in posted:
            if receive not in due:
                # Later receives must leave it the messages that it could take.
                senders = [peer for peer in senders if receive.source not in (None, peer)]
                continue
            for peer in senders:
                if receive.source in (None, peer):
                    self._latest = receive.work.source = peer
                    receive.take(peer)
                    self._end(receive, None)
                    return True
            if gone and gone.issuperset(peers if receive.source is None else [receive.source]):
                error = RemoteError("every rank that could send has left, and none had sent")
                error.rank = receive.source
                self._end(receive, error)
                return True
        return False

    def _end(self, receive: _Receive, error: Exception | None) -> None:
        def finish() -> None:
            if error is not None:
                raise error

        with self._lock:
            self._posted.remove(receive)
        receive.work.follow(finish)
        receive.work.complete()
