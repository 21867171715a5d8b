"""Packed weights that hold a NaN, or whose scales lie at the ends of bfloat16's range."""

from dataclasses import replace

import pytest
import torch

from support.branches import Ending, few_rows, packed_product
from support.checking import DTYPES, base_config, embed, integers
from support.packing import SCHEMES, random_weight
from torchlass._plan.candidates import refusal
from torchlass._plan.device import describe_device
from torchlass._spec import dtypes
from torchlass._spec.packed_families import PACKED_FAMILIES
from torchlass._spec.problem import Problem
from torchlass._weights.format import Layer

ROWS, WIDTH, DEPTH = 37, 200, 512
KERNELS = [
    pytest.param(name, tiling, id=f"{name}-{base_config(tiling)}")
    for name, family in PACKED_FAMILIES.items()
    for tiling in family.tilings
]


def with_nans(scheme, *batch, **options):
    """In each quarter of a step, and with either sign."""
    weight, exact = random_weight(scheme, *batch, WIDTH, DEPTH, **options)
    for i, row in enumerate(torch.randperm(WIDTH)[:16].tolist()):
        weight.values.view(torch.uint8)[..., row, 33 * i] = 0x7F + i % 2 * 0x80
        exact[..., row, 33 * i] = torch.nan
    return weight, exact


def with_extreme_scales(scheme, *batch, **options):
    """Neighbouring rows differ, and one is tiny in its last group alone."""
    weight, exact = random_weight(scheme, *batch, WIDTH, DEPTH, **options)
    largest = 124 if scheme[0] == "int4" and not scheme[2] else 110
    choices = torch.tensor([-126, -112, -107, -83, 0, 0, 13, 14, 66, largest], device=exact.device)
    factors = 2.0 ** choices[torch.randint(10, (WIDTH, 1))].double()
    factors = factors.repeat(1, weight.scales.size(-1))
    factors[0, :-1], factors[0, -1] = 0, 2.0**-120
    scales = (weight.scales * factors).to(weight.scales.dtype)
    exact = exact * factors.repeat_interleave(DEPTH // factors.size(1), 1)
    return weight._replace(scales=scales), exact.to(scales.dtype).double()


def sparse_rows(count, **options):
    """Few enough terms that no sum overflows, in any order."""
    x = integers(count, DEPTH, **options)
    return embed(x * (torch.rand_like(x) < 0.02))


def assert_same(actual, exact):
    torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def check(name, make, scheme, config="", **options):
    family, x = PACKED_FAMILIES[name], sparse_rows(ROWS, **options)
    sizes = [20, 0, ROWS - 20] if family.ragged else []
    count = family.stacked * (1 if "workspace" in config else family.segments_n)
    made = [make(scheme, *[3] * bool(sizes), **options) for _ in range(count)]
    values, scales, zero_points, bits, _ = zip(*(weight for weight, _ in made), strict=True)
    ends = torch.tensor(sizes, device=x.device).cumsum(0).int() if sizes else None
    arguments = values, scales, zero_points, bits[0], [None] * len(made), None, ends, "relu", config
    outputs = torch.ops.torchlass.packed_gemm(name, x, *arguments)
    exact = [
        torch.cat([a.double() @ b.T for a, b in zip(x.split(sizes), decoded, strict=True)])
        if sizes
        else x.double() @ decoded.T
        for _, decoded in made
    ]
    if family.stacked > 1:
        exact = [exact[0].relu().float() * exact[1].float()]
    for output, expected in zip(outputs, exact, strict=True):
        assert_same(output, expected)


def check_few_rows(make, scheme, **options):
    x = sparse_rows(3, **options)
    weights, decoded = zip(*(make(scheme, **options) for _ in range(2)), strict=True)
    layers, exact = list(map(Layer, weights)), [x.double() @ weight.T for weight in decoded]
    for found, expected in zip(few_rows(x, None, layers, Ending()), exact, strict=True):
        assert_same(found, expected)
    (gated,) = few_rows(x, None, layers, Ending("relu"))
    assert_same(gated, exact[0].relu().float() * exact[1].float())
    assert_same(weights[0].decoded(x.dtype), decoded[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s[0] == "fp8"], ids=str)
def test_a_nan_reaches_its_own_column(device, scheme, dtype):
    check_few_rows(with_nans, scheme, dtype=dtype, device=device)
    for name in PACKED_FAMILIES:
        check(name, with_nans, scheme, dtype=dtype, device=device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_any_scale_gives_the_decoded_product(device, scheme):
    check_few_rows(with_extreme_scales, scheme, device=device)
    for name in PACKED_FAMILIES:
        check(name, with_extreme_scales, scheme, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tiling"), KERNELS)
def test_every_kernel_whole_and_split(request, name, tiling):
    if tiling.kernel == "hopper":
        request.getfixturevalue("hopper")
    problem = Problem(
        dtypes.DTYPES.index("bfloat16"), 1, ROWS, WIDTH, DEPTH, family=name, outputs=1
    )
    whole = base_config(tiling)
    split = replace(
        whole, split_k=2, reduction="cluster" if tiling.kernel == "hopper" else "workspace"
    )
    for config in [whole] if refusal(split, problem, describe_device(0)) else [whole, split]:
        for dtype in DTYPES:
            check(name, with_nans, ("fp8", None, False), str(config), dtype=dtype)
        for scheme in SCHEMES:
            check(name, with_extreme_scales, scheme, str(config))


@pytest.mark.parametrize("rows", [2, ROWS])
@pytest.mark.parametrize("group", [64, 128])
def test_the_largest_weights(device, group, rows):
    weight, decoded = random_weight(("int4", group, False), WIDTH, DEPTH, device=device)
    weight = weight._replace(scales=weight.scales * 2.0**64 * 2.0**64)
    x = torch.eye(rows, DEPTH, device=device, dtype=torch.bfloat16)
    assert_same(packed_product(x, weight), decoded.T[:rows] * 2.0**128)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_tiny_inputs_meet_ordinary_weights(device, name):
    weight, decoded = random_weight((name, 128, False), WIDTH, DEPTH, device=device)
    x = integers(ROWS, DEPTH, device=device) * 2.0**-110
    assert_same(packed_product(x, weight), x.double() @ decoded.T)
