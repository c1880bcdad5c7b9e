"""Times training steps. The sets on Ferry and on NCCL take turns, a round of steps each."""

import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .rank import Rank
from .training import descend, gradients_compute, shard

LAYERS, ROWS, ROUNDS, STEPS, WARMUP_STEPS = 6, 256, 4, 15, 3


def model_make(rank: Rank) -> nn.Module:
    """Many weights and few rows, so that communication is much of a step."""
    width = 8192 if rank.on_gpu else 64
    torch.manual_seed(0)
    layers = (nn.Linear(width, width, device=rank.device, dtype=torch.bfloat16) for _ in range(LAYERS))
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))


def step_time(rank: Rank, model: nn.Module, batch: torch.Tensor) -> float:
    start = time.perf_counter()
    gradients_compute(model, batch)
    descend(model)
    rank.synchronize()
    return (time.perf_counter() - start) * 1e3


def steps_time(rank: Rank, model: nn.Module) -> None:
    width = next(model.parameters()).shape[1]
    batch = torch.randn(ROWS, width, device=rank.device, dtype=torch.bfloat16)
    times = []
    for _ in range(ROUNDS):
        with rank.turn():
            times += [step_time(rank, model, batch) for _ in range(WARMUP_STEPS + STEPS)][WARMUP_STEPS:]
            rank.meet()
        time.sleep(0.01)  # lets the other set take its turn
    mebibytes = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters()) >> 20
    rank.record(step_ms=times, note=f"{rank.count} ranks, {mebibytes} MiB of bf16 weights, {ROWS} rows each")


def case_ddp_step(rank: Rank) -> None:
    steps_time(rank, DistributedDataParallel(model_make(rank), gradient_as_bucket_view=True))


def case_fsdp2_step(rank: Rank) -> None:
    steps_time(rank, shard(rank, model_make(rank)))
