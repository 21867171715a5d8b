"""convert and revert."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .._runtime.routing import warn_of_untuned_gpus
from . import classes
from .purity import Unprovable
from .recognition import input_name, recognise

Model = TypeVar("Model", bound=nn.Module)
ModuleFilter = Callable[[nn.Module, str], bool]

_logger = logging.getLogger("torchlass")
_CAPTURED = "another library has replaced its forward; convert the model before that"
_COPYING_METHODS = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


def convert(
    model: Model, *, module_filter_fn: ModuleFilter | None = None, fuse: bool = True
) -> Model:
    """Moves a model's linear layers to torchlass's kernels, in place, and returns the model.

    Every module and parameter stays the same object. The "torchlass" logger reports, at level
    INFO, what was converted, fused and skipped, and why.

    Args:
        module_filter_fn: Given each `nn.Linear` or `Conv1D` and its name, says whether to convert.
        fuse: Also fuse each module whose forward is shown to be an MLP of converted layers.
    """
    _check_model("convert", model)
    if module_filter_fn is not None and not callable(module_filter_fn):
        raise TypeError(
            "torchlass: module_filter_fn must be a function of (module, name), got "
            f"{module_filter_fn!r}"
        )
    modules = dict(model.named_modules())
    # All are judged first, so that a filter that raises leaves the model as it was.
    obstacles = {
        name: _layer_obstacle(module, name, module_filter_fn)
        for name, module in modules.items()
        if _is_layer(module)
    }
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    for name, obstacle in obstacles.items():
        if obstacle is None:
            layer = modules[name]
            classes.change_class(layer, classes.layer_class(classes.stock_class(type(layer))))
        outcomes[f"skipped, as {obstacle}" if obstacle else "converted"].append(name)
    for name, module in modules.items():
        if fuse and _has_own_layers(module):
            outcomes[_fuse(module)].append(name)

    _log(outcomes)
    warn_of_untuned_gpus({p.device.index for p in model.parameters() if p.is_cuda})
    return model


classes.Converted._convert = staticmethod(convert)


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Any `torchlass.Linear` becomes torch's."""
    _check_model("revert", model)
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        stock = classes.reverted_class(module)
        if stock is type(module):
            continue
        if classes.forward_is_out_of_reach(module):
            outcomes["reverted, but a wrapper may still hold the converted forward"].append(name)
        else:
            outcomes["reverted"].append(name)
        classes.change_class(module, stock)
    _log(outcomes)
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"torchlass: {function} takes an nn.Module, got {type(model).__name__}")


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, classes.conv1d_class() or nn.Linear))


def _has_own_layers(module: nn.Module) -> bool:
    """An adapter's wrapper counts, so that the log says why its MLP is not fused."""
    return type(module).forward is not nn.Module.forward and any(
        _is_layer(child) or hasattr(child, "in_features") for child in module.children()
    )


def _class_obstacle(module: nn.Module) -> str | None:
    if owner := classes.class_owner(module):
        return f"its class belongs to {owner}; convert the model before that"
    return _CAPTURED if classes.forward_is_out_of_reach(module) else None


def _layer_obstacle(layer: nn.Module, name: str, is_wanted: ModuleFilter | None) -> str | None:
    if classes.is_converted_layer(layer):
        return None
    if obstacle := _class_obstacle(layer):
        return obstacle
    if type(layer) not in (nn.Linear, classes.conv1d_class()):
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if is_wanted is not None and not is_wanted(layer, name):
        return "module_filter_fn refused it"
    return None


def _fuse(module: nn.Module) -> str:
    """Returns the outcome, for the log."""
    stock = classes.stock_class(type(module))
    try:
        if obstacle := _class_obstacle(module):
            raise Unprovable(obstacle)
        for method in _COPYING_METHODS:
            if getattr(stock, method, None) is not getattr(nn.Module, method, None):
                raise Unprovable(f"it has its own {method}")
        name = input_name(stock.forward)
        fusions = recognise(module, stock.forward)
    except Unprovable as reason:
        return f"not fused, as {reason}"
    classes.change_class(module, classes.fused_class(stock, fusions, name))
    return f"fused as {fusions[0]}"


def _log(outcomes: dict[str, list[str]]) -> None:
    for outcome, names in outcomes.items():
        groups = defaultdict(list)
        for name in names:
            groups[re.sub(r"\b\d+\b", "*", name)].append(name or "the model")
        listing = (
            group[0] if len(group) == 1 else f"{pattern} ({len(group)})"
            for pattern, group in groups.items()
        )
        _logger.info("%s: %s", outcome, ", ".join(listing))
