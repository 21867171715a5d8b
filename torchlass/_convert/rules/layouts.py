"""Which code can tell how heads lie in memory. Where none can, they are not made contiguous."""

from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from ..._runtime.routing import fallback_reason
from ..graph import Node, Value, wrap
from ..patterns import maker, match
from ..read.operations import ARITHMETIC, SIZE_QUERIES, VIEWS
from ..read.reader import Graph
from ..registry import ask
from ..site import Launch, Site

# Operations whose results are the same for any strides of their inputs. "update" is a cache's.
_HIDING_STRIDES = SIZE_QUERIES | {"dtype", "step", "contiguous", "update"}
_HIDING_STRIDES |= {"cat", "stack", "matmul", "einsum", "scaled_dot_product_attention"}
_PASSING_STRIDES = (ARITHMETIC | VIEWS | {"copy"}) - {"view", "view_as", "reshape", "flatten"}


def hides_strides(heads: Value) -> bool:
    """Whether no code that gets these could fail, or write elsewhere, for other strides."""
    pending, seen = [heads], {heads}
    while pending:
        for user in (value := pending.pop())._users:
            is_attention = user.op == "call" and ask(methodcaller("cached_attention", user))
            is_source = user.op == "copy_" and user.inputs[0] is not value
            if is_attention or is_source or user.op.lstrip(".") in _HIDING_STRIDES:
                continue
            if user.op not in _PASSING_STRIDES:
                return False
            pending += set(user.outputs) - seen
            seen.update(user.outputs)
    return True


@dataclass(frozen=True)
class NoCopy:
    is_shortcut = True

    def __str__(self) -> str:
        return "attention on heads that are not copied"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)

        def run(heads: Any) -> Any:
            return None if fallback_reason(heads) or heads.stride(-1) != 1 else (heads,)

        return Launch(run, ["{0}"], str(self))


def _is_private(value: Value) -> bool:
    """Whether no other code has its memory, and so none can tell a copy from it."""
    if (node := value.node) is None or value.only_user is None:
        return False
    if node.op in ("transpose", "view", "reshape"):
        return _is_private(node.inputs[0])
    return node.op in ("step", "mul")


def goes_to_attention(heads: Value, graph: Graph) -> bool:
    """Whether the heads go only to an attention that takes any strides, perhaps through a cache."""

    def takes(user: Node) -> bool:
        if user.op in ("copy", "unpack") or (user.op == "update" and heads in user.inputs[1:3]):
            return all(goes_to_attention(output, graph) for output in user.outputs)
        is_call = user.op == "call" and heads in user.inputs[2:5] and not any(user.keywords[:5])
        return is_call and bool(ask(lambda library: library.takes_any_strides(user, graph.seen)))

    return bool(heads._users) and all(map(takes, heads._users))


def drop_copies(graph: Graph) -> None:
    for node in graph.body.each("contiguous"):
        heads = node.inputs[0]
        if not (maker(heads, "transpose") and match("contiguous(X)", node.output, graph.seen)):
            continue
        if _is_private(heads) and goes_to_attention(node.output, graph):
            wrap(node, NoCopy(), [heads])
