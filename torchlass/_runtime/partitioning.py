"""Tells torch.compile's partitioner that our GEMMs are as costly to recompute as `aten.mm`."""

import functools
from typing import Any

import torch

from .import_hook import extending, when_imported
from .native import binding

_PARTITIONERS = "torch._functorch.partitioners"
# Each one that a forward graph can hold.
_GEMMS = (
    "gemm",
    "gemm_fused",
    "grouped_mm",
    "scaled_gemm",
    "packed_gemm",
    "expert_layer",
    "head_losses",
    "head_losses_and_exponentials",
    "head_loss_and_gradients",
)


def _extend(partitioners: Any) -> None:
    """It takes every operator that is not on a fixed list as free, and has no way to add one."""
    stock = partitioners.get_default_op_list

    @functools.wraps(stock)
    def with_our_gemms(*args: Any, **kwargs: Any) -> Any:
        kinds = stock(*args, **kwargs)
        with extending(_PARTITIONERS):
            kinds.compute_intensive_ops.update(getattr(torch.ops.torchlass, op) for op in _GEMMS)
        return kinds

    partitioners.get_default_op_list = with_our_gemms


if binding is not None:
    when_imported(_PARTITIONERS, _extend)
