"""The few tokens of decoding, whose choices seldom share an expert and so need no sort."""

from typing import Any

from torch import Tensor

from ..._runtime import record
from ..._runtime.native import binding
from ..._spec.config import Config

_CONFIG = Config(kernel="experts", tile=(1, 8, 8), schedule="direct")


def suits_unsorted(indices: Tensor, first_weight: Tensor, last_weight: Tensor) -> bool:
    """Whether to skip the sort. Each choice then reads its expert's weights, row by row."""
    (tokens, top_k), (experts, _, width) = indices.shape, last_weight.shape
    return (
        4 * (tokens - 1) * top_k <= experts
        and width % 8 == 0
        and first_weight.stride(2) == last_weight.stride(2) == 1
    )


def run_unsorted(input: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
    if record.active and input.is_cuda:
        dtype = str(input.dtype).removeprefix("torch.")
        for _, n, k in (weight.shape for weight in arguments[:2]):
            record.note(
                record.Call(batch=weights.numel(), m=1, n=n, k=k, dtype=dtype, config=_CONFIG)
            )
    output: Tensor = binding.chosen_experts(input, weights, *arguments)
    return output
