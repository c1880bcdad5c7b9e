"""Bad arguments, timeouts and dead ranks give errors that name their cause."""

import os
import unittest
from datetime import timedelta

import ranks
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

expect = unittest.TestCase()


def bad_arguments(rank: int, size: int) -> None:
    tensor = torch.ones(3)
    for text, call in {
        "is on meta": lambda: dist.all_reduce(torch.ones(3, device="meta")),
        "dense tensors": lambda: dist.all_reduce(tensor.to_sparse()),
        "cannot reduce torch.int16": lambda: dist.all_reduce(tensor.short()),
        "with BXOR": lambda: dist.all_reduce(tensor, dist.ReduceOp.BXOR),
        "must have 6 of torch.float32": lambda: dist.all_gather_into_tensor(torch.ones(5), tensor),
        "has 1 tensors": lambda: dist.all_gather([tensor], tensor),
        "cannot be split evenly": lambda: dist.all_to_all_single(torch.ones(3), tensor),
        "pass `src`": lambda: dist.recv(tensor),
    }.items():
        expect.assertRaisesRegex(ValueError, text, call)
    dist.all_reduce(tensor)
    expect.assertEqual(tensor.tolist(), [size] * 3)


def mismatches(rank: int, size: int) -> None:
    group = dist.new_group()
    with expect.assertRaisesRegex(dist.DistBackendError, "disagree on the count|aborted"):
        dist.all_reduce(torch.ones(3 + rank), group=group)
    if rank == 0:
        dist.isend(torch.ones(4), 1)
    else:
        with expect.assertRaisesRegex(
            dist.DistBackendError, "sent 16 bytes with tag 0, and the receive has 12"
        ):
            dist.recv(torch.ones(3), 0)
    dist.barrier()


def timeouts(rank: int, size: int) -> None:
    group = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        expect.assertRaisesRegex(dist.DistBackendError, "timed out", work.wait, timedelta(milliseconds=10))
        group.set_timeout(timedelta(seconds=0.2))
        with expect.assertRaisesRegex(dist.DistBackendError, "timed out after 0.2 s"):
            dist.recv(torch.ones(1), 1, group)
        for _ in range(2):
            with expect.assertRaisesRegex(dist.DistBackendError, "timed out after 0.2 s"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.send(torch.ones(1), 1)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        with expect.assertRaisesRegex(dist.DistBackendError, "rank 0"):
            dist.all_reduce(torch.ones(1), group=group)
        dist.all_reduce(torch.ones(1))


def missing_rank(rank: int, size: int) -> None:
    if rank == 0:
        with expect.assertRaisesRegex(dist.DistBackendError, "timed out after 0.3 s"):
            dist.new_group(timeout=timedelta(seconds=0.3))
    dist.barrier()


def death_under_ddp(rank: int, size: int) -> None:
    with expect.assertRaisesRegex(RuntimeError, r"rank 1 \(host .*, pid \d+\)"):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        if rank == 1:
            os._exit(0)
        model(torch.ones(4)).sum().backward()


def unfinished_receive(rank: int, size: int) -> None:
    work = dist.irecv(torch.ones(1), 1 - rank)
    dist.barrier()
    dist.destroy_process_group()
    expect.assertRaises(dist.DistBackendError, work.wait)


class Failures(unittest.TestCase):
    def test_bad_arguments_leave_the_group_usable(self) -> None:
        ranks.run(bad_arguments)

    def test_ranks_that_disagree_get_an_error(self) -> None:
        ranks.run(mismatches)

    def test_a_timeout_fails_its_group_alone(self) -> None:
        ranks.run(timeouts)

    def test_a_new_group_times_out(self) -> None:
        ranks.run(missing_rank)

    def test_ddp_names_a_dead_rank(self) -> None:
        ranks.run(death_under_ddp)
        ranks.run(death_under_ddp, nodes=2)

    def test_destroying_fails_a_receive_that_waits(self) -> None:
        ranks.run(unfinished_receive)
