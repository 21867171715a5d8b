"""The norms and rotations that follow decoding's kernel, and for one row are part of it."""

import pytest
import torch

from support.checking import assert_rounded_once
from support.packing import random_weight
from torchlass._ops.block.decoding import Ending, normed_linears, rotating
from torchlass._ops.block.layers import Layer
from torchlass._ops.block.norm import Norm
from torchlass._ops.block.rope import Rotation

BRAIN = torch.bfloat16
pytestmark = pytest.mark.parametrize("scheme", [None, ("int4", 32, True), ("int8", None, False)])


def new(device, *shape):
    return torch.randn(shape, device=device).to(BRAIN)


def layers_of(scheme, device, depth, *widths):
    weights = [
        random_weight(scheme, n, depth, device=device, exact=False)[0]
        if scheme
        else new(device, n, depth)
        for n in widths
    ]
    return [Layer(weights[0], new(device, widths[0])), *map(Layer, weights[1:])]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("width", [8, 1160, 8192])
def test_a_norm_and_a_residual(width, rows, scheme, device):
    x, residual, weight = new(device, rows, 96), new(device, rows, width), new(device, width)
    layers = layers_of(scheme, device, 96, width)
    (plain,) = normed_linears(x, None, layers, Ending())
    exact = Norm(weight, None, 0.1, 1.0, False, torch.float64).in_torch(plain.double(), residual)
    # A second launch needs the counter that the first one left.
    for _ in range(2):
        (found,) = normed_linears(x, None, layers, Ending("", residual, [weight], 0.1, 1.0))
        assert_rounded_once(found, exact)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("norms", ["none", "heads", "tokens"])
@pytest.mark.parametrize(
    ("heads", "width", "rotated", "interleaved"),
    [((40, 8), 128, 128, False), ((1, 9), 256, 48, False), ((3, 3), 24, 8, True)],
)
def test_norms_and_a_rotation(heads, width, rotated, interleaved, norms, rows, scheme, device):
    x, norm = new(device, rows, 1, 64), Norm(new(device, 64), None, 1e-6, 0.0, False, BRAIN)
    layers = layers_of(scheme, device, 64, heads[0] * width, heads[1] * width, 10)
    cos, sin = new(device, rows, 1, rotated), new(device, rows, 1, rotated).float()
    weights = [
        None if norms == "none" else new(device, width * (count if norms == "tokens" else 1))
        for count in heads
    ]
    rotation = Rotation(cos, sin, *weights, 0.1, 1.0, interleaved, torch.float64)
    *found, value = normed_linears(x, norm, layers, rotating(rotation, width))

    *plain, plain_value = normed_linears(x, norm, layers, Ending())
    if norms == "tokens":
        norm = Norm(None, None, 0.1, 1.0, False, BRAIN)
        plain = [norm._replace(weight=w).run(y) for w, y in zip(weights, plain, strict=True)]
        rotation = rotation._replace(query_weight=None, key_weight=None)
    exact = rotation.in_torch(*(y.double().view(rows, -1, 1, width) for y in plain))
    assert torch.equal(value, plain_value)
    for actual, expected in zip(found, exact, strict=True):
        if norms == "tokens" or (norms == "none" and rotated == width):
            # The two sides round at different points.
            assert (actual.view_as(expected) - expected).abs().max() <= expected.abs().max() / 128
        else:
            assert_rounded_once(actual.view_as(expected), expected)
