"""linear_cross_entropy."""

import math

import torch
from torch import Tensor

from ..._runtime.routing import fallback_reason
from ..linear import linear
from .head import Head
from .objective import Settings
from .operators import head_loss


def _check_shapes(head: Head, target: Tensor, class_weights: Tensor | None) -> None:
    input, weight, bias = head
    if weight.dim() != 2 or input.dim() == 0 or input.size(-1) != weight.size(1):
        raise RuntimeError(
            "torchlass: the input must be [..., features] and linear_weight [classes, features], "
            f"but they have shapes {list(input.shape)} and {list(weight.shape)}"
        )
    if target.dtype not in (torch.int64, torch.uint8) or target.shape != input.shape[:-1]:
        raise RuntimeError(
            f"torchlass: the target must be int64 class indices of shape {list(input.shape[:-1])}, "
            f"but is {target.dtype} of shape {list(target.shape)}"
        )
    for name, vector in (("linear_bias", bias), ("weight", class_weights)):
        if vector is not None and vector.shape != weight.shape[:1]:
            raise RuntimeError(
                f"torchlass: {name} must have shape [{weight.size(0)}], with one value for each "
                f"class, but has {list(vector.shape)}"
            )
    if class_weights is not None and class_weights.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("torchlass: the class weights get no gradient, but weight requires one")


def _check_options(reduction: str, smoothing: float, scale: float, cap: float | None) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"torchlass: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if isinstance(scale, Tensor) or isinstance(cap, Tensor):
        raise TypeError("torchlass: logit_scale and softcap must be numbers, and get no gradient")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"torchlass: label_smoothing must be from 0 to 1, got {smoothing}")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"torchlass: softcap must be positive and finite, or None, got {cap}")


def _check_agreement(head: Head, settings: Settings) -> None:
    input = head.input
    layer = [("linear_weight", head.weight), ("linear_bias", head.bias)]
    for name, tensor in [*layer, ("target", settings.target), ("weight", settings.class_weights)]:
        if tensor is not None and tensor.device != input.device:
            raise RuntimeError(
                f"torchlass: all tensors must be on the same device, but the input is on "
                f"{input.device} and {name} is on {tensor.device}"
            )
    for name, tensor in layer:
        if tensor is not None and tensor.dtype != input.dtype:
            raise RuntimeError(
                f"torchlass: {name} must have the input's dtype {input.dtype}, but has "
                f"{tensor.dtype}"
            )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The float32 cross-entropy of an output layer's logits, which are never all in memory.

    The logits are `z = (input @ linear_weight.T + linear_bias) * logit_scale`, and then
    `softcap * tanh(z / softcap)` if that is given. The other arguments are `F.cross_entropy`'s.

    Args:
        target: A class index for each of the input's rows, in the shape of its leading dimensions.
        ignore_index: None stands for -100.
    """
    _check_shapes(Head(input, linear_weight, linear_bias), target, weight)
    _check_options(reduction, label_smoothing, logit_scale, softcap)
    head = Head(input.reshape(target.numel(), input.size(-1)), linear_weight, linear_bias)
    settings = Settings(
        target.reshape(-1).long(),
        weight,
        -100 if ignore_index is None else ignore_index,
        float(label_smoothing),
        float(logit_scale),
        float(softcap or 0),
    )
    is_empty = input.numel() == 0 or linear_weight.numel() == 0
    if fallback_reason(input, linear_weight, linear_bias, target, weight) or is_empty:
        loss = settings.in_torch(linear(*head), reduction)
    else:
        device = input.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            bias = None if linear_bias is None else linear_bias.to(dtype)
            head = Head(head.input.to(dtype), linear_weight.to(dtype), bias)
        _check_agreement(head, settings)
        if weight is not None:
            settings = settings._replace(class_weights=weight.float())
        if head.has_few_classes():
            losses = settings.in_torch(linear(*head, out_dtype=torch.float32), "none")
            loss = settings.reduce(losses, reduction)
        else:
            loss = head_loss(head, settings, reduction)
    return loss.view(target.shape) if reduction == "none" else loss
