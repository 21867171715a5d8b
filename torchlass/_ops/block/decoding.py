"""The few rows of decoding: layers, with the norm, RoPE or gate around them, as one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
# The kernel keeps its input in shared memory, in whole steps.
_STEP, _MOST_INPUTS = 512, 64 * 1024
_CONFIG = Config(kernel="normed", tile=(MAX_ROWS, 16, 64), schedule="direct", swap=True)
# A norm's weight, epsilon and offset, as the operators take them.
NO_NORM = None, None, 0.0


class Ending(NamedTuple):
    """What becomes of the layers' outputs. csrc/torch/few_rows.h explains these arguments."""

    activation: str = ""
    residual: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    head_width: int = 0


def rotating(rotation: Rotation) -> Ending:
    """For a rotation of whole heads that has no norms."""
    return Ending("", None, rotation.cos, rotation.sin, rotation.interleaved, rotation.cos.size(-1))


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
    if width <= 0 or width % 8:
        return False
    most_rows = _MOST_INPUTS // (width + -width % _STEP)
    return most_rows >= MAX_ROWS or may_choose(input.numel() <= most_rows * width)


def _can_join(norm: Norm, input: Tensor) -> bool:
    """Whether the kernel can apply this norm to a tensor like `input`."""
    return (
        not norm.centers
        and norm.bias is None
        and norm.dtype is input.dtype
        and (norm.weight is None or norm.weight.dtype is input.dtype)
        and norm.has_kernel(input)
    )


def can_fold(input: Tensor, norm: Norm | None, layers: Sequence[Layer]) -> bool:
    """For an input that `is_decoding`, and layers that have kernels and are all packed, or none."""
    first = layers[0].weight
    return (
        input.numel() > 0
        and (_are_paired if isinstance(first, Tensor) else first.takes_few_rows)(input, layers)
        and (norm is None or _can_join(norm, input))
        and has_every_family(input.get_device())
    )


def can_rotate(input: Tensor, rotation: Rotation, layers: Sequence[Layer], head_width: int) -> bool:
    """For a rotation that has no norms."""
    device, shape = input.get_device(), (*input.shape[:-1], head_width)
    return (
        head_width % 8 == 0
        and rotation.dtype is input.dtype
        and fits(rotation.cos, shape, device)
        and fits(rotation.sin, shape, device)
        and layers[0].weight.size(0) % head_width == layers[1].weight.size(0) % head_width == 0
    )


def few_rows(
    input: Tensor, norm: Norm | None, layers: Sequence[Layer], ending: Ending
) -> list[Tensor]:
    """Each layer's output. An activation gates two."""
    fields = NO_NORM if norm is None else (norm.weight, norm.eps, norm.weight_offset)
    if not isinstance(first := layers[0].weight, Tensor):
        return list(first.run_few_rows(input, layers, ending, fields))
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    note_call(input, layers, ending.activation)
    outputs: list[Tensor] = operators().few_rows(input, weights, biases, *fields, *ending)
    return outputs


def note_call(input: Tensor, layers: Sequence[Layer], activation: str) -> None:
    if not torch.compiler.is_compiling() and record.active and input.is_cuda:
        k, dtype = input.size(-1), str(input.dtype).removeprefix("torch.")
        n = sum(layer.weight.size(0) for layer in layers[: 1 if activation else None])
        record.note(
            record.Call(batch=1, m=input.numel() // k, n=n, k=k, dtype=dtype, config=_CONFIG)
        )
