"""How a stack's blocks are run on packed tokens."""

import collections

import torch
from torch import Tensor, nn

from ..assumptions import Obstacle
from ..classes import PLANS, Converted, stock_forward
from ..plan import Plan, reading_of, remembered_plan
from ..registry import Calling, Conventions
from ..rules import Options
from .arguments import by_name
from .listing import listers_of
from .loop import Call
from .nodes import BlockCall, checkpoint, save
from .tapes import Tapes

# The keyword by which a block is told that its tokens are packed. Its value is the plan's options.
PACKED = "_torchlass_packed"
# Tapes pay from this many blocks with one plan, since the first and the last may run in Python.
_FEWEST_ALIKE = 3


def packed_plan(call: Call, index: int, conventions: Conventions) -> Plan | None:
    """The block's plan for packed tokens. Raises `Obstacle` if it can have none.

    It returns None for a block that must go through `__call__`, and finds its plan there.
    """
    block, kind = call.block, type(call.block)
    if not isinstance(block, Converted) or stock_forward(kind) is not kind._stock_class.forward:
        raise Obstacle(f"its block {index} is a {kind.__name__} that has no plan")
    # Its weights may arrive only with the call, as under FSDP2.
    is_bare = not block._forward_pre_hooks and "forward" not in block.__dict__
    calling = conventions.calling(block) if is_bare else Calling.OTHER
    is_recomputed = calling is Calling.CHECKPOINTED
    # Recomputation would write to a cache again, so transformers drops it too.
    given = () if is_recomputed else map(by_name(call).get, conventions.caches)
    has_cache = calling is Calling.OTHER or any(cache is not None for cache in given)
    options = Options(packed=conventions, has_cache=has_cache, is_recomputed=is_recomputed)
    for plan in block.__dict__.get(PLANS, ()) if calling is not Calling.OTHER else ():
        if plan.options == options and plan.holds(block):
            return plan  # type: ignore[no-any-return]
    if why := reading_of(block, options).obstacle:
        raise Obstacle(f"in its block {index}, {why}")
    return None if calling is Calling.OTHER else remembered_plan(block, options)


def _nothing(_: nn.Module) -> None:
    return None


def _one_node(call: Call, plan: Plan, tapes: Tapes, is_last: bool, hidden: Tensor) -> Tensor | None:
    """Runs the block as one autograd node, or returns None if its own nodes are better."""
    listers, is_checkpointed = listers_of(plan, call.block), plan.options.is_recomputed
    if listers.parameters is None or not (is_checkpointed or tapes.are_usable):
        return None
    whole = BlockCall(
        call.block, plan.run, call.kwargs, listers.parameters, listers.values or _nothing, tapes
    )
    trained = [x for x in listers.parameters(call.block) if x is not None and x.requires_grad]
    if not (torch.is_grad_enabled() and (trained or hidden.requires_grad)):
        with torch.no_grad():
            return whole.output(hidden)
    output: Tensor = (
        checkpoint(whole, hidden, *trained)
        if is_checkpointed
        else save(whole, is_last, hidden, *trained)
    )
    return output


def run_blocks(
    calls: list[Call], plans: list[Plan | None], hidden: Tensor, conventions: Conventions
) -> Tensor:
    """Runs the blocks in turn on packed tokens. The calls must have only keyword arguments."""
    kinds = [
        (plan, *x.kwargs, *map(id, x.kwargs.values())) for x, plan in zip(calls, plans, strict=True)
    ]
    left, tapes = collections.Counter(kinds), {}
    for call, plan, kind in zip(calls, plans, kinds, strict=True):
        output = None
        if plan is not None:
            if kind not in tapes:
                listers = listers_of(plan, call.block)
                pays = listers.values and left[kind] >= _FEWEST_ALIKE
                tapes[kind] = Tapes(listers.give_up_tapes if pays else None)
            left[kind] -= 1
            output = _one_node(call, plan, tapes[kind], not left[kind], hidden)
        if output is not None:
            hidden = output
        elif plan and not plan.options.is_recomputed:
            hidden = plan.run(call.block, hidden, **call.kwargs)
        else:
            hidden = call.block(hidden, **call.kwargs, **{PACKED: Options(packed=conventions)})
    return hidden
