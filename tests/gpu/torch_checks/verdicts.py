"""Judges each case by what its ranks said, and gives the line that reports it."""

import math
import re
import signal
import statistics

from .launch import Account
from .plan import EXAMPLE_STEPS

LOSS_TOLERANCE = 1e-4  # relative
FATAL_STEP = 3  # counting from 0
NOTICE_SECONDS = 8  # loose, but below FERRY_ERROR_GRACE and each of PyTorch's own waits


class Failure(Exception):
    pass


class Skipped(Exception):
    pass


def statuses_check(ranks: list[Account]) -> None:
    for account in ranks:
        if account.facts.get("status") == "skipped":
            raise Skipped(account.facts["note"])
    if any(account.facts.get("overdue") for account in ranks):
        raise Failure("it took too long, and was aborted")
    if any(account.facts.get("status") != "passed" for account in ranks):
        raise Failure("not every rank passed")
    if any(account.facts.get("exit") for account in ranks):
        raise Failure("a rank passed, and then ended badly")


def plain(ranks: list[Account]) -> str:
    statuses_check(ranks)
    return f"{ranks[0].facts['seconds']:.1f} s {ranks[0].facts.get('note', '')}"


def example_losses(name: str, ranks: list[Account]) -> list[float]:
    statuses_check(ranks)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", ranks[0].text())]
    if len(losses) != EXAMPLE_STEPS or not losses[-1] < losses[0]:
        raise Failure(f"on {name}, the loss did not fall over {EXAMPLE_STEPS} steps: {losses}")
    return losses


def example(on_ferry: list[Account], on_nccl: list[Account]) -> str:
    ours, theirs = example_losses("Ferry", on_ferry), example_losses("NCCL", on_nccl)
    for step, (our, their) in enumerate(zip(ours, theirs), 1):
        if not math.isclose(our, their, rel_tol=LOSS_TOLERANCE):
            raise Failure(f"at step {step} the loss is {our} on Ferry and {their} on NCCL")
    difference = max(abs(our - their) for our, their in zip(ours, theirs))
    return f"the {EXAMPLE_STEPS} losses differ from NCCL's by {difference:g} at most"


def held_step(survivors: list[Account], name: re.Pattern[str], killed: float) -> str:
    for account in survivors:
        if account.facts.get("finished") != FATAL_STEP:
            raise Failure(f"a survivor finished {account.facts.get('finished')} steps, not {FATAL_STEP}")
        if account.facts.get("overdue") or not name.search(account.text()):
            raise Failure("a survivor did not end with a message that names the dead rank")
    ended = max(account.facts["exited"] for account in survivors) - killed
    return f"no survivor finished the failed step, and all had exited {ended:.1f} s after the kill"


def fault(ranks: list[Account]) -> str:
    """The last rank was killed. Ferry logs the cause as it first gives the error, which marks its share."""
    *survivors, victim = ranks
    if victim.facts.get("status") == "skipped":
        raise Skipped(victim.facts["note"])
    if victim.facts.get("exit") != -signal.SIGKILL or "killed" not in victim.facts:
        raise Failure("the last rank did not live to be killed")
    name = re.compile(rf"rank {len(survivors)} \(host \S+, pid {victim.facts['pid']}\)")
    if victim.facts["case"] in ("kill_default", "kill_torchrun"):
        return held_step(survivors, name, victim.facts["killed"])
    by_watchdog = victim.facts["case"] == "kill_watchdog"
    if not by_watchdog:
        statuses_check(survivors)

    reported, raised = 0.0, 0.0
    for account in survivors:
        mentions = [when for when, line in account.lines if name.search(line)]
        if by_watchdog:
            last_words = account.text().partition("terminate called")[2]
            exception = last_words if account.facts.get("exit") == -signal.SIGABRT else ""
        else:
            exception = account.facts["exception"]
        if not mentions or not name.search(exception):
            raise Failure(f"a survivor got no exception that names the dead rank: {exception}")
        reported = max(reported, mentions[0] - victim.facts["killed"])
        raised = max(raised, account.facts.get("raised", mentions[-1]) - victim.facts["killed"])
    times = f"after the kill, Ferry had told all survivors in {reported:.2f} s, and PyTorch in {raised:.2f} s"
    if raised > NOTICE_SECONDS:
        raise Failure(times)
    return times


def benchmark(on_ferry: list[Account], on_nccl: list[Account] | None = None) -> str:
    """Compares Ferry's first mode with NCCL's best."""
    if on_nccl is None:
        return plain(on_ferry)
    statuses_check(on_ferry)
    statuses_check(on_nccl)
    lines = []
    for title in on_ferry[0].facts["step_ms"]:
        ours, theirs = (ranks[0].facts["step_ms"][title] for ranks in (on_ferry, on_nccl))
        ratio = min(map(statistics.median, theirs.values())) / statistics.median(next(iter(ours.values())))
        lines.append(f"{title}: NCCL / Ferry {ratio:.2f}")
        for name, modes in ("Ferry", ours), ("NCCL", theirs):
            for mode, times in modes.items():
                low, median, high = statistics.quantiles(times, n=4)
                lines.append(
                    f"  {name}, {mode}: {median:.2f} ms (quartiles {low:.2f} to {high:.2f}, {len(times)} steps)"
                )
    return "\n  ".join(lines)
