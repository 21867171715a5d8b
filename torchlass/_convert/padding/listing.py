"""Generated functions that list what a plan reads of any block that has it."""

import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..assumptions import Obstacle, Scope
from ..graph import Block, Effect, Value
from ..plan import Plan

Lister = Callable[[nn.Module], Any]
_OF_THE_BLOCK = re.compile(r"\b(self|_m\d+)\b")


@dataclass
class Listers:
    # Lists the parameters, far quicker than `Module.parameters`. It is None if a layer or a norm is
    # left to its own code, whose tensors may be anywhere.
    parameters: Lister | None
    # Each tensor and setting that the plan reads. It is None if the plan does more than compute
    # its result from those, since no tape could then stand for it.
    values: Lister | None

    def give_up_tapes(self) -> None:
        self.values = None


_listers: weakref.WeakKeyDictionary[Plan, Listers] = weakref.WeakKeyDictionary()


def _lister(scope: Scope, codes: list[str]) -> Lister:
    line = f"return ({''.join(f'{code}, ' for code in codes)})"
    return scope.function("listed", "self", [*scope.lookups([line]), line])


def _parameter_lister(plan: Plan, block: nn.Module) -> Lister | None:
    if any(not any(node.blocks[0].each("step")) for node in plan.obstacles):
        return None
    scope = plan.reading.scope
    owners = [
        variable
        for variable in ("self", *scope.children)
        if block.get_submodule(".".join(scope.path_of(variable)))._parameters
    ]
    return _lister(scope, [f"*{owner}._parameters.values()" for owner in owners])


def _reads(block: Block, plan: Plan, lookups: dict[Value, str]) -> Iterator[str]:
    """Code for each tensor and setting that the nodes read.

    If one is a module, no two blocks read equal values, and so none share a tape.
    """
    for node in block.nodes:
        codes = [x.code if x.is_fixed else lookups.get(x) for x in node.inputs]
        callee = node.op == "call" and plan.scope.constants.get(codes[0] or "")
        is_lookup = node.op in ("global", "getitem") or node.op.startswith(".") or callee is getattr
        if is_lookup and all(codes):
            lookups[node.output] = node.code.format(*codes)
            continue
        # A lookup in a branch may fail for the blocks that do not take it.
        if node.op == "if" or (node.effect is Effect.ANY and node.op not in ("return", "unpack")):
            raise Obstacle(node.place.line)
        yield from filter(None, codes)
        if launch := plan.launches.get(node):
            yield from (code for code in launch.arguments if "{" not in code)
        if node.step and (launch is None or getattr(node.step, "is_shortcut", False)):
            yield from _reads(node.blocks[0], plan, lookups)


def _value_lister(plan: Plan) -> Lister | None:
    assert plan.reading.body is not None
    try:
        codes = dict.fromkeys(_reads(plan.reading.body, plan, {}))
    except Obstacle:
        return None
    return _lister(plan.scope, [*filter(_OF_THE_BLOCK.search, codes)])


def listers_of(plan: Plan, block: nn.Module) -> Listers:
    if (found := _listers.get(plan)) is None:
        parameters = _parameter_lister(plan, block)
        found = _listers[plan] = Listers(parameters, parameters and _value_lister(plan))
    return found
