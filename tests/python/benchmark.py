"""Times torch.distributed on CPU tensors, on Ferry beside Gloo, in the same processes. Needs the wheel installed."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import ranks
import torch
import torch.distributed as dist

Call = Callable[[dist.ProcessGroup], object]


def calls_for(size: int, rank: int, count: int) -> dict[str, Call]:
    """`size` is the bytes of the larger buffer."""
    part = torch.zeros(size // 4 // count)
    whole, other = torch.zeros(part.numel() * count), torch.zeros(part.numel() * count)

    def ring(group: dist.ProcessGroup) -> None:
        for work in (
            dist.irecv(other, (rank - 1) % count, group),
            dist.isend(whole, (rank + 1) % count, group),
        ):
            work.wait()

    return {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "all_gather": lambda group: dist.all_gather_into_tensor(whole, part, group),
        "reduce_scatter": lambda group: dist.reduce_scatter_tensor(part, whole, group=group),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
        "all_to_all": lambda group: dist.all_to_all_single(other, whole, group=group),
        "send/recv": ring,
    }


def seconds(call: Call, group: dist.ProcessGroup, iterations: int) -> float:
    """For one call, on the slowest rank."""
    dist.barrier(group)
    began = time.perf_counter()
    for _ in range(iterations):
        call(group)
    slowest = torch.tensor((time.perf_counter() - began) / iterations)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def cell(call: Call, groups: list[dist.ProcessGroup], options: argparse.Namespace) -> list[float]:
    """Each group's median. They take turns, so that a change in the machine's load reaches both."""
    for group in groups:
        call(group)
    share = options.budget / options.repeats
    counts = [max(1, int(share / seconds(call, group, 1))) for group in groups]
    repeats = [
        [seconds(call, group, count) for group, count in zip(groups, counts)] for _ in range(options.repeats)
    ]
    return [statistics.median(times) for times in zip(*repeats)]


def table(options: argparse.Namespace, rank: int, count: int) -> None:
    groups, ratios = [dist.group.WORLD, dist.new_group(backend="gloo")], []
    say = functools.partial(print, flush=True) if rank == 0 else lambda text: None
    say("| Call | KiB | Ferry, µs | Gloo, µs | Ratio |\n|---|---|---|---|---|")
    for kib in options.kib:
        for name, call in calls_for(kib << 10, rank, count).items():
            ours, theirs = cell(call, groups, options)
            ratios.append(theirs / ours)
            say(f"| {name} | {kib} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} | {theirs / ours:.2f} |")
    say(
        f"\nFerry wins {sum(ratio > 1 for ratio in ratios)} of {len(ratios)} cells, "
        f"and is {statistics.geometric_mean(ratios):.1f} times as fast in the geometric mean."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="N")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2], help="emulated over loopback")
    parser.add_argument(
        "--kib", type=int, nargs="+", default=[1, 64, 1 << 10, 16 << 10, 256 << 10], help="the sizes"
    )
    parser.add_argument("--budget", type=float, default=0.2, help="seconds to aim at for each figure")
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    for nodes in options.nodes:
        print(f"\n{options.ranks} ranks on {nodes} node(s), PyTorch {torch.__version__}\n", flush=True)
        ranks.run(functools.partial(table, options), options.ranks, nodes, seconds=3600)


if __name__ == "__main__":
    main()
