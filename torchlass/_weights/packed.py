"""A packed weight, in the layout of the compressed-tensors library."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.routing import fallback_reason

GROUP_SIZES = (32, 64, 128)
HALVES = (torch.float16, torch.bfloat16)


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    """Each int32 word's unsigned values, along a new last dimension, from the lowest bits up."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return words.unsqueeze(-1) >> shifts & (1 << bits) - 1


def pack(fields: Tensor, bits: int) -> Tensor:
    """Packs unsigned values into int32 words, along the last dimension."""
    fields = torch.nn.functional.pad(fields.to(torch.uint8), (0, -fields.size(-1) % (32 // bits)))
    return (
        (fields[..., ::2] | fields[..., 1::2] << 4 if bits == 4 else fields)
        .contiguous()
        .view(torch.int32)
    )


class PackedWeight(NamedTuple):
    """`(values - zero_points) * scales`, as `[outputs, depth]` or a batch of those.

    Integers are unsigned, and fill int32 words along a row. Their zero points fill words along a
    column, and are the middle of the range if left out. Other values are float8_e4m3fn.
    """

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bits: int
    depth: int

    def size(self, dim: int) -> int:
        return self.depth if dim else self.values.size(-2)

    def _zero_fields(self) -> Tensor:
        words: Any = self.zero_points
        return _unpack_words(words.mT, self.bits).flatten(-2).mT[..., : self.size(0), :]

    def batch(self, start: int, end: int) -> "PackedWeight":
        """Some matrices of a batch."""
        zeros = None if self.zero_points is None else self.zero_points[start:end]
        return PackedWeight(self.values[start:end], self.scales[start:end], zeros, *self[3:])

    def signed(self) -> tuple[Tensor, Tensor | None]:
        """The integers and their zero points, each in an int8."""
        middle = 1 << self.bits - 1
        values = _unpack_words(self.values, self.bits).flatten(-2)[..., : self.depth] - middle
        zeros = None if self.zero_points is None else (self._zero_fields() - middle).char()
        return values.char(), zeros

    @staticmethod
    def from_signed(
        values: Tensor, scales: Tensor, zeros: Tensor | None, bits: int
    ) -> "PackedWeight":
        middle = 1 << bits - 1
        words = None if zeros is None else pack(zeros.mT.short() + middle, bits).mT.contiguous()
        return PackedWeight(
            pack(values.short() + middle, bits), scales, words, bits, values.size(-1)
        )

    def split(self, widths: Sequence[int]) -> list["PackedWeight"]:
        zeros: Any = [None] * len(widths)
        if self.zero_points is not None:
            counts = [-(-width * self.bits // 32) for width in widths]
            if any(width * self.bits % 32 for width in widths[:-1]):
                zeros = [pack(z.mT, self.bits).mT for z in self._zero_fields().split(widths, -2)]
            else:
                zeros = self.zero_points.split(counts, -2)
        parts = zip(
            self.values.split(widths, -2), self.scales.split(widths, -2), zeros, strict=True
        )
        return [PackedWeight(*part, self.bits, self.depth) for part in parts]

    def decoded(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.to(dtype)
        if dtype in HALVES and not fallback_reason(scales, self.values, self.zero_points):
            weight: Tensor = torch.ops.torchlass.unpack.default(self.values, scales, *self[2:])
            return weight
        is_float = self.values.is_floating_point()
        values = self.values if is_float else _unpack_words(self.values, self.bits).flatten(-2)
        groups = values[..., : self.depth].to(dtype).unflatten(-1, (scales.size(-1), -1))
        if self.zero_points is not None:
            groups = groups - self._zero_fields().to(dtype).unsqueeze(-1)
        elif not is_float:
            groups = groups - (1 << self.bits - 1)
        return torch.flatten(groups * scales.unsqueeze(-1), -2)
