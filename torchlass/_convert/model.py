"""convert and revert."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .._runtime.routing import warn_of_untuned_gpus
from . import classes, compressed, experts, quantizing
from . import fp8 as fp8_marks
from .explanation import check_filter, check_model, listing, outcomes_of
from .layers import is_layer
from .loss.forward import head_of
from .purity import Unprovable
from .recognisers import conversion_obstacle, fused_class_of, is_candidate, sealed_class_of
from .wrapping import replacement_of_forward

Model = TypeVar("Model", bound=nn.Module)
ModuleFilter = Callable[[nn.Module, str], bool]

_logger = logging.getLogger("torchlass")


def convert(
    model: Model,
    *,
    module_filter_fn: ModuleFilter | None = None,
    fuse: bool = True,
    keep_logits: bool = True,
    fp8: bool = False,
) -> Model:
    """Moves a model's linear layers to torchlass's kernels, in place, and returns the model.

    Every module and parameter stays the same object. The "torchlass" logger reports, at level
    INFO, what `explain` would say.

    Args:
        module_filter_fn: Given each `nn.Linear` or `Conv1D` and its name, says whether to convert.
        fuse: Also fuse the norms, MLPs, experts, projections and residual sums that are
            recognised, and the loss of a transformers language model.
        keep_logits: If false, a training call with labels never stores its logits, and returns
            None for them.
        fp8: Run forward's and backward's GEMMs in FP8, in the layers that gain from it, until
            `revert`. The parameters stay as they are.
    """
    check_model("convert", model)
    check_filter(module_filter_fn)
    if not fuse and not keep_logits:
        raise ValueError("torchlass: keep_logits=False fuses the loss, so it needs fuse=True")
    modules = dict(model.named_modules())
    # All are judged first, so that a filter that raises leaves the model as it was.
    wanted = {
        name: module_filter_fn is None or module_filter_fn(module, name)
        for name, module in modules.items()
        if is_layer(module)
        and not classes.is_converted_layer(module)
        and not conversion_obstacle(module)
    }
    for name, is_wanted in wanted.items():
        if is_wanted and compressed.is_compressed(modules[name]):
            compressed.adopt(modules[name])
        elif is_wanted:
            classes.change_class(
                modules[name], classes.layer_class(classes.stock_class(type(modules[name])))
            )
    compressed.take_over_hook(model)
    failures = _fuse(modules, keep_logits) if fuse else {}
    if fp8:
        fp8_marks.mark(model)

    if _logger.isEnabledFor(logging.INFO):
        refused = {
            name: "module_filter_fn refused it"
            for name, is_wanted in wanted.items()
            if not is_wanted
        }
        _log(outcomes_of(model, refused | failures))
    warn_of_untuned_gpus({p.device.index for p in model.parameters() if p.is_cuda})
    return model


classes.Converted._convert = staticmethod(convert)


def _fuse(modules: dict[str, nn.Module], keep_logits: bool) -> dict[str, str]:
    """Returns why each candidate that is left was not fused."""
    failures = {}
    experts.select([module for module in modules.values() if experts.has_experts(module)])
    # A module's fusion relies on the classes of its children.
    for name, module in reversed(modules.items()):
        if is_candidate(module):
            try:
                classes.change_class(module, fused_class_of(module, keep_logits))
            except Unprovable as reason:
                failures[name] = str(reason)
                if sealed := sealed_class_of(module):
                    classes.change_class(module, sealed)
    if not keep_logits:
        models = [name for name, module in modules.items() if head_of(module) is not None]
        if all(name in failures for name in models):
            why = (
                f"the loss is not fused, as {failures[models[0]]}"
                if models
                else "there is no transformers language model"
            )
            warnings.warn(f"torchlass: keep_logits=False has no effect: {why}", stacklevel=3)
    return failures


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Any `torchlass.Linear` becomes torch's.

    Quantised layers get their decoded weights.
    """
    check_model("revert", model)
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    quantizing.restore(model)
    for name, module in model.named_modules():
        if experts.restore(module):
            outcomes["reverted"].append(name)
        fp8_marks.unmark(module)
        stock = classes.reverted_class(module)
        if stock is type(module):
            continue
        if replacement_of_forward(module):
            outcomes["reverted, but a wrapper may still hold the converted forward"].append(name)
        else:
            outcomes["reverted"].append(name)
        classes.change_class(module, stock)
    _log(outcomes)
    return model


def _log(outcomes: dict[str, list[str]]) -> None:
    for outcome, names in outcomes.items():
        _logger.info("%s: %s", outcome, ", ".join(listing(names)))
