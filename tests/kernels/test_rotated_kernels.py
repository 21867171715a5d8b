"""Q, K and V with RoPE in their epilogue."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from support.checking import DTYPES, assert_exact, base_config, embed, integers
from torchlass._ops.block.rope import Rotation
from torchlass._spec.families import FAMILIES

WIDTHS_AND_FLOATS = [(64, False), (64, True), (128, False), (128, True), (256, False)]


def configs_of(has_floats, device, request):
    if device == "cpu":
        return [""]
    request.getfixturevalue("hopper")
    (tiling,) = FAMILIES["rotated_float" if has_floats else "rotated"].tilings
    return [str(replace(base_config(tiling), cluster=c)) for c in [(1, 1), (2, 1), (1, 2)]]


def run(x, weights, biases, cos, sin, norms=(None, None), keeps=False, config=""):
    return torch.ops.torchlass.rotated_linears(
        x, weights, biases, cos, sin, *norms, 1e-3, 1.0, keeps, config
    )


def exact_results(x, weights, biases, cos, sin, norms=(None, None)):
    *both, value = (
        F.linear(x.double(), w.double(), None if b is None else b.double())
        for w, b in zip(weights, biases, strict=True)
    )
    heads = [y.unflatten(-1, (-1, cos.size(-1))).transpose(1, 2) for y in both]
    rotation = Rotation(cos, sin, *norms, 1e-3, 1.0, False, torch.float64)
    return [*rotation.in_torch(*heads), value, *heads]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "has_floats"), WIDTHS_AND_FLOATS)
def test_integers_are_exact(width, has_floats, dtype, device, request):
    def new(*shape, dtype=dtype):
        return integers(*shape, dtype=dtype, device=device)

    # On a GPU, each block then has several tiles.
    sizes = [(1, 1), (3, 7), (5, 1501)][: 2 if device == "cpu" else 3]
    for (batch, positions), is_shared in itertools.product(sizes, (False, True)):
        x = embed(new(batch, positions, 72).sign())
        weights = [embed(new(n, 72).sign()) for n in (5 * width, width, 136)]
        biases = [new(5 * width + 1)[1:], None, new(2 * 136)[::2]] if is_shared else [None] * 3
        shape = 1 if is_shared else batch, positions, width
        cos, sin = (embed(new(*shape, dtype=torch.float32 if has_floats else dtype)) for _ in "cs")
        exact = exact_results(x, weights, biases, cos, sin)
        for config in configs_of(has_floats, device, request):
            found = run(x, weights, biases, cos, sin, config=config)
            for actual, expected in zip(found, exact[:3], strict=True):
                assert_exact(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_each_head_has_its_own_norm(width, dtype, device, request):
    positions = 9 if device == "cpu" else 333
    x = torch.randn(2, positions, 200, device=device).to(dtype)
    x[0, 0] = 0
    weights = [torch.randn(n * width, 200, device=device).to(dtype) / 16 for n in (3, 1, 1)]
    weights[0][:width] *= 32
    biases = [None, torch.randn(width, device=device).to(dtype), None]
    cos, sin = torch.randn(2, 2, positions, width, device=device).to(dtype)
    norms = torch.randn(2, width, device=device).to(dtype).unbind()
    exact = exact_results(x, weights, biases, cos, sin, norms)
    for config in configs_of(False, device, request):
        found = run(x, weights, biases, cos, sin, norms, True, config)
        for actual, expected in zip(found, exact, strict=True):
            # The host reference also rounds before it rotates.
            eps, scale = torch.finfo(dtype).eps, expected.abs().max().item()
            slack = eps if device == "cpu" else 2e-5
            torch.testing.assert_close(actual.double(), expected, rtol=eps / 2, atol=slack * scale)


def test_the_operator_traces_counts_flops_and_names_what_is_wrong(built):
    x, cos = torch.randn(2, 3, 16).bfloat16(), torch.randn(1, 3, 64).bfloat16()
    weights, biases = [torch.randn(n, 16).bfloat16() for n in (128, 64, 8)], [None] * 3
    arguments = x, weights, biases, cos, cos, cos[0, 0], cos[0, 1], 1e-6, 0.0, True, ""
    torch.library.opcheck(torch.ops.torchlass.rotated_linears.default, arguments)
    with FlopCounterMode(display=False) as counter:
        run(x, weights, biases, cos, cos)
    assert counter.get_total_flops() == 2 * 6 * 200 * 16
    assert run(x[:, :0], weights, biases, cos[:, :0], cos[:, :0])[0].shape == (2, 2, 0, 64)
    for message, wrong in {
        "must be 64, 128": (x, weights, biases, cos[..., :32], cos[..., :32]),
        "cos must have shape": (x, weights, biases, cos[:, :2], cos[:, :2]),
        "multiple of 64": (x, weights[::-1], biases, cos, cos),
        "its dtype or float32": (x, weights, biases, cos.half(), cos.half()),
        "both weights": (x, weights, biases, cos, cos, (cos[0, 0], None)),
        "three layers": (x, weights[:2], biases[:2], cos, cos),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            run(*wrong)
