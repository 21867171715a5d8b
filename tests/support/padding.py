"""Padded batches, and how many tokens a model's blocks really get."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .language_models import VOCABULARY

LENGTH = 12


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
    """

    def __init__(self):
        super().__init__()
        self.counts, self.in_loss, self.weights = set(), set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if func.name() == "torchlass::gemm_fused" and args[0].endswith("linears"):
            self.counts.add(args[1][0].shape[:-1].numel())
        elif func.name().startswith("torchlass::head_losses"):
            self.in_loss.add(len(args[0]))
        elif func.name() == "torchlass::gemm" and args[3:] and args[3] is not None:
            self.weights.add(id(args[1]))
        return func(*args, **(kwargs or {}))
