"""Rounds a weight to the nearest of few values."""

import torch
from torch import Tensor

from .packed import PackedWeight, pack

# The bits, and the size that a group's largest weight is scaled to. Integers reach one further
# below zero than above it, so theirs is half a step over the largest, as in compressed-tensors.
QUANTIZED_DTYPES = {"int4": (4, 7.5), "int8": (8, 127.5), "fp8": (8, 448.0)}
# A weight is rounded in parts of at most 2**24 values and a 16th of its rows, so that the float32
# copies take less room than the weight.
_LARGEST_PART, _PARTS = 2**24, 16


def _round_rows(rows: Tensor, dtype: str, group_size: int) -> tuple[Tensor, Tensor]:
    bits, largest = QUANTIZED_DTYPES[dtype]
    groups = rows.unflatten(-1, (-1, group_size))
    scales = (groups.abs().amax(-1, keepdim=True).float() / largest).to(rows.dtype)
    scales = scales.clamp_(min=2**-24 if rows.dtype is torch.float16 else 2**-100)
    scaled = (groups / scales.float()).flatten(-2)
    if dtype == "fp8":
        return scaled.clamp_(-largest, largest).to(torch.float8_e4m3fn), scales.squeeze(-1)
    fields = scaled.round_().add_(2 ** (bits - 1)).clamp_(0, 2**bits - 1)
    return pack(fields, bits), scales.squeeze(-1)


@torch.no_grad()
def round_to_nearest(weight: Tensor, dtype: str, group_size: int | None) -> PackedWeight:
    """Symmetrically, with a scale in the weight's dtype for each group, or else for each row."""
    depth = weight.size(-1)
    rows = weight.detach().reshape(-1, depth)
    count = max(min(_LARGEST_PART // depth, len(rows) // _PARTS), 1)
    wholes: list[Tensor] = []
    for start in range(0, len(rows), count):
        parts = _round_rows(rows[start : start + count], dtype, group_size or depth)
        wholes = wholes or [part.new_empty(len(rows), part.size(1)) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + count] = part
    values, scales = (whole.unflatten(0, weight.shape[:-1]) for whole in wholes)
    return PackedWeight(values, scales, None, QUANTIZED_DTYPES[dtype][0], depth)
