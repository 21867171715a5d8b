"""How one block is run on packed tokens."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..assumptions import Obstacle
from ..classes import PLANS, Converted, stock_forward
from ..plan import Plan, reading_of, remembered_plan
from ..registry import Calling, Conventions
from ..rules import Options
from .checkpoint import checkpointed
from .loop import Call

# The keyword by which a block is told that its tokens are packed. Its value is the plan's options.
PACKED = "_torchlass_packed"
_listers: weakref.WeakKeyDictionary[Plan, Any] = weakref.WeakKeyDictionary()


def packed_plan(block: Any, index: int, conventions: Conventions) -> Plan | None:
    """None if the block has to be called, and then finds its plan. Raises `Obstacle` for none."""
    kind = type(block)
    if not isinstance(block, Converted) or stock_forward(kind) is not kind._stock_class.forward:
        raise Obstacle(f"its block {index} is a {kind.__name__} that has no plan")
    # Its weights may arrive only with the call, as under FSDP2.
    is_bare = not block._forward_pre_hooks and "forward" not in block.__dict__
    calling = conventions.calling(block) if is_bare else Calling.OTHER
    options = Options(packed=conventions, is_recomputed=calling is Calling.CHECKPOINTED)
    for plan in block.__dict__.get(PLANS, ()) if calling is not Calling.OTHER else ():
        if plan.options == options and plan.holds(block):
            return plan  # type: ignore[no-any-return]
    if why := reading_of(block, options).obstacle:
        raise Obstacle(f"in its block {index}, {why}")
    return None if calling is Calling.OTHER else remembered_plan(block, options)


def _parameter_lister(plan: Plan, block: Any) -> Any:
    """A function of any block with this plan, which is far quicker than `parameters`.

    It is None if a layer or a norm is left to its own code, whose tensors may be anywhere.
    """
    if any(not any(node.blocks[0].each("step")) for node in plan.obstacles):
        return None
    scope = plan.reading.scope
    owners = [
        variable
        for variable in ("self", *scope.children)
        if block.get_submodule(".".join(scope.path_of(variable)))._parameters
    ]
    tables = ", ".join(f"*{owner}._parameters.values()" for owner in owners)
    return scope.function("parameters", "self", [*scope.lookups([tables]), f"return [{tables}]"])


def run_block(call: Call, plan: Plan | None, hidden: Tensor, conventions: Conventions) -> Tensor:
    """All of the call's arguments are keywords."""
    block, _, kwargs = call
    if plan and plan.options.is_recomputed and torch.is_grad_enabled():
        # Recomputation would write to a cache again, so transformers drops it too.
        named = {name: None if name in conventions.caches else x for name, x in kwargs.items()}
        if plan not in _listers:
            _listers[plan] = _parameter_lister(plan, block)
        if list_parameters := _listers[plan]:
            return checkpointed(
                lambda x: plan.run(block, x, **named),
                functools.partial(list_parameters, block),
                hidden,
            )
    if plan and not plan.options.is_recomputed:
        output: Tensor = plan.run(block, hidden, **kwargs)
    else:
        output = block(hidden, **kwargs, **{PACKED: Options(packed=conventions)})
    return output
