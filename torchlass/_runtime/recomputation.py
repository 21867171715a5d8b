"""Makes activation checkpointing recompute by the route that forward took.

A checkpoint pairs the tensors that its two passes save by their order alone. A fused op saves other
tensors than its parts do, so a hook or a mode that is there in one pass only must not change the
route. Every choice that depends on such state goes through `as_in_forward`.
"""

import inspect
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from .import_hook import extending
from .internals import innermost_saving_hooks

Choice = TypeVar("Choice")

_CHECKPOINT = "torch.utils.checkpoint"


def as_in_forward(owner: object, choice: Choice) -> Choice:
    """`choice`, or during recomputation what `owner` chose at this point of forward."""
    hooks = None if is_dynamo_compiling() else innermost_saving_hooks(True)
    if hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINT:
        # Failing this, recomputation chooses afresh, and torch checks the shapes that it saves.
        with extending(_CHECKPOINT):
            return _note_or_replay(inspect.unwrap(hooks[0]), owner, choice)
    return choice


def _note_or_replay(pack: Any, owner: object, choice: Choice) -> Choice:
    """torch offers no way to a checkpoint's state but the closure of its hook."""
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        choices = vars(cells["frame"].cell_contents).setdefault("torchlass_choices", {})
        choices.setdefault(id(owner), []).append(choice)
        return choice
    # Each recomputation has a new hook, and so starts from the first choice.
    choices = vars(cells["target_frame_ref"].cell_contents()).get("torchlass_choices", {})
    replays = vars(pack).setdefault("torchlass_replays", {})
    return next(replays.setdefault(id(owner), iter(choices.get(id(owner), ()))), choice)
