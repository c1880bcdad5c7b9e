"""Makes the host back end's blocking calls asynchronous, and bounds their time.

A queue owns a communicator, and runs its work in order. Whoever waits for work that has not begun runs it, so a
synchronous call never changes threads. The queue's own thread runs the rest.

Work that a future's callback adds goes ahead of all that is queued. It then has the same place on every rank,
whether the callback ran when its work ended or, on a rank that came late, when it was attached.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from ferry._library import NON_BLOCKING, UniqueId, is_in_progress, lib

Comm = ctypes.c_void_p
LONGEST_POLL_SECONDS = 0.02
WATCH_SECONDS = 0.1


def id_key(store: dist.Store, name: str, rank: int) -> str:
    """A new key for a unique id. A store may outlive a group, and still hold the id of an earlier one of that name."""
    return f"{name}/id{store.add(f'{name}/{rank}', 1)}"


class Work(dist.Work):
    """One operation. `run` takes the communicator, and keeps the tensors alive until it has ended."""

    def __init__(self, queue: Queue, run: Callable[[Comm], object], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.run: Any = run
        self.done = False
        self.seconds = queue.timeout  # that it may run for
        self._queue = queue
        self._outputs = outputs
        self._error: BaseException | None = None
        self._futures: list[torch.futures.Future[None]] = []
        self._finisher: int | None = None
        self._pending = threading.Lock()  # a cheaper Event
        self._pending.acquire()

    def finish(self, error: BaseException | None) -> None:
        """Runs the futures' callbacks, so the caller must not hold the queue's lock."""
        with self._queue.lock:
            self.run, self._error, self.done = None, error, True
        self.call_back()

    def call_back(self) -> None:
        self._finisher = threading.get_ident()
        try:
            while self._futures:
                self._futures.pop().set_result(None)
        finally:
            self._pending.release()

    def hurry(self) -> None:
        """Precedes any look at the work but a plain wait, which runs it."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self.hurry()
        else:
            self._queue.help(self)
        if self._finisher != threading.get_ident():
            if not self._pending.acquire(timeout=timeout.total_seconds() if timeout else -1):
                raise dist.DistBackendError(f"Ferry: timed out after waiting {timeout} for an operation")
            self._pending.release()
        self.result()
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.hurry()
        ended: torch.futures.Future[None] = torch.futures.Future()
        # C++ callers, such as DDP, would take what set_exception() stores for a result. They see what then() raises.
        future = ended.then(lambda _: self.result())
        with self._queue.lock:
            if not self.done:
                self._futures.append(ended)
                return future
        ended.set_result(None)
        return future

    def result(self) -> list[torch.Tensor]:
        if self._error is not None:
            raise self._error
        return self._outputs

    def is_completed(self) -> bool:
        self.hurry()
        return self.done

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def synchronize(self) -> None:
        self.wait()


class Queue:
    def __init__(
        self, store: dist.Store, name: str, rank: int, size: int, timeout: float, parent: Queue | None = None
    ) -> None:
        """A communicator's ranks have the same `name`. They stop waiting for each other if `parent` fails."""
        self.timeout = timeout
        # It is never held while waiting. The garbage collector may call close() under it.
        self.lock = threading.RLock()
        self.comm = Comm()
        self.works: deque[Any] = deque()
        self._store, self._name, self._rank, self._size, self._parent = store, name, rank, size, parent
        self._turn = threading.RLock()  # is held while running work and its callbacks
        self._callback_thread: int | None = None
        self._wakes: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._began: tuple[float, float] | None = None  # when the running work did, and its timeout
        self._connected = False
        self._failure: str | None = None
        _watchdog.watch(self)

    def add(self, work: Work, asynchronous: bool) -> Work:
        if self._callback_thread == threading.get_ident():
            self.works.appendleft(work)
        else:
            self.works.append(work)
        return self.start(work, asynchronous)

    def start(self, work: Work, asynchronous: bool) -> Work:
        if self._failure or self._callback_thread == threading.get_ident():
            # The queue's thread may have ended, or cannot get the turn while a callback waits for this work.
            while not work.done and self._step(blocking=True):
                pass
        elif asynchronous:
            self.start_asynchronous(work)
        else:
            self.help(work)
        return work

    def start_asynchronous(self, work: Any) -> None:
        self.wake()

    def drain(self) -> None:
        while self._step(blocking=True):
            pass

    def help(self, work: Work) -> None:
        """Runs the queue up to `work`, unless another thread is running it."""
        while not work.done:
            if not self._step(blocking=False):
                return self.wake()

    def wake(self) -> None:
        if self._thread is None:
            with self.lock:
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name="ferry", daemon=True)
                    self._thread.start()
        self._wakes.put(True)

    def _serve(self) -> None:
        while self._wakes.get():
            self.drain()

    def _step(self, blocking: bool) -> bool:
        """Ends one work, if there is any and it gets the turn."""
        if not self._turn.acquire(blocking):
            return False
        outer = self._callback_thread
        try:
            if not self.works:
                return False
            work, error = self._run_guarded()
            if work is not None:
                self._callback_thread = threading.get_ident()
                work.finish(error)
        finally:
            self._callback_thread = outer
            self._turn.release()
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        return True

    def _run_guarded(self) -> tuple[Work | None, BaseException | None]:
        self._began = time.monotonic(), self.works[0].seconds
        try:
            self._check()
            if not self._connected:
                self._connect()
            return self.run_next(), None
        except BaseException as error:
            # The ranks are no longer in step, so the peers must not wait for this one.
            cause = dist.DistBackendError(self._failure) if self._failure else error
            self.abort(str(error) or f"Ferry: an operation was ended by {type(error).__name__}")
            return self.works.popleft(), cause
        finally:
            self._began = None

    def run_next(self) -> Work | None:
        """Runs a work, and takes it out of `works` if that succeeds."""
        self.works[0].run(self.comm)
        work: Work = self.works.popleft()
        return work

    def _check(self) -> None:
        if self._failure:
            raise dist.DistBackendError(self._failure)

    def _poll(self, is_waiting: Callable[[], bool]) -> None:
        pause = LONGEST_POLL_SECONDS / 128
        while is_waiting():
            self._check()
            if self._parent is not None:
                self._parent._check()
                is_in_progress(self._parent.comm)
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_POLL_SECONDS)

    def _connect(self) -> None:
        key = id_key(self._store, self._name, self._rank)
        unique_id = UniqueId()
        if self._rank == 0:
            lib.ncclGetUniqueId(ctypes.byref(unique_id))
            self._store.set(key, bytes(unique_id))
        else:
            # A blocking get() would hold the store's lock against this process's other queues.
            self._poll(lambda: not self._store.check([key]))
            unique_id = UniqueId.from_buffer_copy(self._store.get(key))
        comm = Comm()
        try:
            lib.ncclCommInitRankConfig(
                ctypes.byref(comm), self._size, unique_id, self._rank, ctypes.byref(NON_BLOCKING)
            )
        finally:
            self.comm = comm
        self._poll(lambda: is_in_progress(self.comm))
        self._connected = True

    def check_time(self) -> None:
        began = self._began
        if began and time.monotonic() > began[0] + began[1]:
            self.abort(f"Ferry: an operation timed out after {began[1]:g} s")

    def abort(self, failure: str) -> None:
        """Fails the running work and all later work. Any thread may call it."""
        with self.lock:
            self._failure = self._failure or failure
            comm, self.comm = self.comm, Comm()
        if comm:
            lib.ncclCommAbort(comm)

    def close(self) -> None:
        """Fails what has not ended. Without any such work, the peers can still finish theirs."""
        with self.lock:
            idle = not self.works and not self._failure
            self._failure = self._failure or "Ferry: the process group has been destroyed"
            comm, self.comm = self.comm, Comm()
        if comm:
            (lib.ncclCommDestroy if idle else lib.ncclCommAbort)(comm)
        self._wakes.put(True)  # for work that was put off
        self._wakes.put(False)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        _watchdog.queues.discard(self)


class Watchdog:
    """One thread that times the work of all queues, so that an operation need not set a timer."""

    def __init__(self) -> None:
        self.queues: set[Queue] = set()
        self._thread: threading.Thread | None = None

    def watch(self, queue: Queue) -> None:
        self.queues.add(queue)
        if self._thread is None or not self._thread.is_alive():  # as in a forked child
            self._thread = threading.Thread(target=self._run, name="ferry-watchdog", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(WATCH_SECONDS)
            for queue in self.queues.copy():
                queue.check_time()


_watchdog = Watchdog()
