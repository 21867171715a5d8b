"""A real model's perplexity at each dtype of `quantize`. It needs no GPU.

python -m benchmarks.perplexity [--model NAME] [--text FILE] [--windows 8]
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchlass

LENGTH = 512
SCHEMES = [
    ("int8", 64),
    ("int8", None),
    ("fp8", 64),
    ("fp8", None),
    ("int4", 32),
    ("int4", 64),
    ("int4", None),
]


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    """A CPU multiplies the decoded weights in float32, which is quicker there."""
    model = torchlass.convert(model) if windows.is_cuda else torchlass.revert(model).float()
    losses = [model(window, labels=window).loss.item() for window in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--windows", type=int, default=8, help=f"of {LENGTH} tokens each")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else "".join(topics.values())
    ids = AutoTokenizer.from_pretrained(options.model)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    if not 1 <= options.windows <= len(ids) // LENGTH:
        parser.error(f"the text has {len(ids) // LENGTH} windows, and at least one is needed")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = ids.unfold(0, LENGTH, len(ids) // options.windows)[: options.windows].to(device)
    stock = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, device_map=device
    )
    print(f"{'bfloat16':28}{perplexity(copy.deepcopy(stock), windows):7.2f}", flush=True)
    for dtype, group_size in SCHEMES:
        model = torchlass.quantize(copy.deepcopy(stock), dtype, group_size=group_size)
        name = f"{dtype}, " + (
            f"groups of {group_size}" if group_size else "a scale for each output"
        )
        print(f"{name:28}{perplexity(model, windows):7.2f}", flush=True)


if __name__ == "__main__":
    main()
