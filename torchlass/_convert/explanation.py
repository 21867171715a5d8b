"""explain: what runs fused right now, what does not, and why."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._nn.packed_module import NOT_QUANTIZED
from .._ops.block.nodes import autocast_dtype
from .._plan import to_torch
from .._plan.device import describe_device
from .._runtime import flags
from .._runtime.import_hook import failures
from .._runtime.routing import kernel_obstacle
from . import classes, fp8, patches
from .assumptions import Assumptions
from .candidates import conversion_obstacle, is_candidate, options_for, planning_obstacle
from .layers import is_layer, is_layer_or_wrapper, sizes_of
from .padding.finding import stacks_in
from .plan import Reading, make_plan, reading_of
from .registry import LIBRARIES, Report
from .report import arithmetic_left, report_of
from .wrapping import replacement_of_forward

_NOT_CONVERTED = "convert has not been applied to it"
_SKIPPING_PADDING = "blocks that skip padding"
# A module without children that has one of these is probably a norm.
_REDUCTIONS = {"mean", "var", "std", "norm", "rsqrt", "normalize", "layer_norm", "rms_norm"}


class Row(NamedTuple):
    outcome: str
    modules: list[str]


class Explanation(list[Row]):
    def summary(self) -> str:
        def count(*starts: str) -> int:
            return len({name for x, names in self if x.startswith(starts) for name in names})

        converted, left = count("converted"), count("not fused", "left")
        words = [f"{converted} of {converted + count('skipped')} layers are converted."]
        words.append(
            f"Modules with something fused: {count('fused')}; with something left: {left}."
        )
        if count("unfused"):
            words.append("Weights that have no kernel run on torch's ops.")
        if count("multiplied"):
            words.append("Large GEMMs go to torch.")
        return " ".join(words)

    def __str__(self) -> str:
        rows = []
        for outcome, names in self:
            groups = listing(names)
            is_long = outcome.startswith("converted") and " as " not in outcome and len(groups) > 1
            groups = [f"{len(names)} layers"] if is_long else groups
            rows += [(group, outcome) for group in groups]
        width = max((len(group) for group, _ in rows), default=0)
        lines = [f"{group:{width}}  {outcome}" for group, outcome in rows]
        return "\n".join([self.summary(), *lines])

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
    """Groups names that differ only in their numbers, as in `layers.*.mlp (32)`."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\b\d+\b", "*", name)].append(name or "the model")
    return [
        group[0] if len(group) == 1 else f"{pattern} ({len(group)})"
        for pattern, group in groups.items()
    ]


def _outcomes(report: Report) -> Iterator[str]:
    by_obstacle = defaultdict(list)
    for part, obstacle in dict.fromkeys(report):
        by_obstacle[obstacle].append(part)
    yield from (f"fused as {part}" for part in by_obstacle.pop(None, ()))
    for obstacle, parts in by_obstacle.items():
        yield f"not fused ({'; '.join(parts)}), as {obstacle}"


def _of_layer(layer: nn.Module, reason: str | None) -> str:
    if classes.reverted_class(layer) is type(layer):
        return f"skipped, as {reason or conversion_obstacle(layer) or _NOT_CONVERTED}"
    encoding = classes.encoding_of(layer)
    if why := replacement_of_forward(layer) or (
        encoding and encoding.obstacle and encoding.obstacle(layer)
    ):
        return f"skipped, as {why}"
    return f"converted, in {encoding.describe(layer)}" if encoding else fp8.outcome(layer)


def _of_planned(module: Any, gathers: bool, covered: set[nn.Module]) -> Iterator[str]:
    """The outcomes of a module that has a plan. Adds the children that it inlines to `covered`."""
    kind = type(module)
    if replacement := replacement_of_forward(module):
        yield f"not fused, as {replacement}"
    elif classes.stock_forward(kind) is not kind._stock_class.forward:
        yield "not fused, as its class's forward has been replaced"
    else:
        plan = make_plan(module, module._options, gathers)
        if plan.options.skips_padding and not (plan.options.has_head or plan.reading.gains):
            return
        if plan.launches:
            modules = Assumptions(module, plan.reading.scope).modules
            covered.update(modules[child] for child in plan.reading.inlined)
        yield from _outcomes(report_of(plan))
        if why := plan.reading.obstacle or plan.reading.loss_obstacle:
            yield f"not fused, as {why}"
        elif not module._options.has_head and (plan.launches or not plan.obstacles):
            for path, line in arithmetic_left(plan.reading):
                yield f"left to torch: `{line}`" + f" in {'.'.join(path)}" * bool(path)


def _own_arithmetic(reading: Reading) -> list[str]:
    """The lines of unfused arithmetic in the module's own code. Children get their own rows."""
    return [line for path, line in arithmetic_left(reading) if not path]


def _looks_fusable(module: nn.Module, reading: Reading) -> bool:
    """Whether a user would expect it to be fused: a norm, an MLP, attention or a block."""
    ops = {node.op for node in reading.body.each()} if reading.body else set()
    if not module._modules:
        return bool(ops & _REDUCTIONS) or "Norm" in type(module).__name__
    if sum(map(is_layer_or_wrapper, module.children())) > 1:
        return True
    is_block = sum(any(map(is_layer, child.children())) for child in module.children()) > 1
    return is_block and (not ops or bool(_own_arithmetic(reading)))


def _of_unplanned(module: nn.Module) -> Iterator[str]:
    options = options_for(module)
    reading = reading_of(module, options)
    if not (reading.gains or options.has_head or _looks_fusable(module, reading)):
        return
    if why := planning_obstacle(module) or reading.obstacle or reading.loss_obstacle:
        yield f"not fused, as {why}"
    elif reading.gains:
        yield f"not fused, as {_NOT_CONVERTED}"
    elif any(is_layer(x) and classes.reverted_class(x) is type(x) for x in module.children()):
        yield "not fused, as a layer of it is not converted"
    else:
        yield from (f"not fused, as no rule matches `{x}`" for x in _own_arithmetic(reading)[-1:])


def _listed_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The named modules, without those inside a wrapper, such as an adapter's matrices."""
    modules = list(model.named_modules())
    parts = {part for _, module in modules for each in LIBRARIES for part in each.own_parts(module)}
    return [(name, module) for name, module in modules if module not in parts]


def outcomes_of(model: nn.Module, reasons: dict[str, str] | None = None) -> dict[str, list[str]]:
    """The modules that have each outcome. `convert` gives the reasons that only it knows."""
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    covered: set[nn.Module] = set()
    gathers = any(classes.class_owner(module) == "FSDP2" for module in model.modules())
    stacks = {stack.module: stack for stack in stacks_in(model) if stack.is_asked}
    for name, module in _listed_modules(model):
        found = [f"not quantised, as {why}" for why in [vars(module).get(NOT_QUANTIZED)] if why]
        if stack := stacks.get(module):
            found += _outcomes(iter([(_SKIPPING_PADDING, stack.present_obstacle())]))
        elif is_layer(module):
            found.append(_of_layer(module, (reasons or {}).get(name)))
        elif not is_candidate(module):
            found += _outcomes(
                part for each in LIBRARIES if each.manages(module) for part in each.report(module)
            )
        elif module not in covered:
            is_planned = isinstance(module, classes.Converted)
            found += _of_planned(module, gathers, covered) if is_planned else _of_unplanned(module)
        for outcome in found:
            outcomes[outcome].append(name)
    return dict(sorted(outcomes.items(), key=lambda item: _rank(item[0])))


def _rank(outcome: str) -> int:
    return 0 if outcome.startswith("converted") else 1 if outcome.startswith("fused") else 2


def _kind_of_weight(layer: nn.Module) -> Iterator[tuple[torch.device, torch.dtype]]:
    """Its device, and the dtype in which it is multiplied, if the layer has a parameter."""
    for weight in itertools.islice(layer.parameters(), 1):
        is_encoded = classes.encoding_of(layer) is not None
        yield (
            weight.device,
            autocast_dtype(weight) or (torch.bfloat16 if is_encoded else weight.dtype),
        )


def _without_kernels(model: nn.Module) -> dict[str, list[str]]:
    """The layers whose weights have no kernel for now. If that is all of them, the model."""
    layers = [(name, module) for name, module in _listed_modules(model) if is_layer(module)]
    found = defaultdict(list)
    for name, layer in layers:
        for device, dtype in _kind_of_weight(layer):
            if why := kernel_obstacle(device, dtype):
                why = why.replace("the input", "the weight")
                found[f"unfused on torch's ops, as {why}"].append(name)
    return {why: [""] if len(names) == len(layers) else names for why, names in found.items()}


def _multiplied_by_torch(model: nn.Module) -> dict[str, list[str]]:
    """The layers with plain weights whose large GEMMs go to torch on their card."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    if flags.current.batch_invariant or not torch.cuda.is_available():
        return found
    for name, layer in _listed_modules(model):
        if not classes.is_converted_layer(layer) or classes.encoding_of(layer):
            continue
        for device, dtype in _kind_of_weight(layer):
            if device.type != "cuda" or kernel_obstacle(device, dtype):
                continue
            card = describe_device(device.index)
            if tokens := to_torch.fewest_tokens(*sizes_of(layer), dtype, card):
                why = to_torch.slowness(card)
                found[f"multiplied by torch from about {tokens} tokens on, as {why}"].append(name)
    return found


def _other_tools(model: nn.Module) -> Iterator[str]:
    """Advice on other tools that clash with `convert` and would not say so themselves."""
    layers = [layer for _, layer in _listed_modules(model) if classes.is_converted_layer(layer)]
    if not layers:
        return
    for name, error in failures.items():
        yield f"without torchlass's support for {name}, as this release of it differs ({error})"
    yield from patches.bypassed()
    weights = [layer._parameters.get("weight") for layer in layers]
    if any(w is not None and w.is_cpu and w.dtype is torch.float32 for w in weights):
        yield "passed over by quantize_dynamic; revert it first if you use that"
    for library in LIBRARIES:
        yield from library.advice(model)


def explain(model: nn.Module) -> Explanation:
    """What would run fused if the model were called now, what would not, and why.

    It prints as a summary and a table. Each row has an `outcome`, and the names of the `modules`
    that have it.
    """
    check_model("explain", model)
    advice = {line: [""] for line in _other_tools(model)}
    rows = _without_kernels(model) | advice | outcomes_of(model) | _multiplied_by_torch(model)
    return Explanation(Row(*item) for item in rows.items())
