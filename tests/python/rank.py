"""For a program that `ranks.Launch` starts: its place, a store, and the list of its checks."""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import time
import traceback
from pathlib import Path

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
FOLDER = Path(os.environ["RANKS_FOLDER"])
SECONDS_PER_CHECK = float(os.environ.get("RANKS_SECONDS_PER_CHECK", 120))

_checks = []


def check(function):
    """Marks a function that every rank runs, in the order of the file."""
    _checks.append(function)
    return function


def run_checks():
    faulthandler.enable()
    for function in _checks:
        # A check that hangs shows where, and takes the rank with it.
        faulthandler.dump_traceback_later(SECONDS_PER_CHECK, exit=True)
        start = time.monotonic()
        try:
            function()
            problem = None
        except Exception:
            problem = traceback.format_exc()
        print(f"{function.__name__}: {time.monotonic() - start:.1f} s")
        _report(function.__name__, problem)
    faulthandler.cancel_dump_traceback_later()


def die():
    """Ends this rank as a crash would."""
    _report("died", None)
    os.kill(os.getpid(), signal.SIGKILL)


def _report(name, problem):
    with open(FOLDER / f"{RANK}.results", "a") as results:
        print(json.dumps([name, problem]), file=results)


class Store:
    """Keys as files in the launch's folder."""

    def set(self, key, value):
        draft = FOLDER / f"draft-{RANK}"
        draft.write_bytes(value)
        draft.rename(FOLDER / f"key-{key}")

    def get(self, key):
        until((FOLDER / f"key-{key}").exists, SECONDS_PER_CHECK)
        return (FOLDER / f"key-{key}").read_bytes()


STORE = Store()


def meet(key, size=SIZE):
    """Waits for the first `size` ranks, without the library.

    A fault on one rank can fail another's earlier call that is still under way, so ranks meet
    before a check causes one.
    """
    STORE.set(f"{key}-{RANK}", b"")
    for rank in range(size):
        STORE.get(f"{key}-{rank}")


def shared(key, make):
    """The bytes that rank 0's `make` gives."""
    if RANK == 0:
        STORE.set(key, make())
    return STORE.get(key)


def shared_port(key):
    """A loopback port that was free a moment ago."""

    def find():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return b"%d" % listener.getsockname()[1]

    return int(shared(key, find))


def until(condition, seconds=30):
    """Polls for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.005)
    return value


@contextlib.contextmanager
def raises(kind, *words):
    """The block raises `kind` with these words. The list that it gives then holds the exception."""
    caught = []
    try:
        yield caught
    except kind as error:
        assert all(word in str(error) for word in words), f"{words} are not all in: {error}"
        caught.append(error)
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
