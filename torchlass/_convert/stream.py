"""The residual stream, as a block hands it to the fused child that may add to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.block.encoded import feed_forward, hidden_of, project
from .._ops.block.layers import Layer
from .._ops.block.nodes import autocast_dtype
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import is_plain
from .guards import is_idle
from .layers import drops_input, layers_of

# The keyword by which a fused forward gets it.
STREAM = "torchlass_stream"


class Stream:
    """A child that reads `value` may replace it with an alias, to sum the two gradients itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # Whether the child may add `value` to its result, and whether it has.
        self.wants_sum = self.is_added = False
        # The child may get `value` in place of its norm, and then here its first layers' outputs.
        self.skips_norm = self.is_rotated = False
        self.projected: list[Any] | None = None

    def take_residual(self, input: Tensor, layer: Layer, later: Sequence[Any]) -> Tensor | None:
        """The value, if this layer's GEMM may add it. `later` are the modules that follow that."""
        value = self.value
        if not self.wants_sum or (later and not as_in_forward(None, all(map(is_idle, later)))):
            return None
        self.is_added = (
            is_plain(value)
            and value.layout is torch.strided
            and value.shape == (*input.shape[:-1], layer.weight.size(0))
            and value.dtype in (autocast_dtype(input) or input.dtype, torch.float32)
            and value.get_device() == input.get_device()
        )
        residual: Tensor | None = value if self.is_added else None
        return residual

    def take_projected(self) -> Any:
        """Once, since the stream outlives them."""
        outputs, self.projected = self.projected, None
        return outputs

    def keep_alias(self, outputs: Any, count: int) -> Any:
        if len(outputs) > count:
            self.value = outputs[count]
        return outputs[:count]


class Hidden(NamedTuple):
    """An MLP's hidden layer that is yet to be computed, so that it can join the last layer."""

    input: Tensor
    first: list[Layer]
    activation: str


def run_first_layers(input: Tensor, layers: list[Layer], stream: Stream | None) -> Any:
    if stream is None or stream.value is not input:
        return project(input, layers)
    return stream.keep_alias(project(input, layers, forks=True), len(layers))


def run_last_layer(module: Any, input: Any, stream: Stream | None, later: Sequence[Any]) -> Any:
    """`module(input)`, plus the stream if that can be done in the same GEMM."""
    if isinstance(input, Hidden):
        can_join = as_in_forward(module, not drops_input(module))
        if can_join and (layers := layers_of([module], input.input)):
            return _run_mlp(input, layers[0], stream, later)
        input = hidden_of(*input)
    layers = layers_of([module], input)
    if layers is None:
        return module(input)
    if stream is None or (residual := stream.take_residual(input, layers[0], later)) is None:
        return project(input, layers)[0]
    return project(input, layers, residual)[0]


def _run_mlp(hidden: Hidden, last: Layer, stream: Stream | None, later: Sequence[Any]) -> Any:
    input, first, activation = hidden
    if stream is None:
        return feed_forward(input, first, last, activation)[0]
    residual = stream.take_residual(input, last, later)
    forks = residual is None and stream.value is input
    return stream.keep_alias(feed_forward(input, first, last, activation, residual, forks), 1)[0]
