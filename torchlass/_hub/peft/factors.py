"""Reads the adapters of PEFT's `ParamWrapper` as a pair of factors for each expert."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._ops.experts.composed import LowRank


def active_names(wrapper: Any) -> list[str]:
    """The adapters that its forward would add to the weight now."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor]:
    """Two matrices for each expert, whose product is added to the weight in its stored layout."""
    count = wrapper.num_experts
    a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
    b = b * wrapper.scaling[name]
    # Before release 0.19, PEFT took every stack of weights for `[experts, inputs, outputs]`.
    is_swapped = getattr(wrapper, "_did_swap_in_out_features", False) or count == 1
    return (b, a) if is_swapped else (a.mT, b.mT)


def joined(adapters: Sequence[LowRank]) -> LowRank:
    """One that has all their ranks."""
    ups, downs = [each.up for each in adapters], [each.down for each in adapters]
    return adapters[0] if len(adapters) == 1 else LowRank(torch.cat(ups, 2), torch.cat(downs, 1))


def low_rank(wrapper: Any, name: str, dtype: torch.dtype) -> LowRank:
    """One adapter, with its rank padded to a multiple of 8 and its factors in the weight's layout.

    The kernels then need no copy of either.
    """
    left, right = (
        factor.to(dtype, memory_format=torch.contiguous_format)
        for factor in _factors(wrapper, name)
    )
    if missing := -right.size(1) % 8:
        left, right = F.pad(left, (0, missing)), F.pad(right, (0, 0, 0, missing))
    # `to` ignores `memory_format` for a tensor that has the dtype already.
    left, right = left.contiguous(), right.contiguous()
    is_transposed = wrapper.get_base_layer().is_transposed
    return LowRank(right.mT, left.mT) if is_transposed else LowRank(left, right)


class _Probe(nn.Module):
    """Experts that return their weight. It is square, so that only its values show the axes."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.stack = nn.Parameter(torch.zeros(2, 4, 4, dtype=torch.float64), False)

    def forward(self, input: Tensor, *, marker: None) -> Tensor:
        return self.stack.mT if self.is_transposed else self.stack


def check_release(kind: Any) -> None:
    """Raises unless this class passes keywords on, and adds to a weight what `low_rank` says."""
    from peft.tuners.lora.config import LoraConfig

    for is_transposed in (False, True):
        with torch.device("cpu"), torch.random.fork_rng([]), torch.no_grad():
            settings: dict[str, Any] = {"r": 3, "lora_alpha": 5, "init_lora_weights": False}
            config = LoraConfig(**settings)
            wrapper = kind(
                _Probe(is_transposed), "a", parameter_name="stack", config=config, **settings
            )
            up, down = low_rank(wrapper, "a", torch.float64)
            if not torch.allclose(wrapper(torch.empty(0), marker=None), up @ down, atol=1e-5):
                raise ValueError("its adapters on parameters compute something else")
