"""The choice among the ways to multiply by a packed weight, for a device that is only described."""

import itertools
import statistics
from pathlib import Path

import pytest
import torch

from benchmarks import fit, packed_sweep
from support.branches import packed_product
from support.cards import A100, B200, CARDS, L4, RTX_4090
from support.checking import H100
from support.converting import Gemms
from support.packing import random_weight
from torchlass._plan import cost_model, packed_costs
from torchlass._plan.candidates import all_configs, find_tiling, refusal
from torchlass._plan.packed_ways import HOPPER, few_rows_are_quicker, limits_of, rows_to_unpack
from torchlass._plan.planner import _choose, lower
from torchlass._spec.config import parse_config
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.packed_families import PACKED_FAMILIES
from torchlass._spec.portable import BLOCK_RESERVED_BYTES
from torchlass._spec.problem import Problem
from torchlass._weights import packed_format

SWEEP = Path(fit.__file__).parent / "sweeps" / "packed" / "h100.jsonl.xz"


def problem(m, n, k, family="packed"):
    return Problem(DTYPES.index("bfloat16"), 1, m, n, k, family=family, outputs=1)


def test_just_the_built_kernels_have_costs():
    families = [name for name in PACKED_FAMILIES if packed_costs.covers(problem(1, 1, 1, name))]
    configs = [config for name in families for config in all_configs(name)]
    built = {packed_costs.kernel_of(config) for config in configs if config.kernel == "hopper"}
    costs = packed_costs.stored_costs()
    assert set(costs) == built
    assert {len(row) for row in costs.values()} == {len(packed_costs.TERMS)}


def test_the_costs_pick_near_the_best_of_the_stored_sweep():
    regrets = packed_sweep.regrets(fit.read_sweeps([SWEEP]))
    assert len(regrets) > 300 and statistics.mean(regrets) < 0.02 and max(regrets) < 0.2


def test_a_fit_follows_the_times():
    records = fit.read_sweeps([SWEEP])[:20]
    for record, name in itertools.product(records, ["int4", "int8"]):
        record[name] = {way: 2 * time for way, time in record[name].items()}
    step, kernel = packed_costs.TERMS.index("step"), "32x64x128"
    ratio = packed_sweep.fit(records)[kernel][step] / packed_costs.stored_costs()[kernel][step]
    assert 1.6 < ratio < 2.4


@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_no_invariant_choice_takes_k_in_another_order(family):
    few = problem(8, 4096, 4096, family)
    assert cost_model.choose(few, H100).tile[0] == 16
    assert all(config.tile[0] > 16 for config in cost_model.ranked(few, H100, invariant=True))


def test_a_tile_that_only_another_family_has_retired_stays_itself():
    text = "hopper 256x128x64 cooperative swap"
    assert _choose(0, problem(512, 4096, 4096), H100, text, True) == parse_config(text)


@pytest.mark.parametrize(
    ("rows", "outputs", "depth", "bits", "passes", "expected"),
    [
        (1, 14336, 4096, 4, 0, True),
        (8, 4096, 4096, 4, 0, False),
        (8, 4096, 4096, 4, 1, True),
        (1, 9216, 3072, 4, 0, True),
        (8, 14336, 4096, 4, 0, False),
        (1, 14336, 4096, 8, 0, False),
        # Nearly half of a step would be padding.
        (2, 13824, 1152, 4, 0, False),
    ],
)
def test_decodings_kernel_runs_where_it_pays(rows, outputs, depth, bits, passes, expected):
    assert few_rows_are_quicker(rows, outputs, depth, bits, passes, HOPPER) == expected


@pytest.mark.parametrize(("rows", "way"), [(1, "packed_few_rows"), (9, "packed"), (1200, "plain")])
def test_each_way_is_taken(device, rows, way):
    weight, _ = random_weight(("int4", 32, False), 8, 64, device=device)
    with torch.no_grad(), Gemms() as gemms:
        packed_product(torch.ones(rows, 64, device=device, dtype=torch.bfloat16), weight)
    assert gemms.counts == {way: 1}


@pytest.mark.parametrize("family", PACKED_FAMILIES)
@pytest.mark.parametrize("m", [1, 40, 5000])
def test_hopper_lists_the_portable_kernels_last(family, m):
    kernels = [config.kernel for config in cost_model.ranked(problem(m, 4096, 4096, family), H100)]
    assert kernels == sorted(kernels) and set(kernels) == {"hopper", "portable"}


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_every_card_has_plans_of_which_two_blocks_fit(family, card):
    for dtype, m, invariant in itertools.product(["float16", "bfloat16"], [1, 300], [False, True]):
        given = problem(m, 4096, 4096, family)._replace(dtype_index=DTYPES.index(dtype))
        given = given._replace(sources=len(PACKED_FAMILIES[family].sources))
        configs = cost_model.ranked(given, card, invariant)
        assert configs
        for config in configs:
            tiling, stages = find_tiling(config, family), lower(config, given, card).staging.stages
            assert config.schedule == "unpacking" and tiling.stages <= stages <= tiling.most_stages
            fewest, ring = (count * tiling.stage_bytes(dtype) for count in (tiling.stages, stages))
            room = card.sm_shared_bytes
            assert max(2 * (fewest + BLOCK_RESERVED_BYTES), ring + BLOCK_RESERVED_BYTES) <= room


def test_k_is_split_only_where_sms_would_be_idle():
    few, many = (cost_model.choose(problem(m, 4096, 14336), A100) for m in (64, 640))
    assert few.split_k > 1 and many.split_k == 1 and many.tile[0] == 64
    three = problem(16, 3072, 14336)._replace(second_n=1024, third_n=1024)
    assert "share a launch" in refusal(few, three, A100)
    chosen = cost_model.choose(three, A100)
    assert chosen.split_k == 1 and chosen.tile[0] == 16


def test_the_quicker_the_memory_the_sooner_a_weight_is_written_out():
    rows = [rows_to_unpack(4096, limits_of(card)) for card in (B200, A100, RTX_4090)]
    assert 64 < rows[0] < 256 < rows[1] < 1024 < rows[2] < 4096
    assert [rows_to_unpack(depth, limits_of(H100)) for depth in (768, 4096)] == [1536, 3072]


def test_where_memory_is_the_limit_decodings_kernel_takes_what_it_can():
    sizes = 6, 4096, 4096, 4, 0
    assert few_rows_are_quicker(*sizes, limits_of(L4))
    assert not few_rows_are_quicker(*sizes, limits_of(A100))


@pytest.mark.parametrize(("card", "way"), [(B200, "plain"), (A100, "packed")], ids=["B200", "A100"])
def test_the_way_follows_the_card(device, monkeypatch, card, way):
    monkeypatch.setattr(packed_format, "limits_at", lambda _: limits_of(card))
    weight, _ = random_weight(("int4", 32, False), 8, 64, device=device)
    with torch.no_grad(), Gemms() as gemms:
        packed_product(torch.ones(300, 64, device=device, dtype=torch.bfloat16), weight)
    assert gemms.counts == {way: 1}
