"""The commands that pip puts on PATH. The programs stay in the package, beside the libraries that they open."""

import os
import signal
import sys
from typing import NoReturn

from ferry import PREFIX


def _exec(name: str) -> NoReturn:
    # Python ignores these, and a job under `ferryctl run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / name, [name, *sys.argv[1:]])


def ferryctl() -> NoReturn:
    _exec("ferryctl")


def ferryd() -> NoReturn:
    _exec("ferryd")


def ferry_bench() -> NoReturn:
    _exec("ferry-bench")
