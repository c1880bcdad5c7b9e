"""The operator all_reduce_rms_norm against PyTorch's own arithmetic."""

import unittest
from typing import Any

import ranks
import torch
import torch.distributed as dist
from ferry.ops import all_reduce_rms_norm
from torch import Tensor

expect = unittest.TestCase()
EPS = 1e-6


def tensors_make(rank: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(size, generator=generator).to(dtype) for size in (shape, shape, shape[-1:])]


def unfused(input: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = input.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed)
    summed += residual
    return torch.nn.functional.rms_norm(summed, weight.shape, weight, EPS), summed


def results_check(got: tuple[Tensor, Tensor], wanted: tuple[Tensor, Tensor]) -> None:
    """Only the order of the squares' sum differs, which moves a rounded result by one step at most."""
    step = torch.finfo(wanted[0].dtype)
    torch.testing.assert_close(got[0], wanted[0], rtol=max(step.eps, 1e-6), atol=step.tiny * step.eps)
    torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=0)


def arithmetic(rank: int, size: int) -> None:
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        for shape in (7,), (2, 3, 8192), (2, 20001), (0, 64):
            input, residual, weight = tensors_make(rank, shape, dtype)
            results_check(all_reduce_rms_norm(input, residual, weight, EPS), unfused(input, residual, weight))

    input, residual, weight = tensors_make(rank, (48, 48), torch.float32)
    whole = all_reduce_rms_norm(input.T, residual, weight, EPS)
    results_check(whole, unfused(input.T, residual, weight))
    alone = all_reduce_rms_norm(input.T[5], residual[5], weight, EPS)
    expect.assertTrue(torch.equal(alone[0], whole[0][5]), "a row's bits depend on its batch")


def compiled(rank: int, size: int) -> None:
    group = dist.new_group(backend="ferry")

    def layers(input: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        normed, residual = all_reduce_rms_norm(input * 2, residual, weight, EPS)
        return all_reduce_rms_norm(normed, residual, weight, EPS, group)

    # Inductor would add only the time that its C++ compiler takes. tests/gpu/pytorch has it.
    function = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 2, 5:
        tensors = tensors_make(rank, (rows, 96), torch.bfloat16)
        torch.testing.assert_close(function(*tensors), layers(*tensors), rtol=0, atol=0)


def bad_arguments(rank: int, size: int) -> None:
    input, residual, weight = tensors_make(rank, (2, 8), torch.float32)
    gloo = dist.new_group(backend="gloo")
    cases: dict[str, tuple[Any, ...]] = {
        "of torch.float64": (input.double(), residual.double(), weight.double(), EPS),
        r"residual is \[8\]": (input, residual[0], weight, EPS),
        "weight is .* of torch.float16": (input, residual, weight.half(), EPS),
        "eps is -1": (input, residual, weight, -1.0),
        'group of the "ferry" back end': (input, residual, weight, EPS, gloo),
    }
    for text, arguments in cases.items():
        expect.assertRaisesRegex(ValueError, text, all_reduce_rms_norm, *arguments)
    normed, _ = all_reduce_rms_norm(input, residual, weight.requires_grad_(), EPS)
    expect.assertRaisesRegex(RuntimeError, "no autograd formula", normed.sum().backward)
    input, residual, weight = tensors_make(rank, (4, 4) if rank else (2, 8), torch.float32)
    with expect.assertRaisesRegex(dist.DistBackendError, "disagree on the hidden size|found a mismatch"):
        all_reduce_rms_norm(input, residual, weight, EPS)


class Norm(unittest.TestCase):
    def test_arithmetic(self) -> None:
        ranks.run(arithmetic, size=3)

    def test_arithmetic_across_nodes(self) -> None:
        ranks.run(arithmetic, nodes=2)

    def test_compiled(self) -> None:
        ranks.run(compiled)

    def test_bad_arguments(self) -> None:
        ranks.run(bad_arguments)
