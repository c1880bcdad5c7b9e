"""What a case has to work with: its place in the job, data that differs by rank, and ways to check."""

import contextlib
import datetime
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from .plan import ENDED, RECORD
from .verdicts import Failure, Skipped

GROUP_TIMEOUT = datetime.timedelta(minutes=10)
SIZES = (3, 1001, 3 * 2**20 + 1)  # in elements: from one packet to many chunks


class SetEnded(Exception):
    pass


class Rank:
    def __init__(self, folder: Path, on_gpu: bool) -> None:
        self.index, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.folder, self.on_gpu = folder, on_gpu
        self.on_ferry = on_gpu and os.environ["TEST_LIBRARY"] == "Ferry"
        self.device = torch.device("cpu")
        if on_gpu:
            self.device = torch.device("cuda", self.index % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.store = dist.FileStore(str(folder / "store"), -1)
        self.case, self.serial = "", 0

    def begin(self, case: str) -> None:
        self.case, self.serial = case, 0

    def record(self, **facts: object) -> None:
        os.write(1, f"{RECORD}{json.dumps({'case': self.case} | facts)}\n".encode())

    def key_make(self) -> str:
        self.serial += 1
        return f"{self.case}/{self.serial}"

    def meet(self, key: str = "") -> None:
        """A barrier that needs no process group, and that a rank's failure or end breaks."""
        name = key or self.key_make()
        self.store.add(name, 1)
        while True:
            ended, failed = (self.folder / ENDED).exists(), self.store.check([f"{self.case}/failed"])
            if self.store.add(name, 0) == self.count:
                return
            if ended or (failed and not key):
                raise SetEnded("another rank has failed or ended")
            time.sleep(0.005)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other sets off the GPU while this one is timed."""
        with (self.folder.parent / "turn").open("w") as lock:
            if self.index == 0:
                fcntl.flock(lock, fcntl.LOCK_EX)
            self.meet()
            yield

    def group_open(self, options: object = None) -> None:
        self.meet()
        dist.init_process_group(
            "nccl" if self.on_gpu else "gloo",
            store=dist.PrefixStore(self.key_make(), self.store),
            rank=self.index,
            world_size=self.count,
            timeout=GROUP_TIMEOUT,
            pg_options=options,
            device_id=self.device if self.on_gpu else None,
        )

    def need_gpu(self) -> None:
        if not self.on_gpu:
            raise Skipped("Gloo cannot do this")

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def data(self, rank: int, size: int, salt: int = 0) -> torch.Tensor:
        """What that rank contributes. Small whole numbers, so that sums are exact in any order."""
        places = torch.arange(size, device=self.device)
        return ((places * (2 * rank + 3) + 17 * rank + 5 * salt) % 1009 + 1).float()

    def total(self, ranks: range | list[int], size: int, salt: int = 0) -> torch.Tensor:
        return torch.stack([self.data(rank, size, salt) for rank in ranks]).sum(0)

    def poison(self, size: int) -> torch.Tensor:
        return torch.full([size], float("nan"), device=self.device)

    def sums_check(self, members: range | list[int], group: dist.ProcessGroup | None = None) -> None:
        for size in SIZES:
            tensor = self.data(self.index, size)
            dist.all_reduce(tensor, group=group)
            expect_equal(tensor, self.total(members, size), f"all_reduce of {size} among {members}")


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def expect_equal(got: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda details: f"{what}: {details}")
