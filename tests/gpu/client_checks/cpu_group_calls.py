"""PyTorch with the "ferry" back end for CPU tensors beside a group on GPUs, so with two copies of the library."""

import ferry
import torch
import torch.distributed as dist
from torch_checks.daemon import ferryctl_await

from .job import SIZES, Job, data, stack


def run(job: Job) -> str:
    ferry.register_torch()
    device = torch.device("cuda", job.gpu())
    torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl", f"file://{job.folder}/store", rank=job.rank, world_size=job.count, device_id=device
    )
    job.aborts.append(dist.distributed_c10d._abort_process_group)
    cpu_group = dist.new_group(backend="ferry")
    for size in SIZES:
        on_gpu = torch.from_numpy(data(job.rank, size)).to(device)
        on_cpu = torch.from_numpy(data(job.rank, size, 1))
        works = (
            dist.all_reduce(on_gpu, async_op=True),
            dist.all_reduce(on_cpu, group=cpu_group, async_op=True),
        )
        for salt, (work, tensor) in enumerate(zip(works, (on_gpu, on_cpu))):
            work.wait()
            job.expect(
                f"{size} on {tensor.device}", tensor.cpu().numpy(), stack(job.ranks, size, salt).sum(0)
            )
    ferryctl_await(
        "comms",
        lambda rows: {row["backend"] for row in rows if row["completed"]} == {"cuda", "host"},
        "operations on both back ends",
    )
    dist.destroy_process_group()
    return f"PyTorch {torch.__version__}"
