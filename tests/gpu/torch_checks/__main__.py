"""Runs unmodified PyTorch with Ferry preloaded, and checks its results."""

import argparse
import dataclasses
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import plan, verdicts
from .launch import Account, Setup, is_untouched, set_run

TREE = Path(__file__).resolve().parents[3]
SHOWN_LINES, SHOWN_COLUMNS = 40, 300


def case_names(sets: tuple[plan.Set, ...]) -> list[str]:
    return list(dict.fromkeys(case for group in sets for case in group.cases))


def parser_make() -> argparse.ArgumentParser:
    kinds = {"Cases": plan.CHECKS, "With --faults": plan.FAULTS, "With --benchmark": plan.benchmarks(2)}
    listing = " ".join(f"{kind}: {', '.join(case_names(sets))}." for kind, sets in kinds.items())
    parser = argparse.ArgumentParser("tests/gpu/pytorch", description=__doc__, epilog=listing)
    parser.allow_abbrev = False
    parser.add_argument("cases", nargs="*", metavar="CASE", help="what to run (default: all)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--faults", action="store_true", help="kill a rank during training; not under MPS")
    kind.add_argument(
        "--benchmark", action="store_true", help="time training and decoding on Ferry and on NCCL"
    )
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8), default=2, help="for the benchmark")
    parser.add_argument(
        "--nccl",
        default=os.environ.get("PEER_NCCL", ""),
        metavar="PATH[:PATH...]",
        help="what to preload for runs on NCCL (default: $PEER_NCCL, else PyTorch's own NCCL is used)",
    )
    parser.add_argument(
        "--build",
        type=Path,
        default=TREE / os.environ.get("BUILD", "build"),
        help="Ferry's build tree (default: $BUILD, else build)",
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds in all (default: 300)")
    parser.add_argument("--logs", type=Path, help="a folder for all that each rank printed")
    parser.add_argument(
        "--gloo", action="store_true", help="try the cases themselves on a CPU, without Ferry"
    )
    return parser


def sets_choose(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[plan.Set]:
    sets: tuple[plan.Set, ...] = plan.FAULTS if arguments.faults else plan.CHECKS
    if arguments.benchmark:
        sets = plan.benchmarks(arguments.ranks)
    for case in set(arguments.cases) - set(case_names(sets)):
        parser.error(f"there is no case {case} among {', '.join(case_names(sets))}")
    for path in arguments.nccl.split(":") if arguments.nccl else []:
        if not os.path.isfile(path):
            parser.error(f"there is no library {path}")
    if (
        arguments.faults
        and Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
    ):
        parser.error("MPS is running, and would refuse clients after one was killed; stop it first")
    wanted = arguments.cases or case_names(sets)
    chosen = [dataclasses.replace(s, cases=tuple(c for c in s.cases if c in wanted)) for s in sets]
    return [group for group in chosen if group.cases]


def setup_make(arguments: argparse.Namespace, folder: Path) -> Setup:
    build, hip = arguments.build.resolve(), os.path.exists("/dev/kfd")
    library = build / "lib/ferry" / ("librccl.so.1" if hip else "libnccl.so.2")
    if not arguments.gloo and not library.exists():
        sys.exit(f"there is no {library}; run make")
    # The Python package, as a wheel lays it out.
    package = shutil.copytree(TREE / "libclient/python/ferry", folder / "python/ferry")
    (package / "lib").symlink_to(build / "lib")
    ferry = {
        "PYTHONPATH": f"{package.parent}:{os.environ['PYTHONPATH']}",
        "LD_PRELOAD": "" if arguments.gloo else str(library),
        "FERRY_BACKEND": "hip" if hip else "cuda",
        "FERRY_RUNTIME_DIR": str(folder),
        "TEST_LIBRARY": "Ferry",
    }
    nccl = {"LD_PRELOAD": arguments.nccl, "NCCL_MULTI_RANK_GPU_ENABLE": "1", "TEST_LIBRARY": "NCCL"}
    deadline = time.monotonic() + arguments.timeout
    return Setup(folder, build / "bin/ferryctl", ferry, nccl, arguments.gloo, deadline)


def ranks_show(name: str, ranks: list[Account]) -> None:
    """The rank that failed first has the cause, and the others mostly its echo."""
    order = sorted(enumerate(ranks), key=lambda pair: pair[1].facts.get("failed", 0))
    for place, (rank, account) in enumerate([] if is_untouched(ranks) else order):
        print(f"--- {name}, rank {rank}: {str(account.facts)[:SHOWN_COLUMNS]}")
        lines = [line for line in account.text().splitlines() if not re.match(r"\s*$|frame #|step \d", line)]
        for line in lines[-(SHOWN_LINES // 5 if place else SHOWN_LINES) :]:
            print(f"    {line[:SHOWN_COLUMNS]}")


def case_report(case: str, runs: dict[str, list[Account]], judge: Callable[..., str]) -> str:
    try:
        if all(is_untouched(ranks) for ranks in runs.values()):
            raise verdicts.Failure("it had not begun when --timeout ran out")
        status, note = "passed", judge(*runs.values())
    except verdicts.Skipped as reason:
        status, note = "skipped", str(reason)
    except verdicts.Failure as reason:
        status, note = "failed", str(reason)
        for name, ranks in runs.items():
            ranks_show(f"{case} in {name}", ranks)
    print(f"{status}: {case}: {note}", flush=True)
    return status


def judge_choose(case: str, arguments: argparse.Namespace) -> Callable[..., str]:
    if arguments.faults or arguments.benchmark:
        return verdicts.fault if arguments.faults else verdicts.benchmark
    return verdicts.example if case == "example" else verdicts.plain


def logs_write(folder: Path, case: str, runs: dict[str, list[Account]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{case}.log").open("w") as log:
        for name, ranks in runs.items():
            for rank, account in enumerate(ranks):
                print(f"--- {name}, rank {rank}: {account.facts}", file=log)
                log.writelines(f"{when:.3f} {line}" for when, line in account.lines)


def main() -> int:
    parser = parser_make()
    arguments = parser.parse_intermixed_args()
    sets = sets_choose(parser, arguments)
    if not importlib.util.find_spec("torch"):
        print(f"skipped: {sys.executable} has no PyTorch")
        return 0
    if not arguments.gloo and not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
        print("skipped: this machine has no GPU")
        return 0

    start = time.monotonic()
    # Not under TMPDIR, which may be too long for the address of a socket. The daemon ends with the folder.
    with tempfile.TemporaryDirectory(prefix="ferry-torch.", dir="/tmp", ignore_cleanup_errors=True) as folder:
        setup = setup_make(arguments, Path(folder))
        # Under MPS, an init of NCCL's can stall every client's launches while another set's kernel waits for
        # its peer. So NCCL's sets go last. The benchmark's take turns by themselves.
        last = [group for group in sets if group.on_nccl and not arguments.benchmark]
        with ThreadPoolExecutor(len(sets)) as pool:
            results = list(pool.map(lambda group: set_run(group, setup), sets[: len(sets) - len(last)]))
        results += [set_run(group, setup) for group in last]
    statuses = []
    for case in case_names(tuple(sets)):
        runs = {group.name: accounts[case] for group, accounts in zip(sets, results) if case in accounts}
        statuses.append(case_report(case, runs, judge_choose(case, arguments)))
        if arguments.logs:
            logs_write(arguments.logs, case, runs)
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    print(f"{counts}, in {time.monotonic() - start:.0f} s")
    return int("failed" in statuses)


if __name__ == "__main__":
    sys.exit(main())
