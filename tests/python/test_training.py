"""DDP and FSDP2 train on Ferry as they do on Gloo."""

import os
import unittest

import ranks
import torch
import torch._dynamo  # an optimizer imports it, which takes seconds that forked ranks need not repeat
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 12


def losses(group: dist.ProcessGroup, sharded: bool) -> torch.Tensor:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(
        nn.Linear(32, 301), nn.GELU(), nn.Linear(301, 301), nn.GELU(), nn.Linear(301, 1)
    )
    if sharded:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*(layer for layer in model.children() if isinstance(layer, nn.Linear)), model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(1 + dist.get_rank())
    batch, history = torch.randn(64, 32), []
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history)


def compare(ferry: dist.ProcessGroup, gloo: dist.ProcessGroup) -> None:
    for sharded in (False, True):
        ours = losses(ferry, sharded)
        torch.testing.assert_close(ours, losses(gloo, sharded), rtol=1e-4, atol=1e-6)
        assert ours[-1] < 0.8 * ours[0], ours


def ferry_first(rank: int, size: int) -> None:
    compare(dist.group.WORLD, dist.new_group(backend="gloo"))


def gloo_first(rank: int, size: int) -> None:
    os.environ["FERRY_BACKEND"] = "cuda"  # as for a preloaded libnccl.so.2
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)  # as after init_process_group(device_id=...)
    ferry = dist.new_group(backend="ferry")
    dist.group.WORLD.bound_device_id = None
    dist.barrier(ferry)
    compare(ferry, dist.group.WORLD)


class Training(unittest.TestCase):
    def test_one_node(self) -> None:
        ranks.run(ferry_first, 3)

    def test_two_nodes_beside_another_back_end(self) -> None:
        ranks.run(gloo_first, 4, nodes=2, backend="gloo")
