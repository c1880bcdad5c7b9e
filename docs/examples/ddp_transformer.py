"""Trains a small transformer with DistributedDataParallel, and prints the loss of each step.

    torchrun --nproc-per-node 2 docs/examples/ddp_transformer.py

The data is synthetic and seeded and the kernels are deterministic, so every run prints the same losses.
Without a GPU it trains on the CPU, over Ferry if its Python package is installed and otherwise over Gloo.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 256, 64, 256, 4, 4, 16


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        return self.head(hidden)


def make_batch(generator: torch.Generator) -> torch.Tensor:
    """Rows that count upwards, each from its own start and with its own stride."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    strides = torch.randint(1, 5, (BATCH, 1), generator=generator)
    return (starts + strides * torch.arange(CONTEXT + 1)) % VOCABULARY


def train(device: torch.device, steps: int) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(Transformer().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    for step in range(1, steps + 1):
        start = time.perf_counter()
        batch = make_batch(generator).to(device)
        with sdpa_kernel(SDPBackend.MATH):
            logits = model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        mean = total.item() / dist.get_world_size()
        if dist.get_rank() == 0:
            print(
                f"step {step} loss {mean:.7f} time {(time.perf_counter() - start) * 1e3:.2f} ms", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small transformer. Start it with torchrun.")
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
    torch.use_deterministic_algorithms(True)
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("ferry" if hasattr(dist.Backend, "FERRY") else "gloo")
    train(device, steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
