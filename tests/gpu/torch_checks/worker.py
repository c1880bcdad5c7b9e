"""One rank of a set. Runs cases one after another, each on a new process group, and outlives failures."""

import faulthandler
import importlib
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from .daemon import ferry_use_check, ferryctl
from .rank import Rank, SetEnded
from .verdicts import Skipped

MODULES = ("operations", "training", "memory", "endings", "faults", "benchmark", "inference")
CASE_SECONDS = float(os.environ.get("TEST_CASE_SECONDS", 60))
LEAVING_SECONDS = 5


def case_find(name: str) -> Callable[[Rank], None]:
    modules = (importlib.import_module(f"{__package__}.{module}") for module in MODULES)
    return next(getattr(module, f"case_{name}") for module in modules if hasattr(module, f"case_{name}"))


def groups_abort() -> None:
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def overdue(rank: Rank, done: threading.Event) -> None:
    """Ends the case's kernels by aborting, and the process only if the case still does not return."""
    if done.wait(CASE_SECONDS):
        return
    rank.record(overdue=True)
    print(f"the case is not done after {CASE_SECONDS:g} s")
    faulthandler.dump_traceback()
    if rank.on_ferry and rank.index == 0:
        print(ferryctl("comms"))
    groups_abort()


def library_check(rank: Rank) -> None:
    if rank.on_gpu and not rank.on_ferry and rank.count > torch.cuda.device_count():
        version = tuple(dist.ProcessGroupNCCL.get_runtime_nccl_version())
        if version < (2, 32):
            raise Skipped(
                f"ranks share a GPU, which NCCL {version} does not allow; give --nccl 2.32 or newer"
            )


def case_try(rank: Rank) -> None:
    library_check(rank)
    rank.group_open()
    case_find(rank.case)(rank)
    if dist.is_initialized():
        rank.synchronize()
        if rank.on_ferry:
            ferry_use_check()
        dist.destroy_process_group()


def case_run(rank: Rank) -> None:
    start, done = time.monotonic(), threading.Event()
    rank.record(pid=os.getpid())
    threading.Thread(target=overdue, args=[rank, done], daemon=True).start()
    faulthandler.dump_traceback_later(CASE_SECONDS + LEAVING_SECONDS, exit=True)
    try:
        case_try(rank)
        rank.record(status="passed", seconds=time.monotonic() - start)
    except Skipped as reason:
        rank.record(status="skipped", note=str(reason))
        groups_abort()
    except Exception:
        rank.record(status="failed", failed=time.monotonic())
        traceback.print_exc(limit=-6)
        rank.store.set(f"{rank.case}/failed", "")
        groups_abort()
        rank.synchronize()  # raises if the GPU's context is lost, so that the set starts anew
    finally:
        done.set()
    faulthandler.cancel_dump_traceback_later()


def main() -> None:
    folder, processor, *cases = sys.argv[1:]
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    usable = processor == "cpu" or torch.cuda.is_available()
    rank = Rank(Path(folder), on_gpu=processor == "gpu" and usable)
    for case in cases:
        rank.begin(case)
        if not usable:
            rank.record(status="skipped", note=f"PyTorch {torch.__version__} sees no GPU")
            continue
        try:
            rank.meet(f"{case}/begin")
        except SetEnded:
            return
        case_run(rank)


if __name__ == "__main__":
    main()
