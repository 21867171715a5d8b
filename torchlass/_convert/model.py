"""convert and revert."""

import logging
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .._runtime.routing import warn_of_untuned_gpus
from . import classes, patches
from . import fp8 as fp8_marks
from .candidates import conversion_obstacle, is_candidate, options_for, planning_obstacle
from .explanation import check_filter, check_model, listing, outcomes_of
from .layers import is_layer
from .padding.finding import stacks_in
from .padding.stack import warn_of_padding
from .plan import reading_of
from .registry import LIBRARIES, ask
from .rules.loss import warn_of_kept_logits
from .run import planned_class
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
    skip_padding: bool = False,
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
        skip_padding: A transformers text model runs its blocks only on the positions that
            `attention_mask` marks as real. Its hidden states are zeros at the others.
    """
    check_model("convert", model)
    check_filter(module_filter_fn)
    if not fuse and not keep_logits:
        raise ValueError("torchlass: keep_logits=False fuses the loss, so it needs fuse=True")
    if not fuse and skip_padding:
        raise ValueError("torchlass: skip_padding=True runs fused blocks, so it needs fuse=True")
    modules = dict(model.named_modules())
    layers = {
        name: module
        for name, module in modules.items()
        if is_layer(module)
        and not classes.is_converted_layer(module)
        and not conversion_obstacle(module)
    }
    # All are judged first, so that a filter that raises leaves the model as it was.
    refused = [
        name for name, x in layers.items() if module_filter_fn and not module_filter_fn(x, name)
    ]
    for name in refused:
        del layers[name]
    for layer in layers.values():
        if not ask(lambda library: library.convert_layer(layer)):  # noqa: B023
            classes.change_class(layer, classes.layer_class(classes.stock_class(type(layer))))
    for library in LIBRARIES:
        library.convert(model, fuse)
    if fuse:
        # A pickle converts each module as it loads, after its children, whose options must stay.
        _give_plans(model, keep_logits, skip_padding, is_loading=module_filter_fn is operator.is_)
    if fp8 and not fp8_marks.mark(model):
        warnings.warn(
            "torchlass: fp8=True has no effect, as no layer gains from it; see explain",
            stacklevel=2,
        )
    if layers:
        patches.warn_if_bypassed()

    if _logger.isEnabledFor(logging.INFO):
        _log(outcomes_of(model, dict.fromkeys(refused, "module_filter_fn refused it")))
    warn_of_untuned_gpus({p.device.index for p in model.parameters() if p.is_cuda})
    return model


classes.Converted._convert = staticmethod(convert)


def _give_plans(model: nn.Module, keep_logits: bool, skip_padding: bool, is_loading: bool) -> None:
    by_class, losses = defaultdict(list), []
    stacks = [*stacks_in(model)] if skip_padding else []
    skipping = {
        x for each in stacks if not each.class_obstacle() for x in (each.module, *each.models)
    }
    for module in reversed([*filter(is_candidate, model.modules())]):
        had = type(module)._options if isinstance(module, classes.Converted) else None
        options = options_for(module, keep_logits)._replace(skips_padding=module in skipping)
        options, obstacle = had if had and is_loading else options, planning_obstacle(module)
        reading = reading_of(module, options) if obstacle is None else None
        if options.has_head:
            losses.append(obstacle or (reading and (reading.obstacle or reading.loss_obstacle)))
        stock = classes.stock_class(type(module))
        if reading is not None:
            by_class[stock, options].append(module)
        # Children come first, since a reading rests on their classes.
        if reading is not None and (reading.gains or options.skips_padding or had):
            classes.change_class(module, planned_class(stock, options))
    # FSDP's wrapping policies look a class up by its name, and then match that one class.
    # So if some modules of a class were converted, all are. No policy names one of torch's classes.
    for (stock, options), modules in by_class.items():
        if not stock.__module__.startswith("torch.") and any(type(x) is not stock for x in modules):
            for module in modules:
                classes.change_class(module, planned_class(stock, options))
    if not keep_logits and all(losses):
        warn_of_kept_logits(
            str(losses[-1]) if losses else "there is no transformers language model", 4
        )
    obstacles = [stack.class_obstacle() or stack.obstacle() for stack in stacks]
    if skip_padding and all(obstacles) and not is_loading:
        warn_of_padding(str(obstacles[0]) if stacks else "there is no transformers text model", 4)


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Any `torchlass.Linear` becomes torch's.

    Quantised layers get their decoded weights.
    """
    check_model("revert", model)
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    changed = {module for library in LIBRARIES for module in library.revert(model)}
    for name, module in model.named_modules():
        fp8_marks.unmark(module)
        stock = classes.reverted_class(module)
        if stock is not type(module) and replacement_of_forward(module):
            outcomes["reverted, but a wrapper may still hold the converted forward"].append(name)
        elif stock is not type(module) or module in changed:
            outcomes["reverted"].append(name)
        if stock is not type(module):
            classes.change_class(module, stock)
    _log(outcomes)
    return model


def _log(outcomes: dict[str, list[str]]) -> None:
    for outcome, names in outcomes.items():
        _logger.info("%s: %s", outcome, ", ".join(listing(names)))
