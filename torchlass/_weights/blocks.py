"""Matrices in FP8 with their scales, how they are made, and their products."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.device import has_fp8_gemms
from .._runtime.flags import config_prefix
from .._spec.float8_families import SCALE_BLOCK
from .packed import PackedWeight

# Values of `scale_rows`. A scale covers a strip of 1x128 values, or a square of 128x128. NO_COPY
# tells `to_fp8` to leave that copy out.
NO_COPY, STRIPS, SQUARES = 0, 1, SCALE_BLOCK
FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
_FAMILIES = {None: "fp8_rows", STRIPS: "fp8_strips", SQUARES: "fp8_squares"}


class Blocks(NamedTuple):
    """FP8 values of `[..., rows, k]`, and scales of at least `[rows / scale_rows, k / 128]`."""

    values: Tensor
    scales: Tensor
    scale_rows: int

    def rows(self, first: int, count: int) -> "Blocks":
        """A slice of its rows. `first` must be a multiple of `scale_rows`."""
        scales = self.scales[first // self.scale_rows :] if first else self.scales
        is_whole = first == 0 and count == self.values.size(0)
        values = self.values if is_whole else self.values[first : first + count]
        return Blocks(values, scales, self.scale_rows)

    def parts(self, counts: Sequence[int]) -> list["Blocks"]:
        """The matrices that were joined into it."""
        return [self.rows(*span) for span in zip(starts_of(counts), counts, strict=True)]

    def decoded(self, dtype: torch.dtype) -> Tensor:
        rows, cols = self.values.shape[-2:]
        scales = self.scales.repeat_interleave(self.scale_rows, -2)[..., :rows, :]
        # Every FP8 value fits the dtype, and a product with a float32 scale is rounded once.
        wide = self.values.to(dtype)
        if cols % SCALE_BLOCK:
            return wide.mul_(scales.repeat_interleave(SCALE_BLOCK, -1)[..., :cols])
        blocks = cols // SCALE_BLOCK
        wide.unflatten(-1, (blocks, SCALE_BLOCK)).mul_(scales[..., :blocks, None])
        return wide

    def can_pack(self, dtype: torch.dtype) -> bool:
        """Whether `packed` applies. float16 lacks the scales' range, and groups must be whole."""
        is_e4m3, cols = self.values.dtype is torch.float8_e4m3fn, self.values.size(-1)
        return dtype is torch.bfloat16 and is_e4m3 and cols > 0 and cols % SCALE_BLOCK == 0

    def packed(self) -> PackedWeight:
        """The same values, with a scale for each row's groups, which is rounded to bfloat16."""
        rows, cols = self.values.shape[-2:]
        scales = self.scales[..., : -(-rows // self.scale_rows), None, : blocks_in(cols)]
        spread = scales.expand(*scales.shape[:-2], self.scale_rows, -1)
        rounded = spread.to(torch.bfloat16, memory_format=torch.contiguous_format)
        return PackedWeight(self.values, rounded.flatten(-3, -2)[..., :rows, :], None, 8, cols)


def blocks_in(size: int) -> int:
    return (size + SCALE_BLOCK - 1) // SCALE_BLOCK


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Where each of some joined matrices starts. Each is padded to a multiple of 128."""
    return [SCALE_BLOCK * sum(blocks_in(size) for size in sizes[:i]) for i in range(len(sizes))]


class Copies(NamedTuple):
    plain: Blocks
    transposed: Blocks
    # Partial sums of the columns before rounding. `sums.sum(0)` gives a bias's gradient.
    sums: Tensor


def copies_of(results: Sequence[Tensor], plain: int, transposed: int) -> Copies:
    return Copies(
        Blocks(results[0], results[1], plain),
        Blocks(results[2], results[3], transposed),
        results[4],
    )


def to_fp8(
    matrices: Sequence[Tensor],
    plain: int,
    transposed: int = NO_COPY,
    *,
    stacks: bool = False,
    sums: bool = False,
) -> Copies:
    """Joins the matrices side by side, or above each other if `stacks`, and rounds them to FP8.

    One pass makes both copies. `plain` and `transposed` are each one's `scale_rows`.
    """
    results = torch.ops.torchlass.to_fp8.default(matrices, stacks, plain, transposed, sums)
    return copies_of(results, plain, transposed)


def hidden_to_fp8(
    pre: Sequence[Tensor], activation: str, keeps_pre: bool = False
) -> tuple[Blocks, list[Tensor]]:
    """An MLP's hidden layer in FP8, and if `keeps_pre` the pre-activations' values and scales."""
    values, scales, *kept = torch.ops.torchlass.hidden_to_fp8.default(pre, activation, keeps_pre)
    return Blocks(values, scales, STRIPS), kept


def family_of(scale_rows: int | None, dtype: torch.dtype) -> str:
    return _FAMILIES[scale_rows] + "_float" * (dtype is torch.float32)


def products(
    a: Blocks,
    bs: Sequence[Blocks],
    dtype: torch.dtype,
    biases: Sequence[Tensor | None] = (),
    addend: Tensor | None = None,
    config: str | None = None,
) -> list[Tensor]:
    """`a @ b.T + bias + addend` for each b, in one launch. `a` is in strips."""
    outputs: list[Tensor] = torch.ops.torchlass.scaled_gemm.default(
        family_of(bs[0].scale_rows, dtype),
        a.values,
        a.scales,
        [b.values for b in bs],
        [b.scales for b in bs],
        [bias if bias is None else bias.to(dtype) for bias in biases],
        addend if addend is None else addend.to(dtype),
        None,
        dtype,
        config_prefix() if config is None else config,
    )
    return outputs


def add_product(total: Tensor, a: Blocks, b: Blocks) -> None:
    """`total += a @ b.T`, for a contiguous total."""
    family = family_of(b.scale_rows, total.dtype)
    torch.ops.torchlass.add_scaled_gemm.default(total, family, *a[:2], *b[:2])


def sum_dtype(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    return torch.float32 if residual is not None and residual.dtype is torch.float32 else dtype


@functools.cache
def warn_of_no_fp8() -> None:
    warnings.warn(
        "torchlass has FP8 kernels only for compute capability 9.0, so this GPU multiplies in "
        "16 bits.",
        stacklevel=4,
    )


def has_fp8_kernels(input: Any) -> bool:
    """Whether its device, which has the 16-bit kernels, has FP8 ones too. Warns once if not."""
    has_them = has_fp8_gemms(input.get_device())
    if not has_them and not torch.compiler.is_compiling():
        warn_of_no_fp8()
    return has_them
