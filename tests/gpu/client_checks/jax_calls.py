"""JAX in several processes. XLA makes the calls, and splits a communicator for each mesh axis."""

import os
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch_checks.daemon import ferry_use_check

from .job import SIZES, Job, data, stack

ALL = ("rows", "columns")


def array_make(mesh: Mesh, whole: np.ndarray, *axes: object) -> jax.Array:
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def on_each(mesh: Mesh, function: Callable[..., object], *wholes: np.ndarray) -> list[np.ndarray]:
    """Gives each rank its row of every argument, and returns this rank's results."""
    spec = PartitionSpec(ALL)
    flat = [array_make(mesh, whole.reshape(-1), ALL) for whole in wholes]
    results = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))(*flat)
    return [np.asarray(result.addressable_data(0)) for result in results]


def collectives_check(job: Job, mesh: Mesh, size: int) -> None:
    """One program has them all, so that XLA may combine and overlap them."""
    whole = stack(job.ranks, size * job.count)
    blocks = whole.reshape(job.count, job.count, size)
    grid, (row, column) = whole.reshape(2, job.count // 2, -1), divmod(job.rank, job.count // 2)
    ring = [(rank, (rank + 1) % job.count) for rank in job.ranks]
    cases = {
        "psum": (lambda x: lax.psum(x, ALL), whole.sum(0)),
        "pmax in bfloat16": (lambda x: lax.pmax(x.astype("bfloat16"), ALL).astype(x.dtype), whole.max(0)),
        "psum over rows": (lambda x: lax.psum(x, "rows"), grid[:, column].sum(0)),
        "psum over columns": (lambda x: lax.psum(x, "columns"), grid[row].sum(0)),
        "all_gather": (lambda x: lax.all_gather(x, ALL, tiled=True), whole.reshape(-1)),
        "psum_scatter": (lambda x: lax.psum_scatter(x, ALL, tiled=True), blocks[:, job.rank].sum(0)),
        "all_to_all": (lambda x: lax.all_to_all(x, ALL, 0, 0, tiled=True), blocks[:, job.rank].reshape(-1)),
        "ppermute": (lambda x: lax.ppermute(x, ALL, ring), whole[job.previous]),
    }
    results = on_each(mesh, lambda x: [function(x) for function, _ in cases.values()], whole)
    for (name, (_, wanted)), got in zip(cases.items(), results, strict=True):
        job.expect(f"{name} of {size}", got, wanted)


def gradient_check(job: Job, mesh: Mesh) -> None:
    """The compiler chooses the collectives, for a batch and weights that are sharded along different axes."""
    inputs, weights = data(0, 16 * 8).reshape(16, 8), data(1, 8 * 4).reshape(8, 4) % 3
    gradient = jax.jit(
        jax.grad(lambda w, x: (lax.dot(x, w, precision="highest") ** 2).sum()),
        out_shardings=NamedSharding(mesh, PartitionSpec()),
    )
    for step in range(3):
        got = gradient(array_make(mesh, weights + step, "columns"), array_make(mesh, inputs, "rows"))
        job.expect(f"gradient {step}", got.addressable_data(0), 2 * inputs.T @ (inputs @ (weights + step)))


def run(job: Job) -> str:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    address = f"127.0.0.1:{job.port()}"
    jax.distributed.initialize(address, job.count, job.rank, [job.gpu()], coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()).reshape(2, -1), ALL)
    for size in SIZES[0], SIZES[-1]:
        collectives_check(job, mesh, size)
    gradient_check(job, mesh)
    ferry_use_check()
    jax.distributed.shutdown()
    return f"JAX {jax.__version__}"
