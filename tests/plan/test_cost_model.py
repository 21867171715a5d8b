"""The choice of a config, for devices that are only described."""

import itertools
import re
from dataclasses import replace

import pytest

import torchlass
from support.cards import A100, RTX_4090
from support.checking import H100
from torchlass._build.codegen import kernels
from torchlass._plan import cost_model
from torchlass._plan.candidates import all_configs, find_tiling, refusal
from torchlass._plan.cost_terms import tensor_core_rate
from torchlass._plan.planner import _choose, lower
from torchlass._runtime import native
from torchlass._spec.config import parse_config
from torchlass._spec.copies import Copy
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.families import BUILT_IN, CUSTOM_PREFIX, FAMILIES
from torchlass._spec.problem import Problem
from torchlass._spec.staging import staging, subtile_cols
from torchlass._spec.tilings import ALL_MAJORS, FMA_SCHEDULES

BUILT = {
    kernel.name
    for choice in itertools.product(BUILT_IN, ["hopper", "portable", "reference"], DTYPES)
    for kernel in kernels(*choice)
}


def blocks(config, m, n):
    return -(-m // config.tile[0]) * -(-n // config.tile[1]) * config.split_k


def test_the_build_holds_exactly_the_menu(built):
    found = {
        name
        for name in native.binding.kernel_names()
        if not re.search(f"{CUSTOM_PREFIX}|probe", name)
    }
    assert found == {name for name in BUILT if "90" in native.architectures or "hopper" not in name}


@pytest.mark.parametrize("name", [*BUILT_IN, "fullest", "fullest_gradient"])
def test_every_launch_has_room_for_its_stages_and_slots(name):
    fullest = torchlass.Epilogue(
        "return x;", derivative=dict.fromkeys("xab", "return 1;"), tensors=["a", "b"]
    )
    family = FAMILIES[name.replace("fullest", fullest._family)]
    counts = range(1, len(family.outputs) + 1), range(len(family.sources) + 1)
    for tiling, *launch in itertools.product(family.tilings, *counts):
        for dtype in tiling.dtypes if subtile_cols(family, tiling, tiling.dtypes[0]) else ():
            stages, stores, sources = staging(family, tiling, dtype, *launch)
            assert 2 <= stages <= staging(family, tiling, dtype, 0, 0).stages
            assert sources >= 1 and stores >= 1


def test_each_segment_along_n_starts_a_new_tile():
    whole = Problem(DTYPES.index("bfloat16"), 1, 2048, 3072, 2048, family="linears", outputs=1)
    apart = whole._replace(second_n=512, third_n=512)
    assert cost_model.choose(whole, H100).tile[1] == 192
    assert 512 % cost_model.choose(apart, H100).tile[1] == 0


def test_configs_survive_as_text():
    assert all(parse_config(str(config)) == config for config in all_configs())


@pytest.mark.parametrize(
    ("stored", "nearest"),
    [
        ("128x112x64 cooperative cluster=1x2 split_k=2 in cluster", (128, 96, 64)),
        ("128x192x64 cooperative split_k=7 in workspace", (128, 224, 64)),
        ("64x96x64 streaming", (64, 64, 64)),
        ("112x64x64 cooperative swap", (128, 64, 64)),
        ("176x128x64 cooperative swap", (160, 128, 64)),
        ("8x64x64 streaming swap split_k=4 in cluster", (16, 64, 64)),
    ],
)
def test_a_config_of_a_retired_tile_runs_on_the_nearest(stored, nearest):
    config = _choose(0, Problem(1, 1, 512, 512, 4096), H100, f"hopper {stored}", required=True)
    assert config == replace(parse_config(f"hopper {stored}"), tile=nearest)


def test_it_still_runs_if_the_nearest_cannot_have_its_cluster():
    problem, stored = Problem(1, 1, 512, 512, 4096), "hopper 128x112x64 cooperative cluster=1x16"
    assert _choose(0, problem, H100, stored, required=True) == cost_model.choose(problem, H100)


@pytest.mark.parametrize(
    ("problem", "text"),
    [
        (Problem(0, 1, 512, 512, 4096), "hopper 128x224x64 cooperative"),
        (Problem(1, 1, 512, 512, 4096, False, False), "hopper 160x128x64 cooperative swap"),
    ],
)
def test_a_tile_that_is_left_out_for_a_dtype_or_layout_gives_way(problem, text):
    assert refusal(parse_config(text), problem, H100)
    assert _choose(0, problem, H100, text, required=True) == cost_model.choose(problem, H100)


@pytest.mark.parametrize("dtype", [0, 1])
@pytest.mark.parametrize("family", BUILT_IN)
def test_every_family_has_a_kernel_for_both_halves(family, dtype):
    """But for those whose callers have only bfloat16, or no tensor of the dtype."""
    if dtype == 0 and re.fullmatch("leading.*|fp8.*float", family):
        dtype = 1
    spec = FAMILIES[family]
    for majors, m, invariant in itertools.product(spec.majors, [1, 8192], [False, True]):
        problem = Problem(dtype, 1, m, 512, 1024, *majors, family=family, segments=spec.segments_k)
        assert lower(cost_model.choose(problem, H100, invariant), problem, H100).kernel in BUILT


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
def test_every_problem_gets_a_kernel_that_can_run_it(device):
    sizes = [(1, 1, 1), (5, 7, 0), (8, 4096, 4096), (64, 64, 2**20), (2**22, 50257, 768)]
    for dtype, size, majors, aligned in itertools.product(
        [1, 2, 3], sizes, ALL_MAJORS, [True, False]
    ):
        problem = Problem(dtype, 1, *size, *majors, aligned, aligned, aligned)
        config = cost_model.choose(problem, device)
        assert config == cost_model.ranked(problem, device)[0]
        assert refusal(config, problem, device) is None
        assert lower(config, problem, device).kernel in BUILT
        assert device.is_hopper or config.kernel == "portable"


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
@pytest.mark.parametrize(
    ("family", "b_k_major"),
    [
        ("products", False),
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
            for config in cost_model.ranked(problem, device)
        )
        assert cost_model.ranked(problem, device)


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
def test_large_problems_get_large_tiles_and_no_split(device):
    config = cost_model.choose(Problem(1, 1, 8192, 8192, 8192), device)
    assert config.kernel == ("hopper" if device.is_hopper else "portable")
    assert config.tile[0] * config.tile[1] >= 128 * 128
    assert config.split_k == 1


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.name)
@pytest.mark.parametrize("size", [(8, 1024, 8192), (256, 256, 65536)], ids=str)
def test_small_outputs_with_long_k_still_fill_the_gpu(device, size):
    config = cost_model.choose(Problem(1, 1, *size), device)
    assert blocks(config, *size[:2]) >= device.sms // 3


@pytest.mark.parametrize("tokens", [400, 830])
def test_off_hopper_a_split_has_to_repay_its_second_launch(tokens):
    gradient_of_down = Problem(1, 1, 16, 2048, tokens, False, False, float_output=True)
    assert cost_model.choose(gradient_of_down, A100).split_k == 1
    assert cost_model.choose(Problem(1, 1, tokens, 16, 11008), A100).split_k > 1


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
    assert cost_model.choose(problem, device).schedule == schedule


@pytest.mark.parametrize("a_k_major", [True, False])
def test_attentions_unaligned_batches_in_tf32_are_read_as_they_lie(a_k_major):
    problem = Problem(DTYPES.index("tfloat32"), 300, 197, 64, 197, a_k_major, False, False)
    plan = lower(cost_model.choose(problem, H100), problem, H100)
    assert plan.kernel.endswith(f"gather_{'k' if a_k_major else 'mn'}_mn")
    assert plan.copies == (Copy.NONE, Copy.NONE)


@pytest.mark.parametrize("device", [H100, A100, RTX_4090], ids=lambda device: device.name)
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_invariant_choice_keeps_one_instruction_and_no_split(device, dtype):
    for n, k in [(1024, 4096), (512, 64), (7, 95), (7, 96)]:
        chosen = [
            cost_model.choose(Problem(DTYPES.index(dtype), 1, m, n, k), device, invariant=True)
            for m in (1, 17, 300, 8192)
        ]
        assert {config.split_k for config in chosen} == {1}
        assert len({(config.kernel, config.schedule in FMA_SCHEDULES) for config in chosen}) == 1


def test_a_last_wave_that_is_nearly_empty_is_streamed():
    assert (
        cost_model.choose(Problem(1, 1, 3456, 1536, 22789, False, False), H100).reduction
        == "stream"
    )


def test_decoding_reads_an_unaligned_weight_in_place():
    problem = Problem(1, 1, 2, 5120, 5122, a_aligned=False, b_aligned=False)
    assert lower(cost_model.choose(problem, H100), problem, H100).copies == (Copy.NONE, Copy.NONE)


def test_an_h20_multiplies_float32_on_its_fma_units():
    names = ["NVIDIA H20", "NVIDIA H20-3e", "NVIDIA H200", "NVIDIA H100 80GB HBM3"]
    assert [tensor_core_rate(name) for name in names] == [0.25, 0.25, 1, 1]
    h20 = H100._replace(name=names[0], tensor_core_rate=0.25)
    problem = Problem(DTYPES.index("float32"), 1, 1024, 1024, 1024)
    assert cost_model.choose(problem, H100).kernel == "hopper"
    assert cost_model.choose(problem, h20).schedule in FMA_SCHEDULES


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_unaligned_output_has_a_kernel_wherever_an_aligned_one_has(name):
    family = FAMILIES[name]
    dtypes = {dtype for tiling in family.tilings for dtype in tiling.dtypes}
    for dtype, majors in itertools.product(dtypes, family.majors):
        problem = Problem(DTYPES.index(dtype), 1, 300, 203, 512, *majors, family=name)
        for invariant in (False, True):
            config = cost_model.choose(problem._replace(out_aligned=False), H100, invariant)
            is_staged = config.kernel == "hopper" and "in workspace" not in str(config)
            assert not (is_staged and find_tiling(config, name).is_lean)
            assert config.schedule != "multistage"
