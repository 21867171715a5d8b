"""Rotary embeddings of queries and keys, with their heads' RMSNorm, in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._runtime.native import binding
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from .nodes import define_operator, outside_transforms
from .norm import MAX_WIDTH, Norm

# With a norm, or in decoding's attention, a part of a warp holds a head.
MAX_HEAD_WIDTH = 256


def _shape_error(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if query.dim() != 4 or key.dim() != 4:
        return "query and key must be [batch, heads, positions, width]"
    batch, _, positions, width = query.shape
    if key.shape != (batch, key.size(1), positions, width):
        return "query and key may differ only in their number of heads"
    if cos.dim() != 3 or cos.size(1) != positions or (cos.size(0) != 1 and cos.size(0) != batch):
        return "cos must be [batch, positions, rotated], or have one batch for all"
    if sin.shape != cos.shape:
        return "sin must have the shape of cos"
    if cos.size(2) % 2 or cos.size(2) > width:
        return "the number of angles must be even, and at most a head's width"
    return None


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    query_weight: Tensor | None
    key_weight: Tensor | None
    eps: float
    weight_offset: float
    interleaved: bool
    dtype: torch.dtype

    def fits(self, query: Tensor, key: Tensor) -> bool:
        """Whether the kernel takes these tensors, if it takes the queries' device and dtype."""
        cos, sin, query_weight, key_weight, _, _, interleaved, _ = self
        if query.dim() != 4 or key.dim() != 4 or cos.dim() != 3 or key.dtype is not query.dtype:
            return False
        (batch, heads, positions, width), key_heads = query.shape, key.shape[1]
        device, (batches, _, rotated) = query.device, cos.shape
        angles = 1 if batches == 1 else batch, positions, rotated
        shapes = (batch, key_heads, positions, width), angles, angles, (width,), (width,)
        for tensor, shape in zip((key, cos, sin, query_weight, key_weight), shapes, strict=True):
            if tensor is not None and (
                tensor.shape != shape
                or tensor.dtype not in KERNEL_DTYPES
                or tensor.device != device
            ):
                return False
        most_width = MAX_WIDTH if query_weight is None and key_weight is None else MAX_HEAD_WIDTH
        return (
            0 < rotated <= width <= most_width
            and width % 8 == 0
            and rotated % (8 if interleaved else 16) == 0
            and heads * key_heads > 0
            and not ((cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled())
        )

    def in_torch(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(torch.promote_types(query.dtype, self.cos.dtype), torch.float32)
        own = self._replace(cos=self.cos.to(wide), sin=self.sin.to(wide))
        return own._rotated(query, self.query_weight), own._rotated(key, self.key_weight)

    def _rotated(self, heads: Tensor, weight: Tensor | None) -> Tensor:
        wide = self.cos.dtype
        if weight is not None:
            heads = Norm(weight, None, self.eps, self.weight_offset, False, wide).in_torch(heads)
        rotated = self.cos.size(-1)
        x, rest = heads.to(wide).split([rotated, heads.size(-1) - rotated], -1)
        if self.interleaved:
            turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        else:
            turned = torch.cat((-x[..., rotated // 2 :], x[..., : rotated // 2]), -1)
        x = x * self.cos.unsqueeze(1) + turned * self.sin.unsqueeze(1)
        return torch.cat((x, rest), -1).to(self.dtype)

    def run(self, query: Tensor, key: Tensor, in_operator: bool = False) -> tuple[Tensor, Tensor]:
        is_traced = is_dynamo_compiling() or (type(query) is not Tensor and is_compiling())
        if is_traced and not in_operator:
            query, key = _OPERATOR(query, key, *self)
        else:
            query, key = (_rotate if torch.is_grad_enabled() else binding.rope)(query, key, *self)
        return query, key


_rotate = outside_transforms(binding and binding.rope)
_OPERATOR = define_operator(
    "rope(Tensor query, Tensor key, Tensor cos, Tensor sin, Tensor? query_weight, "
    "Tensor? key_weight, float eps, float weight_offset, bool interleaved, ScalarType dtype) "
    "-> (Tensor, Tensor)",
    lambda query, key, *fields: Rotation(*fields).run(query, key, in_operator=True),
)


def rope(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin`, for both of `[batch, heads, positions, width]`.

    Args:
        cos, sin: `[batch, positions, rotated]`, with or without the batch. A head's columns past
            `rotated` stay as they are.
        query_weight, key_weight: Each head first goes through an RMSNorm with this weight, and with
            `eps` and `weight_offset` as in `norm`.
        interleaved: Pairs each even column with the next, and not each half with the other.
    """
    angles = [angle.unsqueeze(0) if angle.dim() == 2 else angle for angle in (cos, sin)]
    rule = _shape_error(query, key, *angles)
    for weight in (query_weight, key_weight):
        if weight is not None and weight.shape != query.shape[-1:]:
            rule = rule or f"a weight must be as long as a head, not {list(weight.shape)}"
    if rule:
        shapes = [list(tensor.shape) for tensor in (query, key, cos, sin)]
        raise RuntimeError(f"torchlass: {rule}; query, key, cos and sin have shapes {shapes}")
    if key.dtype != query.dtype or not query.is_floating_point():
        raise RuntimeError(
            "torchlass: query and key must have one floating dtype, "
            f"got {query.dtype} and {key.dtype}"
        )
    rotation = Rotation(
        angles[0], angles[1], query_weight, key_weight, eps, weight_offset, interleaved, query.dtype
    )
    has_kernel = not fallback_reason(query, key, *rotation[:4]) and rotation.fits(query, key)
    return (rotation.run if has_kernel else rotation.in_torch)(query, key)
