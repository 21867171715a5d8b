"""Makes activation checkpointing recompute by the route that forward took.

A checkpoint pairs the tensors that its two passes save by their order alone. A fused op saves other
tensors than its parts do, so a hook or a mode that is there in one pass only must not change the
route.
"""

import inspect
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .import_hook import extending
from .internals import innermost_saving_hooks

Choice = TypeVar("Choice")

_CHECKPOINT = "torch.utils.checkpoint"


def _notes() -> tuple[dict[Any, Any], dict[Any, Any] | None] | None:
    """The choices noted in a checkpoint's forward, and in its recomputation if that is running."""
    hooks = innermost_saving_hooks(True)
    if hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINT:
        # Failing this, recomputation chooses afresh, and torch checks the shapes that it saves.
        with extending(_CHECKPOINT):
            return _notes_of(inspect.unwrap(hooks[0]))
    return None


def _notes_of(pack: Any) -> tuple[dict[Any, Any], dict[Any, Any] | None]:
    """torch offers no way to a checkpoint's state but the closure of its hook."""
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return vars(cells["frame"].cell_contents).setdefault("torchlass", {}), None
    # Each recomputation has a new hook, and so starts with no notes.
    frame = cells["target_frame_ref"].cell_contents()
    return vars(frame).get("torchlass", {}), vars(pack).setdefault("torchlass", {})


def as_in_forward(module: object, plan: Choice) -> Choice:
    """`plan`, or during recomputation the one that this call of the module had in forward.

    A call without gradients saves nothing, so it may be in one pass only, and does not count.
    """
    notes = _notes() if torch.is_grad_enabled() and not is_dynamo_compiling() else None
    if notes is None:
        return plan
    forward, recomputation = notes
    if recomputation is None:
        forward.setdefault(id(module), []).append(plan)
        return plan
    return next(recomputation.setdefault(id(module), iter(forward.get(id(module), ()))), plan)


def transforms_as_in_forward(levels: Choice) -> Choice:
    """Recomputation is told the transforms that were around forward, and not those around it."""
    if (notes := _notes()) is None:
        return levels
    forward, recomputation = notes
    around = (forward if recomputation is None else recomputation).setdefault("transforms", levels)
    # Other levels than a pass's first are those of a transform inside the checkpoint.
    found: Choice = forward.get("transforms", levels) if levels == around else levels
    return found
