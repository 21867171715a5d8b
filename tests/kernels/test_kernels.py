"""Every 16-bit kernel on the menu, forced in turn."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchlass
from support.checking import (
    MENU,
    assert_exact,
    assert_repeatable,
    assert_within_rounding,
    check_matmul,
    embed,
    gradients,
    integers,
    is_lean,
)
from torchlass._plan.candidates import all_configs, find_tiling, refusal
from torchlass._plan.device import describe_device
from torchlass._spec.problem import Problem
from torchlass._spec.tilings import ALL_MAJORS, WGRAD

pytestmark = pytest.mark.gpu


@pytest.fixture(params=MENU, ids=str)
def config(request):
    if request.param.kernel == "hopper":
        request.getfixturevalue("hopper")
    return request.param


every_dtype = pytest.mark.parametrize(
    ("config", "dtype"),
    [(c, getattr(torch, name)) for c in MENU for name in find_tiling(c, "linear").dtypes],
    indirect=["config"],
    ids=str,
)


def can_run(config, m, n, k, majors=(True, True), batch=1):
    return refusal(config, Problem(1, batch, m, n, k, *majors), describe_device(0)) is None


def layouts_for(config):
    return [majors for majors in ALL_MAJORS if can_run(config, 256, 256, 4096, majors)]


@every_dtype
def test_sizes_around_a_tile_in_every_layout(config, dtype):
    tile_m, tile_n, depth = config.tile
    for majors in layouts_for(config):
        for m, n, k in [
            (tile_m, tile_n, depth),
            (tile_m + 1, tile_n - 1, depth - 1),
            (tile_m - 1, tile_n + 8, depth + 1),
            (max(tile_m - 8, 2), tile_n + 1, 8),
            (3 * tile_m + 8, 3 * tile_n - 8, 13 * depth + 8),
        ]:
            check_matmul(config, m, n, k, dtype=dtype, majors=majors)
    if can_run(config, 1, 1, 1):
        check_matmul(config, 1, 1, 1, dtype=dtype)


def test_several_waves_of_batched_tiles(config):
    tile_m, tile_n, depth = config.tile
    batch = describe_device(0).sms // 2 + 1
    for majors in layouts_for(config):
        check_matmul(
            config, 3 * tile_m - 1, 3 * tile_n + 8, 3 * depth + 8, majors=majors, batch=(batch,)
        )


@pytest.mark.parametrize("steps", [1, 2])
def test_a_block_takes_many_tiles_with_a_short_k(config, steps):
    """The producer then runs several tiles ahead, and ping-pong's turns come quickly."""
    tile_m, tile_n, depth = config.tile
    options = {"majors": layouts_for(config)[0], "batch": (2 * describe_device(0).sms,)}
    check_matmul(config, 2 * tile_m, 4 * tile_n, steps * depth, **options)


def test_unaligned_and_float32_outputs(config):
    majors = layouts_for(config)[0]
    m, n, k = config.tile[0] + 9, 2 * config.tile[1] + 24, 72
    for (offset, pad), out_dtype in itertools.product(
        [(0, 0), (1, 0), (0, 1), (5, 3)], [None, torch.float32]
    ):
        options = {"out_dtype": out_dtype, "offset": offset, "pad": pad}
        check_matmul(config, m, n, k, majors=majors, batch=(2,), **options)


@pytest.mark.parametrize("config", list(filter(is_lean, MENU))[:3], indirect=True, ids=str)
def test_a_lean_tile_leaves_unaligned_tensors_to_another(config):
    x, weight = integers(200, 72), integers(136, 72)
    for width, addend in [(131, integers(131)), (136, embed(integers(200, 136), offset=1))]:
        with torchlass.record() as calls:
            y = torchlass.linear(x, weight[:width], addend, config=config)
        assert not is_lean(calls[0].config)
        assert_exact(y, x.double() @ weight[:width].double().T + addend)


@every_dtype
def test_operands_at_every_misalignment(config, dtype):
    """Most kernels get an aligned copy. The others read these rows in place, between NaNs."""
    tile_m, tile_n, depth = config.tile
    m, n, k = tile_m + 3, tile_n + (8 if is_lean(config) else 5), 7 * depth + 13
    for offset, majors in zip(range(8), itertools.cycle(layouts_for(config))):
        a = embed(integers(2, m, k, dtype=dtype), transposed=not majors[0], offset=offset, pad=1)
        b = embed(
            integers(2, k, n, dtype=dtype), transposed=majors[1], offset=7 - offset, pad=offset
        )
        assert_exact(torchlass.matmul(a, b, config=config), a.double() @ b.double())
    a, b = integers(m, 2 * k, dtype=dtype)[:, ::2], integers(n, 3 * k, dtype=dtype)[:, 1::3].T
    assert_exact(torchlass.matmul(a, b, config=config), a.double() @ b.double())


def test_clusters_and_splits(config):
    family = [
        c
        for c in all_configs()
        if replace(c, cluster=(1, 1), split_k=1, reduction="workspace") == config
    ]
    shuffler = random.Random(0)
    tile_m, tile_n, depth = config.tile
    checked = 0
    for variant in family:
        majors = shuffler.choice(layouts_for(config))
        # Odd tile counts leave part of a cluster outside the output.
        m, n, k = 3 * tile_m - 3, 3 * tile_n - 8, (2 * variant.split_k + 1) * depth - 8
        batch = 40 if variant.split_k == 1 else 2
        if can_run(variant, m, n, k, majors, batch):
            check_matmul(variant, m, n, k, majors=majors, batch=(batch,))
            checked += 1
    assert checked > 1


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
def test_bias_and_source(config, out_dtype):
    m, n, k = 30 * config.tile[0] + 3, 9 * config.tile[1] + 8, 4 * config.tile[2]
    splits = [config, replace(config, split_k=2), replace(config, split_k=3, reduction="cluster")]
    majors = layouts_for(config)[0]
    x = embed(integers(m, k), transposed=not majors[0])
    weight = embed(integers(n, k), transposed=not majors[1])
    product = x.double() @ weight.double().T
    addends = [
        integers(n),
        integers(2 * n + 1)[1::2],
        integers(m, 1),
        embed(integers(m, n)),
        embed(integers(m, n), offset=1, pad=1),
    ]
    for variant, addend in itertools.product(splits, addends):
        if can_run(variant, m, n, k, majors):
            options = {"out_dtype": out_dtype, "config": variant}
            assert_exact(torchlass.linear(x, weight, addend, **options), product + addend)
            scaled = torchlass.addmm(addend, x, weight.T, beta=-2, alpha=0.5, **options)
            assert_exact(scaled, 0.5 * product - 2 * addend)


@every_dtype
def test_parity_with_torch_forward_and_backward(config, dtype):
    x = torch.randn(3, 200, 520, device="cuda", dtype=dtype, requires_grad=True)
    weight = (torch.randn(392, 520, device="cuda", dtype=dtype) * 520**-0.5).requires_grad_()
    bias = torch.randn(392, device="cuda", dtype=dtype, requires_grad=True)
    dy = torch.randn(3, 200, 392, device="cuda", dtype=dtype)

    with torchlass.record() as calls:
        y = torchlass.linear(x, weight, bias, config=config)
        dx, dw, db = gradients(y, (x, weight, bias), dy)
    assert len(calls) == 3
    for call, majors in zip(calls, [(True, True), (True, False), (False, False)], strict=True):
        assert call.config == config or majors not in layouts_for(config)

    rows, dy_rows = x.flatten(0, 1), dy.flatten(0, 1)
    assert_within_rounding(y, x, weight.T, bias.double())
    assert_within_rounding(dx, dy, weight)
    assert_within_rounding(dw, dy_rows.T, rows)
    assert_within_rounding(db, dy.new_ones(600), dy_rows)

    theirs = F.linear(x, weight, bias)
    for ours, expected in zip(
        (y, dx, dw, db), (theirs, *gradients(theirs, (x, weight, bias), dy)), strict=True
    ):
        tolerance = 2 * torch.finfo(dtype).eps
        torch.testing.assert_close(
            ours, expected, rtol=tolerance, atol=tolerance * expected.std().item()
        )
    product = torchlass.matmul(x, weight.T, config=config)
    torch.testing.assert_close(product, torch.matmul(x, weight.T), rtol=tolerance, atol=tolerance)


def test_bias_gradient_comes_out_of_the_weight_gradient(config):
    """Both layouts of the weight, so that either operand is the one summed."""
    variants = [
        config,
        replace(config, cluster=(2, 1)),
        replace(config, cluster=(1, 2), split_k=2, reduction="cluster"),
        replace(config, split_k=4),
    ]
    for variant, transposed, (n, k) in itertools.product(
        variants, [False, True], [(523, 40), (1544, 3208)]
    ):
        x, dy = integers(1000, k), integers(1000, n)
        weight = embed(integers(n, k), transposed=transposed).requires_grad_()
        bias = integers(n, grad=True)
        # Forward goes to another tile, if this one lacks its layout.
        is_left_out = layouts_for(config) == [WGRAD]
        if is_left_out or can_run(variant, 1000, n, k, (True, not transposed)):
            dw, db = gradients(
                torchlass.linear(x, weight, bias, config=variant), (weight, bias), dy
            )
            assert_exact(dw, dy.double().T @ x.double())
            assert_exact(db, dy.double().sum(0))


def test_repeats_give_the_same_bits(config):
    x = torch.randn(24 * config.tile[0], 136, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(24 * config.tile[1], 136, device="cuda", dtype=torch.bfloat16)
    assert_repeatable(lambda: torchlass.linear(x, weight, config=config))
