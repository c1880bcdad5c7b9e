"""The speed that Ferry aims for, and whether a benchmark data file shows it."""

import statistics
from collections.abc import Iterable, Iterator

from cells import Cell, Record, all_cells_of, call_name, run_name

KIB = 1 << 10

# Capped blocks, late peers and pauses only have to lose no cell.
DOUBLED_FAMILIES = ("collectives", "sizes", "eager", "groups", "premul", "ranks16", "nodes")


def cell_name(cell: Cell) -> str:
    return f"{run_name(cell.run)}: {call_name(cell.row)}, {cell.row['buffers']}, {cell.size}"


def bounded(target: str, limit: float, figures: Iterable[tuple[float, str]]) -> list[str]:
    """The verdict on named figures, none of which may be above the limit."""
    ordered = sorted(figures, key=lambda figure: -figure[0])
    if not ordered:
        return [target, "not measured", ""]
    missed = sum(value > limit for value, _ in ordered)
    verdict = f"**missed** in {missed} of {len(ordered)}" if missed else f"met in all {len(ordered)}"
    return [target, verdict, f"{ordered[0][0]:.2f} ({ordered[0][1]})"]


def over(cells: Iterable[Cell], other: str) -> Iterator[tuple[float, str]]:
    """Ferry's time over the cell's `peer`, `baseline` or `floor`, where that was measured."""
    return ((cell.ours / getattr(cell, other), cell_name(cell)) for cell in cells if getattr(cell, other))


def over_one_call(cells: list[Cell]) -> Iterator[tuple[float, str]]:
    """A group's time over that of one call of the same total size."""

    def key(cell: Cell) -> tuple[object, ...]:
        return id(cell.run), cell.row["call"], cell.row["type"], cell.row["buffers"], cell.size

    singles = {key(cell): cell.ours for cell in cells if "group" not in cell.row}
    groups = (cell for cell in cells if "group" in cell.row and key(cell) in singles)
    return ((cell.ours / singles[key(cell)], cell_name(cell)) for cell in groups)


def beyond_back_to_back(cells: list[Cell]) -> Iterator[tuple[float, str]]:
    """How many microseconds longer a call takes after a pause."""

    def key(cell: Cell) -> tuple[object, ...]:
        return cell.run["ranks"], cell.run["emulated_nodes"], cell.row["call"], cell.row["type"], cell.size

    busy = {key(cell): cell.ours for cell in cells if cell.run["family"] == "nodes"}
    paused = (cell for cell in cells if "pause_ms" in cell.run and key(cell) in busy)
    return ((cell.ours - busy[key(cell)], cell_name(cell)) for cell in paused)


def doubled(family: str, cells: list[Cell]) -> list[str]:
    target = f"`{family}`: twice the peer's speed in the geometric mean"
    ratios = [
        cell.ratio
        for cell in cells
        if cell.run["family"] == family and cell.peer and cell.is_headline
        if family != "groups" or "group" in cell.row
    ]
    if not ratios:
        return [target, "not measured", ""]
    mean = statistics.geometric_mean(ratios)
    return [target, "met" if mean >= 2 else "**missed**", f"{mean:.2f}"]


def verdicts(runs: list[Record]) -> Iterator[list[str]]:
    """Rows of a target, its verdict and its worst case."""
    cells = [cell for run in runs for cell in all_cells_of(run)]
    host = [cell for cell in cells if cell.run["backend"] == "host"]
    gpu = [cell for cell in cells if cell.run["backend"] != "host"]
    table = [cell for cell in gpu if cell.run["family"] == "collectives"]
    small = [cell for cell in gpu if cell.size_bytes <= 128 * KIB]
    smallest = [cell for cell in table if cell.size == "1 KiB" and cell.run["ranks"] == 8]
    largest = [cell for cell in table if cell.size == "256 MiB" and cell.row["buffers"] != "plain"]
    zero_copy = [
        cell
        for cell in host
        if cell.size_bytes >= 64 * KIB and cell.row["buffers"] == "registered"
        if not cell.row["call"].endswith("in place")
    ]
    memory = [
        (run["figures"]["second_mib"]["ferry"], run_name(run))
        for run in runs
        if run["backend"] != "host" and "second_mib" in run["figures"]
    ]

    yield bounded("On a GPU, at most 1.03 times the peer's time", 1.03, over(gpu, "peer"))
    yield bounded("At most 1.05 times the baseline's time", 1.05, over(cells, "baseline"))
    yield from (doubled(family, gpu) for family in DOUBLED_FAMILIES)
    yield bounded(
        "A group of up to 128 KiB: at most 1.5 times one call of its size", 1.5, over_one_call(small)
    )
    yield bounded("After a pause: at most 20 µs more than back to back", 20, beyond_back_to_back(gpu))
    yield bounded("1 KiB at 8 ranks: 4.5 µs", 4.5, ((cell.ours, cell_name(cell)) for cell in smallest))
    yield bounded("256 MiB, zero-copy: at most 1.15 times the copy floor", 1.15, over(largest, "floor"))
    yield bounded("A communicator: at most 64 MiB of GPU memory for each rank", 64, memory)
    yield bounded("`host`: at most the peer's time", 1, over(host, "peer"))
    yield bounded(
        "`host`, registered, out of place, from 64 KiB: a third of it", 1 / 3, over(zero_copy, "peer")
    )
