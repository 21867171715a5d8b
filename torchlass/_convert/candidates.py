"""Which layers `convert` may convert, and which other modules it may give a plan."""

from torch import nn

from . import classes
from .layers import is_layer_or_wrapper
from .registry import LIBRARIES, ask
from .rules import Options
from .rules.loss import head_of
from .wrapping import class_forward, replacement_of_forward

_COPYING_METHODS = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


def _class_obstacle(module: nn.Module) -> str | None:
    if owner := classes.class_owner(module):
        return f"its class belongs to {owner}; convert the model before that"
    return replacement_of_forward(module)


def conversion_obstacle(layer: nn.Module) -> str | None:
    if manager := next((library for library in LIBRARIES if library.manages(layer)), None):
        return manager.layer_obstacle(layer)
    if obstacle := _class_obstacle(layer):
        return obstacle
    if type(layer) not in classes.layer_kinds():
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    return None


def is_candidate(module: nn.Module) -> bool:
    return not (
        class_forward(type(module)) in (None, nn.Module.forward)
        or is_layer_or_wrapper(module)
        or ask(lambda library: library.manages(module))
    )


def planning_obstacle(module: nn.Module) -> str | None:
    """Why a candidate cannot be given another class."""
    stock = classes.stock_class(type(module))
    for method in _COPYING_METHODS:
        if getattr(stock, method, None) is not getattr(nn.Module, method, None):
            return f"it has its own {method}"
    return _class_obstacle(module)


def options_for(module: nn.Module, keep_logits: bool = True) -> Options:
    return Options() if head_of(module) is None else Options(True, keep_logits)
