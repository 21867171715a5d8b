"""An expert layer with any function between its two grouped GEMMs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .grouped import grouped_mm


class Experts(NamedTuple):
    """Each weight is `[experts, outputs, inputs]`, and each bias `[experts, outputs]`."""

    first_weight: Tensor
    last_weight: Tensor
    first_bias: Tensor | None
    last_bias: Tensor | None


def composed_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    between: Callable[[Tensor], Tensor],
) -> Tensor:
    """It runs anywhere, and can be differentiated any number of times."""
    (tokens, top_k), count = indices.shape, experts.first_weight.size(0)
    is_chosen = (indices >= 0) & (indices < count)
    keys, order = torch.where(is_chosen, indices, count).flatten().sort(stable=True)
    ends = torch.searchsorted(
        keys, torch.arange(count, device=keys.device, dtype=keys.dtype), right=True, out_int32=True
    )
    # Rows move only by permutations, so no gradient is a sum in an open order.
    rows = input.repeat_interleave(top_k, 0).index_select(0, order)
    pre = grouped_mm(rows, experts.first_weight.mT, offs=ends, bias=experts.first_bias)
    hidden = between(pre).to(pre.dtype)
    outputs = grouped_mm(hidden, experts.last_weight.mT, offs=ends, bias=experts.last_bias)
    outputs = (
        torch.empty_like(outputs).index_copy(0, order, outputs).view(tokens, top_k, outputs.size(1))
    )
    wide = torch.promote_types(outputs.dtype, torch.float32)
    return (
        (outputs * torch.where(is_chosen, weights, 0).to(wide).unsqueeze(2))
        .sum(1)
        .to(outputs.dtype)
    )
