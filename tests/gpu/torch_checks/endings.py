"""Cases that abort or shrink a process group while all its ranks are alive."""

import logging

import torch.distributed as dist

from .rank import Rank, expect


def strand(rank: Rank) -> None:
    """Leaves all ranks but the last with a kernel that waits for that one."""
    rank.sums_check(range(rank.count))
    if rank.index < rank.count - 1:
        work = dist.all_reduce(rank.data(rank.index, 2**20), async_op=True)
        expect(not work.is_completed(), "an all_reduce ended although a rank had not entered it")
    rank.meet()


def case_abort(rank: Rank) -> None:
    rank.need_gpu()
    strand(rank)
    dist.distributed_c10d._abort_process_group()
    rank.synchronize()
    rank.group_open()
    rank.sums_check(range(rank.count))


class Complaints(logging.Handler):
    """shrink_group() only logs it if the old group cannot be destroyed."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(self.format(record))


def last_rank_drop(rank: Rank, flags: int) -> None:
    complaints, logger = Complaints(), dist.distributed_c10d.logger
    logger.addHandler(complaints)
    dist.shrink_group([rank.count - 1], shrink_flags=flags)
    logger.removeHandler(complaints)
    expect(not complaints.texts, f"shrink_group warned: {complaints.texts}")
    place = dist.get_rank(), dist.get_world_size()
    expect(place == (rank.index, rank.count - 1), f"after the shrink, the rank and size are {place}")
    rank.sums_check(range(rank.count - 1))


def case_shrink(rank: Rank) -> None:
    rank.need_gpu()
    rank.sums_check(range(rank.count))
    if rank.index < rank.count - 1:
        last_rank_drop(rank, dist.distributed_c10d.SHRINK_DEFAULT)


def case_shrink_abort(rank: Rank) -> None:
    rank.need_gpu()
    strand(rank)
    if rank.index < rank.count - 1:
        last_rank_drop(rank, dist.distributed_c10d.SHRINK_ABORT)
    rank.meet()
    if rank.index == rank.count - 1:
        dist.distributed_c10d._abort_process_group()
