"""transformers' experts with packed weights."""

from typing import Any

import torch
from torch import nn

from ..._nn.packed_module import PackedStack, stack_class, stored, transform, upgraded
from ..._weights.packed import PackedWeight

# Older pickles have the stock class, and in this attribute the bits and each weight's inputs.
_OLD_FORMAT = "_packed_format"


def is_packed(module: nn.Module) -> bool:
    return isinstance(module, PackedStack) or _OLD_FORMAT in module.__dict__


def names_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def obstacle(module: Any) -> str | None:
    if module.is_transposed or module.has_bias or not module.is_concatenated:
        return "its experts are transposed, interleaved or biased"
    has_norm = getattr(module, "has_post_expert_norm", False)
    return "each expert's output has a norm" if has_norm else None


def shape_of(name: str, weight: PackedWeight) -> torch.Tensor:
    """The `_shape` parameter: for each expert, its matrices' shapes side by side."""
    parts = 2 if name == "gate_up_proj" else 1
    shape = torch.tensor([weight.size(0) // parts, weight.depth], device=weight.values.device)
    return shape.repeat(len(weight.values), parts)


def weights_of(module: Any) -> list[PackedWeight]:
    bits, depths = module.__dict__.get(_OLD_FORMAT) or (module.bits, module.packed_depths)
    return [
        stored(module._parameters, name, bits, depth)
        for name, depth in zip(names_of(module), depths, strict=True)
    ]


def upgrade(module: Any) -> None:
    """Gives packed experts from an older pickle their class."""
    if _OLD_FORMAT in vars(module):
        (bits, depths), names = vars(module)[_OLD_FORMAT], names_of(module)
        parameters, attributes = upgraded(module._parameters, names)
        attributes |= {_OLD_FORMAT: None, "bits": bits}
        attributes |= {"packed_names": names, "packed_depths": tuple(depths)}
        transform(module, stack_class(module.__class__), parameters, attributes)
