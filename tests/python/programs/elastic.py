"""Windows, suspension, growth and counters. The argument is the library of the arrays."""

import _thread
import contextlib
import importlib
import os
import signal
import sys
import threading

import allfold
from rank import LEFT, RANK, RIGHT, SIZE, STORE, check, meet, raises, run_checks, shared

arrays = importlib.import_module(sys.argv[1])
ON_HOST = sys.argv[1] == "numpy"
world = allfold.init(
    STORE, RANK, SIZE, name="w\N{SNOWMAN}", encrypt=b"a key of 32 bytes or more, shared"
)


def total(communicator):
    values = arrays.ones(3, "int32")
    communicator.all_reduce(values)
    return int(values[0])


@check
def puts_go_round_a_ring():
    with world.window(arrays.zeros(6, "float32")) as window:
        window.put(arrays.full(4, RANK + 1, "float32"), RIGHT, 1, signal=3)
        window.signal(RIGHT, signal=3)
        window.wait(LEFT, 2, signal=3)
        assert window.array.tolist() == [0, *[LEFT + 1] * 4, 0] and window.address(RANK)
        for words, array, offset in [
            ("outside", arrays.ones(6, "float32"), 1),
            ("is int8", arrays.ones(1, "int8"), 0),
            ("offset", arrays.ones(1, "float32"), -1),
        ]:
            with raises(allfold.InvalidArgumentError, words):
                window.put(array, RIGHT, offset)
        with raises(allfold.InvalidUsageError, "allfold.group()"), allfold.group():
            window.signal(RIGHT)
        assert total(world) == SIZE
    with raises(allfold.InvalidUsageError, "closed"):
        window.signal(RIGHT)
    with raises(allfold.InvalidArgumentError, "read-only"):
        world.window(b"1234")


@check
def a_window_keeps_its_array_until_its_communicator_closes():
    other, array = world.duplicate(), bytearray(8)
    window = other.window(array)
    with raises(BufferError):
        array.clear()
    other.barrier()
    other.close()
    with raises(allfold.InvalidUsageError, "closed"):
        window.wait(LEFT)
    array.clear()


@check
def ctrl_c_ends_a_wait_for_ranks_that_do_not_come():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stuck in (allfold.Communicator.suspend, lambda it: it.window(bytearray(1))):
        with contextlib.closing(world.duplicate()) as other:
            if RANK == 0:
                threading.Timer(0.2, _thread.interrupt_main).start()
                with raises(KeyboardInterrupt):
                    stuck(other)
            world.barrier()


@check
def suspend_and_resume():
    world.suspend()
    assert world.is_suspended and (world.memory_use()["suspendable"] == 0) == ON_HOST
    with raises(allfold.InvalidUsageError, "suspended"):
        world.barrier()
    world.resume()
    assert total(world) == SIZE and not world.is_suspended


@check
def counters_grow():
    before = world.counters()
    world.broadcast(bytearray(100_000), root=0)
    world.barrier()
    after = world.counters()
    assert after["collectives"] >= before["collectives"] + 2
    assert RANK or after["sent_bytes"] >= before["sent_bytes"] + 100_000
    assert after["peers"][0]["link"] == os.environ.get("ALLFOLD_TRANSPORT", "shm")


@check
def estimates_and_settings():
    values = arrays.ones(1 << 20, "float32")
    short, long = (allfold.estimate(world.all_reduce, values[:end]) for end in (1, None))
    assert 0 < short < long < 1 and values[0] == 1
    assert allfold.settings()["NCCL_SOCKET_IFNAME"] == "lo"


@check
def a_revoked_communicator_grows():
    last = SIZE - 1
    if RANK == last:
        grown = allfold.init(id=shared("id", None), rank=last, size=SIZE)
    else:
        old = allfold.init(STORE, RANK, last, key="old")
        meet("revoke", last)
        old.revoke()
        with raises(allfold.InvalidArgumentError, "not bytes"):
            old.grow(SIZE, "text")
        grown = old.grow(SIZE, shared("id", old.grow_id))
    with grown:
        assert (grown.rank, total(grown)) == (RANK, SIZE)


run_checks()
world.close()
