"""Recognises RMSNorm and LayerNorm by their formulas, and runs them in one pass."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.block.nodes import autocast_dtype, is_recorded
from .._ops.block.norm import MAX_WIDTH, Norm
from .._runtime.ownership import private
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import is_plain
from .guards import Report, unhooked_fusion_of
from .purity import Unprovable
from .source.formula import Premises, formula_of, has_casts, without_casts
from .source.patterns import Found, match
from .source.reading import names_used_by
from .wrapping import in_place_of, moves

_CENTRED = "(x - x.mean(-1, keepdim=True))"
_AFFINE = ("{}", "{} * self.W", "{} * (1 + self.W)", "{} * self.W + self.B")
_TELLTALES = {"rsqrt", "_norm", "layer_norm", "rms_norm"}
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class NormFusion:
    centers: bool
    weight_offset: float
    # Attributes of the module. Only torch's own functions are given a shape.
    eps: str
    weight: str | None
    bias: str | None
    shape: str | None
    # Whether the result has the weight's dtype, if that is wider than the input's.
    promotes: bool
    premises: Premises

    def __str__(self) -> str:
        return "LayerNorm" if self.centers else "RMSNorm"

    def norm_of(self, module: Any, input: Any) -> Norm | None:
        """None if this call needs the module's own forward. The caller checks the premises."""
        if not is_plain(input):
            return None
        weight: Any = getattr(module, self.weight) if self.weight else None
        bias = getattr(module, self.bias) if self.bias else None
        eps, dtype = getattr(module, self.eps), input.dtype
        if self.shape is None:
            if self.weight and not isinstance(weight, Tensor):
                return None
            if self.promotes and weight.dtype is not dtype:
                dtype = torch.promote_types(dtype, weight.dtype)
        else:
            if input.is_nested or tuple(getattr(module, self.shape)) != input.shape[-1:]:
                return None
            if self.centers and input.is_cuda and autocast_dtype(input):
                dtype = torch.float32
            elif weight is not None and weight.dtype is not dtype:
                return None
            if not self.centers and dtype is not torch.float32 and autocast_dtype(input):
                return None  # Versions of torch differ in the result's dtype.
            eps = _FLOAT32_EPSILON if eps is None and not self.centers else eps
        if not isinstance(eps, (int, float)):
            return None
        return Norm(weight, bias, float(eps), self.weight_offset, self.centers, dtype)

    def input_to_save(self, norm: Norm, input: Tensor) -> Tensor:
        """The input, or a copy if stock's code would leave it free to be changed in place."""
        is_float = input.dtype is torch.float32
        if self.shape is not None and self.centers:
            is_saved = is_float or not (input.is_cuda and autocast_dtype(input))
            is_saved = is_saved and is_recorded((input, norm.weight, norm.bias))
        else:
            is_saved = is_float and not self.centers and input.requires_grad
        return input if is_saved else private(input)

    def report(self, module: Any) -> Report:
        weight = getattr(module, self.weight) if self.weight else None
        shape = getattr(module, self.shape) if self.shape else getattr(weight, "shape", (8,))
        if len(shape) != 1 or shape[0] % 8 or shape[0] > MAX_WIDTH:
            yield str(self), f"its width is not one multiple of 8, up to {MAX_WIDTH}"
        else:
            yield str(self), None if self.premises.hold(module) else "its code or settings changed"


def skippable_norm(module: Any, input: Any) -> Norm | None:
    """What a call of this child would do, if it need not be called. It may have no kernel."""
    fusion = unhooked_fusion_of(module)
    if not as_in_forward(module, isinstance(fusion, NormFusion) and fusion.premises.hold(module)):
        return None
    if "_hf_hook" in module.__dict__ and moves(module, input):
        return None
    norm: Norm | None = type(module)._fusion.norm_of(module, input)
    return norm


def input_to_save(module: Any, norm: Norm, input: Tensor) -> Tensor:
    """For a child that `skippable_norm` has passed."""
    saved: Tensor = type(module)._fusion.input_to_save(norm, input)
    return saved


def feeding_gemms(norm: Norm, input: Tensor) -> Norm | None:
    """The norm with a result that GEMMs read as it is, if it has a kernel."""
    if autocast := autocast_dtype(input):
        norm = norm._replace(dtype=autocast)
    return norm if norm.dtype is (autocast or input.dtype) and norm.has_kernel(input) else None


def may_be_a_norm(module: nn.Module) -> bool:
    return not module._modules and not _TELLTALES.isdisjoint(names_used_by(module))


def _find(bare: ast.expr) -> tuple[Found, bool, bool]:
    """The attributes, whether it centers, and whether one is added to the weight."""
    if found := match("layer_norm(x, self.S, self.W, self.B, self.E)", bare):
        return found, True, False
    if found := match("rms_norm(x, self.S, self.W, self.E)", bare):
        return found, False, False
    for x in ("x", _CENTRED):
        normal = f"({x} * rsqrt({x}.pow(2).mean(-1, keepdim=True) + self.E))"
        for affine in _AFFINE:
            if found := match(affine.format(normal), bare):
                return found, x == _CENTRED, "1 +" in affine
    raise Unprovable("its formula is no known norm")


def recognise_norm(module: nn.Module, forward: Any) -> NormFusion:
    formula, premises = formula_of(forward, ["self", "x"], module)
    found, centers, has_offset = _find(without_casts(formula, "x"))
    keeps_dtype = bool(match("cast(Y, x.dtype)", formula))
    is_weighted_last = match("self.W * cast(Y, x.dtype)", formula)
    if has_casts(formula) and ("S" in found or not (keeps_dtype or is_weighted_last)):
        raise Unprovable("the dtype of its result is not known")
    if "B" in found and "S" not in found and not keeps_dtype:
        raise Unprovable("the dtype of its result is not known")
    attributes = found["E"], found.get("W"), found.get("B"), found.get("S")
    return NormFusion(
        centers, float(has_offset), *attributes, "W" in found and not keeps_dtype, premises
    )


def norm_forward(stock: type[nn.Module], fusion: NormFusion) -> Callable[..., Any]:
    followed = stock.forward

    @in_place_of(followed)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        holds = stock.forward is followed and fusion.premises.hold(self)
        if len(args) == 1 and not kwargs and as_in_forward(self, holds):
            norm = fusion.norm_of(self, args[0])
            if norm is not None and norm.has_kernel(args[0]):
                saves = is_recorded((args[0], norm.weight, norm.bias))
                return norm.run(fusion.input_to_save(norm, args[0]) if saves else args[0])
        return stock.forward(self, *args, **kwargs)

    return forward
