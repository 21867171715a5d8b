"""An expert layer with any function between its two grouped GEMMs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .grouped import grouped_mm


class Experts(NamedTuple):
    """Each weight is `[experts, outputs, inputs]`, and each bias `[experts, outputs]`."""

    first_weight: Tensor
    last_weight: Tensor
    first_bias: Tensor | None
    last_bias: Tensor | None

    def transposed(self) -> "Experts":
        return Experts(self.first_weight.mT, self.last_weight.mT, self.first_bias, self.last_bias)


class LowRank(NamedTuple):
    """Adds `up @ down` to a weight, as `[experts, outputs, rank]` and `[experts, rank, inputs]`."""

    up: Tensor
    down: Tensor

    def outputs(self, rows: Tensor, ends: Tensor) -> Tensor:
        """What the adapter adds to the layer's outputs, in the adapter's dtype."""
        low = grouped_mm(rows.to(self.down.dtype), self.down.mT, offs=ends)
        return grouped_mm(low, self.up.mT, offs=ends)


class Adapters(NamedTuple):
    first: LowRank | None = None
    last: LowRank | None = None

    @staticmethod
    def of(first_up: Any, first_down: Any, last_up: Any, last_down: Any) -> "Adapters":
        """The inverse of `factors`."""
        first = None if first_up is None else LowRank(first_up, first_down)
        return Adapters(first, None if last_up is None else LowRank(last_up, last_down))

    def factors(self) -> tuple[Tensor | None, ...]:
        return *(self.first or (None, None)), *(self.last or (None, None))

    def ranks(self) -> list[int]:
        return [0 if adapter is None else adapter.down.size(1) for adapter in self]

    def tensors(self) -> list[Tensor]:
        return [tensor for adapter in self if adapter is not None for tensor in adapter]


NO_ADAPTERS = Adapters()


def with_adapter(outputs: Tensor, adapter: LowRank | None, rows: Tensor, ends: Tensor) -> Tensor:
    """Adds the adapter's result for `rows` to the layer's `outputs`, if there is an adapter."""
    return outputs if adapter is None else (outputs + adapter.outputs(rows, ends)).to(outputs.dtype)


def sorted_rows(input: Tensor, order: Tensor, top_k: int) -> Tensor:
    """Each choice's token, by expert. Backward is deterministic, as no index is picked twice."""
    return input.repeat_interleave(top_k, 0).index_select(0, order)


def rows_by_token(rows: Tensor, order: Tensor, tokens: int, top_k: int) -> Tensor:
    return torch.empty_like(rows).index_copy(0, order, rows).view(tokens, top_k, rows.size(1))


def composed_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    between: Callable[[Tensor], Tensor],
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    """It runs anywhere, and can be differentiated any number of times."""
    (tokens, top_k), count = indices.shape, experts.first_weight.size(0)
    is_chosen = (indices >= 0) & (indices < count)
    keys, order = torch.where(is_chosen, indices, count).flatten().sort(stable=True)
    ends = torch.searchsorted(
        keys, torch.arange(count, device=keys.device, dtype=keys.dtype), right=True, out_int32=True
    )
    rows = sorted_rows(input, order, top_k)
    pre = grouped_mm(rows, experts.first_weight.mT, offs=ends, bias=experts.first_bias)
    hidden = between(with_adapter(pre, adapters.first, rows, ends)).to(pre.dtype)
    outputs = grouped_mm(hidden, experts.last_weight.mT, offs=ends, bias=experts.last_bias)
    outputs = with_adapter(outputs, adapters.last, hidden, ends)
    outputs = rows_by_token(outputs, order, tokens, top_k)
    wide = torch.promote_types(outputs.dtype, torch.float32)
    return (
        (outputs * torch.where(is_chosen, weights, 0).to(wide).unsqueeze(2))
        .sum(1)
        .to(outputs.dtype)
    )
