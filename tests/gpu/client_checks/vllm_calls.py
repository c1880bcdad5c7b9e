"""The calls that a worker of vLLM 0.36 makes, from start-up to shutdown, without vLLM itself.

vLLM opens the library with ctypes, and makes communicators of its own beside those of torch.distributed.
"""

import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch_checks.daemon import ferry_use_check, ferryctl_await
from torch_checks.memory import nccl_allocator

from .job import Job, data, stack

HIDDEN, LAYERS = 4096, 3
DECODE_BATCHES, PREFILL_BATCH = (256, 24, 8, 1), 1000  # the largest is captured first
BFLOAT16, SUM, SUSPEND_MEM, WIN_COLL_SYMMETRIC = 9, 0, 1, 1

library = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"])
library.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def call(name: str, *arguments: object) -> None:
    """Passes a tensor as its address, which is NULL if it is empty."""
    words = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    if getattr(library, f"nccl{name}")(*words):
        raise RuntimeError(f"nccl{name}: {library.ncclGetLastError(None).decode()}")


def count(tensor: torch.Tensor) -> ctypes.c_size_t:
    return ctypes.c_size_t(tensor.numel())


def rows(rank: int, batch: int, salt: int = 0) -> torch.Tensor:
    return torch.from_numpy(data(rank, batch * HIDDEN, salt)).to("cuda", torch.bfloat16).view(batch, HIDDEN)


def values(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy().reshape(-1)


class Comm:
    def __init__(self, job: Job) -> None:
        def id_make() -> bytes:
            call("GetUniqueId", ctypes.byref(made := UniqueId()))
            return bytes(made)

        self.job, self.handle = job, ctypes.c_void_p()
        unique_id = UniqueId.from_buffer_copy(job.share(id_make))
        call("CommInitRank", ctypes.byref(self.handle), job.count, unique_id, job.rank)
        job.aborts.append(self.abort)
        job.expect("the warm-up", values(self.all_reduce(rows(0, 1)[0, :1])), job.count * data(0, 1))

    def enqueue(self, name: str, *arguments: object) -> None:
        call(name, *arguments, self.handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))

    def all_reduce(self, source: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        output = torch.empty_like(source) if output is None else output
        self.enqueue("AllReduce", source, output, count(source), BFLOAT16, SUM)
        return output

    def abort(self) -> None:
        handle, self.handle = self.handle, ctypes.c_void_p()
        if handle:
            call("CommAbort", handle)


class Model:
    """An AllReduce in each layer, and an AllGather of the logits. All graphs share one memory pool."""

    def __init__(self, comm: Comm, all_reduce: Callable[[torch.Tensor], torch.Tensor], pool: object) -> None:
        self.job, self.comm, self.all_reduce = comm.job, comm, all_reduce
        self.input, self.pool = rows(0, PREFILL_BATCH), pool
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}

    def forward(self, batch: int) -> torch.Tensor:
        hidden = self.input[:batch]
        for _ in range(LAYERS):
            hidden = self.all_reduce((hidden + self.job.rank) % 29)
        logits = hidden.new_empty(self.job.count, batch, HIDDEN)
        self.comm.enqueue("AllGather", hidden + self.job.rank, logits, count(hidden), BFLOAT16)
        return logits

    def capture(self, warm_up: bool) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for batch in DECODE_BATCHES:
                if warm_up:
                    self.forward(batch)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self.pool, stream):
                    self.graphs[batch] = graph, self.forward(batch)
        torch.cuda.synchronize()

    def serve(self, what: str, batches: tuple[int, ...]) -> None:
        """Steps follow each other without a wait, as under vLLM's asynchronous scheduling."""
        inputs, results = [rows(0, batch, salt) for salt, batch in enumerate(batches)], []
        for hidden in inputs:
            self.input[: len(hidden)] = hidden
            if len(hidden) in self.graphs:
                graph, logits = self.graphs[len(hidden)]
                graph.replay()
                results.append(logits.clone())
            else:
                results.append(self.forward(len(hidden)))
        for step, (hidden, got) in enumerate(zip(inputs, results)):
            for _ in range(LAYERS):
                hidden = torch.stack([(hidden + rank) % 29 for rank in self.job.ranks]).sum(0)
            wanted = torch.stack([hidden + rank for rank in self.job.ranks])
            self.job.expect(f"step {step} {what}", values(got), values(wanted))


def experts_check(job: Job, comm: Comm, batches: list[int]) -> None:
    """Ranks have unequal batches, so they gather and scatter with a group of rooted collectives."""
    own, tokens = rows(job.rank, batches[job.rank]), rows(job.count, sum(batches))
    call("GroupStart")
    for root, part in enumerate(tokens.split(batches)):
        comm.enqueue("Broadcast", own, part, count(part), BFLOAT16, root)
    call("GroupEnd")
    wanted = np.concatenate([data(rank, batch * HIDDEN) for rank, batch in enumerate(batches)])
    job.expect(f"the gathered batches {batches}", values(tokens), wanted)

    tokens += job.rank
    call("GroupStart")
    for root, part in enumerate(tokens.split(batches)):
        comm.enqueue("Reduce", part, own, count(part), BFLOAT16, SUM, root)
    call("GroupEnd")
    wanted = job.count * data(job.rank, own.numel()) + sum(job.ranks)
    job.expect(f"the scattered batches {batches}", values(own), wanted)


def pipeline_check(job: Job, comm: Comm) -> None:
    """Activations go down the stages through torch.distributed, and the sampled tokens come back."""
    hidden, last = rows(job.rank, 24), job.count - 1
    if job.rank > 0:
        dist.irecv(hidden, job.previous).wait()
    hidden += 1
    if job.rank < last:
        dist.isend(hidden, job.next).wait()
    comm.enqueue("Broadcast", hidden if job.rank == last else None, hidden, count(hidden), BFLOAT16, last)
    job.expect("the last stage's output", values(hidden), data(0, hidden.numel()) + job.count)

    share = rows(job.rank, 24 // job.count)
    comm.enqueue("ReduceScatter", rows(job.rank, 24), share, count(share), BFLOAT16, SUM)
    job.expect(
        "a sequence's share",
        values(share),
        np.split(stack(job.ranks, 24 * HIDDEN).sum(0), job.count)[job.rank],
    )


def invariance_check(job: Job, comm: Comm) -> None:
    """VLLM_BATCH_INVARIANT=1 needs a row's sum to have the same bits in every batch."""
    torch.manual_seed(job.rank)
    hidden = torch.randn(PREFILL_BATCH, HIDDEN, device="cuda", dtype=torch.bfloat16)
    whole = comm.all_reduce(hidden)
    for batch in DECODE_BATCHES:
        job.expect(
            f"the bits of {batch} rows", values(comm.all_reduce(hidden[-batch:])), values(whole[-batch:])
        )


def windows_check(job: Job, comm: Comm) -> None:
    """With VLLM_USE_NCCL_SYMM_MEM=1, ncclMemAlloc and window registration come in the middle of a capture."""
    pool, graph_pool = torch.cuda.MemPool(nccl_allocator()[0]), torch.cuda.graph_pool_handle()
    windows: dict[int, ctypes.c_void_p] = {}

    def all_reduce(hidden: torch.Tensor) -> torch.Tensor:
        torch._C._cuda_endAllocateToPool(hidden.device.index, graph_pool)
        with torch.cuda.use_mem_pool(pool):
            source, output = torch.empty_like(hidden), torch.empty_like(hidden)
        for segment in pool.snapshot():
            if (address := segment["address"]) not in windows:
                windows[address] = ctypes.c_void_p()
                extent = ctypes.c_void_p(address), ctypes.c_size_t(segment["total_size"])
                call(
                    "CommWindowRegister",
                    comm.handle,
                    *extent,
                    ctypes.byref(windows[address]),
                    WIN_COLL_SYMMETRIC,
                )
        torch._C._cuda_beginAllocateCurrentThreadToPool(hidden.device.index, graph_pool)
        return comm.all_reduce(source.copy_(hidden), output)

    model = Model(comm, all_reduce, graph_pool)
    model.capture(warm_up=False)
    model.serve("on windows", DECODE_BATCHES * 2)
    ferryctl_await("buffers", lambda found: any(row["uses"] for row in found), "a zero-copy operation")
    model.graphs.clear()
    for window in windows.values():
        call("CommWindowDeregister", comm.handle, window)


def run(job: Job) -> str:
    torch.cuda.set_device(job.gpu())
    dist.init_process_group("nccl", f"file://{job.folder}/store", rank=job.rank, world_size=job.count)
    job.aborts.append(dist.distributed_c10d._abort_process_group)
    tensor_parallel, expert_parallel = Comm(job), Comm(job)
    model = Model(tensor_parallel, tensor_parallel.all_reduce, torch.cuda.graph_pool_handle())
    model.serve("of profiling", (PREFILL_BATCH,))
    ferry_use_check()
    model.capture(warm_up=True)
    model.serve("of serving", (PREFILL_BATCH, 1, 1, 8, 256, 3, 24, 1, 300, 8, 8))
    for batches in [1, 0, 300, 7], [0, 2, 0, 0]:
        experts_check(job, expert_parallel, batches)
    pipeline_check(job, expert_parallel)
    invariance_check(job, tensor_parallel)

    call("CommSuspend", tensor_parallel.handle, SUSPEND_MEM)
    call("CommResume", tensor_parallel.handle)
    model.serve("after sleeping", (1, PREFILL_BATCH, 256))
    windows_check(job, expert_parallel)

    # vLLM aborts from another thread, while its graphs still exist.
    for comm in expert_parallel, tensor_parallel:
        thread = threading.Thread(target=comm.abort, daemon=True)
        thread.start()
        thread.join(5)
        job.expect("the abort is still running", thread.is_alive(), False)
    dist.destroy_process_group()
    return f"PyTorch {torch.__version__}"
