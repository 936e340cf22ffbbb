"""JAX's collectives across processes, each with one device."""

import jax
import numpy
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

from rank import LEFT, RANK, SIZE, check, run_checks, shared_port

ADDRESS = f"127.0.0.1:{shared_port('jax')}"
jax.distributed.initialize(
    ADDRESS, SIZE, RANK, [0], initialization_timeout=60, coordinator_bind_address=ADDRESS
)
MESH, BY_RANK = Mesh(numpy.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
EACH = numpy.arange(SIZE * SIZE * 5000, dtype="float32").reshape(SIZE, SIZE, -1) % 1009


def on_each_rank(function):
    """What `function` gives here, of this rank's part of EACH."""
    whole = jax.make_array_from_process_local_data(NamedSharding(MESH, BY_RANK), EACH[RANK])
    mapped = jax.shard_map(
        function, mesh=MESH, in_specs=BY_RANK, out_specs=BY_RANK, check_vma=False
    )
    return numpy.asarray(jax.jit(mapped)(whole).addressable_data(0))


@check
def psum():
    assert jax.device_count() == SIZE
    assert_array_equal(on_each_rank(lambda x: lax.psum(x, "ranks")), EACH.sum(0))


@check
def all_gather():
    assert_array_equal(on_each_rank(lambda x: lax.all_gather(x, "ranks")), EACH)


@check
def psum_scatter():
    assert_array_equal(on_each_rank(lambda x: lax.psum_scatter(x, "ranks")), EACH.sum(0)[RANK])


@check
def all_to_all():
    assert_array_equal(on_each_rank(lambda x: lax.all_to_all(x, "ranks", 0, 0)), EACH[:, RANK])


@check
def ppermute():
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    assert_array_equal(on_each_rank(lambda x: lax.ppermute(x, "ranks", ring)), EACH[LEFT])


run_checks()
jax.distributed.shutdown()
