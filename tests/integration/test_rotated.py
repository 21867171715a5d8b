"""RoPE in the epilogue of a converted block's Q, K and V."""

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

LAYERS = 2
pytestmark = pytest.mark.usefixtures("rotating_at_any_size", "joining_at_any_size")
pair = functools.partial(converted_and_stock, num_hidden_layers=LAYERS, head_dim=64)


def logits(model, steps=(1, 2, 3), **options):
    ids = torch.arange(3, 39, device=model.device).view(3, 12)
    positions = torch.arange(12) * torch.tensor(steps)[:, None]
    return model(ids, torch.ones_like(ids), positions.to(ids.device), **options).logits


@pytest.mark.parametrize("trained", [".", "embed", "norm", "k_norm|k_proj|qkv", "mlp"])
@pytest.mark.parametrize(
    ("name", "width"),
    [("llama", 64), ("qwen2", 128), ("qwen3", 128), ("gemma3_text", 256), ("phi3", 64)],
)
def test_results_and_gradients(name, width, trained, device):
    ours, stock = pair(name, device, head_dim=width)
    for model in (ours, stock):
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(bool(re.search(trained, key)))
    assert check_against_stock(ours, stock, logits)["rotated"] == LAYERS
    with torch.no_grad(), Gemms() as inference:
        found = logits(ours)
    assert (inference.counts["rotated"], inference.passes["rotate"]) == (LAYERS, 0)
    assert (found - logits(ours)).norm() <= 2**-7 * found.norm()


def test_shared_positions_a_cache_and_float16(device):
    ours, stock = pair("qwen3", device, attention="sdpa")
    for dtype in (torch.bfloat16, torch.float16):
        ours, stock = ours.to(dtype), stock.to(dtype)
        gemms = check_against_stock(ours, stock, lambda m: logits(m, [1], use_cache=True))
        assert gemms["rotated"] == LAYERS


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_float32_weights_under_autocast(name, device):
    ours, stock = pair(name, device, torch.float32)
    run = torch.autocast(device, torch.bfloat16)(logits)
    with Gemms() as gemms:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, output_and_gradients(stock, run), output_and_gradients(stock, logits))
    # Beside float32 angles, the heads' norms keep the pass.
    assert gemms.counts["rotated"] == LAYERS * (name == "qwen2")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"head_dim": 96}),
        ("olmo2", {}),
        ("cohere", {"hidden_size": 128}),
        ("glm", {}),
        ("phi3", {"partial_rotary_factor": 0.5}),
    ],
)
def test_other_rotations_keep_their_pass(name, settings, device):
    assert not check_against_stock(*pair(name, device, **settings), logits)["rotated"]


def test_it_is_left_out_where_it_would_lose_or_change_bits(device, monkeypatch):
    ours, _ = pair("llama", device)
    with Gemms() as gemms:
        with torchlass.flags(batch_invariant=True):
            logits(ours)
        monkeypatch.setattr("torchlass._ops.block.rotated.FEWEST_OUTPUTS", 2**20)
        logits(ours)
    assert (gemms.counts["rotated"], gemms.passes["rotate"]) == (0, 2 * LAYERS)


def test_hooks_that_change_values_take_effect(device):
    ours, stock = pair("qwen3", device)
    for name, _ in stock.model.layers[0].named_modules():
        run = negating(name, logits)
        is_involved = re.search(r"self_attn$|\.[qkv]_|input", name) is not None
        assert check_against_stock(ours, stock, run)["rotated"] == LAYERS - is_involved, name


def test_a_patched_rotary_function_is_called(device, monkeypatch):
    ours, stock = pair("llama", device)
    function = "transformers.models.llama.modeling_llama.apply_rotary_pos_emb"
    monkeypatch.setattr(function, lambda q, k, *_: (-q, k))
    assert not check_against_stock(ours, stock, logits)["rotated"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(reentrant, device):
    ours, _ = pair("qwen3", device)
    assert check_checkpointed(ours, logits, reentrant)["rotated"] == 2 * LAYERS


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen2", torch.float32), ("qwen3", torch.bfloat16), ("phi3", torch.bfloat16)],
)
def test_a_compiled_block_rotates_too(name, dtype, device):
    ours, _ = pair(name, device, dtype, attention="sdpa")
    check_compiled_blocks(ours, logits, "torchlass.rotated")


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_second_derivatives(name, device):
    slope = slope_at(torch.randn(2, 5, 32, device=device).bfloat16())
    assert check_against_stock(*pair(name, device), slope)["rotated"] == LAYERS
