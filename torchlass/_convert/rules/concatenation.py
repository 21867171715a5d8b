"""A layer on `cat((a, b), -1)`, without the `cat`: each part is a segment of the GEMM's K."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_compiling

from ..._ops.block.nodes import is_recorded
from ..._runtime.routing import fallback_reason
from ..._weights.products import sum_of_products
from ..assumptions import Obstacle
from ..graph import fuse
from ..patterns import match, number
from ..read.reader import Graph
from ..site import Launch, Site
from .layers import Layers
from .projection import is_bare

# With fewer, the copy is quick, and the layer's own GEMM has more tiles to choose from.
FEWEST_ROWS = 1024


@dataclass(frozen=True)
class ConcatenatedInput:
    layers: Layers
    dim: int
    is_shortcut = True

    def __str__(self) -> str:
        return f"{self.layers} of parts that are not joined, without gradients"

    def resolve(self, site: Site) -> Launch:
        (layer,), dim = self.layers.facts(site), self.dim
        dtype, device, depth = layer.dtype, site.device, layer.inputs
        if (
            not (layer.is_plain and dtype and dtype is not torch.float32)
            or site.autocast
            or site.config
        ):
            raise Obstacle("that needs a plain 16-bit layer")
        site.require_kernels(dtype)

        def run(first: Any, second: Any, weight: Any, bias: Any) -> Any:
            if is_compiling() or fallback_reason(first, second):
                return None
            if is_recorded((first, second, weight, bias)) or first.dim() < 2:
                return None
            rows, split = first.shape[:-1], first.shape[-1]
            if (
                dim not in (-1, len(rows))
                or rows.numel() < FEWEST_ROWS
                or second.shape != (*rows, depth - split)
                or not (0 < split < depth and split % 8 == depth % 8 == 0)
                or any((x.dtype, x.device) != (dtype, device) for x in (first, second))
            ):
                return None
            with torch.no_grad():
                operands = [first, weight[:, :split], weight[:, split:], second]
                return (sum_of_products(operands, bias, None, ""),)

        return Launch(run, ["{0}", "{1}", *layer.fields[:2]], str(self))


def skip_concatenations(graph: Graph) -> None:
    for node in filter(is_bare, graph.body.steps(Layers)):
        found = match("cat((A, B), dim=D)", node.inputs[0], graph.seen)
        if found and (dim := number(found["D"], graph.seen)) is not None:
            fuse(ConcatenatedInput(node.step, dim), [found["A"], found["B"]], node.outputs)
