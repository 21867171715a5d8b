"""Which modules' calls are sealed, so that fused nodes need no copies. See `ownership`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._runtime.ownership import call_sealed, needs_seal
from .classes import stock_class
from .layers import is_layer
from .lora import is_lora
from .source.writes import write_conditions
from .wrapping import class_forward, in_place_of, replacing_library


@functools.cache
def _write_test(kind: Any, forward: Any) -> Callable[[nn.Module], Any] | None:
    """None if the class never writes. torch's own modules do only if they have `inplace` set."""
    if forward is getattr(kind, "_fused_forward", None):
        forward = getattr(kind, "_stock_forward", None)
    if (getattr(forward, "__module__", None) or "").startswith(("torch.nn.", "torchlass.")):
        return None
    conditions = write_conditions(forward, stock_class(kind))
    return eval(f"lambda self: {' or '.join(conditions)}") if conditions else None


def own_code_writes(module: nn.Module) -> bool:
    kind: Any = type(module)
    attributes = module.__dict__
    if attributes.get("inplace") or ("forward" in attributes and replacing_library(module)):
        return True
    test = _write_test(kind, class_forward(kind))
    try:
        return test is not None and bool(test(module))
    except (AttributeError, LookupError, RuntimeError, TypeError):
        # The forward may reach that condition only after it has checked another.
        return True


def _any_code_writes(root: nn.Module) -> bool:
    """It is asked on every call, since a part may have been replaced."""
    modules: list[Any] = [root]
    for module in modules:
        if module is None or is_layer(module) or is_lora(module):
            continue
        if own_code_writes(module):
            return True
        modules += module._modules.values()
    return False


def call(forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module's forward, sealed if it can be and no caller is."""
    if needs_seal() and not _any_code_writes(module):
        return call_sealed(forward, module, *args, **kwargs)
    return forward(module, *args, **kwargs)


def sealed_forward(stock: type[nn.Module], fusion: None) -> Callable[..., Any]:
    """For a module that is not fused itself, but passes tensors between children that are."""

    @in_place_of(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call(stock.forward, self, *args, **kwargs)

    return forward
