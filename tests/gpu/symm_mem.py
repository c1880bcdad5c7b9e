"""Times an AllReduce from graphs, beside the one-shot and two-shot kernels of PyTorch's symmetric memory.

Run it as `ferryctl run -- torchrun --nproc-per-node 4 tests/gpu/symm_mem.py`, under MPS if ranks share a GPU.
"""

import os
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

CALLS, REPEATS = 100, 7
SIZES_KIB = (16, 32, 64, 128, 256, 512, 1024, 2048)


def microseconds(call: Callable[[], object], on_cpus: dist.ProcessGroup) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    call()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        dist.barrier(on_cpus)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(times)


def size_time(kib: int, on_cpus: dist.ProcessGroup) -> list[float]:
    assert dist.group.WORLD
    group = dist.group.WORLD.group_name
    shared = symm_mem.empty(kib * 512, dtype=torch.bfloat16, device="cuda").zero_()
    symm_mem.rendezvous(shared, group)
    plain = torch.zeros(kib * 512, dtype=torch.bfloat16, device="cuda")
    calls = (
        lambda: dist.all_reduce(plain),
        lambda: torch.ops.symm_mem.one_shot_all_reduce_out(shared, "sum", group, plain),
        lambda: torch.ops.symm_mem.two_shot_all_reduce_(shared, "sum", group),
    )
    return [microseconds(call, on_cpus) for call in calls]


def main() -> None:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    on_cpus = dist.new_group(backend="gloo")
    rows = {kib: size_time(kib, on_cpus) for kib in SIZES_KIB}
    if dist.get_rank() == 0:
        print(f"| KiB, {dist.get_world_size()} ranks | all_reduce, µs | One shot | Two shots |")
        print("|---" * 4 + "|")
        for kib, times in rows.items():
            print(f"| {kib} | " + " | ".join(f"{time:.1f}" for time in times) + " |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
