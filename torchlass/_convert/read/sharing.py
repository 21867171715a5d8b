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


def may_share_an_input(nodes: Sequence[Node]) -> bool:
    """Whether a layer gets an earlier layer's input, unless `**kwargs` has another."""
    inputs = [node.inputs[1] for node in nodes if node.op == "layer"]
    for layer in (inner for node in nodes[-1:] for inner in node.walk() if inner.op == "layer"):
        others = [value for value in _choices(layer.inputs[1]) if value not in inputs]
        is_keyword = len(others) == 1 and others[0].node and others[0].node.op == "pop"
        if is_keyword and len(_choices(layer.inputs[1])) == 2:
            return True
    return False
