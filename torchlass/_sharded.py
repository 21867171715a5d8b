"""linear on DTensors: the kernels run on each rank's shards."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ._activations import torch_activation
from ._config import Config
from ._functional import linear


@dataclass(frozen=True)
class _Rule:
    """The placements along one dimension of the mesh."""

    input: Placement
    input_grad: Placement
    weight_grad: Placement
    bias: Placement
    bias_grad: Placement
    output: Placement


def _rule(input: Placement, weight: Placement, last: int) -> _Rule:
    if weight.is_shard(0):
        return _Rule(Replicate(), Partial(), weight, Shard(0), Shard(0), Shard(last))
    if weight.is_shard(1):
        return _Rule(Shard(last), Shard(last), weight, Replicate(), Replicate(), Partial())
    if type(input) is Shard and input.dim != last:
        return _Rule(input, input, Partial(), Replicate(), Partial(), input)
    return _Rule(Replicate(), Replicate(), weight, Replicate(), Replicate(), Replicate())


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


def _local(tensor: Any, placements: list[Placement], grad_placements: list[Placement]) -> Tensor:
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    local: Tensor = tensor.to_local(grad_placements=grad_placements)
    return local


def sharded_linear(
    input: Any,
    weight: Any,
    bias: Any,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    config: Config | None,
) -> Tensor:
    mesh = weight.device_mesh
    rules = [
        _rule(of_input, of_weight, input.dim() - 1)
        for of_input, of_weight in zip(input.placements, weight.placements, strict=True)
    ]
    placements = [rule.output for rule in rules]
    summed_dims = [dim for dim, placement in enumerate(placements) if placement.is_partial()]

    if bias is not None:
        bias = _local(bias, [rule.bias for rule in rules], [rule.bias_grad for rule in rules])
        # One rank adds the bias. The others add zeros, and still get its gradient.
        if any(mesh.get_local_rank(dim) > 0 for dim in summed_dims):
            # An infinity stays, since subtracting it would give NaN.
            bias = bias - bias.detach().nan_to_num(posinf=0, neginf=0)
    local = linear(
        _local(input, [rule.input for rule in rules], [rule.input_grad for rule in rules]),
        _local(weight, list(weight.placements), [rule.weight_grad for rule in rules]),
        bias,
        activation=None if summed_dims else activation,
        out_dtype=out_dtype,
        config=config,
    )

    # Shards may be uneven, so the whole shape cannot be inferred from this one.
    shape = (*input.shape[:-1], weight.size(0))
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    sharded = DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )
    result: Tensor = sharded
    if summed_dims and activation is not None:
        reduced = [Replicate() if placement.is_partial() else placement for placement in placements]
        result = torch_activation(activation)(sharded.redistribute(placements=reduced))
    return result if residual is None else result + residual
