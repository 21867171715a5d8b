"""For a few tokens, the rotation of queries and keys joins the launch of their norm and layers."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._runtime.routing import KERNEL_DTYPES, PLAIN_TYPES
from ..._weights.format import Rotating, as_layer
from ..assumptions import Obstacle
from ..graph import Value, fuse
from ..patterns import maker, match
from ..read.reader import Graph
from ..site import Launch, Site
from .heads import for_each_column
from .layers import Layers
from .pairs import Angles
from .projection import view_sizes
from .rope import Rotate


@dataclass(frozen=True)
class RotatedLayers:
    """Its inputs are the norm's input, the angles, and the sizes that view the outputs as heads."""

    layers: Layers
    rotate: Rotate
    # Code for the queries' and the keys' sizes.
    shapes: tuple[str, ...]
    # It takes only a few tokens, so the steps inside it still run for other calls.
    is_shortcut = True

    def __str__(self) -> str:
        return "RoPE inside that GEMM, for up to 8 tokens"

    def resolve(self, site: Site) -> Launch:
        step, form, dtype, device = self.layers, self.rotate.form, torch.bfloat16, site.device
        layers = step.facts(site)
        branch = step.branches(site, layers[0]).get(dtype)
        if branch is None or not branch.is_half or site.autocast or step.norm is None:
            raise Obstacle("it is for bfloat16")
        if site.config or any(layer.adapter is not None for layer in layers):
            raise Obstacle("it takes no adapter, and is not invariant to the batch")
        if not branch.format.has_few_rows:
            raise Obstacle("its weights' format has no such kernel")
        results = self.rotate.dtypes(site)
        angles = [each for each in KERNEL_DTYPES if results[dtype, each] is dtype]
        widths, depth = step.cut and step.cut.widths_of(layers[0]), layers[0].inputs
        outputs = widths or [layer.outputs for layer in layers]
        changes_angles = form.changes_angles
        columns_of_angle = 2 if form.angles is Angles.PAIRS else 1

        def run(input: Any, cos: Any, sin: Any, shapes: Any, weight: Any, *rows: Any) -> Any:
            if torch.is_grad_enabled():
                return None
            for tensor in (input, cos, sin):
                if (
                    type(tensor) not in PLAIN_TYPES
                    or tensor.is_nested
                    or tensor.dim() != 3
                    or tensor.device != device
                ):
                    return None
            (batch, positions, given), width = input.shape, cos.shape[2] * columns_of_angle
            if (
                given != depth
                or input.numel() == 0
                or cos.dtype not in angles
                or sin.dtype not in angles
            ):
                return None
            for shape, size in zip(shapes, outputs, strict=False):
                if (
                    len(shape) != 4
                    or (*shape[:2], shape[3]) != (batch, positions, width)
                    or width % 8
                    or size % width
                    or shape[2] not in (-1, size // width)
                ):
                    return None
            if (
                cos.shape != sin.shape
                or cos.shape[0] not in (1, batch)
                or cos.shape[1] != positions
            ):
                return None
            if changes_angles:
                cos, sin = for_each_column(form, cos, sin)
            if cos.shape[0] != batch:
                cos, sin = cos.expand(batch, -1, -1), sin.expand(batch, -1, -1)
            parts = [*map(as_layer, rows)]
            parts = parts[0].split(widths) if widths else parts
            found = branch.few_rows(
                input, weight, parts, Rotating(cos, sin, form.interleaved, width)
            )
            if found is None:
                return None
            query, key, value = found
            if positions == 1:
                query, key = query.view(batch, -1, 1, width), key.view(batch, -1, 1, width)
            else:
                query, key = (
                    query.view(shapes[0]).transpose(1, 2),
                    key.view(shapes[1]).transpose(1, 2),
                )
            return query, key, value, *[input] * step.forks

        arguments = ["{0}", "{1}", "{2}", f"({', '.join(self.shapes)})", str(step.norm.weight)]
        return Launch(run, [*arguments, *(layer.row for layer in layers)], str(self))


def join_rotations(graph: Graph) -> None:
    for node in graph.body.steps(Rotate):
        found = [match("transpose(X, 1, 2)", heads, graph.seen) for heads in node.inputs[:2]]
        views = [view for each in found if each and (view := maker(each["X"], "view", "reshape"))]
        has_strides = node.step.form.keeps_strides or not node.step.is_exposed
        is_bare = node.step.is_usual and has_strides and not node.step.norms
        source = views[0].inputs[0].node if len(views) == 2 and is_bare else None
        if source is None or not isinstance(step := source.step, Layers) or step.norm is None:
            continue
        is_three = len(source.outputs) - step.forks == 3 and not (
            step.cut and (step.cut.heads or step.cut.rank not in (None, 3))
        )
        if (
            step.norm.centers
            or step.norm.bias
            or not is_three
            or [v.inputs[0] for v in views] != source.outputs[:2]
        ):
            continue
        inputs: list[Value] = [source.inputs[0], *node.inputs[2:]]
        shapes = []
        for view in views:
            shapes.append(view_sizes(view, len(inputs)))
            inputs += view.inputs[1:]
        if all(shapes):
            fuse(
                RotatedLayers(step, node.step, tuple(shapes)),
                inputs,
                [*node.outputs, *source.outputs[2:]],
            )
