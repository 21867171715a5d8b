"""For one token, a branch's last layer also runs the norm that follows it, and adds the stream."""

from typing import Any

from torch import Tensor

from ..._ops.block.decoding import (
    Ending,
    can_fold,
    can_join,
    is_decoding,
    may_choose,
    normed_linears,
)
from ..._ops.block.encoded import hidden_of
from ..._ops.block.norm import Norm
from ..._ops.packed.weight import PackedWeight
from ..layers import bare_layers_of
from ..norms import skippable_norm
from ..stream import Hidden


def closing_norm(module: Any, residual: Tensor) -> Norm | None:
    """For a stream that `is_decoding`. With more rows, a plain GEMM and a pass are quicker."""
    if not may_choose(residual.numel() == residual.size(-1)):
        return None
    norm = skippable_norm(module, residual)
    return norm if norm and norm.weight is not None and can_join(norm, residual) else None


def close(norm: Norm, module: Any, input: Any, residual: Tensor) -> tuple[Any, bool]:
    """`residual + norm(module(input))` and True, or else an input for the module and False."""
    first = input.input if isinstance(input, Hidden) else input
    layers = bare_layers_of([module], first)
    if layers is None or residual.shape != (*first.shape[:-1], layers[0].weight.size(0)):
        return input, False
    if not is_decoding(first) or first.get_device() != residual.get_device():
        return input, False
    if isinstance(input, Hidden):
        input = _computed(input)
    if not can_fold(input, None, layers):
        return input, False
    ending = Ending("", residual, (norm.weight,), norm.eps, norm.weight_offset)
    return normed_linears(input, None, layers, ending)[0], True


def _computed(hidden: Hidden) -> Tensor:
    input, layers, activation = hidden
    kinds = [Tensor if isinstance(x.weight, Tensor) else type(x.weight) for x in layers]
    is_bare = layers[0].down is None and layers[-1].down is None
    if is_bare and kinds in ([Tensor] * 2, [PackedWeight] * 2) and can_fold(input, None, layers):
        return normed_linears(input, None, layers, Ending(activation))[0]
    return hidden_of(*hidden)
