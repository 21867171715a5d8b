"""torch's own attention modules, whose projections go past their layers."""

import functools
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.block.linears import linears
from ..._ops.linear import linear
from ..._runtime.routing import fallback_reason
from ..classes import is_converted_layer
from ..graph import call_arguments, wrap
from ..read.reader import Graph
from ..site import Launch, Site

_ATTENTION = F.multi_head_attention_forward


def _separate(*tensors: Any) -> tuple[Tensor, ...]:
    """Three inputs, their weights, and their biases."""
    return tuple(linear(*tensors[i::3]) for i in range(3))


def _packed(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    weights, biases = weight.chunk(3), (None,) * 3 if bias is None else bias.chunk(3)
    if q is k and k is v:
        return linears(q, weights, biases)
    if k is v:
        return linear(q, weights[0], biases[0]), *linears(k, weights[1:], biases[1:])
    return _separate(q, k, v, *weights, *biases)


@functools.cache
def _with_our_projections() -> FunctionType:
    """torch's function, in which only these three names mean something else."""
    ours = {"linear": linear, "_in_projection": _separate, "_in_projection_packed": _packed}
    # Without a name, the compiler looks these up here, and not in torch's module.
    scope = {name: value for name, value in vars(F).items() if name != "__name__"} | ours
    code = _ATTENTION.__code__.replace(co_filename="<torchlass attention>")
    return FunctionType(code, scope, "attention", _ATTENTION.__defaults__)


@dataclass(frozen=True)
class Projections:
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return "its projections"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        attend = _with_our_projections()

        def run(query: Tensor, *args: Any, **kwargs: Any) -> Any:
            return None if fallback_reason(query) else (attend(query, *args, **kwargs),)

        return Launch(run, list(self.arguments), str(self))


@dataclass(frozen=True)
class NoFastPath:
    """In evaluation torch runs the whole module as one op. Inputs with no kernel still may."""

    is_incidental = True

    def __str__(self) -> str:
        return "leaving torch's fast path"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        return Launch(lambda input: None if fallback_reason(input) else (False,), ["{0}"], None)


def find_torchs(graph: Graph) -> None:
    """An encoder has no layer of its own, so it still nests padded inputs, and zeroes them."""
    if not any(map(is_converted_layer, graph.seen.modules["self"].children())):
        return
    input = list(graph.parameters.values())[1:2]
    for node in graph.body.each("call", "multi_head_attention_forward"):
        callee = node.inputs[0].known
        if node.op != "call" and not node.keywords[0]:
            wrap(node, Projections(call_arguments(node.keywords)), node.inputs)
        elif callee and callee.value is torch.backends.mha.get_fastpath_enabled and input:
            wrap(node, NoFastPath(), input)
