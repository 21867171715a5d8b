"""What is added to a layer of experts' output: a shared expert's, and the residual stream."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._runtime.routing import fallback_reason
from ..graph import Node, Value, fuse
from ..read.reader import Graph
from ..registry import ask
from ..site import Launch, Site
from .projection import view_sizes

# The most that the pass which combines the experts' rows can add.
_MOST_ADDENDS = 2


@dataclass(frozen=True)
class Combine:
    """Its inputs are the tokens, the addends from the last on, the routing, and a view's sizes."""

    module: str
    name: str
    # For each addend in the order of the sums, whether that comes after the view.
    are_viewed: tuple[bool, ...]
    sizes: str = "None"
    copies_input: bool = False
    has_residual = True

    def __str__(self) -> str:
        return " + ".join([self.name, *["a shared term", "residual"][-len(self.are_viewed) :]])

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        layer = ask(lambda library: library.experts_in(self.module, site.seen))
        are_viewed, copies, autocast = self.are_viewed, self.copies_input, site.autocast
        assert layer is not None

        def run(
            module: Any, input: Any, indices: Any, weights: Any, sizes: Any, *addends: Any
        ) -> Any:
            if fallback_reason(input, *addends) or not input.is_contiguous():
                return None
            # The experts' output has their input's shape and dtype.
            viewed = input.shape if sizes is None else input.view(sizes).shape
            # The sum of the two 16-bit dtypes would be float32.
            narrower = autocast if input.dtype is torch.float32 else None
            for addend, is_viewed in zip(addends, are_viewed, strict=True):
                if addend is None or addend.shape != (viewed if is_viewed else input.shape):
                    return None
                if addend.device != input.device or addend.dtype not in (input.dtype, narrower):
                    return None
            if addends[-1].dtype is not input.dtype:
                return None
            output = layer(module, input, indices, weights, addends, copies)
            return None if output is None else (output,)

        count = len(are_viewed)
        arguments = [self.module, "{0}", f"{{{count + 1}}}", f"{{{count + 2}}}", self.sizes]
        return Launch(run, [*arguments, *(f"{{{i}}}" for i in range(count, 0, -1))], str(self))


def _sums_after(value: Value) -> list[tuple[Value, Value, Node | None]]:
    """The sums that follow a value: each one's result, its other term, and any view before it."""
    sums: list[tuple[Value, Value, Node | None]] = []
    view = None
    while (user := value.only_user) and not user.effect and len(sums) < _MOST_ADDENDS:
        others = [each for each in user.inputs if each is not value]
        if user.op == "add" and len(user.inputs) == 2 and not any(user.keywords) and others:
            sums.append((user.output, others[0], view))
        elif user.op in ("view", "reshape") and not view and user.inputs[1:] == others:
            view = user
        else:
            break
        value = user.output
    return sums


def add_in_combination(graph: Graph) -> None:
    for node in graph.body.each("experts"):
        (module, input, *routing), sums = node.inputs, _sums_after(node.output)
        name = graph.seen.scope.path_of(str(module.code))[-1]
        while sums:
            (result, _, view), addends = sums[-1], [addend for _, addend, _ in reversed(sums)]
            inputs = [input, *addends, *routing]
            sizes = view_sizes(view, len(inputs)) if view else "None"
            step = Combine(str(module.code), name, tuple(bool(x) for *_, x in sums), sizes)
            if sizes and fuse(step, [*inputs, *(view.inputs[1:] if view else ())], [result]):
                break
            sums.pop()
