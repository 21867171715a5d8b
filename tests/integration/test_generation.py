"""`generate` on a captured step, against the stock model's."""

import concurrent.futures
import copy
import functools
import gc
import sys
import warnings
import weakref

import pytest
import torch

import torchlass
from support.families import WHOLE, tiny
from support.generating import (
    REPLAYED,
    assert_as_stock,
    cache_of,
    generate,
    outcome,
    prompts,
    replay_on_the_host,
)
from support.language_models import language_model, mixture_of_experts, pretrained, run_example
from torchlass._hub.transformers.generation import step
from torchlass._runtime import graphs

WINDOW = {"sliding_window": 6}
HYBRID = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen2": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma2": HYBRID | {"attention": "eager", "attn_logit_softcapping": 0.5},
    "gemma3_text": HYBRID,
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
}


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    replay_on_the_host(monkeypatch)


@pytest.fixture
def captures(monkeypatch):
    found, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: found.append(None) or capture(*args))
    return found


def pair(device, name="llama", make=language_model, **settings):
    stock = make(name, device, **{"attention": "sdpa", "num_hidden_layers": 2} | settings).eval()
    return torchlass.convert(copy.deepcopy(stock)), stock


def check(ours, stock, batch, tokens=10, expected=REPLAYED, **options):
    output = generate(ours, batch, tokens, **options)
    assert expected in outcome(ours)
    assert_as_stock(output, stock, batch)
    return output


def with_lora(model, **settings):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(
        "CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **settings
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 7), (5,) * 11 + (1,)], ids=len)
@pytest.mark.parametrize("name", FAMILIES)
def test_families(name, lengths, device):
    check(*pair(device, name, **FAMILIES[name]), prompts(device, lengths))


def test_every_family(reference_kernels, capsys):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as NAMES

    warnings.simplefilter("ignore")
    batch, replayed, wrong = prompts("cpu"), set(), []
    for name in NAMES:
        torch.manual_seed(0)
        try:
            stock = tiny(name)
            expected = generate(stock, batch, 5)
        except Exception:
            continue  # The stock model does not run at this size.
        try:
            ours = torchlass.convert(copy.deepcopy(stock))
            output = generate(ours, batch, 5)
            assert output.sequences.shape == expected.sequences.shape
            if outcome(ours) == REPLAYED:
                assert_as_stock(output, stock, batch)
                replayed.add(name)
        except Exception as error:
            wrong.append(f"{name}: {error!r:.200}")
    with capsys.disabled():
        print(f"\n{len(replayed)} families generate on a captured step")
    assert not wrong
    assert replayed >= WHOLE - {"bert"} and len(replayed) > 40


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts(name, device):
    check(*pair(device, name, mixture_of_experts), prompts(device))


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_quantised_weights(scheme, device):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    ours = torchlass.convert(torchlass.quantize(pair(device, **sizes)[1], scheme))
    batch = prompts(device)
    output = generate(ours, batch)
    assert outcome(ours) == REPLAYED
    with torchlass.flags(graphs=False, strict=False):
        assert_as_stock(output, ours, batch, torchlass.revert(copy.deepcopy(ours)).float())


def test_float16_and_float32(device):
    check(*pair(device, dtype=torch.float16), prompts(device))
    ours, stock = pair(device, "qwen3", dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        check(ours, stock, prompts(device))


@pytest.mark.gpu
def test_float32_keeps_its_precision():
    (ours, stock), batch = pair("cuda", dtype=torch.float32), prompts("cuda")
    found, expected = (torch.stack(generate(model, batch).logits) for model in (ours, stock))
    assert outcome(ours) == REPLAYED
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_padding_on_the_right_and_embeddings(device):
    ours, stock = pair(device)
    check(ours, stock, batch := prompts(device, side="right"))
    batch["inputs_embeds"] = stock.get_input_embeddings()(batch.pop("input_ids")).detach()
    with torch.inference_mode():
        found, expected = (generate(model, batch).logits[1] for model in (ours, stock))
    assert outcome(ours) == REPLAYED
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)


def test_the_cache_grows_in_steps(device, captures, monkeypatch):
    monkeypatch.setattr(step, "LEAST_GROWTH", 4)
    ours, stock = pair(device, "gemma3_text", **HYBRID)
    output = check(ours, stock, prompts(device), 14)
    assert len(captures) == 4
    sliding, full = (x.keys.untyped_storage().nbytes() for x in cache_of(output)[1].layers)
    assert sliding < full / 2


def test_tokens_that_never_come_cost_no_memory(device):
    (ours, _), batch = pair(device), prompts(device, (9,))
    sixth = int(generate(ours, batch).sequences[0, 14])
    output = generate(ours, batch, 10**8, eos_token_id=sixth)
    keys = cache_of(output)[1].layers[0].keys
    assert keys.untyped_storage().nbytes() < 2 * step.LEAST_GROWTH * keys[:, :, 0].nbytes


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_returned_cache_goes_on(name, device):
    (ours, stock), batch = pair(device, name, **FAMILIES[name]), prompts(device)
    first, turn = generate(ours, batch), prompts(device, (3, 5, 2))
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 10), value=1)
    longer = {
        "input_ids": torch.cat([first.sequences, turn["input_ids"]], 1),
        "attention_mask": torch.cat([mask, turn["attention_mask"]], 1),
    }
    key, cache = cache_of(first)
    second = generate(ours, longer, **{key: cache})
    assert outcome(ours) == REPLAYED and cache_of(second)[1] is cache
    assert_as_stock(second, stock, longer)


def test_rows_that_end_leave_the_stock_cache_and_random_state(device):
    (ours, stock), batch = pair(device), prompts(device)
    state = (torch.cuda if device == "cuda" else torch).get_rng_state
    # So hot that rounding cannot change a choice.
    options = {"do_sample": True, "temperature": 1e4, "top_k": 0, "eos_token_id": [*range(3, 15)]}
    found = []
    for model in (ours, stock):
        torch.manual_seed(3)
        output = generate(model, batch, 60, output_scores=True, **options)
        length = cache_of(output)[1].get_seq_length()
        found.append((output.sequences.tolist(), state().tolist(), length, len(output.scores)))
    assert found[0] == found[1] and 3 < found[0][3] < 60
    assert outcome(ours) == REPLAYED


def test_processors_criteria_and_streamers_see_each_token_once(device):
    (ours, stock), batch, streamed, lengths = pair(device), prompts(device), [], []
    import transformers

    cache = transformers.DynamicCache(config=ours.config)

    class Streamer:
        put = streamed.append

        def end(self):
            streamed.append(None)

    def stops(ids, scores):
        lengths.append((ids.size(1), cache.get_seq_length()))
        return torch.full((len(ids),), ids.size(1) == 15, device=device)

    given = {cache_of(generate(stock, batch, 1))[0]: cache, "streamer": Streamer()}
    output = check(ours, stock, batch, stopping_criteria=[stops], repetition_penalty=1.3, **given)
    assert lengths == [(length, length - 1) for length in range(10, 16)]
    assert streamed[-1] is None
    assert torch.equal(torch.stack(streamed[1:-1], 1), output.sequences[:, 9:].cpu())


def test_a_processor_may_call_the_model_itself(device):
    (ours, stock), batch = pair(device), prompts(device, (9,))
    check(ours, stock, batch, guidance_scale=1.5)


def test_it_runs_the_live_adapters(device):
    ours, stock = map(with_lora, pair(device))
    batch = prompts(device)
    before = check(ours, stock, batch)
    for model in (ours, stock):
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter.mul_(1.5)
    assert not torch.allclose(check(ours, stock, batch).logits[1], before.logits[1], atol=0.01)
    with ours.disable_adapter(), stock.disable_adapter():
        check(ours, stock, batch)
    check(ours.merge_and_unload(), stock.merge_and_unload(), batch)


def _replace_weight(model):
    weight = model.lm_head.weight
    weight.data = weight.data.flip(0)


CHANGES = {
    "weight": _replace_weight,
    "setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "hook": lambda model: model.model.norm.register_forward_hook(lambda _, __, y: -y),
    "layer": lambda model: model.model.layers.__setitem__(
        0, copy.deepcopy(model.model.layers[0]).apply(_negate)
    ),
}


def _negate(module):
    for parameter in module.parameters(recurse=False):
        parameter.data.neg_()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_is_followed(change, device):
    batch, found = prompts(device), []
    for model in (models := pair(device)):

        def forcing(ids, scores, model=model):
            if ids.size(1) == 12:
                CHANGES[change](model)
            return torch.zeros_like(scores).index_fill(1, ids.new_tensor([ids.size(1)]), 1)

        found.append(torch.stack(generate(model, batch, logits_processor=[forcing]).logits))
    assert "changed between two tokens" in outcome(models[0])
    assert (found[0] - found[1]).norm() < 0.03 * found[1].norm()


def test_a_cache_that_is_edited_between_two_tokens_is_followed(device):
    import transformers

    batch, found = prompts(device), []
    for model in (models := pair(device)):
        cache = transformers.DynamicCache(config=model.config)

        def forcing(ids, scores, cache=cache):
            if ids.size(1) == 12:
                cache.layers[0].values = -cache.layers[0].values
            return torch.zeros_like(scores).index_fill(1, ids.new_tensor([ids.size(1)]), 1)

        given = {cache_of(generate(model, batch, 1))[0]: cache, "logits_processor": [forcing]}
        found.append(torch.stack(generate(model, batch, **given).logits))
    assert "its cache or its inputs changed" in outcome(models[0])
    assert (found[0] - found[1]).norm() < 0.03 * found[1].norm()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"num_beams": 2, "eos_token_id": 2}, "it searched with beams"),
        ({"prompt_lookup_num_tokens": 2}, "it was assisted"),
        ({"use_cache": False}, "it has no cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "not a plain DynamicCache"),
        ({"output_hidden_states": True}, "given output_hidden_states"),
    ],
)
def test_options_that_are_not_covered_run_as_before(options, why, device, captures):
    (ours, _), batch = pair(device), prompts(device, (9,))
    found = generate(ours, batch, **options).sequences
    assert why in outcome(ours) and not captures
    with torchlass.flags(graphs=False):
        assert torch.equal(found, generate(ours, batch, **options).sequences)


def test_models_that_are_not_covered_run_as_before(device, captures):
    batch = prompts(device)
    ours, stock = pair(device)
    with torchlass.flags(graphs=False):
        check(ours, stock, batch, expected="as graphs=False")
    calls = []
    with ours.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(None)):
        check(ours, stock, batch, expected="a LlamaMLP of it is hooked")
    assert len(calls) == 10
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    models = pair(device, rope_parameters=rope, max_position_embeddings=12)
    generate(models[0], batch)
    assert "its RoPE changes with the length" in outcome(models[0])
    generate(adapted := with_lora(ours, lora_dropout=0.1).train(), batch)
    assert "it has dropout" in outcome(adapted)
    assert not captures


def test_a_capture_that_fails_loses_nothing(device):
    class Waiting:
        def __rmul__(self, angles):
            return angles * (angles.abs().max().item() <= 1)

    ours, stock = pair(device)
    ours.model.rotary_emb.attention_scaling = Waiting()
    check(ours, stock, prompts(device), expected="a capture failed")
    check(*pair(device), prompts(device))


def test_sinks_are_not_taken_for_plain_attention(device):
    ours, stock = pair(device, "gpt_oss", mixture_of_experts, attention="eager", **HYBRID)
    with torchlass.flags(strict=False):
        check(ours, stock, prompts(device), expected="its attention is given s_aux")


def test_a_patch_of_eager_attention_is_not_left_out(device, monkeypatch):
    ours, stock = pair(device, attention="eager")
    source = sys.modules[type(stock).__module__]
    plain = source.eager_attention_forward

    @functools.wraps(plain)
    def windowed(module, query, key, value, mask, **keywords):
        if query.size(2) == 1:
            key, value = key[:, :, -8:], value[:, :, -8:]
            mask = None if mask is None else mask[..., -8:]
        return plain(module, query, key, value, mask, **keywords)

    monkeypatch.setattr(source, "eager_attention_forward", windowed)
    generate(ours, prompts(device))
    assert "its eager attention is not transformers' own" in outcome(ours)


def test_prefill_leaves_the_choice_of_attention_as_it_was(device):
    (ours, _), seen, backends = pair(device), [], torch.backends.cuda
    prefill = ours._prefill
    ours._prefill = lambda *a, **k: seen.append(backends.cudnn_sdp_enabled()) or prefill(*a, **k)
    generate(ours, prompts(device))
    assert seen == [False] and backends.cudnn_sdp_enabled()


def test_nothing_outlives_the_call(device):
    ours, batch = pair(device)[0], prompts(device)
    gc.collect()
    keys = weakref.ref(cache_of(generate(ours, batch))[1].layers[0].keys._base)
    if device == "cuda":
        assert keys() is None
        held = []
        for _ in range(4):
            generate(ours, batch)
            held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        assert len(set(held[1:])) == 1
    model = weakref.ref(ours)
    del ours
    gc.collect()
    assert model() is None and keys() is None


@pytest.mark.gpu
def test_threads_share_a_model_while_another_draws_numbers():
    (ours, _), batches = pair("cuda"), [prompts("cuda", (9, n)) for n in range(1, 9)]
    expected = [torch.stack(generate(ours, batch, 30).logits) for batch in batches]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        running = [pool.submit(generate, ours, batch, 30) for batch in batches]
        while not all(each.done() for each in running):
            assert torch.rand(2**16, device="cuda").mean().item() > 0.4
    for each, logits in zip(running, expected, strict=True):
        assert torch.equal(torch.stack(each.result().logits), logits)


def test_the_manuals_example(device, monkeypatch, capsys):
    model = language_model("llama", device, attention="sdpa", use_cache=True, eos_token_id=None)
    run_example("generation.md", model.eval(), monkeypatch)
    assert REPLAYED in capsys.readouterr().out


def test_real_text(device):
    # The host reference would take many minutes for all 30 blocks.
    layers = {"num_hidden_layers": 3} if device == "cpu" else {}
    wide, ids = pretrained("HuggingFaceTB/SmolLM2-135M", **layers)
    stock, batch = copy.deepcopy(wide.to(device)).bfloat16(), {"input_ids": ids[:, :9].to(device)}
    output = generate(ours := torchlass.convert(copy.deepcopy(stock)), batch, 8)
    assert outcome(ours) == REPLAYED
    assert_as_stock(output, stock, batch, wide)
