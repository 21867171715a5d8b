"""Shapes from real models' layers, at any number of tokens."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from .workloads import MAX_FLOPS, Workload


class Model(NamedTuple):
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    outputs: int

    def layers(self) -> dict[str, tuple[int, int]]:
        """Each one's outputs and inputs."""
        return {
            "qkv": ((self.heads + 2 * self.key_heads) * self.head_width, self.width),
            "out": (self.width, self.heads * self.head_width),
            "up": (self.hidden, self.width),
            "down": (self.width, self.hidden),
            "head": (self.outputs, self.width),
        }


MODELS = {
    "smollm-135m": Model(576, 1536, 9, 3, 64, 49152),
    "qwen2.5-0.5b": Model(896, 4864, 14, 2, 64, 151936),
    "qwen3-0.6b": Model(1024, 3072, 16, 8, 128, 151936),
    "gemma3-1b": Model(1152, 6912, 4, 1, 256, 262144),
    "tinyllama": Model(2048, 5632, 32, 4, 64, 32000),
    "llama-1b": Model(2048, 8192, 32, 8, 64, 128256),
    "phi3-mini": Model(3072, 8192, 32, 32, 96, 32064),
    "qwen3-4b": Model(2560, 9728, 32, 8, 128, 151936),
    "llama2-7b": Model(4096, 11008, 32, 32, 128, 32000),
    "qwen2.5-7b": Model(3584, 18944, 28, 4, 128, 152064),
    "llama-8b": Model(4096, 14336, 32, 8, 128, 128256),
    "llama-70b": Model(8192, 28672, 64, 8, 128, 128256),
    "gpt2": Model(768, 3072, 12, 12, 64, 50257),
    "bert-large": Model(1024, 4096, 16, 16, 64, 30522),
    "whisper-large": Model(1280, 5120, 20, 20, 64, 51866),
    "vit-s": Model(384, 1536, 6, 6, 64, 1000),
    "siglip-so400m": Model(1152, 4304, 16, 16, 72, 1152),
}
# Outputs and inputs, and the most rows that each sees.
NARROW_LAYERS = {
    "nerf.first": (256, 63, 2**18),
    "nerf.rgb": (3, 128, 2**18),
    "dlrm.first": (512, 13, 2**15),
    "dlrm.last": (1, 256, 2**15),
    "classifier": (2, 768, 512),
    "router": (64, 2048, 2**14),
}
# Heads, queries, keys and a head's width.
ATTENTIONS = {
    "vit": (12, 197, 197, 64),
    "clip-l": (16, 257, 257, 64),
    "swin": (192, 49, 49, 32),
    "bert": (12, 512, 512, 64),
    "sd-cross": (8, 4096, 77, 40),
}
# The chance of each kind, and for a model's layer its range of tokens.
KINDS = {"decode": 15, "prefill": 25, "train": 35, "lora": 8, "narrow": 8, "batched": 9}
TOKENS = {"decode": (1, 64), "prefill": (65, 2048), "train": (256, 32768), "lora": (256, 16384)}


def _draw(rng: random.Random, dtype: str) -> Workload:
    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    op = "linear" if kind in ("decode", "prefill") else rng.choice(["linear", "dgrad", "wgrad"])
    if kind == "batched":
        name, (heads, queries, keys, width) = rng.choice(list(ATTENTIONS.items()))
        layout, *sizes = rng.choice(
            [
                ("nt", queries, keys, width),
                ("nn", queries, width, keys),
                ("tn", keys, width, queries),
            ]
        )
        return Workload(kind, name, f"bmm_{layout}:{heads * log_uniform(1, 64)}", dtype, *sizes)
    if kind == "narrow":
        name, (n, k, most_rows) = rng.choice(list(NARROW_LAYERS.items()))
        return Workload(kind, name, op, dtype, log_uniform(most_rows // 64, most_rows), n, k)
    name, model = rng.choice(list(MODELS.items()))
    layer, (n, k) = rng.choice(list(model.layers().items())[: -1 if kind == "lora" else None])
    if kind == "lora":
        rank = rng.choice([8, 16, 32, 64])
        n, k = rng.choice([(rank, k), (n, rank)])
    return Workload(kind, f"{name}.{layer}", op, dtype, log_uniform(*TOKENS[kind]), n, k)


def drawn_workloads(seed: int | str, dtype: str) -> Iterator[Workload]:
    rng = random.Random(seed)
    while True:
        if (workload := _draw(rng, dtype)).flops <= MAX_FLOPS[dtype]:
            yield workload
