"""What an expert sets up by hand: a batch as one row without padding, and `varlen_attn`."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

FLAT_ATTENTION = "flat"
# torch 2.11 takes grouped queries without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flattened(batch: dict[str, Tensor]) -> dict[str, Any]:
    """For a batch that is padded on the right, and whose rows start with a prompt."""
    real = batch["attention_mask"].bool()
    lengths, positions = real.sum(1), real.cumsum(1) - 1
    tensors = {
        "input_ids": batch["input_ids"],
        "labels": batch["labels"],
        "position_ids": positions,
    }
    bounds = F.pad(lengths.cumsum(0), (1, 0)).to(torch.int32)
    sizes = {"cu_seq_lens_q": bounds, "max_length_q": int(lengths.max())}
    return {name: tensor[real][None] for name, tensor in tensors.items()} | sizes


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    bounds, longest = options["cu_seq_lens_q"], options["max_length_q"]
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    causal: dict[str, Any] = {"scale": options["scaling"], "window_size": (-1, 0), **_GROUPED}
    output: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, **causal)
    return output.unsqueeze(0), None


AttentionInterface.register(FLAT_ATTENTION, _attention)
