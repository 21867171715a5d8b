"""A layer reads the two parts of its input where they lie, if no gradient is needed."""

import copy

import pytest
import torch
from torch import nn

import torchlass
from support.checking import assert_rounded_once
from support.converting import check_against_stock
from support.passes import Operators
from torchlass._convert.rules import concatenation

DEPTH, OUTPUTS = 112, 24
# Each has the width of its first part, and whether the parts stay apart.
FORMULAS = {
    "the last dimension": (lambda layer, a, b: layer(torch.cat([a, b], dim=-1)), 40, True),
    "from the front": (lambda layer, a, b: layer(torch.cat((b, a), 2)), 64, True),
    "an odd width": (lambda layer, a, b: layer(torch.cat([a, b], dim=-1)), 37, False),
    "three parts": (lambda layer, a, b: layer(torch.cat([a, b, a[..., :0]], dim=-1)), 40, False),
    "of tokens": (lambda layer, a, b: layer(torch.cat([a, a], dim=1)), DEPTH, False),
    "used again": (
        lambda layer, a, b: layer(x := torch.cat([a, b], -1)) * x[..., :1].sign(),
        40,
        False,
    ),
}


class Joining(nn.Module):
    def __init__(self, formula, split):
        super().__init__()
        self.layer, self.formula, self.split = nn.Linear(DEPTH, OUTPUTS), formula, split

    def forward(self, x):
        return self.formula(self.layer, x[..., : self.split], x[..., self.split :].neg())


@pytest.fixture
def x(device):
    return torch.randn(2, concatenation.FEWEST_ROWS // 2, DEPTH, device=device).bfloat16()


@pytest.mark.parametrize("name", FORMULAS)
def test_spellings(name, x):
    formula, split, stays_apart = FORMULAS[name]
    stock = Joining(formula, split).to(x)
    ours = torchlass.convert(copy.deepcopy(stock))
    with torch.no_grad():
        with Operators() as ran:
            found = ours(x)
        assert_rounded_once(found, stock.double()(x.double()))
    assert ran.counts["cat"] == (not stays_apart)


def test_training_and_a_few_rows_join_the_parts(x):
    stock = Joining(*FORMULAS["the last dimension"][:2]).to(x)
    ours = torchlass.convert(copy.deepcopy(stock))
    check_against_stock(ours, stock, lambda model: model(x.to(model.layer.weight)))
    with torch.no_grad(), Operators() as ran:
        ours(x[:, :5])
    assert ran.counts["cat"] == 1
