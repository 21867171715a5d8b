"""Finds layers that would share an input, were it not for an argument that is seldom given.

One class serves as self-attention and as cross-attention, and tells which by a keyword. A caller
that passes `**kwargs` on may give that keyword, so the reader cannot decide the branch.
"""

from collections.abc import Sequence

from ..graph import Node, Value


def _choices(value: Value) -> list[Value]:
    """What the sides of an `if` assign to it."""
    blocks = value.node.blocks if value.node and value.node.op == "if" else ()
    return [node.inputs[0] for block in blocks for node in block.nodes if value in node.outputs]


def may_share_an_input(earlier: Sequence[Node], nodes: Sequence[Node]) -> bool:
    """Whether a layer in `nodes` gets an earlier one's input, unless `**kwargs` has another."""
    for layer in (inner for node in nodes for inner in node.walk() if inner.op == "layer"):
        choices = _choices(layer.inputs[1])
        usual = [value for value in choices if not (value.node and value.node.op == "pop")]
        if len(choices) == 2 and len(usual) == 1:
            return any(node.op == "layer" and node.inputs[1] is usual[0] for node in earlier)
    return False
