"""Starts a set's ranks and collects what they say. Nothing here kills one, since that harms MPS."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .plan import ENDED, RECORD, Set


@dataclass(frozen=True)
class Setup:
    folder: Path
    ferryctl: Path
    ferry: dict[str, str]  # the settings that choose each library
    nccl: dict[str, str]
    on_cpu: bool
    deadline: float


@dataclass
class Account:
    """One rank's part in one case. Times are those of time.monotonic(), which all processes share."""

    lines: list[tuple[float, str]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def text(self) -> str:
        return "".join(line for _, line in self.lines)


Accounts = dict[str, list[Account]]  # by case and rank


def environment(group: Set, setup: Setup) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": "1", "NCCL_DEBUG": "WARN", "PYTHONUNBUFFERED": "1"}
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    loopback["FI_PROVIDER"] = "^efa,cxi"
    private = {"TORCH_FR_DUMP_TEMP_FILE": str(setup.folder / "trace"), "FERRYCTL": str(setup.ferryctl)}
    library = setup.nccl if group.on_nccl else setup.ferry
    return defaults | os.environ | loopback | private | group.settings | library


def rank_follow(command: list[str], settings: dict[str, str], accounts: dict[str, Account]) -> None:
    """What a rank prints belongs to the case that it began last, or before any, to its first."""
    account = next(iter(accounts.values()))
    with subprocess.Popen(
        command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            if RECORD not in line:
                account.lines.append((time.monotonic(), line))
                continue
            facts = json.loads(line.partition(RECORD)[2])
            account = accounts[facts["case"]]
            account.facts |= facts
    account.facts |= {"exit": process.returncode, "exited": time.monotonic()}


def ranks_run(group: Set, accounts: Accounts, setup: Setup) -> None:
    folder = Path(tempfile.mkdtemp(dir=setup.folder))
    command = [sys.executable, "-m", "torch_checks.worker", str(folder), "cpu" if setup.on_cpu else "gpu"]

    def follow(rank: int) -> None:
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(group.ranks)}
        own = {case: ranks[rank] for case, ranks in accounts.items()}
        rank_follow(command + list(own), environment(group, setup) | place, own)
        (folder / ENDED).touch()

    threads = [threading.Thread(target=follow, args=[rank], daemon=True) for rank in range(group.ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, setup.deadline - time.monotonic()))
    (folder / ENDED).touch()


def is_untouched(ranks: list[Account]) -> bool:
    return not any(account.facts for account in ranks)


def set_run(group: Set, setup: Setup) -> Accounts:
    """A case that takes a process with it costs the later ones only a new start."""
    accounts = {case: [Account() for _ in range(group.ranks)] for case in group.cases}
    while time.monotonic() < setup.deadline:
        waiting = {case: ranks for case, ranks in accounts.items() if is_untouched(ranks)}
        if not waiting:
            break
        ranks_run(group, waiting, setup)
    return accounts
