"""The few rows of decoding: a norm, the layers after it, and RoPE or a gate, as one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._plan.planner import has_every_family
from ..._runtime import flags, record
from ..._runtime.native import operators
from ..._spec.config import Config
from .layers import Layer
from .nodes import autocast_dtype
from .norm import Norm, fits
from .rope import Rotation

MAX_ROWS = 8
_CONFIG = Config(kernel="normed", tile=(MAX_ROWS, 16, 64), schedule="direct", swap=True)


def is_decoding(input: Tensor) -> bool:
    """float16 is left out, since its rows could overflow before they are divided."""
    if (
        torch.is_grad_enabled()
        or input.dtype is not torch.bfloat16
        or input.is_nested
        or not input.dim()
    ):
        return False
    has_few_rows = input.numel() <= MAX_ROWS * input.size(-1)
    if torch.compiler.is_compiling():
        # A size that is symbolic has to stay so. The import is too slow to be made earlier.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        has_few_rows = statically_known_true(has_few_rows)
    return bool(has_few_rows) and not flags.current.batch_invariant and not autocast_dtype(input)


def can_fold(input: Tensor, norm: Norm, layers: Sequence[Layer]) -> bool:
    """For an input that `is_decoding`, and layers that have kernels."""
    dtype, width = input.dtype, input.size(-1)
    for weight, bias, down, *_ in layers:
        rows, cols = weight.shape
        if (
            rows == 0
            or rows % 2
            or cols != width
            or weight.dtype is not dtype
            or weight.stride(1) != 1
        ):
            return False
        if down is not None or (bias is not None and bias.dtype is not dtype):
            return False
    return (
        not norm.centers
        and norm.bias is None
        and norm.dtype is dtype
        and (norm.weight is None or norm.weight.dtype is dtype)
        and norm.has_kernel(input)
        and input.numel() > 0
        and has_every_family(input.get_device())
    )


def can_rotate(input: Tensor, rotation: Rotation, layers: Sequence[Layer], head_width: int) -> bool:
    shape, device = (*input.shape[:-1], head_width), input.get_device()
    return (
        head_width % 8 == 0
        and rotation.dtype is input.dtype
        and fits(rotation.cos, shape, device)
        and fits(rotation.sin, shape, device)
        and layers[0].weight.size(0) % head_width == layers[1].weight.size(0) % head_width == 0
    )


def normed_linears(
    input: Tensor,
    norm: Norm,
    layers: Sequence[Layer],
    activation: str = "",
    rotation: Rotation | None = None,
) -> list[Tensor]:
    """Each layer's output, of which a rotation turns the first two. An activation gates two."""
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    if not torch.compiler.is_compiling() and record.active and input.is_cuda:
        k, n = (
            input.size(-1),
            sum(weight.size(0) for weight in weights[: 1 if activation else None]),
        )
        record.note(
            record.Call(batch=1, m=input.numel() // k, n=n, k=k, dtype="bfloat16", config=_CONFIG)
        )
    angles = (rotation.cos, rotation.sin, rotation.interleaved) if rotation else (None, None, False)
    outputs: list[Tensor] = operators().normed_linears(
        input, norm.weight, norm.eps, norm.weight_offset, weights, biases, activation, *angles
    )
    return outputs
