"""What `python -m torchlass bench` prints."""

import math

import torch
from torch import Tensor

from .._ops.linear import matmul
from .._plan.timing import ROTATION_BYTES, time_calls
from .._plan.to_torch import own_kernels
from .._runtime.flags import flags
from .._runtime.record import record
from .._spec.dtypes import element_bytes, torch_dtype_name, torch_precision

MAX_SETS = 512
COLUMNS = f"{'':16}{'torch us':>10}{'torchlass us':>14}{'speed-up':>9}  config"


def _row(label: str, sets: list[tuple[Tensor, Tensor]]) -> str:
    """It times the kernel, even where a call would go to torch."""
    with record() as calls:
        with own_kernels(), flags(strict=True):
            matmul(*sets[0])
        with flags(strict=False):
            matmul(*sets[0])
    with own_kernels():
        theirs, ours = time_calls(
            [lambda i: torch.matmul(*sets[i % len(sets)]), lambda i: matmul(*sets[i % len(sets)])],
            len(sets),
        )
    config = f"{calls[0].config}" + " (a call goes to torch)" * bool(calls[-1].fallback)
    return f"{label:16}{theirs:10.1f}{ours:14.1f}{theirs / ours:9.2f}  {config}"


def layer_rows(m: int, n: int, k: int, dtype: str) -> list[str]:
    """The three GEMMs of a linear layer's training step."""
    torch.set_float32_matmul_precision(torch_precision(dtype))

    def normal(rows: int, cols: int, scale: float = 1) -> Tensor:
        tensor = torch.empty(
            rows, cols, device="cuda", dtype=getattr(torch, torch_dtype_name(dtype))
        )
        return tensor.normal_(std=scale)

    gemms = {
        "forward": (m * k + n * k, lambda: (normal(m, k), normal(n, k, k**-0.5).T)),
        "input gradient": (m * n + n * k, lambda: (normal(m, n), normal(n, k, k**-0.5))),
        "weight gradient": (m * n + m * k, lambda: (normal(m, n).T, normal(m, k))),
    }
    rows = []
    for label, (elements, operands) in gemms.items():
        count = min(MAX_SETS, math.ceil(ROTATION_BYTES / (elements * element_bytes(dtype))))
        rows.append(_row(label, [operands() for _ in range(count)]))
    return rows


def benchmark_layer(m: int, n: int, k: int, dtype: str) -> str:
    title = f"{m} tokens, {n} outputs, {k} inputs, {dtype}, on {torch.cuda.get_device_name()}"
    return "\n".join([title, COLUMNS, *layer_rows(m, n, k, dtype)])
