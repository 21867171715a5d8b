"""Registers our operators as Inductor's fallbacks, before it does so implicitly.

For an implicit fallback, torch 2.11 prints the operands with their whole history. If the operator
first comes late in a residual network, that takes time exponential in the depth.
"""

import functools
from typing import Any

from .import_hook import extending, when_imported
from .native import binding

_GRAPH = "torch._inductor.graph"


def _extend(graph: Any) -> None:
    """An operator is registered as a graph reaches it, so it may be defined at any time."""
    from torch._inductor.lowering import lowerings, make_fallback, tag_to_layout_constraint
    from torch._library.utils import get_layout_constraint_tag

    stock = graph.GraphLowering.call_function

    @functools.wraps(stock)
    def call_function(self: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(target, "namespace", None) == "torchlass" and target not in lowerings:
            with extending(_GRAPH):
                layout = tag_to_layout_constraint(get_layout_constraint_tag(target))
                make_fallback(target, layout_constraint=layout)
        return stock(self, target, *args, **kwargs)

    graph.GraphLowering.call_function = call_function


if binding is not None:
    when_imported(_GRAPH, _extend)
