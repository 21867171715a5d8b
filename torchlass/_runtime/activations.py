"""The activations in torch's own ops, for calls that go to torch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def torch_activation(name: str) -> Callable[[Tensor], Tensor]:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(
            f"torchlass: unknown activation {name!r}; the known ones are {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[name]


def activated(name: str, pre: Sequence[Tensor]) -> Tensor:
    """An MLP's hidden layer, from its first layers' outputs: gate and up, or up alone."""
    first = torch_activation(name)(pre[0])
    return first * pre[1] if len(pre) > 1 else first
