"""The models that benchmarks.models times, with random weights, and their inputs."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CACHE_LENGTH = 512


class Entry(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    batch: tuple[int, ...] = (4, 2048)
    # "train", or "token" for one step of decoding in a CUDA graph.
    work: str = "train"
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    lora: dict[str, Any] | None = None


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
_LORA = {"r": 16, "target_modules": "all-linear"}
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
    "vit": Entry("vit", {}, (128,)),
    "vit_float32": Entry("vit", {}, (64,), dtype=torch.float32),
    "token_1b": _LLAMA_1B._replace(batch=(1, 32), work="token"),
    "token_8b": _LLAMA_8B._replace(batch=(1, 32), work="token"),
    "token_gemma3": _GEMMA3._replace(batch=(1, 32), work="token"),
}


def shrunk(entry: Entry, *, tiny: bool = False) -> Entry:
    """With one layer, which compiles as the others would. A tiny one needs no GPU."""
    if entry.architecture == "vit":
        settings = {"depth": 1} | ({"embed_dim": 96, "img_size": 32} if tiny else {})
    else:
        settings = (
            sizes_of(1, 128, 64, (8, 8), 99, head_dim=16) if tiny else {"num_hidden_layers": 1}
        )
    batch = tuple(min(size, most) for size, most in zip(entry.batch, (2, 8), strict=False))
    return entry._replace(settings=entry.settings | settings, batch=batch if tiny else entry.batch)


def build(entry: Entry) -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        builders = {"vit": _vision_model, "embedder": _embedding_model}
        model, inputs = builders.get(entry.architecture, _language_model)(entry)
    return model.train(entry.work == "train"), inputs


def blocks_of(model: nn.Module) -> list[nn.Module]:
    stacks = (m for m in model.modules() if isinstance(m, (nn.ModuleList, nn.Sequential)))
    return list(next(stacks))


def _vision_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    model = timm.create_model("vit_base_patch16_224", **entry.settings).to(entry.dtype)
    size = entry.settings.get("img_size", 224)
    images = torch.randn(*entry.batch, 3, size, size, dtype=entry.dtype)
    return model, {"images": images, "labels": torch.randint(1000, entry.batch)}


class _Embedder(nn.Module):
    """A sentence encoder that is trained on pairs, with the batch's other rows as negatives."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, masks: Tensor) -> SimpleNamespace:
        embeddings = []
        for side, mask in zip(ids, masks, strict=True):
            states = self.encoder(side, mask).last_hidden_state
            embeddings.append(nn.functional.normalize((states * mask[..., None]).sum(1)))
        scores = 20 * embeddings[0] @ embeddings[1].T
        pairs = torch.arange(len(scores), device=scores.device)
        return SimpleNamespace(loss=nn.functional.cross_entropy(scores, pairs))


def _embedding_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    config, (rows, length) = transformers.BertConfig(**entry.settings), entry.batch
    model = _Embedder(transformers.BertModel(config, add_pooling_layer=False)).to(entry.dtype)
    masks = torch.arange(length) < torch.randint(length // 4, length + 1, (2, rows, 1))
    return model, {"ids": torch.randint(3, config.vocab_size, masks.shape), "masks": masks.long()}


def _language_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    task = "MaskedLM" if entry.architecture == "bert" else "CausalLM"
    config = transformers.AutoConfig.for_model(
        entry.architecture, use_cache=entry.work != "train", **entry.settings
    )
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=entry.dtype)
    # GPT-2 otherwise logs a warning about its loss.
    model.loss_type = f"For{task}"
    if entry.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**entry.lora))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(parameter, std=0.01)
    ids = torch.randint(3, config.vocab_size, entry.batch)
    return model, {"input_ids": ids} | ({"labels": ids} if entry.work == "train" else {})
