"""A transformer's MLP as one autograd node."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._runtime.flags import config_prefix
from .._runtime.internals import are_transforms_active
from .._runtime.native import operators
from .._runtime.routing import fallback_reason
from .activations import torch_activation
from .fp8.training import fp8_mlp, suits_fp8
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
    fp8: bool = False,
) -> Tensor:
    """`down(activation(up(input))) + residual`, where up and down are linear layers.

    Backward keeps one hidden tensor, or none with `recompute`, which runs `up` again. For
    `fp8`, see `linear`.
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
        fp8,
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
    fp8: bool = False,
) -> Tensor:
    """`down(activation(gate(input)) * up(input)) + residual`; SwiGLU by default.

    Backward keeps two hidden tensors, or none with `recompute`, which runs gate and up again.
    For `fp8`, see `linear`.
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
        fp8,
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
    fp8: bool,
) -> Tensor:
    torch_activation(activation)
    tensors = input, up, gate, down, up_bias, gate_bias, down_bias, residual
    has_kernels = not fallback_reason(*tensors)
    first, last = [gate, gate_bias] * (gate is not None) + [up, up_bias], [down, down_bias]
    is_fp8 = fp8 and has_kernels and suits_fp8(input, first, last)
    if has_kernels and not is_fp8:
        fused: Tensor = operators().mlp(*tensors, activation, recompute, config_prefix())
        return fused

    def layers() -> Any:
        if is_fp8:
            return fp8_mlp(input, first + last, activation, residual)[0]
        hidden = hidden_layer(input, (gate, gate_bias), (up, up_bias), activation)
        return linear(hidden, down, down_bias, residual=residual)

    # torch.func cannot checkpoint.
    if recompute and not are_transforms_active():
        recomputed: Tensor = torch.utils.checkpoint.checkpoint(layers, use_reentrant=False)
        return recomputed
    output: Tensor = layers()
    return output
