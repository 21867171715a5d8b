"""transformers' experts with packed weights."""

from typing import Any

import torch
from torch import nn

from .._nn.quantized import store, stored, unpack
from .._ops.packed.rounding import round_to_nearest
from .._ops.packed.weight import PackedWeight

# The bits, and each weight's inputs.
_FORMAT = "_packed_format"


def is_packed(module: nn.Module) -> bool:
    return _FORMAT in module.__dict__


def names_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def obstacle(module: Any) -> str | None:
    if module.is_transposed or module.has_bias or not module.is_concatenated:
        return "its experts are transposed, interleaved or biased"
    has_norm = getattr(module, "has_post_expert_norm", False)
    return "each expert's output has a norm" if has_norm else None


def quantize(module: Any, dtype: str, group_size: int | None) -> None:
    names = names_of(module)
    weights = [round_to_nearest(getattr(module, name), dtype, group_size) for name in names]
    for name, weight in zip(names, weights, strict=True):
        parts, experts = 2 if name == "gate_up_proj" else 1, len(weight.values)
        shape = torch.tensor([weight.size(0) // parts, weight.depth], device=weight.values.device)
        store(module, name, weight, shape.repeat(experts, parts))
    vars(module)[_FORMAT] = weights[0].bits, [weight.depth for weight in weights]


def weights_of(module: Any) -> list[PackedWeight]:
    bits, depths = module.__dict__[_FORMAT]
    return [
        stored(module, name, bits, depth)
        for name, depth in zip(names_of(module), depths, strict=True)
    ]


def restore(module: nn.Module) -> bool:
    if not is_packed(module):
        return False
    for name, weight in reversed([*zip(names_of(module), weights_of(module), strict=True)]):
        unpack(module, name, weight)
    del vars(module)[_FORMAT]
    return True
