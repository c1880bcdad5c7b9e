"""usage: python tests/profilers/judge.py FOLDER LIBRARY

Checks what Holistic Trace Analysis makes of the traces that record.py wrote there, and that the library still
has the kernels' names.
"""

import gzip
import json
import sys
from pathlib import Path

from hta.trace_analysis import TraceAnalysis
from hta.utils.utils import KernelType, get_kernel_type

# PyTorch's names for the calls, and the kernels'.
LABELS = {
    "allreduce": "AllReduce",
    "_allgather_base": "AllGather",
    "_reduce_scatter_base": "ReduceScatter",
    "broadcast": "Broadcast",
    "reduce": "Reduce",
}


def names_check(trace: Path, library: bytes) -> None:
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel" and "_ferry_" in event["name"]]
    seen = set()
    for kernel in kernels:
        name, call = kernel["name"], kernel["args"].get("Collective name")
        label = name.split("_")[1]
        seen.add(label)
        padded = name[len("ncclKernel_") : name.index("_ferry_")]
        if padded.encode() not in library or name.replace(padded, "AnyCollective").encode() not in library:
            sys.exit(f"{trace}: the library has no kernel {name}; record the traces again")
        if get_kernel_type(name) != KernelType.COMMUNICATION.name:
            sys.exit(f"{trace}: {name} is not counted as communication")
        if LABELS.get(call, label) != label:
            sys.exit(f"{trace}: {call} ran as {name}")
    if missing := {*LABELS.values(), "SendRecv"} - seen:
        sys.exit(f"{trace}: no kernel is named after {sorted(missing)}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    stragglers = TraceAnalysis(trace_dir=sys.argv[1]).get_potential_stragglers(num_candidates=1)
    if stragglers != [2]:
        sys.exit(f"the stragglers are {stragglers}, not rank 2")
    for path in sorted(Path(sys.argv[1]).glob("*.json.gz")):
        names_check(path, Path(sys.argv[2]).read_bytes())
    print("Holistic Trace Analysis knows the kernels, and blames the late rank")
