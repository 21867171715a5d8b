"""Code that reads what a layer's hook has written runs after that hook, as in the stock model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import torchlass
from support.converting import HIDDEN, WIDTH, forward_gemms, tokens
from torchlass._convert.rules.own_loss import FEWEST_CLASSES


def linears(*sizes):
    return (nn.Linear(WIDTH, size) for size in sizes)


class InAnMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.watched, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.other, self.gate, self.taps = *linears(WIDTH, WIDTH), {}

    def forward(self, x):
        hidden = self.watched(x)
        seen = self.taps["output"].sum() + self.watched.weight.sum()
        return self.other(x := self.down(F.relu(hidden))) * self.gate(x), seen


class BetweenTwoLayers(InAnMlp):
    def __init__(self):
        super().__init__()
        self.watched, self.second = linears(WIDTH, WIDTH)

    def forward(self, x):
        first = self.watched(x)
        seen = self.taps["output"].sum() + self.watched.weight.sum()
        return self.other(x := first * self.second(x)) * self.gate(x), seen


class BeforeAResidual(BetweenTwoLayers):
    def forward(self, x):
        branch = self.watched(x)
        seen = self.taps["output"].sum() + self.watched.weight.sum()
        return self.other(x := x + branch) * self.gate(x), seen


class BeforeALoss(InAnMlp):
    def __init__(self):
        super().__init__()
        self.watched = nn.Linear(WIDTH, FEWEST_CLASSES)

    def forward(self, x, target=None):
        logits = self.watched(self.other(x) * self.gate(x))
        seen = self.taps["output"].sum() + self.watched.weight.sum()
        if target is not None:
            return F.cross_entropy(logits, target), seen
        return logits, seen


def tap(model):
    def count(*_):
        model.taps["output"] = model.taps["output"] + 100

    return model.watched.register_forward_hook(count)


def prune_half(model):
    prune.l1_unstructured(model.watched, "weight", 0.5)


def pair(kind, device):
    torch.manual_seed(0)
    stock = kind().to(device, torch.bfloat16)
    stock.taps["output"] = torch.zeros(1, device=device)
    return torchlass.convert(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("hook", [tap, prune_half])
@pytest.mark.parametrize("kind", [InAnMlp, BetweenTwoLayers, BeforeAResidual, BeforeALoss])
def test_a_read_after_a_hooked_layer_sees_this_calls_value(kind, hook, device):
    (ours, stock), x = pair(kind, device), tokens(device=device)
    ours(x)
    hook(ours), hook(stock)
    for _ in range(3):
        assert torch.equal(ours(x)[1], stock(x)[1])
        for model in ours, stock:
            for parameter in model.watched.parameters():
                parameter.detach().add_(0.125)


def test_other_layers_stay_fused_and_the_hooked_one_is_fused_again(device):
    (ours, _), x = pair(BetweenTwoLayers, device), tokens(device=device)
    fused = forward_gemms(ours, x)
    with tap(ours):
        hooked = forward_gemms(ours, x)
    assert (sum(fused.values()), sum(hooked.values())) == (2, 3)
    assert forward_gemms(ours, x) == fused
