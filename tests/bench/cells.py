"""The benchmark data file, such as docs/performance.json: a list of runs, each with Ferry and at most one peer."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]

# What reading a file of another shape raises.
BAD_FILE = (OSError, ValueError, KeyError, TypeError, IndexError)

# The measurements that are not times of a collective, by their member in ferry-bench's JSON.
FIGURES = {
    "first_ms": "First communicator, to its first result (ms)",
    "second_ms": "Second communicator, to its first result (ms)",
    "second_mib": "Second communicator, memory per rank (MiB)",
    "second_threads": "Second communicator, threads",
    "daemon_percent": "An idle daemon's use of one core (%)",
    "cached_us": "Registering a segment again (µs)",
    "new_us": "Registering a new 256 MiB buffer (µs)",
    "window_us": "Registering a new 256 MiB window (µs)",
}


class Cell(NamedTuple):
    row: Record
    size: str
    ratio: float  # the peer's time over Ferry's


def cells_of(run: Record) -> Iterator[Cell]:
    """Those in which both libraries were timed."""
    for row in run["rows"]:
        for size, ours, theirs in zip(run["sizes"], row["ferry_us"], row["peer_us"]):
            if ours and theirs:
                yield Cell(row, size, theirs / ours)


def runs_read(path: Path) -> list[Record]:
    return list(json.loads(path.read_text(encoding="utf-8")))


def runs_write(path: Path, runs: list[Record]) -> None:
    """A line for each member of a run and for each row, so that a diff shows what was measured again."""

    def member_text(name: str, value: Any) -> str:
        if name == "rows" and value:
            return '  "rows": [\n' + ",\n".join(f"   {json.dumps(row)}" for row in value) + "\n  ]"
        return f'  "{name}": {json.dumps(value)}'

    texts = (" {\n" + ",\n".join(member_text(*pair) for pair in run.items()) + "\n }" for run in runs)
    path.write_text("[\n" + ",\n".join(texts) + "\n]\n", encoding="utf-8")


def table_print(heads: list[str], rows: list[list[str]]) -> None:
    for row in [heads, *rows]:
        print("| " + " | ".join(row) + " |")
        if row is heads:
            print("|---" * len(heads) + "|")
