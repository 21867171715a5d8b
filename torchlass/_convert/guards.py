"""Whether a call of a module may be skipped, which is checked anew on every call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _hooks

from .._ops.block.nodes import autocast_dtype
from .classes import Converted
from .purity import Binding
from .wrapping import wrapper_is_idle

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
        or ("forward" in module.__dict__ and not wrapper_is_idle(module))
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


@dataclass(frozen=True, kw_only=True)
class Trace:
    """What a run of a forward on symbols relied on."""

    constants: tuple[tuple[tuple[str, ...], Any], ...]
    bindings: tuple[Binding, ...]
    unchanged: tuple[Child, ...]
    present: tuple[str, ...]
    order: tuple[str, ...] | None
    same_dtype: tuple[str, ...]

    def holds(self, module: nn.Module, x: Tensor | None) -> bool:
        children: Children = module._modules
        for child in self.unchanged:
            if not child.is_unchanged(children):
                return False
        for name in self.present:
            if children.get(name) is None:
                return False
        for path, expected in self.constants:
            value: Any = module
            try:
                for name in path:
                    value = getattr(value, name)
            except AttributeError:
                return False
            # torch.compile mistakes a class's __eq__ for the way to compare the class itself.
            if isinstance(expected, type):
                if value is not expected:
                    return False
            elif isinstance(value, Tensor) or value != expected:
                return False
        for binding in self.bindings:
            if not binding.holds():
                return False
        for name in self.same_dtype:
            if x is not None and (children[name].weight.dtype != x.dtype or autocast_dtype(x)):
                return False
        return self.order is None or tuple(children) == self.order
