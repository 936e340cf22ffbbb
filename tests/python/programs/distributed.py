"""torch.distributed on a backend (allfold or nccl) and a device, against Gloo on the CPU.

The values are small integers, so every order of summing gives the same bits.
"""

import functools
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

import transformer
from rank import FOLDER, LEFT, RANK, RIGHT, SIZE, check, meet, raises, run_checks

BACKEND, DEVICE = sys.argv[1:]
ROOT = SIZE - 1
if BACKEND == "allfold":
    import allfold.torch  # noqa: F401

LIMIT = timedelta(seconds=100)
dist.init_process_group(BACKEND, f"file://{FOLDER}/store", LIMIT, SIZE, RANK)
GLOO = dist.new_group(backend="gloo", timeout=LIMIT)


def values(device, *shape, rank=RANK, dtype=torch.float32):
    length = torch.Size(shape).numel()
    return ((torch.arange(length) + rank) % 3 + 1).view(shape).to(device, dtype)


def equal(ours, expected):
    assert_close(ours, expected, rtol=0, atol=0, check_device=False, check_stride=False)


def as_on_gloo(operation):
    """Compares what `operation` returns, for blocking and for asynchronous calls."""

    def compare():
        expected = operation(lambda call, *a, **k: call(*a, group=GLOO, **k), "cpu")
        equal(operation(lambda call, *a, **k: call(*a, **k), DEVICE), expected)
        equal(
            operation(lambda call, *a, **k: call(*a, async_op=True, **k).wait(), DEVICE), expected
        )

    return functools.update_wrapper(compare, operation)


@check
@as_on_gloo
def all_reduce(do, device):
    results = []
    numbers = [torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.double]
    for dtype in numbers:
        for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX):
            results.append(values(device, 5, dtype=dtype))
            do(dist.all_reduce, results[-1], op)
    flags = values(device, 5) == 1
    for tensor in (values(device), values(device, 1 << 20), values(device, 3) * (1 + 2j), flags):
        do(dist.all_reduce, tensor)
        results.append(tensor * 1)
    return results


@check
@as_on_gloo
def all_reduce_coalesced(do, device):
    tensors = [values(device, 3), values(device, 2, 4)]
    do(dist.all_reduce_coalesced, tensors)
    return tensors


@check
@as_on_gloo
def reduce_and_broadcast(do, device):
    reduced, copied = values(device, 7), values(device, 3, 2, dtype=torch.int8)
    do(dist.reduce, reduced, ROOT, ReduceOp.MAX)
    do(dist.broadcast, copied, ROOT)
    return [copied, reduced] if RANK == ROOT else [copied]


@check
@as_on_gloo
def all_gather(do, device):
    parts, whole = [values(device, 2, 3) for _ in range(SIZE)], values(device, 2 * SIZE, 3)
    do(dist.all_gather, parts, values(device, 2, 3) * 5)
    do(dist.all_gather_into_tensor, whole, values(device, 2, 3) * 7)
    return parts, whole


@check
@as_on_gloo
def gather_and_scatter(do, device):
    parts = [values(device, 4) for _ in range(SIZE)] if RANK == ROOT else None
    part = values(device, 4) * 0
    do(dist.gather, values(device, 4) * 5, parts, ROOT)
    do(dist.scatter, part, parts, ROOT)
    return parts, part


@check
@as_on_gloo
def reduce_scatter(do, device):
    first, second = values(device, 2), values(device, 2)
    do(dist.reduce_scatter_tensor, first, values(device, 2 * SIZE))
    do(dist.reduce_scatter, second, list(values(device, SIZE, 2)), ReduceOp.PRODUCT)
    return first, second


@check
@as_on_gloo
def all_to_all_single(do, device):
    even = values(device, SIZE, 2)
    do(dist.all_to_all_single, even, values(device, SIZE, 2) + 10 * RANK)
    sent, received = (
        [(RANK + 2 * p) % 3 for p in range(SIZE)],
        [(p + 2 * RANK) % 3 for p in range(SIZE)],
    )
    uneven = values(device, sum(received), 2)
    do(dist.all_to_all_single, uneven, values(device, sum(sent), 2) + 10 * RANK, received, sent)
    return even, uneven


@check
def every_form_of_a_groups_own_methods():
    def results(group, device):
        def square():
            """Its rows could be mistaken for one tensor from each rank."""
            return values(device, SIZE, SIZE) + 10 * RANK

        def squares(wanted=True):
            return [square() + peer for peer in range(SIZE * wanted)]

        def row():
            return values(device, 1, 3)

        at_root, most, found = RANK == ROOT, ReduceOp.MAX, []
        for name, arguments in [
            ("broadcast", lambda: dict(tensor=row(), root=ROOT)),
            ("broadcast", lambda: dict(tensors=[row()])),
            ("allreduce", lambda: dict(tensor=square())),
            ("allreduce", lambda: dict(tensor=square(), op=most, timeout=LIMIT)),
            ("allreduce", lambda: dict(tensors=[square()], op=most)),
            ("reduce", lambda: dict(tensor=row(), root=ROOT, op=most)),
            ("allgather", lambda: dict(output_tensors=squares(), input_tensor=square())),
            ("allgather", lambda: dict(output_tensors=[squares()], input_tensors=[square()])),
            (
                "gather",
                lambda: dict(output_tensors=squares(at_root), input_tensor=square(), root=ROOT),
            ),
            (
                "scatter",
                lambda: dict(output_tensor=square(), input_tensors=squares(at_root), root=ROOT),
            ),
            ("reduce_scatter", lambda: dict(output=square(), input=squares(), op=most)),
            ("barrier", lambda: dict(timeout=LIMIT)),
        ]:
            by_name, by_position = arguments(), list(arguments().values())
            getattr(group, name)(**by_name).wait()
            getattr(group, name)(*by_position).wait()
            if name != "barrier" and (name != "reduce" or at_root):
                found += [next(iter(by_name.values())), by_position[0]]
        with raises(TypeError):
            group.broadcast([row()], ROOT)
        return found

    equal(results(dist.group.WORLD, DEVICE), results(GLOO, "cpu"))


@check
def a_barrier_ends_earlier_collectives():
    for number in range(1, 21):
        # Not contiguous, so that the results are copied out after the library's part.
        parts = [torch.zeros(1 << 18, 2, device=DEVICE)[:, 0] for _ in range(SIZE)]
        work = dist.all_gather(parts, torch.full_like(parts[0], number), async_op=True)
        dist.barrier() if number % 2 else dist.barrier(async_op=True).wait()
        last = parts[-1][-1].item()
        work.wait()
        # PyTorch's nccl backend makes no such promise.
        assert last == number or BACKEND == "nccl"


@check
def lists_of_uneven_tensors():
    def parts(rank):
        return [values(DEVICE, peer + 1, rank=rank + peer) for peer in range(SIZE)]

    gathered, swapped = parts(1), [values(DEVICE, RANK + 1) * 0 for _ in range(SIZE)]
    reduced = values(DEVICE, RANK + 1)
    dist.all_gather(gathered, parts(0)[RANK])
    dist.all_to_all(swapped, parts(RANK))
    dist.reduce_scatter(reduced, parts(RANK))
    equal(gathered, parts(0))
    equal(swapped, [parts(peer)[RANK] for peer in range(SIZE)])
    equal(reduced, sum(swapped))


@check
def average_and_scaled_sum():
    mean, scaled = values(DEVICE, 5) * SIZE, values(DEVICE, 5)
    dist.all_reduce(mean, ReduceOp.AVG)
    dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.5))
    total = sum(values("cpu", 5, rank=rank) for rank in range(SIZE))
    equal([mean, scaled], [total, total / 2])


@check
def object_collectives():
    gathered, copied, part = [None] * SIZE, [{"rank": RANK}, "x" * RANK], [None]
    at_root = [None] * SIZE if RANK == ROOT else None
    dist.all_gather_object(gathered, "y" * RANK)
    dist.broadcast_object_list(copied, ROOT)
    dist.gather_object(RANK, at_root, ROOT)
    dist.scatter_object_list(part, at_root, ROOT)
    assert gathered == ["y" * rank for rank in range(SIZE)]
    assert copied == [{"rank": ROOT}, "x" * ROOT] and part == [RANK]


@check
def send_and_receive():
    token, objects = values(DEVICE, 3), [RANK]
    if RANK > 0:
        dist.recv(token, LEFT)
        dist.recv_object_list(objects, LEFT)
    if RANK < ROOT:
        dist.send(token, RIGHT)
        dist.send_object_list(objects, RIGHT)
    dist.barrier()
    equal(token, values("cpu", 3, rank=0))
    assert objects == [0]


@check
def batch_isend_irecv():
    length = 1 << 22
    mine, from_left, from_right = (values(DEVICE, length) for _ in range(3))
    operations = [
        dist.P2POp(dist.isend, mine, RIGHT),
        dist.P2POp(dist.isend, mine, LEFT),
        dist.P2POp(dist.irecv, from_left, LEFT),
        dist.P2POp(dist.irecv, from_right, RIGHT),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    equal([from_left, from_right], [values("cpu", length, rank=peer) for peer in (LEFT, RIGHT)])


@check
def tags_reorder_messages():
    if BACKEND == "nccl":
        return
    sends = [dist.isend(values(DEVICE, 1 << 18) * tag, RIGHT, tag=tag) for tag in (2, 0, 1)]
    for tag in (0, 1, 2):
        got = values(DEVICE, 1 << 18) * 7
        dist.recv(got, LEFT, tag=tag)
        equal(got, values("cpu", 1 << 18, rank=LEFT) * tag)
    assert all(work.wait() for work in sends)


@check
def receive_from_any_rank():
    if BACKEND == "nccl":
        return
    world = dist.group.WORLD
    for tag, length in [(0, 3), (5, 3), (0, 1 << 22)]:
        sent = world.send([values(DEVICE, length) + 10 * RANK], 0, tag)
        sources = []
        for _ in range(SIZE * (RANK == 0)):
            got = values(DEVICE, length, 2)[:, 0]
            work = dist.irecv(got, tag=tag)
            work.wait()
            sources.append(work._source_rank())
            equal(got, values("cpu", length, rank=sources[-1]) + 10 * sources[-1])
        assert RANK > 0 or sorted(sources) == list(range(SIZE))
        sent.wait()
        dist.barrier()
    # The older receive gets the first message, though only the other names its source.
    first, second = values(DEVICE, 4), values(DEVICE, 4)
    works = [dist.irecv(first), dist.irecv(second, LEFT)]
    assert not works[0].is_completed()
    meet("posted")
    works += [dist.isend(values(DEVICE, 4) * factor, RIGHT) for factor in (2, 3)]
    assert all(work.wait() for work in works)
    equal([first, second], [values("cpu", 4, rank=LEFT) * factor for factor in (2, 3)])
    group = dist.new_group()
    withdrawn = dist.irecv(first, group=group)
    meet("waiting")
    dist.destroy_process_group(group)
    with raises(RuntimeError):
        withdrawn.wait()


def queue_all_reduce(tensor):
    """On a GPU it holds up the current stream, and nowhere the thread."""
    work = dist.all_reduce(tensor, async_op=True)
    if DEVICE == "cuda":
        work.wait()
    return work


@check
def tagged_receives_pass_a_waiting_stream():
    if BACKEND == "nccl":
        return
    parts, total = [values(DEVICE, 1 << 22) for _ in (1, 2)], values(DEVICE, 4)
    works = []
    if RANK == 0:
        works = [dist.irecv(part, ROOT, tag=tag) for tag, part in enumerate(parts, 1)]
        works.append(queue_all_reduce(total))
    meet("the stream waits")
    for tag, part in enumerate(parts * (RANK == ROOT), 1):
        dist.send(part, 0, tag=tag)
    assert all(work.wait() for work in works or [queue_all_reduce(total)])
    equal(parts, [values("cpu", 1 << 22, rank=RANK or ROOT)] * 2)


@check
def a_receive_behind_a_waiting_stream_holds_up_no_other():
    if BACKEND == "nccl" or SIZE < 3:
        return
    # The long message is more than a sender can leave behind.
    first, long, last, total = (values(DEVICE, length) for length in (4, 1 << 24, 4, 4))
    works = []
    if RANK == 0:
        works = [
            dist.irecv(first),
            dist.irecv(long, 1),
            queue_all_reduce(total),
            dist.irecv(last, 2),
        ]
    meet("all are posted")
    if RANK == 2:
        works = [dist.isend(part, 0) for part in (first, last)]
    if RANK == 0:
        works[0].wait()
        time.sleep(0.1)
    meet("the last could be matched")
    if RANK == 1:
        dist.send(long, 0)
    if RANK > 0:
        works.append(queue_all_reduce(total))
    assert all(work.wait() for work in works)
    if RANK == 0:
        equal([first, last], [values("cpu", 4, rank=2)] * 2)
        equal(long, values("cpu", 1 << 24, rank=1))


@check
def own_messages_go_to_the_oldest_receive():
    if BACKEND == "nccl":
        return
    world, got = dist.group.WORLD, [values(DEVICE, 4), values(DEVICE, 4)]
    works = [dist.irecv(got[0]), world.recv([got[1]], RANK, 0)]
    works += [world.send([values(DEVICE, 4) * factor], RANK, 0) for factor in (2, 3)]
    assert all(work.wait() for work in works)
    equal(got, [values("cpu", 4) * factor for factor in (2, 3)])
    meet("no receive takes from anyone")


@check
def receives_end_during_a_capture():
    if BACKEND == "nccl" or DEVICE != "cuda":
        return
    got, count = [values(DEVICE, 4), values(DEVICE, 4)], torch.zeros(1, device=DEVICE).add_(1)
    if RANK == 0:
        works, graph = [dist.irecv(got[0]), dist.irecv(got[1], ROOT, tag=1)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            meet("capturing")
            assert all(work.wait() for work in works)
            count.add_(1)
        graph.replay()
        equal([*got, count], [*[values("cpu", 4, rank=ROOT)] * 2, torch.full([1], 2.0)])
    else:
        meet("capturing")
        for tag, part in enumerate(got * (RANK == ROOT)):
            dist.send(part, 0, tag=tag)
    meet("captured")


@check
def what_nccl_lacks():
    if BACKEND == "nccl":
        return
    bits, each = (
        values(DEVICE, 5, dtype=torch.int16),
        [values("cpu", 5, rank=r) for r in range(SIZE)],
    )
    dist.all_reduce(bits, ReduceOp.BXOR)
    equal(bits, functools.reduce(torch.bitwise_xor, [it.short() for it in each]))
    sparse = values(DEVICE, 5).to_sparse()
    dist.all_reduce(sparse)
    equal(sparse.to_dense(), sum(each))
    first, second, world = values(DEVICE, 5) * 0, values(DEVICE, 5) * 0, dist.group.WORLD
    works = [world.recv([first], RANK, 1), world.send([values(DEVICE, 5) * 2], RANK, 2)]
    works += [world.send([values(DEVICE, 5)], RANK, 1), world.recv([second], RANK, 2)]
    assert all(work.wait() for work in works)
    equal([first, second], [each[RANK], each[RANK] * 2])
    group = dist.new_group()
    dist.all_reduce(first, group=group)
    first.cpu()
    meet("impatient")
    if RANK == 0:
        with raises(RuntimeError, "timed out after 300ms"):
            group.allreduce(first, timeout=timedelta(seconds=0.3)).wait()
    meet("timed out")


@check
def subgroups():
    members = list(range(RANK % 2, SIZE, 2))
    group = [dist.new_group(list(range(first, SIZE, 2))) for first in (0, 1)][RANK % 2]
    total, last = values(DEVICE, 4), values(DEVICE, 4)
    dist.all_reduce(total, group=group)
    dist.broadcast(last, members[-1], group=group)
    equal(total, sum(values("cpu", 4, rank=rank) for rank in members))
    equal(last, values("cpu", 4, rank=members[-1]))
    dist.destroy_process_group(group)


@check
def functional_collectives_and_futures():
    everyone, mine = dist.group.WORLD, values(DEVICE, SIZE)
    each = torch.stack([values("cpu", SIZE, rank=rank) for rank in range(SIZE)])
    equal(functional.all_reduce(mine, "sum", everyone).wait(), each.sum(0))
    equal(functional.all_gather_tensor(mine, 0, everyone).wait(), each.flatten())
    equal(functional.reduce_scatter_tensor(mine, "sum", 0, everyone).wait(), each.sum(0)[[RANK]])
    equal(functional.all_to_all_single(mine, None, None, everyone).wait(), each[:, RANK])
    future = (
        dist.all_reduce(mine, async_op=True).get_future().then(lambda done: done.value()[0] + 1)
    )
    equal(future.wait(), each.sum(0) + 1)


def trains_as_one_process(network):
    curve = transformer.losses(network, DEVICE, RANK, SIZE).cpu()
    dist.all_reduce(curve, group=GLOO)
    alone = transformer.losses(transformer.model(DEVICE), DEVICE).cpu()
    assert_close(curve / SIZE, alone, rtol=1e-4, atol=0)
    assert alone[-1] < 0.9 * alone[0]


@check
def ddp():
    network = transformer.model(DEVICE)
    trains_as_one_process(torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.02))


@check
def fsdp():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    network, mesh = transformer.model(DEVICE), DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for part in (network[1], network[2], network):
        fully_shard(part, mesh=mesh)
    trains_as_one_process(network)


@check
def graph_replay_or_repeated_calls():
    """The same calls again and again with new inputs: on a GPU, as replays of one CUDA graph."""
    source, gathered = values(DEVICE, 1000), values(DEVICE, SIZE, 1000)

    def step():
        doubled = source * 2
        dist.all_reduce(doubled, async_op=True).wait()
        dist.all_gather_into_tensor(gathered, (doubled + RANK)[None])

    step()
    if DEVICE == "cuda":
        # PyTorch's watchdog must have stopped asking about earlier work when a capture begins.
        torch.cuda.synchronize()
        time.sleep(0.5)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    for number in range(4):
        source.fill_(number + RANK)
        step()
        dist.all_reduce(source)
        equal(gathered, torch.stack([source * 2 + rank for rank in range(SIZE)]))
        assert source[0] == sum(number + rank for rank in range(SIZE))


run_checks()
dist.destroy_process_group()
