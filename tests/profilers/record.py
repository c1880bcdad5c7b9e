"""usage: ferryctl run -- python tests/profilers/record.py FOLDER

Profiles three ranks with PyTorch on a GPU, and writes a trace for each. In each step rank 2 is late for a
ReduceScatter, and then rank 1 a little late for an AllGather. Other collectives follow the steps.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

RANKS, STEPS, COUNT = 3, 4, 2**24
LATE_CYCLES, LESS_LATE_CYCLES = 16_000_000, 2_000_000


def others_run(rank: int, part: torch.Tensor, whole: torch.Tensor) -> None:
    dist.all_reduce(part[:8])
    dist.broadcast(part[:4096], 0)
    dist.reduce(part[:4096], 0)
    dist.all_to_all_single(whole[: RANKS * 8], part[: RANKS * 8])
    ring = [
        dist.P2POp(dist.isend, part[:8], (rank + 1) % RANKS),
        dist.P2POp(dist.irecv, whole[:8], (rank - 1) % RANKS),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def step_run(rank: int, part: torch.Tensor, whole: torch.Tensor) -> None:
    torch.cuda._sleep(LATE_CYCLES if rank == 2 else 1)
    dist.reduce_scatter_tensor(part, whole)
    torch.cuda._sleep(LESS_LATE_CYCLES if rank == 1 else 1)
    dist.all_gather_into_tensor(whole, part)


def rank_run(rank: int, folder: Path, store: str) -> None:
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS, device_id=device)
    part, whole = torch.zeros(COUNT, device=device), torch.zeros(RANKS * COUNT, device=device)
    step_run(rank, part, whole)
    others_run(rank, part, whole)
    torch.cuda.synchronize()
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"rank{rank}.json.gz")),
    ) as profile:
        for step in range(1 + STEPS):
            step_run(rank, part, whole)
            if step == 1:
                others_run(rank, part, whole)
            torch.cuda.synchronize()
            profile.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.makedirs(sys.argv[1], exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (Path(sys.argv[1]), f"{scratch}/store")
        torch.multiprocessing.start_processes(rank_run, arguments, RANKS, start_method="fork")
