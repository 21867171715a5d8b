"""In a captured decoding step, one launch runs RoPE, appends to the cache, and attends."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

from ..._ops.decoding import Visible
from ..graph import Node, Value, call_arguments, wrap
from ..read.reader import Graph
from ..registry import ask
from ..site import Launch, Site
from .rope import Rotate


@dataclass(frozen=True)
class CachedAttention:
    """Its first inputs are the function, the module, the queries, keys and values, and the mask."""

    stand_in: Callable[..., Any]
    arguments: tuple[str, ...]
    is_incidental = True

    def __str__(self) -> str:
        return "attention, in generate's captured step"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        stand_in = self.stand_in

        def run(*args: Any, **kwargs: Any) -> Any:
            return (stand_in(*args, **kwargs),) if type(args[5]) is Visible else None

        return Launch(run, list(self.arguments), None)


def _is_only_for(value: Value, *ops: str) -> bool:
    return all(user.op in ops for user in value._users)


def _leave_rotation_to(call: Node) -> None:
    query = call.inputs[2]
    for node in query.node.walk() if query.node and query._users == [call] else ():
        # "update" is the cache's. "copy" passes the keys through the `if` when there is no cache.
        if isinstance(node.step, Rotate) and node.step.is_usual and node.outputs[0] is query:
            node.step = replace(node.step, may_wait=_is_only_for(node.outputs[1], "update", "copy"))


def find_attention(graph: Graph) -> None:
    for call in graph.body.each("call"):
        is_positional = len(call.inputs) > 5 and not any(call.keywords[:6])
        if is_positional and (stand_in := ask(methodcaller("cached_attention", call))):
            _leave_rotation_to(call)
            wrap(call, CachedAttention(stand_in, call_arguments(call.keywords)), call.inputs)
