"""A communicator's life: making others from it, waiting for it, and ending it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from . import _native
from ._calls import integer
from ._errors import InvalidArgumentError
from ._objects import ObjectCalls
from ._window import Window


def as_bytes(value: object, name: str) -> bytes:
    """The argument called `name`, which is a secret and so is never shown."""
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise InvalidArgumentError(f"{name} is of type {type(value).__name__}, not bytes")
    return bytes(value)


class Communicator(ObjectCalls):
    """One rank of a group that makes collective calls together. `allfold.init` gives one.

    Every rank makes the same collective calls in the same order. Arrays are contiguous NumPy,
    PyTorch or CuPy arrays, bytes, or others that offer DLPack, an array interface or the buffer
    protocol, and are never copied. Only their numbers of elements matter, not their shapes.

    A call on host arrays returns when it is done. It releases the GIL, and Ctrl-C ends it by
    aborting the communicator. A call on GPU arrays is queued on their library's current stream, and
    `wait` or a later call reports its failure.

    ``op`` is "sum", "prod", "min", "max", "avg", or for integers and booleans "and", "or" or "xor".
    With ``scale``, which every rank or none must give, a sum first multiplies this rank's elements
    by it.
    """

    def __init__(self, native: _native.Communicator) -> None:
        super().__init__(native)
        self._windows: set[Window] = set()

    def window(self, array: Any) -> Window:
        """Makes `array` this rank's part of a new window. Every rank calls it.

        The parts may differ in length. It lasts until it or the communicator is closed.
        """
        return Window(self._native, array, self._windows)

    def counters(self) -> dict[str, Any]:
        """This rank's totals since it joined, as ``allfold status --json`` has them."""
        counters: dict[str, Any] = json.loads(self._native.counters())
        return counters

    def wait(self) -> None:
        """Waits for the queued GPU calls, and raises the communicator's error if it has one."""
        self._native.wait()

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Makes one communicator for each `color`, ordered by `key` and then by rank here.

        Every rank calls it. One whose color is None gets None.
        """
        color = None if color is None else integer(color, "color", 0, 2**32)
        child = self._native.split(color, integer(key, "key", -(2**31), 2**31))
        return None if child is None else Communicator(child)

    def duplicate(self) -> Communicator:
        """Makes another communicator of the same ranks, with an order of calls of its own."""
        child = self.split(0)
        assert child is not None
        return child

    def shrink(self, excluded: Iterable[int]) -> Communicator:
        """Makes a communicator of all ranks but the `excluded`. All the others call it.

        It works after a failure, so the survivors of a `RemoteError` can carry on.
        """
        ranks = [self._member(rank, "an excluded rank") for rank in excluded]
        return Communicator(self._native.shrink(ranks))

    def recover(self) -> tuple[Communicator, list[int]]:
        """Aborts, agrees on who is gone, and returns the survivors' communicator and that list.

        Every living rank calls it. It outlasts further deaths, and leaves out ranks that do not
        call it within the timeout.

        Raises:
            NoQuorumError: Other ranks may have gone on without this one.
        """
        survivors, gone = self._native.recover()
        return Communicator(survivors), gone

    def grow_id(self) -> bytes:
        """Makes the id that new ranks give `allfold.init` to join the next `grow`.

        One rank calls it. The id is a secret, serves once, and replaces this rank's earlier one.
        """
        return self._native.grow_id()

    def grow(self, size: int, id: bytes | None = None) -> Communicator:
        """Makes a communicator of `size` ranks: these, and new ones with the numbers that follow.

        Every rank calls it. The one that made `id` gives it, and the others may. It succeeds on
        all living ranks or on none, and this communicator goes on unless one of its own is lost.
        """
        size = integer(size, "size", 1, 2**31)
        return Communicator(self._native.grow(size, None if id is None else as_bytes(id, "id")))

    def suspend(self) -> None:
        """Gives back its GPU and pinned memory. Every rank calls it, and later `resume`."""
        self._native.suspend()

    def resume(self) -> None:
        """Undoes `suspend`. CUDA graphs from before it can be replayed again."""
        self._native.resume()

    @property
    def is_suspended(self) -> bool:
        """Whether calls are refused until `resume`."""
        return self._native.is_suspended()

    def memory_use(self) -> dict[str, int]:
        """Its bytes of GPU memory: the "suspendable", which `suspend` frees, and "persistent"."""
        return dict(zip(("suspendable", "persistent"), self._native.memory_use()))

    def revoke(self) -> None:
        """Aborts, and lets its kernels end. It can then still be split, shrunk or grown."""
        self._native.revoke()

    def overrule_quorum(self) -> None:
        """Lets a minority shrink or recover. The caller makes sure that no other ranks go on."""
        self._native.overrule_quorum()

    def abort(self) -> None:
        """Ends every call with `AbortedError`, from any thread and with no other rank's help."""
        self._native.abort()

    def close(self) -> None:
        """Waits for queued GPU calls, and leaves. That is no error unless a rank needs us."""
        for window in list(self._windows):
            window.close()
        self._native.close()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Closes it, after reporting how its GPU calls ended, or aborting them on an exception."""
        try:
            if error is not None:
                self.abort()
            elif self.gpu is not None:
                self.wait()
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<allfold.Communicator rank={self.rank} size={self.size} gpu={self.gpu}>"
