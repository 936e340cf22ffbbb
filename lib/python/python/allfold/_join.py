"""Joining a job, through its launcher's variables or through a store."""

from __future__ import annotations

from datetime import timedelta
from numbers import Real
from typing import NamedTuple, Protocol

from . import _native
from ._calls import integer
from ._communicator import Communicator, as_bytes
from ._errors import InvalidArgumentError


class Store(Protocol):
    """A key-value store that every rank can reach. Those of ``torch.distributed`` fit."""

    def set(self, key: str, value: bytes, /) -> object:
        """Stores `value` under `key`, in place of any earlier value."""

    def get(self, key: str, /) -> bytes:
        """Waits until `key` has a value, and returns it."""


class Options(NamedTuple):
    """What the library's builder is told."""

    gpu: int | None
    seconds: float | None
    one_machine: bool
    name: str | None
    encrypt: bytes | None


def init(
    store: Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    id: bytes | None = None,
    key: str = "allfold",
    one_machine: bool = False,
    gpu: int | None = None,
    timeout: float | timedelta | None = None,
    name: str | None = None,
    encrypt: bool | bytes = False,
) -> Communicator:
    """Joins the other ranks, and returns when all have.

    Args:
        store: Where rank 0 leaves the meeting place and its secret. With none, the ranks are those
            that ``allfold run``, torchrun, mpirun or srun started.
        rank: This rank's number. It goes with a store or an id.
        size: The number of ranks. It goes with a store or an id.
        id: In place of a store, what `Communicator.grow_id` gave a running job.
        key: The store's key. It serves one communicator after another, whatever became of the
            earlier ones, but not two at once.
        one_machine: Whether the store's ranks are known to be on this machine, so that nothing
            need listen beyond loopback while they join.
        gpu: The GPU whose arrays it will serve. Without it CUDA is left alone until the first call
            on a GPU array, which every rank must then make, outside any graph capture.
        timeout: Seconds that joining, or one wait for another rank, may last. ``math.inf`` is no
            limit, and None is the setting ``ALLFOLD_TIMEOUT``.
        name: What ``allfold status`` and traces call the communicator.
        encrypt: Whether data between hosts is encrypted, or a key to add to the job's secret for
            that. Every rank gives the same.
    """
    if name is not None and not isinstance(name, str):
        raise InvalidArgumentError(f"name is {name!r}, not a string")
    options = Options(
        None if gpu is None else integer(gpu, "gpu", 0, 2**31),
        _seconds(timeout),
        bool(one_machine) and store is not None,
        name and name.encode(errors="replace").decode(),
        None if encrypt is False else b"" if encrypt is True else as_bytes(encrypt, "encrypt"),
    )
    if store is None and id is None:
        if rank is not None or size is not None:
            raise InvalidArgumentError(
                "rank and size go with a store or an id; a launcher gives its own"
            )
        return Communicator(_native.join_job(options))
    size = integer(size, "size", 1, 2**31)
    place = integer(rank, "rank", 0, size), size
    if id is None:
        return Communicator(_native.join_through_store(store, key, place, options))
    if store is not None:
        raise InvalidArgumentError("give a store or an id, not both")
    return Communicator(_native.join_id(as_bytes(id, "id"), place, options))


def settings() -> dict[str, str | None]:
    """The value that each setting has for a new communicator, if it has one. Secrets are hidden."""
    return dict(_native.settings())


def _seconds(timeout: object) -> float | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return None
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise InvalidArgumentError(f"timeout is {timeout!r}, not a positive number of seconds")
    return float(seconds)
