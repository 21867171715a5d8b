"""Writes the table of docs/models.md. It needs no GPU.

python -m tests.tools.covered_models
"""

import json
import re
from pathlib import Path

import torch

import torchlass
from benchmarks.model_builders import build
from benchmarks.model_zoo import DEVICE, MODELS, Entry, shrunk
from torchlass._convert.assumptions import Assumptions
from torchlass._convert.candidates import is_candidate, options_for
from torchlass._convert.plan import reading_of
from torchlass._convert.report import passes_left

from ..support.converting import kernels_on

DOCS = Path(__file__).parents[2] / "docs"
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Each is a name in the benchmarks' zoo, or else an architecture of transformers.
FAMILIES = {
    "Llama": "llama_1b",
    "Llama 4": "llama4_text",
    "Mistral": "mistral",
    "Mixtral": "mixtral",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3 MoE": "qwen3_moe",
    "Qwen3.5": "qwen3_5",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3_1b",
    "Gemma 4": "gemma4",
    "DeepSeek-V3": "deepseek_v3",
    "GPT-OSS": "gpt_oss",
    "Phi-3": "phi3",
    "OLMo 2": "olmo2",
    "Granite": "granite",
    "GPT-2": "gpt2",
    "GPT-NeoX": "gpt_neox",
    "BERT": "bert",
    "ModernBERT": "modernbert",
    "T5": "t5",
    "Whisper": "whisper",
    "MPNet": "mpnet",
    "wav2vec2": "wav2vec2",
    "SigLIP": "siglip",
    "DINOv2": "dinov2",
    "timm's ViT": "vit",
    "timm's Swin": "swin",
    "Flux": "flux",
    "Stable Diffusion 3": "sd3",
    "Wan": "wan",
    "[A hand-written GPT](../benchmarks/own_gpt.py)": "own_gpt",
}
# By what `explain` says.
FUSED = {
    "norms": "Norm",
    "modulation": "scale and shift",
    "QKV": r"one GEMM of \w+, \w+, |in three parts",
    "two projections": r"(?m)one GEMM of \w+, \w+$",
    "RoPE": "RoPE",
    "MLP": r"\w\([\w.]+\(",
    "experts": "experts",
    "residuals": r"\+ residual",
    "loss": "cross_entropy",
}
# By the graph's operations.
LEFT = {
    "norms": "mean var rsqrt layer_norm rms_norm",
    "activations": "gelu relu silu sigmoid tanh",
    "dropout": "dropout",
    "sums": "add",
    "products": "mul",
    "concatenations": "cat",
}


def _is_router(module):
    """Its tensors are too small to count."""
    return not module._modules and any(weight.dim() > 1 for weight in module.parameters())


def left_in_blocks(model):
    ops = set()
    experts = (x for name, x in model.named_modules() if name.endswith(".experts"))
    inlined = {part for x in experts for part in x.modules()}
    for name, module in model.named_modules():
        if module in inlined or not is_candidate(module) or not re.search(r"\.\d", name):
            continue
        reading = reading_of(module, options_for(module))
        modules = Assumptions(module, reading.scope).modules
        inlined.update(modules[child] for child in reading.inlined if reading.gains)
        for node in passes_left(reading):
            is_own = reading.gains or not node.place.path
            if is_own and not _is_router(module.get_submodule(".".join(node.place.path))):
                ops.add(node.op.rstrip("_"))
    return [kind for kind, names in LEFT.items() if ops.intersection(names.split())]


def row(title, name, times):
    # Four layers have each kind that a hybrid model has.
    entry = shrunk(MODELS.get(name) or Entry(name, _TOKENS), tiny=True, layers=4)
    with kernels_on(DEVICE), torch.autocast(DEVICE, torch.bfloat16, enabled=entry.autocast):
        model = torchlass.convert(build(entry)[0])
        outcomes = [x.outcome for x in torchlass.explain(model) if x.outcome.startswith("fused")]
        left = left_in_blocks(model)
    fused = [kind for kind, words in FUSED.items() if re.search(words, "\n".join(outcomes))]
    left += ["the experts' gate"] * any("own activation" in outcome for outcome in outcomes)
    sides = times.get(name)
    gain = f"{sides['compiled']['ms'] / sides['torchlass']['ms']:.2f}" if sides else ""
    return f"| {title} | {', '.join(fused)} | {', '.join(left)} | {gain} |\n"


def main():
    times = json.loads((DOCS / "models.json").read_text("utf-8"))["models"]
    rows = "".join(row(title, name, times) for title, name in FAMILIES.items())
    page = DOCS / "models.md"
    page.write_text(re.sub(r"(?<=---\|\n)(\|.*\n)*", rows, page.read_text("utf-8")), "utf-8")
    print(rows)


if __name__ == "__main__":
    main()
