"""Which layers `convert` marks to run in FP8."""

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .._ops.fp8.selection import FEWEST_TOKENS, MARK
from .block.attention import SharedInput
from .classes import is_converted_layer, stock_class
from .encodings import encoding_of
from .guards import fusion_of
from .heads import heads_of, sizes_of
from .layers import base_of, is_layer

# Rounding costs in proportion to a layer's inputs plus outputs, and FP8 saves in proportion to
# their product. Under this ratio of the two, what is left does not repay the host's extra launches.
# Routers are always under it.
LEAST_GAIN = 1024
_REASON = "_not_in_fp8_as"


def _joint_outputs(model: nn.Module) -> dict[nn.Module, int]:
    """Layers that share their input also share its rounding."""
    found: dict[nn.Module, int] = {}
    for module in model.modules():
        for step in getattr(fusion_of(module), "steps", ()):
            if isinstance(step, SharedInput):
                layers = [base_of(getattr(module, name)) for name in step.names]
                if all(map(is_layer, layers)):
                    found |= dict.fromkeys(layers, sum(sizes_of(layer)[0] for layer in layers))
    return found


def _obstacles(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each converted layer with a plain weight, why it is to stay in 16 bits, if it is."""
    heads, joint = set(heads_of(model)), _joint_outputs(model)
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


def mark(model: nn.Module) -> None:
    """Those that are left out note why, for `explain`."""
    for layer, obstacle in _obstacles(model).items():
        vars(layer)[_REASON if obstacle else MARK] = obstacle or True


def unmark(module: nn.Module) -> None:
    for name in (MARK, _REASON):
        vars(module).pop(name, None)


def outcome(layer: nn.Module) -> str:
    """Of a layer that is converted."""
    if MARK in vars(layer):
        return f"converted, in FP8 from {FEWEST_TOKENS} tokens on"
    reason = vars(layer).get(_REASON)
    return f"converted, but not in FP8, as {reason}" if reason else "converted"
