"""Ferry's libraries, headers and programs, its `torch.distributed` back end for CPU tensors, and `ferry.ops`."""

from pathlib import Path
from typing import Any

#: Holds bin/, include/ferry/ and lib/, as `make install` lays them out.
PREFIX = Path(__file__).resolve().parent


def _process_group(*arguments: Any) -> Any:
    from ferry.process_group import ProcessGroupFerry

    return ProcessGroupFerry(*arguments)


def register_torch() -> None:
    """Makes "ferry" a back end of `torch.distributed`. PyTorch calls this when it is imported."""
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "FERRY"):
        dist.Backend.register_backend("ferry", _process_group, devices=["cpu"])
