"""explain: what runs fused right now, what does not, and why."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from .._nn.packed_module import NOT_QUANTIZED
from .._runtime.import_hook import failures
from .._runtime.internals import stock_linear
from .._runtime.routing import fallback_reason
from . import classes, encoded_experts, experts, fp8
from .encodings import encoding_of
from .guards import Report, fusion_of
from .layers import is_layer, layer_obstacle
from .lora import is_lora
from .loss.forward import head_of
from .norms import may_be_a_norm
from .purity import Unprovable
from .recognisers import conversion_obstacle, fused_class_of, is_candidate, own_layers
from .wrapping import replacement_of_forward, replacing_library

_NOT_CONVERTED = "convert has not been applied to it"


class Row(NamedTuple):
    outcome: str
    modules: list[str]


class Explanation(list[Row]):
    def __str__(self) -> str:
        rows = []
        for outcome, names in self:
            groups = listing(names)
            is_long = outcome.startswith("converted") and " as " not in outcome and len(groups) > 1
            groups = [f"{len(names)} layers"] if is_long else groups
            rows += [(group, outcome) for group in groups]
        width = max((len(group) for group, _ in rows), default=0)
        return "\n".join(f"{group:{width}}  {outcome}" for group, outcome in rows)

    __repr__ = __str__


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"torchlass: {function} takes an nn.Module, got {type(model).__name__}")


def check_filter(function: object) -> None:
    if function is not None and not callable(function):
        raise TypeError(
            f"torchlass: module_filter_fn must be a function of (module, name), got {function!r}"
        )


def listing(names: list[str]) -> list[str]:
    """Names that differ only in their numbers are given once, with their count."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\b\d+\b", "*", name)].append(name or "the model")
    return [
        group[0] if len(group) == 1 else f"{pattern} ({len(group)})"
        for pattern, group in groups.items()
    ]


def _of_fused(module: classes.Converted) -> Iterator[str]:
    # FSDP2 and parametrisations put a class of their own on top, with the same forward.
    fusion = fusion_of(module)
    if replacement := replacement_of_forward(module):
        yield f"not fused, as {replacement}"
    elif fusion is None:
        yield "not fused, as its class's forward has been replaced"
    else:
        yield from _outcomes(fusion.report(module))


def _of_converted(layer: nn.Module) -> str:
    if (encoding := encoding_of(layer)) is None:
        return fp8.outcome(layer)
    obstacle = encoding.obstacle(layer)
    return f"skipped, as {obstacle}" if obstacle else f"converted, in {encoding.describe(layer)}"


def _outcomes(report: Report) -> Iterator[str]:
    by_obstacle = defaultdict(list)
    for part, obstacle in dict.fromkeys(report):
        by_obstacle[obstacle].append(part)
    if None in by_obstacle:
        yield f"fused as {'; '.join(by_obstacle.pop(None))}"
    for obstacle, parts in by_obstacle.items():
        yield f"not fused ({'; '.join(parts)}), as {obstacle}"


def _why_not_fused(module: nn.Module) -> str:
    try:
        fused_class_of(module)
    except Unprovable as reason:
        return str(reason)
    return _NOT_CONVERTED


def _is_missed(module: nn.Module) -> bool:
    """Whether a reader would look for it among the fused modules."""
    if not is_candidate(module):
        return False
    has_norm = any(map(may_be_a_norm, module.children()))
    is_block = has_norm and sum(own_layers(child) > 0 for child in module.children()) > 1
    return not module._modules or is_block or own_layers(module) > 1 or head_of(module) is not None


def _without_adapters(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """An adapter's parts go with its wrapper."""
    parts = tuple(f"{name}.lora_" for name, module in model.named_modules() if is_lora(module))
    return [(name, module) for name, module in model.named_modules() if not name.startswith(parts)]


def outcomes_of(model: nn.Module, reasons: dict[str, str] | None = None) -> dict[str, list[str]]:
    """The modules that have each outcome. `convert` gives the reasons that it has just found."""
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    for name, module in _without_adapters(model):
        reason = (reasons or {}).get(name)
        if whole := vars(module).get(NOT_QUANTIZED):
            outcomes[f"not quantised, as {whole}"].append(name)
        if is_layer(module):
            is_converted = classes.reverted_class(module) is not type(module)
            why = None if is_converted else reason or conversion_obstacle(module) or _NOT_CONVERTED
            why = why or replacement_of_forward(module)
            outcomes[f"skipped, as {why}" if why else _of_converted(module)].append(name)
        elif is_lora(module):
            if obstacle := layer_obstacle(module):
                outcomes[f"left to PEFT, as it {obstacle}"].append(name)
        elif experts.has_experts(module):
            for outcome in _outcomes(encoded_experts.report(module)):
                outcomes[outcome].append(name)
        elif isinstance(module, classes.Converted) and module._fusion is not None:
            for outcome in _of_fused(module):
                outcomes[outcome].append(name)
        elif _is_missed(module) and (reason or reasons is None):
            outcomes[f"not fused, as {reason or _why_not_fused(module)}"].append(name)
    return dict(sorted(outcomes.items(), key=lambda item: item[0].split()[0]))


def _without_kernels(model: nn.Module) -> dict[str, list[str]]:
    """The layers whose weights have no kernel for now. If that is all of them, the model."""
    layers = [(name, module) for name, module in _without_adapters(model) if is_layer(module)]
    found = defaultdict(list)
    for name, layer in layers:
        weight = layer._parameters.get("weight")
        if (encoding := encoding_of(layer)) and not encoding.obstacle(layer):
            weight = encoding.weight_of(layer)[0].new_empty(0, dtype=torch.bfloat16)
        # FSDP2 gathers a DTensor before the call, and `linear` runs on tensor parallelism's shards.
        if (
            weight is not None
            and type(weight).__name__ != "DTensor"
            and (why := fallback_reason(weight))
        ):
            found[f"unfused on torch's ops, as {why.replace('the input', 'the weight')}"].append(
                name
            )
    return {why: [""] if len(names) == len(layers) else names for why, names in found.items()}


def _other_tools(model: nn.Module) -> Iterator[str]:
    """Advice on those that give no sign of a clash with `convert`."""
    layers = [layer for _, layer in _without_adapters(model) if classes.is_converted_layer(layer)]
    if not layers:
        return
    for name, error in failures.items():
        yield f"without torchlass's support for {name}, as this release of it differs ({error})"
    patches = {
        "F.linear": nn.functional.linear is not stock_linear,
        "nn.Linear.forward": getattr(nn.Linear.forward, "__globals__", None)
        is not vars(nn.modules.linear),
    }
    for name in filter(patches.get, patches):
        yield f"not reached by the patch of {name}; revert the layers that need it"
    weights = [layer._parameters.get("weight") for layer in layers]
    if any(w is not None and w.is_cpu and w.dtype is torch.float32 for w in weights):
        yield "passed over by quantize_dynamic; revert it first if you use that"
    if "liger_kernel" in map(replacing_library, model.modules()):
        yield "patched by Liger, whose code runs instead of the fusions; use only one of the two"


def explain(model: nn.Module) -> Explanation:
    """What runs fused right now, what does not, and why. It prints as a table.

    Each row has an `outcome`, and the names of the `modules` that have it.
    """
    check_model("explain", model)
    advice = {line: [""] for line in _other_tools(model)}
    rows = _without_kernels(model) | advice | outcomes_of(model)
    return Explanation(Row(*item) for item in rows.items())
