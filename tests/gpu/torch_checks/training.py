"""Cases that train a model in parallel, beside a copy that one rank trains alone on all the data."""

import os
import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from .plan import EXAMPLE_STEPS
from .rank import Rank, expect

EXAMPLE = Path(__file__).resolve().parents[3] / "docs/examples/ddp_transformer.py"
WIDTH, ROWS, STEPS = 250, 16, 3  # the width does not divide among 4 ranks, so that shards are padded
TOLERANCE = 1e-4  # of a gradient's norm


def model_make(rank: Rank) -> nn.Module:
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, 4096), nn.Tanh(), nn.Linear(4096, WIDTH)) for _ in range(2))
    return nn.Sequential(*blocks).to(rank.device)


def batch_make(rank: Rank, owner: int, step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(100 * step + owner)
    return torch.randn(ROWS, WIDTH, generator=generator).to(rank.device)


def gradients_compute(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    return loss


def descend(model: nn.Module) -> None:
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(parameter.grad, alpha=-0.5)


def gradients_compare(model: nn.Module, alone: nn.Module, step: int) -> None:
    for (name, ours), theirs in zip(model.named_parameters(), alone.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        error = ((gradient - theirs.grad).norm() / theirs.grad.norm()).item()
        expect(error < TOLERANCE, f"at step {step}, the gradient of {name} is off by {error:g} of its norm")


def training_check(rank: Rank, model: nn.Module, owner: int, owners: range) -> None:
    alone = model_make(rank)
    for step in range(STEPS):
        gradients_compute(model, batch_make(rank, owner, step))
        gradients_compute(alone, torch.cat([batch_make(rank, other, step) for other in owners]))
        gradients_compare(model, alone, step)
        descend(model)
        descend(alone)


def case_ddp(rank: Rank) -> None:
    model = model_make(rank)
    nn.init.constant_(model[0][0].bias[: rank.index], 1)  # which DDP must replace with rank 0's
    parallel = DistributedDataParallel(model, bucket_cap_mb=4)
    training_check(rank, parallel, rank.index, range(dist.get_world_size()))


def shard(rank: Rank, model: nn.Module) -> nn.Module:
    from torch.distributed.fsdp import fully_shard  # slow to import, and few cases need it

    mesh = init_device_mesh(rank.device.type, (rank.count,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def case_fsdp2(rank: Rank) -> None:
    training_check(rank, shard(rank, model_make(rank)), rank.index, range(rank.count))


def case_tensor_parallel(rank: Rank) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = model_make(rank), init_device_mesh(rank.device.type, (rank.count,))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    training_check(rank, model, 0, range(1))


def case_example(rank: Rank) -> None:
    """The launcher compares the losses that the script prints."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    runpy.run_path(str(EXAMPLE))["train"](rank.device, EXAMPLE_STEPS)
