"""CuPy's two interfaces to NCCL."""

import cupy
import cupyx.distributed
import numpy
from cupy.cuda import nccl
from numpy.testing import assert_array_equal

from rank import LEFT, RANK, RIGHT, SIZE, check, run_checks, shared, shared_port

ROOT, LENGTH = SIZE - 1, 5000
EACH = numpy.arange(SIZE * SIZE * LENGTH, dtype="float32").reshape(SIZE, SIZE, LENGTH) % 1009
STREAM = cupy.cuda.Stream(non_blocking=True)
STREAM.use()

group = cupyx.distributed.init_process_group(SIZE, RANK, host="127.0.0.1", port=shared_port("cupy"))
direct = nccl.NcclCommunicator(SIZE, shared("id", nccl.get_unique_id), RANK)


def result(call, shape):
    """What `call` leaves in an output of this shape, given this rank's part of EACH."""
    mine, out = cupy.asarray(EACH[RANK]), cupy.zeros(shape, "float32")
    call(mine, out)
    return out.get()


@check
def a_communicator_knows_its_place():
    assert nccl.get_version() == 22707
    assert (direct.rank_id(), direct.size(), direct.device_id()) == (RANK, SIZE, 0)


@check
def direct_calls_and_a_group():
    def biggest(mine, out):
        how = nccl.NCCL_FLOAT32, nccl.NCCL_MAX
        direct.allReduce(mine.data.ptr, out.data.ptr, mine.size, *how, STREAM.ptr)

    def ring(mine, out):
        nccl.groupStart()
        direct.send(mine.data.ptr, mine.size, nccl.NCCL_FLOAT32, RIGHT, STREAM.ptr)
        direct.recv(out.data.ptr, mine.size, nccl.NCCL_FLOAT32, LEFT, STREAM.ptr)
        nccl.groupEnd()

    assert_array_equal(result(biggest, (SIZE, LENGTH)), EACH.max(0))
    assert_array_equal(result(ring, (SIZE, LENGTH)), EACH[LEFT])
    direct.check_async_error()


@check
def reductions():
    assert_array_equal(result(group.all_reduce, (SIZE, LENGTH)), EACH.sum(0))
    least = result(lambda mine, out: group.reduce(mine, out, ROOT, "min"), (SIZE, LENGTH))
    assert_array_equal(least, EACH.min(0) * (RANK == ROOT))
    part = result(lambda mine, out: group.reduce_scatter(mine, out, LENGTH), LENGTH)
    assert_array_equal(part, EACH.sum(0)[RANK])


@check
def broadcast_and_all_gather():
    mine = cupy.asarray(EACH[RANK])
    group.broadcast(mine, ROOT)
    assert_array_equal(mine.get(), EACH[ROOT])
    assert_array_equal(
        result(lambda mine, out: group.all_gather(mine, out, mine.size), EACH.shape), EACH
    )


@check
def collectives_made_of_sends():
    assert_array_equal(result(group.all_to_all, (SIZE, LENGTH)), EACH[:, RANK])
    assert_array_equal(
        result(lambda mine, out: group.scatter(mine, out, ROOT), LENGTH), EACH[ROOT, RANK]
    )
    gathered = result(lambda mine, out: group.gather(mine, out, ROOT), EACH.shape)
    assert_array_equal(gathered, EACH * (RANK == ROOT))
    swapped = result(lambda mine, out: group.send_recv(mine, out, RANK ^ 1), (SIZE, LENGTH))
    assert_array_equal(swapped, EACH[RANK ^ 1])


run_checks()
direct.destroy()
group.barrier()
group.stop()
