"""The passes around a layer's GEMMs, as operators. They record no gradient."""

import torch
from torch import Tensor

from ..._runtime.native import binding


@torch.library.custom_op("torchlass::rows_by_expert", mutates_args=())
def rows_by_expert(input: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The choices' tokens sorted by expert, where each expert's rows end, and each choice's row."""
    ends, slots, *_ = binding.sort_choices(indices, experts)
    return binding.spread_tokens(input, slots), ends, slots


@rows_by_expert.register_fake
def _(input: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ends, slots = (indices.new_empty(s, dtype=torch.int32) for s in (experts, indices.shape))
    return input.new_empty(indices.numel(), input.size(1)), ends, slots


@torch.library.custom_op("torchlass::combine_slots", mutates_args=())
def combine_slots(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    output: Tensor = binding.combine_slots(rows, slots, weights, [])
    return output


@combine_slots.register_fake
def _(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty(slots.size(0), rows.size(1))
