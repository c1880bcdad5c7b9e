"""Cases for the kinds of memory that PyTorch's allocator hands to a collective."""

import ctypes
import functools
from typing import Any

import torch
import torch.distributed as dist

from .daemon import ferryctl_await
from .operations import graph_check
from .rank import Rank, expect, expect_equal
from .training import case_ddp

POOL_ELEMENTS = 2**22  # enough for a segment of its own


def case_expandable_segments(rank: Rank) -> None:
    """A graph's buffers span several pieces of a segment, which then shrinks and grows again."""
    rank.need_gpu()
    for size in 2**22, 2**23 + 1:
        graph_check(rank, size)
        kinds = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
        expect(True in kinds, "PyTorch made no expandable segment")
        torch.cuda.empty_cache()
    case_ddp(rank)


@functools.cache
def nccl_allocator() -> tuple[object, ...]:
    """An allocator over ncclMemAlloc, and the callbacks that it needs alive.

    PyTorch offers its own, `mem_allocator`, only on GPUs that have multicast.
    """
    library = ctypes.CDLL(None)  # whichever PyTorch uses

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def allocate(size: int, _device: int, _stream: int) -> int | None:
        pointer = ctypes.c_void_p()
        library.ncclMemAlloc(ctypes.byref(pointer), ctypes.c_size_t(size))
        return pointer.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def free(pointer: int, _size: int, _device: int, _stream: int) -> None:
        library.ncclMemFree(ctypes.c_void_p(pointer))

    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free)]
    return torch._C._cuda_customAllocator(*addresses), allocate, free


def replay_check(rank: Rank, graph: torch.cuda.CUDAGraph, tensor: torch.Tensor, salt: int) -> None:
    tensor.copy_(rank.data(rank.index, len(tensor), salt))
    graph.replay()
    expect_equal(tensor, rank.total(range(rank.count), len(tensor), salt), f"all_reduce in replay {salt}")


def all_reduce_capture(rank: Rank, tensor: torch.Tensor) -> torch.cuda.CUDAGraph:
    dist.all_reduce(tensor)  # the warm-up that PyTorch asks for
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    ferryctl_await("buffers", lambda rows: all(row["state"] != "pending" for row in rows), "all mapped")
    rank.meet()
    return graph


def case_graph_after_remap(rank: Rank) -> None:
    """Emptying the cache unmaps an expandable segment's pages, and the next tensor gets new ones there."""
    rank.need_gpu()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):  # which has segments of its own
        anchor = torch.empty(POOL_ELEMENTS, device=rank.device)
        tensor = torch.empty(8 * POOL_ELEMENTS, device=rank.device)
        address, graph = tensor.data_ptr(), all_reduce_capture(rank, tensor)
        replay_check(rank, graph, tensor, 1)
        del tensor
        torch.cuda.empty_cache()
        tensor = torch.empty(8 * POOL_ELEMENTS, device=rank.device)
        expect(tensor.data_ptr() == address, "the address did not come again, so nothing was tested")
        replay_check(rank, graph, tensor, 2)
        del anchor


def free_bytes(rank: Rank) -> int:
    torch.cuda.empty_cache()
    rank.meet()
    free = int(torch.cuda.mem_get_info()[0])
    rank.meet()
    return free


def case_graph_memory(rank: Rank) -> None:
    """Deleted graphs give their memory back while another graph lives."""
    rank.need_gpu()
    small = rank.poison(POOL_ELEMENTS)
    lasting = all_reduce_capture(rank, small)
    gains = []
    for _ in range(3):
        large = rank.poison(2**26)
        graph = all_reduce_capture(rank, large)
        graph.replay()
        rank.synchronize()
        before = free_bytes(rank)
        del graph, large
        gains.append((free_bytes(rank) - before) >> 20)
    # The median, since other sets allocate on the same GPU.
    expect(sorted(gains)[1] > 128, f"deleting graphs of 256 MiB gave back {gains} MiB")
    replay_check(rank, lasting, small, 1)


def registrations_await(tensors: list[torch.Tensor], purpose: str, least_uses: int) -> None:
    def covers(row: dict[str, Any], tensor: torch.Tensor) -> bool:
        inside = 0 <= tensor.data_ptr() - int(row["address"], 16) < row["size"]
        return inside and (row["purpose"], row["state"]) == (purpose, "ready") and row["uses"] >= least_uses

    ferryctl_await(
        "buffers",
        lambda rows: all(any(covers(row, tensor) for row in rows) for tensor in tensors),
        f"a ready {purpose}, lent {least_uses} times, at each of {[hex(t.data_ptr()) for t in tensors]}",
    )


def pool_use(rank: Rank, pool: torch.cuda.MemPool, purpose: str) -> None:
    """One segment exists when the pool is registered, and the allocator's hook registers the other."""
    backend = dist.group.WORLD._get_backend(rank.device)
    with torch.cuda.use_mem_pool(pool):
        early = torch.empty(POOL_ELEMENTS, device=rank.device)
    backend.register_mem_pool(pool, purpose == "window")
    with torch.cuda.use_mem_pool(pool):
        late = torch.empty(POOL_ELEMENTS * rank.count, device=rank.device)
    registrations_await([early, late], purpose, least_uses=0)
    rank.meet()

    ranks = range(rank.count)
    early.copy_(rank.data(rank.index, len(early)))
    dist.all_gather_into_tensor(late, early)
    expect_equal(late, torch.cat([rank.data(peer, len(early)) for peer in ranks]), "all_gather")
    late.copy_(rank.data(rank.index, len(late)))
    dist.all_reduce(late)
    expect_equal(late, rank.total(ranks, len(late)), "all_reduce")
    registrations_await([early, late], purpose, least_uses=1)

    backend.deregister_mem_pool(pool)
    ferryctl_await("buffers", lambda rows: all(row["purpose"] != purpose for row in rows), "them gone")
    del early, late  # before their pool


def case_pool_buffers(rank: Rank) -> None:
    rank.need_gpu()
    pool_use(rank, torch.cuda.MemPool(nccl_allocator()[0]), "buffer")


def case_pool_windows(rank: Rank) -> None:
    rank.need_gpu()
    pool_use(rank, torch.cuda.MemPool(nccl_allocator()[0]), "window")


def case_pool_cuda_malloc(rank: Rank) -> None:
    rank.need_gpu()
    pool_use(rank, torch.cuda.MemPool(), "buffer")
