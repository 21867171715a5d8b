"""A transformer's MLP as one autograd node."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._runtime.flags import config_prefix
from .._runtime.native import operators
from .._runtime.routing import fallback_reason
from .activations import torch_activation
from .linear import linear

# A weight and a bias. Both are None for a layer that is absent.
Weights = tuple[Any, Tensor | None]


def mlp(
    input: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "gelu",
    residual: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """`down(activation(up(input))) + residual`, where up and down are linear layers.

    Backward keeps one hidden tensor, or none with `recompute`, which runs `up` again.
    """
    return _run(
        input,
        up_weight,
        None,
        down_weight,
        up_bias,
        None,
        down_bias,
        residual,
        activation,
        recompute,
    )


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    residual: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """`down(activation(gate(input)) * up(input)) + residual`; SwiGLU by default.

    Backward keeps two hidden tensors, or none with `recompute`, which runs gate and up again.
    """
    return _run(
        input,
        up_weight,
        gate_weight,
        down_weight,
        up_bias,
        gate_bias,
        down_bias,
        residual,
        activation,
        recompute,
    )


def hidden_layer(input: Tensor, gate: Weights, up: Weights, activation: str) -> Tensor:
    """The input of the down projection, by separate calls of `linear`."""
    if gate[0] is None:
        return linear(input, *up, activation=activation)
    return linear(input, *gate, activation=activation) * linear(input, *up)


def _run(
    input: Tensor,
    up: Tensor,
    gate: Tensor | None,
    down: Tensor,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    recompute: bool,
) -> Tensor:
    torch_activation(activation)
    tensors = input, up, gate, down, up_bias, gate_bias, down_bias, residual
    if not fallback_reason(*tensors):
        fused: Tensor = operators().mlp(*tensors, activation, recompute, config_prefix())
        return fused

    def layers() -> Tensor:
        hidden = hidden_layer(input, (gate, gate_bias), (up, up_bias), activation)
        return linear(hidden, down, down_bias, residual=residual)

    # torch.func cannot checkpoint.
    if recompute and not torch._C._are_functorch_transforms_active():
        recomputed: Tensor = torch.utils.checkpoint.checkpoint(layers, use_reentrant=False)
        return recomputed
    return layers()
