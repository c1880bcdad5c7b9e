"""The `torch.distributed` back end "ferry": CPU tensors on the library's host back end.

It is plain Python, so one build serves every version of PyTorch. Methods have each name that a version calls.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ferry._library import MAX, UINT8, Group, lib
from ferry._queue import Comm, Queue, Work
from ferry._tensors import BITWISE_OPERATORS, Body, Reduction, bind, bitwise_all_reduce, check_match
from ferry._transfers import RECEIVER, SENDER, Receive, Receiver, Send, Sender

Tensors = list[Tensor]


def _close(queues: dict[str, Queue]) -> None:
    for queue in reversed(list(queues.values())):
        queue.close()


def _reduce_op(opts: Any) -> dist.ReduceOp:
    """DDP and others call the methods without options, or with just an operator."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)


def _listed(tensors: Tensor | Sequence[Tensor]) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


class ProcessGroupFerry(dist.ProcessGroup):
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size = store, rank, size
        self._name = self._description = ""
        self._lock = threading.Lock()
        self._collectives = Queue(store, "ferry", rank, size, timeout.total_seconds())
        self._queues = {"": self._collectives}
        self._close = weakref.finalize(self, _close, self._queues)
        self.run_in_order(lambda comm: None)

    def run_in_order(self, call: Callable[[Comm], object]) -> None:
        """Gives `call` the communicator once the earlier collectives have ended."""
        self._collectives.add(Work(self._collectives, call, []), asynchronous=False).wait()

    def _add(self, body: Body, inputs: Tensors, outputs: Tensors, asynchronous: bool) -> Work:
        return self._collectives.add(
            Work(self._collectives, bind(body, inputs, outputs), outputs), asynchronous
        )

    def _run(self, body: Body, inputs: Tensors, outputs: Tensors, opts: Any) -> Work:
        return self._add(body, inputs, outputs, getattr(opts, "asyncOp", True))

    def _check_rank(self, name: str, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"{name} is {rank}, and the group has ranks 0 to {self._size - 1}")
        return rank

    def _check_list(self, name: str, tensors: Tensors, own: Tensor) -> None:
        if len(tensors) != self._size:
            raise ValueError(f"{name} has {len(tensors)} tensors, and the group has {self._size} ranks")
        check_match(f"tensor {self._rank} of {name}", tensors[self._rank], own)

    # Reductions.

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensors, op, size = _listed(tensors), _reduce_op(opts), self._size
        if op.op in BITWISE_OPERATORS and not any(tensor.is_floating_point() for tensor in tensors):
            return self._run(
                lambda comm, _, outputs: bitwise_all_reduce(comm, outputs, op, size), [], tensors, opts
            )
        reductions = [Reduction(tensor.dtype, op) for tensor in tensors]

        def body(comm: Comm, _: Tensors, outputs: Tensors) -> None:
            for reduction, tensor in zip(reductions, outputs):
                reduction.call(lib.ncclAllReduce, comm, tensor.data_ptr(), tensor.data_ptr(), tensor.numel())

        return self._run(body, [], tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        (tensor,), root = tensors, self._check_rank("the root", opts.rootRank)
        reduction = Reduction(tensor.dtype, opts.reduceOp)

        def body(comm: Comm, _: Tensors, outputs: Tensors) -> None:
            reduction.call(
                lib.ncclReduce, comm, outputs[0].data_ptr(), outputs[0].data_ptr(), outputs[0].numel(), root
            )

        return self._run(body, [], tensors, opts)

    def reduce_scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> Work:
        (output,), (inputs,) = outputs, input_lists
        self._check_list("the input list", inputs, output)
        reductions = [Reduction(tensor.dtype, _reduce_op(opts)) for tensor in inputs]

        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            with Group():
                for root, (reduction, tensor) in enumerate(zip(reductions, inputs)):
                    reduction.call(
                        lib.ncclReduce, comm, tensor.data_ptr(), outputs[0].data_ptr(), tensor.numel(), root
                    )

        return self._run(body, inputs, outputs, opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            check_match("the input", tensor, output, self._size)
        reductions = [Reduction(tensor.dtype, _reduce_op(opts)) for tensor in inputs]

        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            for reduction, tensor, output in zip(reductions, inputs, outputs):
                reduction.call(
                    lib.ncclReduceScatter, comm, tensor.data_ptr(), output.data_ptr(), output.numel()
                )

        return self._run(body, inputs, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _reduce_scatter_base = reduce_scatter_single

    def barrier(self, opts: Any = None) -> Work:
        byte = ctypes.pointer(ctypes.c_uint8())
        work = Work(
            self._collectives, lambda comm: lib.ncclAllReduce(byte, byte, 1, UINT8, MAX, comm, None), []
        )
        if opts is not None and opts.timeout > timedelta(0):
            work.seconds = opts.timeout.total_seconds()
        return self._collectives.add(work, getattr(opts, "asyncOp", True))

    # Collectives that only move bytes.

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0) -> Work:
        root = self._check_rank("the root", getattr(opts, "rootRank", opts))

        def body(comm: Comm, _: Tensors, outputs: Tensors) -> None:
            for tensor in outputs:
                lib.ncclBroadcast(
                    tensor.data_ptr(), tensor.data_ptr(), tensor.nbytes, UINT8, root, comm, None
                )

        return self._run(body, [], _listed(tensors), opts)

    def allgather(self, output_lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """The ranks' inputs may differ in size."""
        (outputs,), (tensor,) = output_lists, inputs
        self._check_list("the output list", outputs, tensor)

        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            with Group():
                for root, output in enumerate(outputs):
                    lib.ncclBroadcast(
                        inputs[0].data_ptr(), output.data_ptr(), output.nbytes, UINT8, root, comm, None
                    )

        return self._run(body, inputs, outputs, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            check_match("the output", output, tensor, self._size)

        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            for tensor, output in zip(inputs, outputs):
                lib.ncclAllGather(tensor.data_ptr(), output.data_ptr(), tensor.nbytes, UINT8, comm, None)

        return self._run(body, inputs, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _allgather_base = all_gather_single

    def _exchange(
        self, inputs: Tensors, to: Sequence[int], outputs: Tensors, sources: Sequence[int], opts: Any
    ) -> Work:
        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            with Group():
                for peer, tensor in zip(to, inputs):
                    lib.ncclSend(tensor.data_ptr(), tensor.nbytes, UINT8, peer, comm, None)
                for peer, tensor in zip(sources, outputs):
                    lib.ncclRecv(tensor.data_ptr(), tensor.nbytes, UINT8, peer, comm, None)

        return self._run(body, inputs, outputs, opts)

    def gather(self, output_lists: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        root, outputs = self._check_rank("the root", opts.rootRank), []
        if root == self._rank:
            (outputs,) = output_lists
            self._check_list("the output list", outputs, inputs[0])
        return self._exchange(inputs, [root], outputs, range(self._size), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        root, size = self._check_rank("the root", opts.rootRank), self._size
        if root == self._rank:
            check_match("the output", output, input, size)

        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            to = outputs[0].data_ptr() if outputs else None
            lib.ncclGather(inputs[0].data_ptr(), to, inputs[0].nbytes, UINT8, root, comm, None)

        return self._run(body, [input], [output] if root == self._rank else [], opts)

    def scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any) -> Work:
        root, inputs = self._check_rank("the root", opts.rootRank), []
        if root == self._rank:
            (inputs,) = input_lists
            self._check_list("the input list", inputs, outputs[0])
        return self._exchange(inputs, range(self._size), outputs, [root], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        if len(inputs) != self._size:
            raise ValueError(
                f"the input list has {len(inputs)} tensors, and the group has {self._size} ranks"
            )
        self._check_list("the output list", outputs, inputs[self._rank])
        return self._exchange(inputs, range(self._size), outputs, range(self._size), opts)

    def _cuts(self, name: str, tensor: Tensor, splits: Sequence[int]) -> Sequence[int]:
        """The rows for each rank."""
        rows = tensor.shape[0] if tensor.dim() else 1
        cuts = splits or [rows // self._size] * self._size
        if len(cuts) != self._size or sum(cuts) != rows or min(cuts) < 0:
            raise ValueError(
                f"the {rows} rows of {name} cannot be split {list(splits) or 'evenly'} over {self._size} ranks"
            )
        return cuts

    def _blocks(self, name: str, tensor: Tensor, splits: Sequence[int]) -> tuple[Any, Any]:
        """The bytes for each rank, and their offsets."""
        cuts = self._cuts(name, tensor, splits)
        row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
        sizes, array = [cut * row_bytes for cut in cuts], ctypes.c_size_t * self._size
        return array(*sizes), array(0, *itertools.accumulate(sizes[:-1]))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        if output.dtype != input.dtype:
            raise ValueError(f"the output is of {output.dtype}, and the input of {input.dtype}")
        blocks: tuple[Any, ...] = ()
        size = self._size
        if output_splits or input_splits:
            blocks = (
                self._blocks("the input", input, input_splits),
                self._blocks("the output", output, output_splits),
            )
        else:
            check_match("the output", output, input)
            self._cuts("the input", input, ())

        def body(comm: Comm, inputs: Tensors, outputs: Tensors) -> None:
            source, to = inputs[0], outputs[0]
            if source.untyped_storage().data_ptr() == to.untyped_storage().data_ptr():
                source = source.detach().clone()
            if blocks:
                lib.ncclAlltoAllv(source.data_ptr(), *blocks[0], to.data_ptr(), *blocks[1], UINT8, comm, None)
            else:
                lib.ncclAlltoAll(source.data_ptr(), to.data_ptr(), to.nbytes // size, UINT8, comm, None)

        return self._run(body, [input], [output], opts)

    alltoall_base = all_to_all_single

    # Sends and receives.

    def _transfer_queue(self, peer: int, side: int) -> Any:
        name = f"ferry/{self._rank}to{peer}" if side == SENDER else f"ferry/{peer}to{self._rank}"
        if name not in self._queues:
            if self._check_rank("the peer", peer) == self._rank:
                raise ValueError(f"rank {peer} of the group cannot send to itself, or receive from itself")
            with self._lock:
                if not self._close.alive:
                    raise dist.DistBackendError("Ferry: the process group has been destroyed")
                if name not in self._queues:
                    kind, parent = Sender if side == SENDER else Receiver, self._collectives
                    self._queues[name] = kind(self._store, name, side, 2, parent.timeout, parent)
        return self._queues[name]

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        queue: Sender = self._transfer_queue(peer, SENDER)
        return queue.add(Send(queue, tensors[0], tag), asynchronous=True)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        queue: Receiver = self._transfer_queue(peer, RECEIVER)
        return queue.post(Receive(queue, tensors[0], tag, peer))

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise ValueError('the "ferry" back end needs the source of a receive; pass `src`')

    # The group itself.

    def set_timeout(self, timeout: timedelta) -> None:
        for queue in list(self._queues.values()):
            queue.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Lets collectives and sends finish."""
        for queue in list(self._queues.values()):
            if not isinstance(queue, Receiver):
                queue.drain()
        self._close()

    def abort(self) -> None:
        for queue in list(self._queues.values()):
            queue.abort("Ferry: the process group has been aborted")
        self._close()

    def getBackendName(self) -> str:
        return "ferry"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> ProcessGroupFerry:
        """Also for a GPU: `new_group` asks about the default group's device, whatever the back end."""
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]
