"""convert and revert."""

import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .._runtime.routing import warn_of_untuned_gpus
from . import classes
from .fusion import fused_forward
from .loss.forward import forward_with_loss, head_of, recognise_loss
from .purity import Unprovable
from .recognition import input_name, recognise

Model = TypeVar("Model", bound=nn.Module)
ModuleFilter = Callable[[nn.Module, str], bool]

_logger = logging.getLogger("torchlass")
_CAPTURED = "another library has replaced its forward; convert the model before that"
_COPYING_METHODS = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


def convert(
    model: Model,
    *,
    module_filter_fn: ModuleFilter | None = None,
    fuse: bool = True,
    keep_logits: bool = True,
) -> Model:
    """Moves a model's linear layers to torchlass's kernels, in place, and returns the model.

    Every module and parameter stays the same object. The "torchlass" logger reports, at level
    INFO, what was converted, fused and skipped, and why.

    Args:
        module_filter_fn: Given each `nn.Linear` or `Conv1D` and its name, says whether to convert.
        fuse: Also fuse each module whose forward is shown to be an MLP of converted layers, and
            the loss of a transformers language model.
        keep_logits: If false, a training call with labels never stores its logits, and returns
            None for them.
    """
    _check_model("convert", model)
    if module_filter_fn is not None and not callable(module_filter_fn):
        raise TypeError(
            "torchlass: module_filter_fn must be a function of (module, name), got "
            f"{module_filter_fn!r}"
        )
    if not fuse and not keep_logits:
        raise ValueError("torchlass: keep_logits=False fuses the loss, so it needs fuse=True")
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
    if fuse:
        language_models = {name: m for name, m in modules.items() if head_of(m) is not None}
        for name, module in modules.items():
            if name not in language_models and _has_own_layers(module):
                outcomes[_fuse(module, _as_mlp)].append(name)
        # These come last, since they rely on the classes of the modules around the head.
        _fuse_losses(language_models, keep_logits, outcomes)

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


# From a module and its stock class, to its fused class and a description for the log.
Recogniser = Callable[[nn.Module, type[nn.Module]], tuple[type[nn.Module], object]]


def _as_mlp(module: nn.Module, stock: type[nn.Module]) -> tuple[type[nn.Module], object]:
    name = input_name(stock.forward)
    fusions = recognise(module, stock.forward)
    return classes.fused_class(stock, fused_forward, fusions, name), fusions[0]


def _fuse_losses(
    models: dict[str, nn.Module], keep_logits: bool, outcomes: dict[str, list[str]]
) -> None:
    def with_loss(model: nn.Module, stock: type[nn.Module]) -> tuple[type[nn.Module], object]:
        loss = recognise_loss(model, keep_logits)
        members = {
            "_convert_options": {"keep_logits": keep_logits},
            # transformers looks a model's source up by these.
            "__module__": stock.__module__,
            "__qualname__": stock.__qualname__,
        }
        return classes.fused_class(stock, forward_with_loss, loss, **members), loss

    results = [_fuse(model, with_loss) for model in models.values()]
    for name, outcome in zip(models, results, strict=True):
        outcomes[outcome].append(name)
    if not keep_logits and not any(outcome.startswith("fused") for outcome in results):
        why = f"the loss is {results[0]}" if results else "there is no transformers language model"
        warnings.warn(f"torchlass: keep_logits=False has no effect: {why}", stacklevel=3)


def _fuse(module: nn.Module, recogniser: Recogniser) -> str:
    """Returns the outcome, for the log."""
    stock = classes.stock_class(type(module))
    try:
        if obstacle := _class_obstacle(module):
            raise Unprovable(obstacle)
        for method in _COPYING_METHODS:
            if getattr(stock, method, None) is not getattr(nn.Module, method, None):
                raise Unprovable(f"it has its own {method}")
        fused, description = recogniser(module, stock)
    except Unprovable as reason:
        return f"not fused, as {reason}"
    classes.change_class(module, fused)
    return f"fused as {description}"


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
