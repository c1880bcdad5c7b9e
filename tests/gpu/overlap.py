"""Times the first rank's matmuls beside communication: beside operations that only wait, and beside AllGathers.

Run it as `ferryctl run -- torchrun --nproc-per-node 2 tests/gpu/overlap.py`, under MPS if ranks share a GPU.
With NCCL's library in LD_PRELOAD instead, it times that.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch_checks.memory import nccl_allocator

REPEATS, MATMULS, GATHERS_EACH = 7, 10, 8
MIB = 1 << 20
LATE_SECONDS = 0.01

Call = Callable[[], object]


class Matmuls:
    def __init__(self, size: int, on_cpus: dist.ProcessGroup) -> None:
        self.factor = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
        self.product = torch.empty_like(self.factor)
        self.side = torch.cuda.Stream(priority=-1)
        self.on_cpus = on_cpus

    def run(self, before: Call, between: Call, waits_for_side: bool) -> float:
        start, end = (
            torch.cuda.Event(enable_timing=True),
            torch.cuda.Event(enable_timing=True),
        )
        torch.cuda.synchronize()
        dist.barrier(self.on_cpus)
        with torch.cuda.stream(self.side):
            before()
        start.record()
        for _ in range(MATMULS):
            if dist.get_rank() == 0:
                torch.mm(self.factor, self.factor, out=self.product)
            with torch.cuda.stream(self.side):
                between()
        if waits_for_side:
            torch.cuda.current_stream().wait_stream(self.side)
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end)

    def beside_wait(self, call: Call) -> float:
        """The other ranks make the call only after the matmuls have ended."""

        def before() -> None:
            time.sleep(LATE_SECONDS if dist.get_rank() else 0)
            call()

        return statistics.median(self.run(before, nothing, False) for _ in range(REPEATS))

    def beside_traffic(self, call: Call) -> float:
        def between() -> None:
            for _ in range(GATHERS_EACH):
                call()

        return statistics.median(self.run(nothing, between, True) for _ in range(REPEATS))


def nothing() -> None:
    pass


def waits_time(on_cpus: dist.ProcessGroup) -> dict[str, float]:
    matmuls, message = (
        Matmuls(4096, on_cpus),
        torch.zeros(4 * MIB, dtype=torch.uint8, device="cuda"),
    )
    return {
        "alone": matmuls.beside_wait(nothing),
        "a receive": matmuls.beside_wait(
            lambda: dist.send(message, 0) if dist.get_rank() else dist.recv(message, 1)
        ),
        "an AllReduce": matmuls.beside_wait(lambda: dist.all_reduce(message)),
    }


def gather_buffers() -> tuple[torch.Tensor, torch.Tensor]:
    part = torch.ones(32 * MIB, dtype=torch.uint8, device="cuda")
    return torch.empty(len(part) * dist.get_world_size(), dtype=torch.uint8, device="cuda"), part


def traffic_time(on_cpus: dist.ProcessGroup) -> dict[str, float]:
    assert dist.group.WORLD
    backend: Any = dist.group.WORLD._get_backend(torch.device("cuda"))
    matmuls, (whole, part) = Matmuls(8192, on_cpus), gather_buffers()
    allocator: Any = nccl_allocator()
    pool = torch.cuda.MemPool(allocator[0])
    with torch.cuda.use_mem_pool(pool):
        registered = list(gather_buffers())
    backend.register_mem_pool(pool, True)
    times = {
        "alone": matmuls.beside_traffic(nothing),
        "plain copies": matmuls.beside_traffic(
            lambda: [block.copy_(part) for block in whole.split(len(part))]
        ),
        "AllGathers": matmuls.beside_traffic(lambda: dist.all_gather_into_tensor(whole, part)),
        "AllGathers in windows": matmuls.beside_traffic(lambda: dist.all_gather_into_tensor(*registered)),
    }
    backend.deregister_mem_pool(pool)
    registered.clear()  # before its pool
    return times


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    on_cpus = dist.new_group(backend="gloo")
    for times in waits_time(on_cpus), traffic_time(on_cpus):
        if dist.get_rank() == 0:
            print(
                f"| {MATMULS} matmuls, ms | "
                + " | ".join(f"{name}: {ms:.2f}" for name, ms in times.items())
                + " |"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
