"""Runs a function as the forked ranks of a process group, with private daemons, over loopback."""

import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

Body = Callable[[int, int], None]  # takes the rank and the number of ranks


def _rank_main(
    body: Body, rank: int, size: int, node: int, folder: str, backend: str, timeout: float
) -> None:
    os.environ.update(
        FERRY_RUNTIME_DIR=folder, NCCL_HOSTID=f"node-{node}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo"
    )
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=timeout), size, rank)
    body(rank, size)
    if dist.is_initialized():
        dist.destroy_process_group()


def run(body: Body, size: int = 2, nodes: int = 1, backend: str = "ferry", seconds: float = 120) -> None:
    """Fails as soon as a rank does, and after `seconds`. A daemon exits when its folder goes."""
    with tempfile.TemporaryDirectory(prefix="ferry-", ignore_cleanup_errors=True) as folder:
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(
                target=_rank_main, args=(body, rank, size, rank * nodes // size, folder, backend, seconds)
            )
            for rank in range(size)
        ]
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                assert not any(process.exitcode for process in processes), "a rank failed"
                assert multiprocessing.connection.wait(running, deadline - time.monotonic()), (
                    "the ranks timed out"
                )
            assert not any(process.exitcode for process in processes), "a rank failed"
        finally:
            for process in processes:
                process.kill()
                process.join()
