"""Trains a small Llama-like GPT that is built from torchlass's functions.

python -m examples.small_gpt [--steps 300]
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchlass

HEAD_WIDTH, BYTES = 64, 256


def matrix(rows: int, cols: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(rows, cols))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ParameterList(
            torch.ones(size) for size in (width, width, HEAD_WIDTH, HEAD_WIDTH)
        )
        self.qkv = nn.ParameterList(matrix(rows, width) for rows in (width, width // 2, width // 2))
        self.out = matrix(width, width)
        self.mlp = nn.ParameterList(
            [matrix(3 * width, width), matrix(3 * width, width), matrix(width, 3 * width)]
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        before_attention, before_mlp, of_queries, of_keys = self.norms
        hidden = torchlass.norm(x, before_attention, out_dtype=torch.bfloat16)
        q, k, v = (
            y.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for y in torchlass.linears(hidden, list(self.qkv))
        )
        q, k = torchlass.rope(q, k, cos, sin, query_weight=of_queries, key_weight=of_keys)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = torchlass.linear(mixed.transpose(1, 2).flatten(2), self.out, residual=x)
        hidden = torchlass.norm(x, before_mlp, out_dtype=torch.bfloat16)
        return torchlass.gated_mlp(hidden, *self.mlp, residual=x)


class GPT(nn.Module):
    """Its weights and its residual stream are float32, and it runs under bfloat16 autocast."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = matrix(BYTES, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.last_norm = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        rates = 10000 ** -torch.arange(0, 1, 2 / HEAD_WIDTH, device=tokens.device)
        angles = torch.arange(tokens.size(1), device=tokens.device)[:, None] * rates.repeat(2)
        x, cos, sin = F.embedding(tokens, self.embedding), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        hidden = torchlass.norm(x, self.last_norm, out_dtype=torch.bfloat16)
        return torchlass.linear_cross_entropy(hidden, self.embedding, targets)


def train(steps: int, device: str) -> list[float]:
    layers, width, batch, length = (6, 384, 64, 256) if device == "cuda" else (1, 128, 4, 32)
    torch.manual_seed(0)
    model = GPT(layers, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # The text is Python's own language reference, a byte to a token.
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    windows, losses = text.unfold(0, length + 1, 1), []
    for _ in range(steps):
        window = windows[torch.randint(len(windows), (batch,), device=device)]
        with torch.autocast(device, torch.bfloat16):
            loss = model(window[:, :-1], window[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.cuda.is_available():
        print("No GPU was found, so this trains on the CPU, where torchlass uses torch's ops.")
    losses = train(steps, "cuda" if torch.cuda.is_available() else "cpu")
    print("step  nats per byte")
    for step in dict.fromkeys([*range(0, steps, 25), steps - 1]):
        print(f"{step:4}  {losses[step]:13.3f}")


if __name__ == "__main__":
    main()
