"""Whether a call of a module may be skipped, which is checked anew on every call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules import module as _hooks

from .classes import Converted

Children = dict[str, Any]
# What is fused, each with what keeps it from being so right now, if anything does.
Report = Iterator[tuple[str, str | None]]


def every_module_is_hooked() -> bool:
    return bool(
        _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


def is_hooked(module: nn.Module) -> bool:
    """Written out, since a block asks it a dozen times."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


def is_idle(module: Any) -> bool:
    """Whether it would return its input."""
    kind = type(module)
    if kind is nn.Dropout:
        return (not module.training or module.p == 0) and not is_hooked(module)
    return kind is nn.Identity and not is_hooked(module)


def fusion_of(module: Any) -> Any:
    """What a fused module was found to compute, unless a forward has been patched since."""
    if not isinstance(module, Converted):
        return None
    kind = type(module)
    is_intact = (
        kind.forward is kind._fused_forward and kind._stock_class.forward is kind._stock_forward
    )
    return kind._fusion if is_intact else None


def unhooked_fusion_of(module: Any) -> Any:
    """The same, if its parent may have a part in its call."""
    fusion = fusion_of(module)
    return None if fusion is None or module._has_own_call or is_hooked(module) else fusion


@dataclass(frozen=True)
class Child:
    """A child that a fused forward does not call, as it was when that was recognised."""

    name: str
    kind: type[nn.Module]
    forward: Any

    def is_unchanged(self, children: Children) -> bool:
        child: Any = children.get(self.name)
        return (
            type(child) is self.kind and self.kind.forward is self.forward and not is_hooked(child)
        )
