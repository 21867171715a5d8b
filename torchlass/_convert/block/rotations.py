"""Recognises a function of `(q, k, cos, sin)` as a rotary embedding, by its formula."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._ops.block.nodes import autocast_dtype
from ..._ops.block.rope import Rotation
from ..._runtime.routing import is_plain
from ..purity import Unprovable
from ..source.formula import Premises, formula_of, has_casts, without_casts
from ..source.patterns import match
from .wrappers import is_kernelized, plain_function


@dataclass(frozen=True)
class RotaryFunction:
    function: Any
    interleaved: bool
    # Whether it may leave a head's last columns alone.
    is_partial: bool
    # Whether it takes the first half of the angles, and uses each twice in a row.
    repeats_angles: bool
    # Whether the results have the queries' dtype, even if the angles' is wider.
    keeps_dtype: bool
    premises: Premises

    def is_in_use(self, owner: Any, function: Any) -> bool:
        if function is not self.function or not self.premises.hold():
            return False
        return not isinstance(function, torch.nn.Module) or not is_kernelized(owner, function)

    def rotation_of(
        self, query: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype | None = None
    ) -> Rotation | None:
        """With no norms yet. `dtype` is that of the queries after theirs."""
        if not is_plain(query) or query.is_nested or query.dim() != 4:
            return None
        return self.rotation_for(query, query.size(3), cos, sin, dtype)

    def rotation_for(
        self, query: Tensor, width: int, cos: Tensor, sin: Tensor, dtype: torch.dtype | None = None
    ) -> Rotation | None:
        """For heads of this width, on the device and in the dtype of `query`."""
        if not (is_plain(cos) and is_plain(sin)) or cos.dim() != 3:
            return None
        if not self.is_partial and cos.size(-1) != width:
            return None
        dtype = dtype or query.dtype
        if self.repeats_angles:
            cos, sin = (a[..., : a.size(-1) // 2].repeat_interleave(2, -1) for a in (cos, sin))
        if not self.keeps_dtype and not (cos.dtype is sin.dtype is dtype):
            dtype = torch.promote_types(dtype, torch.promote_types(cos.dtype, sin.dtype))
        # Attention would cast them to this anyway.
        dtype = query.dtype if query.dtype is autocast_dtype(query) else dtype
        return Rotation(cos, sin, None, None, 0.0, 0.0, self.interleaved, dtype)


def _pattern(heads: str, interleaved: bool, is_partial: bool, repeats_angles: bool) -> str:
    cos, sin = "cos.unsqueeze(1)", "sin.unsqueeze(1)"
    if repeats_angles:
        cos, sin = (f"{a}[..., :{a}.shape[-1] // 2].repeat_interleave(2, -1)" for a in (cos, sin))
    x = f"{heads}[..., :{cos}.shape[-1]]" if is_partial else heads
    if interleaved:
        turned = f"stack((-{x}[..., 1::2], {x}[..., ::2]), -1).flatten(-2)"
    else:
        turned = f"cat((-{x}[..., {x}.shape[-1] // 2:], {x}[..., :{x}.shape[-1] // 2]), -1)"
    rotated = f"{x} * {cos} + {turned} * {sin}"
    return f"cat(({rotated}, {heads}[..., {cos}.shape[-1]:]), -1)" if is_partial else rotated


def recognise_rotation(function: Any) -> RotaryFunction:
    formula, premises = formula_of(plain_function(function), ["q", "k", "cos", "sin"])
    keeps_dtype = any(match(f"(cast(Q, q.dtype), cast(K, {x}.dtype))", formula) for x in "qk")
    if keeps_dtype or not has_casts(formula):
        bare = without_casts(formula, "q", "k")
        for form in itertools.product((False, True), repeat=3):
            if match(f"({_pattern('q', *form)}, {_pattern('k', *form)})", bare):
                return RotaryFunction(function, form[0], form[1], form[2], keeps_dtype, premises)
    raise Unprovable("its formula is no known rotation")
