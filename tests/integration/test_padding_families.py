"""skip_padding beyond Llama's block: every family, experts, layerdrop and eager attention."""

import copy
import re
import sys
import warnings
from pathlib import Path
from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.converting import (
    Gemms,
    assert_as_accurate,
    check_against_stock,
    output_and_gradients,
)
from support.families import tiny
from support.language_models import mixture_of_experts
from support.padding import (
    ALL,
    LENGTH,
    REAL,
    no_effect,
    outcome,
    padded,
    pair,
    real_results,
    skipping,
    tokens_in_blocks,
)
from torchlass._convert.assumptions import Obstacle
from torchlass._convert.padding.loop import with_detour

WHOLE = re.findall(r"(\S+) whole", Path(__file__).with_name("families.txt").read_text())
SERVED = "fused as blocks that skip padding"
# torch's variable-length kernel has neither soft caps nor sinks.
CAUSES = {"gemma2": "softcap", "vaultgemma": "softcap", "flint": "s_aux"}
ALSO = "cohere2_moe glm4_moe granitemoe hunyuan_v1_moe minimax_m2 qwen3_moe"


@no_effect
@pytest.mark.parametrize("name", [*WHOLE, *ALSO.split()])
def test_every_fully_fused_family(name, reference_kernels):
    import transformers

    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("the installed transformers lacks it")
    try:
        stock = tiny(name, "sdpa")
    except ValueError:
        stock = tiny(name, "eager")
    ours, batch = skipping(stock), padded() | {"use_cache": False}
    if name in CAUSES:
        assert outcome(ours).endswith(f"its attention is given {CAUSES[name]}")
        return

    def results(model):
        found = output_and_gradients(model, real_results(batch))
        output = found.pop("output")
        return {"output": output, "gradients": torch.cat([x.flatten() for x in found.values()])}

    assert_as_accurate(*map(results, (ours, stock, copy.deepcopy(stock).float())))
    assert outcome(ours) == SERVED and tokens_in_blocks(ours, batch) == REAL


def with_experts(name, device="cpu", **settings):
    stock = mixture_of_experts(name, device, attention="sdpa", num_hidden_layers=2, **settings)
    return skipping(stock), stock


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe"])
def test_experts(name, checkpoints, device):
    (ours, stock), batch = with_experts(name, device), padded("left", device)
    if checkpoints:
        ours.gradient_checkpointing_enable()
    check_against_stock(ours, stock, real_results(batch))
    with Gemms() as gemms:
        assert tokens_in_blocks(ours, batch) == REAL
    assert gemms.grouped == {"experts": 2}


def test_adapters_on_experts_and_their_router(reference_kernels):
    import peft

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    stock, batch = peft.get_peft_model(with_experts("qwen3_moe")[1], config), padded()
    ours = skipping(stock)
    ours.gradient_checkpointing_enable()
    check_against_stock(ours, stock, real_results(batch))
    assert tokens_in_blocks(ours, batch) == REAL


@no_effect
def test_router_logits_and_their_loss_keep_the_padding(reference_kernels):
    (ours, stock), batch = with_experts("mixtral", router_aux_loss_coef=1.0), padded()

    def run(model):
        output = model(**batch, output_router_logits=True)
        return output.loss + torch.stack(output.router_logits)

    assert tokens_in_blocks(ours, batch) == REAL
    check_against_stock(ours, stock, run)
    assert "is hooked" in outcome(ours)


@no_effect
def test_experts_that_are_not_ours_keep_the_padding(reference_kernels):
    (ours, _), batch = with_experts("mixtral"), padded()
    assert tokens_in_blocks(ours, batch) == REAL
    ours.set_experts_implementation("batched_mm")
    assert tokens_in_blocks(ours, batch) == ALL and "'batched_mm'" in outcome(ours)


def routed(self, scores):
    weights, choices = scores.softmax(-1).topk(self.top_k)
    return scores, weights, choices


def plain(self, x):
    return routed(self, F.linear(x.view(-1, 32), self.weight))


def balanced(self, x):
    return routed(self, F.linear(x, self.weight).softmax(0))


def centred(self, x):
    scores = F.linear(x, self.weight)
    return routed(self, scores - scores.mean(dim=0, keepdim=True))


def over_all(self, x):
    scores = F.linear(x, self.weight)
    scores /= scores.abs().sum()
    return routed(self, scores)


def in_pairs(self, x):
    return routed(self, F.linear(x, self.weight).view(-1, 12).softmax(-1).view(-1, 4))


def by_place(self, x):
    return routed(self, F.linear(x, self.weight).gather(1, self.order))


def counting(self, x):
    scores = F.linear(x, self.weight)
    self.load.add_(scores.detach().sum(0))
    return routed(self, scores)


@no_effect
@pytest.mark.parametrize(
    "forward", [plain, balanced, centred, over_all, in_pairs, by_place, counting]
)
@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_router_that_mixes_tokens_keeps_the_padding(
    forward, is_adapted, reference_kernels, monkeypatch
):
    import peft

    (_, stock), batch = with_experts("mixtral"), padded()
    for block in stock.model.layers:
        block.mlp.gate.register_buffer("order", torch.rand(3 * LENGTH, 4).argsort())
        block.mlp.gate.register_buffer("load", torch.zeros(4))
    monkeypatch.setattr(type(block.mlp.gate), "forward", forward)
    if is_adapted:
        config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.gate.weight"])
        stock = peft.get_peft_model(stock, config)
    ours = skipping(stock)
    assert tokens_in_blocks(ours, batch) == (REAL if forward is plain else ALL)
    assert forward is plain or "may mix tokens" in outcome(ours)


def changing_what_was_saved(self, x):
    y = self.down_proj(self.up_proj(x))
    x *= 2
    return y + x


@no_effect
def test_a_write_to_a_layers_input_keeps_the_padding(reference_kernels, monkeypatch):
    stock = pair()[1]
    monkeypatch.setattr(type(stock.model.layers[0].mlp), "forward", changing_what_was_saved)
    assert "`x *= 2`" in outcome(skipping(stock))


@no_effect
@pytest.mark.parametrize("counts_pads", [False, True])
@pytest.mark.parametrize(("name", "rate"), [("opt", "layerdrop"), ("bart", "decoder_layerdrop")])
def test_layerdrop_drops_the_same_blocks(name, rate, counts_pads, device):
    sizes = {"num_hidden_layers": 6} | ({"decoder_layers": 6} if name == "bart" else {})
    (ours, stock), batch = pair(name, device, **sizes, **{rate: 0.5}), padded(device=device)
    batch["labels"] = batch["input_ids"] if counts_pads else batch["labels"]
    states = []

    def run(model):
        torch.manual_seed(0)
        results = real_results(batch)(model)
        states.append(torch.get_rng_state())
        return results

    check_against_stock(ours, stock, run)
    ran = [block.fc1.weight.grad is not None for block in ours.model.decoder.layers]
    assert any(ran) and not all(ran) and torch.equal(states[0], states[-1])
    assert (outcome(ours) == SERVED) != counts_pads


def skips_by_value(self, x):
    for block in self.blocks:
        if x is None:
            continue
        x = block(x)
    return x


def carries_a_value(self, x, mask):
    for block in self.blocks:
        if block.is_last:
            mask = None
        x = block(x, mask)
    return x


def calls_other_code(self, x):
    for block in self.blocks:
        if self.should_skip():
            continue
        x = block(x)
    return x


def stops_early(self, x):
    for block in self.blocks:
        if block.is_last:
            break
        x = block(x)
    return x


def returns_its_draw(self, x):
    for block in self.blocks:
        draw = torch.rand([])
        x = block(x)
    return x, draw


@pytest.mark.parametrize(
    "forward", [skips_by_value, carries_a_value, calls_other_code, stops_early, returns_its_draw]
)
def test_a_loop_that_does_more_has_no_detour(forward):
    with pytest.raises(Obstacle, match="no loop that only calls the blocks"):
        with_detour(forward, print)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "bert"])
def test_eager_attention(name, side, device):
    (ours, stock), batch = pair(name, device, attention="eager"), padded(side, device)
    check_against_stock(ours, stock, real_results(batch))
    assert tokens_in_blocks(ours, batch) == REAL


def test_eager_attention_drops_only_in_training(reference_kernels):
    (ours, _), batch = pair(attention="eager", attention_dropout=0.5), padded()
    run = real_results(batch)
    assert not torch.equal(run(ours), run(ours)) and outcome(ours) == SERVED
    assert torch.equal(run(ours.eval()), run(ours)) and outcome(ours) == SERVED


def scores_of(query, key, scaling):
    return query @ key.mT * scaling


def ending(scores, value):
    return (scores.softmax(-1) @ value).transpose(1, 2), None


def formula(module, query, key, value, mask, scaling, **kwargs):
    return ending(scores_of(query, key, scaling) * module.sharpness + mask, value)


def causal(module, query, key, value, mask, scaling, **kwargs):
    scores = scores_of(query, key, scaling) + mask
    return ending(scores + torch.full_like(scores, -1e30).triu(1), value)


def unmasked(module, query, key, value, mask, scaling, **kwargs):
    return ending(scores_of(query, key, scaling), value)


def biased(module, query, key, value, mask, scaling, **kwargs):
    slope = module.slope * torch.arange(key.size(2))
    return ending(scores_of(query, key, scaling) + slope + mask, value)


def by_keyword(module, query, key, value, mask, scaling, **kwargs):
    return ending(scores_of(query, key, scaling) * kwargs.get("sharpness", 1) + mask, value)


def windowed(module, query, key, value, mask, scaling, **kwargs):
    scores = scores_of(query, key, scaling) + mask
    return ending(scores + torch.full_like(scores, -1e30).tril(-module.window), value)


@no_effect
@pytest.mark.parametrize("function", [formula, causal, unmasked, biased, by_keyword, windowed])
def test_eager_attention_that_does_more_keeps_the_padding(function, reference_kernels, monkeypatch):
    (_, stock), batch = pair(attention="eager", num_key_value_heads=2), padded()
    source = type(stock).__module__
    # The others are tried as if a later transformers had them. No trial is as long as a window.
    names = globals() | ({} if function is windowed else {"__name__": source})
    patch = FunctionType(function.__code__, names)
    monkeypatch.setattr(sys.modules[source], "eager_attention_forward", patch)
    for block in stock.model.layers:
        block.self_attn.sharpness, block.self_attn.slope = 1.0, nn.Parameter(torch.zeros(()))
        block.self_attn.window = LENGTH - 4
    ours = skipping(stock)
    if function is formula:
        assert tokens_in_blocks(ours, batch) == REAL
        ours.model.layers[1].self_attn.sharpness = 2.0
        assert tokens_in_blocks(ours, batch) == ALL
    assert "its eager attention" in outcome(ours)


@pytest.mark.parametrize(
    ("attention", "kind", "why"),
    [
        ("sdpa", "additive", None),
        ("eager", "additive", None),
        ("eager", "biased", "more than sequences with a window"),
        ("eager", "boolean", "would add a boolean mask"),
        ("sdpa", "learned", "is learned"),
    ],
)
def test_a_mask_of_ones_own(attention, kind, why, reference_kernels):
    (ours, stock), batch = pair(attention=attention), padded()
    real = batch.pop("attention_mask").bool()
    sees = real[:, None, None] & torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()

    def run(model):
        mask = torch.where(sees, 0, -2.0 if kind == "biased" else -torch.inf).to(model.dtype)
        mask = sees if kind == "boolean" else mask.requires_grad_(kind == "learned")
        return model(**batch, attention_mask=mask).logits[real]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_against_stock(ours, stock, run)
    assert why in outcome(ours) if why else outcome(ours) == SERVED


@no_effect
def test_keys_from_elsewhere_keep_the_padding(reference_kernels):
    (ours, stock), batch = pair("bart"), padded()
    memory = torch.randn(3, LENGTH, 32).bfloat16()

    def run(model):
        return model(**batch, key_value_states=memory.to(model.dtype)).logits

    check_against_stock(ours, stock, run)
    assert "given key_value_states" in outcome(ours)
