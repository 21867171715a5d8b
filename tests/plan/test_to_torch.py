"""Which GEMMs the planner leaves to torch, on cards that are only described."""

import contextlib
import json

import pytest
import torch

import torchlass
from support.cards import A100, B200, CARDS
from support.checking import H100
from torchlass._plan import cost_model, planner, to_torch, tuning, tuning_file
from torchlass._runtime import routing
from torchlass._runtime.flags import INVARIANT
from torchlass._spec.config import ANY_KERNEL, TORCH, Config
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.families import BUILT_IN, FAMILIES
from torchlass._spec.problem import Problem

THOR = B200._replace(name="Thor", sms=20, capability=(11, 0))
LARGE = Problem(1, 1, 8192, 4096, 4096, outputs=1)
GROUPS = LARGE._replace(family="grouped", batch=8, m=4096)


@pytest.fixture(autouse=True)
def no_winners(monkeypatch):
    monkeypatch.setattr(tuning, "_winners", {})


def choice(problem, card=B200, requested="", required=True):
    return planner._choose(0, problem, card, requested, required)


def large(name):
    family = FAMILIES[name]
    a_k_major, b_k_major = family.majors[0]
    tensors = {"sources": len(family.sources), "outputs": len(family.outputs)}
    return LARGE._replace(family=name, a_k_major=a_k_major, b_k_major=b_k_major, **tensors)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_family_goes_unless_torch_cannot_form_its_sums(name):
    stays = FAMILIES[name].has_scales or name in ("grouped_float", "grouped_depth_float")
    assert to_torch.is_quicker(large(name), B200) != stays


@pytest.mark.parametrize("card", [H100, *CARDS, THOR], ids=lambda card: card.name)
@pytest.mark.parametrize("dtype", DTYPES)
def test_only_capabilities_10_and_11_leave_anything_to_torch(dtype, card):
    problem = LARGE._replace(dtype_index=DTYPES.index(dtype))
    assert (choice(problem, card) == TORCH) == (card in (B200, THOR))


@pytest.mark.parametrize(
    "sizes",
    [(1, 14336, 4096), (32, 128256, 4096), (8192, 16, 4096), (8192, 4096, 16), (512, 512, 512)],
    ids=["decoding", "a head", "an adapter's down", "an adapter's up", "small"],
)
def test_what_bytes_or_the_launch_bound_stays(sizes):
    assert isinstance(choice(Problem(1, 1, *sizes, outputs=1)), Config)


def test_the_threshold_follows_the_cards_rates():
    tokens = [to_torch.fewest_tokens(14336, 4096, torch.bfloat16, x) for x in (B200, THOR, A100)]
    assert tokens == [128, 512, None]
    assert to_torch.fewest_tokens(8, 4096, torch.bfloat16, B200) is None


def test_sums_that_pass_through_memory_need_a_longer_k():
    plain = LARGE._replace(m=65536, k=256)
    assert choice(plain) == TORCH
    for fused in ({"family": "activation"}, {"family": "products", "segments": 2}):
        assert choice(plain._replace(**fused)) != TORCH
        assert choice(plain._replace(**fused, k=2048)) == TORCH


@pytest.mark.parametrize(
    "change",
    [{"dtype_index": 0}, {"n": 4100}, {"k": 4100}, {"a_aligned": False}, {"batch": 1024}],
    ids=str,
)
def test_groups_that_torch_cannot_take_stay(change):
    assert choice(GROUPS) == TORCH
    assert choice(GROUPS._replace(**change)) != TORCH != choice(GROUPS, THOR)


def test_a_config_or_invariance_keeps_a_gemm():
    config = cost_model.ranked(LARGE, B200)[1]
    assert choice(LARGE, requested=str(config)) == config
    assert choice(LARGE, requested=INVARIANT) == cost_model.choose(LARGE, B200, True)
    default = cost_model.choose(LARGE, B200)
    assert choice(LARGE, requested=ANY_KERNEL) == default
    # As in backward, which only prefers it.
    assert choice(LARGE, requested="hopper 128x256x64 cooperative", required=False) == default
    with to_torch.own_kernels():
        assert choice(LARGE) == default
    assert choice(LARGE) == TORCH


def test_hopper_refuses_to_go():
    with pytest.raises(ValueError, match="Hopper runs its own kernels"):
        choice(LARGE, H100, TORCH)


def test_record_and_strict_see_the_reason(monkeypatch):
    monkeypatch.setattr(planner, "describe_device", lambda _: B200)
    reason = planner.plan(0, tuple(LARGE), "", True)
    with torchlass.record() as calls:
        routing.announce_torch_gemm(tuple(LARGE), reason)
    assert [(call.m, call.config) for call in calls] == [(8192, None)]
    assert "torch: the GEMM is bound by arithmetic" in str(calls)
    with torchlass.flags(strict=True), pytest.raises(RuntimeError, match=r"capability 10\.0"):
        routing.announce_torch_gemm(tuple(LARGE), reason)


@pytest.fixture
def last_entrant_wins(monkeypatch):
    def contest(problem, choices, stopwatch):
        return [2.0] * (len(choices) - 1) + [1.0]

    monkeypatch.setattr(tuning, "run_contest", contest)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def test_torchs_win_is_stored_and_used(tmp_path, last_entrant_wins):
    path = tmp_path / "winners.json"
    with torchlass.tune(path):
        assert choice(LARGE, A100) == TORCH != choice(LARGE, H100)
    assert json.loads(path.read_text())["gpus"][A100.name][0]["config"] == "torch"
    tuning._winners.clear()
    assert choice(LARGE, A100) != TORCH
    with torchlass.tune(path):
        pass
    assert choice(LARGE, A100) == TORCH and "tune found" in to_torch.reason(LARGE, A100)
    for requested in (INVARIANT, ANY_KERNEL):
        assert isinstance(choice(LARGE, A100, requested), Config)


def test_under_strict_only_kernels_race(last_entrant_wins):
    with torchlass.flags(strict=True), torchlass.tune():
        assert isinstance(choice(LARGE), Config)


def test_a_kernel_that_has_beaten_torch_stays(tmp_path, last_entrant_wins):
    config = cost_model.choose(LARGE, B200)
    tuning_file.save(tmp_path / "winners.json", {(B200.name, LARGE): config})
    with torchlass.tune(tmp_path / "winners.json"):
        assert choice(LARGE) == config
