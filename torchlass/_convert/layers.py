"""Which modules are linear layers."""

from typing import Any

from torch import nn

from .classes import is_converted_layer, layer_kinds
from .registry import ask


def is_layer(module: Any) -> bool:
    """Whether it is a linear layer of a known kind, converted or not."""
    return isinstance(module, tuple(layer_kinds()))


def is_wrapper(module: Any) -> bool:
    """Whether it is another library's module around a layer, such as one that adds an adapter."""
    return isinstance(module, nn.Module) and bool(ask(lambda library: library.wraps_layer(module)))


def is_layer_or_wrapper(module: Any) -> bool:
    return isinstance(module, nn.Module) and (is_layer(module) or is_wrapper(module))


def is_fusable_layer(module: Any) -> bool:
    """Whether a step may take its place. A wrapper's state decides that for each plan."""
    return is_converted_layer(module) or is_wrapper(module)


def sizes_of(layer: Any) -> tuple[int, int]:
    """A layer's numbers of outputs and inputs, from attributes, since its weight may be sharded."""
    kind = next(kind for stock, kind in layer_kinds().items() if isinstance(layer, stock))
    return getattr(layer, kind.outputs), getattr(layer, kind.inputs)
