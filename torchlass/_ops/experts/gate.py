"""The gate between an expert's two layers."""

import math
from typing import NamedTuple

from torch import Tensor

from ..._runtime.activations import torch_activation
from ..._runtime.native import binding


class Gate(NamedTuple):
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`."""

    activation: str
    limit: float | None = None
    offset: float = 0.0
    # Whether gate and up take turns along a row, or else have a half each.
    interleaved: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether a GEMM's epilogue can compute it."""
        return self.limit is None and not self.offset and not self.interleaved

    def in_torch(self, pre: Tensor) -> Tensor:
        gate, up = (pre[..., ::2], pre[..., 1::2]) if self.interleaved else pre.chunk(2, -1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return torch_activation(self.activation)(gate) * (up + self.offset if self.offset else up)

    def run(self, pre: Tensor, hidden: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        """Writes `hidden`. With each row's routing weight it is backward, as `Gating` describes."""
        limit = math.inf if self.limit is None else self.limit
        found: list[Tensor] = binding.gate_rows(
            pre, hidden, weights, self.activation, limit, self.offset, self.interleaved
        )
        return found
