"""RMSNorm and LayerNorm. A new spelling of either is one more line in the tables below."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._ops.block.norm import MAX_WIDTH, Norm, has_rows
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..assumptions import Assumptions, Obstacle
from ..graph import Node, Value, fuse
from ..patterns import Found, assume, maker, match, number, without_list
from ..read.reader import Graph
from ..site import RESIDUAL, Launch, Site
from .dtypes import AUTOCAST, Sources, Typing, widest, without_cast, without_own_cast

# X is the input, E is epsilon, W the weight, B the bias, and S the shape. Casts are looked through.
_MEAN_SQUARES = [
    f"mean({square}, dim=-1, keepdim=True)"
    for square in ("pow({x}, 2)", "square({x})", "{x} * {x}")
]
_VARIANCES = [f"var(X, dim=-1, {x}, keepdim=True)" for x in ("unbiased=False", "correction=0")]
_DIVISIONS = [
    *("{x} * rsqrt({mean} + E)", "{x} * pow({mean} + E, -0.5)", "{x} * (1 / sqrt({mean} + E))"),
    *("{x} / sqrt({mean} + E)", "{x} / pow({mean} + E, 0.5)"),
]
# torch's own functions, each with its parameters in order.
_TORCH_NORMS = {
    "layer_norm": dict(input="X", normalized_shape="S", weight="W", bias="B", eps="E"),
    "rms_norm": dict(input="X", normalized_shape="S", weight="W", eps="E"),
}
# The shape, if it is taken from the input.
_LAST_SIZES = ["X.shape[-1:]", "size(X)[-1:]", "(X.shape[-1],)", "(size(X, dim=-1),)"]
_CENTRED = "(X - mean(X, dim=-1, keepdim=True))"
# The ways to apply the weight and the bias, each with what it adds to W.
_AFFINE = {"{} * W + B": 0.0, "{} * (1 + W)": 1.0, "{} * W": 0.0, "{}": 0.0}


def _forms() -> Iterator[tuple[str, bool, float]]:
    """Each pattern, whether it takes the mean away, and the offset of its weight."""
    for affine, offset in _AFFINE.items():
        for x, means in ((_CENTRED, _MEAN_SQUARES + _VARIANCES), ("X", _MEAN_SQUARES)):
            for division, mean in itertools.product(_DIVISIONS, means):
                normed = division.format(x=x, mean=mean.format(x=x))
                yield affine.format(f"({normed})"), x == _CENTRED, offset


_FORMS = list(_forms())
# torch's defaults.
_LAYER_EPSILON, _RMS_EPSILON = 1e-5, torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class NormFacts:
    # Code for the weight and the bias.
    arguments: list[str]
    width: int | None
    # The result's dtype, for each of the input's that the kernel may take.
    dtypes: dict[torch.dtype, torch.dtype]
    # The input's dtypes with which the model's own code would save the input too.
    saved_dtypes: tuple[torch.dtype, ...]
    # The device of the weight and the bias, if it has either.
    device: torch.device | None

    def takes(self, input: Tensor, most_width: int = MAX_WIDTH) -> bool:
        """`Norm.fits` with no residual, less what the plan has assumed of the weights."""
        is_beside = self.device is None or input.device == self.device
        return is_beside and has_rows(input, most_width) and self.has_width_of(input)

    def has_width_of(self, input: Tensor) -> bool:
        # The compiler would not find a number `in` a tuple that holds a symbolic size.
        return self.width is None or self.width == input.shape[-1]


@dataclass(frozen=True)
class NormForm:
    eps: float
    weight_offset: float
    centers: bool
    # Code for the tensors.
    weight: str | None
    bias: str | None
    # Whether it is torch's own function. That checks a width, unless it is given the input's.
    is_torch_op: bool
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
        # A module with no weights has kernels only for an input on a GPU.
        widens = site.autocast is not None and (site.device is None or site.device.type == "cuda")
        given = {"W": getattr(weight, "dtype", None), "B": getattr(bias, "dtype", None)}
        given[AUTOCAST] = torch.float32 if widens else None
        dtypes = {dtype: widest(self.sources, given | {"X": dtype}) for dtype in KERNEL_DTYPES}
        is_torch_op = self.is_torch_op and not self.has_casts
        if is_torch_op and not (widens and AUTOCAST in self.sources):
            # torch's function may refuse mixed dtypes.
            dtypes = {x: y for x, y in dtypes.items() if {given["W"], given["B"]} <= {x, None}}
        if is_torch_op and self.centers:
            saved = (torch.float32,) if widens else tuple(KERNEL_DTYPES)
        else:
            saved = () if self.centers else (torch.float32,)
        arguments = [str(code) for code in codes.values()]
        device = None if weight is None and bias is None else site.device
        return NormFacts(arguments, widths.pop() if widths else None, dtypes, saved, device)


@dataclass(frozen=True)
class Normalize:
    """Its inputs are the norm's input, and perhaps a residual that is added to the result."""

    form: NormForm
    has_residual: bool = False
    forks: bool = False
    copies_input: bool = False

    def __str__(self) -> str:
        return f"{self.form}{' + residual' * self.has_residual}"

    def resolve(self, site: Site) -> Launch:
        facts, settings, forks = self.form.facts(site), self.form.settings, self.forks
        site.require_kernels(site.autocast or site.usual_dtype)
        dtypes = facts.dtypes
        copied = set(dtypes).difference(facts.saved_dtypes) if self.copies_input else ()

        def run(input: Any, residual: Any, weight: Any, bias: Any) -> Any:
            if fallback_reason(input, residual) or (dtype := dtypes.get(input.dtype)) is None:
                return None
            if residual is not None:
                dtype = torch.promote_types(dtype, residual.dtype)
            norm = Norm(weight, bias, *settings, dtype)
            if not facts.takes(input) or (residual is not None and not norm.fits(input, residual)):
                return None
            if input.dtype in copied and torch.is_grad_enabled():
                input = input.clone()
            return norm.fork(input) if forks else (norm.run(input, residual),)

        return Launch(
            run, ["{0}", RESIDUAL if self.has_residual else "None", *facts.arguments], str(self)
        )


def _vector(value: Value | None, seen: Assumptions) -> str | None:
    """Code for a weight or a bias. It raises `Obstacle` if the value is neither that nor None."""
    known = value and value.known
    if value is None or (known and known.value is None and assume(known, seen) is None):
        return None
    if not (known and isinstance(known.value, Tensor) and seen.decide(f"{known.code}.ndim == 1")):
        raise Obstacle
    return known.code


def _width(found: Found, seen: Assumptions) -> int | None:
    """The width that torch's function is given, or None if the code takes it from the input."""
    if match(_LAST_SIZES, found["S"], seen, without_cast, X=without_cast(found["X"])):
        return None
    known = without_list(found["S"]).known
    shape = known and assume(known, seen)
    if not isinstance(shape, tuple) or len(shape) != 1 or type(shape[0]) is not int:
        raise Obstacle
    return shape[0]


def _epsilon(found: Found, centers: bool, seen: Assumptions) -> Any:
    if "E" not in found:
        return _LAYER_EPSILON if centers else _RMS_EPSILON
    known = found["E"].known
    if "S" in found and not centers and known and assume(known, seen) is None:
        return _RMS_EPSILON
    return number(found["E"], seen)


def _form(found: Found, result: Value, centers: bool, offset: float, seen: Assumptions) -> NormForm:
    eps, is_torch_op = _epsilon(found, centers, seen), "S" in found
    width = _width(found, seen) if is_torch_op else None
    weight, bias = (_vector(found.get(name), seen) for name in "WB")
    typing = Typing({name: found[name] for name in "XWB" if name in found}, seen)
    sources = typing.sources_of(result)
    if eps is None or not typing.is_understood:
        raise Obstacle
    has_casts = without_cast(result) is not result or "X" not in sources
    return NormForm(
        float(eps), offset, centers, weight, bias, is_torch_op, width, has_casts, sources
    )


def _matches(result: Value, seen: Assumptions) -> Iterator[tuple[Found, bool, float]]:
    """Each way to read the value as a norm: the match, whether it centres, and the offset."""
    skip = functools.partial(without_own_cast, result)
    if call := maker(skip(result), *_TORCH_NORMS):
        letters = _TORCH_NORMS[call.op]
        names = [name or place for name, place in zip(call.keywords, letters, strict=False)]
        is_whole = len(names) == len(call.inputs) and names[:1] == ["input"]
        if is_whole and {"normalized_shape"} <= {*names} <= {*letters}:
            found = {letters[name]: skip(x) for name, x in zip(names, call.inputs, strict=True)}
            yield found, "bias" in letters, 0.0
    elif maker(skip(result), "add", "mul", "div"):
        for pattern, centers, offset in _FORMS:
            if matched := match(pattern, result, seen, skip):
                yield matched, centers, offset


def _take(node: Node, seen: Assumptions) -> None:
    for found, centers, offset in _matches(node.output, seen):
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
