"""Asks the daemon about this process."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from typing import Any

from .verdicts import Failure


def ferryctl(*arguments: str) -> str:
    command = [os.environ["FERRYCTL"], *arguments]
    answer = subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, capture_output=True, timeout=10)
    return (answer.stderr if answer.returncode else answer.stdout).decode(errors="replace")


def ferryctl_await(subject: str, holds: Callable[[list[dict[str, Any]]], bool], what: str) -> None:
    """Waits until this process's rows of `ferryctl buffers` or `ferryctl comms` meet a condition."""
    deadline = time.monotonic() + 5
    while True:
        answer = ferryctl(subject, "--json")
        rows = json.loads(answer) if answer.startswith("[") else []
        if subject == "comms":
            rows = [row for comm in rows for row in comm["ranks"]]
        own = [row for row in rows if row["pid"] == os.getpid()]
        if holds(own):
            return
        if time.monotonic() >= deadline:
            raise Failure(f"ferryctl never showed {what}, but: {own or answer[:1000]}")
        time.sleep(0.02)


def ferry_use_check() -> None:
    ferryctl_await("comms", lambda rows: any(row["completed"] for row in rows), "completed operations")
