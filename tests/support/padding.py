"""Padded batches, and how many tokens a model's blocks really get."""

import copy
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchlass

from .converting import packed_layers_in_parts
from .language_models import VOCABULARY, language_model

LENGTH = 12
# The numbers of tokens in `padded()`.
REAL, ALL = {25}, {3 * LENGTH}
SLIDING = {"sliding_window": 4}
FAMILIES = {
    **{
        name: {} for name in ("llama", "qwen2", "qwen3", "phi3", "olmo2", "gpt2", "bert", "roberta")
    },
    "mistral": SLIDING,
    "gemma3_text": SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
}
LAYERDROP = {
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 32, "activation_function": "gelu"},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 72},
}
FAMILIES |= {name: sizes | {"dropout": 0.0} for name, sizes in LAYERDROP.items()}
no_effect = pytest.mark.filterwarnings("ignore:.*skip_padding=True has no effect")


def padded(side="right", device="cpu", lengths=(LENGTH, 5, 8)):
    """Each row's first two tokens are its prompt."""
    order = torch.arange(LENGTH)
    mask = (order.flip(0) if side == "left" else order) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    labels = ids.masked_fill(~mask | (mask.cumsum(1) <= 2), -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}


class BlockTokens(TorchDispatchMode):
    """`counts` has each number of tokens for which Q, K and V were computed.

    `in_loss` has those of the fused loss, and `weights` the id of each lone layer's that ran.
    `in_layers` has the tokens of each plain GEMM, by its number of outputs.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.in_loss, self.weights = set(), set(), set()
        self.in_layers = defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if func.name() == "torchlass::gemm_fused" and args[0].endswith("linears"):
            self.counts.add(args[1][0].shape[:-1].numel())
        elif func.name().startswith("torchlass::head_losses"):
            self.in_loss.add(len(args[0]))
        elif func.name() == "torchlass::gemm" and args[3:] and args[3] is not None:
            self.weights.add(id(args[1]))
        output = func(*args, **(kwargs or {}))
        if func.name() == "torchlass::gemm":
            self.in_layers[output.size(-1)].append(output.shape[:-1].numel())
        return output


def pair(name="llama", device="cpu", dtype=torch.bfloat16, keep_logits=True, **settings):
    settings = {"attention": "sdpa", "num_hidden_layers": 2} | FAMILIES.get(name, {}) | settings
    stock = language_model(name, device, dtype, **settings)
    return skipping(stock, keep_logits=keep_logits), stock


def skipping(stock, **options):
    return torchlass.convert(copy.deepcopy(stock), skip_padding=True, **options)


def real_results(batch):
    """The loss, with the logits of the real tokens if there are any."""

    def run(model):
        output = model(**batch)
        return output.loss + output.logits[batch["attention_mask"].bool()]

    return run


def tokens_in_blocks(model, batch, **more):
    with packed_layers_in_parts(), BlockTokens() as seen:
        model(**batch, **more)
    return seen.counts


def outcome(model):
    (row,) = [row for row in torchlass.explain(model) if "skip padding" in row.outcome]
    return row.outcome
