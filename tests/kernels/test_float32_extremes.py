"""float32 at both ends of its range, where bfloat16 pieces alone would not do."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import torchlass
from benchmarks.accuracy import error
from support.checking import (
    as_float64,
    base_config,
    embed,
    gradients,
    integers,
    is_lean,
    preferring,
)
from torchlass._plan.candidates import all_configs, kernel_key, refusal
from torchlass._plan.device import describe_device
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.families import FAMILIES
from torchlass._spec.problem import Problem
from torchlass._spec.tilings import ALL_MAJORS, FMA_SCHEDULES


def in_pieces(*families):
    tilings = [tiling for name in families for tiling in FAMILIES[name].tilings]
    return list(
        dict.fromkeys(
            base_config(tiling)
            for tiling in tilings
            if "float32" in tiling.dtypes and tiling.schedule not in FMA_SCHEDULES
        )
    )


every_kernel = pytest.mark.parametrize("config", in_pieces("linear"), ids=str)


def floats(*shape):
    return integers(*shape, dtype=torch.float32)


def assert_same(actual, exact):
    torch.testing.assert_close(actual, exact.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@every_kernel
def test_infinities_and_huge_values_in_every_layout_and_split(config, hopper):
    tile_m, tile_n, depth = config.tile
    variants = [variant for variant in all_configs() if kernel_key(variant) == kernel_key(config)]
    checked = set()
    for variant, majors in zip(variants, itertools.cycle(ALL_MAJORS)):
        m, n, k = (
            2 * tile_m - 3,
            2 * tile_n - (8 if is_lean(config) else 4),
            (2 * variant.split_k + 1) * depth - 5,
        )
        if refusal(
            variant, Problem(DTYPES.index("float32"), 2, m, n, k, *majors), describe_device(0)
        ):
            continue
        a, b = floats(2, m, k), floats(2, k, n)
        a[0, 1, 0], a[1, -1, -1], a[1, 9, k // 2] = -torch.inf, torch.inf, torch.nan
        b[0, 0, 2], b[1, k // 2, -1], b[1, 3, -1] = torch.inf, -torch.inf, torch.inf
        # Too large to split, and too large in their product.
        a[1, 4] *= 2.0**110
        a[0, -2] *= 2.0**45
        b[0, :, 7] *= 2.0**45
        a, b = embed(a, transposed=not majors[0]), embed(b, transposed=majors[1])
        assert_same(torchlass.matmul(a, b, config=variant), a.double() @ b.double())
        checked.add(variant.split_k)
    assert len(checked) > 1


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize(
    "sizes",
    [(1e-36, 1), (1, 1e-38), (1e-38, 1e30), (1e20, 1e-42), (1e35, 1e-3), (1e12, 1e12)],
    ids=str,
)
def test_tiny_and_huge_inputs_keep_their_precision(config, sizes, hopper):
    a, b = (torch.randn(520, 520, device="cuda") * size for size in sizes)
    exact = a.double() @ b.double()
    assert error(torchlass.matmul(a, b, config=config), exact) <= 1.5 * error(a @ b, exact)


@pytest.mark.gpu
@every_kernel
def test_a_lone_product_that_only_its_pieces_overflow(config, hopper):
    a = torch.diag(2.0 ** torch.linspace(30, 63, 128, device="cuda").round() * 1.25)
    assert_same(torchlass.matmul(a, a, config=config), a.double().square())


@pytest.mark.gpu
@every_kernel
def test_an_infinity_changes_no_other_rows_bits(config, hopper):
    x, weight = torch.randn(2, 200, 264, device="cuda")
    before = torchlass.matmul(x, weight.T, config=config)
    x[0, 0] = -torch.inf
    assert torch.equal(torchlass.matmul(x, weight.T, config=config)[1:], before[1:])


@pytest.mark.gpu
def test_relu_of_minus_infinity_is_zero():
    x, weight = torch.ones(2, 1024, 1024, device="cuda")
    x[0, 0] = -torch.inf
    assert torchlass.linear(x, weight)[0].eq(-torch.inf).all()
    assert torchlass.linear(x, weight, activation="relu")[0].eq(0).all()


def plain_mlp(x, first, last):
    return F.linear(F.linear(x, first).relu(), last)


def gated_mlp(x, gate, up, down):
    return F.linear(F.linear(x, gate).relu() * F.linear(x, up), down)


@pytest.mark.gpu
@pytest.mark.parametrize("config", in_pieces("products", "activation", "gated"), ids=str)
@pytest.mark.parametrize("power", [-130, 100])
def test_fused_ops_and_their_gradients(config, power, hopper):
    """With one scaled tensor, each GEMM has an extreme operand in forward or in backward."""
    for ours, formula, layers in [
        (torchlass.mlp, plain_mlp, 2),
        (torchlass.gated_mlp, gated_mlp, 3),
    ]:
        for scaled in (layers - 1, layers + 1):
            *leaves, grad = tensors = [floats(136, 136) for _ in range(layers + 2)]
            tensors[scaled].mul_(2.0**power * 1.0625)
            wide = as_float64(*(leaf.requires_grad_() for leaf in leaves))
            with preferring(config.__eq__):
                output = ours(*leaves, activation="relu")
                found = [output, *gradients(output, leaves, grad)]
            exact = formula(*wide)
            for actual, expected in zip(found, [exact, *gradients(exact, wide, grad)], strict=True):
                assert error(actual, expected) < 1e-6
