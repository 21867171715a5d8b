"""Makes activation checkpointing recompute by the route that forward took.

A checkpoint pairs the tensors that its two passes save by their order alone. A fused op saves other
tensors than its parts do, so a hook or a mode that is there in one pass only must not change the
route. Every choice that depends on such state goes through `as_in_forward`.
"""

import inspect
from typing import TypeVar

import torch
from torch.compiler import is_dynamo_compiling

Choice = TypeVar("Choice")

_innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def as_in_forward(owner: object, choice: Choice) -> Choice:
    """`choice`, or during recomputation what `owner` chose at this point of forward."""
    hooks = None if is_dynamo_compiling() else _innermost_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return choice
    # torch offers no way to a checkpoint's state but the closure of its hook.
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        choices = vars(cells["frame"].cell_contents).setdefault("torchlass_choices", {})
        choices.setdefault(id(owner), []).append(choice)
        return choice
    # Each recomputation has a new hook, and so starts from the first choice.
    choices = vars(cells["target_frame_ref"].cell_contents()).get("torchlass_choices", {})
    replays = vars(pack).setdefault("torchlass_replays", {})
    return next(replays.setdefault(id(owner), iter(choices.get(id(owner), ()))), choice)
