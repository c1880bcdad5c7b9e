"""Cases for the calls of torch.distributed."""

import torch
import torch.distributed as dist

from .rank import SIZES, Rank, expect, expect_equal


def subgroup_check(rank: Rank, members: list[int], group: dist.ProcessGroup) -> None:
    rank.sums_check(members, group)
    tensor = rank.data(rank.index, 5000)
    dist.broadcast(tensor, members[-1], group)
    expect_equal(tensor, rank.data(members[-1], 5000), f"broadcast among {members}")


def case_subgroups(rank: Rank) -> None:
    for members in [0, 2], [1, 2, 3], [3]:
        group = dist.new_group(members)
        if rank.index in members:
            subgroup_check(rank, members, group)
    for parts in ([[0, 1], [2, 3]], [[0, 1, 3]]) if rank.on_gpu else ():
        group = dist.split_group(split_ranks=parts)
        own = [members for members in parts if rank.index in members]
        expect((group is not None) == bool(own), f"split_group({parts}) gave {group}")
        if own:
            subgroup_check(rank, own[0], group)
    rank.sums_check(range(rank.count))


def case_batch_isend_irecv(rank: Rank) -> None:
    """Each rank has several messages of different sizes for each peer, in one batch."""
    peers = [peer for peer in range(rank.count) if peer != rank.index]
    inbox = {(peer, size): rank.poison(size + peer) for peer in peers for size in SIZES}
    batch = []
    for (peer, size), tensor in inbox.items():
        batch.append(dist.P2POp(dist.isend, rank.data(rank.index, size + rank.index, salt=peer), peer))
        batch.append(dist.P2POp(dist.irecv, tensor, peer))
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    for (peer, size), tensor in inbox.items():
        expect_equal(tensor, rank.data(peer, size + peer, salt=rank.index), f"{size} from rank {peer}")

    token = rank.data(rank.index, 1001)
    if rank.index > 0:
        dist.recv(token, rank.index - 1)
    if rank.index < rank.count - 1:
        dist.send(token, rank.index + 1)
    expect_equal(token, rank.data(0, 1001), "a chain of send and recv")


def case_all_to_all_single(rank: Rank) -> None:
    """Uneven parts, some of them empty, and then even ones."""
    ranks = range(rank.count)
    for unit, even in (1, False), (250_001, False), (1001, True):
        sizes = [[unit if even else unit * ((3 * giver + taker) % 5) for taker in ranks] for giver in ranks]
        given, taken = sizes[rank.index], [sizes[giver][rank.index] for giver in ranks]
        inputs = torch.cat([rank.data(rank.index, given[taker], salt=taker) for taker in ranks])
        output = rank.poison(sum(taken))
        dist.all_to_all_single(output, inputs, None if even else taken, None if even else given)
        wanted = torch.cat([rank.data(giver, taken[giver], salt=rank.index) for giver in ranks])
        expect_equal(output, wanted, f"parts of {taken}")


def gathered(rank: Rank, size: int, salt: int = 0) -> torch.Tensor:
    return torch.cat([rank.data(peer, size, salt) for peer in range(rank.count)])


def scattered(rank: Rank, size: int, salt: int = 0) -> torch.Tensor:
    return rank.total(range(rank.count), size * rank.count, salt).chunk(rank.count)[rank.index]


def case_coalescing(rank: Rank) -> None:
    sums = [rank.data(rank.index, size) for size in SIZES]
    with dist._coalescing_manager():
        for tensor in sums:
            dist.all_reduce(tensor)
    wholes, parts = [rank.poison(size * rank.count) for size in SIZES], [rank.poison(size) for size in SIZES]
    with dist._coalescing_manager(async_ops=True) as gathers:
        for size, whole in zip(SIZES, wholes):
            dist.all_gather_into_tensor(whole, rank.data(rank.index, size))
    with dist._coalescing_manager(async_ops=True) as scatters:
        for size, part in zip(SIZES, parts):
            dist.reduce_scatter_tensor(part, rank.data(rank.index, size * rank.count))
    gathers.wait()
    scatters.wait()
    for size, tensor, whole, part in zip(SIZES, sums, wholes, parts):
        expect_equal(tensor, rank.total(range(rank.count), size), f"all_reduce of {size}")
        expect_equal(whole, gathered(rank, size), f"all_gather of {size}")
        expect_equal(part, scattered(rank, size), f"reduce_scatter of {size}")
    if rank.on_gpu:
        uneven_gather_check(rank)


def uneven_gather_check(rank: Rank) -> None:
    """PyTorch coalesces a broadcast from each rank."""
    outputs = [rank.poison(1 + 100_000 * peer) for peer in range(rank.count)]
    dist.all_gather(outputs, rank.data(rank.index, len(outputs[rank.index])))
    for peer, output in enumerate(outputs):
        expect_equal(output, rank.data(peer, len(output)), f"rank {peer}'s part of an uneven all_gather")


def graph_check(rank: Rank, size: int) -> None:
    """Collectives on the capturing stream and on the group's own, with eager ones between the replays."""
    source = rank.data(rank.index, size * rank.count)
    whole, part = rank.poison(size * rank.count), rank.poison(size)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * source
        dist.all_reduce(doubled)
        dist.all_gather_into_tensor(whole, source[:size], async_op=True).wait()
        dist.reduce_scatter_tensor(part, source)
    for salt in range(1, 4):
        source.copy_(rank.data(rank.index, len(source), salt))
        graph.replay()
        rank.sums_check(range(rank.count))
        what = f"of {size} in replay {salt}"
        expect_equal(doubled, 2 * rank.total(range(rank.count), len(source), salt), f"all_reduce {what}")
        expect_equal(whole, gathered(rank, size, salt), f"all_gather {what}")
        expect_equal(part, scattered(rank, size, salt), f"reduce_scatter {what}")


def case_graph(rank: Rank) -> None:
    rank.need_gpu()
    for size in SIZES:
        graph_check(rank, size)


def case_time_estimator(rank: Rank) -> None:
    rank.need_gpu()
    estimates = []
    for size in 1000, 2**25:
        tensor = rank.data(rank.index, size)
        with dist._time_estimator(device=rank.device) as estimator:
            dist.all_reduce(tensor)
        expect_equal(tensor, rank.data(rank.index, size), "the tensor of an estimated all_reduce")
        estimates.append(estimator.estimated_time)
    expect(0 < estimates[0] < estimates[1], f"the estimates for 4 kB and 128 MiB are {estimates} us")
    rank.sums_check(range(rank.count))
    rank.record(note=f"(4 kB: {estimates[0]:.1f} us, 128 MiB: {estimates[1]:.0f} us)")
