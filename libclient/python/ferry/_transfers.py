"""Sends and receives that advance independently of each other and of collectives, and are matched by tag.

Each direction between two ranks has its own communicator, made at its first use. A message is a header and then
the data. One that comes before its receive was posted is kept in a buffer.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
import torch.distributed as dist

from ferry._library import UINT8, Group, lib
from ferry._queue import Comm, Queue, Work
from ferry._tensors import check

SENDER, RECEIVER = 0, 1


class Header(ctypes.Structure):
    _fields_ = [("tag", ctypes.c_int64), ("bytes", ctypes.c_uint64)]


def send(comm: Comm, tensor: torch.Tensor, tag: int) -> None:
    header = Header(tag, tensor.nbytes)
    with Group():
        lib.ncclSend(ctypes.byref(header), ctypes.sizeof(header), UINT8, RECEIVER, comm, None)
        lib.ncclSend(tensor.data_ptr(), header.bytes, UINT8, RECEIVER, comm, None)


class Receive(Work):
    def __init__(self, queue: Queue, tensor: torch.Tensor, tag: int, source: int) -> None:
        super().__init__(queue, lambda comm: None, [tensor])
        self.tensor, self.tag, self.source = tensor, tag, source
        self.is_dense = check([tensor])

    def _source_rank(self) -> int:
        return self.source

    def check_size(self, size: int) -> None:
        if size != self.tensor.nbytes:
            raise dist.DistBackendError(
                f"Ferry: rank {self.source} of the group sent {size} bytes with tag {self.tag}, "
                f"and the receive has {self.tensor.nbytes}"
            )

    @torch.inference_mode()
    def fill(self, data: torch.Tensor) -> None:
        self.check_size(data.nbytes)
        self.tensor.copy_(data.view(self.tensor.dtype).view(self.tensor.shape))


class Receiver(Queue):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._early: list[tuple[int, torch.Tensor]] = []  # tags and data, in the order of their arrival

    def post(self, receive: Receive) -> Work:
        with self.lock:
            index = next((i for i, (tag, _) in enumerate(self._early) if tag == receive.tag), None)
            if index is None:
                self.works.append(receive)
            else:
                receive.fill(self._early[index][1])
                del self._early[index]
        if index is None:
            return self.start(receive, asynchronous=True)
        receive.finish(None)
        return receive

    def _posted(self, tag: int) -> Receive | None:
        return next((receive for receive in self.works if receive.tag == tag), None)

    def run_next(self) -> Work | None:
        """Takes one message, which need not be for the first receive, or for any."""
        header = Header()
        lib.ncclRecv(ctypes.byref(header), ctypes.sizeof(header), UINT8, SENDER, self.comm, None)
        with self.lock:
            receive = self._posted(header.tag)
        if receive is not None and receive.is_dense:
            receive.check_size(header.bytes)
            lib.ncclRecv(receive.tensor.data_ptr(), header.bytes, UINT8, SENDER, self.comm, None)
        else:
            data = torch.empty(header.bytes, dtype=torch.uint8, device="cpu")
            lib.ncclRecv(data.data_ptr(), header.bytes, UINT8, SENDER, self.comm, None)
            with self.lock:
                receive = self._posted(header.tag)
                if receive is None:
                    self._early.append((header.tag, data))
                    return None
            receive.fill(data)
        with self.lock:
            self.works.remove(receive)
        return receive
