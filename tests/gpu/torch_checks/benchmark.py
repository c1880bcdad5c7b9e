"""Times training steps. The sets on Ferry and on NCCL take turns, a round of steps each."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from .memory import nccl_allocator
from .rank import Rank
from .training import descend, gradients_compute, shard

LAYERS, ROWS, ROUNDS, STEPS, WARMUP_STEPS = 6, 256, 3, 10, 3
OVERLAP_ROWS, MICROBATCHES = 2048, 8
CTA_POLICY_ZERO = 2

Allocate = Callable[[Sequence[int]], Tensor]  # gives bfloat16 of that shape


def rounds_time(rank: Rank, step: Callable[[], object]) -> list[float]:
    """In milliseconds."""

    def step_time() -> float:
        start = time.perf_counter()
        step()
        rank.synchronize()
        return (time.perf_counter() - start) * 1e3

    times = []
    for _ in range(ROUNDS):
        with rank.turn():
            times += [step_time() for _ in range(WARMUP_STEPS + STEPS)][WARMUP_STEPS:]
            rank.meet()
        time.sleep(0.01)  # lets the other set take its turn
    return times


@contextlib.contextmanager
def window_open(rank: Rank, elements: int) -> Iterator[Allocate]:
    """Hands out pieces of one symmetric window, at the same offsets on all ranks."""
    backend, pool = dist.group.WORLD._get_backend(rank.device), torch.cuda.MemPool(nccl_allocator()[0])
    with rank.turn():
        with torch.cuda.use_mem_pool(pool):
            rest = torch.zeros(elements, device=rank.device, dtype=torch.bfloat16)
        backend.register_mem_pool(pool, True)

    def allocate(shape: Sequence[int]) -> Tensor:
        nonlocal rest
        piece, rest = rest[: math.prod(shape)], rest[math.prod(shape) :]
        return torch.from_dlpack(piece.view(shape))  # FSDP2 takes a buffer to start its storage

    yield allocate
    rank.synchronize()
    backend.deregister_mem_pool(pool)
    del rest  # before its pool


def modes_time(
    rank: Rank, title: str, step_make: Callable[[Allocate | None], Callable[[], object]], elements: int
) -> None:
    """With the defaults, and then with that many elements in a window and no multiprocessors for what can do without."""
    times = {"plain": rounds_time(rank, step_make(None))}
    if rank.on_gpu:
        options = dist.ProcessGroupNCCL.Options()
        options.config.cta_policy = CTA_POLICY_ZERO
        with rank.turn():
            dist.destroy_process_group()
            rank.group_open(options)
        with window_open(rank, elements) as allocate:
            times["windows, policy zero"] = rounds_time(rank, step_make(allocate))
    rank.record(step_ms={f"{rank.count} ranks, {title}": times})


def model_make(rank: Rank, width: int, layers: int) -> nn.Sequential:
    torch.manual_seed(0)
    linear = (nn.Linear(width, width, device=rank.device, dtype=torch.bfloat16) for _ in range(layers))
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in linear))


def width_of(rank: Rank) -> int:
    return 8192 if rank.on_gpu else 64


def title_make(rank: Rank, rows: int) -> str:
    return f"{LAYERS * width_of(rank) ** 2 * 2 >> 20} MiB of bf16 weights, {rows} rows each"


def training_step(rank: Rank, model: nn.Module, rows: int) -> Callable[[], None]:
    batch = torch.randn(rows, width_of(rank), device=rank.device, dtype=torch.bfloat16)

    def step() -> None:
        gradients_compute(model, batch)
        descend(model)

    return step


def few_rows_time(rank: Rank, model: nn.Module) -> None:
    """Communication is then much of a step, and little of it can be hidden."""
    times = rounds_time(rank, training_step(rank, model, ROWS))
    rank.record(step_ms={f"{rank.count} ranks, {title_make(rank, ROWS)}": {"plain": times}})


def case_ddp_step(rank: Rank) -> None:
    model = model_make(rank, width_of(rank), LAYERS)
    few_rows_time(rank, DistributedDataParallel(model, gradient_as_bucket_view=True))


def case_fsdp2_step(rank: Rank) -> None:
    few_rows_time(rank, shard(rank, model_make(rank, width_of(rank), LAYERS)))


def buffers_keep(comm: Any, allocate: Allocate) -> Any:
    """Makes one of FSDP2's collectives use the same buffers in every step."""
    kept = functools.cache(allocate)
    comm.allocate = lambda size, **_: kept(tuple(size))
    return comm


def case_fsdp2_overlap(rank: Rank) -> None:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    def step_make(allocate: Allocate | None) -> Callable[[], None]:
        model = model_make(rank, width_of(rank), LAYERS)
        # The name keeps DTensor from taking it for the mesh of an earlier group.
        mesh = init_device_mesh(rank.device.type, (rank.count,), mesh_dim_names=(rank.key_make(),))
        for block in model:
            fully_shard(block, mesh=mesh)
            if allocate:
                block.set_custom_all_gather(buffers_keep(DefaultAllGather(), allocate))
                block.set_custom_reduce_scatter(buffers_keep(DefaultReduceScatter(), allocate))
        return training_step(rank, fully_shard(model, mesh=mesh), OVERLAP_ROWS)

    modes_time(rank, title_make(rank, OVERLAP_ROWS), step_make, 3 * LAYERS * width_of(rank) ** 2)


def microbatches_pass(
    rank: Rank, step: int, buffers: Tensor, compute: Callable[[int, Tensor], Tensor]
) -> None:
    """Each comes from the stage `step` before this one, which is asked for the next while this one computes."""
    source, target = rank.index - step, rank.index + step
    has_source, has_target = 0 <= source < rank.count, 0 <= target < rank.count
    inputs, outputs = (part.data for part in buffers)
    receive, sends = dist.irecv(inputs[0], source) if has_source else None, []
    for index in range(MICROBATCHES):
        if receive:
            receive.wait()
            receive = dist.irecv(inputs[index + 1], source) if index + 1 < MICROBATCHES else None
        outputs[index] = compute(index, inputs[index].data)
        if has_target:
            sends.append(dist.isend(outputs[index], target))
    for send in sends:
        send.wait()


def case_pipeline_step(rank: Rank) -> None:
    """GPipe, with a stage of two layers on each rank."""
    width = width_of(rank) // 2
    shape = 2, 2, MICROBATCHES, width, width  # forwards and backwards, in and out

    def step_make(allocate: Allocate | None) -> Callable[[], None]:
        stage, kept = model_make(rank, width, 2), {}
        buffers = (
            allocate(shape) if allocate else torch.empty(shape, device=rank.device, dtype=torch.bfloat16)
        )
        buffers.normal_(std=1e-3)

        def forward(index: int, input: Tensor) -> Tensor:
            kept[index] = input.requires_grad_(), stage(input)
            return kept[index][1].detach()

        def backward(index: int, gradient: Tensor) -> Tensor:
            input, output = kept.pop(index)
            output.backward(gradient)
            return input.grad

        def step() -> None:
            stage.zero_grad()
            microbatches_pass(rank, 1, buffers[0], forward)
            microbatches_pass(rank, -1, buffers[1], backward)
            descend(stage)

        return step

    modes_time(
        rank, f"{MICROBATCHES} microbatches of {width * width * 2 >> 20} MiB", step_make, math.prod(shape)
    )
