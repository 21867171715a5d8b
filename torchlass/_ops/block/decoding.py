"""The few rows of decoding: a norm, the layers after it, and RoPE or a gate, as one launch."""

from collections.abc import Sequence
from typing import Any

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
    return may_choose(input.numel() <= MAX_ROWS * input.size(-1)) and not autocast_dtype(input)


def may_choose(by_size: Any) -> bool:
    """Whether a condition on the rows holds, and may decide how their sums are rounded."""
    if torch.compiler.is_compiling():
        # A size that is symbolic has to stay so. The import is too slow to be made earlier.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        by_size = statically_known_true(by_size)
    return bool(by_size) and not flags.current.batch_invariant


def _are_paired(input: Tensor, layers: Sequence[Layer]) -> bool:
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
    return True


def can_fold(input: Tensor, norm: Norm, layers: Sequence[Layer]) -> bool:
    """For an input that `is_decoding`, and layers that have kernels and are all packed, or none."""
    first, dtype = layers[0].weight, input.dtype
    return (
        (_are_paired if isinstance(first, Tensor) else first.takes_few_rows)(input, layers)
        and not norm.centers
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
    angles = (rotation.cos, rotation.sin, rotation.interleaved) if rotation else (None, None, False)
    fields = norm.weight, norm.eps, norm.weight_offset
    if not isinstance(first := layers[0].weight, Tensor):
        return list(first.run_few_rows(input, layers, None, activation, (*fields, *angles)))
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    note_call(input, layers, activation)
    outputs: list[Tensor] = operators().normed_linears(
        input, *fields, weights, biases, activation, *angles
    )
    return outputs


def note_call(input: Tensor, layers: Sequence[Layer], activation: str) -> None:
    if not torch.compiler.is_compiling() and record.active and input.is_cuda:
        k, dtype = input.size(-1), str(input.dtype).removeprefix("torch.")
        n = sum(layer.weight.size(0) for layer in layers[: 1 if activation else None])
        record.note(
            record.Call(batch=1, m=input.numel() // k, n=n, k=k, dtype=dtype, config=_CONFIG)
        )
