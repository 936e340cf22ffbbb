"""NVIDIA's own Python binding, nccl4py, on CuPy's arrays."""

import cupy
import nccl.core as nccl
import numpy
from nccl.bindings.nccl import NCCLError
from numpy.testing import assert_array_equal

from rank import LEFT, RANK, RIGHT, SIZE, check, meet, raises, run_checks, shared, until

ROOT, LENGTH = SIZE - 1, 5000
EACH = numpy.arange(SIZE * SIZE * LENGTH, dtype="float32").reshape(SIZE, SIZE, LENGTH) % 1009
STREAM = cupy.cuda.Stream(non_blocking=True)
STREAM.use()


def join(key, config=None):
    unique_id = nccl.UniqueId.from_bytes(shared(key, lambda: bytes(nccl.get_unique_id())))
    return nccl.Communicator.init(SIZE, RANK, unique_id, config)


world = join("world", nccl.NCCLConfig(comm_name="world", max_ctas=8))


def result(method, shape, *arguments, source=EACH[RANK], **options):
    """What `method` leaves in an output of this shape."""
    mine, out = cupy.asarray(source), cupy.zeros(shape, "float32")
    method(mine, out, *arguments, stream=STREAM.ptr, **options)
    return out.get()


def sums(comm, members):
    summed = result(comm.allreduce, (SIZE, LENGTH), nccl.SUM)
    assert_array_equal(summed, EACH[list(members)].sum(0))


def every_collective(config):
    def gives(expected, method, *arguments, **options):
        found = result(method, expected.shape, *arguments, config=config, **options)
        assert_array_equal(found, expected)

    gives(EACH.sum(0), world.allreduce, nccl.SUM)
    gives(EACH.max(0) * (RANK == ROOT), world.reduce, nccl.MAX, ROOT)
    gives(EACH.sum(0)[RANK], world.reduce_scatter, nccl.SUM)
    gives(EACH[ROOT], world.broadcast, ROOT)
    gives(EACH, world.allgather)
    gives(EACH * (RANK == ROOT), world.gather, ROOT)
    gives(EACH[ROOT, RANK], world.scatter, ROOT)
    gives(EACH[:, RANK], world.alltoall)


@check
def a_communicator_knows_its_place():
    assert str(nccl.get_version().libnccl.version) == "2.27.7"
    assert (world.rank, world.nranks, world.device.device_id) == (RANK, SIZE, 0)
    assert (world.team_world.n_ranks, world.team_lsa.n_ranks) == (SIZE, 1)
    assert world.team_rank_to_world(world.team_rail, ROOT) == ROOT


@check
def collectives():
    every_collective(None)


@check
def collectives_with_a_configuration():
    option = nccl.VendorOption(vendor_id=5, option_id=1, int_value=3)
    config = nccl.NCCLCollConfig(max_ctas=2, alg_selection="ring", vendor_options=(option,))
    every_collective(config)


@check
def a_calls_event_is_recorded():
    start, launched = cupy.cuda.Event(), cupy.cuda.Event()
    start.record(STREAM)
    config = nccl.NCCLCollConfig(launch_completion_event=launched.ptr)
    summed = result(world.allreduce, (SIZE, LENGTH), nccl.SUM, config=config)
    assert_array_equal(summed, EACH.sum(0))
    # CUDA refuses to time an event that was never recorded.
    assert cupy.cuda.get_elapsed_time(start, launched) >= 0


@check
def groups():
    def ring(mine, out, stream):
        with nccl.group():
            world.send(mine, RIGHT, stream=stream)
            world.recv(out, LEFT, stream=stream)

    def simulated(mine, out, stream):
        nccl.group_start()
        world.allreduce(mine, out, nccl.SUM, stream=stream)
        assert nccl.group_end(simulate=True).estimated_time > 0

    assert_array_equal(result(ring, (SIZE, LENGTH)), EACH[LEFT])
    assert not result(simulated, (SIZE, LENGTH)).any()


@check
def a_scaled_sum():
    half = world.create_pre_mul_sum(0.5, nccl.FLOAT32)
    assert_array_equal(result(world.allreduce, (SIZE, LENGTH), half), EACH.sum(0) / 2)
    half.close()


@check
def allocated_and_registered_memory():
    array = nccl.cupy.empty((SIZE, LENGTH), dtype="float32")
    registration = world.register_buffer(array)
    window = world.register_window(array, nccl.WindowFlag.COLL_SYMMETRIC)
    assert window.is_valid
    array.set(EACH[RANK])
    world.allreduce(array, array, nccl.SUM, stream=STREAM.ptr)
    assert_array_equal(array.get(), EACH.sum(0))
    window.close()
    registration.close()


@check
def suspend_and_resume():
    suspended, total = (nccl.NcclCommMemStat(number) for number in (1, 3))
    world.suspend()
    assert world.get_mem_stat(suspended) == 1 and world.get_mem_stat(total) > 0
    world.resume()
    sums(world, range(SIZE))


@check
def split_and_non_blocking_join():
    half = world.split(RANK % 2, RANK)
    sums(half, range(RANK % 2, SIZE, 2))
    half.destroy()
    patient = join("patient", nccl.NCCLConfig(blocking=False))
    until(lambda: patient.get_async_error() == 0)
    sums(patient, range(SIZE))
    patient.finalize()
    until(lambda: patient.get_async_error() == 0)
    patient.destroy()


@check
def a_put_with_a_signal():
    source, part = (nccl.cupy.empty(LENGTH, dtype="float32") for _ in range(2))
    windows = [world.register_window(it, nccl.WindowFlag.COLL_SYMMETRIC) for it in (source, part)]
    source.set(EACH[RANK, 0])
    with raises(NCCLError):
        world.put_signal(source, RIGHT, windows[1], 1, stream=STREAM.ptr)
    assert "outside" in world.get_last_error()
    world.put_signal(source, RIGHT, windows[1], stream=STREAM.ptr)
    world.wait_signal(nccl.WaitSignalDesc(peer=LEFT), stream=STREAM.ptr)
    assert_array_equal(part.get(), EACH[LEFT, 0])
    sums(world, range(SIZE))
    for window in windows:
        window.close()


@check
def revoke_and_shrink():
    meet("revoke")
    world.revoke()
    if RANK != ROOT:
        rest = world.shrink([ROOT], flag=nccl.CommShrinkFlag.ABORT)
        sums(rest, range(ROOT))
        rest.destroy()


run_checks()
world.abort()
