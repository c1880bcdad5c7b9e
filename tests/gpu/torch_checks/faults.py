"""Cases in which the last rank is killed during training. The launcher reads the names and the times."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .endings import last_rank_drop
from .rank import Rank
from .training import batch_make, case_ddp, descend, gradients_compute, model_make
from .verdicts import FATAL_STEP, NOTICE_SECONDS, Failure

Step = Callable[[torch.Tensor], None]


def die(rank: Rank) -> None:
    """Waits first, so that the others have enqueued their whole step and no later call can tell them."""
    time.sleep(0.3)
    rank.record(killed=time.monotonic())
    os.kill(os.getpid(), signal.SIGKILL)


def train(rank: Rank, model: nn.Module, step: Step, steps: int = 100) -> None:
    """The last rank dies halfway through a backward pass."""
    for number in range(steps):
        if number == FATAL_STEP and rank.index == rank.count - 1:
            model[0][2].weight.register_hook(lambda _: die(rank))
        step(batch_make(rank, rank.index, number))


def exception_await(rank: Rank, model: nn.Module, step: Step) -> None:
    with rank.turn():
        try:
            train(rank, model, step)
        except RuntimeError as error:
            rank.record(raised=time.monotonic(), exception=str(error)[:1000])
            rank.synchronize()  # returns only if the kernels have ended, and raises if they were faulted
            return
    raise Failure("training went on without the dead rank")


def ddp_step_make(rank: Rank) -> tuple[nn.Module, Step]:
    model = model_make(rank)
    parallel = DistributedDataParallel(model, bucket_cap_mb=4)

    def step(batch: torch.Tensor) -> None:
        loss = gradients_compute(parallel, batch)
        descend(parallel)
        loss.item()

    step(batch_make(rank, rank.index, 0))  # loads the kernels before this set's turn
    return model, step


def case_kill_default(rank: Rank) -> None:
    """Only the watchdog reads the error, so the failed step never ends, and its stream is faulted."""
    rank.need_gpu()
    model, step = ddp_step_make(rank)
    finished = 0

    def counted_step(batch: torch.Tensor) -> None:
        nonlocal finished
        step(batch)
        finished += 1
        rank.record(finished=finished)

    with rank.turn(), contextlib.suppress(RuntimeError):
        train(rank, model, counted_step)
    os._exit(0)  # an orderly exit would wait for the watchdog, which sleeps for a minute


def case_kill_torchrun(rank: Rank) -> None:
    """With torchrun's default the watchdog aborts the communicator, but only after its sleep."""
    case_kill_default(rank)


def case_kill_watchdog(rank: Rank) -> None:
    """Python makes no further call, so the watchdog has to end the process."""
    rank.need_gpu()
    with_ddp = ddp_step_make(rank)
    with rank.turn():
        train(rank, *with_ddp, steps=FATAL_STEP + 1)
        time.sleep(NOTICE_SECONDS)
    raise Failure("the watchdog did not end the process")


def case_kill_blocking_wait(rank: Rank) -> None:
    """There is no watchdog, and only Work.wait() asks for errors, which DDP does not call."""
    rank.need_gpu()
    model = model_make(rank)

    def step(batch: torch.Tensor) -> None:
        gradients_compute(model, batch)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, async_op=True).wait()
        descend(model)

    step(batch_make(rank, rank.index, 0))
    exception_await(rank, model, step)
    dist.distributed_c10d._abort_process_group()


def case_kill_shrink(rank: Rank) -> None:
    """The step that failed has spoilt the weights, so the survivors start from a new model."""
    rank.need_gpu()
    exception_await(rank, *ddp_step_make(rank))
    last_rank_drop(rank, dist.distributed_c10d.SHRINK_ABORT)
    case_ddp(rank)
