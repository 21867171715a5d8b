"""The choice of a config, for devices that are only described."""

import itertools

import pytest
from checking import H100

from torchlass import _cost_model, _native
from torchlass._candidates import all_configs, refusal
from torchlass._codegen import kernel_structs
from torchlass._config import parse_config
from torchlass._menu import ALL_MAJORS, CUSTOM_PREFIX, DTYPES, FAMILIES, FMA_SCHEDULES
from torchlass._planner import lower
from torchlass._problem import Device, Problem

A100 = Device("A100", False, 108, ((108,), (216,)))
RTX_4090 = Device("RTX 4090", False, 128, ((128,), (256,)), fast_tensor_cores=False)
BUILT = {
    name
    for (label, family), kernel, dtype in itertools.product(
        FAMILIES.items(), ["hopper", "portable"], DTYPES
    )
    if not label.startswith(CUSTOM_PREFIX)
    for name in kernel_structs(label, family, kernel, dtype)
}


def blocks(config, m, n):
    return -(-m // config.tile[0]) * -(-n // config.tile[1]) * config.split_k


def test_the_build_holds_exactly_the_menu(built):
    assert {name for name in _native.binding.kernel_names() if CUSTOM_PREFIX not in name} == {
        name for name in BUILT if "90" in _native.architectures or name.startswith("portable")
    }


def test_configs_survive_as_text():
    assert all(parse_config(str(config)) == config for config in all_configs())


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
def test_every_problem_gets_a_kernel_that_can_run_it(device):
    sizes = [(1, 1, 1), (5, 7, 0), (8, 4096, 4096), (64, 64, 2**20), (2**22, 50257, 768)]
    for dtype, size, majors, aligned in itertools.product(
        [1, 2, 3], sizes, ALL_MAJORS, [True, False]
    ):
        problem = Problem(dtype, 1, *size, *majors, aligned, aligned, aligned)
        config = _cost_model.choose(problem, device)
        assert config == _cost_model.ranked(problem, device)[0]
        assert refusal(config, problem, device) is None
        assert lower(config, problem, device).kernel in BUILT
        assert device.is_hopper or config.kernel == "portable"


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
@pytest.mark.parametrize(
    ("family", "b_k_major"),
    [
        ("pair", False),
        ("activation", True),
        ("activation", False),
        ("activation_gradient", True),
        ("activation_gradient", False),
        ("gated", True),
        ("gated_gradient", False),
    ],
)
def test_every_fused_problem_gets_a_kernel_that_is_built(device, family, b_k_major):
    sizes = [(1, 1, 1), (5, 7, 0), (8, 4096, 4096), (8192, 14336, 4096)]
    for dtype, size in itertools.product([1, 2, 3], sizes):
        problem = Problem(dtype, 1, *size, b_k_major=b_k_major, family=family)
        assert all(
            lower(config, problem, device).kernel in BUILT
            for config in _cost_model.ranked(problem, device)
        )
        assert _cost_model.ranked(problem, device)


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
def test_large_problems_get_large_tiles_and_no_split(device):
    config = _cost_model.choose(Problem(1, 1, 8192, 8192, 8192), device)
    assert config.kernel == ("hopper" if device.is_hopper else "portable")
    assert config.tile[0] * config.tile[1] >= 128 * 128
    assert config.split_k == 1


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
@pytest.mark.parametrize("size", [(8, 1024, 8192), (256, 256, 65536)], ids=str)
def test_small_outputs_with_long_k_still_fill_the_gpu(device, size):
    config = _cost_model.choose(Problem(1, 1, *size), device)
    assert blocks(config, *size[:2]) >= device.sms // 3


@pytest.mark.parametrize(
    ("device", "dtype", "schedule"),
    [
        (H100, "float32", "cooperative"),
        (A100, "float32", "gather"),
        (RTX_4090, "float32", "fma"),
        (A100, "tfloat32", "gather"),
    ],
)
def test_float32_takes_tensor_cores_only_where_they_win(device, dtype, schedule):
    problem = Problem(DTYPES.index(dtype), 1, 4096, 4096, 4096)
    assert _cost_model.choose(problem, device).schedule == schedule


@pytest.mark.parametrize("device", [H100, A100, RTX_4090], ids=lambda device: device.name)
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_invariant_choice_keeps_one_instruction_and_no_split(device, dtype):
    for n, k in [(1024, 4096), (512, 64), (7, 95), (7, 96)]:
        chosen = [
            _cost_model.choose(Problem(DTYPES.index(dtype), 1, m, n, k), device, invariant=True)
            for m in (1, 17, 300, 8192)
        ]
        assert {config.split_k for config in chosen} == {1}
        assert len({(config.kernel, config.schedule in FMA_SCHEDULES) for config in chosen}) == 1
