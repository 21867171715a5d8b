"""The benchmark's rows, and the tensors and calls that each stands for."""

import csv
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchlass._contest import ROTATION_BYTES

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Workload:
    """`m` is tokens, `n` output features and `k` input features, whichever the op."""

    suite: str
    name: str
    op: str
    dtype: str
    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.empty(shape, device="cuda", dtype=DTYPES[self.dtype]).normal_(std=scale)

    def operand_sets(self, limit: int = 512) -> list[tuple[Tensor, Tensor]]:
        """Pairs whose matmul is this row's work, lying as they do in a linear layer."""
        m, n, k = self.m, self.n, self.k
        elements = {"linear": m * k + n * k, "dgrad": m * n + n * k, "wgrad": m * n + m * k}
        count = min(limit, -int(-ROTATION_BYTES // (2 * elements[self.op])))
        return [self._operands() for _ in range(count)]

    def _operands(self) -> tuple[Tensor, Tensor]:
        m, n, k = self.m, self.n, self.k
        if self.op == "wgrad":
            return self.normal(m, n).T, self.normal(m, k)
        weight = self.normal(n, k, scale=k**-0.5)
        return (self.normal(m, k), weight.T) if self.op == "linear" else (self.normal(m, n), weight)


def load_workloads() -> list[Workload]:
    with Path(__file__).with_name("workloads.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    return [Workload(*row[:4], *map(int, row[4:])) for row in rows]
