"""The calls that the `nccl` backend of PyTorch 2.15 and 2.16 makes, in its order, without PyTorch.

The arguments are cuda or host, then blocking or non-blocking. The order is that of the source in
torch/csrc/distributed/c10d/nccl2. As in 2.15, every segment is registered with every communicator.
"""

import contextlib
import ctypes
import struct
import sys
import threading
import time
from ctypes import byref, c_float, c_int, c_void_p

import numpy

import abi
from abi import FLOAT32, SUM, answer, call, group
from device import DEVICE, ON_GPU, STREAM, all_reduce, expect, pattern, total, write
from rank import LEFT, RANK, RIGHT, SIZE, check, meet, run_checks, shared

BLOCKING = int(sys.argv[2] == "blocking")
EVERYONE, ROOT = range(SIZE), SIZE - 1
SMALL, LARGE = 1000, (1 << 22 if ON_GPU else 1 << 16)
# Other jobs may share the GPU, so a leak must be of many GiB to show.
ROUNDS, SEGMENT_BYTES = (24, (1 << 30) // SIZE) if ON_GPU else (3, 4 * LARGE)

segments, backends = {}, []


def config(blocking=BLOCKING):
    return abi.config(120, 23203, blocking, b"replay")


class Backend:
    """A communicator with its own stream, its watchdog, and a registration of every segment."""

    def __init__(self, comm):
        self.comm, self.stream = comm, DEVICE.stream()
        self.rank = answer(c_int, "ncclCommUserRank", comm)
        self.size = answer(c_int, "ncclCommCount", comm)
        self.stopping, self.errors, self.handles = threading.Event(), [], {}
        self.watchdog = threading.Thread(target=self.watch, daemon=True)
        self.watchdog.start()
        for address in segments:
            self.register(address)
        backends.append(self)

    @classmethod
    def join(cls, key, blocking=BLOCKING):
        return cls(abi.join(shared(key, abi.unique_id), RANK, SIZE, config(blocking)))

    def watch(self):
        DEVICE.enter_thread()
        try:
            while not self.stopping.wait(0.01):
                abi.state(self.comm)
        except abi.NcclError as error:
            self.errors.append(error)

    def register(self, address):
        arguments = self.comm, address, segments[address]
        self.handles[address] = answer(c_void_p, "ncclCommRegister", *arguments)

    def deregister(self, address):
        call("ncclCommDeregister", self.comm, self.handles.pop(address))

    @contextlib.contextmanager
    def asynchronously(self):
        """Gives the stream of a call with async_op=True, and then does what `work.wait()` does."""
        DEVICE.follow(self.stream, STREAM)
        yield self.stream
        DEVICE.follow(STREAM, self.stream)

    def child(self, name, *before, after=()):
        """Splits or shrinks: polls the parent, then the child."""
        child = c_void_p()
        abi.finish(self.comm, call(name, self.comm, *before, byref(child), config(), *after))
        if child.value:
            abi.finish(child.value, abi.state(child.value))
            return Backend(child.value)
        return None

    def split(self, members):
        if RANK in members:
            return self.child("ncclCommSplit", min(members), members.index(RANK))
        return self.child("ncclCommSplit", -1, RANK)

    def detach(self):
        self.stopping.set()
        self.watchdog.join()
        backends.remove(self)
        for address in list(self.handles):
            self.deregister(address)

    def shut_down(self):
        DEVICE.synchronize(STREAM)
        self.detach()
        call("ncclCommDestroy", self.comm)
        assert not self.errors, self.errors


def add_segment(size, address=None):
    address = address or DEVICE.allocate(size)
    segments[address] = size
    for backend in backends:
        backend.register(address)
    return address


def free_segment(address, free=DEVICE.free):
    """Waits for nothing: PyTorch leaves that to cudaFree."""
    for backend in backends:
        backend.deregister(address)
    del segments[address]
    free(address)


SOURCE, OUT = add_segment(4 * LARGE * SIZE), add_segment(4 * LARGE * SIZE)
world = Backend.join("world")


def sums(backend, members, count=LARGE, source=SOURCE):
    write(source, pattern(RANK, count))
    with backend.asynchronously() as stream:
        all_reduce(backend.comm, source, OUT, count, stream)
    expect(OUT, total(members, count))


def every_collective(count, stream_of):
    comm, block = world.comm, 4 * count
    mine = slice(RANK * count, (RANK + 1) * count)
    each = [pattern(rank, count * SIZE) for rank in EVERYONE]
    summed, gathered = sum(each), numpy.concatenate([it[:count] for it in each])
    swapped = numpy.concatenate([it[mine] for it in each])

    def gives(expected, *calls, at=OUT):
        write(SOURCE, each[RANK])
        write(OUT, numpy.full(count * SIZE, -1, "float32"))
        with stream_of() as stream, group() if len(calls) > 1 else contextlib.nullcontext():
            for name, *arguments in calls:
                call(name, *arguments, comm, stream)
        expect(at, expected)

    def at_root(values):
        return values if RANK == ROOT else values[:0]

    data = count, FLOAT32
    gives(summed[:count], ("ncclAllReduce", SOURCE, SOURCE, *data, SUM), at=SOURCE)
    gives(each[ROOT][:count], ("ncclBcast", SOURCE, *data, ROOT), at=SOURCE)
    gives(at_root(summed[:count]), ("ncclReduce", SOURCE, OUT, *data, SUM, ROOT))
    gives(gathered, ("ncclAllGather", SOURCE, OUT, *data))
    gives(summed[mine], ("ncclReduceScatter", SOURCE, OUT, *data, SUM))
    gives(swapped, ("ncclAlltoAll", SOURCE, OUT, *data))
    gives(at_root(gathered), ("ncclGather", SOURCE, OUT if RANK == ROOT else 0, *data, ROOT))
    # Lists of tensors become groups.
    gives(gathered, *[("ncclBroadcast", SOURCE, OUT + r * block, *data, r) for r in EVERYONE])
    gives(summed[mine], *[("ncclReduce", SOURCE + r * block, OUT, *data, SUM, r) for r in EVERYONE])
    sends = [("ncclSend", SOURCE + peer * block, *data, peer) for peer in EVERYONE]
    gives(swapped, *sends, *[("ncclRecv", OUT + peer * block, *data, peer) for peer in EVERYONE])
    gives(each[LEFT][:count], ("ncclSend", SOURCE, *data, RIGHT), ("ncclRecv", OUT, *data, LEFT))


@check
def collectives_on_the_callers_stream():
    assert (world.rank, world.size) == (RANK, SIZE)
    every_collective(SMALL, lambda: contextlib.nullcontext(STREAM))


@check
def collectives_on_the_backends_stream():
    every_collective(LARGE // 2, world.asynchronously)


@check
def a_scaled_sum_whose_operator_is_destroyed_at_once():
    op, half = c_int(), c_float(0.5)
    write(SOURCE, pattern(RANK, SMALL))
    call("ncclRedOpCreatePreMulSum", byref(op), byref(half), FLOAT32, 1, world.comm)
    call("ncclAllReduce", SOURCE, OUT, SMALL, FLOAT32, op, world.comm, STREAM)
    call("ncclRedOpDestroy", op, world.comm)
    expect(OUT, total(EVERYONE, SMALL) / 2)


@check
def splits():
    for members in (list(range(RANK % 2, SIZE, 2)), list(range(SIZE - 1, 0, -1))):
        child = world.split(members)
        assert (child is not None) == (RANK in members)
        if child:
            assert (child.rank, child.size) == (members.index(RANK), len(members))
            sums(child, members)
            child.shut_down()
        sums(world, EVERYONE)


def gives_its_memory_back(key, round_of):
    """Runs rounds that each make and free a segment on every rank."""
    other = world.split(list(EVERYONE))
    before = ON_GPU and DEVICE.bytes_in_use()
    for turn in range(ROUNDS):
        round_of(turn, (world, other)[turn % 2])
    meet(key)
    if ON_GPU:
        grown = DEVICE.bytes_in_use() - before
        assert grown < ROUNDS * SIZE * SEGMENT_BYTES / 2, f"{grown >> 20} MiB more are in use"
    other.shut_down()


@check
def segments_are_freed_straight_after_their_last_call_is_queued():
    def round_of(turn, backend):
        # Ranks' allocators go their own ways, so each round has one that registers nothing.
        hooked = turn % (SIZE + 1) != RANK
        source = add_segment(SEGMENT_BYTES) if hooked else DEVICE.allocate(SEGMENT_BYTES)
        write(source, pattern(RANK, LARGE, turn))
        if turn % SIZE == RANK:
            time.sleep(0.02)
        all_reduce(backend.comm, source, OUT, LARGE)
        (free_segment if hooked else DEVICE.free)(source)
        expect(OUT, total(EVERYONE, LARGE, turn))

    gives_its_memory_back("segments", round_of)


@check
def graphs_whose_pools_are_registered_during_the_capture():
    def round_of(turn, backend):
        pool = []

        def step():
            if not pool:
                pool.append(add_segment(SEGMENT_BYTES))
            DEVICE.copy(pool[0], SOURCE, 4 * LARGE, STREAM)
            with backend.asynchronously() as stream:
                all_reduce(backend.comm, pool[0], pool[0], LARGE, stream)
            with group():
                call("ncclSend", pool[0], LARGE, FLOAT32, RIGHT, backend.comm, STREAM)
                call("ncclRecv", OUT, LARGE, FLOAT32, LEFT, backend.comm, STREAM)

        graph = DEVICE.capture(STREAM, step)
        for replay in (turn + 1, turn + 2):
            write(SOURCE, pattern(RANK, LARGE, replay))
            DEVICE.replay(graph, STREAM)
            expect(OUT, total(EVERYONE, LARGE, replay))
            sums(backend, EVERYONE, SMALL)
        DEVICE.discard(graph)
        free_segment(pool[0])

    gives_its_memory_back("graphs", round_of)


@check
def a_pool_of_nccls_memory_is_registered_as_windows():
    address = add_segment(4 * LARGE, answer(c_void_p, "ncclMemAlloc", after=[4 * LARGE]))
    window = answer(c_void_p, "ncclCommWindowRegister", world.comm, address, 4 * LARGE, after=[1])
    # On a NULL window, 2.16 refuses to add a segment to the pool.
    assert window and answer(c_void_p, "ncclWinGetUserPtr", world.comm, window) == address
    sums(world, EVERYONE, source=address)
    call("ncclCommWindowDeregister", world.comm, window)
    free_segment(address, lambda address: call("ncclMemFree", address))
    sums(world, EVERYONE)


@check
def the_compiler_asks_for_a_time_estimate():
    estimate = ctypes.create_string_buffer(struct.pack("NIIf4x", 24, 0x74685283, 23203, 5), 24)
    write(SOURCE, pattern(RANK, SMALL))
    call("ncclGroupStart")
    all_reduce(world.comm, SOURCE, SOURCE, SMALL)
    call("ncclGroupSimulateEnd", estimate)
    assert struct.unpack_from("f", estimate, 16)[0] > 0
    expect(SOURCE, pattern(RANK, SMALL))


@check
def suspend_and_resume():
    before = abi.statistics(world.comm)
    assert before["total"] == before["suspend"] + before["persist"]
    assert (before["total"] > 0) == ON_GPU and before["suspended"] == 0
    call("ncclCommSuspend", world.comm, 1)
    assert abi.statistics(world.comm) == {**before, "suspended": 1}
    call("ncclCommResume", world.comm)
    sums(world, EVERYONE)


def stuck_until(key, end):
    """A backend on which the last rank makes no call, and which the others `end` in a thread."""
    backend = Backend.join(key, blocking=0 if end == "ncclCommRevoke" else BLOCKING)
    sums(backend, EVERYONE)
    meet(f"{key}-ready")
    ended = []

    def time_out():
        DEVICE.enter_thread()
        time.sleep(0.3)
        # The segments go first, while the call is still stuck.
        backend.detach()
        ended.append(call(end, backend.comm, *[0] * (end == "ncclCommRevoke")))

    watchdog = threading.Thread(target=time_out)
    if RANK != ROOT:
        watchdog.start()
        with contextlib.suppress(abi.NcclError):
            all_reduce(backend.comm, SOURCE, OUT, LARGE)
        DEVICE.synchronize(STREAM)
        watchdog.join()
    meet(f"{key}-ended")
    if RANK == ROOT:
        time_out()
    assert ended == [0]
    return backend


@check
def the_watchdog_aborts_a_stuck_call():
    stuck_until("abort", "ncclCommAbort")
    sums(world, EVERYONE)


@check
def reconfiguring_revokes_and_then_shrinks_or_joins_anew():
    revoked = stuck_until("revoke", "ncclCommRevoke")
    if RANK != ROOT:
        rest = revoked.child("ncclCommShrink", byref(c_int(ROOT)), 1, after=[1])
    call("ncclCommAbort", revoked.comm)
    if RANK != ROOT:
        sums(rest, range(ROOT))
        rest.shut_down()
    anew = Backend.join("anew", blocking=0)
    sums(anew, EVERYONE)
    anew.shut_down()


@check
def shutdown_needs_no_barrier():
    time.sleep(0.1 * RANK)
    sums(world, EVERYONE)
    world.shut_down()
    free_segment(SOURCE)
    free_segment(OUT)


run_checks()
