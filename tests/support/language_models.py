"""Tiny transformers language models, and a real one."""

import copy
import re
from pathlib import Path

import pytest
import torch

import torchlass

VOCABULARY = 67
PASSAGE = (
    "The old lighthouse stood at the end of the harbour, and every evening the keeper climbed the "
    "stairs to light the lamp."
)


def language_model(name, device="cpu", dtype=torch.bfloat16, attention="eager", **settings):
    """In training mode, with no dropout."""
    import transformers

    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=72)
    sizes |= dict(num_key_value_heads=1, head_dim=16, use_cache=False)
    tokens = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(name, **sizes | tokens | settings)
    task = "MaskedLM" if name.endswith("bert") or name == "roberta" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{task}").from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.to(device, dtype).train()


def converted_and_stock(name, device="cpu", dtype=torch.bfloat16, **settings):
    stock = language_model(name, device, dtype, **settings)
    return torchlass.convert(copy.deepcopy(stock)), stock


def mixture_of_experts(name, device="cpu", **settings):
    """Each token has all four experts, so that no rounding can change its choice."""
    sizes = dict(num_experts_per_tok=4, moe_intermediate_size=24)
    sizes |= {
        "mixtral": dict(num_local_experts=4),
        "gpt_oss": dict(num_local_experts=4),
        "qwen2_moe": dict(num_experts=4, shared_expert_intermediate_size=40),
        "deepseek_v3": dict(
            n_routed_experts=4,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=0,
            num_key_value_heads=2,
            q_lora_rank=16,
            kv_lora_rank=16,
            qk_rope_head_dim=16,
            qk_nope_head_dim=16,
            v_head_dim=16,
        ),
        "nemotron_h": dict(
            n_routed_experts=4, layers_block_type=["moe"], moe_shared_expert_intermediate_size=40
        ),
    }.get(name, dict(num_experts=4))
    return language_model(name, device, **sizes | settings)


def tokenizer():
    import tokenizers
    import transformers

    words = {
        word: i for i, word in enumerate(["pad", "bos", "eos", *map(str, range(3, VOCABULARY))])
    }
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "pad"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="pad", eos_token="eos"
    )


def run_example(page, model, monkeypatch):
    """The page's first, on this model in the place of the one it loads. Returns its names."""
    import transformers

    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model
    )
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_: tokenizer())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: model.device.type == "cuda")
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    exec(re.search(r"^```python\n(.*?)^```", text, re.M | re.S)[1], names := {})
    return names


def labelled(device="cpu"):
    ids = torch.randint(3, VOCABULARY, (3, 12), device=device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def logits_on(device):
    ids = labelled(device)["input_ids"]
    return lambda model: model(input_ids=ids).logits


def pretrained(name="distilbert/distilgpt2", **settings):
    """The model in float32, and a passage's tokens."""
    import huggingface_hub
    import transformers

    try:
        # Unlike a download, this does not retry when there is no network.
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(name, "config.json"), timeout=5
        )
    except Exception as error:
        pytest.skip(f"{name} is out of reach ({type(error).__name__})")
    ids = transformers.AutoTokenizer.from_pretrained(name)(PASSAGE, return_tensors="pt").input_ids
    factory = transformers.AutoModelForCausalLM
    return factory.from_pretrained(name, dtype=torch.float32, **settings), ids
