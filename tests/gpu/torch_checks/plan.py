"""Which cases there are, and which of them share a set of processes."""

from dataclasses import dataclass, field

RECORD = "@record "  # starts a line of JSON from a rank
ENDED = "ended"  # the file that tells a set's ranks that one of them is gone
EXAMPLE_STEPS = 50

# The watchdog neither sleeps nor ends the process over an error, so that Python can deal with it.
SURVIVE = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
# A kernel that waits keeps its multiprocessors, and the kernels of all sets have to fit on one GPU.
CROWDED = SURVIVE | {"NCCL_MAX_CTAS": "2"}


@dataclass(frozen=True)
class Set:
    name: str
    cases: tuple[str, ...]
    settings: dict[str, str] = field(default_factory=dict)
    ranks: int = 4
    on_nccl: bool = False


# PyTorch can split only a process's first group, so `subgroups` leads its set. DTensor's caches remember a
# mesh after its group is gone, so no two cases with a mesh share a set.
CHECKS = (
    Set(
        "groups",
        ("subgroups", "batch_isend_irecv", "all_to_all_single", "coalescing", "graph", "time_estimator")
        + ("graph_memory", "pool_buffers", "pool_windows", "pool_cuda_malloc")
        + ("abort", "shrink", "shrink_abort"),
        CROWDED,
    ),
    Set("models", ("ddp", "fsdp2", "rms_norm"), CROWDED),
    Set(
        "expandable",
        ("expandable_segments", "graph_after_remap", "tensor_parallel"),
        CROWDED | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ),
    Set("Ferry", ("example",), CROWDED, ranks=2),
    Set("NCCL", ("example",), CROWDED, ranks=2, on_nccl=True),
)

FAULTS = (
    Set("default", ("kill_default",)),
    Set("torchrun", ("kill_torchrun",), {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}),
    Set("watchdog", ("kill_watchdog",), {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0"}),
    Set("blocking", ("kill_blocking_wait",), {"TORCH_NCCL_BLOCKING_WAIT": "1"}),
    Set("survive", ("kill_shrink",), SURVIVE),
)


def benchmarks(ranks: int) -> tuple[Set, ...]:
    settings = SURVIVE | {"NCCL_MAX_CTAS": str(min(32, 128 // ranks))}
    cases = "ddp_step", "fsdp2_step", "fsdp2_overlap", "pipeline_step", "decode"
    return Set("Ferry", (*cases, "norm_cost"), settings, ranks), Set(
        "NCCL", cases, settings, ranks, on_nccl=True
    )
