"""Checks tensors and operators, and turns them into the library's arguments."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable

import torch
from torch.distributed import ReduceOp

from ferry._library import AVG, MAX, MIN, PRODUCT, SCALAR_HOST_IMMEDIATE, SUM, UINT8, lib
from ferry._queue import Comm

# ncclDataType_t. A bool is a byte.
TYPES = {
    torch.bool: UINT8,
    torch.int8: 0,
    torch.uint8: UINT8,
    torch.int32: 2,
    torch.uint32: 3,
    torch.int64: 4,
    torch.uint64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
    torch.float8_e4m3fn: 10,
    torch.float8_e5m2: 11,
}
OPERATORS = {
    ReduceOp.SUM: SUM,
    ReduceOp.PRODUCT: PRODUCT,
    ReduceOp.MAX: MAX,
    ReduceOp.MIN: MIN,
    ReduceOp.AVG: AVG,
}
BOOL_OPERATORS = {
    ReduceOp.SUM: MAX,
    ReduceOp.PRODUCT: MIN,
    ReduceOp.MAX: MAX,
    ReduceOp.MIN: MIN,
    ReduceOp.BOR: MAX,
    ReduceOp.BAND: MIN,
}
BITWISE_OPERATORS = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def check(tensors: Iterable[torch.Tensor]) -> bool:
    """Returns whether all can be used where they lie."""
    dense = True
    for tensor in tensors:
        if not tensor.is_cpu:
            raise ValueError(
                f'the "ferry" back end takes CPU tensors, and this one is on {tensor.device}; '
                'give GPU tensors a group with the "nccl" back end'
            )
        if tensor.layout is not torch.strided:
            raise ValueError(f'the "ferry" back end takes dense tensors, and this one is {tensor.layout}')
        dense = dense and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return dense


def check_match(name: str, tensor: torch.Tensor, other: torch.Tensor, times: int = 1) -> None:
    if tensor.dtype != other.dtype or tensor.numel() != other.numel() * times:
        raise ValueError(
            f"{name} has {tensor.numel()} elements of {tensor.dtype}, "
            f"and must have {other.numel() * times} of {other.dtype}"
        )


Body = Callable[[Comm, list[torch.Tensor], list[torch.Tensor]], object]


def bind(body: Body, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Callable[[Comm], object]:
    """Gives `body` contiguous tensors. Those that are not go through copies, made when it runs."""
    if check(inputs) & check(outputs):
        return lambda comm: body(comm, inputs, outputs)

    # The mode is the thread's own, and allows writing to parameters and to inference tensors.
    @torch.inference_mode()
    def run(comm: Comm) -> None:
        copies = {id(tensor): tensor.resolve_conj().resolve_neg().contiguous() for tensor in inputs + outputs}
        body(comm, [copies[id(tensor)] for tensor in inputs], [copies[id(tensor)] for tensor in outputs])
        for tensor in outputs:
            tensor.copy_(copies[id(tensor)])

    return run


class Reduction:
    """The library's type and operator for a tensor."""

    def __init__(self, dtype: torch.dtype, op: ReduceOp) -> None:
        kind = op.op
        self.operator = (BOOL_OPERATORS if dtype is torch.bool else OPERATORS).get(kind)
        self._factor: torch.Tensor | None = None
        if kind == ReduceOp.PREMUL_SUM and dtype.is_floating_point:
            self._factor = torch.as_tensor(op.__getstate__()[1], dtype=dtype, device="cpu")
        if dtype not in TYPES or (self.operator is None and self._factor is None):
            raise ValueError(f'the "ferry" back end cannot reduce {dtype} with {kind.name} in this call')
        self.type = TYPES[dtype]

    def call(
        self, function: Callable[..., object], comm: Comm, source: int, to: int, count: int, *root: int
    ) -> None:
        """Calls one of the library's reductions."""
        if self._factor is None:
            function(source, to, count, self.type, self.operator, *root, comm, None)
            return
        made = ctypes.c_int()
        lib.ncclRedOpCreatePreMulSum(
            ctypes.byref(made), self._factor.data_ptr(), self.type, SCALAR_HOST_IMMEDIATE, comm
        )
        try:
            function(source, to, count, self.type, made, *root, comm, None)
        finally:
            lib.ncclRedOpDestroy(made, comm)


@torch.inference_mode()
def bitwise_all_reduce(comm: Comm, tensors: list[torch.Tensor], op: ReduceOp, ranks: int) -> None:
    """The library has no bitwise operators, so each rank combines all inputs itself."""
    for tensor in tensors:
        inputs = tensor.new_empty((ranks, *tensor.shape))
        lib.ncclAllGather(tensor.data_ptr(), inputs.data_ptr(), tensor.nbytes, UINT8, comm, None)
        tensor.copy_(functools.reduce(BITWISE_OPERATORS[op.op], inputs))
