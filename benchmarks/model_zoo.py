"""The models that benchmarks.models times, with random weights, and their inputs."""

from typing import Any

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = ("gpt2", "llama", "llama_no_logits", "bert", "vit", "vit_float32", "generate")

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
# The architecture, its task, its settings, and the batch.
LANGUAGE_MODELS = {
    "gpt2": ("gpt2", "CausalLM", NO_DROPOUT | {"use_cache": False}, (16, 1024)),
    "llama": ("llama", "CausalLM", LLAMA_1B | {"use_cache": False}, (4, 2048)),
    "bert": ("bert", "MaskedLM", {}, (64, 512)),
    "generate": ("llama", "CausalLM", LLAMA_1B, (1, 32)),
}
LANGUAGE_MODELS["llama_no_logits"] = LANGUAGE_MODELS["llama"]
VISION_MODELS = {"vit": (torch.bfloat16, 128), "vit_float32": (torch.float32, 64)}
TINY = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
NEW_TOKENS = 16


def build(name: str, tiny: bool) -> tuple[nn.Module, dict[str, Any]]:
    with torch.device(DEVICE):
        return (_vision_model if name in VISION_MODELS else _language_model)(name, tiny)


def _vision_model(name: str, tiny: bool) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    dtype, batch = VISION_MODELS[name]
    batch, size = (2, 32) if tiny else (batch, 224)
    sizes = {"depth": 1, "embed_dim": 96} if tiny else {}
    model = timm.create_model("vit_base_patch16_224", img_size=size, **sizes).to(dtype)
    images = torch.randn(batch, 3, size, size, dtype=dtype)
    return model.train(), {"images": images, "labels": torch.randint(1000, (batch,))}


def _language_model(name: str, tiny: bool) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    architecture, task, settings, batch = LANGUAGE_MODELS[name]
    if tiny:
        settings, batch = settings | TINY | {"num_attention_heads": 8}, (min(batch[0], 2), 8)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(3, config.vocab_size, batch)
    if name != "generate":
        # GPT-2 otherwise logs a warning about its loss, which breaks a compiled graph.
        model.loss_type = f"For{task}"
        return model.train(), {"input_ids": ids, "labels": ids}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return model.eval(), prompt | lengths | {"do_sample": False, "pad_token_id": 0}
