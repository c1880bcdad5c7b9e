"""CuPy's `cupyx.distributed`, and the `cupy.cuda.nccl` beneath it."""

import cupy
import cupyx.distributed
import numpy as np
from cupy.cuda import nccl
from torch_checks.daemon import ferry_use_check

from .job import SIZES, Job, data, poison, stack

ROOT = 1


def collectives_check(job: Job, group: cupyx.distributed.NCCLBackend, size: int) -> None:
    whole = stack(job.ranks, job.count * size).reshape(job.count, job.count, size)
    own, at_root = cupy.asarray(whole[job.rank]), job.rank == ROOT

    def check(name: str, wanted: np.ndarray, source: cupy.ndarray = own, **options: object) -> None:
        output = cupy.asarray(poison(*wanted.shape))
        getattr(group, name)(source, output, **options)
        job.expect(f"{name} of {size}", output.get(), wanted)

    check("all_reduce", whole.sum(0))
    check("all_reduce", whole.prod(0), op="prod")
    check("reduce", whole.max(0) if at_root else poison(job.count, size), root=ROOT, op="max")
    check("reduce_scatter", whole[:, job.rank].sum(0), count=size)
    check("all_gather", whole[:, 0], own[0], count=size)
    check("all_to_all", whole[:, job.rank])
    check("scatter", whole[ROOT, job.rank], root=ROOT)
    check("gather", whole[:, 0] if at_root else poison(job.count, size), own[0], root=ROOT)
    check("send_recv", whole[job.rank ^ 1], peer=job.rank ^ 1)
    group.broadcast(own, ROOT)
    job.expect(f"broadcast of {size}", own.get(), whole[ROOT])


def split_graph_check(job: Job) -> None:
    parent = nccl.NcclCommunicator(job.count, job.share(nccl.get_unique_id), job.rank)
    child = parent.commSplit(job.rank % 2, job.rank)
    job.aborts.append(child.abort)
    array, stream = cupy.asarray(poison(SIZES[-1])), cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        child.allReduce(
            array.data.ptr, array.data.ptr, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
        )
        graph = stream.end_capture()
        for salt in range(3):
            array.set(data(job.rank, array.size, salt))
            graph.launch()
            job.expect(
                f"replay {salt}", array.get(), stack(job.ranks[job.rank % 2 :: 2], array.size, salt).sum(0)
            )
    del graph
    child.check_async_error()
    job.aborts.pop()
    child.destroy()
    parent.destroy()


def run(job: Job) -> str:
    cupy.cuda.Device(job.gpu()).use()
    group = cupyx.distributed.init_process_group(job.count, job.rank, host="127.0.0.1", port=job.port())
    job.aborts += [group._comm.abort, group.stop]
    for size in SIZES:
        collectives_check(job, group, size)
    ferry_use_check()
    split_graph_check(job)
    group.stop()
    return f"CuPy {cupy.__version__}"
