"""Converted models from transformers and timm, with PEFT and accelerate."""

import copy
import math
import pickle
import re

import pytest
import torch
from torch import nn

import torchlass
from support.converting import (
    Gemms,
    check_against_stock,
    forward_gemms,
    output_and_gradients,
    small_model,
    tokens,
)
from support.language_models import VOCABULARY, labelled, language_model, pretrained

# The libraries are imported where they are used, so that only workers that need them wait for them.
LAYERS = 2
TEXT = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    num_hidden_layers=LAYERS,
    num_attention_heads=2,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
LLAMA = dict(intermediate_size=72, num_key_value_heads=1, head_dim=16)
GATED = "down_proj(silu(gate_proj) * up_proj)"

# The task, the sizes, and what the MLP is fused as.
TRANSFORMERS = {
    "gpt2": ("CausalLM", {}, "c_proj(gelu_tanh(c_fc))"),
    "llama": ("CausalLM", LLAMA, GATED),
    "qwen3": ("CausalLM", LLAMA, GATED),
    "gemma": ("CausalLM", LLAMA, "down_proj(gelu_tanh(gate_proj) * up_proj)"),
    "phi3": ("CausalLM", LLAMA, "down_proj(silu(gate_up_proj) * gate_up_proj)"),
    "nemotron": ("CausalLM", LLAMA, "down_proj(relu2(up_proj))"),
    "starcoder2": ("CausalLM", LLAMA, "c_proj(gelu_tanh(c_fc))"),
    "gpt_neox": ("CausalLM", dict(intermediate_size=72), "dense_4h_to_h(gelu(dense_h_to_4h))"),
    "opt": ("CausalLM", dict(ffn_dim=72, word_embed_proj_dim=32), "fc2(relu(fc1))"),
    "bart": (
        "CausalLM",
        dict(decoder_ffn_dim=72, decoder_layers=LAYERS, dropout=0.0),
        "fc2(gelu(fc1))",
    ),
    "bloom": ("CausalLM", {}, None),
    "bert": ("MaskedLM", dict(intermediate_size=72), "output.dense(gelu(intermediate.dense))"),
    "distilbert": ("MaskedLM", dict(hidden_dim=72), "lin2(gelu(lin1))"),
    "t5": (
        "Seq2SeqLM",
        dict(d_ff=72, d_kv=16, num_decoder_layers=1, feed_forward_proj="gated-gelu"),
        "wo(gelu_tanh(wi_0) * wi_1)",
    ),
}
# The MLP's class and activation in a vision transformer, and what it is fused as.
TIMM = {
    "vit": ("Mlp", "gelu", "fc2(gelu(fc1))"),
    "vit_clip": ("Mlp", "quick_gelu", "fc2(quick_gelu(fc1))"),
    "vit_swiglu": ("SwiGLU", "silu", "fc2(silu(fc1_g) * fc1_x)"),
    "vit_gate_last": ("GluMlp", "silu", "fc2(silu(fc1) * fc1)"),
    "vit_gate_first": ("SwiGLUPacked", "silu", "fc2(silu(fc1) * fc1)"),
}


def build(name, device="cpu", dtype=torch.bfloat16):
    if name in TIMM:
        import timm

        mlp, activation, _ = TIMM[name]
        model = timm.models.VisionTransformer(
            img_size=16,
            patch_size=4,
            num_classes=VOCABULARY,
            embed_dim=32,
            depth=LAYERS,
            num_heads=2,
            mlp_layer=getattr(timm.layers, mlp),
            act_layer=activation,
        )
        for block in model.blocks:
            block.attn.fused_attn = False
    else:
        import transformers

        task, sizes, _ = TRANSFORMERS[name]
        config = transformers.AutoConfig.for_model(name, **TEXT, **sizes)
        factory = getattr(transformers, f"AutoModelFor{task}")
        model = factory.from_config(config, attn_implementation="eager")
    # The usual initialisation has no biases, and keeps activations nearly linear.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device, dtype).eval()


def logits_of(name, device="cpu"):
    if name in TIMM:
        images = torch.randn(4, 3, 16, 16, device=device).bfloat16()
        return lambda model: model(images.to(model.head.weight.dtype))
    # With fewer tokens, a rounding that flips one of OPT's ReLUs decides the comparison.
    ids = torch.randint(3, VOCABULARY, (16, 12), device=device)
    extra = {"decoder_input_ids": ids, "use_cache": False} if name == "t5" else {}
    return lambda model: model(input_ids=ids, **extra).logits


def fused_count(gemms):
    return sum(
        gemms[prefix + name] for prefix in ("", "adapted_") for name in ("activation", "gated")
    )


@pytest.mark.parametrize("name", [*TRANSFORMERS, *TIMM])
def test_logits_and_gradients(name, device, log):
    stock = build(name, device)
    ours = torchlass.convert(copy.deepcopy(stock))
    formula = (TRANSFORMERS | TIMM)[name][2]
    fused = [m for m in log.messages if m.startswith("fused") and "cross_entropy" not in m]
    assert any(formula in m for m in fused) if formula else not any("gelu" in m for m in fused)

    gemms = check_against_stock(ours, stock, logits_of(name, device))
    # A masked LM's head has an activated layer too, and T5 has a decoder.
    extra = name in ("bert", "distilbert", "t5")
    assert fused_count(gemms) == (LAYERS + extra if formula else 0)
    assert gemms["plain"] and not gemms["torch"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_float32_models(name):
    stock, run = build(name, "cuda", torch.float32), logits_of(name, "cuda")
    with Gemms() as gemms:
        ours = output_and_gradients(torchlass.convert(copy.deepcopy(stock)), run)
    assert fused_count(gemms.counts) >= LAYERS and not gemms.counts["torch"]
    for key, exact in output_and_gradients(stock.double(), run).items():
        assert (ours[key] - exact).norm() <= 1e-4 * exact.norm() + 1e-4, key


@pytest.mark.parametrize(
    ("multipliers", "fused"), [((1.0, 1.0), 1), ((0.5, 1.0), 0), ((1.0, 2.0), 1)]
)
def test_falcon_h1_has_llamas_names_but_not_its_formula(multipliers, fused, reference_kernels):
    from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1Config, FalconH1MLP

    config = FalconH1Config(mlp_multipliers=list(multipliers))
    config.hidden_size, config.intermediate_size = 32, 72
    stock, x = FalconH1MLP(config).bfloat16(), torch.randn(9, 32).bfloat16()
    ours = torchlass.convert(copy.deepcopy(stock))
    gemms = check_against_stock(ours, stock, lambda m: m(x.to(m.up_proj.weight.dtype)))
    assert gemms["gated"] == fused


def test_t5_with_a_float32_output_projection(reference_kernels):
    mlp = torchlass.convert(build("t5")).encoder.block[0].layer[1].DenseReluDense
    mlp.wo.float()
    assert mlp(torch.randn(5, 32).bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("name", ["gpt2", "gemma", "phi3", "distilbert", "t5", "vit"])
def test_compile_captures_the_fused_operator_in_one_graph(name, reference_kernels):
    model, run, graphs = torchlass.convert(build(name)), logits_of(name), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    expected = run(model)
    model.compile(fullgraph=True, dynamic=True, backend=backend)
    assert torch.equal(run(model), expected)
    mlps = [re.findall(r"torchlass\.branch\b.*'(gelu|silu)", code) for code in graphs]
    assert list(map(len, mlps)) == [LAYERS + (name == "t5")]


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_copies_pickles_and_save_pretrained(name, reference_kernels, tmp_path):
    model, run = build(name), logits_of(name)
    stock_classes = [type(module) for module in model.modules()]
    expected = run(torchlass.convert(model))
    stored = pickle.dumps(model)
    assert b"torchlass._" not in stored
    model.save_pretrained(tmp_path)
    loaded = stock_classes[0].from_pretrained(tmp_path, attn_implementation="eager")
    assert [type(module) for module in loaded.modules()] == stock_classes
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    for twin in (copy.deepcopy(model), pickle.loads(stored)):
        assert twin.lm_head.weight is twin.get_input_embeddings().weight
        with Gemms() as gemms:
            assert torch.equal(run(twin), expected)
        assert fused_count(gemms.counts) == LAYERS and not gemms.counts["torch"]
        assert [type(module) for module in torchlass.revert(twin).modules()] == stock_classes


def test_gradient_checkpointing_and_generate(device):
    model, run = torchlass.convert(build("llama", device)).train(), logits_of("llama", device)
    expected = output_and_gradients(model, run)
    model.gradient_checkpointing_enable()
    with Gemms() as gemms:
        actual = output_and_gradients(model, run)
    assert gemms.counts["gated"] == 2 * LAYERS
    torch.testing.assert_close(actual, expected)

    prompt = torch.tensor([[5, 6, 7]], device=device)
    with Gemms() as gemms:
        model.eval().generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    assert gemms.counts["few_rows"] == 2 * 3 * LAYERS and not gemms.counts["torch"]


def with_lora(model, targets):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4,
        target_modules=targets,
        init_lora_weights=False,
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", ["q_proj", "v_proj"]),
        ("llama", "all-linear"),
        ("gpt2", ["c_fc"]),
        ("gpt2", ["c_proj"]),
    ],
)
def test_lora_and_merging_it(name, targets, when, device):
    base, run = build(name, device), logits_of(name, device)
    stock = with_lora(copy.deepcopy(base), targets)
    if when == "before":
        ours = torchlass.convert(with_lora(base, targets))
    else:
        ours = with_lora(torchlass.convert(base), targets)
    assert {p.dtype for p in ours.parameters() if p.requires_grad} == {torch.float32}
    assert fused_count(check_against_stock(ours, stock, run)) == LAYERS

    merged = ours.merge_and_unload()
    assert fused_count(forward_gemms(run, merged)) == LAYERS


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerate_offloading(when, reference_kernels):
    import accelerate

    model, run = build("gpt2"), logits_of("gpt2")
    with torch.no_grad():
        expected = run(torchlass.convert(copy.deepcopy(model), fuse=False))
        steps = [lambda m: accelerate.cpu_offload(m, torch.device("cpu")), torchlass.convert]
        for step in steps if when == "before" else reversed(steps):
            step(model)
        assert model.transformer.h[0].mlp.c_fc.weight.is_meta
        with Gemms() as gemms:
            assert torch.equal(run(model), expected)
        assert gemms.counts == {"plain": 4 * LAYERS + 1}
        assert forward_gemms(run, torchlass.revert(model)) == {"torch": 4 * LAYERS + 1}


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerates_hooks_on_resident_weights(name, when, device):
    from accelerate import hooks

    model, run = build(name, device), logits_of(name, device)
    plain = torchlass.convert(copy.deepcopy(model))
    expected = forward_gemms(run, plain)
    steps = [lambda m: hooks.attach_execution_device_hook(m, device), torchlass.convert]
    for step in steps if when == "before" else reversed(steps):
        step(model)
    for _ in range(2):
        assert forward_gemms(run, model) == expected and torch.equal(run(model), run(plain))
        assert torchlass.explain(model) == torchlass.explain(plain)
        hooks.remove_hook_from_module(model, recurse=True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(run(compiled), run(plain))


@pytest.mark.gpu
def test_a_block_that_lies_on_two_devices():
    import accelerate

    stock = small_model()
    places = {"0": 0, "1.gate": 0, "1.up": "cpu", "1.act": 0, "1.down": 0, "2": 0}
    ours = accelerate.dispatch_model(torchlass.convert(copy.deepcopy(stock)), places)
    x = tokens(device="cuda")
    with Gemms() as gemms:
        torch.testing.assert_close(ours(x), stock.cuda()(x), rtol=0, atol=0.01)
    assert gemms.counts["activation"] == 1 and not gemms.counts["gated"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_resized_head_stays_converted(name, reference_kernels):
    model = torchlass.convert(language_model(name))
    model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    with Gemms() as gemms:
        assert model(**labelled()).logits.size(-1) == VOCABULARY + 5
    assert gemms.counts["stored loss"] == 1 and not gemms.counts["torch"]


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_conv1d_is_cast_once_under_autocast(fuse, trains, device):
    mlp = torchlass.convert(build("gpt2", device, torch.float32), fuse=fuse).transformer.h[0].mlp
    x = torch.randn(5, 32, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(trains):
        first = mlp(x)
        # Only the cached copy still has the old values.
        mlp.c_fc.weight.data.zero_(), mlp.c_proj.weight.data.zero_()
        assert torch.equal(mlp(x), first) and first.any()


def test_conv1d_saves_its_parameter_as_zero3_needs(device):
    layer = torchlass.convert(build("gpt2", device)).transformer.h[0].mlp.c_fc
    x = torch.randn(2, 5, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    output, gathered = layer(x), layer.weight.data
    layer.weight.data = torch.zeros_like(gathered)
    output.sum().backward()
    assert not x.grad.any() and torch.equal(layer.bias.grad, torch.full_like(layer.bias, 10))


def test_perplexity_of_distilgpt2(device):
    model, ids = (part.to(device) for part in pretrained())

    @torch.no_grad()
    def perplexity():
        logits = model(ids).logits[0, :-1].float()
        return math.exp(nn.functional.cross_entropy(logits, ids[0, 1:]))

    stock = perplexity()
    torchlass.convert(model).half()
    with Gemms() as gemms:
        ours = perplexity()
    assert gemms.counts == {"activation": 6, "plain": 19} and gemms.passes == {"normalize": 13}
    assert stock < 200 and ours == pytest.approx(stock, rel=0.01)
