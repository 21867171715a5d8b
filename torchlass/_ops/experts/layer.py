"""moe: the whole expert layer after the router."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.activations import torch_activation
from ..._runtime.flags import config_prefix
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..block.nodes import autocast_dtype
from .composed import NO_ADAPTERS, Adapters, Experts, composed_layer
from .flops import register_formulas
from .fused import fused_layer
from .gate import Gate

register_formulas()


def _check(input: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> None:
    if input.dim() != 2 or indices.dim() != 2 or experts.last_weight.dim() != 3:
        raise RuntimeError(
            "torchlass: input and expert_indices must be matrices and down_weight must have 3 "
            f"dimensions, but their shapes are {list(input.shape)}, {list(indices.shape)} and "
            f"{list(experts.last_weight.shape)}"
        )
    (tokens, width), (count, _, hidden) = input.shape, experts.last_weight.shape
    if count == 0:
        raise RuntimeError("torchlass: there must be at least one expert")
    if indices.dtype not in (torch.int64, torch.int32) or not weights.is_floating_point():
        raise RuntimeError(
            "torchlass: expert_indices must be int64 or int32 and expert_weights floating point, "
            f"got {indices.dtype} and {weights.dtype}"
        )
    device, choices = input.device, (tokens, indices.size(1))
    for name, tensor, shape in (
        ("expert_indices", indices, choices),
        ("expert_weights", weights, choices),
        ("gate_up_weight", experts.first_weight, (count, 2 * hidden, width)),
        ("down_weight", experts.last_weight, (count, width, hidden)),
        ("gate_up_bias", experts.first_bias, (count, 2 * hidden)),
        ("down_bias", experts.last_bias, (count, width)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise RuntimeError(
                f"torchlass: {name} must have shape {list(shape)}, but has {list(tensor.shape)}"
            )
        if tensor.device != device:
            raise RuntimeError(
                f"torchlass: the input is on {device}, but {name} is on {tensor.device}"
            )
        if tensor.dtype != input.dtype and not name.startswith("expert"):
            raise RuntimeError(
                f"torchlass: the input is {input.dtype}, but {name} is {tensor.dtype}"
            )


def gated_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    gate: Gate,
    is_transposed: bool = False,
    addends: Sequence[Tensor] = (),
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    """Up to two addends have as many elements as the input. The result has the last one's shape."""
    if (dtype := autocast_dtype(input)) and input.dtype is not torch.float64:
        input, experts = (
            input.to(dtype),
            Experts._make(t if t is None else t.to(dtype) for t in experts),
        )
    usual = experts.transposed() if is_transposed else experts
    _check(input, indices, weights, usual)
    factors = adapters.tensors()
    if (
        not fallback_reason(input, indices, weights, *experts, *factors)
        and input.dtype is not torch.float32
        and all(factor.dtype is input.dtype for factor in factors)
        and weights.dtype in KERNEL_DTYPES
        and input.size(1) % 8 == 0
        and indices.numel() * usual.last_weight.numel() > 0
    ):
        return fused_layer(
            input,
            indices,
            weights,
            experts,
            adapters,
            gate,
            is_transposed,
            config_prefix(),
            addends,
        )
    output = composed_layer(input, indices, weights, usual, gate.in_torch, adapters)
    for addend in addends:
        output = output.view(addend.shape) + addend
    return output


def moe(
    input: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
) -> Tensor:
    """Each token's weighted sum of `down(activation(gate(input)) * up(input))` over its experts.

    Args:
        input: `[tokens, features]`.
        expert_indices, expert_weights: `[tokens, top_k]`. An index that names no expert is skipped.
        gate_up_weight: `[experts, 2 * hidden, features]`, with the gate first.
        down_weight: `[experts, features, hidden]`.
    """
    torch_activation(activation)
    experts = Experts(gate_up_weight, down_weight, gate_up_bias, down_bias)
    return gated_layer(input, expert_indices, expert_weights, experts, Gate(activation))
