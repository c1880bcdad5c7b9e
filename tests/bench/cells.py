"""The benchmark data file, such as docs/performance.json: a list of runs.

A run times Ferry, at most one peer, and at most one baseline, which is another build of Ferry.
"""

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


# What a run is for, as scripts/benchmark names it, and what that adds to the run's name.
FAMILIES = {
    "collectives": "",
    "sizes": "16 KiB to 8 MiB",
    "eager": "",
    "groups": "groups",
    "premul": "pre-multiplied sums",
    "ranks16": "",
    "blocks": "",
    "late": "a late peer",
    "copies": "copy engines",
    "turns": "without MPS",
    "setup": "",
    "nodes": "",
    "pause": "",
    "host": "",
}


class Cell(NamedTuple):
    """One time of Ferry's, and those beside it, in microseconds."""

    run: Record
    row: Record
    size: str
    ours: float
    peer: float | None
    baseline: float | None
    floor: float | None

    @property
    def ratio(self) -> float:
        """The peer's time over Ferry's."""
        assert self.peer
        return self.peer / self.ours

    @property
    def size_bytes(self) -> float:
        number, unit = self.size.split()
        return float(number) * {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}[unit]

    @property
    def is_headline(self) -> bool:
        """NCCL's transfers and AlltoAll are unusually slow on a shared GPU, and would flatter a mean."""
        return self.row["call"] not in ("send", "sendrecv", "alltoall")


def all_cells_of(run: Record) -> Iterator[Cell]:
    for row in run["rows"]:
        baselines = row.get("baseline_us", [None] * len(run["sizes"]))
        for size, ours, *others in zip(
            run["sizes"], row["ferry_us"], row["peer_us"], baselines, run["floor_us"]
        ):
            if ours:
                yield Cell(run, row, size, ours, *others)


def cells_of(run: Record) -> Iterator[Cell]:
    """Those in which the peer was timed."""
    return (cell for cell in all_cells_of(run) if cell.peer)


def call_name(row: Record) -> str:
    return f"{row['call']}, group of {row['group']}" if "group" in row else str(row["call"])


def run_name(run: Record) -> str:
    nodes = f" on {run['emulated_nodes']} emulated nodes" if run["emulated_nodes"] else ""
    purpose = f"{run['blocks']} blocks" if "blocks" in run else FAMILIES[run["family"]]
    purpose = f"after {run['pause_ms']} ms" if "pause_ms" in run else purpose
    parts = [f"{run['ranks']} ranks{nodes}", run["backend"], "graphs" if run["graph"] else "eager", purpose]
    return ", ".join(filter(None, parts))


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
