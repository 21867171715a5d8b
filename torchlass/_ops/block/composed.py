"""Layers as calls of the C++ `linear`, which runs on every GPU and can be differentiated again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.activations import torch_activation
from ..._runtime.flags import config_prefix
from ..._runtime.native import binding, operators
from ..._weights.format import Layer
from .nodes import applier, autocast_dtype


def plain_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """`linear` with no fallback to torch, so the kernels must take these tensors."""
    output: Tensor = operators().activated_linear(
        input, weight, bias, residual, None, config_prefix(), "", [], [], [], []
    )
    return output


class _Activation(torch.autograd.Function):
    """An activation with the kernels' derivative, since torch's overflows on large inputs."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(input)
        ctx.activation = name
        return torch_activation(name)(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return binding.activation_backward(ctx.activation, grad, *ctx.saved_tensors), None


_activate = applier(_Activation)


def composed_hidden(activation: str, pre: Sequence[Tensor]) -> Tensor:
    """An MLP's hidden layer, from its first layers' outputs: gate and up, or up alone."""
    first: Tensor = _activate(pre[0], activation)
    return first * pre[1] if len(pre) > 1 else first


def adapter_dtype(dtype: torch.dtype, down: Tensor) -> torch.dtype:
    """What an adapter multiplies in. Its small gradients would underflow in a model's float16."""
    return autocast_dtype(down) or (down.dtype if dtype is torch.float16 else dtype)


def with_adapter(input: Tensor, layer: Layer, residual: Tensor | None) -> Tensor | None:
    """The residual, plus the adapter's result if there is one."""
    if layer.down is None:
        return residual
    dtype = adapter_dtype(input.dtype, layer.down)
    own = (input if layer.dropped is None else layer.dropped).to(dtype)
    low = plain_linear(own, layer.down.to(dtype)) * layer.scale
    if dtype is (autocast_dtype(input) or input.dtype):
        return plain_linear(low, layer.up.to(dtype), None, residual)
    result = plain_linear(low, layer.up).to(input.dtype)
    return result if residual is None else result + residual


def composed_layer(input: Tensor, layer: Layer, residual: Tensor | None = None) -> Tensor:
    bias = layer.bias if layer.bias is None else layer.bias.to(layer.weight.dtype)
    return plain_linear(input, layer.weight, bias, with_adapter(input, layer, residual))
