"""When a layer's weights can stand in for a call of it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._nn.linear import Linear
from .._nn.quantized import QuantizedLinear
from .._ops.block.layers import Layer
from .._ops.block.nodes import autocast_dtype
from .._ops.fp8.selection import MARK, wants_fp8
from .._ops.fp8.weights import RoundedWeight
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import fallback_reason
from . import lora
from .classes import LAYER, conv1d_class, is_converted_layer
from .encodings import encoding_of
from .guards import fusion_of, is_hooked
from .wrapping import moves

_LINEAR_FORWARD = Linear.forward


def is_layer(module: Any) -> bool:
    """Of a kind that can be converted, whether or not it was."""
    return isinstance(module, (nn.Linear, conv1d_class() or nn.Linear))


def base_of(module: Any) -> Any:
    return module.base_layer if type(module) is not Linear and lora.is_lora(module) else module


def is_fusable_layer(module: Any) -> bool:
    return is_converted_layer(base_of(module))


def _base_obstacle(layer: Any) -> str | None:
    is_linear = type(layer) is Linear and Linear.forward is _LINEAR_FORWARD
    if not is_linear and type(layer) is not QuantizedLinear and fusion_of(layer) is not LAYER:
        is_pefts = type(layer).__module__.startswith("peft.")
        return (
            "is a layer of PEFT whose code is not known" if is_pefts else "is not a converted layer"
        )
    if is_hooked(layer):
        return "is hooked"
    if not is_linear and (encoding := encoding_of(layer)):
        return "keeps its own forward" if encoding.obstacle(layer) else None
    parameters = layer._parameters
    return None if "weight" in parameters and "bias" in parameters else "has a computed weight"


def layer_obstacle(module: Any) -> str | None:
    """Why it has to be called, in words that follow its name."""
    base = base_of(module)
    if base is module:
        return _base_obstacle(module)
    return "is hooked" if is_hooked(module) else _base_obstacle(base) or lora.obstacle(module)


def obstacle_among(owner: Any, names: Sequence[str]) -> str | None:
    obstacles = {name: layer_obstacle(getattr(owner, name, None)) for name in names}
    return next((f"{name} {obstacle}" for name, obstacle in obstacles.items() if obstacle), None)


def layers_of(modules: list[Any], input: Tensor) -> list[Layer] | None:
    """None, with nothing run, if any has to be called. Otherwise this runs their dropout."""
    can_skip, are_linear = True, True
    for module in modules:
        is_linear = type(module) is Linear
        can_skip = can_skip and (_base_obstacle if is_linear else layer_obstacle)(module) is None
        are_linear = are_linear and is_linear
    if not as_in_forward(modules[0], can_skip):
        return None
    bases = modules if are_linear else [base_of(module) for module in modules]
    tensors, layers, dtype = [], [], None
    for base in bases:
        # accelerate's hook moves the input.
        if "_hf_hook" in base.__dict__ and moves(base, input):
            return None
        bias = base._parameters["bias"]
        if not are_linear and (encoding := encoding_of(base)):
            weight = encoding.weight_of(base)
            tensors += [weight[0], bias]
        else:
            weight = base._parameters["weight"]
            tensors += [weight, bias]
            dtype = dtype or weight.dtype
            if not are_linear and not isinstance(base, nn.Linear):
                weight = weight.t()
            if MARK in base.__dict__ and wants_fp8(base, input):
                weight = RoundedWeight(weight)
        layers.append(Layer(weight, bias))
    # The layer's own error names what the user has.
    if fallback_reason(input, *tensors) or not (
        dtype in (None, input.dtype) or autocast_dtype(input)
    ):
        return None
    for i, (module, base) in enumerate(() if are_linear else zip(modules, bases, strict=True)):
        if base is not module:
            layers[i] = lora.adapted(module, layers[i], input)
    return layers


def bare_layers_of(modules: list[Any], input: Tensor) -> list[Layer] | None:
    """All must be of one kind. An adapter's wrapper is not asked, as that would run its dropout."""
    kind = type(modules[0])
    for module in modules:
        if type(module) is not kind or (kind is not Linear and kind is not QuantizedLinear):
            return None
    return layers_of(modules, input)


def drops_input(module: Any) -> bool:
    return base_of(module) is not module and lora.drops_input(module)
