"""NVIDIA's nccl4py, on CuPy's arrays."""

import os

import cupy
import nccl.core as nccl
import numpy as np
from cuda.core import Device
from torch_checks.daemon import ferry_use_check, ferryctl_await

from .job import SIZES, Job, data, poison, stack

ROOT = 1


def collectives_check(job: Job, comm: nccl.Communicator, size: int) -> None:
    whole = stack(job.ranks, job.count * size).reshape(job.count, job.count, size)
    own, at_root = cupy.asarray(whole[job.rank]), job.rank == ROOT
    doubled = comm.create_pre_mul_sum(2.0, nccl.FLOAT32)
    cases = [
        (comm.allreduce, own, {"op": nccl.AVG}, whole.mean(0)),
        (comm.allreduce, own, {"op": doubled}, 2 * whole.sum(0)),
        (comm.allreduce, own, {"op": nccl.MIN, "config": nccl.NCCLCollConfig(max_ctas=1)}, whole.min(0)),
        (comm.reduce, own, {"op": nccl.SUM, "root": ROOT}, whole.sum(0) if at_root else poison(size)),
        (comm.broadcast, own, {"root": ROOT}, whole[ROOT]),
        (comm.reduce_scatter, own, {"op": nccl.SUM}, whole[:, job.rank].sum(0)),
        (comm.allgather, own[0], {}, whole[:, 0]),
        (comm.alltoall, own, {}, whole[:, job.rank]),
        (comm.gather, own[0], {"root": ROOT}, whole[:, 0] if at_root else poison(size)),
        (comm.scatter, own, {"root": ROOT}, whole[ROOT, job.rank]),
    ]
    for call, source, options, wanted in cases:
        output = cupy.asarray(poison(*wanted.shape))
        call(source, output, **options)
        job.expect(f"{call.__name__} of {size} with {options}", output.get(), wanted)
    doubled.close()

    output = cupy.asarray(poison(job.count, size))
    with nccl.group():
        comm.send(own, job.next)
        comm.recv(output, job.previous)
    job.expect(f"recv of {size}", output.get(), whole[job.previous])


def sum_check(job: Job, comm: nccl.Communicator, members: range, array: cupy.ndarray, what: str) -> None:
    array.set(data(job.rank, array.size))
    comm.allreduce(array, array, nccl.SUM)
    job.expect(f"allreduce {what}", array.get(), stack(members, array.size).sum(0))


def registrations_check(job: Job, comm: nccl.Communicator) -> None:
    size = SIZES[-1]
    array, halves = nccl.cupy.empty(size, np.float32), nccl.cupy.empty((2, size), np.float32)
    buffer = comm.register_buffer(array)
    window = comm.register_window(halves, nccl.WindowFlag.COLL_SYMMETRIC)
    ferryctl_await("buffers", lambda rows: [row["state"] for row in rows] == ["ready"] * 2, "both mapped")
    halves.set(np.stack([data(job.rank, size), poison(size)]))
    sum_check(job, comm, job.ranks, array, "of a registered buffer")
    ferryctl_await("buffers", lambda rows: any(row["uses"] for row in rows), "a zero-copy operation")

    comm.put_signal(halves[0], job.next, window, size)
    comm.wait_signal(nccl.WaitSignalDesc(job.previous))
    job.expect("put_signal", halves.get()[1], data(job.previous, size))
    window.close()
    buffer.close()


def children_check(job: Job, comm: nccl.Communicator) -> None:
    array, last = cupy.asarray(poison(SIZES[1])), job.count - 1

    def child_check(child: nccl.Communicator, members: range, what: str) -> None:
        job.aborts.append(child.abort)
        sum_check(job, child, members, array, what)

    child = comm.split(job.rank % 2, job.rank)
    child_check(child, job.ranks[job.rank % 2 :: 2], "after a split")
    child.destroy()

    shrunk = nccl.Communicator()
    if job.rank != last:
        shrunk = comm.shrink([last])
        child_check(shrunk, job.ranks[:last], "after shrinking")
    unique_id = nccl.UniqueId.from_bytes(job.share(lambda: bytes(shrunk.get_unique_id())))
    grown = shrunk.grow(
        job.count, unique_id if job.rank in (0, last) else None, last if job.rank == last else None
    )
    child_check(grown, job.ranks, "after growing")
    grown.destroy()
    shrunk.destroy()

    comm.suspend()
    comm.resume()
    sum_check(job, comm, job.ranks, array, "after resuming")


def run(job: Job) -> str:
    Device(job.gpu()).set_current()
    cupy.cuda.Device(job.gpu()).use()
    versions = nccl.get_version()
    job.expect("the library", os.path.samefile(versions.libnccl.path, os.environ["VLLM_NCCL_SO_PATH"]), True)
    unique_id = nccl.UniqueId.from_bytes(job.share(lambda: bytes(nccl.get_unique_id())))
    comm = nccl.Communicator.init(job.count, job.rank, unique_id, nccl.NCCLConfig(comm_name="nccl4py"))
    job.aborts.append(comm.abort)
    place = [job.rank, job.count]
    job.expect("the properties", [comm.properties.rank, comm.properties.n_ranks], place)
    job.expect("the LSA team", [comm.team_lsa.rank, comm.team_lsa.n_ranks], place)
    for size in SIZES:
        collectives_check(job, comm, size)
    ferry_use_check()
    registrations_check(job, comm)
    children_check(job, comm)
    comm.finalize()
    comm.destroy()
    return f"nccl4py {versions.nccl4py}"
