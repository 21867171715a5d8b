"""A GPT as people write one by hand, with no library's classes and nothing done for torchlass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH, SOFT_CAP = 64, 15


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, (x.size(-1),))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.size(-1) // 2
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed, shape = norm(x), (*x.shape[:2], -1, HEAD_WIDTH)
        query = norm(rotate(self.query(normed).view(shape), cos, sin)).transpose(1, 2)
        key = norm(rotate(self.key(normed).view(shape), cos, sin)).transpose(1, 2)
        value = self.value(normed).view(shape).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(norm(x))).square())


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        rates = torch.logspace(0, -4, HEAD_WIDTH // 2, device=ids.device)
        angles = torch.arange(ids.size(1), device=ids.device)[:, None, None] * rates
        x, cos, sin = self.embedding(ids), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        logits = SOFT_CAP * torch.tanh(self.head(norm(x)).float() / SOFT_CAP)
        return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))
