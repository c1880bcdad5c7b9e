"""Sends and receives that advance independently of each other and of collectives, and are matched by tag.

Each direction between two ranks has its own communicator, made at its first use. A message is a frame, and then
the data unless the frame holds them. One that comes before its receive was posted is kept in a buffer.

Waking a thread takes longer than moving a frame. So the caller itself sends one if that cannot block, and a lone
receive of one is put off until somebody wants its result.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ferry._library import UINT8, can_run_ahead, lib
from ferry._queue import Comm, Queue, Work
from ferry._tensors import bind, check

SENDER, RECEIVER = 0, 1


class Header(ctypes.Structure):
    _fields_ = [("tag", ctypes.c_int64), ("bytes", ctypes.c_uint64)]


HEADER_BYTES = ctypes.sizeof(Header)


class Frame:
    """A header, and room for data. Both ends know its size: it fits the last message, if that was a repeat."""

    LEAST_ROOM, MOST_ROOM = 1 << 10, 256 << 10

    def __init__(self) -> None:
        self.room = self.LEAST_ROOM
        self._memory = ctypes.create_string_buffer(HEADER_BYTES + self.MOST_ROOM)
        self.header = Header.from_buffer(self._memory)
        self.data = ctypes.addressof(self._memory) + HEADER_BYTES
        self._last = 0

    def move(self, function: Callable[..., object], peer: int, comm: Comm) -> bool:
        """Sends or receives it. Returns whether it holds the data."""
        room = self.room
        function(self.data - HEADER_BYTES, HEADER_BYTES + room, UINT8, peer, comm, None)
        size, last = self.header.bytes, self._last
        self.room = size if size == last and self.LEAST_ROOM < size <= self.MOST_ROOM else self.LEAST_ROOM
        self._last = size
        return bool(size <= room)


class Send(Work):
    def __init__(self, queue: Sender, tensor: torch.Tensor, tag: int) -> None:
        super().__init__(
            queue, bind(lambda comm, inputs, _: queue.send(comm, inputs[0], tag), [tensor], []), [tensor]
        )
        self.size = tensor.nbytes


class Sender(Queue):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._frame = Frame()

    def send(self, comm: Comm, tensor: torch.Tensor, tag: int) -> None:
        frame, size = self._frame, tensor.nbytes
        frame.header.tag, frame.header.bytes = tag, size
        if size <= frame.room:
            ctypes.memmove(frame.data, tensor.data_ptr(), size)
        if not frame.move(lib.ncclSend, RECEIVER, comm):
            lib.ncclSend(tensor.data_ptr(), size, UINT8, RECEIVER, comm, None)

    def start_asynchronous(self, work: Send) -> None:
        if work.size <= self._frame.room and self._connected and self._turn.acquire(blocking=False):
            try:
                # The queue may have moved on before this thread had the turn.
                is_next = bool(self.works) and self.works[0] is work
                if is_next and work.size <= self._frame.room and can_run_ahead(self.comm):
                    self._step(blocking=True)
            finally:
                self._turn.release()
        if not work.done:
            self.wake()


class Receive(Work):
    def __init__(self, queue: Queue, tensor: torch.Tensor, tag: int, source: int) -> None:
        super().__init__(queue, lambda comm: None, [tensor])
        self.tensor, self.tag, self.source = tensor, tag, source
        self.is_dense = check([tensor])
        self.is_put_off = False

    def hurry(self) -> None:
        if self.is_put_off:
            self.is_put_off = False
            self._queue.wake()

    def call_back(self) -> None:
        """Callbacks get a thread, so that a receive which one posts neither blocks it nor waits for its end."""
        if self._futures:
            threading.Thread(target=super().call_back, name="ferry-callback", daemon=True).start()
        else:
            super().call_back()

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
        self._frame = Frame()

    def start_asynchronous(self, work: Receive) -> None:
        if self._connected and len(self.works) == 1 and work.tensor.nbytes <= self._frame.room:
            work.is_put_off = True
        else:
            self.wake()

    def check_time(self) -> None:
        """A sender that has no room left to run ahead may be waiting for a receive that was put off."""
        super().check_time()
        for receive in self.works.copy():
            receive.hurry()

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

    def _take_data(self, tensor: torch.Tensor, is_framed: bool) -> None:
        if is_framed:
            ctypes.memmove(tensor.data_ptr(), self._frame.data, tensor.nbytes)
        else:
            lib.ncclRecv(tensor.data_ptr(), tensor.nbytes, UINT8, SENDER, self.comm, None)

    def run_next(self) -> Work | None:
        """Takes one message, which need not be for the first receive, or for any."""
        header, is_framed = self._frame.header, self._frame.move(lib.ncclRecv, SENDER, self.comm)
        with self.lock:
            receive = self._posted(header.tag)
        if receive is not None and receive.is_dense:
            receive.check_size(header.bytes)
            self._take_data(receive.tensor, is_framed)
        else:
            data = torch.empty(header.bytes, dtype=torch.uint8, device="cpu")
            self._take_data(data, is_framed)
            with self.lock:
                receive = self._posted(header.tag)
                if receive is None:
                    self._early.append((header.tag, data))
                    return None
            receive.fill(data)
        with self.lock:
            self.works.remove(receive)
        return receive
