"""A block's GEMMs, for layers whose weight is a tensor or is encoded, as in FP8.

An encoded weight has a tensor's `size`, `split` and `requires_grad`, and `decoded(dtype)` makes it
one. Its `project` and `feed_forward` run layers of its kind that have no adapter, or return None.
So do `project_normed` and `feed_forward_normed`, which it has if it can join a norm.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime.routing import fallback_reason
from . import feed_forward as plain_mlp
from . import linears, normed
from .frozen import decoded_linear
from .layers import Layer
from .norm import Norm


def _are_tensors(layers: Sequence[Layer]) -> bool:
    return all([isinstance(layer.weight, Tensor) for layer in layers])


def _are_alike(layers: Sequence[Layer]) -> bool:
    kind = type(layers[0].weight)
    return all(type(layer.weight) is kind and layer.down is None for layer in layers)


def project(
    input: Tensor, layers: Sequence[Any], residual: Tensor | None = None, forks: bool = False
) -> Any:
    """See `linears.project`. An adapter's result becomes its layer's residual."""
    if _are_tensors(layers):
        return linears.project(input, layers, residual, forks)
    if _are_alike(layers):
        outputs = layers[0].weight.project(input, layers, residual, forks)
        return outputs or [decoded_linear(input, layer, residual) for layer in layers]
    return [
        project(input, [Layer(layer.weight, layer.bias)], layer.adapter(input, residual))[0]
        for layer in layers
    ]


def run_layer(input: Tensor, layer: Layer) -> Tensor:
    """For an encoded weight whose first field is a tensor, and for any input."""
    if fallback_reason(input, layer.weight[0], layer.bias):
        return decoded_linear(input, layer)
    output: Tensor = project(input, [layer])[0]
    return output


def hidden_of(input: Tensor, first: Sequence[Layer], activation: str) -> Tensor:
    if _are_tensors(first):
        return plain_mlp.hidden_of(input, first, activation)
    return plain_mlp.activated(activation, project(input, first))


def feed_forward(
    input: Tensor,
    first: Sequence[Layer],
    last: Any,
    activation: str,
    residual: Tensor | None = None,
    forks: bool = False,
) -> Any:
    layers = [*first, last]
    if _are_tensors(layers):
        return plain_mlp.feed_forward(input, first, last, activation, residual, forks)
    if _are_alike(layers) and (
        outputs := last.weight.feed_forward(input, layers, activation, residual, forks)
    ):
        return outputs
    return project(hidden_of(input, first, activation), [last], residual)


def _run_joined(
    name: str, input: Tensor, norm: Norm, layers: Sequence[Layer], *settings: Any
) -> Any:
    runner = normed if _are_tensors(layers) else layers[0].weight if _are_alike(layers) else None
    run = getattr(runner, name, None)
    return run and run(input, norm, layers, *settings)


def project_normed(input: Tensor, norm: Norm, layers: Sequence[Layer]) -> Any:
    """The layers' outputs after a norm that has a kernel. An alias of the input may follow.

    This is for eager mode. The layers have no adapter, and multiply in the norm's dtype.
    """
    if outputs := _run_joined("project_normed", input, norm, layers):
        return outputs
    result, alias = norm.fork(input)
    return [*project(result, layers), alias]


def feed_forward_normed(
    input: Tensor, norm: Norm, layers: Sequence[Layer], activation: str, adds_input: bool
) -> Any:
    """Likewise for an MLP, whose last GEMM may add the input."""
    if outputs := _run_joined("feed_forward_normed", input, norm, layers, activation, adds_input):
        return outputs
    result, alias = norm.fork(input)
    residual = alias if adds_input else None
    return [*feed_forward(result, layers[:-1], layers[-1], activation, residual), alias]
