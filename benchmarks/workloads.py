"""The benchmark's rows, and the tensors and calls that each stands for."""

import csv
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchlass._plan.timing import ROTATION_BYTES

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
}

# Hidden sizes of real models, and how their layers widen or narrow them.
WIDTHS = [256, 384, 512, 640, 768, 896, 1024, 1152, 1280, 1536, 1600, 2048]
WIDTHS += [2304, 2560, 3072, 3584, 4096, 5120, 7168, 8192]
EXPANSIONS = [1 / 8, 1 / 4, 1, 1, 1.25, 1.5, 2, 8 / 3, 3, 3.5, 4, 5.4]
RANDOM_SUITES = ["train", "prefill", "decode", "ragged"]
MAX_FLOPS = {"bf16": 6e11, "fp16": 6e11, "tf32": 2e11, "fp32": 1e11}


@dataclass(frozen=True)
class Workload:
    """`m` is tokens, `n` output features and `k` input features, whichever a layer's op.

    `bmm_nt:B` is B products of `[m, k]` and `[k, n]`. A `t` says that an operand lies transposed.
    """

    suite: str
    name: str
    op: str
    dtype: str
    m: int
    n: int
    k: int

    @property
    def batch(self) -> int:
        return int(self.op.partition(":")[2]) if self.op.startswith("bmm") else 1

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def set_precision(self) -> None:
        torch.set_float32_matmul_precision("high" if self.dtype == "tf32" else "highest")

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.empty(shape, device="cuda", dtype=DTYPES[self.dtype]).normal_(std=scale)

    def operand_sets(self, limit: int = 512) -> list[tuple[Tensor, Tensor]]:
        """Pairs whose matmul is this row's work, lying as they do in a linear layer."""
        m, n, k = self.m, self.n, self.k
        elements = {"dgrad": m * n + n * k, "wgrad": m * n + m * k}.get(self.op, m * k + n * k)
        count = min(
            limit, math.ceil(ROTATION_BYTES / (DTYPES[self.dtype].itemsize * self.batch * elements))
        )
        return [self._operands() for _ in range(count)]

    def _operands(self) -> tuple[Tensor, Tensor]:
        m, n, k = self.m, self.n, self.k
        if self.op.startswith("bmm"):
            a, b = (
                self.normal(self.batch, cols, rows).mT
                if lie == "t"
                else self.normal(self.batch, rows, cols)
                for lie, (rows, cols) in zip(self.op[4:6], [(m, k), (k, n)], strict=True)
            )
            return a, b
        if self.op == "wgrad":
            return self.normal(m, n).T, self.normal(m, k)
        weight = self.normal(n, k, scale=k**-0.5)
        return (self.normal(m, k), weight.T) if self.op == "linear" else (self.normal(m, n), weight)


def load_workloads() -> list[Workload]:
    with Path(__file__).with_name("workloads.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    return [Workload(*row[:4], *map(int, row[4:])) for row in rows]


def random_workload(rng: random.Random, dtype: str) -> Workload:
    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    suite = rng.choices(RANDOM_SUITES, [8, 9, 4, 1])[0]
    width = rng.choice(WIDTHS)
    other = max(1, round(width * rng.choice(EXPANSIONS) / 128)) * 128
    if suite == "train" and rng.random() < 0.12:
        other = rng.choice([8, 16, 32, 64, 128])  # A LoRA adapter.
    if suite == "ragged":
        other += rng.randrange(1, 8)
    # float32 has kernels of its own for small problems.
    if DTYPES[dtype] == torch.float32 and rng.random() < 0.4:
        shrink = rng.choice([4, 8, 16])
        width, other = width // shrink, max(1, other // shrink)
    n, k = rng.sample([width, other], 2)
    m = {
        "decode": log_uniform(1, 64),
        "prefill": rng.choice([log_uniform(65, 2048), 32 * log_uniform(3, 64)]),
        "train": rng.choice([2 ** rng.randrange(11, 16), 64 * log_uniform(32, 512)]),
        "ragged": log_uniform(8, 8192),
    }[suite]
    op = (
        rng.choice(["linear", "dgrad", "wgrad"])
        if suite in ("train", "ragged") or rng.random() < 0.15
        else "linear"
    )
    return Workload(suite, "random", op, dtype, m, n, k)


def random_workloads(seed: int | str, dtype: str = "bf16") -> Iterator[Workload]:
    """Never a row of the benchmark, so that those stay a test of the model."""
    rng = random.Random(seed)
    seen = {(row.op, row.m, row.n, row.k) for row in load_workloads()}
    while True:
        row = random_workload(rng, dtype)
        if row.flops <= MAX_FLOPS[dtype] and (row.op, row.m, row.n, row.k) not in seen:
            seen.add((row.op, row.m, row.n, row.k))
            yield row
