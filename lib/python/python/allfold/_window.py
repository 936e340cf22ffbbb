"""One-sided calls: a rank writes into another's array, which needs no call of that rank's."""

from __future__ import annotations

from typing import Any

from . import _native
from ._arrays import view
from ._batch import check_not_collecting
from ._calls import integer
from ._errors import InvalidArgumentError

_SIGNALS = 32


class Window:
    """An array on every rank, into which the others can `put`. `Communicator.window` gives one.

    Signals belong to the communicator, and its windows in one kind of memory share them. The calls
    of a window on a GPU are queued on the current stream.
    """

    def __init__(self, communicator: _native.Communicator, array: Any, others: set[Window]) -> None:
        check_not_collecting("making a window")
        memory = view(array, "the array")
        if memory.read_only:
            raise InvalidArgumentError("the array of a window is read-only: pass a copy")
        if memory.gpu is not None and communicator.gpu != memory.gpu:
            communicator.attach_gpu(memory.gpu)
        extent = memory.address, memory.length * memory.itemsize
        self._native = _native.Window(communicator, extent, memory.stream, memory.owner)
        self._array, self._size, self._open = array, communicator.size, others
        self._memory = memory._replace(owner=None)
        others.add(self)

    @property
    def array(self) -> Any:
        """This rank's part."""
        return self._array

    def put(self, array: Any, peer: int, offset: int = 0, *, signal: int = 0) -> None:
        """Copies `array` into `peer`'s part from the element at `offset` on, and signals `peer`.

        When `peer` has waited for that signal, this put and this rank's earlier ones are there.
        """
        source, target = view(array, "the array"), self._memory
        if (source.dtype, source.gpu) != (target.dtype, target.gpu):
            one, other = (
                f"{it.dtype} on {'the host' if it.gpu is None else f'GPU {it.gpu}'}"
                for it in (source, target)
            )
            raise InvalidArgumentError(f"the array is {one}, but the window is {other}")
        peer, signal = self._route(peer, signal)
        place = peer, integer(offset, "offset", 0, 2**48) * target.itemsize
        extent = source.address, source.length * source.itemsize
        self._native.put(extent, place, signal, source.stream)

    def signal(self, peer: int, *, signal: int = 0) -> None:
        """Sends `peer` one signal of this index, after this rank's earlier puts."""
        peer, signal = self._route(peer, signal)
        self._native.put((0, 0), (peer, 0), signal, self._stream())

    def wait(self, peer: int, count: int = 1, *, signal: int = 0) -> None:
        """Waits for `count` signals of this index from `peer`, and uses them up."""
        peer, signal = self._route(peer, signal)
        self._native.wait(peer, signal, integer(count, "count", 0, 2**31), self._stream())

    def address(self, rank: int) -> int | None:
        """Where this process, or its kernels, can reach a rank's part. None if they cannot."""
        return self._native.address(integer(rank, "rank", 0, self._size))

    def close(self) -> None:
        """Ends this rank's use of it. Wait first for the signals of all puts into its part."""
        self._native.close()
        self._open.discard(self)

    def __enter__(self) -> Window:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _route(self, peer: int, signal: int) -> tuple[int, int]:
        check_not_collecting("a one-sided call")
        return integer(peer, "peer", 0, self._size), integer(signal, "signal", 0, _SIGNALS)

    def _stream(self) -> int | None:
        return None if self._memory.gpu is None else view(self._array, "the array").stream
