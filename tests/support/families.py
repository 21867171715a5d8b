"""Any causal LM of transformers, at a tiny size."""

import torch

from .language_models import VOCABULARY

# Configs name the same size in many ways. Each gets those of these that it has.
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim embedding_size",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers n_head n_heads
        num_attention_heads num_heads decoder_attention_heads encoder_attention_heads""",
    1: "num_key_value_heads num_kv_heads n_group topk_group first_k_dense_replace",
    16: """head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim
        moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size""",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim d_ff ffn_hidden_size",
    # With all experts chosen, a rounding cannot change the choice.
    4: "num_experts num_local_experts n_routed_experts num_experts_per_tok moe_topk moe_k",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id",
}
MOST_PARAMETERS = 3e6
# Those that the project promises to fuse whole.
WHOLE = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "olmo2",
    "gpt2",
    "bert",
}


def tiny(name, attention="eager"):
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    default = kind().to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in default}
    config = kind(**sizes | {"head_dim": 16} if name in WHOLE else sizes)

    def build():
        factory = transformers.AutoModelForCausalLM
        return factory.from_config(
            config, attn_implementation=attention, experts_implementation="eager"
        )

    with torch.device("meta"):
        if sum(p.numel() for p in build().parameters()) > MOST_PARAMETERS:
            raise ValueError("its sizes have other names")
    model = build().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if parameter.dim() == 1 else 0.05)
    return model.bfloat16()
