"""Which layers `convert` marks to run in FP8."""

from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .._nn.fp8_selection import FEWEST_TOKENS, MARK
from .._plan.device import has_fp8_gemms
from .assumptions import Assumptions
from .classes import Converted, encoding_of, is_converted_layer, stock_class
from .layers import is_layer, sizes_of
from .plan import reading_of
from .registry import LIBRARIES
from .rules.layers import Layers

# Rounding costs in proportion to a layer's inputs plus outputs, and FP8 saves in proportion to
# their product. Under this ratio of the two, what is left does not repay the host's extra launches.
# Routers are always under it.
LEAST_GAIN = 1024
_REASON = "_not_in_fp8_as"


def _joint_outputs(model: nn.Module) -> dict[nn.Module, int]:
    """For layers that share an input, the sum of their outputs: they round that input once."""
    found: dict[nn.Module, int] = {}
    for module in model.modules():
        if not isinstance(module, Converted) or module._options is None:
            continue
        reading = reading_of(module, module._options)
        modules = Assumptions(module, reading.scope).modules
        for node in reading.steps():
            step = getattr(node.step, "layers", node.step)
            if isinstance(step, Layers) and not step.activation:
                # A wrapper's first layer is the one that it wraps.
                layers = [next(filter(is_layer, modules[x].modules())) for x in step.first]
                total = sum(sizes_of(layer)[0] for layer in layers)
                found |= {layer: max(total, found.get(layer, 0)) for layer in layers}
    return found


def _obstacles(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each converted layer with a plain weight, why it is to stay in 16 bits, if it is."""
    heads, joint = (
        {head for each in LIBRARIES for head in each.output_layers(model)},
        _joint_outputs(model),
    )
    found: dict[nn.Module, str | None] = {}
    for layer in model.modules():
        if is_converted_layer(layer) and encoding_of(layer) is None:
            outputs, inputs = sizes_of(layer)
            outputs = joint.get(layer, outputs)
            is_small = outputs * inputs < LEAST_GAIN * (outputs + inputs)
            why = "it is too small to gain" if is_small else None
            if stock_class(type(layer)) is NonDynamicallyQuantizableLinear:
                why = "torch's attention reads its weight"
            found[layer] = "it is the output head" if layer in heads else why
    return found


def mark(model: nn.Module) -> bool:
    """Marks the layers that gain from FP8, and returns whether there are any.

    The others get the reason why not, for `explain`.
    """
    obstacles = _obstacles(model)
    for layer, obstacle in obstacles.items():
        vars(layer)[_REASON if obstacle else MARK] = obstacle or True
    return not all(obstacles.values())


def unmark(module: nn.Module) -> None:
    for name in (MARK, _REASON):
        vars(module).pop(name, None)


def outcome(layer: Any) -> str:
    """What `explain` says of a converted layer with a plain weight."""
    reason = vars(layer).get(_REASON)
    if MARK in vars(layer):
        if has_fp8_gemms(layer.weight.get_device()):
            return f"converted, in FP8 from {FEWEST_TOKENS} tokens on"
        reason = "that needs a GPU of compute capability 9.0"
    return f"converted, but not in FP8, as {reason}" if reason else "converted"
