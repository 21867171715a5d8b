"""Layers that share an input, a packed layer whose output is cut up, and the norm before either."""

from dataclasses import replace

from ..._weights.format import MAX_LAYERS
from ..graph import Node, Value, fuse, wrap
from ..patterns import assume, item_of, maker, match, number, without_list
from ..read.operations import SIZE_QUERIES
from ..read.reader import Graph
from .launches import Cut, Unbinding
from .layers import Layers
from .norm import Normalize


def take_layers(graph: Graph) -> None:
    """Makes each call of a layer a step, which later rules join to others."""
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


def view_sizes(view: Node, first: int) -> str:
    """Code for a view's sizes as a tuple, which are a step's inputs from the `first` on.

    It is empty unless they are surely sizes, since `view` also takes a dtype.
    """
    is_one = len(view.inputs) == 2 and not view.keywords[1]
    if set(view.keywords) - {None, "*"} or (is_one and not maker(view.inputs[1], "tuple", "add")):
        return ""
    stars = ["*" if is_one else keyword or "" for keyword in view.keywords[1:]]
    return f"({''.join(f'{star}{{{i}}}, ' for i, star in enumerate(stars, first))})"


def _unbound(whole: Value, graph: Graph) -> _Parts | None:
    """`q, k, v = whole.view(..., 3, heads, width).unbind(...)`, perhaps after a `permute`."""
    view, order = whole.only_user, None
    if view is None or view.op not in ("view", "reshape") or view.inputs[0] is not whole:
        return None
    stacked, permute = view.output, view.output.only_user
    if permute and permute.op == "permute" and not any(permute.keywords):
        order = tuple(number(value, graph.seen) for value in permute.inputs[1:])
        if set(order) != set(range(len(order))):
            return None
        stacked = permute.output
    dim, user = 0, stacked.only_user
    if user and user.op == "unbind":
        if not (found := match(["unbind(X, dim=D)", "unbind(X)"], user.output, graph.seen)):
            return None
        dim, stacked = number(found["D"], graph.seen) if "D" in found else 0, user.output
    items = [(item_of(part, 3), part) for user in stacked.users for part in user.outputs]
    parts = {item[1]: part for item, part in items if item and item[0] is stacked}
    if not (sizes := view_sizes(view, 1)) or dim is None or not len(items) == len(parts) == 3:
        return None
    cut = Cut(
        (None,) * 3, heads=Unbinding(sizes, order, dim), is_sliced=not maker(stacked, "unbind")
    )
    return cut, view.inputs[1:], [parts[index] for index in range(3)]


def _unpacked(whole: Value, graph: Graph) -> _Parts | None:
    """`q, k, v = whole.split(...)`, and the like."""
    seen, last = graph.seen, whole.only_user
    while last is not None and last.op != "unpack" and len(last.outputs) == 1:
        last = last.output.only_user
    if last is None or len(last.outputs) != 3 or "*" in last.code:
        return None
    found = match(
        ["split(X, SIZE, dim=DIM)", "chunk(X, 3, dim=DIM)"], last.inputs[0], seen, X=whole
    )
    dim = number(found["DIM"], seen) if found else None
    if not found or dim is None or dim < -1:
        return None
    widths: tuple[int | None, ...] = (None,) * 3
    if "SIZE" in found:
        known = without_list(found["SIZE"]).known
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
    return (
        (Cut((a, c - a, None), is_sliced=True), [], parts) if a and c and (a, c) == (b, d) else None
    )


def cut_packed_layers(graph: Graph) -> None:
    for node in graph.body.steps(Layers):
        if not is_bare(node):
            continue
        whole = node.output
        if found := _unbound(whole, graph) or _unpacked(whole, graph) or _sliced(whole, graph):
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
        if step.is_lone or step.ends_in_activation or step.forks or norm.step.has_residual:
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
