"""A rank's place in its job, data that differs by rank and position, and the count of results."""

import ctypes
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

SIZES = (3, 1001, 2**20 + 1)  # in elements: from one packet to many chunks


class Job:
    def __init__(self, folder: Path, rank: int, count: int) -> None:
        self.folder, self.rank, self.count = folder, rank, count
        self.ranks = range(count)
        self.next, self.previous = (rank + 1) % count, (rank - 1) % count
        self.abandoned = folder / "abandoned"  # exists once a rank has raised
        self.aborts: list[Callable[[], None]] = []  # for the live communicators
        self.checked = self.wrong = self.shared = 0

    def gpu(self) -> int:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
            raise RuntimeError("CUDA's driver finds no GPU")
        return self.rank % count.value

    def share(self, make: Callable[[], bytes]) -> bytes:
        """Gives every rank what rank 0 makes."""
        self.shared += 1
        path = self.folder / f"shared{self.shared}"
        if self.rank == 0:
            path.with_suffix(".partial").write_bytes(make())
            path.with_suffix(".partial").rename(path)
        while not path.exists():
            time.sleep(0.01)
        return path.read_bytes()

    def port(self) -> int:
        def find() -> bytes:
            with socket.create_server(("127.0.0.1", 0)) as server:
                return b"%d" % server.getsockname()[1]

        return int(self.share(find))

    def expect(self, what: str, got: object, wanted: object) -> None:
        """Goes on after a wrong result, so that the ranks stay in step."""
        self.checked += 1
        try:
            np.testing.assert_array_equal(got, wanted, err_msg=what)
        except AssertionError as error:
            self.wrong += 1
            print(error)


def data(rank: int, size: int, salt: int = 0) -> np.ndarray:
    """What that rank contributes. Whole numbers so small that sums are exact, even in bfloat16."""
    return ((np.arange(size) * (2 * rank + 3) + 17 * rank + 5 * salt) % 31 + 1).astype(np.float32)


def stack(ranks: Iterable[int], size: int, salt: int = 0) -> np.ndarray:
    return np.stack([data(rank, size, salt) for rank in ranks])


def poison(*shape: int) -> np.ndarray:
    return np.full(shape, -1, np.float32)
