"""`F.linear` of a module's own parameter, as in the router of a mixture of experts."""

from dataclasses import dataclass
from typing import Any

from ..._ops.linear import linear
from ..._runtime.routing import fallback_reason
from ..graph import wrap
from ..patterns import cast_of
from ..read.reader import Graph
from ..site import Launch, Site


def _run(input: Any, weight: Any, bias: Any = None) -> Any:
    return None if fallback_reason(input, weight, bias) else (linear(input, weight, bias),)


@dataclass(frozen=True)
class Scores:
    count: int

    def __str__(self) -> str:
        return "a router's GEMM"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        return Launch(_run, [f"{{{index}}}" for index in range(self.count)], str(self))


def find_scores(graph: Graph) -> None:
    """Takes `F.linear` for a router's if the same module also calls `topk`."""
    choosing = {node.place.path for node in graph.body.each("topk")}
    for node in graph.body.each("linear"):
        if node.place.path not in choosing or any(node.keywords):
            continue
        weight = node.inputs[1]
        while cast := cast_of(weight):
            weight = cast[0]
        if weight.known:
            wrap(node, Scores(len(node.inputs)), node.inputs)
