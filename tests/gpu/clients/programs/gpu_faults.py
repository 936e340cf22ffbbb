"""Disagreement, abort and death on the GPU, in plain calls and in replays of a graph.

The argument is nccl (the C ABI, through CuPy) or python (our package). It needs four ranks, two
of which it kills. Only copies touch the arrays: loading a kernel could wait for a stuck one.
"""

import ctypes
import sys
import threading
import time

import cupy
import numpy

from rank import RANK, STORE, check, die, meet, raises, run_checks, shared, until

STREAM = cupy.cuda.Stream(non_blocking=True)
STREAM.use()
LENGTH = 100_000


class ThroughNccl:
    """A failed call holds its stream until the caller has been handed the error."""

    holds_stream = True
    names = {"remote": "NCCL_ERROR_REMOTE_ERROR", "disagreement": "NCCL_ERROR_INVALID_USAGE"}

    def __init__(self, key, size):
        from cupy.cuda import nccl

        self.nccl = nccl
        self.comm = nccl.NcclCommunicator(size, shared(key, nccl.get_unique_id), RANK)
        self.abort = self.comm.abort

    def all_reduce(self, source, out, op="sum"):
        how = self.nccl.NCCL_FLOAT32, getattr(self.nccl, f"NCCL_{op.upper()}")
        self.comm.allReduce(source.data.ptr, out.data.ptr, source.size, *how, STREAM.ptr)

    def fails(self, kind, *words):
        with raises(self.nccl.NcclError, self.names[kind]):
            until(self.comm.check_async_error, 10)
        last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
        last_error.restype = ctypes.c_char_p
        text = last_error(None).decode()
        assert all(word in text for word in words), text


class ThroughPython:
    holds_stream = False

    def __init__(self, key, size):
        import allfold

        self.errors = {"remote": allfold.RemoteError, "disagreement": allfold.DisagreementError}
        self.comm = allfold.init(STORE, RANK, size, key=key, gpu=0, timeout=30)
        self.abort = self.comm.abort

    def all_reduce(self, source, out, op="sum"):
        self.comm.all_reduce(source, out, op=op)

    def fails(self, kind, *words):
        with raises(self.errors[kind], *words):
            self.comm.wait()


class Job:
    """A communicator of the first `size` ranks whose call, plain or captured, is seen to work."""

    def __init__(self, key, size, graph):
        self.key, self.size = key, size
        self.world = {"nccl": ThroughNccl, "python": ThroughPython}[sys.argv[1]](key, size)
        self.source = cupy.asarray(numpy.ones(LENGTH, "float32"))
        self.out = cupy.empty_like(self.source)
        self.step = self.prepare("sum", graph)
        for _ in range(3):
            self.step()
        assert (self.out.get() == size).all()

    def prepare(self, op, graph):
        """A function that queues one all-reduce."""
        if not graph:
            return lambda: self.world.all_reduce(self.source, self.out, op)
        STREAM.begin_capture()
        self.world.all_reduce(self.source, self.out, op)
        captured = STREAM.end_capture()
        return lambda: captured.launch(STREAM)

    def meet(self, why):
        meet(f"{self.key}-{why}", self.size)

    def is_doomed(self, steps, kind, *words):
        try:
            for step in steps:
                step()
        except RuntimeError:
            # This rank was slow enough to hear of the error first, and did not queue the call.
            self.world.fails(kind, *words)
        else:
            self.world.fails(kind, *words)
            self.ends_with_no_result()

    def ends_with_no_result(self):
        until(lambda: STREAM.done, 10)
        assert numpy.isnan(self.out.get()).all()


def disagree(key, graph):
    job = Job(key, 4, graph)
    odd_step = job.prepare("max" if RANK == 2 else "sum", graph)
    job.meet("ready")
    job.is_doomed([odd_step], "disagreement", "sum", "max")
    job.meet("done")
    job.world.abort()


def abort(key, graph):
    job = Job(key, 4, graph)
    job.meet("ready")
    if RANK == 0:
        job.step()
        time.sleep(0.2)
        assert not STREAM.done
        aborter = threading.Thread(target=job.world.abort)
        aborter.start()
        aborter.join(5)
        assert not aborter.is_alive()
        job.ends_with_no_result()
    job.meet("aborted")
    if RANK > 0:
        # Rank 0 may have given all that the first call needs of it.
        job.is_doomed([job.step, job.step], "remote", "rank 0")
    job.meet("done")
    job.world.abort()


def lose_the_last_rank(key, size, graph):
    job = Job(key, size, graph)
    if RANK < size - 1:
        job.step()
        job.step()
    job.meet("stuck")
    if RANK == size - 1:
        # Idle, since under MPS a client that dies in a kernel can take the others with it.
        die()
    if job.world.holds_stream:
        time.sleep(1.5)
        assert not STREAM.done
    job.world.fails("remote", f"rank {size - 1}")
    job.ends_with_no_result()
    job.world.abort()


@check
def disagreement():
    disagree("disagreement", graph=False)


@check
def disagreement_in_a_replay():
    disagree("disagreement-graph", graph=True)


@check
def abort_from_another_thread():
    abort("abort", graph=False)


@check
def abort_in_a_replay():
    abort("abort-graph", graph=True)


@check
def death():
    lose_the_last_rank("death", 4, graph=False)


@check
def death_in_a_replay():
    lose_the_last_rank("death-graph", 3, graph=True)


@check
def the_survivors_gpu_still_works():
    Job("afterwards", 2, graph=False).meet("done")


run_checks()
