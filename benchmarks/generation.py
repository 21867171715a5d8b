"""`generate` of 128 tokens, beside transformers' static cache, which it compiles.

python -m benchmarks.generation [--sides SIDE ...] [--json PATH] [NAME ...]

Each side runs in a process of its own, so that its first call is a user's first.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchlass

from .jobs import JOBS, draw_lengths
from .model_builders import build
from .model_sides import synchronise
from .model_zoo import DEVICE, MODELS, Entry, shrunk
from .options import parse_with_names
from .profiling import gpu_milliseconds
from .reports import write_row

TOKENS = 128
SIDES = "stock", "static", "converted"


class Case(NamedTuple):
    model: Entry
    rows: int
    median_length: int
    samples: bool


CASES = {
    "llama_1b": Case(MODELS["llama_1b"], 1, 343, False),
    "qwen3": Case(MODELS["qwen3"], 32, 100, True),
    "gemma3_1b": Case(MODELS["gemma3_1b"], 4, 600, False),
    "qwen2_3b": Case(JOBS["qwen2_3b_lora"].model._replace(lora=None), 8, 200, True),
}


def generator(case: Case, side: str) -> Callable[[int], Tensor]:
    """It takes the number of new tokens. Prompts are padded on the left."""
    model = build(case.model)[0].eval()
    torch.manual_seed(0)
    lengths = draw_lengths(case.rows, case.median_length) if case.rows > 1 else None
    lengths = torch.tensor([[case.median_length]]) if lengths is None else lengths
    mask = (torch.arange(int(lengths.max())) < lengths).flip(1).long().to(DEVICE)
    ids = torch.randint(3, model.config.vocab_size, mask.shape, device=DEVICE) * mask
    options: dict[str, Any] = {"do_sample": case.samples, "pad_token_id": 0, "use_cache": True}
    if side == "static":
        options["cache_implementation"] = "static"
    elif side == "converted":
        torchlass.convert(model)

    def generate(tokens: int) -> Tensor:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(ids, attention_mask=mask, **lengths, **options)

    return generate


def milliseconds(generate: Callable[[int], Tensor]) -> float:
    synchronise()
    start = time.perf_counter()
    generate(TOKENS)
    synchronise()
    return 1000 * (time.perf_counter() - start)


def measure(case: Case, side: str) -> tuple[float, float, float]:
    """The first call, the best later one, and the time that the GPU works on one more token."""
    generate = generator(case, side)
    first, *later = (milliseconds(generate) for _ in range(4))
    if DEVICE != "cuda" or side != "converted":
        return first, min(later), float("nan")
    short, long = (gpu_milliseconds(lambda n=n: generate(n))[0] for n in (TOKENS // 2, TOKENS))
    return first, min(later), (long - short) / (TOKENS // 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parse_with_names(parser, "case", CASES)
    print(f"{'':20}{'first ms':>10}{'later ms':>10}{'GPU ms a token':>16}")
    for name in options.names:
        case, row = CASES[name], {}
        if options.tiny:
            case = case._replace(model=shrunk(case.model, tiny=True), median_length=8)
        for side in options.sides:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                first, later, token = pool.apply(measure, (case, side))
            print(f"{name:10}{side:10}{first:10.0f}{later:10.0f}{token:16.2f}", flush=True)
            row[side] = {"first_ms": first, "ms": later}
            if options.json:
                write_row(options.json, "generation", name, row)


if __name__ == "__main__":
    main()
