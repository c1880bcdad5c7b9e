"""Arranges the records of ferry-bench as cells, each with Ferry's time and its peers'."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]

AIM_OVER_PEER, AIM_OVER_FLOOR = 1.2, 1.15
SMALL_BYTES = 64 << 10  # a small call has fewer


def aim_of(record: Record) -> tuple[float, float]:
    """How many times as fast as its peer a cell should be, or else within how many times the copy floor."""
    small = record["size"] < SMALL_BYTES
    if record["emulated_nodes"]:
        return 1.5, 0
    if record["backend"] == "host":
        return 1 if small or record["buffers"] == "plain" else 3, 0
    if small and not record["graph"]:
        return 2, 0
    return AIM_OVER_PEER, AIM_OVER_FLOOR


@dataclass
class Cell:
    floor: float | None = None
    aim: tuple[float, float] = (0, 0)
    times: dict[str, float] = field(default_factory=dict)  # by library, Ferry first

    def ratio(self) -> float | None:
        ours, *peers = self.times.values()
        return peers[0] / ours if peers else None

    def meets_aim(self) -> bool:
        ours, ratio = next(iter(self.times.values())), self.ratio()
        over_peer, over_floor = self.aim
        return ratio is None or ratio >= over_peer or ours <= over_floor * (self.floor or 0)


def size_text(size: int) -> str:
    unit, name = next(
        pair for pair in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if size >= pair[0] * 0.9
    )
    return f"{round(size / unit)} {name}"


def rows_of(records: list[Record]) -> dict[tuple[str, ...], dict[str, Cell]]:
    """By call, type and kind of buffer, and then by size."""
    rows: dict[tuple[str, ...], dict[str, Cell]] = defaultdict(lambda: defaultdict(Cell))
    for record in records:
        for place in ("out_of_place", "in_place"):
            if record[place] and record[place]["time_us"] is not None:
                name = record["name"] + (", in place" if place == "in_place" else "")
                cell = rows[name, record["type"], record["buffers"]][size_text(record["size"])]
                cell.floor, cell.aim = record["floor_us"], aim_of(record)
                cell.times[record["library"]] = record[place]["time_us"]
    return rows


def table_print(heads: list[str], rows: list[list[str]]) -> None:
    for row in [heads, ["---"] * len(heads), *rows]:
        print("| " + " | ".join(row) + " |")
