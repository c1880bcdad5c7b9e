"""PyTorch's custom operator `ferry::all_reduce_rms_norm`, which importing this module defines."""

import ctypes
import functools
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _get_process_group_store, _resolve_process_group

from ferry._library import UniqueId, lib, load
from ferry._queue import Comm, id_key
from ferry._tensors import TYPES
from ferry.process_group import ProcessGroupFerry

__all__ = ["all_reduce_rms_norm"]

_gpu_comms: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Comm, torch.device]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def _gpu_library() -> ctypes.CDLL:
    """libferry is on its host back end, so GPUs get another copy: the one that `ferryctl run` preloads."""
    return load("ferry/librccl.so.1" if torch.version.hip else "ferry/libnccl.so.2")


def _gpu_comm(group: dist.ProcessGroup, device: torch.device) -> Comm:
    """The group only names the ranks, so it may have any back end."""
    if group not in _gpu_comms:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call all_reduce_rms_norm once on each group before capturing it")
        library, store, comm, unique_id = _gpu_library(), _get_process_group_store(group), Comm(), UniqueId()
        key = id_key(store, "ferry/ops", group.rank())
        if group.rank() == 0:
            library.ncclGetUniqueId(ctypes.byref(unique_id))
            store.set(key, bytes(unique_id))
        with torch.cuda.device(device):
            library.ncclCommInitRank(
                ctypes.byref(comm), group.size(), UniqueId.from_buffer_copy(store.get(key)), group.rank()
            )
        _gpu_comms[group] = comm, device
        weakref.finalize(group, library.ncclCommDestroy, comm)
    comm, first = _gpu_comms[group]
    if device != first:
        raise ValueError(f"the tensors are on {device}, and this rank has used {first} with this group")
    return comm


def _outputs_make(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str
) -> tuple[Tensor, Tensor]:
    """Checks the arguments, also while PyTorch traces."""
    if input.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"the input is of {input.dtype}, and must be of float16, bfloat16 or float32")
    if input.dim() == 0:
        raise ValueError("the input has no dimension to normalise")
    for name, tensor, shape in ("residual", residual, input.shape), ("weight", weight, input.shape[-1:]):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, input.dtype, input.device):
            raise ValueError(
                f"the {name} is {list(tensor.shape)} of {tensor.dtype} on {tensor.device}, "
                f"and must be {list(shape)} of {input.dtype} on {input.device}"
            )
    if not 0 <= eps <= torch.finfo(torch.float32).max:
        raise ValueError(f"eps is {eps}, and must be finite and not negative")
    return input.new_empty(input.shape), input.new_empty(input.shape)


@torch.library.custom_op("ferry::all_reduce_rms_norm", mutates_args=(), device_types=("cpu", "cuda"))
def _operator(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str
) -> tuple[Tensor, Tensor]:
    normed, summed = _outputs_make(input, residual, weight, eps, group_name)
    group, hidden = _resolve_process_group(group_name), input.shape[-1]
    tensors = input.contiguous(), residual.contiguous(), weight.contiguous(), summed, normed
    sizes = input.numel() // max(hidden, 1), hidden, eps, TYPES[input.dtype]

    def call(library: ctypes.CDLL, comm: Comm, stream: int | None) -> None:
        library.ferryAllReduceRmsNorm(*(tensor.data_ptr() for tensor in tensors), *sizes, comm, stream)

    if input.is_cuda:
        call(
            _gpu_library(),
            _gpu_comm(group, input.device),
            torch.cuda.current_stream(input.device).cuda_stream,
        )
    elif isinstance(group, ProcessGroupFerry):
        group.run_in_order(lambda comm: call(lib, comm, None))
    else:
        raise ValueError('CPU tensors need a group of the "ferry" back end: dist.new_group(backend="ferry")')
    return normed, summed


_operator.register_fake(_outputs_make)


def all_reduce_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm, over the last dimension, of `residual` plus all ranks' inputs; and that sum."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not in the group, or torch.distributed is not initialised")
    return torch.ops.ferry.all_reduce_rms_norm(input, residual, weight, eps, group.group_name)
