"""A transformer's MLP as one autograd node."""

from typing import NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._runtime.activations import torch_activation
from .._runtime.internals import are_transforms_active
from .._runtime.routing import KERNEL_DTYPES, fallback_reason
from .._weights.blocks import has_fp8_kernels
from .._weights.dense import DENSE
from .._weights.format import Layer
from .._weights.fp8 import FP8
from .block.branch import branch_for
from .block.nodes import autocast_dtype
from .linear import linear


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
    first, last = [Layer(up_weight, up_bias)], Layer(down_weight, down_bias)
    return _run(input, first, last, residual, activation, recompute, fp8)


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
    first = [Layer(gate_weight, gate_bias), Layer(up_weight, up_bias)]
    return _run(input, first, Layer(down_weight, down_bias), residual, activation, recompute, fp8)


def _check(input: Tensor, first: list[Layer], last: Layer, residual: Tensor | None) -> None:
    """Before any launch, so that the first kernel does not run before the second refuses."""
    names = [*["gate", "up"][-len(first) :], "down"]
    is_cast, up = autocast_dtype(input) is not None, first[-1].weight
    for name, (weight, bias, *_) in zip(names, [*first, last], strict=True):
        if weight.dim() != 2:
            _refuse(f"{name}_weight must be a matrix, but has shape {list(weight.shape)}")
        if bias is not None and bias.shape != weight.shape[:1]:
            _refuse(f"{name}_bias must have shape [{len(weight)}], but has {list(bias.shape)}")
        for part, tensor in (("weight", weight), ("bias", bias)):
            if tensor is not None and tensor.device != input.device:
                _refuse(f"{name}_{part} is on {tensor.device}, but the input is on {input.device}")
            if tensor is not None and tensor.dtype not in (
                KERNEL_DTYPES if is_cast else [input.dtype]
            ):
                _refuse(f"{name}_{part} must have the dtype {input.dtype}, but has {tensor.dtype}")
    if input.dim() == 0 or input.size(-1) != up.size(1):
        shapes = f"{list(input.shape)} and {list(up.shape)}"
        _refuse(
            f"the inner dimensions must match, but the input and up_weight have shapes {shapes}"
        )
    if first[0].weight.shape != up.shape:
        shapes = f"{list(first[0].weight.shape)} and {list(up.shape)}"
        _refuse(f"gate_weight and up_weight must have one shape, but have {shapes}")
    if last.weight.size(1) != up.size(0):
        shapes = f"{list(last.weight.shape)} and {list(up.shape)}"
        rule = "down_weight must have as many columns as up_weight has rows"
        _refuse(f"{rule}, but they have shapes {shapes}")
    if residual is None:
        return
    sizes = [*input.shape[:-1], last.weight.size(0)]
    pairs = zip(reversed(residual.shape), reversed(sizes), strict=False)
    if residual.dim() > len(sizes) or any(own != 1 and own != size for own, size in pairs):
        _refuse(f"the residual of shape {list(residual.shape)} does not broadcast to {sizes}")
    if residual.device != input.device:
        _refuse(f"the residual is on {residual.device}, but the input is on {input.device}")


def _refuse(why: str) -> NoReturn:
    raise RuntimeError(f"torchlass: {why}")


def _run(
    input: Tensor,
    first: list[Layer],
    last: Layer,
    residual: Tensor | None,
    activation: str,
    recompute: bool,
    fp8: bool,
) -> Tensor:
    torch_activation(activation)
    tensors = [tensor for layer in (*first, last) for tensor in layer[:2]]
    if not fallback_reason(input, residual, *tensors):
        _check(input, first, last, residual)
        dtype = autocast_dtype(input) or input.dtype
        if residual is not None and residual.dtype not in (dtype, torch.float32):
            residual = residual.to(torch.promote_types(residual.dtype, dtype))
        # The launches that layers share take no empty operand.
        if input.numel() * last.weight.numel() > 0:
            format = FP8 if fp8 and has_fp8_kernels(input) else DENSE
            branch = branch_for(dtype, format, activation=activation, recomputes=recompute)
            return branch.run(input, residual, None, None, [*first, last])[0]

    def layers() -> Tensor:
        hidden = linear(input, *first[0][:2], activation=activation)
        if len(first) > 1:
            hidden = hidden * linear(input, *first[1][:2])
        return linear(hidden, *last[:2], residual=residual)

    # torch.func cannot checkpoint.
    if recompute and not are_transforms_active():
        recomputed: Tensor = torch.utils.checkpoint.checkpoint(layers, use_reentrant=False)
        return recomputed
    return layers()
