"""linear on DTensors: the kernels run on each rank's shards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._runtime.activations import torch_activation
from .._spec.config import Config
from .shards import Layout, from_local, to_local


@dataclass(frozen=True)
class _Rule:
    """Along one dimension of the mesh, each tensor's placement and then its gradient's."""

    input: tuple[Placement, Placement]
    weight: tuple[Placement, Placement]
    bias: tuple[Placement, Placement]
    output: tuple[Placement, Placement]


def _rule(input: Placement, weight: Placement, last: int) -> _Rule:
    whole, columns = (Replicate(), Replicate()), (Shard(last), Shard(last))
    shared, summed = (Replicate(), Partial()), (Partial(), Replicate())
    if weight.is_shard(0):
        return _Rule(shared, (weight, weight), (weight, weight), columns)
    if weight.is_shard(1):
        return _Rule(columns, (weight, weight), summed, summed)
    if type(input) is Shard and input.dim != last:
        return _Rule((input, input), shared, shared, (input, input))
    return _Rule(whole, whole, whole, whole)


def can_shard(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (isinstance(input, DTensor) and isinstance(weight, DTensor)):
        return False
    if bias is not None and not (isinstance(bias, DTensor) and bias.shape == weight.shape[:1]):
        return False
    return (
        weight.dim() == 2
        and input.shape[-1:] == weight.shape[1:]
        and input.device_mesh == weight.device_mesh
        and all(type(placement) in (Shard, Replicate) for placement in weight.placements)
    )


def sharded_linear(
    linear: Callable[..., Tensor],
    input: Any,
    weight: Any,
    bias: Any,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    config: Config | None,
) -> Tensor:
    """`linear` is what runs on the shards."""
    mesh = weight.device_mesh
    rules = [
        _rule(of_input, of_weight, input.dim() - 1)
        for of_input, of_weight in zip(input.placements, weight.placements, strict=True)
    ]
    # Shards may be uneven, so the whole shape cannot be inferred from this one.
    shape = torch.Size((*input.shape[:-1], weight.size(0)))
    output = Layout.of(mesh, shape, [rule.output for rule in rules])
    is_summed = any(placement.is_partial() for placement in output.placements)

    def local(tensor: Any, pairs: Any) -> Any:
        return None if tensor is None else to_local(tensor, Layout.of(mesh, tensor.shape, pairs))

    product = linear(
        local(input, [rule.input for rule in rules]),
        local(weight, [rule.weight for rule in rules]),
        local(bias, [rule.bias for rule in rules]),
        activation=None if is_summed else activation,
        out_dtype=out_dtype,
        config=config,
    )
    result = from_local(product, output)
    if is_summed and activation is not None:
        reduced = Layout.of(mesh, shape, [(grad, grad) for grad in output.grad_placements])
        result = from_local(torch_activation(activation)(to_local(result, reduced)), reduced)
    return result if residual is None else result + residual
