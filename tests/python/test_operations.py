"""Every call of torch.distributed on the "ferry" back end, on one node and two."""

import time
import unittest

import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

expect = unittest.TestCase()


def data(rank: int, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return ((torch.arange(count) * 7 + rank * 3) % 5 + rank).to(dtype)


def stacked(size: int, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.stack([data(rank, count, dtype) for rank in range(size)])


def reductions(rank: int, size: int) -> None:
    def check(op: dist.ReduceOp, tensor: torch.Tensor, expected: torch.Tensor) -> None:
        dist.all_reduce(tensor, op)
        assert_close(tensor, expected.to(tensor.dtype))

    Op = dist.ReduceOp
    for dtype in (
        torch.float32,
        torch.float64,
        torch.bfloat16,
        torch.float16,
        torch.int64,
        torch.int32,
        torch.uint8,
    ):
        every = stacked(size, 1000, dtype)
        for op, expected in (
            (Op.SUM, every.sum(0)),
            (Op.PRODUCT, every.prod(0)),
            (Op.MAX, every.amax(0)),
            (Op.MIN, every.amin(0)),
        ):
            check(op, data(rank, 1000, dtype), expected)
    check(Op.AVG, data(rank, 300_001), stacked(size, 300_001).mean(0))
    check(dist._make_nccl_premul_sum(0.5), data(rank, 9), stacked(size, 9).sum(0) / 2)
    check(Op.SUM, torch.tensor([True, rank == 0, False]), torch.tensor([True, True, False]))
    check(Op.BOR, torch.tensor(1 << rank), torch.tensor((1 << size) - 1))
    check(Op.SUM, torch.tensor([rank + 1j]), torch.tensor([sum(range(size)) + size * 1j]))
    check(Op.SUM, torch.empty(0), torch.empty(0))

    total = stacked(size, 4 * size).sum(0)
    tensor = data(rank, 4 * size)
    dist.reduce(tensor, 1)
    assert_close(tensor, total if rank == 1 else data(rank, 4 * size))
    output = torch.empty(4)
    dist.reduce_scatter_tensor(output, data(rank, 4 * size))
    assert_close(output, total.chunk(size)[rank])
    lengths = [4 * size - size + 1] + [1] * (size - 1)
    output = torch.empty(lengths[rank])
    dist.reduce_scatter(output, list(data(rank, 4 * size).split(lengths)))
    assert_close(output, total.split(lengths)[rank])


def moves(rank: int, size: int) -> None:
    tensor = data(rank, 300_001, torch.int16)
    dist.broadcast(tensor, 1)
    assert_close(tensor, data(1, 300_001, torch.int16))

    whole = torch.empty(size * 5)
    dist.all_gather_into_tensor(whole, data(rank, 5))
    assert_close(whole, stacked(size, 5).flatten())
    parts = [torch.empty(peer) for peer in range(size)]
    dist.all_gather(parts, data(rank, rank))
    assert_close(parts, [data(peer, peer) for peer in range(size)])

    parts = [torch.empty(5) for _ in range(size)]
    dist.gather(data(rank, 5), parts if rank == 1 else None, 1)
    tensor = torch.empty(5)
    dist.scatter(tensor, parts if rank == 1 else None, 1)
    assert_close(tensor, data(rank, 5))

    tensor = data(rank, 2 * size)
    dist.all_to_all_single(tensor, tensor)
    assert_close(tensor, stacked(size, 2 * size)[:, 2 * rank : 2 * rank + 2].flatten())
    sent = [torch.full((peer, 3), rank) for peer in range(size)]
    expected = [torch.full((rank, 3), peer) for peer in range(size)]
    whole = torch.empty(rank * size, 3, dtype=torch.int64)
    dist.all_to_all_single(whole, torch.cat(sent), [rank] * size, list(range(size)))
    assert_close(whole, torch.cat(expected))
    parts = [torch.empty_like(part) for part in expected]
    dist.all_to_all(parts, sent)
    assert_close(parts, expected)

    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    expect.assertEqual(objects, ["x" * peer for peer in range(size)])


def awkward_tensors(rank: int, size: int) -> None:
    total = stacked(size, 12).sum(0).view(3, 4)
    matrix = torch.nn.Parameter(data(rank, 12).view(3, 4))
    dist.all_reduce(matrix[:, 1], async_op=True).get_future().wait()
    expected = data(rank, 12).view(3, 4)
    expected[:, 1] = total[:, 1]
    assert_close(matrix.detach(), expected)
    with torch.inference_mode():
        transposed = data(rank, 12).view(3, 4).t()
    dist.all_reduce(transposed, async_op=True).get_future().wait()
    assert_close(transposed, total.t())


def asynchronous(rank: int, size: int) -> None:
    tensors = [data(rank, 1000 * index) for index in range(20)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    dist.barrier()
    for index in reversed(range(20)):
        works[index].wait()
        assert works[index].is_completed()
        assert_close(tensors[index], stacked(size, 1000 * index).sum(0))

    # As in DDP's PowerSGD hook, a callback waits for a further collective. Only rank 0 has queued the next by then.
    def again(future: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if rank == 1:
        dist.recv(torch.empty(1), 0)
    first, later = dist.all_reduce(torch.ones(3), async_op=True), torch.ones(4)
    if rank != 0:
        first.wait()
    twice = first.get_future().then(again)
    last = dist.all_reduce(later, async_op=True)
    if rank == 0:
        dist.send(torch.empty(1), 1)
    last.wait()
    assert_close(twice.wait(), torch.full((3,), float(size * size)))
    assert_close(later, torch.full((4,), float(size)))

    # These reach the group from C++.
    world = dist.group.WORLD
    assert_close(functional.all_reduce(data(rank, 6), "sum", world) + 0, stacked(size, 6).sum(0))
    assert_close(functional.all_gather_tensor(data(rank, 6), 0, world) + 0, stacked(size, 6).flatten())


def transfers(rank: int, size: int) -> None:
    after, before = (rank + 1) % size, (rank - 1) % size
    received = torch.empty(300_001)
    works = [dist.isend(data(rank, 300_001), after)]
    dist.barrier()
    works.append(dist.irecv(received, before))
    for work in works:
        work.wait()
    assert_close(received, data(before, 300_001))

    column = torch.zeros(4, 2)
    batch = [dist.P2POp(dist.irecv, column[:, 1], after), dist.P2POp(dist.isend, data(rank, 8)[::2], before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(column, torch.stack([torch.zeros(4), data(after, 8)[::2]], 1))

    # The receive of tag 3 is posted first, and its send follows a reply to that of tag 1.
    first, second, third = torch.empty(1), torch.empty(2), torch.empty(0)
    if rank == 0:
        works = [dist.isend(data(1, 1), size - 1, tag=1), dist.isend(data(2, 2), size - 1, tag=2)]
        dist.recv(first, size - 1)
        dist.send(third, size - 1, tag=3)
        assert_close(first, data(1, 1))
    elif rank == size - 1:
        last = dist.irecv(third, 0, tag=3)
        dist.recv(second, 0, tag=2)
        dist.recv(first, 0, tag=1)
        dist.send(first, 0)
        last.wait()
        assert_close(second, data(2, 2))


def small_transfers(rank: int, size: int) -> None:
    after, before = (rank + 1) % size, (rank - 1) % size
    for index, count in enumerate([1, 256, 257, 257, 257, 0, 16384, 16384, 16384, 16385, 5, 5]):
        received = torch.empty(count)
        receive = dist.irecv(received, before)
        dist.send(data(rank + index, count), after)
        if index % 3 == 0:
            receive.get_future().wait()
        while index % 3 == 1 and not receive.is_completed():
            time.sleep(0.001)
        receive.wait()
        assert_close(received, data(before + index, count))

    # More than can run ahead. The receiver posts only the last, and does not look at it until they have ended.
    sends = [dist.isend(data(tag, 2), after, tag=tag) for tag in range(100)]
    dist.barrier()
    pairs = torch.empty(100, 2)
    last = dist.irecv(pairs[99], before, tag=99)
    for work in sends:
        work.wait()
    last.wait()
    for tag in range(99):
        dist.recv(pairs[tag], before, tag=tag)
    assert_close(pairs, torch.stack([data(tag, 2) for tag in range(100)]))


def receives_from_callbacks(rank: int, size: int) -> None:
    """Each message is sent only when the receiver asks for it."""
    if rank == 1:
        for index in range(3):
            dist.recv(torch.empty(1), 0)
            dist.send(data(index, 2), 0)
    elif rank == 0:
        pairs, works = torch.empty(3, 2), []

        def receive_more(_: object) -> None:
            second = dist.irecv(pairs[1], 1).get_future()
            dist.send(torch.empty(1), 1)
            second.wait()
            works.append(dist.irecv(pairs[2], 1))

        posted = dist.irecv(pairs[0], 1).get_future().then(receive_more)
        dist.send(torch.empty(1), 1)
        posted.wait()
        dist.send(torch.empty(1), 1)
        works[0].wait()
        assert_close(pairs, torch.stack([data(index, 2) for index in range(3)]))


def subgroups(rank: int, size: int) -> None:
    ends, alone = dist.new_group([0, size - 1]), dist.new_group([1])
    tensor = torch.tensor([rank + 1.0])
    if rank in (0, size - 1):
        dist.all_reduce(tensor, group=ends)
        expect.assertEqual(tensor.item(), size + 1)
        dist.destroy_process_group(ends)
    elif rank == 1:
        dist.all_reduce(tensor, group=alone)
        expect.assertEqual(tensor.item(), 2)
    expect.assertEqual(dist.get_backend(), "ferry")


def everything(rank: int, size: int) -> None:
    collectives = (reductions, moves, awkward_tensors, asynchronous)
    for case in (*collectives, transfers, small_transfers, receives_from_callbacks, subgroups):
        case(rank, size)
    dist.barrier()


class Operations(unittest.TestCase):
    def test_one_node(self) -> None:
        ranks.run(everything, 3)

    def test_two_nodes(self) -> None:
        ranks.run(everything, 3, nodes=2)
