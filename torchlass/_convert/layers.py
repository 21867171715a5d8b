"""Which modules are linear layers."""

from typing import Any

from torch import nn

from .classes import is_converted_layer, layer_kinds
from .registry import ask


def is_layer(module: Any) -> bool:
    """Of a kind that can be converted, whether or not it was."""
    return isinstance(module, tuple(layer_kinds()))


def is_wrapper(module: Any) -> bool:
    """Another library's module around a layer, such as one that adds an adapter."""
    return isinstance(module, nn.Module) and bool(ask(lambda library: library.wraps_layer(module)))


def is_layer_or_wrapper(module: Any) -> bool:
    return isinstance(module, nn.Module) and (is_layer(module) or is_wrapper(module))


def is_fusable_layer(module: Any) -> bool:
    """Whether a step may take its place. A wrapper's state decides that for each plan."""
    return is_converted_layer(module) or is_wrapper(module)


def sizes_of(layer: Any) -> tuple[int, int]:
    """Its outputs and inputs. A sharded weight may have another shape."""
    kind = next(kind for stock, kind in layer_kinds().items() if isinstance(layer, stock))
    return getattr(layer, kind.outputs), getattr(layer, kind.inputs)
