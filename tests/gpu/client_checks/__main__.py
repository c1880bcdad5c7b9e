"""One rank: client_checks CLIENT FOLDER RANK NRANKS"""

import faulthandler
import importlib
import os
import resource
import sys
import threading
import time
import traceback
from pathlib import Path

from torch_checks.daemon import ferryctl

from .job import Job

SECONDS = float(os.environ.get("TEST_CASE_SECONDS", 60))
LEAVING_SECONDS = 2


def watch(job: Job) -> None:
    """Aborts the communicators before ending the process, since a kernel that is cut off harms MPS."""
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline and not job.abandoned.exists():
        time.sleep(0.1)
    if not job.abandoned.exists():
        print(f"not done after {SECONDS:g} s\n{ferryctl('comms')}")
        faulthandler.dump_traceback(all_threads=True)
    faulthandler.dump_traceback_later(5 * LEAVING_SECONDS, exit=True)
    for abort in job.aborts:
        abort()
    time.sleep(LEAVING_SECONDS)
    os._exit(1)


def main() -> int:
    client, folder, rank, count = sys.argv[1:]
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job = Job(Path(folder), int(rank), int(count))
    watcher = threading.Thread(target=watch, args=[job], daemon=True)
    watcher.start()
    try:
        version = importlib.import_module(f"{__package__}.{client}_calls").run(job)
    except Exception:
        traceback.print_exc(limit=-6)
        job.abandoned.touch()
        watcher.join()
    print(f"{version}, {job.checked} results checked, {job.wrong} wrong")
    return int(job.wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
