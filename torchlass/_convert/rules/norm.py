"""RMSNorm and LayerNorm. A new spelling of either is one more line in the tables below."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._ops.block.norm import MAX_WIDTH, Norm
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..assumptions import Assumptions, Obstacle
from ..graph import Node, Value, fuse
from ..patterns import Found, assume, match, number
from ..read.reader import Graph
from ..site import Launch, Site
from .dtypes import AUTOCAST, Sources, Typing, widest, without_cast

# X is the input, E is epsilon, W the weight, B the bias, and S the shape. Casts are looked through.
_MEAN_SQUARES = [
    f"mean({square}, dim=-1, keepdim=True)"
    for square in ("pow({x}, 2)", "square({x})", "{x} * {x}")
]
_DIVISIONS = ["{x} * rsqrt({mean} + E)", "{x} * pow({mean} + E, -0.5)", "{x} / sqrt({mean} + E)"]
_CENTRED = "(X - mean(X, dim=-1, keepdim=True))"
# Each with the offset of its weight.
_AFFINE = {"{} * W + B": 0.0, "{} * (1 + W)": 1.0, "{} * W": 0.0, "{}": 0.0}


def _forms() -> Iterator[tuple[str, bool, float]]:
    """Each pattern, whether it takes the mean away, and the offset of its weight."""
    yield "layer_norm(X, normalized_shape=S, weight=W, bias=B, eps=E)", True, 0.0
    yield "rms_norm(X, normalized_shape=S, weight=W, eps=E)", False, 0.0
    for affine, offset in _AFFINE.items():
        for x, division, mean in itertools.product((_CENTRED, "X"), _DIVISIONS, _MEAN_SQUARES):
            normed = division.format(x=x, mean=mean.format(x=x))
            yield affine.format(f"({normed})"), x == _CENTRED, offset


_FORMS = list(_forms())
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class NormFacts:
    # Code for the weight and the bias.
    arguments: list[str]
    width: int | None
    # The result's dtype, for each of the input's that the kernel may take.
    dtypes: dict[torch.dtype, torch.dtype]
    # The input's dtypes with which the model's own code would save the input too.
    saved_dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class NormForm:
    eps: float
    weight_offset: float
    centers: bool
    # Code for the tensors.
    weight: str | None
    bias: str | None
    # torch's own functions are given the width, and check it.
    width: int | None
    has_casts: bool
    sources: Sources

    def __str__(self) -> str:
        return "LayerNorm" if self.centers else "RMSNorm"

    @property
    def settings(self) -> tuple[float, float, bool]:
        return self.eps, self.weight_offset, self.centers

    def facts(self, site: Site) -> NormFacts:
        codes = {"weight": self.weight, "bias": self.bias}
        weight, bias = (
            code and site.tensor(code, f"the {name} of its norm") for name, code in codes.items()
        )
        widths = {len(vector) for vector in (weight, bias) if vector is not None}
        if self.width is not None:
            widths.add(self.width)
        if any(width % 8 or not 0 < width <= MAX_WIDTH for width in widths):
            raise Obstacle(f"its norm's width is not a multiple of 8, up to {MAX_WIDTH}")
        if len(widths) > 1:
            raise Obstacle("its norm's tensors differ in their widths")
        widens = (
            site.autocast is not None and site.device is not None and site.device.type == "cuda"
        )
        given = {"W": getattr(weight, "dtype", None), "B": getattr(bias, "dtype", None)}
        given[AUTOCAST] = torch.float32 if widens else None
        dtypes = {dtype: widest(self.sources, given | {"X": dtype}) for dtype in KERNEL_DTYPES}
        is_torchs = self.width is not None and not self.has_casts
        if is_torchs and not (self.centers and widens):
            # torch's function may refuse mixed dtypes, and its versions differ under autocast.
            allowed = [torch.float32] if site.autocast and not self.centers else KERNEL_DTYPES
            dtypes = {x: y for x, y in dtypes.items() if x in allowed and given["W"] in (x, None)}
        if is_torchs and self.centers:
            saved = (torch.float32,) if widens else tuple(KERNEL_DTYPES)
        else:
            saved = () if self.centers else (torch.float32,)
        arguments = [str(code) for code in codes.values()]
        return NormFacts(arguments, widths.pop() if widths else None, dtypes, saved)


@dataclass(frozen=True)
class Normalize:
    """Its inputs are the norm's, and perhaps a residual that is added to the result."""

    form: NormForm
    has_residual: bool = False
    forks: bool = False
    copies_input: bool = False

    def __str__(self) -> str:
        return f"{self.form}{' + residual' * self.has_residual}"

    def resolve(self, site: Site) -> Launch:
        facts, settings, forks = self.form.facts(site), self.form.settings, self.forks
        site.require_kernels(site.autocast or site.usual_dtype)
        dtypes, width = facts.dtypes, facts.width
        copied = set(dtypes).difference(facts.saved_dtypes) if self.copies_input else ()

        def run(input: Any, residual: Any, weight: Any, bias: Any) -> Any:
            if fallback_reason(input, residual) or (dtype := dtypes.get(input.dtype)) is None:
                return None
            if residual is not None:
                dtype = torch.promote_types(dtype, residual.dtype)
            norm = Norm(weight, bias, *settings, dtype)
            if not norm.fits(input, residual) or width not in (None, input.shape[-1]):
                return None
            if input.dtype in copied and torch.is_grad_enabled():
                input = input.clone()
            return norm.fork(input) if forks else (norm.run(input, residual),)

        return Launch(
            run, ["{0}", "{1}" if self.has_residual else "None", *facts.arguments], str(self)
        )


def _vector(value: Value | None, seen: Assumptions) -> str | None:
    """Code for a weight or a bias. It raises `Obstacle` if the value is neither that nor None."""
    known = value and value.known
    if value is None or (known and known.value is None and assume(known, seen) is None):
        return None
    if not (known and isinstance(known.value, Tensor) and seen.decide(f"{known.code}.ndim == 1")):
        raise Obstacle
    return known.code


def _form(found: Found, result: Value, centers: bool, offset: float, seen: Assumptions) -> NormForm:
    eps, width = number(found["E"], seen), None
    if "S" in found:
        shape = found["S"].known and assume(found["S"].known, seen)
        if not isinstance(shape, tuple) or len(shape) != 1:
            raise Obstacle
        width = shape[0]
        if not centers and found["E"].known and assume(found["E"].known, seen) is None:
            eps = _FLOAT32_EPSILON
    weight, bias = (_vector(found.get(name), seen) for name in "WB")
    typing = Typing({name: found[name] for name in "XWB" if name in found}, seen)
    sources = typing.sources_of(result)
    if eps is None or not typing.is_understood:
        raise Obstacle
    has_casts = without_cast(result) is not result or "X" not in sources
    return NormForm(float(eps), offset, centers, weight, bias, width, has_casts, sources)


def _take(node: Node, seen: Assumptions) -> None:
    for pattern, centers, offset in _FORMS:
        if not (found := match(pattern, node.output, seen, without_cast)):
            continue
        try:
            form = _form(found, node.output, centers, offset, seen)
        except Obstacle:
            continue
        if fuse(Normalize(form), [found["X"]], [node.output]):
            return


def find_norms(graph: Graph) -> None:
    # From the end, so that a norm takes in its weight and its last cast.
    for node in graph.body.formulas():
        _take(node, graph.seen)
