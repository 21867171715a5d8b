"""Heads that are cut up or joined along their width."""

import copy

import pytest
import torch
from torch import nn

import torchlass
from benchmarks.model_builders import build
from benchmarks.model_zoo import MODELS, shrunk
from support.converting import check_against_stock, output_and_gradients
from support.passes import Operators
from torchlass._convert.rules import head_parts
from torchlass._ops.block import joining

HEADS, WIDTH = 3, 24


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(head_parts, "FEWEST_ELEMENTS", 1)


class Filled(nn.Module):
    def __init__(self, widths=(8, 16)):
        super().__init__()
        self.layer, self.widths = nn.Linear(16, HEADS * WIDTH), widths

    def parts(self, x):
        heads = self.layer(x).view(*x.shape[:2], HEADS, WIDTH).transpose(1, 2)
        a, b = torch.split(heads, self.widths, dim=-1)
        return a, b

    def forward(self, x):
        a, b = self.parts(x)
        whole = a.new_empty(*a.shape[:-1], WIDTH)
        whole[..., : self.widths[1]].copy_(b)
        whole[..., self.widths[1] :].copy_(a)
        return whole


class Overlapping(Filled):
    def forward(self, x):
        a, b = self.parts(x)
        whole = a.new_empty(*a.shape[:-1], 16)
        whole[..., :16].copy_(b)
        whole[..., 8:].copy_(a)
        return whole


class Broadcast(Filled):
    def forward(self, x):
        a, b = self.parts(x)
        b = b[:, :1]
        whole = a.new_empty(*a.shape[:-1], WIDTH)
        whole[..., :8].copy_(a)
        whole[..., 8:].copy_(b)
        return whole


class Widened(Filled):
    def forward(self, x):
        a, b = self.parts(x)
        whole = a.float().new_empty(*a.shape[:-1], WIDTH)
        whole[..., :8].copy_(a)
        whole[..., 8:].copy_(b)
        return whole


class ViewIsKept(Filled):
    def forward(self, x):
        a, b = self.parts(x)
        whole = a.new_empty(*a.shape[:-1], WIDTH)
        first = whole[..., :8]
        first.copy_(a)
        whole[..., 8:].copy_(b)
        return whole + first[..., :1]


class ChangedInBetween(Filled):
    def forward(self, x):
        a, b = self.parts(x)
        b = b * 1
        whole = a.new_empty(*a.shape[:-1], WIDTH)
        whole[..., :8].copy_(a)
        b.neg_()
        whole[..., 8:].copy_(b)
        return whole


class OnePartIsUnused(Filled):
    def forward(self, x):
        return self.parts(x)[1].square()


def both(model, device):
    stock = model.to(device, torch.bfloat16)
    return (
        stock,
        torchlass.convert(copy.deepcopy(stock)),
        torch.randn(2, 5, 16).to(stock.layer.bias),
    )


def operators_of(ours, stock, x):
    """Checks the results, and counts the operators of forward and backward."""
    check_against_stock(ours, stock, lambda model: model(x.to(model.layer.bias)))
    with Operators() as ran:
        output_and_gradients(ours, lambda model: model(x))
    return ran.counts


@pytest.mark.parametrize(
    "kind", [Filled, Overlapping, Broadcast, Widened, ViewIsKept, ChangedInBetween]
)
def test_only_two_copies_that_fill_a_new_tensor_are_joined(kind, device):
    stock, ours, x = both(kind(), device)
    with Operators() as ran:
        output = ours(x)
    assert output.stride() == stock(x).stride()
    assert ran.counts["new_empty"] == (kind is not Filled)
    assert not operators_of(ours, stock, x)["cat"]


@pytest.mark.parametrize("widths", [(8, 16), (5, 19)], ids=str)
@pytest.mark.parametrize("kind", [Filled, OnePartIsUnused])
def test_the_gradients_of_parts_come_as_the_layer_reads_them(kind, widths, device):
    stock, ours, x = both(kind(widths), device)
    counts = operators_of(ours, stock, x)
    assert not counts["cat"] and not counts["clone"]


@pytest.mark.parametrize("kind", [Filled, OnePartIsUnused])
def test_a_second_derivative(kind, device):
    def slope(model):
        own = x.to(model.layer.bias).requires_grad_()
        return torch.autograd.grad(model(own).square().sum(), own, create_graph=True)[0]

    stock, ours, x = both(kind(), device)
    check_against_stock(ours, stock, slope)


def test_small_heads_are_left_to_torch(device, monkeypatch):
    monkeypatch.undo()
    stock, ours, x = both(Filled(), device)
    assert operators_of(ours, stock, x)["cat"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("start", [0, 1, 8])
def test_a_join_keeps_every_bit_at_any_alignment(start, dtype, device):
    bits = torch.randint(256, (2, 5, 3, 48 * dtype.itemsize), dtype=torch.uint8, device=device)
    heads = bits.view(dtype).transpose(1, 2)
    parts = heads[..., start : start + 16], heads[:, :1, :, 32:].expand(-1, 3, -1, -1)
    expected = torch.cat(parts, -1).view(torch.uint8)
    for is_by_token in (False, True):
        whole = joining.join(is_by_token, *parts)
        assert torch.equal(whole.view(torch.uint8), expected)
        assert whole.transpose(1, 2).is_contiguous() == is_by_token


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_deepseek_joins_its_queries_only_for_attention_that_takes_any_strides(attention, device):
    pytest.importorskip("transformers")
    stock, inputs = build(shrunk(MODELS["deepseek_v3"], tiny=True))
    stock, ids = stock.to(device), inputs["input_ids"].to(device)
    stock.set_attn_implementation(attention)
    ours = torchlass.convert(copy.deepcopy(stock))
    check_against_stock(ours, stock, lambda model: model(ids).logits)
    outcomes = "".join(row.outcome for row in torchlass.explain(ours))
    assert ("in place of `cat`" in outcomes) == (attention == "sdpa")
    assert "heads' parts" in outcomes
