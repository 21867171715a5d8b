"""The norm before a converted block's MLP, in the epilogues of the GEMMs around it."""

import functools
import re

import pytest
import torch

import torchlass
from support.converting import (
    Gemms,
    assert_as_accurate,
    check_against_stock,
    check_checkpointed,
    check_compiled_blocks,
    negating,
    output_and_gradients,
    slope_at,
)
from support.language_models import converted_and_stock
from torchlass._ops.block import folded

LAYERS = 2
pytestmark = pytest.mark.usefixtures("folding_at_any_size")
pair = functools.partial(converted_and_stock, num_hidden_layers=LAYERS)


def logits(model):
    ids = torch.arange(3, 39, device=model.device).view(3, 12)
    return model(ids, torch.ones_like(ids)).logits


def folds_in(run, model):
    with Gemms() as gemms:
        run(model)
    return gemms.counts["normed_gated"]


@pytest.mark.parametrize("trained", [".", "embed", "norm", "o_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "glm"])
def test_results_and_gradients(name, trained, device):
    ours, stock = pair(name, device)
    for model in (ours, stock):
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(bool(re.search(trained, key)))
    gemms = check_against_stock(ours, stock, logits)
    assert gemms["weighting"] == gemms["weighting_gradient"] == LAYERS
    with torch.no_grad(), Gemms() as inference:
        found = logits(ours)
    assert torch.equal(found, logits(ours))
    assert (inference.counts.total(), inference.passes["normalize"]) == (4 * LAYERS + 1, LAYERS + 1)


def test_a_float32_stream_under_autocast(device):
    (ours, stock), run = (
        pair("qwen3", device, torch.float32),
        torch.autocast(device, torch.bfloat16)(logits),
    )
    with Gemms() as gemms:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, output_and_gradients(stock, run), output_and_gradients(stock, logits))
    assert gemms.counts["weighting_float"] == gemms.counts["weighting_gradient_float"] == LAYERS
    for key, grad in found.items():
        assert "proj" not in key or not torch.equal(grad, grad.bfloat16().float()), key


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"mlp_bias": True}),
        ("llama", {"attention_bias": True}),
        ("gemma", {}),
        ("gemma2", {}),
        ("olmo2", {}),
        ("phi3", {}),
        ("stablelm", {}),
        ("arcee", {}),
    ],
)
def test_other_norms_and_mlps_keep_their_pass(name, settings, device):
    assert not check_against_stock(*pair(name, device, **settings), logits)["normed_gated"]


def test_it_is_left_out_where_it_would_lose_or_change_bits(device, monkeypatch):
    ours, _ = pair("llama", device)
    with torchlass.flags(batch_invariant=True):
        assert not folds_in(logits, ours)
    for limit, value in (("FEWEST_ELEMENTS", 2**20), ("TILE_WIDTH", 128), ("MAX_WIDTH", 8)):
        with monkeypatch.context() as scope:
            scope.setattr(folded, limit, value)
            assert not folds_in(logits, ours)
    assert folds_in(logits, ours) == LAYERS and not folds_in(logits, ours.half())


def test_hooks_that_change_values_take_effect(device):
    ours, stock = pair("llama", device)
    for name, _ in stock.model.layers[0].named_modules():
        run = negating(name, logits)
        is_involved = re.search("self_attn$|o_proj|post|mlp", name) is not None
        assert check_against_stock(ours, stock, run)["normed_gated"] == LAYERS - is_involved, name


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(reentrant, device):
    ours, _ = pair("qwen3", device)
    assert check_checkpointed(ours, logits, reentrant)["normed_gated"] == 2 * LAYERS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_compiled_block_folds_too(dtype, device):
    ours, _ = pair("llama", device, dtype, attention="sdpa")
    check_compiled_blocks(ours, logits, "torchlass.folded")


def test_second_derivatives(device):
    slope = slope_at(torch.randn(2, 5, 32, device=device).bfloat16())
    assert check_against_stock(*pair("qwen3", device), slope)["normed_gated"] == LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_its_gemms_are_tuned(dtype, device, tmp_path, monkeypatch):
    monkeypatch.setattr("torchlass._plan.tuning._winners", {})
    ours, _ = pair("llama", device, dtype)
    run = torch.autocast(device, torch.bfloat16, dtype is torch.float32)(logits)
    expected = output_and_gradients(ours, run)
    with torchlass.tune(path := tmp_path / "winners.json"):
        found = output_and_gradients(ours, run)
    assert all(name in path.read_text() for name in ("normed_gated", "weighting_gradient"))
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 2**-5 * tensor.norm(), name
