"""The residual stream: its sums go into the step before them, in forward and in backward."""

from dataclasses import replace

from ..graph import Effect, Node, Value, fuse, new_node, wrap
from ..read.operations import SIZE_QUERIES
from ..read.reader import Graph
from .layers import Layers
from .norm import Normalize
from .saving import aliases_in


def _is_sum(node: Node) -> bool:
    return (
        node.op == "add" and len(node.inputs) == 2 and not any(value.known for value in node.inputs)
    )


def add_in_steps(graph: Graph) -> None:
    """`stream + layer(x)` and `stream + norm(x)`."""
    for node in filter(_is_sum, graph.body.each("add")):
        for branch, stream in (node.inputs[::-1], node.inputs):
            maker = branch.node
            if maker is None or stream is branch or maker.block is not node.block:
                continue
            step = maker.step
            can_add = isinstance(step, Normalize) or (isinstance(step, Layers) and step.is_lone)
            if not can_add or step.has_residual:
                continue
            if fuse(replace(step, has_residual=True), [maker.inputs[0], stream], node.outputs):
                break


def _adds(node: Node, stream: Value) -> bool:
    if getattr(node.step, "has_residual", False):
        return node.inputs[1] is stream and node.inputs[0] is not stream
    return _is_sum(node)


def _may_change(aliases: list[Value], nodes: list[Node]) -> bool:
    inner = (node for outer in nodes for node in outer.walk())
    return any(x.effect is Effect.ANY and not set(aliases).isdisjoint(x.inputs) for x in inner)


def fork_streams(graph: Graph) -> None:
    """A step that reads the stream also returns an alias of it, which the later sum uses instead.

    Its backward then gets both of the stream's gradients, and adds them in its own kernel.
    """
    aliases = aliases_in(graph)
    for node in graph.body.each("step"):
        step, stream = node.step, node.inputs[0]
        is_layers = isinstance(step, Layers) and not step.ends_in_activation
        if not (is_layers or isinstance(step, Normalize)) or (step.has_residual and not is_layers):
            continue
        others = [x for x in stream.users if x is not node and x.op.lstrip(".") not in SIZE_QUERIES]
        if len(others) != 1 or not _adds(others[0], stream) or stream in node.inputs[1:]:
            continue
        later = node.block.holder_of(others[0])
        if later is None:
            continue
        nodes = node.block.nodes
        up_to_sum = nodes[nodes.index(node) + 1 : nodes.index(later) + 1]
        # The alias may be of a copy, which a change to the stream would not reach.
        if up_to_sum and not _may_change(aliases.get(stream, []), up_to_sum):
            alias = new_node("copy", "{0}", [stream], later)
            wrap(node, replace(step, forks=True), node.inputs, alias)
            others[0].replace_input(stream, alias.output)
