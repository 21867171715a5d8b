"""The portable kernels, with the plans that other cards would get."""

import itertools
from dataclasses import replace

import pytest
import torch

import torchlass
from support.cards import (
    A100,
    B200,
    CARDS,
    RTX_4090,
    leaves_gemms_to_torch,
    planning_for,
    running_as,
)
from support.checking import H100, assert_exact, base_config, check_matmul, embed, integers
from torchlass._cli.check import Case, Check, cases, run_case
from torchlass._plan import cost_model
from torchlass._plan.candidates import all_configs, refusal
from torchlass._plan.planner import lower
from torchlass._spec.dtypes import DTYPES, HALVES
from torchlass._spec.families import BUILT_IN, FAMILIES
from torchlass._spec.portable import BLOCK_RESERVED_BYTES
from torchlass._spec.problem import Problem
from torchlass._spec.staging import STRIP_ROWS, subtile_cols

UNSCALED = [name for name in BUILT_IN if not FAMILIES[name].has_scales]
MULTISTAGE = [t for t in FAMILIES["linear"].tilings if t.schedule == "multistage"]
every_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
# One for each size of shared memory.
every_ring = pytest.mark.parametrize("card", [RTX_4090, A100, B200], ids=lambda card: card.name)


def problems_of(name):
    """With all of the family's tensors and segments, which take the most room."""
    family = FAMILIES[name]
    dtypes = {dtype for tiling in family.tilings for dtype in tiling.dtypes}
    for dtype, majors, m in itertools.product(sorted(dtypes), family.majors, [1, 300, 8192]):
        yield Problem(DTYPES.index(dtype), 1, m, 4096, 2048, *majors, family=name)._replace(
            sources=len(family.sources),
            outputs=len(family.outputs),
            segments=family.segments_k if dtype in HALVES else 1,
        )


@every_card
@pytest.mark.parametrize("name", UNSCALED)
def test_every_family_has_plans_and_each_fits_the_card(name, card):
    family = FAMILIES[name]
    tilings = {base_config(tiling): tiling for tiling in family.tilings}
    for problem in problems_of(name):
        configs = cost_model.ranked(problem, card)
        assert configs
        for config in configs:
            tiling, plan = tilings[replace(config, split_k=1)], lower(config, problem, card)
            stages, store_slots, source_slots = plan.staging
            ring = max(stages, tiling.stages) * tiling.stage_bytes(problem.dtype)
            assert ring + BLOCK_RESERVED_BYTES <= card.sm_shared_bytes
            assert stages <= max(tiling.stages, tiling.most_stages)
            buffers = store_slots * problem.outputs + source_slots * problem.sources
            elements = STRIP_ROWS * subtile_cols(family, tiling, problem.dtype)
            assert (
                config.split_k > 1
                or 2 * elements * buffers * tiling.warps[0] * tiling.warps[1] <= ring
            )


@every_card
def test_only_fp8_has_no_plan(card):
    without = set()
    for name in BUILT_IN:
        problem = next(problems_of(name))
        if all(refusal(config, problem, card) for config in all_configs(name)):
            without.add(name)
    assert without == {name for name in BUILT_IN if FAMILIES[name].scale_rows is not None}


@every_card
def test_two_blocks_of_the_usual_tile_share_an_sm(card):
    tiling = MULTISTAGE[0]
    stages = lower(base_config(tiling), Problem(1, 1, 4096, 4096, 4096), card).staging.stages
    assert (
        2 * (stages * tiling.stage_bytes("bfloat16") + BLOCK_RESERVED_BYTES) <= card.sm_shared_bytes
    )


def test_a_block_that_has_its_sm_to_itself_gets_a_longer_ring():
    config = next(base_config(tiling) for tiling in MULTISTAGE if tiling.tile == (64, 128, 64))
    plans = [lower(config, Problem(1, 1, m, 4096, 4096), A100) for m in (64, 8192)]
    assert [plan.staging.stages for plan in plans] == [6, 3]


def test_a_family_with_a_fixed_ring_keeps_it_though_another_has_its_tile(monkeypatch):
    fixed = replace(MULTISTAGE[0], stages=4, most_stages=0)
    monkeypatch.setitem(FAMILIES, "fixed", replace(FAMILIES["linear"], tilings=(fixed,)))
    problem = Problem(1, 1, 512, 512, 512, family="fixed", outputs=1)
    assert lower(base_config(fixed), problem, A100).staging.stages == 4


@every_card
def test_the_tile_follows_the_number_of_tokens(card):
    configs = [cost_model.choose(Problem(1, 1, m, 14336, 4096), card) for m in (8, 64, 8192)]
    assert {config.schedule for config in configs} == {"multistage"}
    few, some, many = (config.tile[0] for config in configs)
    assert few <= 32 <= some <= 64 and many == 128


@pytest.mark.parametrize("name", UNSCALED)
def test_hopper_lists_them_but_keeps_to_its_own(name):
    for problem in problems_of(name):
        schedules = [config.schedule for config in cost_model.ranked(problem, H100)]
        assert schedules[0] != "multistage"
        assert "multistage" in schedules or problem.dtype not in HALVES


@pytest.mark.gpu
@every_ring
@pytest.mark.parametrize("tiling", MULTISTAGE, ids=lambda tiling: str(base_config(tiling)))
def test_every_depth_around_each_length_of_the_ring(tiling, card):
    tile_m, tile_n, depth = tiling.tile
    with planning_for(card):
        for majors, steps, tail in itertools.product(tiling.majors, [1, 2, 5, 13], [0, 3]):
            m, n, k = tile_m + 8 - tail, 2 * tile_n - 8 + tail, steps * depth + tail
            # With many tiles, blocks share an SM and have shorter rings.
            for batch in (1, 200):
                check_matmul(base_config(tiling), m, n, k, majors=majors, batch=(batch,))
        # Rows that end inside a chunk, in a K of whole steps.
        check_matmul(base_config(tiling), tile_m + 3, tile_n + 5, 4 * depth, majors=majors)


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [1, 2, 5])
def test_a_part_of_k_may_begin_and_end_in_any_segment(parts):
    config = str(replace(base_config(MULTISTAGE[0]), split_k=parts))
    for depths in [(64, 32, 128, 96), (8, 0, 300, 1), (0, 0, 0, 400), (333, 16, 0, 0)]:
        a, b = ([embed(integers(rows, k)) for k in depths] for rows in (150, 264))
        operands = [a[0], b[0], *itertools.chain(*zip(b[1:], a[1:], strict=True))]
        (y,) = torch.ops.torchlass.gemm_fused(
            "products", operands, [], [], [], "", [], 1, False, False, config
        )
        assert_exact(y, torch.cat(a, 1).double() @ torch.cat(b, 1).double().T)


@pytest.mark.gpu
@every_ring
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [5, 300, 2100])
def test_every_function_forward_and_backward(tokens, dtype, card):
    with running_as(card):
        for case in cases(tokens, 4104, 264, "cuda"):
            outcome = run_case(case, dtype, "cuda")
            assert outcome.passed, (case.name, outcome)
            allowed = {"portable", *["torch"] * leaves_gemms_to_torch(card)}
            assert {*outcome.ran_on.split(", ")} <= ({"-"} if case.name == "norm" else allowed)


def test_the_check_passes_what_is_right_and_nothing_else(device):
    for case in cases(37, 40, 24, device):
        assert run_case(case, torch.bfloat16, device).passed, case.name
    shapes, formula = [(37, 24), (40, 24)], torch.nn.functional.linear
    for wrong in (
        lambda x, w: torchlass.linear(x, w) * 1.02,
        lambda x, w: torchlass.linear(x, w.detach() + 0 * w),
        lambda x, w: torchlass.linear(x, w) * torch.nan,
    ):
        assert not run_case(Case("", wrong, formula, shapes), torch.bfloat16, device).passed


@pytest.mark.gpu
def test_the_check_covers_each_dtype_and_races_twelve_gemms():
    lines = list(check := Check())
    assert check.failures == 0, "\n".join(line for line in lines if "WRONG" in line)
    assert {line[32:42].strip() for line in lines if " ok " in line} == {*HALVES, "float32"}
    assert sum(" x " in line for line in lines) == 12
