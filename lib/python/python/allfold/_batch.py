"""Calls that start together. Each thread collects its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from . import _native
from ._calls import Call
from ._errors import InvalidUsageError


class _Thread(threading.local):
    collected: list[Call] | None = None


_thread = _Thread()


@contextmanager
def group() -> Iterator[None]:
    """Starts the block's calls together when it ends, on any number of communicators.

    A send may wait for its receive, so ranks that exchange arrays need this::

        with allfold.group():
            world.send(mine, right)
            world.receive(theirs, left)

    Groups nest, and the outermost runs the calls. If the block raises, none of its calls is made.
    """
    with collect() as calls:
        yield
    submit(calls)


def estimate(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> float:
    """Roughly the seconds that the calls of ``function(*args, **kwargs)`` would take as a group.

    None of them is made.
    """
    with collect() as calls:
        function(*args, **kwargs)
    return _native.estimate([call.native for call in calls])


@contextmanager
def collect() -> Iterator[list[Call]]:
    """Puts this thread's calls in a list instead of making them."""
    outer = _thread.collected
    _thread.collected = []
    try:
        yield _thread.collected
    finally:
        _thread.collected = outer


def check_not_collecting(what: str) -> None:
    """Refuses something that could not be put off until the calls that are being collected."""
    if _thread.collected is not None:
        raise InvalidUsageError(f"{what} cannot be part of allfold.group() or allfold.start()")


def submit(calls: Sequence[Call]) -> None:
    """Makes the calls, unless they are being collected."""
    if _thread.collected is not None:
        _thread.collected.extend(calls)
    else:
        _native.run(prepare(calls))


def prepare(calls: Sequence[Call]) -> list[_native.Call]:
    """Gives each communicator the GPU of its first GPU call, which every rank must make."""
    for native, gpu, _ in calls:
        if gpu is not None and native[0].gpu != gpu:
            native[0].attach_gpu(gpu)
    return [call.native for call in calls]
