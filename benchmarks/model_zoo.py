"""The models that benchmarks.models times."""

from typing import Any, NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CACHE_LENGTH = 512


class Entry(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    batch: tuple[int, ...] = (4, 2048)
    # "train", "forward", or "token" for one step of decoding in a CUDA graph.
    work: str = "train"
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    lora: dict[str, Any] | None = None
    # Whether its blocks' layers are bitsandbytes', with double quantisation.
    in_nf4: bool = False
    # The settings that count layers, and those that make it tiny if the usual ones do not.
    depths: tuple[str, ...] = ("num_hidden_layers",)
    tiny: dict[str, Any] | None = None
    # Those of the small batch in benchmarks.survey.
    fewest_rows: int = 1


def sizes_of(
    layers: int, width: int, hidden: int, heads: tuple[int, int], vocabulary: int, **more: Any
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        **more,
    }


_LLAMA_1B = Entry("llama", sizes_of(16, 2048, 8192, (32, 8), 128256))
_LLAMA_8B = Entry("llama", sizes_of(8, 4096, 14336, (32, 8), 128256, tie_word_embeddings=False))
_QWEN3 = Entry("qwen3", sizes_of(28, 1024, 3072, (16, 8), 151936, head_dim=128))
_QWEN3_MOE = Entry(
    "qwen3_moe",
    sizes_of(
        6,
        2048,
        6144,
        (32, 4),
        151936,
        head_dim=128,
        tie_word_embeddings=False,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
)
_GEMMA3 = Entry(
    "gemma3_text", sizes_of(26, 1152, 6912, (4, 1), 262144, head_dim=256, sliding_window=512)
)
_MINILM = sizes_of(6, 384, 1536, (12, 12), 30522)
_VIT = Entry("vit", {}, (128,), depths=("depth",), tiny={"embed_dim": 96, "img_size": 32})
_GEMMA4 = Entry(
    "gemma4_text",
    sizes_of(10, 1536, 6144, (8, 1), 262144, head_dim=256),
    (2, 2048),
    tiny=sizes_of(1, 128, 64, (8, 8), 99, vocab_size_per_layer_input=99, global_head_dim=32)
    | {"head_dim": 16, "hidden_size_per_layer_input": 16},
)
_MOONLIGHT = Entry(
    "deepseek_v3",
    sizes_of(4, 2048, 11264, (16, 16), 163840, tie_word_embeddings=False, q_lora_rank=None)
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
    | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    tiny=sizes_of(1, 128, 64, (2, 2), 99, n_routed_experts=6, moe_intermediate_size=32),
)
_SIDES = "encoder", "decoder"
_WHISPER = Entry(
    "whisper",
    {"d_model": 768}
    | {f"{side}_{x}": 12 for side in _SIDES for x in ("layers", "attention_heads")}
    | {f"{side}_ffn_dim": 3072 for side in _SIDES},
    (16, 64),
    depths=("encoder_layers", "decoder_layers"),
    tiny={"d_model": 96, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 8},
)
_FLAN_T5 = Entry(
    "t5",
    {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12}
    | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    (32, 512, 128),
    depths=("num_layers",),
    tiny={"d_model": 64, "d_ff": 64, "num_heads": 2, "vocab_size": 99},
)
_FLUX = Entry(
    "flux",
    {"num_layers": 2, "num_single_layers": 4},
    (1, 4096, 512),
    "forward",
    depths=("num_layers", "num_single_layers"),
    tiny={"num_attention_heads": 2, "joint_attention_dim": 32},
)
_OWN_GPT = Entry(
    "own",
    {"layers": 12, "width": 768, "vocabulary": 50304},
    (16, 1024),
    dtype=torch.float32,
    autocast=True,
    depths=("layers",),
    tiny={"width": 128, "vocabulary": 1024},
)
_LORA = {"r": 16, "target_modules": "all-linear"}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
# At their real widths, with a few layers.
POPULAR = {
    "granite": Entry(
        "granite",
        sizes_of(4, 2048, 8192, (32, 8), 49159, residual_multiplier=0.22, logits_scaling=8.0)
        | {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64},
        (16, 512),
    ),
    "gpt_oss": Entry(
        "gpt_oss",
        sizes_of(2, 2880, 2880, (64, 8), 201088, tie_word_embeddings=False, num_local_experts=32),
        (8, 512),
    ),
    "qwen3_5": Entry(
        "qwen3_5_text",
        sizes_of(4, 2048, 6144, (8, 2), 248320, head_dim=256, linear_num_value_heads=16),
        (8, 512),
        tiny=sizes_of(1, 128, 64, (2, 2), 99, head_dim=64)
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    ),
    "siglip": Entry(
        "siglip",
        {"num_hidden_layers": 4},
        (128, 64),
        tiny=_TOWER | {"image_size": 32},
        fewest_rows=4,
    ),
    "dinov2": Entry(
        "dinov2",
        {"num_hidden_layers": 4, "patch_size": 14, "image_size": 224, "num_labels": 1000},
        (128,),
        tiny=_TOWER | {"image_size": 28},
        fewest_rows=2,
    ),
    "swin": Entry(
        "swin",
        {"depths": 2, "drop_path_rate": 0.0},
        (64,),
        depths=("depths",),
        tiny={"embed_dim": 8, "num_heads": (1, 2, 4, 8), "img_size": 64, "window_size": 2},
        fewest_rows=2,
    ),
    "wan": Entry(
        "wan",
        {"num_layers": 3, "num_attention_heads": 12, "ffn_dim": 8960},
        (4, 3120, 512),
        depths=("num_layers",),
        tiny={"num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 64, "text_dim": 32},
    ),
    "sd3": Entry(
        "sd3",
        {"num_layers": 4, "num_attention_heads": 24, "caption_projection_dim": 1536},
        (8, 1024, 333),
        depths=("num_layers",),
        tiny={"num_attention_heads": 1, "caption_projection_dim": 64, "joint_attention_dim": 32},
    ),
    "mpnet": Entry("mpnet", {"num_hidden_layers": 4}, (128, 128), tiny=_TOWER, fewest_rows=4),
    "wav2vec2": Entry(
        "wav2vec2",
        {"num_hidden_layers": 4, "layerdrop": 0.0, "mask_time_prob": 0.0},
        (16, 400),
        tiny=_TOWER | {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16},
    ),
}
MODELS = {
    "llama_1b": _LLAMA_1B,
    "llama_8b": _LLAMA_8B,
    "llama_8b_lora": _LLAMA_8B._replace(lora=_LORA),
    "llama_8b_lora_dropout": _LLAMA_8B._replace(lora=_LORA | {"lora_dropout": 0.05}),
    "qwen3": _QWEN3,
    "qwen3_autocast": _QWEN3._replace(dtype=torch.float32, autocast=True),
    "qwen3_moe": _QWEN3_MOE,
    "gemma3_1b": _GEMMA3,
    "gpt2": Entry(
        "gpt2", dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0), (16, 1024)
    ),
    "bert": Entry("bert", {}, (64, 512)),
    "minilm": Entry("embedder", _MINILM, (64, 96), dtype=torch.float32, autocast=True),
    "vit": _VIT,
    "vit_float32": _VIT._replace(batch=(64,), dtype=torch.float32),
    "gemma4": _GEMMA4,
    "deepseek_v3": _MOONLIGHT,
    "modernbert": Entry("modernbert", {"pad_token_id": 0}, (32, 512)),
    "whisper": _WHISPER,
    "t5": _FLAN_T5,
    "flux": _FLUX,
    "own_gpt": _OWN_GPT,
    "token_1b": _LLAMA_1B._replace(batch=(1, 32), work="token"),
    "token_8b": _LLAMA_8B._replace(batch=(1, 32), work="token"),
    "token_gemma3": _GEMMA3._replace(batch=(1, 32), work="token"),
} | POPULAR


def shrunk(entry: Entry, *, tiny: bool = False, layers: int = 1) -> Entry:
    """With one layer, which compiles as the others would. A tiny one needs no GPU."""
    sizes = (entry.tiny or sizes_of(1, 128, 64, (8, 8), 99, head_dim=16)) if tiny else {}
    settings = entry.settings | sizes | dict.fromkeys(entry.depths, layers)
    batch = tuple(min(size, most) for size, most in zip(entry.batch, (2, 8, 8), strict=False))
    return entry._replace(settings=settings, batch=batch if tiny else entry.batch)
