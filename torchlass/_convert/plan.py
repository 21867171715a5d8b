"""Read, match, resolve: from a module's source to the flat function that runs in its place.

A `Reading` is the graph with the steps that the rules have found. It depends on the module's code
and settings. A `Plan` is a reading whose steps are resolved, and so also depends on the weights'
formats, on hooks and on torch's modes. Neither holds a module or a tensor, so each is made once and
serves every module for which its assumptions hold.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from . import patches, rules
from .assumptions import Assumptions, Conditions, Obstacle, Scope
from .classes import PLANS, Converted, stock_class
from .emit import emit
from .graph import Block, Node
from .layers import is_layer_or_wrapper
from .padding.tokenwise import pack_attention, read_packed
from .read.reader import read
from .rules.logits import without_stand_ins
from .rules.loss import Head, warn_of_kept_logits
from .site import Launch, Site, require_no_global_hook, require_unhooked
from .wrapping import class_forward, undecorated, with_decorators_of

# The most readings, or plans, for one class and its options. Older ones are made again if needed.
MOST_KEPT = 64
# How many plans a module remembers: for training and evaluation, with and without autocast, and
# packed or not.
_RECENT = 6
# The names that lead from a plan's module to a submodule.
Path = tuple[str, ...]


@dataclass(eq=False)
class Reading:
    holds: Callable[[nn.Module], bool]
    scope: Scope
    conditions: Conditions
    forward: Any
    # None if the source cannot be followed, in which case `obstacle` says why.
    body: Block | None
    obstacle: str | None = None
    inlined: tuple[str, ...] = ()
    # Why the model's loss is not fused.
    loss_obstacle: str | None = None
    # Keywords that a child's decorator renames. A call that has one runs the module's own code.
    old_keywords: frozenset[str] = frozenset()

    def steps(self) -> Iterator[Node]:
        return self.body.each("step") if self.body else iter(())

    @functools.cached_property
    def gains(self) -> bool:
        """Whether it has a step that the children's own plans would not have."""
        for node in self.steps():
            paths = {inner.place.path[:1] for inner in node.walk()}
            if not getattr(node.step, "is_incidental", False) and (len(paths) > 1 or () in paths):
                return True
        return False


@dataclass(eq=False)
class Plan:
    holds: Callable[[nn.Module], bool]
    # The emitted function, or the module's own forward.
    run: Callable[..., Any]
    options: rules.Options
    reading: Reading
    scope: Scope
    launches: dict[Node, Launch]
    obstacles: dict[Node, str]

    @property
    def loss_obstacle(self) -> str | None:
        of_head = (why for node, why in self.obstacles.items() if isinstance(node.step, Head))
        return self.reading.obstacle or self.reading.loss_obstacle or next(of_head, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self


Result = TypeVar("Result")
Guarded = TypeVar("Guarded", Reading, Plan)
_readings: dict[Any, collections.deque[Reading]] = {}
_plans: dict[Any, collections.deque[Plan]] = {}


def _cached(
    table: dict[Any, collections.deque[Guarded]],
    key: Any,
    module: nn.Module,
    make: Callable[[], Guarded],
) -> Guarded:
    known = table.setdefault(key, collections.deque(maxlen=MOST_KEPT))
    # A copy, since another thread may add to it.
    found = next((each for each in tuple(known) if each.holds(module)), None)
    if found is None:
        known.appendleft(found := make())
    return found


def _stock_of(module: nn.Module) -> Any:
    return module._stock_class if isinstance(module, Converted) else stock_class(type(module))


def _renamed_by(forward: Any) -> frozenset[str]:
    return frozenset[str]().union(*(decorator.renamed for decorator in undecorated(forward)[1]))


def _old_keywords(module: nn.Module) -> frozenset[str]:
    """The keywords that children's decorators rename.

    A child that is given `**kwargs` can be inlined only if none of these is among them.
    """
    found = frozenset[str]()
    for child in module.children():
        if any(map(is_layer_or_wrapper, child.children())):
            with contextlib.suppress(Obstacle):
                found |= _renamed_by(class_forward(_stock_of(child)))
    return found


def _path_of(layer: Node, scope: Scope) -> Path:
    return scope.path_of(str(layer.inputs[0].code))


def _read(module: nn.Module, options: rules.Options, pinned: frozenset[Path]) -> Reading:
    stock, seen = _stock_of(module), Assumptions(module)
    forward = class_forward(stock)
    seen.require_value(f"{seen.scope.name_of(stock)}.forward", forward)
    try:
        function, renamed, old = undecorated(forward)[0], _renamed_by(forward), frozenset[str]()
        if options.packed:
            graph = read_packed(function, seen, renamed, options.packed, options.has_cache)
        else:
            old = old if options.has_head else _old_keywords(module) - renamed
            graph = read(function, seen, renamed=renamed | old, wanted=rules.wanted_modules(module))
        for layer in graph.body.each("layer"):
            layer.is_pinned = _path_of(layer, seen.scope) in pinned
        loss_obstacle = rules.apply(graph, options)
        if options.packed:
            pack_attention(graph, options.packed)
    except Obstacle as obstacle:
        return Reading(
            seen.guard(), seen.scope, dict(seen.conditions), forward, None, str(obstacle)
        )
    # A known value is this one module's, which the reading must not keep alive.
    for node in graph.body.walk():
        for value in (*node.inputs, *node.outputs):
            value.known = None
    found = graph.body, None, tuple(dict.fromkeys(graph.inlined)), loss_obstacle
    return Reading(seen.guard(), seen.scope, dict(seen.conditions), forward, *found, old)


def reading_of(
    module: nn.Module, options: rules.Options, pinned: frozenset[Path] = frozenset()
) -> Reading:
    """No code moves across the calls of the `pinned` layers."""
    key = _stock_of(module), options, pinned
    return _cached(_readings, key, module, lambda: _read(module, options, pinned))


def _resolve(block: Block, site: Site, plan: Plan) -> None:
    """Resolves each step, and the steps inside it, which run whenever the outer one does not."""
    for node in block.each("step"):
        try:
            plan.launches[node] = node.step.resolve(site)
        except Obstacle as obstacle:
            plan.obstacles[node] = str(obstacle)
        _resolve(node.blocks[0], site, plan)


def _called_out_of_order(body: Block, plan: Plan) -> set[Path]:
    """The layers that code has moved across, but that no launch takes, so their hooks would run."""
    launched = {node for step in plan.launches for node in step.walk()}
    return {_path_of(x, plan.scope) for x in body.walk() if x.is_crossed and x not in launched}


def make_plan(
    module: nn.Module,
    options: rules.Options,
    gathers: bool = False,
    pinned: frozenset[Path] = frozenset(),
) -> Plan:
    """Resolves the module's reading and emits its function. See `Site` for `gathers`."""
    reading = reading_of(module, options, pinned)
    seen = Assumptions(module, reading.scope, reading.conditions)
    plan = Plan(reading.holds, reading.forward, options, reading, seen.scope, {}, {})
    if options.packed and reading.body is None:
        raise RuntimeError(
            f"torchlass: a block changed while its tokens were packed: {reading.obstacle}"
        )
    if reading.body is None or not (reading.gains or options.packed):
        return plan
    site = Site(seen, gathers)
    # A new plan is the occasion to warn of a patch that has been made since `convert`.
    seen.fix(f"{seen.scope.name_of(nn.functional)}.linear")
    seen.fix(f"{seen.scope.name_of(nn.Linear)}.forward")
    try:
        require_no_global_hook(seen)
        for child in reading.inlined:
            require_unhooked(child, seen)
    except Obstacle as obstacle:
        plan.obstacles = dict.fromkeys(reading.steps(), str(obstacle))
    else:
        _resolve(reading.body, site, plan)
    if plan.launches or options.packed:
        if called := _called_out_of_order(reading.body, plan):
            return make_plan(module, options, gathers, pinned | called)
        original = undecorated(reading.forward)[0]
        function = emit(original, reading.body, seen.scope, plan.launches, reading.old_keywords)
        plan.run = with_decorators_of(reading.forward, function)
    if any(isinstance(node.step, Head) for node in plan.launches):
        plan.run = without_stand_ins(plan.run)
    plan.holds = seen.guard()
    return plan


def plan_of(module: nn.Module, options: rules.Options) -> Plan:
    """Finds or makes the module's plan, and warns of a patch or an option that has no effect."""
    plan = _cached(_plans, (_stock_of(module), options), module, lambda: make_plan(module, options))
    patches.warn_if_bypassed()
    if not options.keep_logits and module.training and (why := plan.loss_obstacle):
        warn_of_kept_logits(why)
    return plan


def untraced(function: Callable[..., Result]) -> Callable[..., Result]:
    """Hides a function from torch.compile, which would trace it after a graph break."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def remembered_plan(module: nn.Module, options: rules.Options) -> Plan:
    """`plan_of`, which the module then keeps among the few that it tries first."""
    plan = untraced(plan_of)(module, options)
    vars(module)[PLANS] = (plan, *vars(module).get(PLANS, ()))[:_RECENT]
    return plan
