"""Layers that share an input, a packed layer whose output is cut up, and the norm before either."""

from dataclasses import replace

from ..._weights.format import MAX_LAYERS
from ..graph import Node, Value, fuse, wrap
from ..patterns import assume, maker, match, number
from ..read.operations import SIZE_QUERIES
from ..read.reader import Graph
from .launches import Cut
from .layers import Layers
from .norm import Normalize


def take_layers(graph: Graph) -> None:
    """Each becomes a step by itself, which the other rules join to more."""
    for node in graph.body.each("layer"):
        module, input = node.inputs
        path = graph.seen.scope.path_of(str(module.code))
        name = ".".join(path[-2:] if path[-1].isdigit() or path[-1] == "dense" else path[-1:])
        wrap(node, Layers((str(module.code),), (name,)), [input])


def is_bare(node: Node | None) -> bool:
    """Whether it is one layer and nothing else."""
    return node is not None and isinstance(node.step, Layers) and node.step.is_incidental


def share_inputs(graph: Graph) -> None:
    for node in graph.body.steps(Layers):
        (input,) = node.inputs
        others = [user for user in input.users if is_bare(user) and user.block is node.block]
        others.sort(key=node.block.nodes.index)
        group = others[others.index(node) :][:MAX_LAYERS] if node in others else []
        while len(group) > 1:
            first, names = zip(
                *((*each.step.first, *each.step.names) for each in group), strict=True
            )
            if fuse(Layers(first, names), [input], [each.output for each in group]):
                break
            group.pop()


# How an output is cut, the step's further inputs, and the three parts.
_Parts = tuple[Cut, list[Value], list[Value]]


def _unpacked(whole: Value, graph: Graph) -> _Parts | None:
    """`q, k, v = whole.split(...)`, and the like."""
    seen, last = graph.seen, whole.only_user
    while last is not None and last.op != "unpack" and len(last.outputs) == 1:
        last = last.output.only_user
    if last is None or len(last.outputs) != 3 or "*" in last.code:
        return None
    pattern = "unbind(permute(reshape(X, B, N, 3, H, D), 2, 0, 3, 1, 4), dim=0)"
    if found := match(pattern, last.inputs[0], seen, X=whole):
        return (Cut((None,) * 3, gives_heads=True), [found[name] for name in "BNHD"], last.outputs)
    found = match(
        ["split(X, SIZE, dim=DIM)", "chunk(X, 3, dim=DIM)"], last.inputs[0], seen, X=whole
    )
    dim = number(found["DIM"], seen) if found else None
    if not found or dim is None or dim < -1:
        return None
    widths: tuple[int | None, ...] = (None,) * 3
    if "SIZE" in found:
        size = found["SIZE"]
        listed = maker(size, "list")
        # Any other use of a list could have changed it.
        known = (listed.inputs[0] if listed and size.only_user else size).known
        if known is None or type(known.value) not in (int, tuple):
            return None
        sizes = assume(known, seen)
        widths = (sizes, sizes, sizes) if isinstance(sizes, int) else sizes
        if len(widths) != 3:
            return None
    return Cut(widths, rank=None if dim == -1 else dim + 1), [], last.outputs


def _sliced(whole: Value, graph: Graph) -> _Parts | None:
    """`whole[..., :a]`, `whole[..., a:b]` and `whole[..., b:]`."""
    seen = graph.seen
    parts = [user.output for user in whole.users if user.op == "getitem"]
    if len(parts) != 3:
        return None
    cuts = zip(("X[..., :A]", "X[..., B:C]", "X[..., D:]"), parts, strict=True)
    found = {
        name: value
        for cut, part in cuts
        for name, value in (match(cut, part, seen, X=whole) or {}).items()
    }
    a, b, c, d = (name in found and number(found[name], seen) for name in "ABCD")
    return (Cut((a, c - a, None)), [], parts) if a and c and (a, c) == (b, d) else None


def cut_packed_layers(graph: Graph) -> None:
    for node in graph.body.steps(Layers):
        if not is_bare(node):
            continue
        if found := _unpacked(node.output, graph) or _sliced(node.output, graph):
            cut, inputs, parts = found
            fuse(replace(node.step, cut=cut), [*node.inputs, *inputs], parts)


def join_norms(graph: Graph) -> None:
    for node in graph.body.steps(Layers):
        step, norm = node.step, node.inputs[0].node
        if (
            norm is None
            or not isinstance(norm.step, Normalize)
            or node.inputs[0] is not norm.output
        ):
            continue
        if step.is_lone or step.is_hidden or step.forks or norm.step.has_residual:
            continue
        # The norm's alias of the stream may be this step's residual, and is then no longer needed.
        (stream,), (normed, *alias) = norm.inputs, norm.outputs
        inputs = [stream, *(stream if x in alias else x for x in node.inputs[1:])]
        alias = [value for value in alias if value not in node.inputs]
        if normed not in inputs:
            # The norm's result is never written then.
            for user in normed.users:
                if user.op.lstrip(".") in SIZE_QUERIES:
                    user.replace_input(normed, stream)
            fuse(
                replace(step, norm=norm.step.form, forks=bool(alias)),
                inputs,
                [*node.outputs, *alias],
            )
