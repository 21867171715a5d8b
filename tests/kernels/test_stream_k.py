"""Stream-K in every kernel that has it. Integers make its sums those of the uncut tile."""

from dataclasses import replace

import pytest
import torch

import torchlass
from support.checking import (
    assert_exact,
    assert_repeatable,
    base_config,
    gradients,
    integers,
    precision,
)
from tests.tools.launching import launches
from torchlass._plan.candidates import refusal
from torchlass._plan.device import describe_device
from torchlass._spec.config import parse_config
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.families import BUILT_IN, FAMILIES
from torchlass._spec.problem import Problem

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
KERNELS = [
    (name, base_config(tiling), dtype)
    for name in BUILT_IN
    for tiling in FAMILIES[name].tilings
    for dtype in tiling.dtypes
    if FAMILIES[name].streams_k(tiling)
]
LARGE = [
    parse_config(f"hopper {kernel} split_k=5 in stream")
    for kernel in ("128x256x64 cooperative", "128x192x64 pingpong cluster=2x1")
]


def results(problem, config):
    torch.manual_seed(0)
    with precision(problem.dtype):
        paths = launches(problem, config, True, lambda shape, **kind: integers(*shape, **kind))
        return [output for launch in paths for output in launch()]


@pytest.mark.parametrize(("name", "config", "dtype"), KERNELS, ids=str)
def test_cut_tiles_give_the_bits_of_whole_ones(name, config, dtype):
    family, checked = FAMILIES[name], 0
    tile_m, tile_n, depth = config.tile
    # Five main pieces; one and a tail; two and a tail, after waves drawn from a counter.
    for rows, cols, cluster in [(3, 4, (1, 2)), (11, 8, (1, 1)), (31, 10, (2, 1))]:
        size = rows * tile_m - 8, cols * tile_n // family.stacked - 16, 70 * depth - 8
        cut = replace(config, cluster=cluster, split_k=5, reduction="stream")
        for majors in dict.fromkeys([family.majors[0], family.majors[-1]]):
            problem = Problem(DTYPES.index(dtype), 1, *size, *majors, family=name)
            if refusal(cut, problem, describe_device(0)) is None:
                assert all(map(torch.equal, results(problem, cut), results(problem, config)))
                checked += 1
    assert checked > 0


@pytest.mark.parametrize("config", LARGE, ids=str)
def test_cut_tiles_of_several_batches(config):
    a, b = integers(47, 250, 2500), integers(47, 2500, 504)
    assert_exact(torchlass.matmul(a, b, config=config), a.double() @ b.double())


@pytest.mark.parametrize("config", LARGE, ids=str)
def test_a_bias_gradient_where_only_some_tiles_are_cut(config):
    x, dy = integers(3000, 248), integers(3000, 150 * 128)
    weight, bias = integers(150 * 128, 248, grad=True), integers(150 * 128, grad=True)
    torch.full((2**24,), torch.nan, device="cuda")  # The allocator hands this out again.
    with torchlass.record() as calls:
        dw, db = gradients(
            torchlass.linear(x, weight, bias, config=replace(config, split_k=4)), (weight, bias), dy
        )
    assert calls[-1].config.reduction == "stream"
    assert_exact(dw, dy.double().T @ x.double())
    assert_exact(db, dy.double().sum(0))


@pytest.mark.parametrize("config", LARGE, ids=str)
@pytest.mark.parametrize("rows", [500, 2900])
def test_the_order_of_arrival_changes_no_bit(rows, config):
    x, weight = (torch.randn(n, 3072, device="cuda", dtype=torch.bfloat16) for n in (rows, 768))
    assert_repeatable(lambda: torchlass.linear(x, weight, out_dtype=torch.float32, config=config))
