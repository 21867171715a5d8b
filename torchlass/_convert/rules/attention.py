"""torch's own attention modules, which multiply by their weights without calling their layers."""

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
    """Projects Q, K and V one by one. It takes three inputs, their weights, and their biases."""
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
    """A copy of `F.multi_head_attention_forward` that calls our projections."""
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
    """Turns off torch's fast path, which in evaluation runs the whole module as one op.

    An input that has no kernel may still take that path.
    """

    is_incidental = True

    def __str__(self) -> str:
        return "leaving torch's fast path"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        return Launch(lambda input: None if fallback_reason(input) else (False,), ["{0}"], None)


def find_multi_head_attention(graph: Graph) -> None:
    """Gives torch's attention our projections, in a module that has a converted layer.

    `nn.TransformerEncoder` has no layer of its own. So it keeps its fast path, which makes nested
    tensors of padded inputs and returns zeros at the padding.
    """
    if not any(map(is_converted_layer, graph.seen.modules["self"].children())):
        return
    input = list(graph.parameters.values())[1:2]
    for node in graph.body.each("call", "multi_head_attention_forward"):
        callee = node.inputs[0].known
        if node.op != "call" and not node.keywords[0]:
            wrap(node, Projections(call_arguments(node.keywords)), node.inputs)
        elif callee and callee.value is torch.backends.mha.get_fastpath_enabled and input:
            wrap(node, NoFastPath(), input)
