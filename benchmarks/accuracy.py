"""float32's error against float64, beside cuBLAS's: python -m benchmarks.accuracy"""

from collections.abc import Callable

import torch
from torch import Tensor

import torchlass

from .workloads import load_workloads

INPUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": torch.randn_like,
    "positive": torch.rand_like,
    "twenty orders": lambda x: torch.randn_like(x) * 10 ** (20 * torch.rand_like(x) - 10),
}


def error(actual: Tensor, exact: Tensor) -> float:
    return ((actual - exact).norm() / exact.norm()).item()


def main() -> None:
    torchlass.set_flags(strict=True)
    print(" " * 34 + "".join(f"{name + ': cuBLAS, ours':>30}" for name in INPUTS))
    for row in load_workloads():
        if row.dtype not in ("fp32", "tf32"):
            continue
        row.set_precision()
        line = f"{row.dtype} {row.op:8}{row.m:7}{row.n:7}{row.k:7}"
        for draw in INPUTS.values():
            a, b = map(draw, row.operand_sets(limit=1)[0])
            exact = a.double() @ b.double()
            theirs, ours = error(a @ b, exact), error(torchlass.matmul(a, b), exact)
            line += f"{theirs:21.1e}{ours:9.1e}"
        print(line)


if __name__ == "__main__":
    main()
