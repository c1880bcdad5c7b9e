"""Checks and times `ferry.ops.all_reduce_rms_norm`, as tensor-parallel inference uses it."""

import functools
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .benchmark import rounds_time, window_open
from .rank import Rank, expect_equal

EPS, HIDDEN, LAYERS, BATCH = 1e-6, 8192, 64, 8
# Together, the ranks read as many weights in a layer as one GPU in eight does of a model of 70 billion.
INNER = 3328
WEIGHT_SETS = 4  # more than a GPU's cache holds
COST_ROWS, COST_CALLS = (1, 4, 8, 16, 32, 64, 128), 100

Norm = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def fused_find() -> Norm:
    from ferry.ops import all_reduce_rms_norm  # the sets on NCCL do not load Ferry

    return lambda input, residual, weight: all_reduce_rms_norm(input, residual, weight, EPS)


def unfused(input: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    dist.all_reduce(input)
    summed = input + residual
    return torch.nn.functional.rms_norm(summed, weight.shape, weight, EPS), summed


def tensors_make(rank: Rank, rows: int, hidden: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [
        torch.randn(shape, device=rank.device).to(dtype)
        for shape in ((rows, hidden), (rows, hidden), (hidden,))
    ]


def results_check(got: tuple[Tensor, Tensor], input: Tensor, residual: Tensor, weight: Tensor) -> None:
    normed, summed = unfused(input.clone(), residual, weight)
    step = torch.finfo(input.dtype)
    expect_equal(got[1], summed, f"the sum of {list(input.shape)} in {input.dtype}")
    torch.testing.assert_close(got[0], normed, rtol=max(step.eps, 1e-6), atol=step.tiny * step.eps)


def captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def case_rms_norm(rank: Rank) -> None:
    """Eager, from a graph and compiled; and a row has the same bits in batches that take different paths."""
    rank.need_gpu()
    fused = fused_find()
    torch.manual_seed(rank.index)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        for hidden in 1001, HIDDEN, 20000:
            input, residual, weight = tensors_make(rank, 600, hidden, dtype)
            whole = fused(input, residual, weight)
            results_check(whole, input, residual, weight)
            for rows in 1, 3, 20:
                part = fused(input[-rows:], residual[-rows:], weight)
                expect_equal(part[0], whole[0][-rows:], f"{rows} rows of {hidden} in {dtype}, alone")

    tensors, graph = tensors_make(rank, 2, HIDDEN), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fused(*tensors)
    compiled = torch.compile(fused, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        tensors[0].normal_()
        graph.replay()
        results_check(results, *tensors)
        results_check(compiled(*tensors), *tensors)
    torch.compiler.reset()


def decode_time(rank: Rank, norm: Norm, partial: Tensor, matmuls: list[tuple[Tensor, Tensor]]) -> list[float]:
    """Each layer has two halves, and each of those ends with an AllReduce of `partial` and a norm."""
    first, residual, weight = tensors_make(rank, BATCH, HIDDEN)

    def decode() -> None:
        normed, summed = first, residual
        for half in range(2 * LAYERS):
            if matmuls:
                up, down = matmuls[half % len(matmuls)]
                torch.mm(normed @ up.T, down.T, out=partial)
            normed, summed = norm(partial, summed, weight)

    with rank.turn():
        partial.zero_()
        graph = captured(decode)
    return rounds_time(rank, graph.replay)


def case_decode(rank: Rank) -> None:
    rank.need_gpu()
    shard = INNER // rank.count
    draw = functools.partial(torch.randn, device=rank.device, dtype=torch.bfloat16)
    matmuls = [(draw(shard, HIDDEN) / 100, draw(HIDDEN, shard) / 100) for _ in range(WEIGHT_SETS)]
    with window_open(rank, BATCH * HIDDEN) as allocate:
        plain = draw(BATCH, HIDDEN)
        modes: dict[str, tuple[Norm, Tensor]] = (
            {"fused": (fused_find(), plain)}
            if rank.on_ferry
            else {"windows": (unfused, allocate(plain.shape))}
        )
        modes["plain"] = unfused, plain
        rank.record(
            step_ms={
                f"{rank.count} ranks, {LAYERS} layers, {BATCH} rows, {title}": {
                    mode: decode_time(rank, norm, partial, layers) for mode, (norm, partial) in modes.items()
                }
                for title, layers in (("with matmuls", matmuls), ("AllReduce and norm alone", []))
            }
        )


def case_norm_cost(rank: Rank) -> None:
    """Against Ferry's own AllReduce."""
    rank.need_gpu()
    fused, parts = fused_find(), []

    def microseconds(call: Callable[[], object]) -> float:
        graph = captured(lambda: [call() and None for _ in range(COST_CALLS)])
        events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        for event in events:
            graph.replay()
            event.record()
        rank.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:])) * 1e3 / COST_CALLS

    with rank.turn():
        for rows in COST_ROWS:
            input, residual, weight = tensors_make(rank, rows, HIDDEN)
            ours = microseconds(functools.partial(fused, input, residual, weight))
            plain = microseconds(functools.partial(dist.all_reduce, input.zero_()))
            parts.append(f"{rows}: {ours:.1f} / {plain:.1f} = {ours / plain:.2f}")
    rank.record(note=f"{rank.count} ranks, µs fused / plain, by rows of {HIDDEN}: {', '.join(parts)}")
