"""float32, at full precision and in TF32."""

import itertools
import os
import random
from dataclasses import replace

import pytest
import torch

import torchlass
from benchmarks.accuracy import INPUTS, error
from examples.softcap import softcap
from support.checking import (
    assert_exact,
    base_config,
    check_matmul,
    embed,
    gradients,
    integers,
    is_lean,
    precision,
)
from torchlass._plan.candidates import all_configs, kernel_key, refusal
from torchlass._plan.device import describe_device
from torchlass._spec.dtypes import DTYPES, FLOATS
from torchlass._spec.families import FAMILIES
from torchlass._spec.problem import Problem
from torchlass._spec.tilings import ALL_MAJORS

pytestmark = pytest.mark.gpu

TILINGS = FAMILIES["linear"].tilings
KERNELS = [(base_config(t), dtype) for t in TILINGS for dtype in FLOATS if dtype in t.dtypes]
FULL_PRECISION = [config for config, dtype in KERNELS if dtype == "float32"]


def needs_its_gpu(config, request):
    if config.kernel == "hopper":
        request.getfixturevalue("hopper")


@pytest.fixture(params=KERNELS, ids=lambda kernel: f"{kernel[1]} {kernel[0]}")
def kernel(request):
    needs_its_gpu(request.param[0], request)
    with precision(request.param[1]):
        yield request.param


@pytest.fixture(params=FULL_PRECISION, ids=str)
def config(request):
    needs_its_gpu(request.param, request)
    return request.param


def test_sizes_around_a_tile_in_every_layout(kernel):
    config, _ = kernel
    tile_m, tile_n, depth = config.tile
    for majors in ALL_MAJORS:
        for (m, n, k), options in [
            ((tile_m, tile_n, depth), {}),
            ((tile_m + 1, tile_n - 1, depth - 1), {"offset": 1, "pad": 1}),
            ((tile_m - 1, tile_n + 8, depth + 1), {}),
            ((3 * tile_m + 8, 3 * tile_n - 8, 13 * depth + 8), {}),
            ((2 * tile_m - 1, 2 * tile_n + 8, 3 * depth), {"batch": (67,)}),
        ]:
            check_matmul(config, m, n, k, dtype=torch.float32, majors=majors, **options)
    check_matmul(config, 1, 1, 1, dtype=torch.float32)


def test_clusters_and_splits(kernel):
    config, dtype = kernel
    tile_m, tile_n, depth = config.tile
    shuffler, checked = random.Random(0), 0
    for variant in all_configs():
        majors = shuffler.choice(ALL_MAJORS)
        size = 3 * tile_m - 3, 3 * tile_n - 8, (2 * variant.split_k + 1) * depth - 8
        problem = Problem(DTYPES.index(dtype), 2, *size, *majors)
        if kernel_key(variant) == kernel_key(config) and not refusal(
            variant, problem, describe_device(0)
        ):
            check_matmul(variant, *size, dtype=torch.float32, majors=majors, batch=(2,))
            checked += 1
    assert checked > 1


def test_unaligned_operands_bias_and_source(kernel):
    config, _ = kernel
    m, n, k = (
        5 * config.tile[0] + 3,
        3 * config.tile[1] + 7 + is_lean(config),
        4 * config.tile[2] + 1,
    )
    x, weight = (integers(rows, k, dtype=torch.float32) for rows in (m, n))
    product = x.double() @ weight.double().T
    for variant, shape in itertools.product(
        [config, replace(config, split_k=2)], [(n,), (m, 1), (m, n)]
    ):
        addend = integers(*shape, dtype=torch.float32)
        assert_exact(torchlass.linear(x, weight, addend, config=variant), product + addend)
        other = embed(weight.T, offset=1, pad=1)
        scaled = torchlass.addmm(addend, x, other, beta=-2, alpha=0.5, config=variant)
        assert_exact(scaled, 0.5 * product - 2 * addend)


def test_the_identity_returns_its_input(config):
    x = torch.randn(200, 264, device="cuda") * 10 ** torch.empty(200, 264).uniform_(-45, 37).cuda()
    largest = torch.finfo(x.dtype).max
    x[0, :4] = torch.tensor([largest, -largest, 2.0**-126 * (2 - 2.0**-23), 1 - 2.0**-24])
    for stored in (x, embed(x, transposed=True)):
        assert torch.equal(torchlass.matmul(stored, torch.eye(264).cuda(), config=config), x)
        assert torch.equal(torchlass.matmul(torch.eye(200).cuda(), stored, config=config), x)


def test_infinities_and_nans_reach_the_same_outputs(kernel):
    a, b = torch.randn(200, 264, device="cuda"), torch.randn(264, 136, device="cuda")
    a[3, 263], a[150, 0], b[77, 135], b[32, 8] = torch.inf, torch.nan, -torch.inf, torch.nan
    a[9], b[:, 20] = 1e30, 1e30
    ours, theirs = torchlass.matmul(a, b, config=kernel[0]), a @ b
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    assert ours[theirs.isnan()].isnan().all()


ACCURACY_SIZES = [
    (2048, 2048, 4096),
    (4096, 3072, 768),
    (3072, 768, 8192),
    (4096, 4096, 96),
    (4096, 4096, 24),
    (2048, 512, 64),
    (512, 512, 512),
    (64, 256, 256),
    (256, 1000, 2048),
    (16, 4096, 4096),
    (8, 768, 3072),
    (1, 3072, 768),
    (1, 4096, 4096),
]


@pytest.mark.parametrize("draw", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("size", ACCURACY_SIZES, ids=str)
def test_error_is_at_most_half_again_cublass(size, draw, hopper):
    m, n, k = size
    x, weight = (draw(torch.empty(rows, k, device="cuda")) for rows in (m, n))
    exact = x.double() @ weight.double().T
    assert error(torchlass.linear(x, weight), exact) <= 1.5 * error(x @ weight.T, exact)


@pytest.mark.parametrize("draw", INPUTS.values(), ids=INPUTS)
def test_every_kernel_has_its_precision(kernel, draw):
    a, b = (draw(torch.empty(shape, device="cuda")) for shape in [(2048, 1024), (1024, 2048)])
    exact = a.double() @ b.double()
    assert error(torchlass.matmul(a, b, config=kernel[0]), exact) <= 1.5 * error(a @ b, exact)


@pytest.mark.parametrize(
    "allow_tf32",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["high", "medium", "allow_tf32", "fp32_precision"],
)
def test_tf32_only_where_torchs_settings_allow_it(allow_tf32):
    x, weight = (torch.randn(2048, 2048, device="cuda", requires_grad=True) for _ in range(2))
    exact = x.double() @ weight.double().T

    def run():
        with torchlass.record() as calls:
            y = torchlass.linear(x, weight)
            gradients(y, (x, weight), y)
        return [call.dtype for call in calls], error(y, exact) > 1e-5

    with precision("float32"):
        assert run() == (["float32"] * 3, False)
        allow_tf32()
        assert run() == (["tfloat32"] * 3, True)
    assert run() == (["float32"] * 3, False)


@pytest.mark.isolated
def test_the_environment_can_forbid_tf32():
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    x = torch.randn(2048, 2048, device="cuda")
    with precision("tfloat32"):
        assert error(torchlass.linear(x, x), x.double() @ x.double().T) < 1e-5


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [(2049, 2051, 65), (512, 512, 16384), (8, 4099, 4097)], ids=str)
def test_scratch_is_at_most_half_again_the_operands(size, dtype):
    m, n, k = size
    a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
    out = a.new_empty(m, n)
    with precision(dtype):
        for config in torchlass.configs(a, b)[:20]:
            torch.cuda.reset_peak_memory_stats()
            torchlass.matmul(a, b, out=out, config=config)
            stats = torch.cuda.memory_stats()
            scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
            assert scratch <= 1.5 * (a.nbytes + b.nbytes)


def test_a_16_bit_config_is_refused():
    x = integers(64, 64)
    config = next(c for c in torchlass.configs(x, x) if c.schedule == "multistage")
    with pytest.raises(ValueError, match="not built for float32"):
        torchlass.matmul(x.float(), x.float(), config=config)


def test_a_users_epilogue(hopper):
    x, weight = torch.randn(2048, 512, device="cuda"), torch.randn(2048, 512, device="cuda")
    exact = 30 * torch.tanh(x.double() @ weight.double().T / 30)
    assert error(torchlass.linear(x, weight, activation=softcap(cap=30.0)), exact) < 1e-6
