"""Each public function beside its formula in torch, with arguments of a given size."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchlass
from examples.softcap import softcap

from . import fused, loss
from .model_zoo import DEVICE

EXPERTS, TOP_K, HEAD_WIDTH = 12, 2, 64


class Size(NamedTuple):
    tokens: int
    hidden: int
    features: int

    def tensors(self, *shapes: str) -> list[Tensor]:
        """In a shape, m stands for the tokens, n for hidden and k for the features."""
        lengths = dict(zip("mnk", self, strict=True))
        return [
            normal(*(lengths[letter] for letter in shape), is_weight=shape in ("nk", "kn"))
            for shape in shapes
        ]


class Pair(NamedTuple):
    theirs: Callable[..., Any]
    ours: Callable[..., Any]
    # Backward is taken for those that require a gradient, and for a module's parameters.
    arguments: list[Tensor]


def normal(*shape: int, is_weight: bool = False) -> Tensor:
    tensor = torch.empty(shape, device=DEVICE, dtype=torch.bfloat16)
    return tensor.normal_(std=shape[-1] ** -0.5 if is_weight else 1).requires_grad_()


def plain(
    theirs: Callable[..., Any], ours: Callable[..., Any], *shapes: str
) -> Callable[[Size], Pair]:
    return lambda size: Pair(theirs, ours, size.tensors(*shapes))


def from_suite(name: str) -> Callable[[Size], Pair]:
    op = fused.OPS[name]
    return plain(op.eager, op.ours, *op.shapes)


def layer(size: Size, kind: type[nn.Linear] = nn.Linear) -> nn.Linear:
    return kind(size.features, size.hidden, device=DEVICE, dtype=torch.bfloat16)


def linear_module(size: Size) -> Pair:
    theirs, ours = layer(size), layer(size, torchlass.Linear)
    ours.load_state_dict(theirs.state_dict())
    return Pair(theirs, ours, size.tensors("mk"))


def quantized(size: Size) -> Pair:
    """Beside the same weight, decoded to bfloat16 and frozen."""
    ours = torchlass.quantize(nn.Sequential(layer(size)), "int4", group_size=64)
    theirs = torchlass.revert(copy.deepcopy(ours))
    theirs[0].weight.requires_grad_(False)
    return Pair(theirs, ours, size.tensors("mk"))


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(size.features, eps=1e-6)
        self.gate = nn.Linear(size.features, size.hidden, bias=False)
        self.up = nn.Linear(size.features, size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def converted(size: Size) -> Pair:
    with torch.device(DEVICE):
        block = Block(size).bfloat16()
    return Pair(block, torchlass.convert(copy.deepcopy(block)), size.tensors("mk"))


def cross_entropy(size: Size) -> Pair:
    classes = 4 * size.hidden
    target = torch.randint(classes, (size.tokens,), device=DEVICE)
    arguments = [*size._replace(hidden=classes).tensors("mk", "nk"), target]
    return Pair(loss.formula, torchlass.linear_cross_entropy, arguments)


def rope(size: Size) -> Pair:
    def formula(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        half = HEAD_WIDTH // 2
        return [
            x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (query, key)
        ]

    heads = size.features // HEAD_WIDTH
    query, key = (
        normal(1, size.tokens, count, HEAD_WIDTH).detach().transpose(1, 2).requires_grad_()
        for count in (heads, max(heads // 4, 1))
    )
    angles = normal(size.tokens, HEAD_WIDTH).detach()
    return Pair(formula, torchlass.rope, [query, key, angles.cos(), angles.sin()])


def group_ends(choices: Tensor) -> Tensor:
    """Where each expert's rows end once they are sorted. `bincount` would wait for the GPU."""
    return (choices[:, None] <= torch.arange(EXPERTS, device=DEVICE)).sum(0, dtype=torch.int32)


def grouped_mm(size: Size) -> Pair:
    weights = normal(EXPERTS, size.hidden // 4, size.features, is_weight=True)
    ends = group_ends(torch.randint(EXPERTS, (size.tokens,), device=DEVICE))
    return Pair(
        lambda x, weights, ends: F.grouped_mm(x, weights.mT, offs=ends),
        lambda x, weights, ends: torchlass.grouped_mm(x, weights.mT, offs=ends),
        [*size.tensors("mk"), weights, ends],
    )


def moe(size: Size) -> Pair:
    def formula(x: Tensor, indices: Tensor, shares: Tensor, first: Tensor, last: Tensor) -> Tensor:
        experts, order = indices.flatten().sort()
        ends = group_ends(experts)
        gate, up = F.grouped_mm(x.index_select(0, order // TOP_K), first.mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * up, last.mT, offs=ends).index_select(0, order.argsort())
        return (rows.unflatten(0, (-1, TOP_K)) * shares[..., None]).sum(1)

    shares, indices = normal(size.tokens, EXPERTS).detach().softmax(-1).topk(TOP_K)
    hidden = size.hidden // 4
    first = normal(EXPERTS, 2 * hidden, size.features, is_weight=True)
    last = normal(EXPERTS, size.features, hidden, is_weight=True)
    arguments = [*size.tensors("mk"), indices, shares.requires_grad_(), first, last]
    return Pair(formula, torchlass.moe, arguments)


def scaled_mm(size: Size) -> Pair:
    a, b = (x.detach().to(torch.float8_e4m3fn) for x in size.tensors("mk", "nk"))
    # On the CPU, torch takes only one scale for each operand.
    shapes = [(len(a), 1), (1, len(b))] if DEVICE == "cuda" else [(), ()]
    scales = [torch.rand(shape, device=DEVICE) + 0.5 for shape in shapes]
    return Pair(
        lambda *operands: torch._scaled_mm(*operands, out_dtype=torch.bfloat16),
        torchlass.scaled_mm,
        [a, b.T, *scales],
    )


def epilogue(size: Size) -> Pair:
    capping = softcap(cap=30.0)
    return Pair(
        lambda x, weight: 30 * torch.tanh(F.linear(x, weight) / 30),
        lambda x, weight: torchlass.linear(x, weight, activation=capping),
        size.tensors("mk", "nk"),
    )


FUNCTIONS: dict[str, Callable[[Size], Pair]] = {
    "linear": plain(F.linear, torchlass.linear, "mk", "nk", "n"),
    "linear_gelu": from_suite("linear_gelu"),
    "Linear": linear_module,
    "matmul": plain(torch.matmul, torchlass.matmul, "mk", "kn"),
    "addmm": plain(torch.addmm, torchlass.addmm, "mn", "mk", "kn"),
    "mlp": from_suite("mlp"),
    "gated_mlp": from_suite("gated_mlp"),
    "linear_cross_entropy": cross_entropy,
    "norm": plain(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), torchlass.norm, "mk", "k"),
    "linears": plain(
        lambda x, *weights: [F.linear(x, weight) for weight in weights],
        lambda x, *weights: torchlass.linears(x, weights),
        *("mk", "nk", "nk", "nk"),
    ),
    "rope": rope,
    "grouped_mm": grouped_mm,
    "moe": moe,
    "scaled_mm": scaled_mm,
    "quantize": quantized,
    "convert": converted,
    "Epilogue": epilogue,
}
