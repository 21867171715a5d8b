"""Whole transformer blocks, as `convert` fuses them."""

import copy
import itertools
import pickle
import re
import sys
from collections import Counter

import pytest
import torch
from torch import nn

import torchlass
from support.converting import (
    Gemms,
    assert_as_accurate,
    check_against_stock,
    output_and_gradients,
    packed_layers_in_parts,
    slope_at,
)
from support.language_models import converted_and_stock, labelled, language_model

# The settings, and a layer's forward passes of norms and of RoPE.
DECODERS = {
    "llama": (dict(attention_bias=True, mlp_bias=True), 2, 1),
    "mistral": ({}, 2, 1),
    "qwen2": ({}, 2, 1),
    "qwen3": ({}, 2, 1),
    "gemma2": ({}, 4, 1),
    "gemma3_text": ({}, 4, 1),
    "phi3": (dict(head_dim=32, partial_rotary_factor=0.5), 2, 1),
    "olmo2": ({}, 4, 1),
    "glm": (dict(head_dim=32), 2, 1),
    "gpt2": ({}, 2, 0),
}
LAYERS = 2


def pair(name, device="cpu", dtype=torch.bfloat16, **more):
    settings = DECODERS[name][0] if name in DECODERS else {}
    return converted_and_stock(name, device, dtype, num_hidden_layers=LAYERS, **settings, **more)


def logits_on(device):
    ids = labelled(device)["input_ids"]
    positions = torch.arange(12, device=device) * torch.tensor([[1], [2], [3]], device=device)
    mask = torch.ones_like(ids)
    return lambda model: model(input_ids=ids, position_ids=positions, attention_mask=mask).logits


class Operators(Gemms):
    """Also counts torch's additions and concatenations of a hidden state's size or more."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        is_large = isinstance(result, torch.Tensor) and result.dim() == 3 and result.size(0) == 3
        if (
            is_large
            and result.dtype == torch.bfloat16
            and func.name().startswith(("aten::add", "aten::cat"))
        ):
            self.passes["torch"] += 1
        return result


def problems_of(model):
    return [
        row
        for row in torchlass.explain(model)
        if not row.outcome.startswith(("converted", "fused"))
    ]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", DECODERS)
@packed_layers_in_parts()
def test_a_decoder_is_fused_whole(name, attention, device):
    # sdpa has no soft cap.
    attention = "eager" if name == "gemma2" else attention
    (ours, stock), run = pair(name, device, attention=attention), logits_on(device)
    gemms = check_against_stock(ours, stock, run)
    assert gemms["linears"] == LAYERS and not gemms["torch"] and not problems_of(ours)

    _, norms, rotations = DECODERS[name]
    with Operators() as ran:
        output_and_gradients(ours, run)
    assert (ran.passes["normalize"], ran.passes["rotate"]) == (
        LAYERS * norms + 1,
        LAYERS * rotations,
    )
    # GPT-2 adds its position embeddings. A biased Q, K and V join their few gradients.
    joins = name in ("llama", "qwen2", "glm")
    assert ran.passes["torch"] == (name == "gpt2") + LAYERS * joins

    with torch.no_grad(), Gemms() as inference:
        run(ours)
    assert inference.counts.total() == 4 * LAYERS + 1


@pytest.mark.parametrize("frozen", ["nothing", "norm", "proj", "embed", "k_proj|embed|norm"])
def test_the_norm_before_attention_is_not_kept(frozen, device):
    (ours, stock), run = pair("llama", device), logits_on(device)
    for model in (ours, stock):
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(not re.search(frozen, key))
    check_against_stock(ours, stock, run)

    results, saved = [], []
    norm = ours.model.layers[1].input_layernorm
    with norm.register_forward_hook(lambda _, __, result: results.append(result)):
        run(ours)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(ours)
    alike = [t for t in saved if t.shape == results[0].shape and t.is_contiguous()]
    assert alike and not any(torch.allclose(t, results[0], atol=0.1) for t in alike)


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize(
    "trained", [".", "embed", "norm", "up_proj", "down_proj", r"1\.mlp\.down", "bias|lm_head"]
)
def test_an_mlp_is_one_node_with_its_norm(trained, name, device):
    (ours, stock), run = pair(name, device), logits_on(device)
    for model in (ours, stock):
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(bool(re.search(trained, key)) or key == "model.norm.weight")
    check_against_stock(ours, stock, run)

    x = torch.randn(1, 12, 32, device=device).bfloat16().requires_grad_()
    angles = ours.model.rotary_emb(x, torch.arange(12, device=device)[None])
    output = ours.model.layers[1](x, position_embeddings=angles)
    # Gemma's result goes through another norm.
    node = output.grad_fn.next_functions[0][0] if name == "gemma2" else output.grad_fn
    layer = ours.model.layers[1]
    norm = layer.pre_feedforward_layernorm if name == "gemma2" else layer.post_attention_layernorm
    leaves = {getattr(edge, "variable", None) for edge, _ in node.next_functions}
    assert all(w in leaves for w in (norm.weight, layer.mlp.down_proj.weight) if w.requires_grad)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_bert_sums_its_gradients_in_its_gemms(dropout, device):
    (ours, stock), run = pair("bert", device), logits_on(device)
    check_against_stock(ours, stock, run)
    for module in (*ours.modules(), *stock.modules()):
        if isinstance(module, nn.Dropout):
            module.p = dropout
    found = []
    for model in (stock, ours):
        torch.manual_seed(1)
        with Operators() as ran:
            found.append(output_and_gradients(model, run)["bert.embeddings.word_embeddings.weight"])
    assert (found[1] - found[0]).norm() <= 0.05 * found[0].norm()
    # Two are the embeddings', and the others join the gradients of Q, K and V. After dropout, a
    # residual is added in its norm.
    assert ran.passes["torch"] == 2 + LAYERS
    assert ran.counts["activation_gradient"] == LAYERS


def test_timms_vit(device):
    import timm

    stock = timm.create_model("vit_base_patch16_224", img_size=32, depth=LAYERS, embed_dim=96)
    stock, images = stock.to(device, torch.bfloat16), torch.randn(3, 3, 32, 32, device=device)
    ours = torchlass.convert(copy.deepcopy(stock))

    def run(model):
        return model(images.to(model.head.weight.dtype))

    check_against_stock(ours, stock, run)
    with Operators() as ran:
        output_and_gradients(ours, run)
    # The class token is joined on, and the position embeddings are added.
    assert ran.passes == {"normalize": 2 * LAYERS + 1, "torch": 2} and not problems_of(ours)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "olmo2", "gpt2", "bert"])
@packed_layers_in_parts()
def test_float32_weights_under_autocast(name, device):
    (ours, stock), plain = pair(name, device, torch.float32, attention="sdpa"), logits_on(device)
    run = torch.autocast(device, torch.bfloat16)(plain)
    with Gemms() as gemms:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, output_and_gradients(stock, run), output_and_gradients(stock, plain))
    assert gemms.counts["linears"] == LAYERS and not gemms.counts["torch"]
    for key, grad in found.items():
        if grad.dim() == 2 and any(part in key for part in ("proj", "attn", "layer.")):
            assert not torch.equal(grad, grad.bfloat16().float()), key

    ids = labelled(device)["input_ids"]
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        states = [model(ids, output_hidden_states=True).hidden_states for model in (ours, stock)]
    assert [state.dtype for state in states[0]] == [state.dtype for state in states[1]]


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "gpt2", "bert"])
def test_a_hook_on_any_module_sees_what_it_would_in_the_stock_model(name, reference_kernels):
    (ours, stock), run = pair(name), logits_on("cpu")
    for path, _ in stock.named_modules():
        seen = []

        def hook(module, args, output, seen=seen):
            seen.append(output[0] if isinstance(output, (tuple, dict)) else output)

        for model in (ours, stock):
            with model.get_submodule(path).register_forward_hook(hook):
                seen.append(run(model))
        half = len(seen) // 2
        for found, expected in zip(seen[:half], seen[half:], strict=True):
            assert found.shape == expected.shape, path
            assert (found - expected).float().norm() <= 0.05 * expected.float().norm(), path


def test_hidden_states_and_attentions(device):
    (ours, stock), ids = pair("llama", device), labelled(device)["input_ids"]
    found, expected = (
        m(ids, output_hidden_states=True, output_attentions=True) for m in (ours, stock)
    )
    for key in ("hidden_states", "attentions"):
        torch.testing.assert_close(found[key], expected[key], rtol=0.05, atol=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "bert"])
def test_gradient_checkpointing_recomputes_each_block_once(name, reentrant, device):
    (ours, _), run = pair(name, device), logits_on(device)
    expected = output_and_gradients(ours, run)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with Gemms() as gemms:
        found = output_and_gradients(ours, run)
    assert gemms.counts["linears"] == 2 * LAYERS
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "phi3"])
def test_generation(name, cache, device):
    ours, stock = (model.eval() for model in pair(name, device, attention="sdpa"))
    ids = labelled(device)["input_ids"]
    mask = (torch.arange(12, device=device) >= torch.tensor([[0], [2], [5]], device=device)).long()
    options = dict(
        attention_mask=mask, use_cache=True, cache_implementation=cache, disable_compile=True
    )
    output = ours.generate(
        ids,
        min_new_tokens=4,
        max_new_tokens=4,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    mask = torch.cat([mask, torch.ones_like(mask[:, :4])], 1)
    exact = stock.float()(
        output.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)
    ).logits[:, 11:-1]
    assert (torch.stack(output.logits, 1) - exact).norm() <= 0.03 * exact.norm()


@pytest.mark.parametrize("name", sorted(DECODERS.keys() - {"gpt2"}))
def test_at_decode_a_layer_is_four_gemms(name, device):
    ours, stock = (model.eval() for model in pair(name, device))
    truth = copy.deepcopy(stock).float()
    for shape, rows_differ in [((1, 1), False), ((4, 2), False), ((3, 1), True)]:
        ids = torch.randint(3, 60, shape, device=device)
        positions = torch.randint(200, shape if rows_differ else (1, shape[1]), device=device)

        @torch.no_grad()
        def run(model, ids=ids, positions=positions):
            return {"logits": model(ids, torch.ones_like(ids), position_ids=positions).logits}

        with Gemms() as ran:
            found = run(ours)
        assert_as_accurate(found, run(stock), run(truth))
        assert ran.counts.total() == 4 * LAYERS + 1 and not ran.counts["torch"]
        # One norm comes before the head. Those of a layer's output keep their pass, and so does a
        # rotation that follows one or is partial.
        rotations = name in ("qwen3", "gemma3_text", "olmo2", "phi3", "glm")
        norms = DECODERS[name][1] - 2 * (name != "olmo2")
        assert ran.passes == Counter(normalize=1 + LAYERS * norms, rotate=LAYERS * rotations)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "launches"),
    [("llama", 4), ("qwen3", 5), ("phi3", 5), ("gemma3_text", 7), ("olmo2", 9)],
)
@torch.no_grad()
def test_one_tokens_launches_replay_in_a_graph(name, launches):
    model, ids = pair(name, "cuda")[0].eval(), torch.tensor([[7]], device="cuda")
    x = model.model.embed_tokens(ids)
    angles = model.model.rotary_emb(x, ids, *["sliding_attention"] * (name == "gemma3_text"))

    def run():
        return model.model.layers[0](x, position_embeddings=angles)

    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    assert sum(event.name.startswith("void torchlass") for event in profile.events()) == launches
    with torch.cuda.graph(graph):
        found = run()
    for _ in range(3):
        found.zero_()
        graph.replay()
        assert torch.equal(found, expected)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo2", "phi3"])
def test_decoding_honours_hooks_and_the_invariance_flag_and_compiles(family, shape, device):
    (ours, stock), ids = pair(family, device), torch.randint(3, 60, shape, device=device)
    run = torch.no_grad()(lambda model: model(ids).logits)
    # A norm would hide a doubling that it never got.
    for (name, _), factor in itertools.product(stock.model.layers[0].named_modules(), (2, -1)):
        found = []
        for model in (ours, stock):
            with (
                model.model.layers[0]
                .get_submodule(name)
                .register_forward_pre_hook(lambda _, args, by=factor: tuple(by * x for x in args))
            ):
                found.append(run(model).float())
        assert (found[0] - found[1]).norm() <= 0.05 * found[1].norm(), name
    with torchlass.flags(batch_invariant=True), Gemms() as gemms:
        run(ours)
    assert not gemms.counts["few_rows"]

    expected = run(ours)
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert torch.equal(run(ours), expected)


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "phi3", "bert"])
def test_each_block_compiles_to_one_graph(name, device):
    (ours, _), run = pair(name, device, attention="sdpa"), logits_on(device)
    expected = output_and_gradients(ours, run)
    torch.compiler.reset()
    for block in next(m for m in ours.modules() if isinstance(m, nn.ModuleList)):
        block.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(ours, run), expected)


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_second_derivatives(name, device):
    ours, stock = pair(name, device)
    slope = slope_at(torch.randn(2, 5, 32, device=device).bfloat16())
    check_against_stock(ours, stock, slope)


def test_patches_made_after_conversion_take_effect(reference_kernels, monkeypatch):
    (ours, stock), run = pair("qwen3"), logits_on("cpu")
    source, layer = sys.modules[type(stock).__module__], stock.model.layers[0]
    patches = [
        (source, "rotate_half", lambda x: x.flip(-1)),
        (source, "apply_rotary_pos_emb", lambda q, k, *_: (-q, k)),
        (type(layer.input_layernorm), "forward", lambda self, x: x.tanh() * self.weight),
        (type(layer.self_attn), "forward", lambda self, hidden_states, **_: (hidden_states, None)),
        (type(layer), "forward", lambda self, x, *_, **__: self.mlp(x)),
    ]
    before = torchlass.explain(ours)
    for patch in patches:
        with monkeypatch.context() as scope:
            scope.setattr(*patch)
            check_against_stock(ours, stock, run)
            assert torchlass.explain(ours) != before
    assert torchlass.explain(ours) == before


def test_copies_are_fused_and_revert_restores_everything(reference_kernels):
    (ours, stock), run = pair("qwen3"), logits_on("cpu")
    stored = pickle.dumps(ours)
    assert b"torchlass._" not in stored and ours.state_dict().keys() == stock.state_dict().keys()
    for twin in (pickle.loads(stored), copy.deepcopy(ours), torchlass.convert(ours)):
        assert torch.equal(run(twin), run(ours)) and torchlass.explain(twin) == torchlass.explain(
            ours
        )
    assert len({type(layer) for layer in ours.model.layers}) == 1
    torchlass.revert(ours)
    assert [type(m) for m in ours.modules()] == [type(m) for m in stock.modules()]


def test_the_filter_sees_only_layers_and_without_fuse_only_they_change(reference_kernels):
    stock, seen = language_model("qwen3"), []
    ours = torchlass.convert(copy.deepcopy(stock), fuse=False)
    changed = {
        type(a)
        for a, b in zip(ours.modules(), stock.modules(), strict=True)
        if type(a) is not type(b)
    }
    assert changed == {torchlass.Linear}

    ours = copy.deepcopy(stock)
    torchlass.convert(
        ours, module_filter_fn=lambda m, name: seen.append(type(m)) or "k_proj" not in name
    )
    assert set(seen) == {nn.Linear}
    gemms = check_against_stock(ours, stock, logits_on("cpu"))
    assert gemms["torch"] == 3 and not gemms["linears"]


def test_explain_follows_the_models_state(reference_kernels):
    ours, stock = pair("llama")
    assert len(str(torchlass.explain(ours)).splitlines()) <= 9
    with ours.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None):
        line = "down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))"
        assert dict(problems_of(ours)) == {
            "not fused (up_proj), as mlp.up_proj is hooked": ["model.layers.1"],
            f"left to torch: `{line}` in mlp": ["model.layers.1"],
        }
    assert not problems_of(ours)
    assert not any(
        row.outcome.startswith(("converted", "fused")) for row in torchlass.explain(stock)
    )
    assert torchlass.explain(ours.float())[0].outcome.endswith("is on the cpu device")
    with pytest.raises(TypeError, match=r"explain takes an nn\.Module"):
        torchlass.explain(None)
