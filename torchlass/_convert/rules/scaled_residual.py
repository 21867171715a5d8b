"""A branch that is dropped out or scaled on its way into the stream, and the norm of that sum."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._ops.block.nodes import is_recorded
from ..._ops.block.norm import MAX_FUSED_WIDTH, as_vector_for, has_rows
from ..._runtime.native import operators
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..graph import Node, Value, fuse
from ..patterns import maker, match
from ..read.reader import Graph
from ..site import Launch, Site
from .dtypes import Sources, Typing, widest, without_own_cast
from .norm import Normalize, NormForm

# X is the branch, and P the probability.
_DROPOUTS = [
    f"dropout(X, p=P{flags})"
    for flags in ("", ", training=True", ", training=True, inplace=False", ", train=True")
]


def _can_add(branch: Any, stream: Any) -> bool:
    """Whether the kernel takes both terms. They must be contiguous, or it would need copies."""
    return (
        has_rows(branch)
        and (stream.shape, stream.device) == (branch.shape, branch.device)
        and branch.is_contiguous()
        and stream.is_contiguous()
    )


@dataclass(frozen=True)
class _Sum:
    """Its inputs are the branch, what that is dropped out or scaled by, and the stream."""

    sources: Sources
    # So padding/tokenwise.py checks the nodes inside it, which show that it keeps tokens apart.
    is_shortcut = True

    def dtypes(self, names: str) -> dict[tuple[torch.dtype, ...], torch.dtype]:
        """The sum's dtype, for each combination of the named tensors' dtypes."""
        choices = itertools.product(KERNEL_DTYPES, repeat=len(names))
        return {x: widest(self.sources, dict(zip(names, x, strict=True))) for x in choices}


@dataclass(frozen=True)
class _ByNumber(_Sum):
    """`stream + branch * number`. The number is not assumed, since a schedule may change it."""

    @staticmethod
    def numbers(amount: Any) -> tuple[float, float] | None:
        """Dropout's probability and the factor, if the kernels take this one."""
        return (0.0, amount) if type(amount) in (int, float) else None

    def __str__(self) -> str:
        return "scale + residual"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        dtypes, numbers_of = self.dtypes("XR"), self.numbers

        def run(branch: Any, amount: Any, stream: Any) -> Any:
            if fallback_reason(branch, stream) or not _can_add(branch, stream):
                return None
            dtype, numbers = dtypes.get((branch.dtype, stream.dtype)), numbers_of(amount)
            return (
                dtype and numbers and (operators().residual(branch, stream, None, *numbers, dtype),)
            )

        return Launch(run, ["{0}", "{1}", "{2}"], str(self))


class _AfterDropout(_ByNumber):
    @staticmethod
    def numbers(amount: Any) -> tuple[float, float] | None:
        return (amount, 1.0) if type(amount) is float and 0 < amount < 1 else None

    def __str__(self) -> str:
        return "dropout + residual"


@dataclass(frozen=True)
class _ByVector(_Sum):
    """`stream + branch * scale`, where the scale is one row, or has one for each sample.

    Only the shapes at a call show which of the two factors is the scale.
    """

    # Whether the model's own product would save casts of its factors.
    has_casts: bool
    copies_input: bool = False
    saved_inputs = 2

    def __str__(self) -> str:
        return "scale + residual"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        dtypes, may_change, has_casts = self.dtypes("XAR"), self.copies_input, self.has_casts

        def run(branch: Any, scale: Any, stream: Any) -> Any:
            if fallback_reason(branch, scale, stream):
                return None
            dtype = dtypes.get((branch.dtype, scale.dtype, stream.dtype))
            if branch.shape != stream.shape:
                branch, scale = scale, branch
            if dtype is None or not _can_add(branch, stream):
                return None
            if (scale := as_vector_for(branch, scale)) is None:
                return None
            if may_change and is_recorded((branch, scale, stream)):
                # torch saves a factor only for the other's gradient. The node always saves a scale.
                scale = scale.clone() if has_casts or not branch.requires_grad else scale
                branch = branch.clone() if has_casts and scale.requires_grad else branch
            return (operators().residual(branch, stream, scale, 0.0, 1.0, dtype),)

        return Launch(run, ["{0}", "{1}", "{2}"], str(self))


@dataclass(frozen=True)
class _NormedSum:
    sum: _ByNumber
    form: NormForm
    is_shortcut = True

    def __str__(self) -> str:
        return f"that sum inside the {self.form} after it"

    def resolve(self, site: Site) -> Launch:
        facts, settings, numbers_of = self.form.facts(site), self.form.settings, self.sum.numbers
        site.require_kernels(site.autocast or site.usual_dtype)
        sums = self.sum.dtypes("XR")
        dtypes = {x: (sum, facts.dtypes[sum]) for x, sum in sums.items() if sum in facts.dtypes}

        def run(branch: Any, amount: Any, stream: Any, weight: Any, bias: Any) -> Any:
            if fallback_reason(branch, stream) or not _can_add(branch, stream):
                return None
            found, numbers = dtypes.get((branch.dtype, stream.dtype)), numbers_of(amount)
            if not (found and numbers and facts.takes(stream, MAX_FUSED_WIDTH)):
                return None
            norm = weight, bias, *settings, found[1]
            return (operators().normed_residual(branch, stream, *numbers, found[0], *norm),)

        return Launch(run, ["{0}", "{1}", "{2}", *facts.arguments], str(self))


def _is_stream(value: Value) -> bool:
    """Whether a term looks like the residual stream, and not a part of a formula such as RoPE."""
    is_passed_on = value.node is None or value.node.op in ("step", "call") or len(value.users) > 1
    return is_passed_on and not value.known


def _is_branch(term: Value, stream: Value) -> bool:
    """Whether it comes by way of a layer, a norm or a call, unlike the cube in a tanh GELU."""
    seen, pending = {stream}, [term]
    while pending:
        if (value := pending.pop()) not in seen and value.node:
            if value.node.effect or value.node.blocks:
                return True
            seen.add(value)
            pending += value.node.inputs
    return False


def _matches(
    term: Value, stream: Value, result: Value, graph: Graph
) -> Iterator[tuple[_Sum, Value, Value]]:
    """Each way to read the term: its step, the branch, and the probability or the scale."""

    def sources(**tensors: Value) -> Sources | None:
        typing = Typing({**tensors, "R": stream}, graph.seen)
        found = typing.sources_of(result)
        return found if typing.is_understood else None

    if (found := match(_DROPOUTS, term, graph.seen)) and (types := sources(X=term)):
        yield _AfterDropout(types), found["X"], found["P"]
    if (product := maker(term, "mul")) and len(product.inputs) == 2:
        factors = [without_own_cast(result, value) for value in product.inputs]
        branch, scale = sorted(factors, key=lambda value: value.known is not None)
        if branch.known or stream in factors or not _is_branch(term, stream):
            return
        if scale.known and not isinstance(scale.known.value, Tensor):
            if type(scale.known.value) in (int, float) and (types := sources(X=branch)):
                yield _ByNumber(types), branch, scale
        elif types := sources(X=branch, A=scale):
            yield _ByVector(types, factors != product.inputs), branch, scale


def _take(node: Node, graph: Graph) -> None:
    result = node.output
    total = maker(without_own_cast(result, result), "add")
    if total is None or len(total.inputs) != 2:
        return
    for term, stream in itertools.permutations(without_own_cast(result, x) for x in total.inputs):
        for step, *inputs in _matches(term, stream, result, graph) if _is_stream(stream) else ():
            if fuse(step, [*inputs, stream], [result]):
                return


def find_sums(graph: Graph) -> None:
    # From the end, so that a sum takes in its last cast.
    for node in graph.body.formulas():
        _take(node, graph)


def join_norms(graph: Graph) -> None:
    for node in graph.body.steps(_ByNumber):
        norm = node.output.only_user
        if (
            norm
            and isinstance(step := norm.step, Normalize)
            and not (step.has_residual or step.forks)
        ):
            fuse(_NormedSum(node.step, step.form), node.inputs, norm.outputs)
